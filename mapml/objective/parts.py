"""What can be learnt of a model's function and likelihood from their traces."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from mapml import likelihoods
from mapml.arrays import Array, Params, Tree, cast, under_trace
from mapml.data import Data
from mapml.devices import arrays_of, split_of
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.networks import Network
from mapml.objective.distributions import check_likelihood, is_kinked, is_location_scale, unwrapped
from mapml.objective.independence import is_rowwise
from mapml.objective.rows import padded_count
from mapml.objective.tracing import Traced, call, check_indices, convert, dtypes_for, spec, trace
from mapml.passes import spread_sample, take
from mapml.threads import stretches

_ROWS_TO_PROBE = 256


class Noise(NamedTuple):
    names: frozenset[str]  # free parameters that set only its spread
    may_collapse: bool  # it has a scale that the fit could drive to zero
    least_squares: bool  # it is Gaussian, with one free scale for all outputs or for each


@dataclasses.dataclass(frozen=True)
class Parts:
    """A model's function and likelihood in the form that a compiled program takes."""

    model: Model
    params: Params
    function: Traced | None  # None if it is linear
    likelihood: Any  # ready, or traced
    x: Tree  # shapes and dtypes
    outputs: Tree
    y_shape: tuple[int, ...] = ()

    @property
    def is_ready(self) -> bool:
        return self.function is None and isinstance(self.likelihood, ReadyLikelihood)

    def check(self, y_shape: tuple[int, ...], weighted: bool) -> None:
        if isinstance(self.likelihood, Traced):
            check_likelihood(self.likelihood.shapes(), y_shape, weighted)
        else:
            self.likelihood.check_outputs(self.outputs, y_shape)

    def function_reads(self) -> set[str]:
        if self.function is not None:
            return self.function.reads()
        intercept = ["intercept"] if has_intercept(self.model) else []
        return {*(path[0] for path in linear_terms(self.model) or ()), *intercept}

    def likelihood_reads(self) -> set[str]:
        traced = isinstance(self.likelihood, Traced)
        return self.likelihood.reads() if traced else set(self.likelihood.parameter_names())

    def reads(self) -> set[str]:
        return self.function_reads() | self.likelihood_reads()

    def noise(self, free: set[str]) -> Noise:
        if isinstance(self.likelihood, ReadyLikelihood):
            names = (free & self.likelihood_reads()) - self.function_reads()
            may_collapse = "sigma" in names or type(self.likelihood) is likelihoods.Heteroscedastic
            return Noise(frozenset(names), may_collapse, bool(names) and type(self.likelihood) is likelihoods.Gaussian)
        sources = unwrapped(self.likelihood.sources())
        if not is_location_scale(sources) or self._is_joint():
            return Noise(frozenset(), False, False)
        scale_reads = self.likelihood.names_in(sources.scale) & free
        names = scale_reads - self.likelihood.names_in(sources.loc) - self.function_reads()
        output_bits = (1 << len(jax.tree.leaves(self.outputs))) - 1
        varies = bool(sources.scale >> len(jax.tree.leaves(self.params)) & output_bits)
        count = sum(leaf.size for name in names for leaf in jax.tree.leaves(self.params[name]))
        plain = not varies and names == scale_reads and count in (1, np.prod(self.y_shape[1:]))
        return Noise(frozenset(names), varies or bool(scale_reads), plain and type(sources) is dist.Normal)

    def is_kinked(self) -> bool:
        if isinstance(self.likelihood, Traced):
            return is_kinked(self.likelihood.shapes())
        return type(self.likelihood) is likelihoods.Laplace

    def is_rowwise(self) -> bool:
        """Whether rows may be split: by the user's word or by proof, never by a guess."""
        model, count = self.model, self.y_shape[0]
        if isinstance(self.likelihood, Traced) and (
            self._is_joint() or not is_rowwise(model.likelihood, count, self.params, self.outputs, self.x)
        ):
            return False
        return self.function is None or model.rowwise or is_rowwise(model.function, count, self.params, self.x)

    def padded_count(self, rows: int) -> int:
        """A row may be costly to the user's own code, so a few of them get fewer more, and a lone one none."""
        return padded_count(rows) if self.is_ready or rows > 16 else 1 if rows == 1 else 16

    def resized(self, rows: int) -> Parts | None:
        """The same parts for blocks of `rows` rows, or None if rows may not be split or added.

        Code with the same trace does the same to these rows, so the proof and the new trace are kept for it.
        """
        x, outputs = jax.tree.map(
            lambda a: spec(a, rows) if a.shape[:1] == self.y_shape[:1] else a, (self.x, self.outputs)
        )
        code = {role: part for role in ("function", "likelihood") if isinstance(part := getattr(self, role), Traced)}
        known = _known(
            tuple((role, t.program, t.result) for role, t in code.items()), self.model.rowwise, self.y_shape, rows
        )
        if code and not known:
            known.append(self._traces_at(rows, code))
        if code and known[0] is None:
            return None
        traces: Any = {role: dataclasses.replace(t, **known[0][role]) for role, t in code.items()}
        return dataclasses.replace(self, x=x, outputs=outputs, y_shape=(rows, *self.y_shape[1:]), **traces)

    def _traces_at(self, rows: int, code: dict[str, Traced]) -> dict[str, dict[str, Any]] | None:
        if not self.is_rowwise():
            return None
        try:
            other = trace_parts(self.model, self.params, self.x, rows)
            other.check((rows, *self.y_shape[1:]), weighted=True)
        except Exception:  # It traced at the real size, so it holds an array of that size, whatever the user said.
            return None
        traces = {role: getattr(other, role) for role in code}
        if any(
            list(map(np.shape, t.captured)) != list(map(np.shape, code[role].captured)) for role, t in traces.items()
        ):
            return None
        return {role: {"program": t.program, "result": t.result} for role, t in traces.items()}

    def softmax_shifts(self, start: Params, x: Tree, candidates: list[int]) -> set[int]:
        """The leaves among `candidates` to which adding a constant across classes changes no probability."""
        if not isinstance(self.likelihood, likelihoods.Categorical | Traced):
            return set()
        if isinstance(self.likelihood, Traced) and not isinstance(self.likelihood.shapes(), dist.CategoricalLogits):
            return set()
        leaves, structure = jax.tree.flatten(start)
        candidates = [i for i in candidates if leaves[i].shape[-1:] > (1,)]
        if isinstance(self.model.function, Network) and isinstance(self.likelihood, likelihoods.Categorical):
            last, paths = self.model.function.output_paths(start), jax.tree.flatten_with_path(start)[0]
            return {i for i in candidates if (paths[i][0][0].key, getattr(paths[i][0][-1], "idx", None)) in last}
        if self.is_ready or under_trace():
            return set(candidates) if self.is_ready else set()
        if self.y_shape[0] > _ROWS_TO_PROBE and self.is_rowwise():
            x = take(x, spread_sample(self.y_shape[0], _ROWS_TO_PROBE))
        x = jax.tree.map(jnp.asarray, arrays_of(convert(x, self.x)))
        random = np.random.default_rng(0)
        somewhere = cast([leaf + 0.01 * random.random(leaf.shape) for leaf in leaves])

        def logits(values: list[Array]) -> np.ndarray:
            params = structure.unflatten(values)
            return np.asarray(self.likelihood(params, self.model.function(params, x), x).logits)

        def is_shift(position: int) -> bool:
            shift = cast(random.normal(size=(*leaves[position].shape[:-1], 1)))
            change = logits([v + shift if i == position else v for i, v in enumerate(somewhere)]) - before
            eps, size = np.finfo(change.dtype).eps, np.abs(change).max()
            rounding = min(16 * eps * np.abs(before).max(), 0.01 * size)
            return bool(np.ptp(change, axis=-1).max() < eps**0.6 * size + rounding)

        before = logits(somewhere)
        return set(filter(is_shift, candidates))

    def _is_joint(self) -> bool:
        return self.likelihood.shapes().event_dim == len(self.y_shape)


