"""Any Optax optimiser, L-BFGS included, fitted to the one loop."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from mapml.arrays import Array, Tree, choose, working_dtype


class MonitorState(NamedTuple):
    inner: Any
    best: Tree
    value: Array
    earlier: Array  # `value` one window ago
    count: Array
    gap: Array
    stuck: Array


def monitored(
    optimizer: optax.GradientTransformation, window: int, nats_per_unit: Array
) -> optax.GradientTransformationExtraArgs:
    """Keep the best point that `optimizer` visits, and guess the gap from what the last `window` steps gained.

    The guess only ends the run. Whether it reached an optimum is for the caller to certify.
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Tree) -> MonitorState:
        unknown = working_dtype().type(np.inf)
        return MonitorState(inner.init(params), params, unknown, unknown, np.int32(0), unknown, np.False_)

    def update(
        gradient: Tree, state: MonitorState, params: Tree, *, value: Array, **extras: Any
    ) -> tuple[Tree, MonitorState]:
        updates, inner_state = inner.update(gradient, state.inner, params, value=value, grad=gradient, **extras)
        nats = value * nats_per_unit
        best, lowest = choose(nats < state.value, (params, nats), (state.best, state.value))
        due = state.count % window == 0
        earlier, gap = choose(due, (lowest, state.earlier - lowest), (state.earlier, state.gap))
        return updates, MonitorState(inner_state, best, lowest, earlier, state.count + 1, gap, ~jnp.isfinite(nats))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]
