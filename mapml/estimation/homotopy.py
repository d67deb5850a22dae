"""The lasso path of a linear function under Gaussian noise of known scale.

The objective is one quadratic all along the path, so one active set and its factor serve every scale.
"""

import numpy as np
import numpyro.distributions as dist

from mapml.arrays import cast, epsilon, working_dtype
from mapml.estimation.proximal import WELL_CONDITIONED
from mapml.estimation.search import Outcome, blank_report
from mapml.likelihoods import Gaussian
from mapml.objective.columns import Features, prior_terms
from mapml.objective.corners import corners_of
from mapml.objective.distributions import unwrapped
from mapml.objective.problem import Problem
from mapml.solvers.active_set import ActiveSet, on_corner
from mapml.status import Status
from mapml.threads import one_blas_thread

_QUADRATIC_PRIORS = (dist.Normal, dist.HalfNormal, dist.Uniform, dist.Exponential, dist.Laplace)


class _LeastSquares:
    """The quadratic. It copies a column of features only once the column is needed."""

    def __init__(self, problem: Problem, origin: np.ndarray) -> None:
        self._features = features = Features(problem)
        self._precisions = features.weights / problem.objective.likelihood.sigma**2  # of each row
        self._normaliser = -features.weights.sum() * np.log(2 * np.pi * problem.objective.likelihood.sigma**2) / 2
        self._origin = origin
        self._tilt, self._ridge = prior_terms(problem.softened(prior=1 / epsilon() ** 2).objective, origin)
        self._place, self._count = np.full(len(origin), -1), 0
        self._store = np.empty((min(len(origin), 256), len(features.y)))  # a column to a row
        self._stored = np.empty(len(origin), int)
        self.scale = np.sqrt(features.squares(self._precisions) + self._ridge)
        self.scale[self.scale == 0] = 1

    def gradient(self, point: np.ndarray) -> np.ndarray:
        self._fetch(np.flatnonzero(point))
        self._residuals = point[self._stored[: self._count]] @ self._store[: self._count] - self._features.y
        by_data = self._features.carried_back(self._precisions * self._residuals)
        return by_data + self._tilt + self._ridge * (point - self._origin)

    def hessian(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        self._fetch(columns)
        products = self._store[: self._count] @ (self._store[self._place[columns]] * self._precisions).T
        return products[self._place[rows]] + (rows[:, None] == columns) * self._ridge[columns]

    def log_likelihood(self) -> float:
        """Where the gradient was last taken."""
        return self._normaliser - self._precisions @ self._residuals**2 / 2

    def _fetch(self, coordinates: np.ndarray) -> None:
        if not len(new := coordinates[self._place[coordinates] < 0]):
            return
        old, self._count = self._count, self._count + len(new)
        if self._count > len(self._store):
            self._store = np.pad(self._store, [(0, min(2 * self._count, len(self._place)) - len(self._store)), (0, 0)])
        self._store[old : self._count] = self._features.columns(new).T
        self._stored[old : self._count], self._place[new] = new, np.arange(old, self._count)


def suits(problem: Problem, slots: set[int]) -> bool:
    """Whether the priors on `slots` are Laplace, and all else is quadratic."""
    kinds = {i: type(unwrapped(prior)) for i, prior in enumerate(problem.priors) if prior is not None}
    return (
        type(problem.objective.likelihood) is Gaussian
        and not problem.objective.likelihood_reads
        and working_dtype() == np.float64
        and all(kind in _QUADRATIC_PRIORS for kind in kinds.values())
        and all(kinds[i] is dist.Laplace for i in slots)
        and Features.suit(problem)
    )


def follow(problem: Problem, priors: list[dict[int, dist.Distribution]], with_axes: bool) -> Outcome:
    """An outcome for each set of priors, tightest first, valued at minus its log likelihood.

    Only a well-conditioned optimum is certified. The rest end `STALLED`, for the general solver to take over.
    """
    corners = corners_of(problem.space, priors[0], problem.kinks.aligned)
    start = np.clip(corners.knot, corners.lower, corners.upper)
    shape = len(priors), len(start)
    vectors, held, values, sound = np.empty(shape), np.empty(shape, bool), np.empty(len(priors)), []
    axes = np.empty((*shape, len(start))) if with_axes else None
    bowl = _LeastSquares(problem, start)
    with one_blas_thread():
        solver = ActiveSet(bowl, start)
        for i, member in enumerate(priors):
            corners = corners_of(problem.space, member, problem.kinks.aligned)
            is_optimal = solver.minimise(corners) and solver.decrement(corners) < 1e-11
            vectors[i], held[i], values[i] = solver.point, on_corner(solver.point, corners), -bowl.log_likelihood()
            sound.append(is_optimal and solver.pivots(corners).min() > WELL_CONDITIONED)
            if axes is not None:
                axes[i] = solver.axes()
    status, none = np.where(sound, Status.CONVERGED, Status.STALLED).astype(np.int32), np.zeros(shape, bool)
    return Outcome(cast(vectors), values, blank_report(), status, 0 * values, None, axes, none, none, 0 * none, held)