@functools.lru_cache(maxsize=64)
def _known(*key: Any) -> list[Any]:
    return []


def check_all_indices(parts: Parts, x: Tree) -> None:
    """`check_indices` on every row. They are taken a stretch at a time, if they can be."""
    if (function := parts.function) is None or all(leaf.dtype.kind != "i" for leaf in jax.tree.leaves(parts.x)):
        return None
    x = convert(x, parts.x)
    if split_of(x) or under_trace():
        return check_indices(function, parts.params, arrays_of(x))
    count = parts.y_shape[0]
    size = min(stretches(max(jax.tree.leaves(x), key=lambda a: a.size))[0].stop, parts.padded_count(count))
    if (some := parts.resized(size)) is None:
        some, size = parts, count
    for first in range(0, count, size):
        check_indices(some.function or function, parts.params, take(x, np.arange(first, first + size) % count))
    return None


def linear_terms(model: Model) -> dict[tuple[str, ...], Any] | None:
    return model.function.linear_terms() if isinstance(model.function, ReadyFunction) else None


def has_intercept(model: Model) -> bool:
    return isinstance(model.function, ReadyFunction) and model.function.intercept


def examine(model: Model, params: Params, data: Data, rows: int) -> Parts:
    """The parts at `rows` rows like the data's, once their shapes are known to fit y."""
    y_shape = (rows, *data.y.shape[1:])
    parts = trace_parts(model, params, data.x, rows)
    parts.check(y_shape, data.weights is not None)
    return dataclasses.replace(parts, y_shape=y_shape)


def trace_parts(model: Model, params: Params, x: Tree, rows: int | None) -> Parts:
    """Trace whatever is not ready, on `rows` rows like those of `x`."""
    terms, ready = linear_terms(model), isinstance(model.likelihood, ReadyLikelihood)

    def attempt(x: Tree) -> tuple[Any, Any, Tree]:
        if terms is None:
            function = trace("function", model.function, params, x)
            outputs = function.shapes()
        else:
            function, coef = None, call("function", lambda p: _at(p, next(iter(terms))), params)
            outputs = jax.ShapeDtypeStruct((rows, *coef.shape[1:]), coef.dtype)
        likelihood = cast(model.likelihood) if ready else trace("likelihood", model.likelihood, params, outputs, x)
        return function, likelihood, outputs

    x = None if ready and terms is not None else jax.tree.map(lambda column: spec(column, rows), x)
    x, (function, likelihood, outputs) = dtypes_for(x, attempt)
    return Parts(model, params, function, likelihood, x, outputs)


def _at(tree: Tree, path: tuple[str, ...]) -> Tree:
    return _at(tree[path[0]], path[1:]) if path else tree
