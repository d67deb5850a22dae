"""More than one start: those the user asked for, and a nudge off a saddle or a symmetric point."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, as_key, cast, choose, host_random, namespace, to_host, under_trace
from mapml.estimation import components, dense, diagnosis, false_modes, fences, ridges
from mapml.estimation.search import Outcome, Search
from mapml.likelihoods import Gaussian
from mapml.objective.curvature import Order
from mapml.objective.distributions import sample_like
from mapml.objective.parameters import STEP_INSIDE
from mapml.objective.problem import Problem
from mapml.status import Status

_DRAWS_PER_START = 40
_NUDGE = 0.02
_SCOUTING_STEPS, _CRAWLING_STEPS = 150, 300
_SCOUTING_WORK = 5e7  # rows times parameters squared, over all scouts: a few seconds
_FEWEST_SCOUTS, _MOST_SCOUTS = 4, 16
_RETURNS = 4  # of scouts to the best mode, after which no more are sent
_NEARER = (5, 10, 20, 30, 45)
_HOPS = (1.0, 0.5, 2.0, 0.25)


class Attempt(NamedTuple):
    outcome: Outcome
    steps: Array
    history: np.ndarray | None


def best_attempt(
    problem: Problem, attempt: Callable[[Array], Attempt], restarts: int, key: object, nudge: bool
) -> tuple[Attempt, Array]:
    """The best of the attempts, and how many of the starts reached its value. `nudge` allows further Newton runs."""
    nudge, attempt = nudge and not under_trace(), functools.partial(_checked, problem, attempt)
    if components.is_mixture(problem) and not restarts:
        first = attempt(problem.start if nudge else apart(problem, problem.start))
        return _regrouped(problem, attempt, first, key) if nudge else first, 1
    if not restarts:
        first = attempt(problem.start)
        return _within_bounds(problem, attempt, _nudged(problem, attempt, first) if nudge else first), 1
    starts = to_host(jnp.vstack([problem.start, spread(problem, restarts, as_key(key))]))
    if under_trace():
        stacked = jax.lax.map(attempt, starts)
        attempts = [jax.tree.map(lambda a, i=i: a[i], stacked) for i in range(len(starts))]
    else:
        attempts = [attempt(start) for start in starts]
    best = functools.reduce(_better, attempts)
    return best, sum(abs(a.outcome.value - best.outcome.value) < diagnosis.SAME_VALUE for a in attempts)


def apart(problem: Problem, start: Array) -> Array:
    """The start, nudged if it makes two components of a mixture identical: their gradients would be too."""
    if not components.is_mixture(problem):
        return start
    nudged = around_start(dataclasses.replace(problem, start=start), _nudges(problem))
    return choose(components.census(problem, start).twins.any(), nudged, start)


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
    is_open = best.outcome.status in (Status.NOT_IDENTIFIED, Status.STALLED) and np.isfinite(best.outcome.value)
    if is_open and not problem.is_linear:
        best = _better(best, attempt(around_start(problem, _nudges(problem))))
    return best


def _within_bounds(problem: Problem, attempt: Callable[[Array], Attempt], best: Attempt) -> Attempt:
    """Further tries at a fit that may have failed because of how its bounds are mapped away."""
    if under_trace():
        return best
    start = problem.start
    if best.outcome.status <= Status.EXACT_FIT:
        # The log of a large parameter has fewer digits than the parameter, and kinked noise needs them all.
        is_blunt = problem.kinks.noise and best.outcome.gap > diagnosis.CERTIFIED
        return _fenced(problem, start, best) if is_blunt and best.outcome.status == Status.CONVERGED else best
    # A start on a bound was moved a fixed way inside, which in the user's units may be very far.
    if (moved := problem.free & (problem.edges == 1) & np.isclose(start, -STEP_INSIDE)).any():
        nearer = [cast(start - moved * further) for further in _NEARER]
        values = np.array([Search(problem, 1).at(vector).value for vector in nearer])
        start = nearer[np.argmax(values <= values.min() + 1)]
        best = _better(best, attempt(start))
    if best.outcome.status <= Status.EXACT_FIT or not np.isfinite(best.outcome.value):
        return best
    is_plain = problem.is_linear and best.outcome.status != Status.STALLED and best.steps < _CRAWLING_STEPS
    is_cut_short = best.outcome.status == Status.MAX_STEPS and best.steps < _CRAWLING_STEPS
    return best if is_plain or is_cut_short else _fenced(problem, start, best)


def _fenced(problem: Problem, start: Array, best: Attempt) -> Attempt:
    if not fences.suits(problem):
        return best
    outcome, search = fences.solve(problem, start)
    outcome = ridges.checked(problem, outcome)
    rival = Attempt(outcome, search.steps, np.fmin.accumulate(np.concatenate(search.history)))
    is_sound = outcome.status == Status.CONVERGED and not _ties_with(outcome, best.outcome)
    return _better(best, rival) if is_sound else best


def _ties_with(mode: Outcome, other: Outcome) -> bool:
    """Whether a ridge that lies well outside the mode's errors fits as well."""
    is_far = (abs(other.vector - mode.vector) > 3 * np.linalg.norm(mode.axes, axis=1)) & (mode.pinned == 0)
    return other.status == Status.NOT_IDENTIFIED and is_far.any() and other.value < mode.value + diagnosis.SAME_VALUE


