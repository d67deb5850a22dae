"""A `Region` as a NumPyro constraint, since NumPyro's own cannot bound some entries and leave others free."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints, transforms

from mapml.arrays import Array, cast
from mapml.objective.regions import Region


def support_of(region: Region, shape: tuple[int, ...]) -> Any:
    """NumPyro's own constraint where it has one."""
    if region.bounds is None:
        return constraints.real if region.joint is None else cast(region.joint)
    return constraints.positive if region.positive and region.joint is None else Within(cast(region), shape)


class _OfRegion:
    def __init__(self, region: Region, shape: tuple[int, ...]) -> None:
        self.region, self.shape = region, shape

    def tree_flatten(self) -> Any:
        return (self.region,), (("region",), {"shape": self.shape})

    @np.errstate(all="ignore")
    def _each(self, function: Any, values: Array, shape: tuple[int, ...]) -> Any:
        """A region takes one value at a time, and NumPyro may pass a stack."""
        values = jnp.asarray(values)
        for _ in range(values.ndim - len(shape)):
            function = jax.vmap(function)
        return function(values)


class Within(_OfRegion, constraints.Constraint):
    @property
    def event_dim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def __call__(self, value: Array) -> Array:
        return self._each(lambda one: ~jnp.isnan(self.region.inverse(one)).any(), value, self.shape)

    def feasible_like(self, prototype: Array) -> Array:
        return Onto(self.region, self.shape)(jnp.zeros(Onto(self.region, self.shape).inverse_shape(prototype.shape)))


class Onto(_OfRegion, transforms.Transform):
    @property
    def domain(self) -> Any:  # type: ignore[override]
        return constraints.independent(constraints.real, len(self._free_shape))

    @property
    def codomain(self) -> Any:  # type: ignore[override]
        return Within(self.region, self.shape)

    def __call__(self, free: Array) -> Array:
        return self._each(lambda one: self.region.forward(one)[0], free, self._free_shape)

    def _inverse(self, value: Array) -> Array:
        return self._each(self.region.inverse, value, self.shape)

    def log_abs_det_jacobian(self, free: Array, value: Array, intermediates: Any = None) -> Array:
        return self._each(lambda one: self.region.forward(one)[1], free, self._free_shape)

    def forward_shape(self, shape: Any) -> Any:
        return (*shape[: len(shape) - len(self._free_shape)], *self.shape)

    def inverse_shape(self, shape: Any) -> Any:
        return self.region.free_shape(shape)

    @property
    def _free_shape(self) -> tuple[int, ...]:
        return self.region.free_shape(self.shape)


biject_to.register(Within, lambda within: Onto(within.region, within.shape))
