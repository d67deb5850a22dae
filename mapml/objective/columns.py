"""Chosen rows and columns of the Hessian, for problems where few of many coordinates matter."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, is_distant, to_host
from mapml.compiling import compiled
from mapml.objective.curvature import pushed
from mapml.objective.density import Objective
from mapml.objective.distributions import unwrapped
from mapml.objective.problem import Problem
from mapml.objective.rows import Block
from mapml.objective.tracing import Traced
from mapml.threads import stretches, sum_over

_PRODUCTS_AT_ONCE = 16
_SPARSE = 1 / 16  # of the columns; picking out fewer is quicker than a product with all


class Features:
    """A linear function with one output, as a column of rows for each coordinate that is a slope or the level."""

    def __init__(self, problem: Problem) -> None:
        rows, space, design = problem.objective.rows, problem.space, problem.space.design
        assert design is not None and problem.centre is not None
        y, weights = problem.data.y, problem.data.weights
        stored: Any
        self.table: Any
        if rows.count < len(y):  # They were compressed, and centred.
            _, stored, y, weights = to_host(rows.columns)
            is_mixed = design.unmix is not None and np.count_nonzero(design.unmix) > len(design.unmix)
            self.table, self.centre = stored @ design.unmix if is_mixed else stored, 0 * problem.centre
        else:
            self.table, self.centre = problem.table, problem.centre
        self.centre = self.centre - (0 if design.shifted else problem.centre)
        self.y = np.asarray(y, float)
        self.weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
        firsts = np.cumsum([0, *(space.slots[i].shape[0] for i in design.coefs)])
        pieces: list[Any] = [-1] * len(space.slots)
        for first, i in zip(firsts, design.coefs, strict=False):
            pieces[i] = first + np.arange(space.slots[i].shape[0])
        self.column = space.join(pieces)  # of the table; -1 for the level, and for the likelihood's own
        self.is_level = space.join([i == design.intercept for i in range(len(space.slots))])

    @staticmethod
    def suit(problem: Problem) -> bool:
        """Whether the slopes are their own coordinates, under priors that take them one at a time."""
        design, objective = problem.space.design, problem.objective
        if design is None or not objective.by_gram or problem.parts.outputs.shape[1:]:
            return False
        if is_distant(problem.table, problem.data) and objective.rows.count == len(problem.data.y):
            return False
        plain = all(
            (problem.regions[i].everywhere or problem.regions[i].boxed)
            and problem.space.fixed[i] is None
            and (problem.priors[i] is None or not unwrapped(problem.priors[i]).event_dim)
            for i in (*design.coefs, *([] if design.intercept is None else [design.intercept]))
        )
        level_prior = design.shifted and problem.with_prior and problem.priors[design.intercept or 0] is not None
        mixed = level_prior or any(matrices is not None for matrices in design.expansions)
        return plain and not mixed and not any(isinstance(group, Traced) for group in objective.priors)

    def outputs(self, vector: np.ndarray) -> np.ndarray:
        used = np.flatnonzero((vector != 0) & ((self.column >= 0) | self.is_level))
        if len(used) < _SPARSE * len(self.centre):
            return self.columns(used) @ vector[used]
        slopes = np.empty(len(self.centre))
        slopes[self.column[self.column >= 0]] = vector[self.column >= 0]
        return self.table @ slopes - self.centre @ slopes + vector[self.is_level].sum()

    def carried_back(self, by_row: np.ndarray) -> np.ndarray:
        """The product of each coordinate's column with each of a stack of values for the rows."""
        totals = by_row.sum(axis=1, keepdims=True)
        return np.hstack([by_row @ self.table - totals * self.centre, totals]).take(self.column, axis=1)

    def columns(self, coordinates: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        chosen = self.column[coordinates]
        columns = np.take(self.table[rows], chosen, axis=1) - self.centre[chosen]
        columns[:, chosen < 0] = 1.0
        return columns


class Curvature:
    """Blocks of one problem's Hessian: a weighted Gram matrix where that is what it is, else Hessian products."""

    def __init__(self, problem: Problem) -> None:
        self._objective, self._features = problem.objective, Features(problem) if Features.suit(problem) else None

    def block(self, vector: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        block, features = np.zeros((len(chosen),) * 2), self._features
        by_gram = np.zeros(len(chosen), bool)
        if features is not None:
            by_gram = ((features.column >= 0) | features.is_level)[chosen]
            block[np.ix_(by_gram, by_gram)] = self._gram(features, vector, chosen[by_gram])
        others, size = np.flatnonzero(~by_gram), _PRODUCTS_AT_ONCE if features is None else 1
        for first in range(0, len(others), size):
            some = others[first : first + size]
            directions = np.resize(chosen[some], size)[:, None] == np.arange(len(vector))
            products = np.asarray(_products(self._objective, *cast((vector, directions))))[: len(some), chosen]
            block[some], block[:, some] = products, products.T
        return block

    def _gram(self, features: Features, vector: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        outputs = features.outputs(vector)
        bare = dataclasses.replace(self._objective, rows=None)  # type: ignore[arg-type]
        rows = cast(Block(None, None, features.y, features.weights))
        per_row = np.asarray(_row_curvatures(bare, *cast((vector, outputs)), rows), float)

        def of_rows(some: slice) -> np.ndarray:
            columns = features.columns(chosen, some)
            return columns.T @ (per_row[some, None] * columns)

        return sum_over(stretches(features.table), of_rows) + np.diag(prior_terms(self._objective, vector)[1][chosen])


def prior_terms(objective: Objective, vector: Array) -> tuple[np.ndarray, np.ndarray]:
    """The slope and curvature of priors that take each coordinate alone."""
    return to_host(_prior_terms(objective.without_rows(), cast(vector)))


@compiled()
def _prior_terms(objective: Objective, vector: Array) -> tuple[Array, Array]:
    slope = jax.grad(lambda at: -objective.log_prior(objective.space.decode(at)))
    return jax.jvp(slope, (vector,), (jnp.ones_like(vector),))


@compiled()
def _products(objective: Objective, vector: Array, directions: Array) -> Array:
    return pushed(lambda at: objective.value_and_gradient(at)[1], (vector,), directions)[1]


@compiled()
def _row_curvatures(objective: Objective, vector: Array, outputs: Array, block: Block) -> Array:
    params = objective.space.decode(vector).params
    slope = jax.grad(lambda f: objective.loss(params, f, block)[0])
    return jax.jvp(slope, (outputs,), (jnp.ones_like(outputs),))[1]
