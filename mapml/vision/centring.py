"""Poses are solved about the centre of their points, so that a far origin, such as a map's, costs nothing."""

import numpy as np

from mapml.estimation.search import Outcome
from mapml.objective.problem import Problem
from mapml.vision.rotations import cross_matrix, rotate, tangent_jacobian


def may_centre(*by_name: object) -> bool:
    """Not if a prior or a fixed value refers to the pose, which is in the user's frame."""
    return not any(name in (given or {}) for given in by_name for name in ("rotation", "translation"))  # type: ignore[operator]


def uncentred(problem: Problem, outcome: Outcome, centres: np.ndarray) -> Outcome:
    """The outcome, or a batch of them, for the points as they were given."""
    if not centres.any():
        return outcome
    pieces = problem.space.split(np.arange(problem.space.size))
    rotation, translation = (
        pieces[[slot.path for slot in problem.space.slots].index((name,))] for name in ("rotation", "translation")
    )
    vector, axes = outcome.vector.copy(), outcome.axes.copy()
    arm = rotate(vector[..., rotation], centres)
    vector[..., translation] -= arm
    axes[..., translation, :] += cross_matrix(arm) @ tangent_jacobian(vector[..., rotation]) @ axes[..., rotation, :]
    return outcome._replace(vector=vector, axes=axes)
