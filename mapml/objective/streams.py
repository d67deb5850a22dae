"""Columns that a compiled program reads without holding a copy: in place, or a block at a time from the host."""

import functools
import itertools
import math
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, record, static
from mapml.lazy import Lazy

ALIGNMENT = 64
_HALF = 1 << 16  # JAX narrows what passes to and from the host to 32 bits, so positions go in two halves
_NUMBERS = itertools.count()
_OPEN: weakref.WeakValueDictionary[int, Lazy] = weakref.WeakValueDictionary()


@record
class Window:
    """A large NumPy array as XLA can read it in place, which is from a 64-byte boundary."""

    cells: Array  # flat, from the first such boundary
    skipped: Array
    row_shape: tuple[int, ...] = static()

    @classmethod
    def onto(cls, column: np.ndarray) -> Window:
        cells = np.ascontiguousarray(column).reshape(-1)
        skipped = -cells.ctypes.data % ALIGNMENT // cells.itemsize
        # Its length must not depend on the address, or each new array would compile again.
        return cls(cells[skipped:][: cells.size - ALIGNMENT // cells.itemsize], np.int32(skipped), column.shape[1:])

    def read(self, first: Array, count: int) -> Array:
        row = math.prod(self.row_shape)
        cells = jax.lax.dynamic_slice_in_dim(self.cells, first * row - self.skipped, count * row)
        return cells.reshape(count, *self.row_shape)

    def at(self, positions: Array) -> Array:
        return jax.vmap(lambda position: self.read(position, 1)[0])(positions)


@record
class Stream:
    """Lazy rows, by number, so that other files share the compiled program."""

    number: Array
    row_shape: tuple[int, ...] = static()
    dtype: np.dtype = static()

    @classmethod
    def of(cls, column: Lazy) -> Stream:
        _OPEN[number := next(_NUMBERS)] = column
        return cls(np.int32(number), column.shape[1:], column.dtype)

    def read(self, first: Array, count: int) -> Array:
        return self._fetch(functools.partial(_run, count), first, count)

    def at(self, positions: Array) -> Array:
        return self._fetch(_picked, positions, len(positions))

    def _fetch(self, reader: Any, positions: Array, count: int) -> Array:
        is_wide, shape = self.dtype.itemsize == 8, (count, *self.row_shape)
        sent = jax.ShapeDtypeStruct(*(((*shape, 2), np.uint32) if is_wide else (shape, self.dtype)))
        halves = jnp.stack(jnp.divmod(positions, _HALF)).astype(np.int32)
        rows = jax.pure_callback(reader, sent, self.number, halves, vmap_method="sequential")
        return jax.lax.bitcast_convert_type(rows, self.dtype) if is_wide else rows


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA can read in place."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)


def _run(count: int, number: Array, halves: Array) -> np.ndarray:
    first = _joined(halves)
    return _narrow(_OPEN[int(number)][first : first + count])


def _picked(number: Array, halves: Array) -> np.ndarray:
    return _narrow(_OPEN[int(number)][_joined(halves)])


def _joined(halves: Array) -> np.ndarray:
    high, low = np.asarray(halves, np.int64)
    return high * _HALF + low


def _narrow(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows)[..., None].view(np.uint32) if rows.itemsize == 8 else rows
