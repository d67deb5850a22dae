"""One smooth convex problem under many Normal priors, all stepped in each pass over the rows.

A pass for ten costs about twice a pass for one. They share the few Hessians that are measured, and correct them
by BFGS in between.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
from scipy.linalg import lapack

from mapml.arrays import Array, cast, epsilon, to_host
from mapml.compiling import compiled
from mapml.estimation.search import Outcome, blank_report
from mapml.objective.curvature import Order, Request, measure
from mapml.objective.density import Objective
from mapml.objective.problem import Problem

AT_ONCE = 16
_MOST_PARAMETERS = 300
_MOST_PASSES = 40
_COPY_UP_TO_CELLS = 1 << 21
_NATS = 1e-15
_ENOUGH_NATS = 1e-10  # if rounding allows no better


def suits(problem: Problem) -> bool:
    is_smooth = not (problem.has_corners or problem.noise.names or problem.edges.any())
    is_plain = problem.free.all() and problem.space.size <= _MOST_PARAMETERS and epsilon() < _NATS
    return is_smooth and is_plain and problem.is_log_concave


def solve(problem: Problem, priors: Any) -> Outcome:
    """`priors` has a leading axis, loosest last. A member that is not plainly at its mode ends `STALLED`."""
    objective, size = problem.objective, problem.space.size
    if objective.rows.block < objective.rows.count <= _COPY_UP_TO_CELLS / size:
        objective = problem.in_one_block()
    by_prior = np.asarray(_prior_curvatures(objective.without_rows(), priors))
    count, at_start = len(by_prior), np.asarray(_data_curvature(objective, problem.start))
    vectors = np.tile(problem.start, (count, 1))
    values, gradients = to_host(_slopes(objective, priors, vectors))
    inverses, shares, gaps = _inverses(at_start + by_prior), np.ones(count), np.full(count, np.inf)
    for passes in range(_MOST_PASSES):
        steps = -_times(inverses, gradients)
        gaps, before = -np.vecdot(steps, gradients) / 2, gaps
        if not (gaps > _NATS).any():
            break
        moves = shares[:, None] * steps * (gaps > _NATS)[:, None]
        new_values, new_gradients = to_host(_slopes(objective, priors, vectors + moves))
        better = new_values <= values + 64 * epsilon() * abs(values)
        shares, changes = np.where(better, 1.0, shares / 4), new_gradients - gradients
        vectors, values = vectors + better[:, None] * moves, np.where(better, new_values, values)
        gradients = np.where(better[:, None], new_gradients, gradients)
        if passes % 2 and (slow := gaps > np.maximum(0.02 * before, 1e-4)).any():
            fresh = _inverses(np.asarray(_data_curvature(objective, vectors[np.argmax(gaps * slow)])) + by_prior)
            misses = [np.vecdot(_times(m, changes) - moves, changes) ** 2 for m in (fresh, inverses)]
            inverses = np.where((misses[0] < misses[1])[:, None, None], fresh, inverses)
        inverses = _corrected(inverses, moves, changes)
    # Where the loosest prior leaves a mode they all do. On the way to infinity the curvature would have faded.
    at_end = np.asarray(_data_curvature(objective, vectors[-1])) + by_prior[-1]
    has_mode = np.isfinite(at_end).all() and not lapack.dpotrf(at_end - 1e-5 * (at_start + by_prior[-1]))[1]
    is_sound = (gaps >= 0) & (gaps <= _ENOUGH_NATS) & has_mode
    return Outcome.of_batch(vectors + np.nan_to_num(steps), values - gaps, blank_report(), is_sound, None)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]


def _inverses(curvatures: np.ndarray) -> np.ndarray:
    """NaN where a Hessian is too badly conditioned to be used in these coordinates."""
    inverses = np.full(curvatures.shape, np.nan)
    for inverse, curvature in zip(inverses, curvatures, strict=True):
        upper, failed = lapack.dpotrf(curvature)
        if not failed and (upper.diagonal() ** 2 > 1e-8 * curvature.diagonal()).all():
            root = lapack.dtrtri(upper)[0]
            inverse[:] = root @ root.T
    return inverses


def _corrected(inverses: np.ndarray, moves: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """The BFGS update, for each member whose gradient changed as a convex function's must."""
    bend, guess = np.vecdot(moves, changes)[:, None], _times(inverses, changes)
    pull = ((1 + np.vecdot(changes, guess)[:, None] / bend) / 2 * moves - guess) / bend
    half = np.where((bend > 0) & np.isfinite(pull), pull, 0)[:, :, None] * moves[:, None, :]
    return inverses + half + half.mT


@compiled()
def _slopes(objective: Objective, priors: Any, vectors: Array) -> tuple[Array, Array]:
    def one(own: Any, vector: Array) -> tuple[Array, Array]:
        (value, _), gradient = dataclasses.replace(objective, priors=own).value_and_gradient(vector)
        return value, gradient

    return jax.vmap(one)(priors, vectors)


@compiled()
def _data_curvature(objective: Objective, vector: Array) -> Array:
    request, eye = Request(np.int32(Order.EXACT), np.False_, cast(0)), cast(np.eye(len(vector)))
    return measure(dataclasses.replace(objective, jacobian=None), vector, eye, request)[1]["curvature"]


@compiled()
def _prior_curvatures(objective: Objective, priors: Any) -> Array:
    def log_prior(vector: Array, own: Any) -> Array:
        return dataclasses.replace(objective, priors=own).log_prior(objective.space.decode(vector))

    return -jax.vmap(jax.hessian(log_prior), (None, 0))(cast(np.zeros(objective.space.size)), priors)
