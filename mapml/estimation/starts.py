"""More than one start: those the user asked for, and a nudge off a saddle or a symmetric point."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, as_key, cast, choose, namespace, to_host, under_trace
from mapml.estimation import diagnosis
from mapml.estimation.search import Outcome
from mapml.objective.distributions import sample_like
from mapml.objective.problem import Problem
from mapml.status import Status

_DRAWS_PER_START = 40
_NUDGE = 0.02


class Attempt(NamedTuple):
    outcome: Outcome
    steps: Array
    history: np.ndarray | None


def best_attempt(
    problem: Problem, attempt: Callable[[Array], Attempt], restarts: int, key: object, nudge: bool
) -> tuple[Attempt, Array]:
    """The best of the attempts, and how many of the starts reached its value."""
    if not restarts:
        first = attempt(problem.start)
        return _nudged(problem, attempt, first) if nudge and not under_trace() else first, 1
    starts = to_host(jnp.vstack([problem.start, spread(problem, restarts, as_key(key))]))
    if under_trace():
        stacked = jax.lax.map(attempt, starts)
        attempts = [jax.tree.map(lambda a, i=i: a[i], stacked) for i in range(len(starts))]
    else:
        attempts = [attempt(start) for start in starts]
    best = functools.reduce(_better, attempts)
    return best, sum(abs(a.outcome.value - best.outcome.value) < diagnosis.SAME_VALUE for a in attempts)


def spread(problem: Problem, count: int, key: Array) -> Array:
    """A Latin hypercube of starts: over the prior where there is one, else around the first start."""
    space, draws = problem.space, count * _DRAWS_PER_START
    *keys, noise_key, order_key = jax.random.split(key, len(space.slots) + 2)
    starts = jax.tree.leaves(problem.params)
    drawn = [_draw(prior, start, k, draws) for prior, start, k in zip(problem.priors, starts, keys, strict=True)]
    has_prior = space.join([values is not None for values in drawn])
    leaves = [jnp.broadcast_to(s, (draws, *s.shape)) if d is None else d for d, s in zip(drawn, starts, strict=True)]
    from_prior = jax.vmap(lambda values: space.encode(values, problem.regions))(leaves)
    nearby = around_start(problem, jax.random.normal(noise_key, from_prior.shape))
    points = jnp.where(has_prior & jnp.isfinite(from_prior), from_prior, nearby)
    middles = jnp.sort(points, axis=0)[_DRAWS_PER_START // 2 :: _DRAWS_PER_START]
    shuffled = jax.random.permutation(order_key, middles, independent=True)
    # The noise keeps its start, which suits any fit; a draw may be orders of magnitude out.
    return jnp.where(problem.free & ~problem.is_noise, shuffled, problem.start)


def around_start(problem: Problem, offsets: Array) -> Array:
    """The start, moved by `offsets` times each coordinate's own size."""
    start = problem.start
    sizes = namespace(problem.edges, start).where((problem.edges > 0) | (start == 0), 1, abs(start))
    return cast(start + problem.free * sizes * offsets)


def _draw(prior: Any, start: Array, key: Array, count: int) -> Array | None:
    if prior is None:
        return None
    try:
        return sample_like(cast(prior), key, (count, *start.shape))
    except NotImplementedError:  # an improper prior
        return None


def _nudged(problem: Problem, attempt: Callable[[Array], Attempt], best: Attempt) -> Attempt:
    """Two equal components, or a product started at zero, stay so under any deterministic step."""
    if best.outcome.status == Status.STALLED and best.outcome.weak.any():
        best = _better(best, attempt(cast(best.outcome.vector + _NUDGE * _downhill(best.outcome))))
    if best.outcome.status in (Status.NOT_IDENTIFIED, Status.STALLED) and np.isfinite(best.outcome.value):
        noise = np.random.default_rng(0).normal(size=len(problem.start))
        best = _better(best, attempt(around_start(problem, _NUDGE * noise)))
    return best


def _downhill(saddle: Outcome) -> Array:
    """The shortest of the weak axes, for one that is merely flat is far longer."""
    axes = saddle.axes[:, saddle.weak]
    return axes[:, np.linalg.norm(saddle.geometry.metric[:, None] * axes, axis=0).argmin()]


def _better(old: Attempt, new: Attempt) -> Attempt:
    return choose(diagnosis.improves(new.outcome, old.outcome), new, old)
