"""Turns a model and data into an objective, finding whatever structure makes it cheaper."""

import dataclasses
import graphlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mapml.arrays import Array, Params, cast, epsilon, is_traced, namespace
from mapml.data import Data
from mapml.errors import InputError, listing, suggestion
from mapml.model import Model
from mapml.objective import design as linear
from mapml.objective.density import Objective
from mapml.objective.layout import arrange
from mapml.objective.parameters import Leaf, gather, is_hierarchical, priors_per_leaf
from mapml.objective.parts import Noise, examine, linear_terms
from mapml.objective.regions import Region
from mapml.objective.rows import take
from mapml.objective.space import Slot, Space
from mapml.objective.tracing import Traced, check_indices, convert, trace

_ROUNDINGS_OF_Y = 8


@dataclasses.dataclass(frozen=True)
class Problem:
    """An objective, where to start on it, and what is known of each coordinate."""

    model: Model  # bound to the data's columns and classes
    data: Data
    objective: Objective
    sample: Objective | None  # on a few rows that stand for many
    terms: tuple[Any, ...]  # of a linear function, in its working coordinates
    centre: Array | None  # of its features, to full precision
    params: Params  # at the start
    regions: list[Region]  # at the start
    priors: list[Any]  # at the start, by slot; kept under maximum likelihood, to spread restarts over
    start: Array
    free: Array
    edges: Array  # see `Region.edge_count`
    is_noise: Array  # coordinates that only the noise's spread depends on
    noise: Noise
    with_prior: bool  # false under maximum likelihood

    @property
    def space(self) -> Space:
        return self.objective.space

    @property
    def is_linear(self) -> bool:
        return self.space.design is not None

    @property
    def is_regression(self) -> bool:
        """Whether standard errors follow the convention of regression packages."""
        return self.noise.least_squares and not self.with_prior

    def over_coordinates(self) -> "Problem":
        """The posterior as a density over the unconstrained vector, which takes the Jacobian."""
        whole, sample = (o and dataclasses.replace(o, jacobian=cast(1)) for o in (self.objective, self.sample))
        return dataclasses.replace(self, objective=whole, sample=sample)  # type: ignore[arg-type]

    def on_sample(self) -> "Problem":
        assert self.sample is not None
        return dataclasses.replace(self, objective=self.sample, sample=None)


def pose(model: Model, data: Data, *, with_prior: bool, plain: bool = False) -> Problem:
    """The problem of fitting a bound model. With `plain`, only constraints change the user's coordinates."""
    params, leaves = gather(model, data)
    parts = examine(model, params, data, len(data.y))
    if not is_traced(data) and data.weights is not None and not data.weights.all() and parts.is_rowwise():
        return pose(model, take(data, data.weights > 0), with_prior=with_prior, plain=plain)
    if parts.function is not None:
        check_indices(parts.function, params, convert(data.x, parts.x))
    hierarchies = {name: _by_slot(model, name, params, leaves, lambda prior: prior) for name in _hierarchical(model)}
    _check_all_read(model, params, parts.reads().union(*(prior.reads() for prior in hierarchies.values())))
    if not with_prior:
        leaves = [leaf for leaf in leaves if leaf.path[0] in parts.reads()]
    leaves, moving = _moving_supports(model, params, leaves)
    params = {name: value for name, value in params.items() if with_prior or name in parts.reads()}
    regions = [leaf.constraint & leaf.support for leaf in leaves]

    unbounded = [place.everywhere and leaf.fixed is None for leaf, place in zip(leaves, regions, strict=True)]
    flat = [i for i, leaf in enumerate(leaves) if unbounded[i] and not (with_prior and leaf.prior is not None)]
    centred = parts.softmax_shifts(params, data.x, flat)
    slots = tuple(_slot(leaf, regions[i], i in centred) for i, leaf in enumerate(leaves))
    if not any(slot.size for slot in slots):
        raise InputError("The model has no free parameters. Give each a start in init, or a prior.")
    movable = {leaf.path: i for i, leaf in enumerate(leaves) if unbounded[i] and not (plain or moving)}
    terms, design, table = _linear_design(model, data, leaves, movable)
    follows = {i for supports in moving for i in supports.shapes()}
    standing = tuple(leaf.constraint if i in follows else regions[i] for i, leaf in enumerate(leaves))
    fixed = tuple(leaf.fixed for leaf in leaves)
    space = Space(standing, moving, fixed, design, slots, jax.tree.structure(params))

    noise = parts.noise({slot.path[0] for slot in slots if slot.size})
    layout = arrange(parts, space, data, table)
    simple = {
        i: cast(leaf.prior)
        for i, leaf in enumerate(leaves)
        if leaf.prior is not None and leaf.path[0] not in hierarchies
    }
    priors: list[Any] = [simple, *hierarchies.values()] if with_prior else []
    objective = Objective(
        space=layout.space,
        function=layout.parts.function,
        likelihood=layout.parts.likelihood,
        priors=tuple(group for group in priors if group),
        jacobian=cast(0) if with_prior else None,
        rows=layout.rows,
        resolution=_resolution(data) if noise.may_collapse else None,
        likelihood_reads=tuple(sorted(parts.likelihood_reads())),
    )
    free = space.join([True if held is None else namespace(held).isnan(held) for held in fixed])
    start = space.encode(params, regions)
    return Problem(
        model=model,
        data=data,
        objective=objective,
        sample=None if layout.sample is None else dataclasses.replace(objective, rows=layout.sample),
        terms=terms,
        centre=None if design is None else design.centre,
        params=params,
        regions=regions,
        priors=[leaf.prior for leaf in leaves],
        start=namespace(start, free).where(free, start, 0),
        free=free,
        edges=space.join([0 if s.centred else r.edge_count(s.shape) for r, s in zip(regions, slots, strict=True)]),
        is_noise=space.join([slot.path[0] in noise.names for slot in slots]),
        noise=noise,
        with_prior=with_prior,
    )


