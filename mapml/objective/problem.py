"""Turns a model and data into an objective, finding whatever structure makes it cheaper."""

import dataclasses
import functools
from collections.abc import Callable, Container
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, Params, cast, epsilon, is_distant, is_traced, namespace, under_trace
from mapml.data import Data
from mapml.errors import InputError, listing, suggestion
from mapml.likelihoods import Bernoulli, Categorical, Gaussian, Laplace, Poisson
from mapml.model import Model
from mapml.objective import design as linear
from mapml.objective.baseline import near_baseline
from mapml.objective.corners import Kinks, find_kinks, with_boxes
from mapml.objective.density import Objective
from mapml.objective.distributions import by_name, is_distribution, unwrapped
from mapml.objective.features import feature_table
from mapml.objective.kinks import Softening
from mapml.objective.layout import Layout, arrange
from mapml.objective.matching import per_leaf
from mapml.objective.parameters import Leaf, gather, some_targets
from mapml.objective.parts import Noise, Parts, check_all_indices, examine, has_intercept, linear_terms
from mapml.objective.priors import moving_supports, prior_groups
from mapml.objective.regions import Region
from mapml.objective.rows import Block, Rows, lay_out
from mapml.objective.space import Slot, Space
from mapml.objective.tracing import Traced, convert
from mapml.passes import derived, mean, take, total

_ROUNDINGS_OF_Y = 8
_LOG_CONCAVE_LIKELIHOODS = (Gaussian, Laplace, Bernoulli, Categorical, Poisson)
_LOG_CONCAVE_PRIORS = (
    dist.Normal,
    dist.MultivariateNormal,
    dist.HalfNormal,
    dist.Laplace,
    dist.Exponential,
    dist.Uniform,
)


