"""Training on a few rows at a time. Over an epoch, the batches' objectives add up to the one objective."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mapml.arrays import Array, Params, as_key, cast, choose, host_random, to_host, under_trace
from mapml.devices import uploaded
from mapml.errors import IF_ROWWISE, InputError
from mapml.estimation.given import as_pieces, as_tree
from mapml.estimation.search import Outcome
from mapml.estimation.starts import Attempt
from mapml.estimation.training import outcome_at
from mapml.objective.batches import batch_at, in_batches_of, into_batches
from mapml.objective.density import Objective
from mapml.objective.layout import widest_row
from mapml.objective.problem import Problem
from mapml.objective.programs import equations
from mapml.objective.scaling import Scaling
from mapml.status import Status

BATCH_SIZE = 128
_LEAST_EPOCHS = 10
_LEAST_STEPS = 2000
_WORK_PER_LEG, _MOST_STEPS_PER_LEG = 1e10, 256
_PEAK_RATE = 0.06  # in the units of `Scaling`: 0.002 for a layer with 784 standardised inputs
_WARM_UP = 0.05  # of the steps
_EASING = 0.4
_PRIORS_PER_EPOCH = 16
_ADAM = optax.scale_by_adam(b2=0.99, eps=1e-10)


class Budget(NamedTuple):
    rows: int
    batch_size: int
    epochs: int
    steps_per_epoch: int
    steps: int


class Plan(NamedTuple):
    scaling: Scaling | None  # None under the user's own optimiser
    easing: Array | None  # the share of the steps over which the prior comes in
    count: Array  # of rows, by weight
    steps_per_epoch: Array
    steps: Array


class State(NamedTuple):
    params: Params  # unconstrained, by name
    inner: Any  # the optimiser's
    step: Array


def budget_for(rows: int, batch_size: int | None, epochs: int | None, max_steps: int | None) -> Budget:
    size = min(batch_size or BATCH_SIZE, rows)
    per_epoch = -(-rows // size)
    epochs = epochs or max(_LEAST_EPOCHS, -(-_LEAST_STEPS // per_epoch))
    return Budget(rows, size, epochs, per_epoch, min(epochs * per_epoch, max_steps or epochs * per_epoch))


def train(
    problem: Problem,
    budget: Budget,
    optimizer: optax.GradientTransformation | None,
    scaling: Scaling,
    start: Array,
    key: Any,
    advance: Callable[[int], object],
) -> Attempt:
    """The parameters after the last step. The history is the objective as each epoch's batches saw it."""
    if not problem.parts.is_rowwise():
        raise InputError(
            f"batch_size and epochs split the rows, but this model's may depend on each other. {IF_ROWWISE} "
            "The likelihood must keep rows apart too."
        )
    objective, space = in_batches_of(problem, budget.batch_size), problem.space
    params, weights = as_tree(space, space.split(start)), problem.data.weights
    count = len(problem.data.y) if weights is None else weights.sum()
    # From a start that explains nothing, the whole prior can hold the fit at a mode that calls it all noise.
    easing = _EASING if problem.noise.may_collapse and problem.objective.priors and not optimizer else None
    plan = cast(Plan(None if optimizer else scaling, easing, count, budget.steps_per_epoch, budget.steps))
    run: Any = _leg if under_trace() else _compiled_leg
    leg = functools.partial(run, optimizer or _ADAM, *uploaded((objective, plan)))
    state = State(params, _start(optimizer or _ADAM, params), np.int32(0))

    def ended(state: State, status: Status) -> Outcome:
        return outcome_at(problem, space.join(as_pieces(space, to_host(state.params))), status)

    status = Status.EPOCHS_DONE if budget.steps == budget.epochs * budget.steps_per_epoch else Status.MAX_STEPS
    if under_trace():
        return Attempt(ended(_traced(leg, state, budget, key), status), np.int32(budget.steps), None)
    before, losses, length = state, [], _steps_per_leg(problem, budget)
    for positions in _legs(budget, length, host_random(key).spawn(1)[0]):
        before, (state, values) = state, leg(state, np.resize(positions, (length, budget.batch_size)), len(positions))
        losses.append(np.asarray(values))
        advance(len(positions))
        if not np.isfinite(losses[-1]).all():
            break
    outcome = ended(state, status)
    if not (np.isfinite(losses[-1]).all() and np.isfinite(outcome.value)):
        state, outcome = before, ended(before, Status.STALLED)
    values = np.concatenate(losses)[: int(state.step)].astype(float) * count
    epochs = np.arange(len(values)) // budget.steps_per_epoch
    return Attempt(outcome, int(state.step), np.bincount(epochs, values) / np.bincount(epochs))


