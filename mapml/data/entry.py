"""A model meets its data: they are checked, and it is bound to their columns and classes."""

from typing import Any, NamedTuple

from mapml.arrays import Array, Tree, as_float, is_traced
from mapml.data import frames
from mapml.data.checks import array, check_lengths, numbers
from mapml.data.sources import check_indexes, explained, is_frame
from mapml.errors import InputError
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.passes import first_where


class Data(NamedTuple):
    x: Tree
    y: Array
    weights: Array | None


def prepare(model: Model, x: Any, y: Any, weights: Any = None) -> tuple[Model, Data]:
    """Check the data, and return them with the model bound to their columns and classes."""
    if not isinstance(model, Model):
        raise InputError(f"The first argument must be a mapml.Model, not {type(model).__name__}.")
    check_indexes(x, y, weights)
    x, given, y = inputs(model, x), y, array("y", y)
    check_lengths(x, y)
    weights = None if weights is None else _weights(weights, len(y))
    function, likelihood = model.function, model.likelihood
    if isinstance(function, ReadyFunction):
        function = function.bind(x, weights)
    with explained("y", given):
        if isinstance(likelihood, ReadyLikelihood):
            likelihood = likelihood.bind(y)
        y = targets(likelihood, y)
    return model.replace(function=function, likelihood=likelihood), Data(x, y, weights)


def inputs(model: Model, x: Any) -> Tree:
    """`x` as None, an array, a dict of arrays or a `Frame`. Only columns that are read can be at fault."""
    if x is None or isinstance(x, frames.Frame):
        return x
    readers = frames.readers_in(model.function) + [None] * (not isinstance(model.likelihood, ReadyLikelihood))
    with explained("x", x):
        if is_frame(x):
            return frames.read(x, readers)
        if (name := frames.name_for_column(x, readers)) is not None:
            return frames.read({name: x}, readers)
        return numbers("x", array("x", x))


def targets(likelihood: Any, y: Any) -> Array:
    """`y` as the numbers that a bound likelihood is over."""
    with explained("y", y):
        y = array("y", y)
        if isinstance(likelihood, ReadyLikelihood):
            y = likelihood.encode(y)
        return as_float(numbers("y", y))


def scored_rows(model: Model, x: Any, y: Any) -> tuple[Tree, Array]:
    """Inputs and targets for a model that is already bound, once they are known to belong together."""
    check_indexes(x, y)
    x, y = inputs(model, x), targets(model.likelihood, y)
    check_lengths(x, y)
    return x, y


def _weights(weights: Any, rows: int) -> Array:
    weights = as_float(numbers("weights", array("weights", weights)))
    if weights.shape != (rows,):
        raise InputError(f"weights must have shape ({rows},), one for each row, not {weights.shape}.")
    if negative := first_where(_is_negative, weights):
        raise InputError(f"weights is negative at row {negative[0][0]}; weights are counts of rows.")
    if not is_traced(weights) and not weights.sum():
        raise InputError("weights are all zero, which leaves no rows.")
    return weights


def _is_negative(weights: Array) -> Array:
    return weights < 0
