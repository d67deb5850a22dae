"""A proof from the data alone that a linear classifier has no most likely parameters."""

import numpy as np

from mapml.arrays import Array, cast
from mapml.likelihoods import Classifier
from mapml.objective import design, table
from mapml.objective.problem import Problem
from mapml.threads import stretches, sum_over


def unopposed(problem: Problem) -> Array:
    """Slopes that no row holds back, as for a pixel that is blank in every picture of some class.

    If a class has a varying column always at one end of its range, that class gains without limit from its slope.
    The function must be linear, and its parameters unbounded.
    """
    likelihood, y, layout = problem.model.likelihood, problem.data.y, problem.space.design
    is_free = not problem.with_prior and problem.free.all() and layout is not None and layout.intercept is not None
    if not (is_free and isinstance(likelihood, Classifier)):
        return np.zeros(problem.space.size, bool)
    features, classes = design.features(problem.terms, problem.data.x), np.arange(len(likelihood.classes or ()))
    low, high = features.min(axis=0), features.max(axis=0)

    def off_the_ends(rows: slice) -> Array:
        return (y[rows] == classes[:, None]).astype(float) @ np.stack([features[rows] > low, features[rows] < high])

    found = (sum_over(stretches(features), off_the_ends) == 0).any(axis=0) & (low < high)
    if table.shape(problem.space)[0] == 1:
        found = found.any(axis=0, keepdims=True)
    return np.asarray(table.by_coordinate(problem.space, cast(np.pad(found, ((0, 0), (0, 1)))))) > 0
