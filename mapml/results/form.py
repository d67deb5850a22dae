"""What every result shares."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from mapml.arrays import Array, Params, Tree, namespace, record, static
from mapml.errors import InputError
from mapml.model import Model
from mapml.results.tables import Tabular

type RowShapes = tuple[tuple[Any, tuple[int, ...]], ...]


@record
class Form:
    """What a result needs, beside its parameters, to name them and to predict."""

    model: Model  # bound to the training columns, classes and scaling
    affine: Any  # a linear function in well-conditioned coordinates, a linearised one, or None
    names: tuple[str, ...] = static()
    target_shape: tuple[int, ...] = static()
    row_shapes: RowShapes | None = static(default=None)  # lets a loaded result try out the user's own callables


def row_shapes(x: Tree) -> RowShapes:
    """The shape of one row of each column of `x`. An array is one column, named None."""
    columns = x if isinstance(x, Mapping) else {} if x is None else {None: x}
    return tuple((name, tuple(column.shape[1:])) for name, column in columns.items())


class Result(Tabular):
    form: Form
    method: str

    @property
    def model(self) -> Model:
        """The model, with the columns, classes and scaling that it learnt from the data."""
        return self.form.model

    @property
    def names(self) -> list[str]:
        """One for each entry of the flattened parameters."""
        return list(self.form.names)

    def parameter_sets(self) -> tuple[Params, Any]:
        """The parameters, and a linear function's slopes and level, with one leading axis of draws."""
        affine = None if self.form.affine is None else (self.form.affine.slopes, self.form.affine.level)
        values = getattr(self.form.affine, "for_prediction", lambda all_of_them: all_of_them)(self._values())
        return jax.tree.map(self._by_draw, (values, affine))

    def _values(self) -> Params:
        raise NotImplementedError

    def _by_draw(self, values: Array) -> Array:
        raise NotImplementedError


def flatten(params: Params, leading: int = 0) -> Array:
    """All entries on one last axis, in the order of `names`, after `leading` axes that are kept."""
    leaves = jax.tree.leaves(params)
    xp = namespace(leaves)
    rows = [xp.asarray(a).reshape(*np.shape(a)[:leading], math.prod(np.shape(a)[leading:])) for a in leaves]
    return xp.concatenate(rows, axis=-1)


def unflatten(flat: Array, like: Params, leading: int = 0) -> Params:
    """The inverse of `flatten(like, leading)`, with the leading axes of `flat`."""
    leaves, structure = jax.tree.flatten(like)
    shapes = [np.shape(leaf)[leading:] for leaf in leaves]
    pieces = namespace(flat).split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=-1)
    return structure.unflatten([a.reshape((*flat.shape[:-1], *s)) for a, s in zip(pieces, shapes, strict=True)])


def upper_tail(mass: float) -> float:
    """The probability below the upper end of an equal-tailed interval."""
    if not isinstance(mass, float | np.floating) or not 0 < mass < 1:
        raise InputError(f"mass must be a probability between 0 and 1, such as 0.95, not {mass!r}.")
    return (1 + float(mass)) / 2
