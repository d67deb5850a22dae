"""A linear function's parameters as one table, with a row for each output: its slopes, then its intercept."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array
from mapml.objective.rows import Block
from mapml.objective.space import Space


def slots(space: Space) -> tuple[int, ...]:
    assert space.design is not None
    return space.design.coefs + (() if space.design.intercept is None else (space.design.intercept,))


def shape(space: Space) -> tuple[int, int]:
    outputs = math.prod(space.slots[slots(space)[0]].shape[1:])
    return outputs, sum(math.prod(space.slots[i].shape) for i in slots(space)) // outputs


def outside(space: Space) -> np.ndarray:
    """The coordinates that are not in the table, such as a noise scale."""
    return np.flatnonzero(space.join([i not in slots(space) for i in range(len(space.slots))]))


def features(space: Space, block: Block) -> Array:
    """What the table's columns multiply."""
    design, centred = space.design, block.features
    assert design is not None and centred is not None
    columns = centred if design.shifted else centred + design.centre
    return columns if design.intercept is None else jnp.pad(columns, ((0, 0), (0, 1)), constant_values=1)


def from_step(space: Space, step: Array) -> Array:
    """The change that a step makes in the table. For unbounded slots the map is linear, and keeps lengths."""

    def table(vector: Array) -> Array:
        working = space.decode(vector).working
        return jnp.concatenate([working[i].reshape(-1, shape(space)[0]) for i in slots(space)]).T

    return jax.jvp(table, (jnp.zeros_like(step),), (step,))[1]


def to_step(space: Space, change: Array) -> Array:
    """The step that comes nearest to making a change in the table."""
    return jax.vjp(functools.partial(from_step, space), jnp.zeros(space.size, change.dtype))[1](change)[0]


def by_coordinate(space: Space, table: Array) -> Array:
    """The table's entry for each coordinate: their mean over the outputs for a contrast, and zero outside it."""
    pieces: list[Any] = [0.0] * len(space.slots)
    ends = np.cumsum([math.prod(space.slots[i].shape) // len(table) for i in slots(space)])
    for i, part in zip(slots(space), jnp.split(table.T, ends[:-1]), strict=True):
        entries = part.reshape(space.slots[i].shape)
        pieces[i] = entries.mean(axis=-1, keepdims=True) if space.slots[i].centred else entries
    return space.join(pieces)
