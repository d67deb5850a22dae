"""A proof from the data alone that a linear classifier has no most likely parameters."""

import numpy as np

from mapml.arrays import Array, cast, namespace
from mapml.likelihoods import Classifier
from mapml.objective import table
from mapml.objective.problem import Problem
from mapml.passes import extremes, total


def unopposed(problem: Problem) -> Array:
    """Slopes that no row holds back, as for a pixel that is blank in every picture of some class.

    If a class has a varying column always at one end of its range, that class gains without limit from its slope.
    The function must be linear, and its parameters unbounded.
    """
    likelihood, y, layout = problem.model.likelihood, problem.data.y, problem.space.design
    is_free = not problem.with_prior and problem.free.all() and layout is not None and layout.intercept is not None
    if not (is_free and isinstance(likelihood, Classifier)):
        return np.zeros(problem.space.size, bool)
    ends, classes = extremes(problem.table), np.arange(len(likelihood.classes or ()))
    found = (total(_off_the_ends, (problem.table, y), classes, *ends) == 0).any(axis=0) & (ends[0] < ends[1])
    if table.shape(problem.space)[0] == 1:
        found = found.any(axis=0, keepdims=True)
    return np.asarray(table.by_coordinate(problem.space, cast(np.pad(found, ((0, 0), (0, 1)))))) > 0


def _off_the_ends(rows: tuple[Array, Array], classes: Array, low: Array, high: Array) -> Array:
    features, y = rows
    return (y == classes[:, None]).astype(float) @ namespace(rows).stack([features > low, features < high])
