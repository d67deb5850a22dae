"""`bootstrap`: refits on resampled rows."""

import dataclasses
import math
import warnings
from typing import Any

import numpy as np

from mapml import memory
from mapml.arrays import Array, cast, host_random
from mapml.data import check_count, prepare
from mapml.errors import FitWarning, InputError
from mapml.estimation.fitting import fit_problem
from mapml.estimation.modes import Options, find_mode
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.results.posterior import Posterior
from mapml.results.tables import Table
from mapml.selection.batches import fit_members
from mapml.selection.members import Gathering, as_chain, crew
from mapml.status import Status


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Bootstrap(Posterior):
    """Refits, as the draws of one chain. `status` has one for each."""

    status: Array = None
    pareto_k: float | None = math.nan

    def table(self) -> Table:
        title = f"Bootstrap: {'converged' if self.converged else 'NOT converged'}, {len(self.status)} refits"
        return super().table()._replace(title=title)


def bootstrap(
    model: Model,
    x: Any,
    y: Any,
    *,
    draws: int = 1000,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> Bootstrap:
    """The MAP fit (the ML fit if there is no prior), repeated on `draws` resamplings of the rows.

    The result has a `Posterior`'s fields, and predicts like one. Classes and standardisation are those of all the
    rows, so the refits can be compared. One that fails is kept, since leaving it out would hide that the estimate
    can run away; `converged` is then false, and a `FitWarning` says how many did.
    """
    check_count("draws", draws, 1)
    with crew("bootstrap", draws, dtype, progress) as workers:
        seed, (model, data) = int(host_random(key).integers(2**63)), prepare(model, x, y, weights)
        problem = pose(model, data, with_prior=bool(model.prior), boxed=not networks_in(model))
        problem.parts.check(problem.parts.y_shape, weighted=True)
        if problem.data.weights is not None and problem.data.weights.sum() < 2:
            raise InputError("weights are counts of rows, and these sum to under 2. Scale them to the number of rows.")
        memory.require(48 * draws * problem.space.size, f"{draws:,} refits", "Use fewer draws.")
        whole = find_mode(problem, Options(progress=False, key=key))[0].outcome
        if whole.status <= Status.EXACT_FIT:
            problem = dataclasses.replace(problem, start=np.where(whole.pinned == 0, whole.vector, problem.start))
        found = Gathering(draws)

        def alone(index: int) -> None:
            resampled = problem.with_weights(_counts(problem, seed, index))
            found.put(index, fit_problem(resampled, Options(progress=False), std_errors=False)[0])

        def cases(members: np.ndarray) -> tuple[Array, dict[str, Array]]:
            counts = np.stack([_counts(problem, seed, index) for index in members])
            return np.broadcast_to(problem.start, (len(members), len(problem.start))), {"weights": counts}

        fit_members(workers, problem, found, cases, alone, std_errors=False, is_cold=False)
    fits = found.fit("refits")
    if not (converged := bool(fits.converged.all())):
        warnings.warn(fits.message, FitWarning, stacklevel=2)
    message = "Converged." if converged else fits.message
    return Bootstrap(*as_chain(fits), "Bootstrap", converged, message, np.False_, status=fits.status)


def _counts(problem: Problem, seed: int, index: int) -> Array:
    """How often each row is drawn. Each refit has its own stream, so the order of the work does not matter."""
    random, rows, weights = np.random.default_rng([seed, index]), len(problem.data.y), problem.data.weights
    if weights is None:
        return cast(np.bincount(random.integers(rows, size=rows), minlength=rows))
    return cast(random.multinomial(round(weights.sum()), weights / weights.sum()))
