"""The table of a linear function's features, kept where the rows are."""

import functools
from typing import Any

import jax

from mapml.arrays import Array, Tree, is_distant, is_traced, namespace
from mapml.data import numbers, row_count
from mapml.devices import Shards, Split, arrays_of, split_of
from mapml.errors import IF_ROWWISE, InputError
from mapml.functions import Basis, Linear
from mapml.memory import is_roomy
from mapml.objective.independence import is_rowwise
from mapml.objective.tracing import Traced, trace
from mapml.passes import at_hand, derived


def features(terms: tuple[Any, ...], x: Tree) -> Array:
    """Of some rows that are at hand."""
    tables = [term.features(x) for term in terms]
    return tables[0] if len(tables) == 1 else namespace(tables).concatenate(tables, axis=1)


def feature_table(terms: tuple[Any, ...], x: Tree, width: int, rowwise: bool) -> Array:
    """Of all the rows. `rowwise` is the user's word, without which a basis that may couple rows is not split."""
    first = terms[0]
    if len(terms) == 1 and type(first) is Linear and not first.standardize:
        return first.table(x)  # a view, if it can be
    if not any(isinstance(term, Basis) for term in terms):
        return derived(_features, x, terms)
    if split := split_of(x):
        return _on_devices(terms, x, split)
    count = row_count(x) or 0
    if is_traced(x) or (not is_distant(x) and is_roomy(8 * count * width)):
        return features(terms, x)
    if splits_rows(terms, x, rowwise):
        return numbers("features(x)", derived(_features, x, terms))
    if not is_roomy(8 * count * width):
        raise InputError(f"The features of {count:,} rows take {count * width * 8e-9:.1f} GB at once. {IF_ROWWISE}")
    return features(terms, at_hand(x))


def splits_rows(terms: tuple[Any, ...], x: Tree, rowwise: bool) -> bool:
    if rowwise or not any(isinstance(term, Basis) for term in terms):
        return True
    return is_rowwise(lambda _, rows: features(terms, rows), row_count(x) or 0, {}, x)


def _on_devices(terms: tuple[Any, ...], x: Tree, split: Split) -> Shards:
    try:
        traced = trace("features", lambda _, rows: features(terms, rows), {}, x)
    except InputError:  # They are written in NumPy, which cannot reach the devices.
        return split.place(features(terms, at_hand(x)))
    return numbers("features(x)", Shards(_evaluated(split, traced, arrays_of(x)), split))


@functools.partial(jax.jit, static_argnums=0)
def _evaluated(split: Split, traced: Traced, x: Tree) -> Array:
    return jax.lax.with_sharding_constraint(traced({}, x), split.sharding)


def _features(x: Tree, terms: tuple[Any, ...]) -> Array:
    return features(terms, x)
