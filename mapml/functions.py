"""Ready functions. Each brings its parameters, and takes its output width from the likelihood and `y`."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
import scipy.special

from mapml.arrays import Array, Params, Tree, as_array, as_float, is_distant, is_traced, namespace, record, static
from mapml.data import TableReader, as_columns, numbers, row_count
from mapml.data.frames import readers_in, width_of
from mapml.errors import InputError
from mapml.groups import grouped
from mapml.model import ReadyFunction
from mapml.networks import Network, convnet, mlp
from mapml.passes import deviation, extremes, mean, take

__all__ = ["add", "basis", "convnet", "grouped", "linear", "mlp", "polynomial"]

MAX_MONOMIALS = 5000
_ROWS_FOR_WIDTH = 4

type Owners = tuple[int | None, ...]  # for each column of a table, whose indicator it is, if it is one


def linear(intercept: bool = True, columns: Any = None, standardize: bool = False) -> Linear:
    """`x @ coef + intercept`. Rows of any shape are flattened.

    `columns` picks names from a dict or frame, or positions from an array. With `standardize`, `coef` and
    its prior refer to columns scaled to mean 0 and standard deviation 1 on the training rows.
    A text or categorical column becomes an indicator for each level but the first.
    """
    return Linear(intercept, as_columns(columns), standardize)


def polynomial(degree: int, intercept: bool = True, domain: Any = None, columns: Any = None) -> Polynomial:
    """Powers 1 to `degree` of `x`; for several columns, all monomials up to that degree, lowest first.

    `domain=(low, high)` is mapped to [-1, 1] first, which puts the coefficients on one scale for a prior.
    Give one pair for all columns, or a pair for each. Indicators and booleans are neither mapped nor squared.
    """
    if not isinstance(degree, int | np.integer) or degree < 0:
        raise InputError(f"degree must be a whole number, 0 or more, not {degree!r}.")
    if domain is not None:
        domain = as_float(domain)
        paired = domain.ndim in (1, 2) and domain.shape[-1] == 2
        if not paired or not (is_traced(domain) or (np.isfinite(domain).all() and (np.diff(domain) > 0).all())):
            raise InputError(f"domain must be (low, high) with low < high, or a pair per column, not {domain}.")
    return Polynomial(intercept, as_columns(columns), int(degree), domain)


def basis(features: Callable[[Any], Any], intercept: bool = True) -> Basis:
    """`features(x) @ coef + intercept`, where `features` returns one row of numbers for each row of `x`."""
    if not callable(features):
        raise InputError(f"features must be a callable features(x), not {type(features).__name__}.")
    return Basis(intercept, None, features)


def add(intercept: bool = True, **parts: Callable[..., Any]) -> Sum:
    """The sum of ready or custom functions, with one `intercept`. Each part's parameters sit under its keyword.

    >>> demand = add(heat=polynomial(3, columns=["temperature"]), work=linear(columns=["weekday"]))
    """
    if not parts or not all(callable(part) for part in parts.values()):
        raise InputError("add takes functions by keyword, as in add(trend=linear(), season=basis(waves)).")
    ready = {name: replace(p, intercept=False) for name, p in parts.items() if isinstance(p, Term | Sum | Network)}
    custom = tuple((name, part) for name, part in parts.items() if name not in ready)
    return Sum(intercept, ready, custom)


@record
class Term(TableReader, ReadyFunction):
    """A function that is linear in its parameters."""

    intercept: bool = static()
    columns: tuple[Any, ...] | None = static()
    coding: tuple[Any, ...] | None = static(default=None, kw_only=True)

    def features(self, x: Tree) -> Array:
        raise NotImplementedError

    def feature_names(self, count: int) -> list[str] | None:
        return None

    def conditioned(self, x: Tree) -> tuple[Term, Array, Array] | None:
        """A better conditioned term for the same functions, if there is one.

        With it come the matrices that take its (intercept, coef) to ours, and back.
        """
        return None

    def __call__(self, params: Params, x: Tree) -> Array:
        features, coef = self.features(x), as_array(params["coef"])
        check_width(features, coef)
        return features @ coef + (params["intercept"] if self.intercept else 0.0)

    def bind(self, x: Tree, weights: Array | None) -> Self:
        return self.with_coding(x)

    def init(self, x: Tree, baseline: Array) -> Params:
        count = self.features(jax.tree.map(lambda column: column[:1], x)).shape[1]
        return self._constant(count, baseline)

    def _constant(self, count: int, baseline: Array) -> Params:
        return {"coef": np.zeros((count, *baseline.shape))} | ({"intercept": baseline} if self.intercept else {})

    def linear_terms(self) -> dict[tuple[str, ...], Any]:
        return {("coef",): self}


@record
class Linear(Term):
    standardize: bool = static()
    mean: Array | None = None
    scale: Array | None = None

    def bind(self, x: Tree, weights: Array | None) -> Self:
        bound = super().bind(x, weights)
        if not self.standardize or self.mean is not None:
            return bound
        centre = mean(table := bound.table(x), weights)
        spread = deviation(table, centre, weights)
        return replace(bound, mean=centre, scale=namespace(spread).where(spread > 0, spread, 1.0))

    def features(self, x: Tree) -> Array:
        if not self.standardize:
            return self.table(x)
        if self.mean is None:
            return self.bind(x, None).features(x)
        check_width(table := self.table(x), self.mean)
        return (table - self.mean) / self.scale

    def feature_names(self, count: int) -> list[str] | None:
        return self.table_names()


@record
class Polynomial(Term):
    degree: int = static()
    domain: Array | None

    def features(self, x: Tree) -> Array:
        if self.coding is None:
            return self.with_coding(x).features(x)
        table = as_float(self.table(x))
        middle, half = self._interval(table.shape[1])
        xp, mapped = namespace(table, middle), (table - middle) / half
        products: dict[tuple[int, ...], Array] = {(): xp.ones_like(mapped[:, 0])}
        for factors in _monomials(self._owners(table.shape[1]), self.degree):
            products[factors] = products[factors[:-1]] * mapped[:, factors[-1]]
        return xp.stack(list(products.values()), axis=1)[:, 1:]

    def feature_names(self, count: int) -> list[str] | None:
        width = next(n for n in itertools.count(1) if math.comb(n + self.degree, n) > count)
        names = self.table_names("x") or (["x"] if width == 1 else [f"x{i}" for i in range(width)])
        powers = _exponents(self._owners(len(names)), self.degree)[1:]
        return [
            " ".join(n + f"^{k}" * (k > 1) for n, k in zip(names, row.tolist(), strict=True) if k) for row in powers
        ]

    def conditioned(self, x: Tree) -> tuple[Term, Array, Array]:
        low, high = map(as_float, extremes(self.table(x)))
        xp, width = namespace(low, self.domain), len(low)
        margin = xp.where(high > low, 0.0, xp.maximum(xp.abs(low), 1.0))
        spanning = replace(self, domain=xp.stack([low - margin, high + margin], axis=1))
        return spanning, spanning._expansion_in(self, width), self._expansion_in(spanning, width)

    def _owners(self, width: int) -> Owners:
        codings = enumerate(self.coding or ())
        owners = [None if isinstance(coding, int) else i for i, coding in codings for _ in range(width_of(coding))]
        return tuple(owners) if len(owners) == width else (None,) * width

    def _interval(self, width: int) -> tuple[Array, Array]:
        if self.domain is None:
            return np.zeros(width), np.ones(width)
        domain, is_number = self.domain, np.array([owner is None for owner in self._owners(width)])
        if domain.ndim == 2 and len(domain) != width:
            if len(domain) != is_number.sum():
                raise InputError(
                    f"x has {is_number.sum()} columns of numbers, but the polynomial has a domain for {len(domain)}."
                )
            domain = domain[is_number.cumsum() - 1]
        low, high, where = domain[..., 0], domain[..., 1], namespace(domain).where
        return where(is_number, (low + high) / 2, 0.0), where(is_number, (high - low) / 2, 1.0)

    def _expansion_in(self, other: Polynomial, width: int) -> Array:
        """Column j expands our monomial j in those of `other`, by the binomial theorem."""
        (middle, half), (other_middle, other_half) = self._interval(width), other._interval(width)
        slope, offset = other_half / half, (other_middle - middle) / half
        matrix: Array = 1.0
        for column, powers in enumerate(_exponents(self._owners(width), self.degree).T):
            ours, theirs = powers[None, :], powers[:, None]
            factor = slope[column] ** theirs * offset[column] ** np.maximum(ours - theirs, 0)
            matrix = matrix * scipy.special.binom(ours, theirs) * factor
        return matrix


@record
class Basis(Term):
    expand: Callable[[Any], Any] = static()

    def readers(self) -> list[TableReader | None]:
        return [None]

    def bind(self, x: Tree, weights: Array | None) -> Self:
        return self

    def features(self, x: Tree) -> Array:
        table = as_array(self.expand(jax.tree.map(as_float, x)))
        if table.shape[:1] != (row_count(x),):
            raise InputError(
                f"features(x) has shape {table.shape}, but must have one row for each of the {row_count(x)} "
                "rows of x. Stack the features with axis=1."
            )
        return numbers("features(x)", table.reshape(table.shape[0], -1))

    def init(self, x: Tree, baseline: Array) -> Params:
        some = take(x, slice(_ROWS_FOR_WIDTH)) if is_distant(x) else x
        return self._constant(self.features(some).shape[1], baseline)


@record
class Sum(ReadyFunction):
    intercept: bool = static()
    ready: dict[str, Any]
    custom: tuple[tuple[str, Callable[..., Any]], ...] = static()

    def __call__(self, params: Params, x: Tree) -> Array:
        outputs = {name: part(params[name], x) for name, part in (*self.ready.items(), *self.custom)}
        return sum(outputs.values(), params["intercept"] if self.intercept else 0.0)

    def bind(self, x: Tree, weights: Array | None) -> Self:
        return replace(self, ready={name: part.bind(x, weights) for name, part in self.ready.items()})

    def init(self, x: Tree, baseline: Array) -> Params:
        params = {name: part.init(x, baseline) for name, part in self.ready.items()}
        return params | ({"intercept": baseline} if self.intercept else {})

    def readers(self) -> list[TableReader | None]:
        return [reader for part in self.ready.values() for reader in readers_in(part)] + [None] * len(self.custom)

    def ready_parts(self) -> dict[tuple[str, ...], ReadyFunction]:
        inner = {name: self.ready[name].ready_parts() for name in sorted(self.ready)}
        return {(name, *path): part for name, parts in inner.items() for path, part in parts.items()}

    def linear_terms(self) -> dict[tuple[str, ...], Any] | None:
        terms = {name: self.ready[name].linear_terms() for name in sorted(self.ready)}
        if self.custom or None in terms.values():
            return None
        return {(name, *path): term for name, inner in terms.items() for path, term in inner.items()}


def check_width(features: Array, coef: Array) -> None:
    if features.shape[1] != len(coef):
        raise InputError(
            f"x gives {features.shape[1]} features a row, but the model has coefficients for {len(coef)}. "
            "Rows go on the first axis, so a single row has shape (1, columns)."
        )


@functools.lru_cache(maxsize=32)
def _monomials(owners: Owners, degree: int) -> list[tuple[int, ...]]:
    """The columns multiplied in each monomial. Two indicators of one column would make zero, or a repeat."""
    found: list[tuple[int, ...]] = []
    latest: list[tuple[int, ...]] = [()]
    after = {owner: column + 1 for column, owner in enumerate(owners) if owner is not None}
    least = [column if owner is None else after[owner] for column, owner in enumerate(owners)]
    for _ in range(degree):
        higher = (
            (*lower, column) for lower in latest for column in range(least[lower[-1]] if lower else 0, len(owners))
        )
        found += (latest := list(itertools.islice(higher, MAX_MONOMIALS + 1)))
        if len(found) > MAX_MONOMIALS:
            raise InputError(
                f"A polynomial of degree {degree} in {len(owners)} columns has too many terms; the limit is "
                f"{MAX_MONOMIALS:,}. Lower the degree, or sum one polynomial per column with functions.add."
            )
    return found


@functools.lru_cache(maxsize=32)
def _exponents(owners: Owners, degree: int) -> np.ndarray:
    """The power of each column in each monomial, the constant first."""
    return np.array([np.bincount(np.array(c, int), minlength=len(owners)) for c in [(), *_monomials(owners, degree)]])
