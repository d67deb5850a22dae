"""What the estimators work on, and the variants of it that they ask for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, Params, cast, epsilon, namespace
from mapml.data import Data
from mapml.likelihoods import Bernoulli, Categorical, Gaussian, Laplace, Poisson
from mapml.model import Model
from mapml.objective import design as linear
from mapml.objective.corners import Kinks
from mapml.objective.density import Objective
from mapml.objective.distributions import is_distribution, unwrapped
from mapml.objective.kinks import Softening
from mapml.objective.layout import Layout
from mapml.objective.matching import per_leaf
from mapml.objective.parts import Noise, Parts
from mapml.objective.regions import Region
from mapml.objective.rows import Block, Rows, lay_out
from mapml.objective.space import Space
from mapml.objective.tracing import Traced, convert
from mapml.passes import derived, mean, total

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

    def over_coordinates(self) -> Problem:
        """The posterior as a density over the unconstrained vector, which takes the Jacobian."""
        return dataclasses.replace(self._with(jacobian=cast(1)), is_density=True)

    def on_sample(self) -> Problem:
        assert self.sample is not None
        return dataclasses.replace(self._with(rows=self.sample), sample=None)

    def softened(self, **widths: Array) -> Problem:
        return self._with(softening=cast(Softening(**widths)))

    def without_boxes(self) -> Problem:
        """With every bound mapped away to infinity, and otherwise the same coordinates."""
        regions, standing = (
            [dataclasses.replace(r, boxed=False) for r in rs] for rs in (self.regions, self.space.regions)
        )
        space = dataclasses.replace(self.space, regions=tuple(standing))
        start = np.where(self.free, space.encode(self.params, regions), 0)
        return dataclasses.replace(
            self._with(space=space), regions=regions, start=start, edges=edges_of(space, regions)
        )

    def holding(self, held: Array) -> Problem:
        return dataclasses.replace(self, free=self.free & ~held, sample=None)

    def priors_of(self, model: Model) -> dict[int, Any]:
        """By slot, for a model like this one whose priors are not hierarchical."""
        priors = [
            p
            for name in sorted(self.params)
            for p in per_leaf("prior", model.prior.get(name), self.params[name], is_distribution)
        ]
        return {i: prior for i, prior in enumerate(priors) if prior is not None}

    def with_priors(self, priors: dict[int, Any]) -> Problem:
        """The same rows under priors of the same kinds and supports."""
        by_slot = [priors.get(i) for i in range(len(self.priors))]
        return dataclasses.replace(self._with(priors=(cast(priors),)), priors=by_slot)

    def with_data(self, data: Data) -> Problem:
        """Other rows of the same shapes, for a function that is not linear."""
        resolution = None if self.objective.resolution is None else resolution_of(data.y, data.weights)
        changed = dataclasses.replace(self._with(resolution=resolution), data=data)
        return dataclasses.replace(changed, objective=changed.in_one_block(), sample=None)

    def with_weights(self, weights: Array) -> Problem:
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

    def _with(self, **changes: Any) -> Problem:
        return dataclasses.replace(self, objective=dataclasses.replace(self.objective, **changes))


def edges_of(space: Space, regions: list[Region]) -> Array:
    return space.join([0 if s.centred else r.edge_count(s.shape) for r, s in zip(regions, space.slots, strict=True)])


def resolution_of(y: Array, weights: Array | None) -> Array:
    """The rounding of each column of targets."""
    size = mean(derived(abs, y), weights)
    return cast(_ROUNDINGS_OF_Y * epsilon() * namespace(size).where(size > 0, size, 1.0))


def _count_positive(weights: Array) -> Array:
    return (weights > 0).sum()
