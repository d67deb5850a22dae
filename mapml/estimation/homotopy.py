"""The lasso path of a linear function under Gaussian noise of known scale.

The objective is one quadratic all along the path, so one active set and its factor serve every scale.
"""

from typing import Any

import numpy as np
import numpyro.distributions as dist

from mapml.arrays import epsilon, working_dtype
from mapml.estimation.proximal import WELL_CONDITIONED
from mapml.estimation.search import Outcome, Search, blank_report
from mapml.estimation.uncertainty import estimates
from mapml.likelihoods import Gaussian
from mapml.objective.columns import Features, prior_terms
from mapml.objective.corners import MOST_ACTIVE, Corners, corners_of, slopes_of
from mapml.objective.distributions import unwrapped
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.problem import Problem
from mapml.passes import take
from mapml.solvers.active_set import ActiveSet, on_corner, pull
from mapml.status import Status
from mapml.threads import one_blas_thread

_QUADRATIC_PRIORS = (dist.Normal, dist.HalfNormal, dist.Uniform, dist.Exponential, dist.Laplace)


_SCALES_PER_CHECK = 6
_SCREEN_ABOVE = 1000  # coordinates
_NEARLY = 0.04  # of its kink's slope, within which a coordinate may soon leave it


class _LeastSquares:
    """The quadratic, in the coordinates whose columns have been fetched. It is level in all others."""

    def __init__(self, problem: Problem, origin: np.ndarray) -> None:
        self._features, self._origin = Features(problem), origin
        variance, weights = problem.objective.likelihood.sigma**2, self._features.weights
        self._roots = np.sqrt(weights / variance)  # of each row's precision
        self._peak, self._y = -weights.sum() * np.log(2 * np.pi * variance) / 2, self._roots * self._features.y
        self._tilt, self._ridge = np.zeros((2, len(origin)))
        if problem.signal_priors.keys() - problem.kinks.slots:
            # A kink rounded this widely is gone, and leaves the smooth priors.
            self._tilt, self._ridge = prior_terms(problem.softened(prior=epsilon() ** -2).objective, origin)
        self.place, self._fetched = np.full(len(origin), -1), np.zeros(0, int)
        self._store = np.empty((min(len(origin), _SCREEN_ABOVE), len(self._y)))  # a column to a row
        self.scale = np.ones(len(origin))

    def fetch(self, wanted: np.ndarray) -> None:
        new, old = np.flatnonzero(wanted & (self.place < 0)), len(self._fetched)
        self._fetched = np.concatenate([self._fetched, new])
        if (count := len(self._fetched)) > len(self._store):
            self._store = np.pad(self._store, [(0, min(2 * count, len(self.place)) - len(self._store)), (0, 0)])
        self._store[old:count] = columns = self._features.columns(new).T * self._roots
        self.place[new], scale = np.arange(old, count), np.sqrt(np.vecdot(columns, columns) + self._ridge[new])
        self.scale[new] = np.where(scale > 0, scale, 1)

    def gradient(self, point: np.ndarray) -> np.ndarray:
        fetched, gradient = self._fetched, np.zeros(len(point))
        store = self._store[: len(fetched)]
        self.residuals = point[fetched] @ store - self._y
        gradient[fetched] = store @ self.residuals + self._prior_slope(point, fetched)
        return gradient

    def hessian(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        products = self._store[: len(self._fetched)] @ self._store[self.place[columns]].T
        return products[self.place[rows]] + (rows[:, None] == columns) * self._ridge[columns]

    def whole_gradients(self, points: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        return self._features.carried_back(self._roots * residuals) + self._prior_slope(points, slice(None))

    def log_likelihood(self, residuals: np.ndarray) -> np.ndarray:
        return self._peak - np.vecdot(residuals, residuals) / 2

    def _prior_slope(self, point: np.ndarray, chosen: Any) -> np.ndarray:
        return self._tilt[chosen] + self._ridge[chosen] * (point[..., chosen] - self._origin[chosen])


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


def solve(search: Search) -> Outcome | None:
    """A lone lasso, as a path of one scale. None unless it suits, and has a plain optimum."""
    problem = search.problem
    is_lasso = bool(problem.kinks.slots) and suits(problem, set(problem.kinks.slots))
    if not is_lasso or min(len(problem.data.y), problem.space.size) > MOST_ACTIVE:
        return None
    path = follow(problem, [problem.signal_priors], problem.space.size <= DENSE_UP_TO)
    if (outcome := take(path, 0)).status != Status.CONVERGED:
        return None
    value = outcome.value - estimates(problem, outcome._replace(axes=None)).log_prior
    search.record(value)
    return outcome._replace(value=value)


@one_blas_thread()
def follow(problem: Problem, priors: list[dict[int, Any]], with_axes: bool) -> Outcome:
    """An outcome for each set of priors, tightest first, valued at minus its log likelihood.

    With many columns, a few scales are solved on those likely to matter, and then checked on all in one product.
    """
    space, aligned, count = problem.space, problem.kinks.aligned, len(priors)
    corners = corners_of(space, priors[0], aligned)
    slopes = np.stack([slopes_of(space, member, aligned) for member in priors])
    start = np.clip(corners.knot, corners.lower, corners.upper)
    bowl, vectors, sound = _LeastSquares(problem, start), np.empty(slopes.shape), np.zeros(count, bool)
    values, axes = np.empty(count), np.empty((*slopes.shape, len(start))) if with_axes else None
    bowl.fetch((slopes[0] == 0) | (start != 0) | (len(start) <= _SCREEN_ABOVE))
    solver, first = ActiveSet(bowl, start), 0
    while first < count:
        some, residuals = slice(first, min(first + (_SCALES_PER_CHECK if first else 1), count)), []
        solver.gradient = bowl.gradient(solver.point)
        for i in range(count)[some]:
            here = corners._replace(slope=slopes[i])
            is_optimal = solver.minimise(here) and solver.decrement(here) < 1e-11
            sound[i], vectors[i] = is_optimal and solver.pivots().min() > WELL_CONDITIONED, solver.point
            residuals.append(bowl.residuals)
            if axes is not None:
                axes[i] = solver.axes()
        values[some] = -bowl.log_likelihood(stack := np.array(residuals))
        first += _fetch_missed(bowl, vectors[some], stack, corners._replace(slope=slopes[some]))
    outcome = Outcome.of_batch(vectors, values, blank_report(), sound, axes)
    return outcome._replace(held=on_corner(vectors, corners))


def _fetch_missed(bowl: _LeastSquares, points: np.ndarray, residuals: np.ndarray, corners: Corners) -> int:
    """How many of the points are optimal in all coordinates. Columns that were needed, or soon will be, are fetched."""
    if (bowl.place >= 0).all():
        return len(points)
    eagerness = np.maximum(*pull(points, bowl.whole_gradients(points, residuals), corners)) / corners.slope
    eagerness[:, bowl.place >= 0] = -1
    missed = (eagerness > -1e-6).any(axis=1)
    ahead = np.maximum(eagerness.max(axis=0), eagerness[-1] + 1.25 * (eagerness[-1] - eagerness[0]))
    # After a long jump in scale most columns are eager, and few of them will stay so.
    least = np.partition(ahead, -(most := min(max(200, int((bowl.place >= 0).sum())), len(ahead))))[-most]
    bowl.fetch(ahead >= max(-_NEARLY, min(least, eagerness.max())))
    return int(missed.argmax()) if missed.any() else len(points)