def describe(attempt: Attempt, own_optimizer: bool) -> tuple[str, bool]:
    """The message, and whether it calls for a warning."""
    if attempt.outcome.status == Status.STALLED:
        remedy = "Lower the learning rate, or leave optimizer out" if own_optimizer else "Give the parameters a prior"
        return (
            f"The loss became NaN or infinite, so these are the parameters after step {attempt.steps}. {remedy}.",
            True,
        )
    if attempt.outcome.status == Status.MAX_STEPS:
        return f"Out of steps after {attempt.steps}, before the epochs were done. Raise max_steps.", True
    assert attempt.history is not None
    return f"Trained for {len(attempt.history)} epochs. Minibatches end near a mode but do not certify one.", False


def _steps_per_leg(problem: Problem, budget: Budget) -> int:
    """Few enough that Ctrl-C and the progress bar get a turn."""
    function = problem.parts.function
    steps = () if function is None else equations(function.program.traced)
    if any(eqn.primitive.name == "conv_general_dilated" for eqn in steps):
        return 1  # Inside a compiled loop, XLA takes the gradient of a convolution on a CPU ten times slower.
    work = budget.batch_size * (problem.space.size + 100 * widest_row(problem.model, function, problem.parts.x))
    return int(np.clip(_WORK_PER_LEG / work, 1, _MOST_STEPS_PER_LEG))


def _legs(budget: Budget, length: int, random: np.random.Generator) -> Iterator[np.ndarray]:
    """The rows of each step, `length` steps at a time."""
    epochs = (into_batches(random.permutation(budget.rows), budget.batch_size) for _ in range(budget.epochs))
    steps = itertools.islice(itertools.chain.from_iterable(epochs), budget.steps)
    while positions := list(itertools.islice(steps, length)):
        yield np.stack(positions)


def _traced(leg: Callable[..., Any], state: State, budget: Budget, key: Any) -> State:
    def epoch(index: Array, state: State) -> State:
        order = jax.random.permutation(jax.random.fold_in(as_key(key), index), budget.rows)
        steps = jnp.clip(budget.steps - state.step, 0, budget.steps_per_epoch)
        return choose(steps > 0, leg(state, into_batches(order, budget.batch_size), steps)[0], state)

    return jax.lax.fori_loop(0, budget.epochs, epoch, state)


@functools.partial(jax.jit, static_argnums=0)
def _start(optimizer: optax.GradientTransformation, params: Params) -> Any:
    return optimizer.init(params)


def _leg(
    optimizer: optax.GradientTransformation, objective: Objective, plan: Plan, state: State, rows: Array, steps: Array
) -> tuple[State, Array]:
    """A step on each of the first `steps` lines of `rows`, and the loss before each."""
    space, update = objective.space, optax.with_extra_args_support(optimizer).update

    def through(linear_map: Callable[..., Any], tree: Params) -> Params:
        return as_tree(space, linear_map(as_pieces(space, tree)))

    def log_prior_at(params: Params) -> Array:
        return objective.log_prior(space.from_pieces(as_pieces(space, params)))

    def step(log_prior: Array, index: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
        (params, inner, done), losses = carried
        block, progress = batch_at(objective, rows[index]), (done + 0.5) / plan.steps
        share = 1.0 if plan.easing is None else jnp.minimum(progress / plan.easing, 1) ** 2

        def per_row(params: Params) -> tuple[Array, Array]:
            """What to descend, and the batch's estimate of the loss of all the rows."""
            decoded = space.from_pieces(as_pieces(space, params))
            loss = plan.steps_per_epoch * objective.loss(decoded.params, objective.outputs(decoded, block), block)[0]
            return (loss - share * objective.log_prior(decoded)) / plan.count, loss

        (value, loss), gradient = jax.value_and_grad(per_row, has_aux=True)(params)
        if plan.scaling is None:
            moves, inner = update(gradient, inner, params, value=value, grad=gradient, value_fn=lambda p: per_row(p)[0])
        else:
            moves, inner = update(through(plan.scaling.transpose, gradient), inner)
            moves = through(plan.scaling, optax.tree.scale(-_rate(progress), moves))
        state = State(optax.apply_updates(params, moves), inner, done + 1)
        return state, losses.at[index].set((loss - log_prior) / plan.count)

    def stretch(index: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
        """Only the history needs the prior's value, which costs a pass over the parameters, so steps share one."""
        with_prior = functools.partial(step, log_prior_at(carried[0].params))
        return jax.lax.fori_loop(index * length, jnp.minimum((index + 1) * length, steps), with_prior, carried)

    carried, length = (state, jnp.zeros(len(rows))), jnp.ceil(plan.steps_per_epoch / _PRIORS_PER_EPOCH).astype(int)
    if len(rows) == 1:
        return step(log_prior_at(state.params), 0, carried)
    return jax.lax.fori_loop(0, -(-steps // length), stretch, carried)


_compiled_leg = jax.jit(_leg, static_argnums=0)


def _rate(progress: Array) -> Array:
    """Up in a straight line, then down in another to zero at the last step."""
    return _PEAK_RATE * jnp.minimum(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
