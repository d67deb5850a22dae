"""Rows that are not held in memory."""

import mmap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mapml import memory
from mapml.arrays import Array, Distant, Tree, working_dtype
from mapml.errors import InputError
from mapml.threads import each_run, stretches, sum_over


class Lazy(Distant):
    """Rows that are read from a file, or computed from other rows, only as they are wanted."""

    def __init__(self, source: Tree, function: Callable[[Tree], Array] | None = None) -> None:
        self.source, self.function, self._is_wide = source, function, working_dtype() == np.float64
        first = self.rows(slice(1))
        self.shape, self.dtype = (len(jax.tree.leaves(source)[0]), *first.shape[1:]), first.dtype
        # A compiled program knows its streams only by number, so they are kept alive by their sources.
        self.offspring: list[Lazy] = []
        for parent in jax.tree.leaves(source):
            getattr(parent, "offspring", []).append(self)

    def rows(self, positions: np.ndarray | slice) -> np.ndarray:
        if self.function is None:
            return self.source[positions]
        some = jax.tree.map(lambda column: column[positions], self.source)
        try:
            with jax.enable_x64(self._is_wide), np.errstate(all="ignore"):  # This may be any thread.
                return np.asarray(self.function(some))
        except InputError as error:
            first = getattr(positions, "start", None)
            raise InputError(f"Counting from row {first}: {error}") if first else error from None

    def whole(self) -> np.ndarray:
        if self.function is None:
            return self.source
        memory.require(self.nbytes, "This needs all the rows in memory, which", "Use fewer rows.")
        table = np.empty(self.shape, self.dtype)

        def fill(run: slice) -> None:
            table[run] = self.rows(run)

        each_run(stretches(self), fill)
        return table

    def sum(self) -> Array:
        return sum_over(stretches(self), lambda run: self.rows(run).sum())

    def changed(self, dtype: np.dtype, row_shape: tuple[int, ...]) -> Lazy:
        if self.function is None and dtype == self.dtype and self.source.flags.c_contiguous:
            return Lazy(self.source.reshape(len(self), *row_shape))
        return Lazy(self, lambda rows: np.asarray(rows, dtype).reshape(len(rows), *row_shape))


def is_on_disk(value: Any) -> bool:
    base = value
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, mmap.mmap) and isinstance(value, np.ndarray)
