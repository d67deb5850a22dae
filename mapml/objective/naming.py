"""Names for single entries of the parameters, as tables and messages show them."""

import functools
import itertools
from typing import Any

import numpy as np

from mapml.arrays import Array
from mapml.data import Frame
from mapml.functions import Term
from mapml.model import Model, ReadyFunction
from mapml.networks import Perceptron
from mapml.objective.design import Affine
from mapml.objective.parts import linear_terms
from mapml.objective.problem import Problem
from mapml.objective.space import Slot
from mapml.results.form import Form, row_shapes


def form_of(problem: Problem, affine: tuple[Array, Array] | None) -> Form:
    """What a result keeps of its problem. `affine` is the fitted slopes and level of a linear function."""
    fitted = None if affine is None else Affine(problem.terms, problem.centre, *affine)
    x, y, _ = problem.data
    shapes = x.row_shapes() if isinstance(x, Frame) else row_shapes(x)
    return Form(problem.model, fitted, entry_names(problem), y.shape[1:], shapes)


def entry_names(problem: Problem) -> tuple[str, ...]:
    """One for each entry of the flattened parameters, such as `coef[2]` or `coef[age, cat]`."""
    return tuple(itertools.chain.from_iterable(_names(problem, slot) for slot in problem.space.slots))


def coordinate_names(problem: Problem, chosen: Array) -> list[str]:
    """Names for the chosen coordinates. Under a joint constraint only the whole parameter has one."""
    names: list[str] = []
    for slot, piece in zip(problem.space.slots, problem.space.split(np.asarray(chosen)), strict=True):
        if piece is not None and piece.any():
            one_to_one = slot.free_shape == slot.shape
            names += itertools.compress(_names(problem, slot), piece.ravel().tolist()) if one_to_one else [slot.label]
    return names


def axis_names(model: Model, path: tuple[Any, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Along each axis of one array among the parameters: features, classes, or else positions."""
    axes: list[Any] = [range(size) for size in shape]
    parts = model.function.ready_parts() if isinstance(model.function, ReadyFunction) else {}
    terms = {(*above, "coef"): part for above, part in parts.items() if isinstance(part, Term)}
    if path in terms and shape[0]:
        axes[0] = tuple(terms[path].feature_names(shape[0]) or axes[0])
    elif path[-2:] == ("kernels", 0) and isinstance(network := parts.get(path[:-2]), Perceptron):
        axes[0] = tuple(network.table_names() or axes[0])
    classes = getattr(model.likelihood, "classes", None)
    if linear_terms(model) and classes and len(shape) == 1 + (path in terms):
        axes[-1] = tuple(map(str, classes))
    return tuple(axes)


def _names(problem: Problem, slot: Slot) -> tuple[str, ...]:
    return _indexed(slot.label, axis_names(problem.model, slot.path, slot.shape))


@functools.lru_cache(maxsize=64)
def _indexed(label: str, axes: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(f"{label}[{', '.join(map(str, index))}]" if index else label for index in itertools.product(*axes))
