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


type Measure = Callable[[Tree, Any], tuple[Tree, dict[str, Any]]]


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

    return jax.lax.while_loop(lambda r: _unfinished(r.steps, r.state.stuck, r.state.gap, tolerance, limit), step, run)


def complete(
    leg: Callable[[Run, Array], Run],
    run: Run,
    tolerance: Array,
    limit: Array,
    first_leg: int,
    watch: Callable[[np.ndarray], None],
    in_step: bool = False,
) -> Run:
    """Finish a run in short compiled legs, `leg(run, limit)`, so that Ctrl-C and progress bars get a turn.

    Between legs the run stays on its device. `watch` is shown the values of each leg. Several processes must keep
    `in_step`, so they cannot go by their clocks. Under the caller's trace there is one leg and nothing to show.
    """
    if under_trace():
        return leg(run, limit)
    length, steps = first_leg, int(run.steps)
    while True:
        before, started = steps, time.perf_counter()
        run = leg(run, np.int32(min(limit, before + length)))
        steps, history, stuck, gap = to_host((run.steps, run.history, run.state.stuck, run.state.gap))
        watch(history[np.arange(before, steps) % HISTORY])
        if not _unfinished(steps, stuck, gap, tolerance, limit):
            return to_host(run)
        if not in_step:
            length = int(np.clip(_SECONDS_PER_LEG * (steps - before) / (time.perf_counter() - started), 1, HISTORY))


def _unfinished(steps: Array, stuck: Array, gap: Array, tolerance: Array, limit: Array) -> Array:
    return (steps < limit) & ~stuck & ~(gap <= tolerance)