@dataclasses.dataclass(frozen=True)
class Problem:
    """An objective, where to start on it, and what is known of each coordinate."""

    model: Model  # bound to the data's columns and classes
    data: Data
    objective: Objective
    sample: Rows | None  # a few rows that stand for many
    terms: tuple[Any, ...]  # of a linear function, in its working coordinates
    table: Array | None  # its features
    centre: Array | None  # of those, to full precision
    params: Params  # at the start
    regions: list[Region]  # at the start
    priors: list[Any]  # at the start, by slot; kept under maximum likelihood, to spread restarts over
    start: Array
    free: Array
    edges: Array  # see `Region.edge_count`
    is_noise: Array  # coordinates that only the noise's spread depends on
    noise: Noise
    with_prior: bool  # false under maximum likelihood
    kinks: Kinks
    parts: Parts  # traced on all the rows
    rearrange: Callable[[Data], Layout]  # for other targets or weights on the same rows
    is_density: bool = False  # see `over_coordinates`
    level: Array | None = None  # that was taken from y; see `estimation.offsets`

    @property
    def space(self) -> Space:
        return self.objective.space

    @functools.cached_property
    def rows_counted(self) -> Array:
        """How many have any weight."""
        weights = self.data.weights
        return len(self.data.y) if weights is None else total(_count_positive, weights)

    @property
    def is_linear(self) -> bool:
        return self.space.design is not None

    @property
    def is_boxed(self) -> bool:
        return any(place.boxed for place in self.regions)

    @property
    def has_corners(self) -> bool:
        """Whether it has kinks or boxes, which only `estimation.corners` can solve."""
        return self.kinks.noise or bool(self.kinks.slots) or self.is_boxed

    @property
    def is_regression(self) -> bool:
        """Whether standard errors follow the convention of regression packages."""
        return self.noise.least_squares and not self.with_prior

    @functools.cached_property
    def signal_priors(self) -> dict[int, Any]:
        """By slot, the priors that count on anything but the noise's spread."""
        slots = enumerate(zip(self.priors, self.space.slots, strict=True) if self.with_prior else ())
        return {i: unwrapped(p) for i, (p, slot) in slots if p is not None and slot.path[0] not in self.noise.names}

    @property
    def is_quadratic(self) -> bool:
        """A linear function, Gaussian noise of known scale, and Normal or flat priors with no bounds."""
        return (
            self.is_log_concave
            and type(self.objective.likelihood) is Gaussian
            and not self.noise.names
            and all(place.everywhere for place, slot in zip(self.regions, self.space.slots, strict=True) if slot.size)
            and all(type(prior) in (dist.Normal, dist.MultivariateNormal) for prior in self.signal_priors.values())
        )

    @functools.cached_property
    def is_log_concave(self) -> bool:
        """Whether, at any one scale of the noise, it is known to have no rival modes."""
        return (
            self.objective.by_gram
            and type(self.objective.likelihood) in _LOG_CONCAVE_LIKELIHOODS
            and all(type(prior) in _LOG_CONCAVE_PRIORS for prior in self.signal_priors.values())
            and not any(isinstance(group, Traced) for group in self.objective.priors)
        )

    def over_coordinates(self) -> "Problem":
        """The posterior as a density over the unconstrained vector, which takes the Jacobian."""
        return dataclasses.replace(self._with(jacobian=cast(1)), is_density=True)

    def on_sample(self) -> "Problem":
        assert self.sample is not None
        return dataclasses.replace(self._with(rows=self.sample), sample=None)

    def softened(self, **widths: Array) -> "Problem":
        return self._with(softening=cast(Softening(**widths)))

    def without_boxes(self) -> "Problem":
        """With every bound mapped away to infinity, and otherwise the same coordinates."""
        regions, standing = (
            [dataclasses.replace(r, boxed=False) for r in rs] for rs in (self.regions, self.space.regions)
        )
        space = dataclasses.replace(self.space, regions=tuple(standing))
        start = np.where(self.free, space.encode(self.params, regions), 0)
        return dataclasses.replace(self._with(space=space), regions=regions, start=start, edges=_edges(space, regions))

    def holding(self, held: Array) -> "Problem":
        return dataclasses.replace(self, free=self.free & ~held, sample=None)

    def priors_of(self, model: Model) -> dict[int, Any]:
        """By slot, for a model like this one whose priors are not hierarchical."""
        priors = [
            p
            for name in sorted(self.params)
            for p in per_leaf("prior", model.prior.get(name), self.params[name], is_distribution)
        ]
        return {i: prior for i, prior in enumerate(priors) if prior is not None}

    def with_priors(self, priors: dict[int, Any]) -> "Problem":
        """The same rows under priors of the same kinds and supports."""
        by_slot = [priors.get(i) for i in range(len(self.priors))]
        return dataclasses.replace(self._with(priors=(cast(priors),)), priors=by_slot)

    def with_data(self, data: Data) -> "Problem":
        """Other rows of the same shapes, for a function that is not linear."""
        resolution = None if self.objective.resolution is None else resolution_of(data.y, data.weights)
        changed = dataclasses.replace(self._with(resolution=resolution), data=data)
        return dataclasses.replace(changed, objective=changed.in_one_block(), sample=None)

    def with_weights(self, weights: Array) -> "Problem":
        """The same rows counted differently, in the same coordinates."""
        layout = self.rearrange(data := self.data._replace(weights=weights))
        return dataclasses.replace(self._with(space=layout.space, rows=layout.rows), data=data, sample=layout.sample)

    def in_one_block(self) -> Objective:
        """The objective on a plain copy of the rows: not compressed, whitened, padded or split."""
        (x, y, weights), parts, space, table = self.data, self.parts, self.space, None
        if space.design is not None:
            table = linear.centred(self.table, self.centre)
            space = dataclasses.replace(space, design=dataclasses.replace(space.design, unmix=None))
        columns = Block(None if parts.x is None else convert(x, parts.x), table, *cast((y, weights)))
        rows = jax.device_put(lay_out(columns, len(y)))
        return self._with(rows=rows, function=parts.function, likelihood=parts.likelihood, space=space).objective

    def _with(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, **changes))


def pose(model: Model, data: Data, *, with_prior: bool, plain: bool = False, boxed: bool = False) -> Problem:
    """The problem of fitting a bound model.

    With `plain`, only constraints change the user's coordinates. With `boxed`, the solver may be left to keep to
    bounds itself, which lets it land on them.
    """
    params, leaves = gather(model, data)
    parts = examine(model, params, data, len(data.y))
    is_at_hand = not (is_traced(data) or is_distant(data))
    if is_at_hand and data.weights is not None and not data.weights.all() and parts.is_rowwise():
        return pose(model, take(data, data.weights > 0), with_prior=with_prior, plain=plain, boxed=boxed)
    check_all_indices(parts, data.x)
    priors = prior_groups(model, params, leaves)
    _check_all_read(model, params, parts.reads().union(*(p.reads() for p in priors if isinstance(p, Traced))))
    if not with_prior:
        leaves = [leaf for leaf in leaves if leaf.path[0] in parts.reads()]
    leaves, moving = moving_supports(model, params, leaves)
    params = {leaf.path[0]: params[leaf.path[0]] for leaf in leaves}
    kinks = find_kinks(parts, leaves, priors if with_prior else ())
    if boxed and not (moving or under_trace()):
        leaves = with_boxes(parts, leaves, priors, kinks)
    regions = [leaf.region for leaf in leaves]

    space = _space(parts, params, leaves, moving, data, with_prior)
    terms, design, table = _linear_design(
        model, data, leaves, pinned=range(len(leaves)) if plain or moving else kinks.slots
    )
    space = dataclasses.replace(space, design=design)
    noise = parts.noise({slot.path[0] for slot in space.slots if slot.size})

    rearrange = functools.partial(arrange, parts, space, table=table)
    layout = rearrange(data)
    priors = by_name(priors) if layout.rows.spans_processes else priors
    objective = Objective(
        space=layout.space,
        function=layout.parts.function,
        likelihood=layout.parts.likelihood,
        priors=priors if with_prior else (),
        jacobian=cast(0) if with_prior else None,
        rows=layout.rows,
        resolution=resolution_of(*some_targets(data)) if noise.may_collapse else None,
        likelihood_reads=tuple(sorted(parts.likelihood_reads())),
    )
    free = space.join([True if held is None else namespace(held).isnan(held) for held in space.fixed])
    params = params if design is None else near_baseline(model, space, leaves, table, noise)
    start = space.encode(params, regions)
    return Problem(
        model=model,
        data=data,
        objective=objective,
        sample=layout.sample,
        terms=terms,
        table=table,
        centre=None if design is None else design.centre,
        params=params,
        regions=regions,
        priors=[leaf.prior for leaf in leaves],
        start=namespace(start, free).where(free, start, 0),
        free=free,
        edges=_edges(space, regions),
        is_noise=space.join([slot.path[0] in noise.names for slot in space.slots]),
        noise=noise,
        with_prior=with_prior,
        kinks=kinks,
        parts=parts,
        rearrange=rearrange,
    )