def _hierarchical(model: Model) -> list[str]:
    return [name for name, prior in model.prior.items() if is_hierarchical(prior)]


def _by_slot(model: Model, name: str, params: Params, leaves: list[Leaf], part: Callable[[Any], Any]) -> Traced:
    """Some `part` of the hierarchical prior on `name`, as a traced `params -> {slot: part}`."""
    slots = [i for i, leaf in enumerate(leaves) if leaf.path[0] == name]

    def evaluate(values: Params) -> dict[int, Any]:
        priors = zip(slots, priors_per_leaf(model.prior[name], name, values), strict=True)
        return {slot: part(prior) for slot, prior in priors if prior is not None}

    return trace(f"prior on {name!r}", evaluate, params)


def _moving_supports(model: Model, params: Params, leaves: list[Leaf]) -> tuple[list[Leaf], tuple[Traced, ...]]:
    """Supports that depend on other parameters, in an order in which they can be worked out."""
    present = {leaf.path[0] for leaf in leaves}
    moving = {}
    for name in present.intersection(_hierarchical(model)):
        supports = _by_slot(model, name, params, leaves, lambda prior: prior.support)
        if supports.reads() - present:  # Maximum likelihood has dropped a parameter that sets this support.
            leaves = [leaf._replace(support=Region()) if leaf.path[0] == name else leaf for leaf in leaves]
        elif supports.reads():
            moving[name] = supports
    try:
        order = list(graphlib.TopologicalSorter({n: sorted(moving[n].reads()) for n in sorted(moving)}).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"The supports of the priors on {listing(moving)} depend on each other.") from error
    return leaves, tuple(moving[name] for name in order if name in moving)


def _check_all_read(model: Model, params: Params, reads: set[str]) -> None:
    for name in params:
        role = next((role for role in ("init", "prior", "fixed") if name in getattr(model, role)), None)
        if name not in reads:
            raise InputError(
                f"{role or 'The function'} names {name!r}, but nothing in the model reads it. It reads "
                f"{listing(sorted(reads))}.{suggestion(name, reads)}"
            )


def _slot(leaf: Leaf, place: Region, centred: bool) -> Slot:
    shape = leaf.start.shape
    if leaf.fixed is not None and not is_traced(leaf.fixed) and not np.isnan(leaf.fixed).any():
        return Slot(leaf.path, shape, None, False)
    return Slot(leaf.path, shape, (*shape[:-1], shape[-1] - 1) if centred else place.free_shape(shape), centred)


def _linear_design(
    model: Model, data: Data, leaves: list[Leaf], movable: dict[tuple[str, ...], int]
) -> tuple[tuple[Any, ...], linear.Design | None, Array | None]:
    """A linear function's working terms, design and features. Only `movable` leaves change coordinates."""
    if (by_path := linear_terms(model)) is None:
        return (), None, None
    positions = {leaf.path: i for i, leaf in enumerate(leaves)}
    shifted = ("intercept",) in movable and model.function.intercept  # type: ignore[attr-defined]
    better = [term.conditioned(data.x) if shifted and path in movable else None for path, term in by_path.items()]
    terms = tuple(term if new is None else new[0] for term, new in zip(by_path.values(), better, strict=True))
    table = linear.features(terms, data.x)
    design = linear.Design(
        centre=linear.middle(table, data.weights),
        expansions=tuple(None if new is None else new[1:] for new in better),
        unmix=None,
        coefs=tuple(positions[path] for path in by_path),
        intercept=positions["intercept",] if model.function.intercept else None,  # type: ignore[attr-defined]
        shifted=shifted,
    )
    return terms, design, table


def _resolution(data: Data) -> Array:
    size = namespace(data.y, data.weights).average(abs(data.y), 0, data.weights)
    return cast(_ROUNDINGS_OF_Y * epsilon() * namespace(size).where(size > 0, size, 1.0))
