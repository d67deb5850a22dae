"""Traces of users' callables, which compare by content so that equal code shares one compiled program."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

_DERIVATIVE_RULES = ("custom_jvp_call", "custom_vjp_call")
_CALLS = ("jit", "closed_call", *_DERIVATIVE_RULES)


class Program:
    """A jaxpr, whose captured arrays stay outside it as arguments."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        # A program outlives its call, so it must not keep the captured arrays.
        self.traced = jaxpr.with_consts([None] * len(jaxpr.consts))
        self.key = _fingerprint(self.traced)
        if any(eqn.primitive.name == "custom_jvp_call" for eqn in equations(self.traced)):
            self.key = (self.key, _derivative_fingerprint(self.traced))
        self._hash = hash(self.key)
        self.captures_checked = False

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)

    @functools.cached_property
    def differentiable(self) -> Any:
        return _rewrite(self.traced)

    @functools.cached_property
    def forward_only(self) -> bool:
        """Reverse mode cannot pass through a loop of unknown length, as in an ODE solver."""
        return any(eqn.primitive.name == "while" for eqn in equations(self.traced))

    @functools.cached_property
    def sources(self) -> list[int]:
        """For each output, a bit mask of the inputs that it depends on."""
        return _sources(self.traced, [1 << i for i in range(len(self.traced.invars))])


@functools.lru_cache(maxsize=256)
def interned(program: Program) -> Program:
    """The first program seen that equals this one, with whatever has been worked out about it."""
    return program


def called(eqn: Any) -> Any:
    """The jaxpr of an equation that merely calls one."""
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")) if eqn.primitive.name in _CALLS else None


def equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def _fingerprint(jaxpr: Any) -> Hashable:
    ids: dict[Any, int] = {}

    def atoms(variables: Any) -> Hashable:
        return tuple(
            (v.aval, _content(np.asarray(v.val)) if isinstance(v, core.Literal) else ids.setdefault(v, len(ids)))
            for v in variables
        )

    def options(eqn: Any) -> Hashable:
        # A derivative rule is a new closure at every trace, so it is compared through its own trace instead.
        return _fingerprint(called(eqn)) if eqn.primitive.name in _DERIVATIVE_RULES else _content(eqn.params)

    inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
    body = tuple((eqn.primitive, atoms(eqn.invars), options(eqn), atoms(eqn.outvars)) for eqn in jaxpr.eqns)
    return inputs, body, atoms(jaxpr.outvars)


def _content(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr):
        return _fingerprint(value), _content(value.consts)
    if isinstance(value, dict):
        return _content(sorted(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_content, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if hasattr(value, "__array__") and not isinstance(value, type):
        return np.shape(value), np.asarray(value).tobytes()
    return value if isinstance(value, Hashable) else object()


def _derivative_fingerprint(jaxpr: Any) -> Hashable:
    def derivative(consts: Any, inputs: Any) -> Any:
        tangents = [a if jnp.issubdtype(a.dtype, jnp.inexact) else np.zeros(a.shape, jax.float0) for a in inputs]
        return jax.jvp(lambda *a: jax.core.eval_jaxpr(_rewrite(jaxpr), consts, *a), inputs, tangents)

    specs = [[_spec(v) for v in variables] for variables in (jaxpr.constvars, jaxpr.invars)]
    return _content(jax.make_jaxpr(derivative)(*specs))


def _sources(jaxpr: Any, inputs: list[int]) -> list[int]:
    masks = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Any) -> list[int]:
        return [0 if isinstance(v, core.Literal) else masks.get(v, 0) for v in variables]

    for eqn in jaxpr.eqns:
        if (inner := called(eqn)) is not None:
            outputs = _sources(inner, read(eqn.invars))
        else:
            outputs = [functools.reduce(int.__or__, read(eqn.invars), 0)] * len(eqn.outvars)
        masks.update(zip(eqn.outvars, outputs, strict=True))
    return read(jaxpr.outvars)


def _rewrite(jaxpr: Any) -> Any:
    """The same values, with forward derivatives wherever the mathematics has them.

    JAX differentiates `sqrt(rate * t)` and `(dose / half) ** hill` to 0 x inf = NaN on a row where the data
    are zero, and refuses forward mode to a `custom_vjp` such as `odeint`.
    """
    return jaxpr.replace(eqns=[_rewritten(eqn) for eqn in jaxpr.eqns])


def _rewritten(eqn: Any) -> Any:
    name, last = eqn.primitive.name, (eqn.invars or [None])[-1]
    whole_power = isinstance(last, core.Literal) and np.all(np.asarray(last.val) % 1 == 0)
    if name == "sqrt" or (name == "pow" and not whole_power):
        return _as_call(eqn, _safe_root)
    if name == "custom_vjp_call":
        return _as_call(eqn, core.jaxpr_as_fun(_rewrite(eqn.params["call_jaxpr"])))
    if name in (*_CALLS[:2], "scan", "while"):
        inner = {key: _rewrite(value) for key, value in eqn.params.items() if isinstance(value, core.Jaxpr)}
        return eqn.replace(params=eqn.params | inner)
    return eqn


def _as_call(eqn: Any, function: Any) -> Any:
    (call,) = jax.make_jaxpr(jax.jit(lambda *args: function(*args)))(*map(_spec, eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _safe_root(base: Any, exponent: Any = None) -> Any:
    safe = jnp.where(base == 0, 1, base)
    if exponent is None:
        return jnp.where(base == 0, 0, jax.lax.sqrt(safe))
    at_zero = jnp.where(exponent < 0, jnp.inf, exponent == 0).astype(base.dtype)
    return jnp.where(base == 0, at_zero, jax.lax.pow(safe, exponent))


def _spec(variable: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype, weak_type=variable.aval.weak_type)
