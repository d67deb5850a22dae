"""Precision and tracing.

Outside a JAX trace the edge of the library computes in NumPy, which compiles nothing. Under the caller's
`jit` or `vmap` the same lines run in `jax.numpy`. `namespace` and `may_hold` let them be written once.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.backend import backends
from jax.extend.core import get_opaque_trace_state

from mapml.errors import InputError

type Array = Any  # a NumPy array, a JAX array or a tracer
type Tree = Any
type Params = dict[str, Any]

_PLAIN = (np.ndarray, np.generic, float, int)
with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def static(**options: Any) -> Any:
    """A field of a `record` that selects the compiled program instead of being passed to it."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def record[T](cls: type[T]) -> type[T]:
    """Make a class a frozen dataclass and a pytree."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))


class Distant:
    """Rows that must not be copied whole, being on devices or on disk. Indexing them brings a few to the host."""

    shape: tuple[int, ...]
    dtype: np.dtype

    def rows(self, positions: np.ndarray | slice) -> np.ndarray:
        raise NotImplementedError

    def whole(self) -> np.ndarray:
        """For the few methods that cannot do without; refused if they would not fit."""
        raise NotImplementedError

    def changed(self, dtype: np.dtype, row_shape: tuple[int, ...]) -> Distant:
        raise NotImplementedError

    def sum(self) -> Array:
        raise NotImplementedError

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, positions: Any) -> np.ndarray:
        return self.rows(np.array([positions]))[0] if isinstance(positions, int | np.integer) else self.rows(positions)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.whole(), dtype)

    def astype(self, dtype: Any) -> Distant:
        return self if dtype == self.dtype else self.changed(np.dtype(dtype), self.shape[1:])

    def reshape(self, rows: int, *row_shape: int) -> Distant:
        shape = np.broadcast_to(0, self.shape[1:]).reshape(row_shape).shape
        return self if shape == self.shape[1:] else self.changed(self.dtype, shape)


def is_distant(*trees: Tree) -> bool:
    return _holds(Distant, trees)


def _holds(kind: type, trees: Tree) -> bool:
    for leaf in jax.tree_util.tree_leaves(trees):  # noqa: SIM110 (a small fit asks hundreds of times)
        if type(leaf) is not np.ndarray and isinstance(leaf, kind):
            return True
    return False


def is_traced(*trees: Tree) -> bool:
    return _holds(jax.core.Tracer, trees)


def under_trace() -> bool:
    """Whether the caller is inside `jit`, `vmap` or `grad`, even if it passed us no tracer."""
    return get_opaque_trace_state() != _UNTRACED


def namespace(*trees: Tree) -> Any:
    return jnp if is_traced(*trees) else np


def may_hold(condition: Array) -> bool:
    """False only if `condition` is known to be false everywhere, so work that depends on it can be skipped."""
    return is_traced(condition) or bool(np.asarray(condition).any())


def choose[T](condition: Array, if_true: T, if_false: T) -> T:
    """One of two like trees."""
    if not is_traced(condition):
        return if_true if condition else if_false
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def as_array(value: Any, dtype: Any = None) -> Array:
    """On the host, always a new view: JAX remembers, by identity, the precision it last gave an array."""
    if isinstance(value, _PLAIN):
        return np.asarray(value, dtype).view()
    if isinstance(value, Distant):
        return value if dtype is None else value.astype(dtype)
    return jnp.asarray(value, dtype) if is_traced(value) else np.asarray(value, dtype).view()


def as_float(value: Any) -> Array:
    """float64 on the host, the caller's precision under a trace."""
    return as_array(value, float)


def to_host[T](tree: T) -> T:
    return jax.tree.map(lambda a: a if type(a) is np.ndarray or isinstance(a, jax.core.Tracer) else np.asarray(a), tree)


def lengthened[T](tree: T, size: int) -> T:
    """Host arrays with their last row repeated up to `size`."""
    return jax.tree.map(lambda a: a if len(a) == size else a.take(np.arange(size), axis=0, mode="clip"), tree)


def working_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def cast[T](tree: T) -> T:
    """Every leaf as a float of the working precision, so that a 1 and a 1.0 share one compiled program."""
    dtype = working_dtype()
    if isinstance(tree, _PLAIN):
        return np.asarray(tree, dtype).view()  # type: ignore[return-value]
    return jax.tree.map(lambda leaf: as_array(leaf, dtype), tree)


def epsilon() -> float:
    return float(np.finfo(working_dtype()).eps)


def as_key(key: Any) -> Array:
    if isinstance(key, bool) or not isinstance(key, int | np.integer | jax.Array | np.ndarray):
        raise InputError(f"key must be an integer or a JAX key, not {key!r}.")
    is_seed = np.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer)
    return jax.random.key(key) if is_seed else key


def host_random(key: Any) -> np.random.Generator:
    """A NumPy generator seeded by `key`, for small draws that are not worth a compilation."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        return np.random.default_rng([0, int(key) % 2**32] if int(key) < 2**32 else int(key))
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(key))))


@contextmanager
def precision(dtype: Any = None) -> Iterator[None]:
    """Compute in `dtype` (float64 by default, float32 on a TPU) without touching any global setting.

    Under the caller's trace their precision is kept: JAX cannot mix the two in one program.
    """
    if dtype is not None and dtype not in (np.float32, np.float64, float, "float32", "float64"):
        raise InputError(f"dtype must be float32 or float64, not {dtype!r}.")
    if is_traced_call := under_trace():
        double = working_dtype() == np.float64
    elif dtype is None:
        double = jax.default_backend() != "tpu"
    else:
        double = np.dtype(dtype) == np.float64
    # The caller's mesh would claim every small program. Sharded rows bring their own.
    no_mesh = nullcontext() if is_traced_call or jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)
    # A CPU always keeps every digit, but asking for that makes its matrix-vector products four times slower.
    products = "highest" if is_traced_call or set(backends()) != {"cpu"} else None
    with no_mesh, jax.enable_x64(double), jax.default_matmul_precision(products), np.errstate(all="ignore"):
        yield