def _count_positive(weights: Array) -> Array:
    return (weights > 0).sum()


def _edges(space: Space, regions: list[Region]) -> Array:
    return space.join([0 if s.centred else r.edge_count(s.shape) for r, s in zip(regions, space.slots, strict=True)])


def _check_all_read(model: Model, params: Params, reads: set[str]) -> None:
    for name in params:
        role = next((role for role in ("init", "prior", "fixed") if name in getattr(model, role)), None)
        if name not in reads:
            raise InputError(
                f"{role or 'The function'} names {name!r}, but nothing in the model reads it. It reads "
                f"{listing(sorted(reads))}.{suggestion(name, reads)}"
            )


def _space(
    parts: Parts, params: Params, leaves: list[Leaf], moving: tuple[Traced, ...], data: Data, with_prior: bool
) -> Space:
    flat = [i for i, leaf in enumerate(leaves) if leaf.is_unbounded and not (with_prior and leaf.prior is not None)]
    centred = parts.softmax_shifts(params, data.x, flat)
    slots = tuple(_slot(leaf, i in centred) for i, leaf in enumerate(leaves))
    if not any(slot.size for slot in slots):
        raise InputError("The model has no free parameters. Give each a start in init, or a prior.")
    follows = {i for supports in moving for i in supports.shapes()}
    standing = tuple(leaf.constraint if i in follows else leaf.region for i, leaf in enumerate(leaves))
    return Space(standing, moving, tuple(leaf.fixed for leaf in leaves), None, slots, jax.tree.structure(params))


def _slot(leaf: Leaf, centred: bool) -> Slot:
    shape = leaf.start.shape
    if leaf.fixed is not None and not is_traced(leaf.fixed) and not np.isnan(leaf.fixed).any():
        return Slot(leaf.path, shape, None, False)
    return Slot(leaf.path, shape, (*shape[:-1], shape[-1] - 1) if centred else leaf.region.free_shape(shape), centred)


def _linear_design(
    model: Model, data: Data, leaves: list[Leaf], pinned: Container[int]
) -> tuple[tuple[Any, ...], linear.Design | None, Array | None]:
    """A linear function's working terms, design and features. Bounded and `pinned` leaves keep their coordinates."""
    if (by_path := linear_terms(model)) is None:
        return (), None, None
    positions = {leaf.path: i for i, leaf in enumerate(leaves)}
    movable = {leaf.path for i, leaf in enumerate(leaves) if leaf.is_unbounded and i not in pinned}
    intercept = positions["intercept",] if has_intercept(model) else None
    shifted = intercept is not None and ("intercept",) in movable
    better = [term.conditioned(data.x) if shifted and path in movable else None for path, term in by_path.items()]
    terms = tuple(term if new is None else new[0] for term, new in zip(by_path.values(), better, strict=True))
    width = sum(len(leaves[positions[path]].start) for path in by_path)
    table = feature_table(terms, data.x, width, model.rowwise)
    design = linear.Design(
        centre=linear.middle(table, data.weights),
        expansions=tuple(None if new is None else new[1:] for new in better),
        unmix=None,
        coefs=tuple(positions[path] for path in by_path),
        intercept=intercept,
        shifted=shifted,
    )
    return terms, design, table


def resolution_of(y: Array, weights: Array | None) -> Array:
    """The rounding of each column of targets."""
    size = mean(derived(abs, y), weights)
    return cast(_ROUNDINGS_OF_Y * epsilon() * namespace(size).where(size > 0, size, 1.0))
