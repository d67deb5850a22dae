"""The map from one unconstrained vector to the user's parameters."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from mapml.arrays import Array, Params, Tree, cast, namespace, record, static
from mapml.objective.design import Design
from mapml.objective.regions import Region, region
from mapml.objective.tracing import Traced


class Slot(NamedTuple):
    """One array among the parameters."""

    path: tuple[Any, ...]  # its name, then its keys within that parameter
    shape: tuple[int, ...]
    free_shape: tuple[int, ...] | None  # None if it is wholly fixed
    centred: bool  # a softmax ignores its mean over classes, so that is held at zero

    @property
    def label(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def size(self) -> int:
        return 0 if self.free_shape is None else math.prod(self.free_shape)


class Decoded(NamedTuple):
    params: Params
    working: list[Array]  # the leaves, in the design's coordinates
    regions: list[Region]
    log_jacobian: Array


@record
class Space:
    regions: tuple[Region, ...]
    moving: tuple[Traced, ...]  # supports that depend on other parameters, as {slot: constraint}, in order
    fixed: tuple[Array | None, ...]
    design: Design | None
    slots: tuple[Slot, ...] = static()
    structure: Any = static()

    @functools.cached_property
    def size(self) -> int:
        return sum(slot.size for slot in self.slots)

    def split(self, vector: Array) -> list[Array | None]:
        ends = itertools.accumulate(slot.size for slot in self.slots)
        return [
            None if slot.free_shape is None else vector[end - slot.size : end].reshape(slot.free_shape)
            for slot, end in zip(self.slots, ends, strict=True)
        ]

    def join(self, pieces: list[Any]) -> Array:
        """One vector from a value, or an array, for each slot."""
        xp = namespace(pieces)
        pairs = [(p, slot.free_shape) for p, slot in zip(pieces, self.slots, strict=True) if slot.size]
        return xp.concatenate([xp.full(shape, piece).reshape(-1) for piece, shape in pairs])

    def free_entries(self) -> Array:
        """Which entries of the flattened parameters are not fixed."""
        xp = namespace(self.fixed)
        masks = [
            np.ones(s.shape, bool) if f is None else xp.isnan(f) for s, f in zip(self.slots, self.fixed, strict=True)
        ]
        return xp.concatenate([mask.reshape(-1) for mask in masks])

    def entries(self, chosen: Array) -> Array:
        """Which entries of the flattened parameters are, each alone, one of the `chosen` coordinates."""
        sizes = [math.prod(slot.shape) for slot in self.slots]
        firsts = np.cumsum([0, *(slot.size for slot in self.slots)])
        alone = np.repeat([slot.free_shape == slot.shape for slot in self.slots], sizes)
        source = np.concatenate([first + np.arange(size) for first, size in zip(firsts, sizes, strict=False)])
        return (chosen[..., source * alone] if np.ndim(chosen) else chosen) & alone

    def decode(self, vector: Array) -> Decoded:
        return self.from_pieces(self.split(vector))

    def from_pieces(self, pieces: list[Array | None]) -> Decoded:
        regions = list(self.regions)
        decoded = [self._constrain(i, piece, regions[i]) for i, piece in enumerate(pieces)]
        for supports in self.moving:
            for i, support in supports(self.structure.unflatten([value for value, _ in decoded])).items():
                regions[i] &= region(support)
                decoded[i] = self._constrain(i, pieces[i], regions[i])
        working = [value for value, _ in decoded]
        leaves = working if self.design is None else self.design.to_user(working)
        leaves = [_centred(leaf) if slot.centred else leaf for leaf, slot in zip(leaves, self.slots, strict=True)]
        log_jacobian = sum(log_jacobian for _, log_jacobian in decoded)
        return Decoded(self.structure.unflatten(leaves), working, regions, log_jacobian)

    def affine(self, decoded: Decoded) -> tuple[Array, Array] | None:
        """The slopes and level of a linear function."""
        return None if self.design is None else self.design.affine(decoded.working)

    def encode(self, params: Tree, regions: list[Region]) -> Array:
        """The vector that decodes to `params`; not finite where they are outside `regions` or on an edge."""
        leaves = jax.tree.leaves(params)
        working = leaves if self.design is None else self.design.to_working(leaves)
        pieces = [
            None if not slot.size else _to_contrasts(value) if slot.centred else place.inverse(value)
            for value, place, slot in zip(working, regions, self.slots, strict=True)
        ]
        return cast(self.join(pieces))

    def _constrain(self, position: int, piece: Array | None, place: Region) -> tuple[Array, Array]:
        fixed = self.fixed[position]
        if piece is None:
            return fixed, 0.0
        if self.slots[position].centred:
            return piece @ _contrasts(piece.shape[-1] + 1), 0.0
        if fixed is None:
            return place.forward(piece)
        free = jnp.isnan(fixed)
        value, log_jacobian = place.forward(jnp.where(free, piece, 0.0), free)
        return jnp.where(free, value, fixed), log_jacobian


def _contrasts(classes: int) -> np.ndarray:
    """Orthonormal rows that each sum to zero (Helmert's)."""
    return cast(scipy.linalg.helmert(classes))


def _to_contrasts(value: Array) -> Array:
    return value @ _contrasts(value.shape[-1]).T


def _centred(value: Array) -> Array:
    return value - value.mean(axis=-1, keepdims=True)
