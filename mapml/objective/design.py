"""Well-conditioned coordinates for a function that is linear in its parameters.

Inside, features are centred and polynomials span the data, so a timestamp or a year costs no digits. Priors
and results stay in the user's coordinates.
"""

import math
from typing import Any

import numpy as np
from scipy.linalg import lapack

from mapml.arrays import Array, Tree, as_float, cast, is_traced, may_hold, namespace, record, static, working_dtype
from mapml.devices import Shards
from mapml.errors import InputError
from mapml.functions import check_width
from mapml.objective.features import feature_table
from mapml.passes import derived, mean, sampled, total

# A Gram matrix loses as many digits as its condition number has. Large fits need fewer of them.
_CONDITION_LIMIT = 1e5
_CONDITION_LIMIT_LARGE = 1e9
_CONDITION_LIMIT_SINGLE = 30
_EIGENVALUES_UP_TO = 64  # columns; beyond it a Cholesky factor is tried first, being ten times quicker
POLISH_UP_TO_ROWS = 50_000
_TOO_LARGE = "The features or y are too large to square; rescale them to below 1e150."


@record
class Design:
    """How the working values of the parameter leaves make outputs, and how they map to the user's."""

    centre: Array
    expansions: tuple[tuple[Array, Array] | None, ...]  # each term's matrices to the user's coef, and back
    unmix: Array | None  # undoes the whitening of the stored features
    coefs: tuple[int, ...] = static()  # positions among the leaves
    intercept: int | None = static()
    shifted: bool = static()  # the working intercept is the output at `centre`

    def affine(self, working: list[Array]) -> tuple[Array, Array]:
        """Slopes and a level, such that the outputs are `(features - centre) @ slopes + level`."""
        slopes = self._slopes(working)
        level = np.zeros(slopes.shape[1:], slopes.dtype) if self.intercept is None else working[self.intercept]
        return slopes, level if self.shifted else level + self.centre @ slopes

    def stored_affine(self, working: list[Array]) -> tuple[Array, Array]:
        """The same, for the features as they are stored in the rows."""
        slopes, level = self.affine(working)
        return slopes if self.unmix is None else self.unmix @ slopes, level

    def to_user(self, working: list[Array]) -> list[Array]:
        if not self.shifted:
            return working
        leaves = self._expand(working, 0)
        return self._lift(leaves, -self.centre @ self._slopes(working))

    def to_working(self, leaves: list[Array]) -> list[Array]:
        if not self.shifted:
            return leaves
        working = self._expand(leaves, 1)
        return self._lift(working, self.centre @ self._slopes(working))

    def log_volume(self) -> float:
        """The log determinant of `to_user` for each output. Its matrices are triangular."""
        return sum(np.log(np.diag(matrices[0])).sum() for matrices in self.expansions if matrices is not None)

    def _slopes(self, working: list[Array]) -> Array:
        return namespace(working).concatenate([working[i] for i in self.coefs])

    def _expand(self, leaves: list[Array], way: int) -> list[Array]:
        for position, matrices in zip(self.coefs, self.expansions, strict=True):
            if matrices is not None:
                expanded = matrices[way][:, 1:] @ leaves[position]
                leaves = self._lift(leaves, expanded[0])
                leaves[position] = expanded[1:]
        return leaves

    def _lift(self, leaves: list[Array], amount: Array) -> list[Array]:
        return [leaf + amount if i == self.intercept else leaf for i, leaf in enumerate(leaves)]


@record
class Affine:
    """A fitted linear function in its working coordinates, which predict to more digits than the user's."""

    terms: tuple[Any, ...]
    centre: Array
    slopes: Array
    level: Array

    def inputs(self, x: Tree, slopes: Array) -> tuple[Array, Array]:
        """A table, and a stack of slopes for it, whose products are those of the centred features and `slopes`.

        With a single set of slopes the table is the product itself, so that a large `x` is never copied.
        """
        table = feature_table(self.terms, x, len(self.centre), rowwise=False)
        check_width(table, self.centre)
        if len(slopes) > 1:
            return centred(table, self.centre), slopes
        width = math.prod(slopes.shape[2:])
        flat = slopes.reshape(len(self.centre), width)
        # Centring the product instead spares a copy of each row, and is as accurate unless they are far from zero.
        is_near = isinstance(table, np.ndarray) and not is_traced(self, flat)
        is_near = is_near and (abs(self.centre) <= 100 * abs(table[:8] - self.centre).max(axis=0, initial=0)).all()
        products = derived(_shifted_product if is_near else _mixed, table, self.centre, flat)
        return products, np.eye(width).reshape(1, width, *slopes.shape[2:])


def middle(table: Array, weights: Array | None) -> Array:
    """Near the mean of the rows that count, and exactly the value of a constant column."""
    sample, counts = sampled((table, weights), int(np.clip(2**18 * len(table) / max(table.size, 1), 64, 2048)))
    centre = mean(sample, None if counts is None else derived(_all_counting, counts))
    if not is_traced(centre) and not np.all(abs(centre) <= 1e150):
        raise InputError(_TOO_LARGE)
    is_rounded = isinstance(table, Shards) and table.itemsize < 8  # as it is taken from them there
    return as_float(cast(centre)) if is_rounded else centre


