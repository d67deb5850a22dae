"""Runs solvers on a problem, within one budget of steps."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, namespace, to_host, working_dtype
from mapml.compiling import compiled
from mapml.objective.curvature import Order, Report, Request, measure
from mapml.objective.density import Objective, Sums
from mapml.objective.problem import Problem
from mapml.solvers import loop
from mapml.solvers.geometry import Geometry, identity
from mapml.solvers.newton import Point, directions, initial_state, newton
from mapml.status import Status

MOST_LOG_STEP = 3.0  # in a coordinate that is the log of a distance to a bound
_WORK_IN_FIRST_LEG = 2e9


class Outcome(NamedTuple):
    """Where a search ended, and the verdict on it."""

    vector: Array
    value: Array
    report: Report
    status: Array
    gap: Array  # nats that a Newton step would still gain
    geometry: Any  # None above the dense limit
    axes: Any  # columns: the covariance is axes @ axes.T over the sound ones
    weak: Array  # axes along which the curvature is absent or cannot be trusted
    suspects: Array  # coordinates that a message should name
    pinned: Array  # -1 or 1 for a coordinate that sits on the bound in that direction, else 0
    held: Array = np.False_  # coordinates that sit on a kink, or on a bound of their box

    @classmethod
    def without_axes(cls, vector: Array, value: Array, report: Report, status: Array, gap: Array) -> Outcome:
        none = np.zeros(len(vector), bool)
        return cls(vector, value, report, status, gap, None, None, np.zeros(0, bool), none, 0 * none)

    @classmethod
    def of_batch(cls, vectors: Array, values: Array, report: Report, is_sound: Array, axes: Array | None) -> Outcome:
        """From a shortcut that certifies only plain modes. The rest are `STALLED`, for another solver to take over."""
        status, none = (
            np.where(is_sound, Status.CONVERGED, Status.STALLED).astype(np.int32),
            np.zeros(vectors.shape, bool),
        )
        report = jax.tree.map(lambda total: np.broadcast_to(total, values.shape), report)
        return cls(vectors, values, report, status, 0 * values, None, axes, none, none, 0 * none, none)


@dataclasses.dataclass
class Search:
    """Bookkeeping on the host, shared by every stage that one start goes through."""

    problem: Problem
    limit: int
    advance: Callable[[int], object] = lambda steps: None  # a progress bar
    steps: Array = 0
    history: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def exhausted(self) -> Array:
        return self.steps >= self.limit

    def beside(self, problem: Problem) -> Search:
        """For looks at a variant of the problem, which cost no steps."""
        return Search(problem, self.limit)

    @contextmanager
    def on(self, problem: Problem) -> Iterator[Search]:
        """For steps on a variant of the problem, out of the same budget."""
        inner = dataclasses.replace(self, problem=problem)
        yield inner
        self.steps = inner.steps

    def record(self, value: float) -> None:
        """Count a step that was taken outside the compiled loop."""
        self.steps += 1
        self.advance(1)
        self.history.append(np.array([value]))

    def complete(self, leg: Callable[..., loop.Run], run: loop.Run, tolerance: Array, most: Array) -> loop.Run:
        tolerance, xp = cast(tolerance), namespace(self.steps, most)
        limit = xp.asarray(xp.minimum(xp.maximum(self.limit - self.steps, 1), most), np.int32)

        def watch(values: np.ndarray) -> None:
            self.advance(len(values))
            self.history.append(values)

        rows, awaited = self.problem.objective.rows, self.problem.objective.awaited
        pacing = self._first_leg(), watch, rows.spans_processes
        run = loop.complete(lambda r, n: awaited(leg, r, tolerance, n), rows.beside(run), tolerance, limit, *pacing)
        self.steps = namespace(run.steps, self.steps).minimum(self.steps + run.steps, self.limit)
        return run

    def newton(
        self,
        start: Array,
        free: Array,
        order: Any,
        tolerance: Array,
        geometry: Geometry | None = None,
        *,
        most: int | None = None,
        profile: bool = False,
        prior_weight: Array = 1.0,
    ) -> Point:
        """Minimise over the `free` coordinates, until a Newton step would gain under `tolerance` nats."""
        leg, run = self._begin(start, free, order, geometry, profile, prior_weight)
        return self.complete(leg, run, tolerance, most or self.limit).state.point

    def look(self, at: Array, free: Array, order: Any, geometry: Geometry | None) -> tuple[Point, tuple[Array, Array]]:
        """The quadratic model at a point, and the slope and curvature there along the axes of `geometry`."""
        leg, run = self._begin(at, free, order, geometry, False, 1.0)
        objective = self.problem.objective
        state = to_host(objective.awaited(leg, objective.rows.beside(run), cast(0), np.int32(1))).state
        return state.point, state.latest

    def at(self, vector: Array) -> Point:
        """A point with only its value and report measured. The value is infinite where it is undefined."""
        return self.look(vector, np.zeros(len(vector), bool), Order.NONE, None)[0]

    def _begin(
        self, start: Array, free: Array, order: Any, geometry: Geometry | None, profile: bool, prior_weight: Array
    ) -> tuple[Callable[..., loop.Run], loop.Run]:
        problem = self.problem
        xp, bounded = namespace(start, free, problem.edges, order), problem.edges > 0
        reach = cast(xp.where(free, xp.where(bounded, MOST_LOG_STEP, np.inf), 0))
        size = cast(free * xp.where(bounded, 1, xp.abs(start)) * (not problem.is_linear))
        request = Request(xp.asarray(order, np.int32), np.bool_(profile), cast(prior_weight))
        state = initial_state(cast(start), geometry or identity(len(start)), blank_report())

        def leg(run: loop.Run, tolerance: Array, limit: Array) -> loop.Run:
            return _newton_leg(problem.objective, request, reach, size, run, tolerance, limit)

        return leg, loop.begin(cast(start), state)

    def _first_leg(self) -> int:
        size = self.problem.space.size
        work = (self.problem.objective.rows.count + 10 * min(size, 1000)) * size * (min(size, 1000) + 20)
        return int(min(max(_WORK_IN_FIRST_LEG / work, 1), loop.HISTORY))


@compiled()
def _newton_leg(
    objective: Objective, request: Request, reach: Array, size: Array, run: loop.Run, tolerance: Array, limit: Array
) -> loop.Run:
    def measured(vector: Array, state: Any) -> tuple[Array, dict[str, Any]]:
        return measure(objective, vector, directions(state, reach), request)

    return loop.advance(
        newton(reach, size), measured, run, tolerance, limit, lambda s: objective_at(s.point, request.profile)
    )


def evaluate(objective: Objective, vector: Array) -> tuple[Array, Report]:
    """The value and report alone, for problems too large for `Search.at`."""
    value, report = to_host(objective.awaited(_evaluate, objective, vector))
    return value, Report(*report)


_evaluate = compiled()(Objective.__call__)


def objective_at(point: Any, is_profiled: Array) -> Array:
    """The objective itself, which some stages only steer by; at the best noise scale if that is profiled."""
    sums, log_prior = point.report
    profile = sums.targets / 2 * (1 + 2 * jnp.log(point.unit)) - sums.squares / 2
    return jnp.where(point.value < np.inf, jnp.where(is_profiled, profile, 0) - sums.log_likelihood - log_prior, np.inf)


def blank_report() -> Report:
    zero = working_dtype().type(0)
    return Report(Sums(zero, zero, zero, zero), zero)
