"""The true curvature of a large model, from products with its Hessian: whole, or to test an approximation against."""

from collections.abc import Callable

import jax
import numpy as np
from scipy.linalg import lapack

from mapml import memory
from mapml.arrays import Array, cast, epsilon
from mapml.objective.density import Objective
from mapml.objective.layout import widest_row
from mapml.objective.problem import Problem
from mapml.progress import progress_bar

_CELLS_AT_ONCE, _MOST_AT_ONCE = 1 << 22, 128
_LANCZOS_STEPS = 40


def factored(problem: Problem, vector: Array, progress: bool | None) -> tuple[Array, Array, Array] | None:
    """Units, a unit triangle of axes in them, and the curvature along each; None unless all of them curve up."""
    size, free = len(vector), problem.free
    memory.require(40 * size**2, f"A dense covariance of {size:,} parameters", 'Pass curvature="kronecker".')
    cells = problem.objective.rows.block * widest_row(problem.model, problem.parts.function, problem.parts.x)
    at_once, hessian = int(np.clip(_CELLS_AT_ONCE // cells, 1, _MOST_AT_ONCE)), np.empty((size, size))
    with progress_bar(progress, "measuring curvature", "parameters", size) as advance:
        for first in range(0, size, at_once):
            rows = hessian[first : first + at_once]
            rows[:] = _products(problem.objective, vector, cast(np.eye(at_once, size, first)))[: len(rows)]
            advance(len(rows))
    hessian[~free, ~free] = 1
    units = hessian.diagonal() ** -0.5
    hessian *= units
    hessian *= units[:, None]
    upper, failed = lapack.dpotrf(hessian.T, overwrite_a=True)
    pivots = upper.diagonal().copy()
    if failed or not pivots.min() > epsilon() ** 0.35:
        return None
    axes = lapack.dtrtri(upper, overwrite_c=True)[0]
    axes *= pivots
    return units, axes, np.where(free, pivots**2, np.inf)


def times(problem: Problem, vector: Array, direction: Array) -> np.ndarray:
    return np.asarray(_products(problem.objective, vector, cast(direction[None])))[0]


def extremes(product: Callable[[Array], Array], start: Array) -> tuple[float, float]:
    """The least and greatest eigenvalues of a symmetric matrix, by Lanczos's method. The true ones lie no closer."""
    basis, images = [start / np.linalg.norm(start)], []
    for _ in range(_LANCZOS_STEPS):
        images.append(new := np.asarray(product(basis[-1]), float))
        for old in basis + basis:  # Once is not enough for orthogonality.
            new = new - (old @ new) * old
        if not np.linalg.norm(new) > 1e-3:
            break
        basis.append(new / np.linalg.norm(new))
    values = np.linalg.eigvalsh(np.nan_to_num(np.stack(basis[: len(images)]) @ np.stack(images).T))
    return float(values[0]), float(values[-1])


@jax.jit
def _products(objective: Objective, vector: Array, directions: Array) -> Array:
    return jax.vmap(lambda direction: objective.hessian_times(vector, direction))(directions)