def centred(table: Array, centre: Array) -> Array:
    """In the working precision, to which they are rounded only once they are small."""
    return cast(derived(_centred, table, centre))


def whitened(table: Array, centre: Array) -> tuple[Array | None, Array]:
    """Centred features with uncorrelated columns, and the matrix that undoes that.

    Where there is no need: None and the identity, so that both cases share a compiled program.
    """
    width = table.shape[1]
    if width > 1:
        mix, unmix, condition = _whitening(total(_centred_gram, sampled(table, max(2048, 8 * width)), centre))
        if may_hold(condition > _condition_limit(len(table), working_dtype())):
            return cast(derived(_mixed, table, centre, mix)), unmix
    return None, np.eye(width)


def compress(table: Array, centre: Array, y: Array, weights: Array | None) -> tuple[Array, Array, Array, bool]:
    """A few weighted rows with the same sums of squares and products as all the rows.

    Those are sufficient for a linear function under Gaussian noise, so the objective is unchanged and costs
    nothing per row. The features come back centred. The last result says whether they may still need whitening.
    """
    xp, level, width = namespace(table, y, weights), middle(y, weights), table.shape[1]
    shift = xp.concatenate([np.zeros(1), centre, xp.ravel(level)])
    # A second pass, over columns that the first has whitened, gives the accuracy of a QR factorisation.
    mix, root, condition = _whitening(gram := total(_joint_gram, (table, y, weights), shift, None))
    if may_hold(condition > _condition_limit(len(y), gram.dtype)):
        root = _whitening(total(_joint_gram, (table, y, weights), shift, mix), least=0.0)[1] @ root
    # A reflection makes the column of ones constant again, and leaves every sum of products as it is.
    size, count = len(root), len(y) if weights is None else weights.sum()
    height = xp.sqrt(count / size) * xp.where(root[:, 0].sum() > 0, -1.0, 1.0)
    normal = as_float(root[:, 0]) - height
    rows = (root - 2 * xp.outer(normal, normal @ root) / (normal @ normal)) / height
    targets = rows[:, 1 + width :].reshape(size, *y.shape[1:]) + level
    may_need_whitening = may_hold(condition > _condition_limit(size, working_dtype()))
    return rows[:, 1 : 1 + width], targets, xp.full(size, count / size), may_need_whitening


def _all_counting(weights: Array) -> Array:
    return weights + 1e-30


def _centred(table: Array, centre: Array) -> Array:
    return cast(table - centre)


def _mixed(table: Array, centre: Array, mix: Array) -> Array:
    return cast((table - centre) @ mix)


def _shifted_product(table: Array, centre: Array, slopes: Array) -> Array:
    return cast(table @ slopes - centre @ slopes)


def _centred_gram(table: Array, centre: Array) -> Array:
    return _gram(table - centre)


def _joint_gram(rows: tuple[Array, Array, Array | None], shift: Array, mix: Array | None) -> Array:
    (table, y, weights), xp = rows, namespace(rows, shift)
    joined = xp.concatenate([xp.ones((len(y), 1), shift.dtype), table, y.reshape(len(y), -1)], axis=1)
    joined -= shift
    joined = joined if weights is None else joined * xp.sqrt(weights[:, None])
    return _gram(joined if mix is None else joined @ mix)


def _gram(table: Array) -> Array:
    return table.T @ table


def _whitening(gram: Array, least: float = 100.0) -> tuple[Array, Array, Array]:
    """A matrix that whitens the columns behind `gram` (None if not needed), its inverse, and their condition."""
    xp = namespace(gram)
    if xp is np and not np.isfinite(gram).all():
        raise InputError(_TOO_LARGE)
    scale = xp.sqrt(xp.diag(gram))
    usable = xp.where(scale > 0, scale, 1.0)
    balanced = gram / usable / usable[:, None] + xp.diag(scale == 0)
    if xp is np and len(gram) > _EIGENVALUES_UP_TO and working_dtype() == np.float64:
        upper, failed = lapack.dpotrf(balanced)
        # The estimate is in the 1-norm, which overstates the condition number.
        if (
            not failed
            and (inverse_condition := lapack.dpocon(upper, abs(balanced).sum(axis=0).max())[0]) > 1 / _CONDITION_LIMIT
        ):
            return None, upper * scale, 1 / inverse_condition
    values, vectors = xp.linalg.eigh(balanced)
    roots = xp.sqrt(xp.maximum(values, least * xp.finfo(gram.dtype).eps * values[-1]))
    return vectors / roots / usable[:, None], roots[:, None] * vectors.T * scale, (roots[-1] / roots[0]) ** 2


def _condition_limit(rows: int, dtype: np.dtype) -> float:
    if dtype == np.float32:
        return _CONDITION_LIMIT_SINGLE
    return _CONDITION_LIMIT if rows <= POLISH_UP_TO_ROWS else _CONDITION_LIMIT_LARGE
