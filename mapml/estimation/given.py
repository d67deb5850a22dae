"""The path for an Optax optimiser that the user chose. It does the moving; Newton's method only judges."""

import functools
from typing import Any

import jax
import optax

from mapml.arrays import Array, Params, cast, choose, to_host
from mapml.estimation import dense, diagnosis, large
from mapml.estimation.search import Outcome, Search
from mapml.objective.density import Objective, value_at
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.space import Space
from mapml.solvers import loop
from mapml.solvers.first_order import monitored
from mapml.status import Status

_WINDOW = 200  # steps without gain after which the optimiser is done; momentum needs this long to turn round


def descend(optimizer: optax.GradientTransformation, search: Search, start: Array, tolerance: float | None) -> Array:
    """The best point that the optimiser reaches."""
    problem = search.problem
    objective, weights = problem.objective, problem.data.weights
    count = cast(len(problem.data.y) if weights is None else weights.sum())
    params = as_tree(problem.space, problem.space.split(start))

    def leg(run: loop.Run, tolerance: Array, limit: Array) -> loop.Run:
        return _leg(optimizer, objective, count, run, tolerance, limit)

    run = loop.begin(params, to_host(_start(optimizer, params)))
    enough = 1e-3 * tolerance * len(start) if tolerance else diagnosis.polished()
    return _as_vector(problem.space, search.complete(leg, run, enough, search.limit).state.best)


def solve(optimizer: optax.GradientTransformation, search: Search, start: Array, tolerance: float | None) -> Outcome:
    problem, end = search.problem, descend(optimizer, search, start, tolerance)
    tolerance = tolerance or diagnosis.CERTIFIED
    if len(start) > DENSE_UP_TO:
        return large.judge(search, end, tolerance)

    judge = Search(problem, 1000)
    mode, here = dense.finish(judge, (end, None), None), judge.at(end)
    gap = here.value - mode.value
    short = (gap > tolerance * len(start)) & (mode.status != Status.NO_OPTIMUM)
    unfinished = diagnosis.status_of(arrived=False, exhausted=search.exhausted)
    status, pinned = choose(short, (unfinished, 0 * mode.pinned), (mode.status, mode.pinned))
    return mode._replace(vector=end, value=here.value, report=here.report, status=status, gap=gap, pinned=pinned)


def as_tree(space: Space, pieces: list[Array | None]) -> Params:
    """Unconstrained pieces as an optimiser sees them: by name, without what is fixed."""
    tree = space.structure.unflatten(pieces)
    return {name: value for name, value in tree.items() if jax.tree.leaves(value)}


def as_pieces(space: Space, tree: Params) -> list[Array | None]:
    pieces = iter(jax.tree.leaves(tree))
    return [None if slot.free_shape is None else next(pieces) for slot in space.slots]


def _as_vector(space: Space, tree: Params) -> Array:
    return space.join(as_pieces(space, tree))


@functools.partial(jax.jit, static_argnums=0)
def _start(optimizer: optax.GradientTransformation, params: Params) -> Any:
    return monitored(optimizer, _WINDOW, 1.0).init(params)


@functools.partial(jax.jit, static_argnums=0)
def _leg(
    optimizer: optax.GradientTransformation,
    objective: Objective,
    count: Array,
    run: loop.Run,
    tolerance: Array,
    limit: Array,
) -> loop.Run:
    def per_row(params: Params) -> Array:
        return value_at(objective, _as_vector(objective.space, params)) / count

    def measured(params: Params, state: Any) -> tuple[Params, dict[str, Any]]:
        value, gradient = jax.value_and_grad(per_row)(params)
        return gradient, {"value": value, "value_fn": per_row}

    return loop.advance(monitored(optimizer, _WINDOW, count), measured, run, tolerance, limit)
