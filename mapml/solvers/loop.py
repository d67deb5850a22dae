"""The one loop. It owns stopping; a solver only proposes the next point."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mapml.arrays import Array, Tree, to_host, under_trace

HISTORY = 128
_SECONDS_PER_LEG = 0.3


class Run(NamedTuple):
    """A minimisation under way.

    `state` is the solver's. It has `value` (the lowest so far), `gap` (the nats thought to
    remain) and `stuck`.
    """

    params: Tree
    state: Any
    steps: Array
    history: Array  # the latest logged values, at `steps % HISTORY`; or None


Measure = Callable[[Tree, Any], tuple[Tree, dict[str, Any]]]


def begin(params: Tree, state: Any) -> Run:
    return Run(params, state, np.int32(0), np.zeros(HISTORY, state.value.dtype))


def advance(
    solver: optax.GradientTransformationExtraArgs,
    measure: Measure,
    run: Run,
    tolerance: Array,
    limit: Array,
    logged: Callable[[Any], Array] = lambda state: state.value,
) -> Run:
    """Step until the gap is within `tolerance`, the solver is stuck, or `limit` steps have been taken.

    `measure(params, state)` returns the gradient and the solver's extra arguments. Call this under `jit`.
    """

    def step(run: Run) -> Run:
        gradient, extras = measure(run.params, run.state)
        updates, state = solver.update(gradient, run.state, run.params, **extras)
        history = run.history
        if history is not None:
            history = jnp.where(np.arange(HISTORY) == run.steps % HISTORY, logged(state), history)
        return Run(optax.apply_updates(run.params, updates), state, run.steps + 1, history)

    return jax.lax.while_loop(lambda run: _unfinished(run, tolerance, limit), step, run)


def complete(
    leg: Callable[[Run, Array], Run],
    run: Run,
    tolerance: Array,
    limit: Array,
    first_leg: int,
    watch: Callable[[np.ndarray], None],
) -> Run:
    """Finish a run in short compiled legs, `leg(run, limit)`, so that Ctrl-C and progress bars get a turn.

    `watch` is shown the values of each leg. Under the caller's trace there is one leg and nothing to show.
    """
    if under_trace():
        return leg(run, limit)
    length = first_leg
    while _unfinished(run, tolerance, limit):
        before, started = int(run.steps), time.perf_counter()
        run = to_host(leg(run, np.int32(min(limit, before + length))))
        watch(run.history[np.arange(before, run.steps) % HISTORY])
        pace = (time.perf_counter() - started) / (run.steps - before)
        length = int(np.clip(_SECONDS_PER_LEG / pace, 1, HISTORY))
    return run


def _unfinished(run: Run, tolerance: Array, limit: Array) -> Array:
    return (run.steps < limit) & ~run.state.stuck & ~(run.state.gap <= tolerance)
