"""Tells whether the user's callables are the ones that were fitted, by what they compute on made-up rows.

Source and bytecode would not do: they change with a comment or a Python version, and miss an edited global.
The made-up numbers are part of the file format.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Params, Tree, cast, precision, to_host
from mapml.data import inputs, row_count
from mapml.data.frames import has_levels, readers_in
from mapml.densities import log_prior
from mapml.model import ReadyLikelihood
from mapml.objective.distributions import log_density
from mapml.objective.matching import is_hierarchical
from mapml.objective.parts import Parts, trace_parts
from mapml.objective.tracing import Traced, convert
from mapml.results.fit import Fit
from mapml.results.form import Form, Result
from mapml.saving.members import member

_SIZES = np.array([0.5, 0.8, 1.2, 1.7, 2.5, 4, 10, 30, 100, 1000])  # of the rows
_MOST_CELLS = 1_000_000  # in a row
_MOST_KEPT = 128
_TOLERANCE = 1e-4

type Trials = dict[str, list[np.ndarray]]  # for the function, the likelihood and the prior


def run(result: Result) -> tuple[Trials, Exception | None]:
    """The trials that the model can run, and why any could not: code may well refuse made-up rows."""
    if isinstance(result, Fit):
        form, params = member((result.form, result.params), (0,) * np.ndim(result.status))
    else:
        form, params = result.form, member(result._values(), (0, 0))
    found: Trials = {}
    failure = None
    for trial in (_of_prior, _of_rows):
        try:
            with precision():
                found |= trial(form, cast(params))
        except Exception as error:
            failure = error
    kept = {role: [_thinned(values) for values in runs] for role, runs in found.items()}
    return {role: runs for role, runs in kept.items() if np.isfinite(np.concatenate(runs)).any()}, failure


def agree(saved: list[np.ndarray], found: list[np.ndarray]) -> bool:
    def close(old: np.ndarray, new: np.ndarray) -> bool:
        counted = np.isfinite(old)
        noise = 1e-12 + _TOLERANCE**2 * np.median(abs(old[counted])) if counted.any() else 0
        return old.shape == new.shape and np.allclose(new[counted], old[counted], _TOLERANCE, noise)

    return len(saved) == len(found) and all(map(close, saved, found, strict=True))


def _of_prior(form: Form, params: Params) -> dict[str, list[Any]]:
    called = {name: prior for name, prior in form.model.prior.items() if name in params and is_hierarchical(prior)}
    return {"prior": [log_prior(form.model.replace(prior=called), params)]} if called else {}


def _of_rows(form: Form, params: Params) -> dict[str, list[Any]]:
    """At the estimates, and at parameters near 1, where a peak fitted far from the made-up rows still shows."""
    model = form.model
    if form.row_shapes is None or sum(math.prod(shape) for _, shape in form.row_shapes) > _MOST_CELLS:
        return {}
    try:
        x, parts = _traced(form, params, len(_SIZES))
    except TypeError, ValueError:  # A single row broadcasts against any array of training rows that it captured.
        x, parts = _traced(form, params, 1)
    if any(isinstance(part, Traced) and part.program.forward_only for part in (parts.function, parts.likelihood)):
        return {}  # On made-up numbers, a loop such as an ODE solver's may never end.
    x, fractions = x if parts.x is None else convert(x, parts.x), _fractions()
    tried = params, cast(jax.tree.map(lambda leaf: 0.3 + 0.8 * fractions(np.shape(leaf)), params))
    outputs = [model.function(p, x) if parts.function is None else _outputs(parts.function, p, x) for p in tried]
    densities = [_density(parts.likelihood, *pair, x) for pair in zip(tried, outputs, strict=True)]
    return {"function": outputs, "likelihood": densities}


def _traced(form: Form, params: Params, count: int) -> tuple[Tree, Parts]:
    """Made-up rows, with integers only where the user's code needs them, and the model traced on those."""
    model, specs = form.model, None
    if None in readers_in(model.function) or not isinstance(model.likelihood, ReadyLikelihood):
        x = _made_up(form, count, lambda name: True)
        specs = trace_parts(model, params, x, row_count(x)).x

    def is_index(name: Any) -> bool:
        return specs is not None and (specs if name is None else specs[name]).dtype.kind != "f"

    x = _made_up(form, count, is_index)
    return x, trace_parts(model, params, x, row_count(x))


def _made_up(form: Form, count: int, is_index: Callable[[Any], bool]) -> Tree:
    """Rows from 0.5 to over 1,000. An index is 0 or 1, and a column of text runs through its levels."""
    columns, fractions = {}, _fractions()
    for name, shape in form.row_shapes or ():
        spread, sizes = fractions((count, *shape)), _SIZES[:count].reshape(-1, *[1] * len(shape))
        columns[name] = (spread > 0.5).astype(int) if is_index(name) else sizes * (1 + 0.3 * spread)
    for reader in filter(None, readers_in(form.model.function)):
        codings = zip(reader.columns or (), reader.coding or (), strict=False)
        columns |= {name: np.resize(np.array(coding, object), count) for name, coding in codings if has_levels(coding)}
    return inputs(form.model, columns.get(None, columns or None))


@jax.jit
def _outputs(function: Traced, params: Params, x: Tree) -> Tree:
    return function(params, x)


@jax.jit
def _density(likelihood: Any, params: Params, outputs: Tree, x: Tree) -> Array:
    distribution = likelihood(params, outputs, x)
    target = jnp.full(distribution.shape(), 1.0 if distribution.support.is_discrete else 0.7)
    return log_density(distribution, target, check_support=False)


def _fractions() -> Callable[[tuple[int, ...]], np.ndarray]:
    """Arrays of numbers spread over (0, 1), with no dependence on a random generator's version."""
    calls = itertools.count(1)
    return lambda shape: ((np.arange(math.prod(shape)) * 0.618034 + next(calls) * 0.414214) % 1).reshape(shape)


def _thinned(tree: Tree) -> np.ndarray:
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(to_host(tree))]).real.astype(float)
    return values[:: max(1, -(-len(values) // _MOST_KEPT))]