def _nudges(problem: Problem) -> np.ndarray:
    return _NUDGE * np.random.default_rng(0).normal(size=len(problem.start))


def _checked(problem: Problem, attempt: Callable[[Array], Attempt], start: Array) -> Attempt:
    found = attempt(start)
    outcome = ridges.checked(problem, false_modes.checked(problem, found.outcome))
    return found._replace(outcome=components.checked(problem, outcome))


def _regrouped(problem: Problem, attempt: Callable[[Array], Attempt], first: Attempt, key: object) -> Attempt:
    """A mixture has many modes, so short runs scout for a better one than the first start led to."""
    if first.outcome.value == np.inf or (first.outcome.status == Status.MAX_STEPS and first.steps < _SCOUTING_STEPS):
        return first
    default = problem.space.encode(problem.params, problem.regions)
    # A start chosen by the user, or taken from a like fit, says which mode is meant and how to number its components.
    is_warm = not np.allclose(problem.start, np.where(problem.free, default, 0))
    is_chosen = is_warm or (problem.model.init and not components.census(problem, problem.start).twins.any())
    if is_chosen and first.outcome.status == Status.CONVERGED:
        return first
    few = problem if problem.sample is None else problem.on_sample()

    def scout(start: Array) -> Outcome:
        return components.checked(few, dense.solve(Search(few, _SCOUTING_STEPS), cast(start), None))

    best = known = first.outcome if few is problem else scout(first.outcome.vector)
    if (
        not problem.is_linear
        and best.status != Status.CONVERGED
        and not components.census(few, best.vector).collapsed.any()
    ):
        found = scout(_on_clusters(few))
        best = found if diagnosis.improves(found, best) else best
    random, size, work = host_random(key), problem.space.size, few.objective.rows.count * problem.space.size**2
    returns = 0
    for turn in range(int(np.clip(_SCOUTING_WORK / work, _FEWEST_SCOUTS, _MOST_SCOUTS))):
        hub = problem.start if turn % 2 or best.status == Status.NO_OPTIMUM else best.vector
        hop = _reach(few, hub) * _HOPS[turn % len(_HOPS)] * random.normal(size=size)
        found = scout(hub + hop if turn or best.status == Status.CONVERGED else apart(few, best.vector))
        # A component on barely more rows than it has parameters is a chance alignment, however likely.
        rows = components.census(few, found.vector).rows
        is_sound = rows.min() > 2 * size / len(rows) or best.status > Status.EXACT_FIT
        if is_sound and diagnosis.improves(found, best):
            best, returns = found, 0
        elif found.status == best.status == Status.CONVERGED and abs(found.value - best.value) < diagnosis.SAME_VALUE:
            returns += 1
        if returns == _RETURNS:
            break
    return first if best is known else _better(first, attempt(best.vector))


def _on_clusters(problem: Problem) -> Array:
    """Parameters whose outputs are nearest to a ready function's start, for a custom one that began far from y."""
    likelihood, (_, y, weights) = problem.objective.likelihood, problem.data
    outputs = likelihood.baseline(y, weights)
    moves = abs(likelihood.baseline(y + likelihood.spread, weights) - outputs)  # Only the means move.
    noise = Gaussian(np.where(moves > 0.5 * likelihood.spread.min(), moves, 1.0))
    matching = problem.with_data(problem.data._replace(y=outputs + np.zeros((*y.shape[: max(y.ndim - 1, 1)], 1))))
    objective = dataclasses.replace(matching.objective, likelihood=cast(noise), priors=(), jacobian=None)
    search = Search(dataclasses.replace(matching, objective=objective), _SCOUTING_STEPS)
    return search.newton(problem.start, problem.free, Order.GAUSS_NEWTON, 1e-3).params


def _reach(problem: Problem, vector: Array) -> Array:
    """How far each coordinate must move to change a typical row's log density by about one, in any units."""
    metric = Search(problem, 1).look(vector, problem.free, Order.GAUSS_NEWTON, None)[0].geometry.metric
    rows = len(problem.data.y) if problem.data.weights is None else problem.data.weights.sum()
    return problem.free * np.where(metric > 0, np.sqrt(rows) / metric, 0)


def _downhill(saddle: Outcome) -> Array:
    """The shortest of the weak axes, for one that is merely flat is far longer."""
    axes = saddle.axes[:, saddle.weak]
    return axes[:, np.linalg.norm(saddle.geometry.metric[:, None] * axes, axis=0).argmin()]


def _better(old: Attempt, new: Attempt) -> Attempt:
    return choose(diagnosis.improves(new.outcome, old.outcome), new, old)
