"""Users' callables as pytrees.

A notebook user edits the globals that a function reads, so each call traces it again. The trace selects
the compiled program, and the arrays it captured are passed as arguments: never stale, seldom recompiled.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify

from mapml.arrays import Params, Tree, as_array, is_traced, record, static, to_host, working_dtype
from mapml.compiling import compiled
from mapml.errors import InputError, listing, suggestion
from mapml.objective.programs import Program, interned


class MissingParameter(InputError):
    """A callable read a name that has no value."""


@record
class Traced:
    """A callable `(params, *args)` at fixed shapes. Parameters that it does not read may be left out."""

    captured: list[Any]
    program: Program = static()
    parameters: tuple[tuple[str, int], ...] = static()  # each name, and how many leaves it has
    result: Any = static()

    def __call__(self, params: Params, *args: Tree) -> Tree:
        leaves = [
            leaf
            for name, count in self.parameters
            for leaf in (jax.tree.leaves(params[name]) if name in params else [None] * count)
        ] + jax.tree.leaves(args)
        jaxpr = self.program.differentiable
        inputs = [
            np.zeros(var.aval.shape, var.aval.dtype) if leaf is None else as_array(leaf, var.aval.dtype)
            for leaf, var in zip(leaves, jaxpr.invars, strict=True)
        ]
        return self.result.unflatten(jax.core.eval_jaxpr(jaxpr, self.captured, *inputs))

    def shapes(self) -> Tree:
        return self.result.unflatten([spec(v.aval) for v in self.program.traced.outvars])

    def sources(self) -> Tree:
        """The result, with each array replaced by a bit mask of the input leaves that it depends on."""
        return self.result.unflatten(self.program.sources)

    def names_in(self, mask: int) -> set[str]:
        owners = [name for name, count in self.parameters for _ in range(count)]
        return {name for position, name in enumerate(owners) if mask >> position & 1}

    def reads(self) -> set[str]:
        return set().union(*map(self.names_in, self.program.sources))


def spec(value: Any, rows: Any = None) -> jax.ShapeDtypeStruct:
    shape = value.shape if rows is None else (rows, *value.shape[1:])
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(value.dtype))


def trace(role: str, function: Callable[..., Any], params: Params, *args: Tree) -> Traced:
    """Trace `function(params, *args)`, reporting the mistakes that users commonly make in one."""
    params, args = jax.tree.map(spec, (params, args))
    if getattr(function, "reads_no_globals", False):
        specs, structure = jax.tree.flatten((params, args))
        settings = working_dtype(), jax.config.values["jax_default_matmul_precision"]
        return _remembered(role, function, structure, tuple(specs), settings)
    return _afresh(role, function, params, args)


@functools.lru_cache(maxsize=32)
def _remembered(role: str, function: Callable[..., Any], structure: Any, specs: tuple[Any, ...], _: Any) -> Traced:
    return _afresh(role, function, *structure.unflatten(specs))


def _afresh(role: str, function: Callable[..., Any], params: Params, args: tuple[Tree, ...]) -> Traced:
    def traced() -> Traced:
        jaxpr, result = call(role, jax.make_jaxpr(lambda *a: function(*a), return_shape=True), params, *args)
        captured = [np.array(value) if isinstance(value, np.ndarray) else value for value in jaxpr.consts]
        parameters = tuple((name, len(jax.tree.leaves(params[name]))) for name in sorted(params))
        return Traced(captured, interned(Program(jaxpr)), parameters, jax.tree.structure(result))

    found = traced()
    if _may_be_rounded(found.captured) and not found.program.captures_checked:
        # While a 32-bit program that captured a NumPy array is cached, JAX hands its rounded copy to 64-bit
        # traces too. Nothing tells that from an array that is truly 32-bit, except letting the cache go.
        jax.clear_caches()
        found = traced()
        found.program.captures_checked = True
    return found


def _may_be_rounded(captured: list[Any]) -> bool:
    narrow = (isinstance(value, np.ndarray) and value.dtype in (np.float32, np.int32) for value in captured)
    return working_dtype() == np.float64 and any(narrow)


def call(role: str, function: Callable[..., Any], params: Params, *args: Tree) -> Any:
    try:
        return function(params, *args)
    except KeyError as error:
        name = error.args[0]
        columns = list(args[-1]) if args and isinstance(args[-1], Mapping) else []
        raise MissingParameter(
            f"The {role} reads {name!r}, which has no value. The parameters are {listing(params)}"
            + (f" and the columns of x are {listing(columns)}." if columns else ".")
            + (suggestion(name, [*params, *columns]) or " Give it a start in init, or a prior.")
        ) from error
    except jax.errors.TracerArrayConversionError as error:
        raise InputError(
            f"The {role} hands a JAX array to NumPy. Use jax.numpy, and index with jnp.asarray(table)[i]."
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise InputError(
            f"The {role} needs a parameter or x as a Python number. Use jax.numpy for math, jnp.where for if."
        ) from error


def dtypes_for(x: Tree, attempt: Callable[[Tree], Any]) -> tuple[Tree, Any]:
    """Shapes and dtypes of `x` that `attempt` accepts, and what it returned.

    Integers overflow and wrap in silence, so they become floats unless the callable needs them as indices.
    """
    leaves, structure = jax.tree.flatten(x)
    real = working_dtype()

    def with_integers(kept: set[int]) -> tuple[Tree, Any]:
        exact = [jax.dtypes.canonicalize_dtype(bool if a.dtype == bool else int) for a in leaves]
        specs = [jax.ShapeDtypeStruct(a.shape, exact[i] if i in kept else real) for i, a in enumerate(leaves)]
        return structure.unflatten(specs), attempt(structure.unflatten(specs))

    kept = {i for i, leaf in enumerate(leaves) if leaf.dtype.kind in "biu"}
    try:
        return with_integers(set())
    except TypeError, IndexError:
        if not kept:
            raise
    accepted = with_integers(kept)
    for position in sorted(kept):
        try:
            accepted = with_integers(kept - {position})
        except TypeError, IndexError:
            continue
        kept -= {position}
    return accepted


def convert(x: Tree, specs: Tree) -> Tree:
    return jax.tree.map(lambda leaf, wanted: as_array(leaf, wanted.dtype), x, specs)


def check_indices(function: Traced, params: Params, x: Tree) -> None:
    """JAX clamps an index that is out of range, so groups numbered from 1 would share a value in silence."""
    if is_traced(function, params, x):
        return
    error = _index_error(function, params, x)
    if not is_traced(error) and (message := to_host(error).get()):
        raise InputError(f"The function uses x as an index, and found {message} Indices count from 0.")


@compiled()
def _index_error(function: Traced, params: Params, x: Tree) -> Any:
    return checkify.checkify(lambda: function(params, x), checkify.index_checks)()[0]
