"""A proof, from its code, that a callable treats each row alone.

No numeric probe can rule out `x - x.mean()`. So the callable is traced with a symbolic number of rows, and
every operation that touches that axis must be one that is known to keep rows apart.
"""

import math
from collections.abc import Callable
from typing import Any

import jax

from mapml.arrays import Params, Tree
from mapml.networks import Network
from mapml.objective.programs import called
from mapml.objective.tracing import spec

_ROW_BY_ROW = frozenset(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    broadcast_in_dim cbrt ceil clamp concatenate convert_element_type copy copy_p cos cosh digamma div
    dot_general dynamic_slice eq erf erf_inv erfc exp exp2 expm1 floor gather ge gt igamma igammac integer_pow
    is_finite le lgamma log log1p logistic lt max min mul ne neg not or pow reduce_and reduce_max reduce_min
    reduce_or reduce_prod reduce_sum rem reshape round rsqrt select_n sign sin sinh slice split sqrt square
    squeeze stack stop_gradient sub tan tanh transpose unstack xor""".split()  # noqa: SIM905
)
_WINDOWED = frozenset(["conv_general_dilated", "pad", "reduce_window_max", "reduce_window_min", "reduce_window_sum"])


def is_rowwise(function: Callable[..., Any], count: int, params: Params, *args: Tree) -> bool:
    """Whether `function(params, *args)` provably keeps apart the `count` rows on the first axis of `args`."""
    if isinstance(function, Network):
        return True
    (rows,) = jax.export.symbolic_shape("rows", constraints=["rows >= 2"])
    args = jax.tree.map(lambda a: spec(a, rows if a.shape[:1] == (count,) else None), args)
    try:
        jaxpr: Any = jax.make_jaxpr(lambda *a: function(*a))(jax.tree.map(spec, params), *args)
    except Exception:  # It traced at the real shape, so any failure here means that it relies on the count.
        return False
    results = [v.aval.shape for v in jaxpr.outvars]
    leading = all(_row_axes(shape) == [0] if _row_axes(shape) else count not in shape for shape in results)
    return leading and _keeps_rows_apart(jaxpr, rows)


def _keeps_rows_apart(jaxpr: Any, rows: Any) -> bool:
    return all(_is_harmless(eqn, rows) for eqn in jaxpr.eqns)


def _is_harmless(eqn: Any, rows: Any) -> bool:
    name = eqn.primitive.name
    if (inner := called(eqn)) is not None:
        return _keeps_rows_apart(inner, rows)
    inputs, outputs = ([v.aval.shape for v in variables] for variables in (eqn.invars, eqn.outvars))
    carrying = [shape for shape in inputs if _row_axes(shape)]
    if not carrying and not any(map(_row_axes, outputs)):
        return name != "dim_as_value"
    if name in _WINDOWED:
        return all(shape[0] == rows for shape in outputs) and _slides_within_rows(eqn, inputs)
    if name not in _ROW_BY_ROW or any([s[i] for i in _row_axes(s)] != [rows] for s in carrying + outputs):
        return False
    if name == "reshape":
        before = {math.prod(shape[: _row_axes(shape)[0]]) for shape in carrying + outputs}
        return len(before) == 1 and eqn.params["dimensions"] is None
    return name != "gather" or not _row_axes(inputs[0]) or rows in eqn.params["slice_sizes"]


def _slides_within_rows(eqn: Any, inputs: list[tuple[Any, ...]]) -> bool:
    """Whether a convolution, pooling or padding leaves the first axis alone, and only that axis has the rows."""
    options = eqn.params
    if _row_axes(inputs[0]) != [0] or any(map(_row_axes, inputs[1:])):
        return False
    if "dimension_numbers" in options:
        return options["dimension_numbers"].lhs_spec[0] == 0 == options["dimension_numbers"].out_spec[0]
    if "padding_config" in options:
        return not any(options["padding_config"][0])
    return options["window_dimensions"][0] == 1 and not any(options["padding"][0])


def _row_axes(shape: tuple[Any, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if jax.export.is_symbolic_dim(size)]
