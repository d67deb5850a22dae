"""`fit_batch`: one model, many data sets."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mapml.arrays import Array, cast
from mapml.data import array, check_indexes, inputs, prepare, row_count, targets
from mapml.errors import InputError
from mapml.estimation import dense
from mapml.estimation.assembly import assemble
from mapml.estimation.fitting import fit_map, fit_ml
from mapml.estimation.lockstep import Lockstep
from mapml.estimation.search import Outcome
from mapml.likelihoods import Classifier
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.objective.parameters import gather
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.objective.rows import concatenated
from mapml.passes import take
from mapml.results.fit import Fit
from mapml.selection.members import Crew, Gathering, crew, wants_errors, warn_of_failures
from mapml.status import Status

_MANY = 2000  # members, which keep every core busy even in wider groups
_MEMBERS_PER_ROUND = 1 << 14  # bounds the memory that is in flight


def fit_batch(
    model: Model,
    x: Any,
    ys: Any,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    std_errors: bool | None = None,
) -> Fit:
    """One fit for each of `ys`, which is (data sets, rows, ...). They share `x` and `weights`.

    Each is the MAP fit, or the ML fit if the model has no prior. The result is one `Fit` with a leading axis, and
    `fits[i]` picks a member. Each has its own status, and one `FitWarning` tells of any that failed. By default
    there are standard errors for up to 100 parameters.

    >>> from mapml import Model, functions, likelihoods
    >>> line = Model(functions.linear(), likelihoods.gaussian())
    >>> fit_batch(line, [0, 1, 2, 3], [[1, 3, 2, 5], [4, 2, 1, 0]]).params["coef"].round(2)
    array([[ 1.1],
           [-1.3]])
    """
    check_indexes(x, weights, *(ys if isinstance(ys, list | tuple) else ()))
    ys = array("ys", ys)
    with crew("fit_batch", len(ys), dtype, progress) as workers:
        model, encoded = _bound_to_all(model, x, ys)
        bound, data = prepare(model, x, ys[0], weights)
        problem = pose(bound, data, with_prior=bool(model.prior))
        errors, found = wants_errors(std_errors, problem.space.size), Gathering(len(ys))
        counted = slice(None) if len(problem.data.y) == len(data.y) else np.asarray(data.weights) > 0

        def alone(index: int) -> None:
            estimator = fit_map if model.prior else fit_ml
            options = {"weights": weights, "key": key, "dtype": dtype, "progress": False, "std_errors": errors}
            try:
                found.put(index, estimator(model, data.x, ys[index], **options))
            except InputError as error:
                found.refuse(index, str(error))

        def cases(members: np.ndarray) -> tuple[Array, dict[str, Array]]:
            some = encoded[members][:, counted]
            return _starts(problem, some), {"y": some}

        fit_members(workers, problem, found, cases, alone, errors, is_cold=True)
    return warn_of_failures(found.fit("data sets"))


def fit_members(
    workers: Crew,
    problem: Problem,
    found: Gathering,
    cases: Callable[[np.ndarray], tuple[Array, dict[str, Array]]],
    alone: Callable[[int], None],
    std_errors: bool,
    is_cold: bool,
) -> None:
    """In lockstep where that certifies them, else `alone`. `cases` gives some members' starts, and what they vary."""
    lockstep = Lockstep(problem, 32 if found.count >= _MANY else 16) if Lockstep.suits(problem) else None

    def together(members: np.ndarray) -> tuple[Outcome, Array]:
        assert lockstep is not None
        starts, varied = cases(members)
        outcome, steps = lockstep.solve(starts, varied)
        if is_cold and dense.noise_can_hide_signal(problem):
            other = lockstep.solve(lockstep.solve(starts, varied, prior_weight=0.0)[0].vector, varied)[0]
            agrees = (other.status == Status.CONVERGED) & (other.value > outcome.value - 1e-6)
            outcome = outcome._replace(status=np.where(agrees, outcome.status, Status.STALLED))
        workers.advance(int((outcome.status == Status.CONVERGED).sum()))
        return outcome, steps

    for first in range(0, found.count, _MEMBERS_PER_ROUND):
        members = np.arange(first, min(first + _MEMBERS_PER_ROUND, found.count))
        if lockstep is not None:
            groups = workers.map(together, np.split(members, range(lockstep.size, len(members), lockstep.size)))
            outcome, steps = concatenated(groups)
            if (sound := outcome.status == Status.CONVERGED).any():
                outcome = take(outcome, sound)
                found.put(members[sound], assemble(problem, outcome, steps[sound], std_errors)[0])
            members = members[~sound]
        workers.map(alone, members.tolist(), counted=True)


def _bound_to_all(model: Model, x: Any, ys: np.ndarray) -> tuple[Model, np.ndarray]:
    """The model with the classes of all the data sets, and their checked targets."""
    if not isinstance(model, Model):
        raise InputError(f"The first argument must be a mapml.Model, not {type(model).__name__}.")
    rows = row_count(inputs(model, x))
    if ys.ndim < 2 or rows not in (None, ys.shape[1]):
        raise InputError(
            f"ys must have one data set to a row, shape (data sets, {rows or 'rows'}), but has shape {ys.shape}."
        )
    likelihood, joined = model.likelihood, ys.reshape(-1, *ys.shape[2:])
    if isinstance(likelihood, Classifier):
        model = model.replace(likelihood=(likelihood := likelihood.bind(joined)))
    try:
        encoded = targets(likelihood, joined)
    except InputError:
        for index, y in enumerate(ys):
            try:
                targets(likelihood, y)
            except InputError as error:
                raise InputError(f"In ys[{index}]: {error}") from None
        raise
    return model, encoded.reshape(*ys.shape[:2], *encoded.shape[1:])


def _starts(problem: Problem, ys: np.ndarray) -> Array:
    """Ready parts start from the size of y. That matters only where it can decide between modes."""
    has_ready_start = isinstance(problem.model.likelihood, ReadyLikelihood)
    is_profiled = problem.noise.least_squares and not isinstance(problem.model.function, ReadyFunction)
    if not has_ready_start or is_profiled or problem.is_log_concave:
        return np.broadcast_to(problem.start, (len(ys), len(problem.start)))
    starts = [gather(problem.model, problem.data._replace(y=y))[0] for y in ys]
    vectors = [
        problem.space.encode({name: start[name] for name in problem.params}, problem.regions) for start in starts
    ]
    return cast(np.where(problem.free, vectors, 0))
