"""`jax.jit` for programs that often run on a few numbers, where compiling and passing arguments take all the time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Tree, record, static, under_trace

_SMALL_BYTES = 1 << 21
_MOST_PROGRAMS = 64  # of each function
_PACK_UP_TO = 4096  # numbers in one array
_OPTIMISE_FROM = 1024  # numbers in all; on fewer, optimising adds a third to the first call and saves little later

type Kinds = tuple[tuple[tuple[int, ...], np.dtype] | None, ...]  # the shape and type of each leaf that is packed


class Compiled:
    """Small host arguments travel as one array, and so do the results, which then come back as NumPy arrays."""

    def __init__(self, function: Callable[..., Any], static_argnums: tuple[int, ...] = ()) -> None:
        self._function, self._static = function, static_argnums
        self.plain = jax.jit(function, static_argnums=static_argnums)
        # Evicting a program frees its code, so sizes that cannot share one do not fill memory.
        self._packed = functools.lru_cache(maxsize=_MOST_PROGRAMS)(self._program_for)

    def __call__(self, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten([arg for i, arg in enumerate(args) if i not in self._static])
        dtype, kinds, small, others, size = np.dtype(jax.dtypes.canonicalize_dtype(float)), [], [], [], 0
        for leaf in leaves:
            if isinstance(leaf, np.ndarray | np.generic) and leaf.size <= _PACK_UP_TO and _is_exact(leaf.dtype, dtype):
                kinds.append((leaf.shape, leaf.dtype))
                small.append(leaf)
                continue
            size += getattr(leaf, "nbytes", 0)
            if size > _SMALL_BYTES or isinstance(leaf, jax.Array | jax.core.Tracer):
                return self.plain(*args)
            kinds.append(None)  # type: ignore[arg-type]
            others.append(leaf)
        if under_trace():
            return self.plain(*args)
        signature = structure, tuple(kinds), tuple(args[i] for i in self._static)
        program = self._packed(signature, *map(np.shape, others))
        cells, rest = program(np.concatenate([np.zeros(0), *small], axis=None, dtype=dtype), others)
        return cells.structure.unflatten(_unpacked(np.asarray(cells.values), cells.kinds, map(np.asarray, rest)))

    def _program_for(self, signature: Any, *shapes: tuple[int, ...]) -> Callable[..., Any]:
        packed = functools.wraps(self._function)(lambda *arrays: self._on_packed(signature, *arrays))
        is_tiny = sum(map(math.prod, [*shapes, *(kind[0] for kind in signature[1] if kind)])) < _OPTIMISE_FROM
        return jax.jit(packed, compiler_options={"xla_backend_optimization_level": 0} if is_tiny else None)

    def _on_packed(self, signature: Any, cells: Array, others: list[Array]) -> tuple[_Packed, list[Array]]:
        structure, kinds, fixed = signature
        args = structure.unflatten(_unpacked(cells, kinds, iter(others)))
        for position, value in zip(self._static, fixed, strict=True):
            args.insert(position, value)
        leaves, structure = jax.tree.flatten(self._function(*args))
        leaves = [jnp.asarray(leaf) for leaf in leaves]
        kinds = tuple(
            (a.shape, a.dtype) if a.size <= _PACK_UP_TO and _is_exact(a.dtype, cells.dtype) else None for a in leaves
        )
        small = [a.astype(cells.dtype).reshape(-1) for a, kind in zip(leaves, kinds, strict=True) if kind]
        rest = [a for a, kind in zip(leaves, kinds, strict=True) if not kind]
        return _Packed(jnp.concatenate([jnp.zeros(0, cells.dtype), *small]), structure, kinds), rest


@record
class _Packed:
    values: Array
    structure: Any = static()
    kinds: Kinds = static()


def compiled(*static_argnums: int) -> Callable[[Callable[..., Any]], Compiled]:
    return functools.partial(Compiled, static_argnums=static_argnums)


@functools.cache
def _is_exact(dtype: np.dtype, carrier: np.dtype) -> bool:
    return dtype.kind in "biuf" and np.can_cast(dtype, carrier) and (dtype.kind == "f" or dtype.itemsize < 8)


def _unpacked(cells: Array, kinds: Kinds, others: Any) -> list[Tree]:
    leaves, first = [], 0
    for kind in kinds:
        if kind is None:
            leaves.append(next(others))
            continue
        shape, dtype = kind
        leaf = cells[first : (first := first + math.prod(shape))].reshape(shape)
        leaves.append(leaf if dtype == cells.dtype else leaf.astype(dtype))
    return leaves
