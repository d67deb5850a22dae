"""Coordinates in which the posterior is near a standard Normal, and the way back from them."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special

from mapml import memory
from mapml.arrays import Array, Params, cast, to_host, under_trace, working_dtype
from mapml.compiling import compiled
from mapml.errors import InputError
from mapml.estimation import offsets
from mapml.estimation.search import Outcome
from mapml.model import Model
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.naming import form_of
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.objective.scaling import prepared
from mapml.objective.space import Space
from mapml.results.form import Form
from mapml.threads import one_blas_thread

_FEWEST_TO_CENTRE = 50  # draws; centring fewer would visibly narrow them


class Frame(NamedTuple):
    centre: Array
    axes: Array  # (coordinates, dimensions); or one scale for each coordinate, where a matrix would be too large

    @property
    def dimensions(self) -> int:
        return self.axes.shape[-1]

    def vector(self, position: Array) -> Array:
        """The unconstrained vector at each position; positions are on the last axis."""
        return self.centre + (position * self.axes if self.axes.ndim == 1 else position @ self.axes.T)

    def log_volume(self, free: Array) -> float:
        """Of a frame from `at_mode`, whose axes are triangular."""
        return np.log(np.abs(np.diag(self.axes[free]))).sum()

    def pulled_back(self, gradient: Array) -> Array:
        return gradient * self.axes if self.axes.ndim == 1 else gradient @ self.axes


@contextmanager
def posterior_problem(
    model: Model, x: Any, y: Any, weights: Any, dtype: Any, in_batches: bool = False, is_fitted: bool = False
) -> Iterator[Problem]:
    """The problem, within the precision that it is posed in."""
    if under_trace():
        raise InputError("fit_laplace and sample_posterior cannot run under jit or vmap; they compile by themselves.")
    with prepared(model, (x, y, weights), dtype, in_batches or is_fitted) as (model, data):
        data, level = (data, None) if is_fitted else offsets.taken_out(model, data)
        with one_blas_thread():
            problem = pose(model, data, with_prior=True).over_coordinates()
        yield dataclasses.replace(problem, level=level)


def check_room(problem: Problem, draws: int, copies: int) -> None:
    """For `copies` of the draws at once."""
    size = copies * draws * problem.space.size * working_dtype().itemsize
    memory.require(size, f"{draws:,} draws of {problem.space.size:,} parameters", "Ask for fewer draws.")


def standard_normal(count: int, dimensions: int, random: np.random.Generator) -> np.ndarray:
    """Quasi-random where that helps, with exactly the identity covariance if there are enough to have it."""
    if dimensions > DENSE_UP_TO:
        positions = random.standard_normal((count, dimensions), working_dtype())
        return positions if count < _FEWEST_TO_CENTRE else np.subtract(positions, positions.mean(axis=0), out=positions)
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(dimensions, bits=52, seed=random).random_base2(math.ceil(math.log2(count)))[:count]
    positions = random.permutation(scipy.special.ndtri(points))
    if count < 4 * dimensions:
        return positions
    positions -= positions.mean(axis=0)
    values, vectors = np.linalg.eigh(positions.T @ positions / count)
    return positions @ (vectors / np.sqrt(values)) @ vectors.T


def at_mode(problem: Problem, mode: Outcome) -> Frame:
    """The Laplace approximation, less any axes along which there is no curvature to trust."""
    free = np.flatnonzero(problem.free)
    # Cholesky's root of the covariance, found without squaring its condition number. QR leaves its signs to chance,
    # and with them the draws that a key gives.
    root: Array = np.linalg.qr((mode.axes * ~mode.weak)[free].T, mode="r")
    axes = np.zeros((len(mode.vector), len(free)), root.dtype)
    axes[free] = root.T * np.where(root.diagonal() < 0, -1, 1)
    return cast(Frame(mode.vector, axes))


def read_out(problem: Problem, vectors: Array) -> tuple[Params, Form]:
    """The parameters at vectors stacked by chain and draw, and all else that a `Posterior` predicts with."""
    params, affine = to_host(_decode(problem.space, cast(vectors)))
    return params, form_of(problem, affine)


@compiled()
def _decode(space: Space, vectors: Array) -> tuple[Params, Any]:
    def one(vector: Array) -> tuple[Params, Any]:
        decoded = space.decode(vector)
        return decoded.params, space.affine(decoded)

    return jax.vmap(jax.vmap(one))(vectors)
