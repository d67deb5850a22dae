"""Which of the library's own solvers suits a problem."""

from collections.abc import Callable

from mapml.arrays import Array, under_trace
from mapml.estimation import blocks, corners, dense, large
from mapml.estimation.search import Outcome, Search
from mapml.objective.arrowhead import is_grouped
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.problem import Problem

type Solver = Callable[[Search, Array, float | None], Outcome]


def solver_for(problem: Problem) -> Solver:
    if problem.has_corners:
        return corners.solve
    if not under_trace() and is_grouped(problem):
        return blocks.solve
    return dense.solve if problem.space.size <= DENSE_UP_TO else large.solve
