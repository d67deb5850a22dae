"""Where a parameter may lie, and the map to there from unconstrained coordinates."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints

from mapml.arrays import Array, as_float, cast, namespace, record, static, to_host


@record
class Region:
    """Bounds on each entry, which may be infinite, and perhaps a joint NumPyro constraint such as a simplex."""

    bounds: tuple[Array, Array] | None = None
    joint: Any = None
    positive: bool = static(default=False)  # the bounds are (0, inf), the commonest and cheapest case
    boxed: bool = static(default=False)  # the coordinates are the values, and the solver keeps to the bounds
    fenced: bool = static(default=False)  # boxed, with the Jacobian of a map for its barrier, which is NaN outside

    @property
    def everywhere(self) -> bool:
        return self.bounds is None and self.joint is None

    def __and__(self, other: Region) -> Region:
        if self.everywhere or other.everywhere:
            return other if self.everywhere else self
        joint = other.joint if self.joint is None else self.joint
        if self.bounds is None or other.bounds is None:
            return replace(other if self.bounds is None else self, joint=joint)
        xp = namespace(self.bounds, other.bounds)
        bounds = xp.maximum(self.bounds[0], other.bounds[0]), xp.minimum(self.bounds[1], other.bounds[1])
        return Region(bounds, joint, self.positive and other.positive)

    def free_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape if self.joint is None else tuple(biject_to(self.joint).inverse_shape(shape))

    def forward(self, free: Array, counted: Array = True) -> tuple[Array, Array]:
        """The constrained value, and the log of the map's Jacobian determinant over the `counted` entries."""
        value, log_jacobian = free, jnp.zeros(())
        if self.joint is not None:
            transform = biject_to(self.joint)
            value = transform(free)
            log_jacobian = jnp.sum(transform.log_abs_det_jacobian(free, value))
        if self.fenced:
            gaps = jnp.stack([value - self.limits()[0], self.limits()[1] - value])
            return value, jnp.log(jnp.where(counted & (gaps != 0) & (gaps < np.inf), gaps, 1)).sum()
        if not self._squashes:
            return value, log_jacobian
        value, log_slopes = (jnp.exp(value), value) if self.positive else _squash(value, *self.limits())
        return value, log_jacobian + jnp.sum(counted * log_slopes)

    def inverse(self, value: Array) -> Array:
        """Infinite on the region's edge, and NaN outside it."""
        if self._squashes:
            value = _unsquash(value, *self.limits())
        if self.joint is None:
            return value
        value = jnp.asarray(value)
        return to_host(jnp.where(jnp.all(self.joint(value)), biject_to(self.joint).inv(value), jnp.nan))

    def limits(self) -> tuple[Array, Array]:
        return cast((-np.inf, np.inf)) if self.bounds is None else self.bounds

    def edge_count(self, shape: tuple[int, ...]) -> Array:
        """For each coordinate: 1 if it nears a bound as it falls, 2 if also as it rises, else 0."""
        if self.joint is not None or self.boxed or self.bounds is None:
            return np.zeros(self.free_shape(shape), int)
        xp = namespace(self.bounds)
        return sum(xp.isfinite(bound).astype(int) for bound in self.limits()) + np.zeros(shape, int)

    @property
    def _squashes(self) -> bool:
        """Squashing keeps an order, but would break any other joint constraint."""
        keeps_joint = self.joint is None or self.joint is constraints.ordered_vector
        return self.bounds is not None and keeps_joint and not self.boxed


def region(constraint: Any) -> Region:
    """Raises NotImplementedError for a constraint that no smooth map reaches, such as the integers."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if constraint is None or constraint is constraints.real:
        return Region()
    if constraint.is_discrete:
        raise NotImplementedError
    if not (hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")):
        biject_to(constraint)
        return Region(joint=cast(constraint))
    bounds = getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)
    positive = constraint is constraints.positive or constraint is constraints.nonnegative
    return Region(cast((as_float(bounds[0]), as_float(bounds[1]))), positive=positive)


def _squash(free: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    lower, upper = jnp.where(has_lower, lower, 0.0), jnp.where(has_upper, upper, 0.0)
    width = jnp.where(has_lower & has_upper, upper - lower, 1.0)
    # Three forms of one sigmoid, each keeping its digits near the nearest end or the middle.
    between = jnp.select(
        [free < -1, free > 1],
        [lower + width * jax.nn.sigmoid(free), upper - width * jax.nn.sigmoid(-free)],
        (lower + upper) / 2 + width / 2 * jnp.tanh(free / 2),
    )
    distance = jnp.exp(jnp.where(has_lower ^ has_upper, free, 0.0))
    cases = [has_lower & has_upper, has_lower, has_upper]
    value = jnp.select(cases, [between, lower + distance, upper - distance], free)
    slope = jnp.log(width) + jax.nn.log_sigmoid(free) + jax.nn.log_sigmoid(-free)
    return value, jnp.select(cases, [slope, free, free], 0.0)


def _unsquash(value: Array, lower: Array, upper: Array) -> Array:
    xp = namespace(value, lower, upper)
    above, below = xp.log(value - lower), xp.log(upper - value)
    return xp.where(
        xp.isfinite(lower),
        xp.where(xp.isfinite(upper), above - below, above),
        xp.where(xp.isfinite(upper), below, value),
    )
