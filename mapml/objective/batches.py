"""The objective on small batches of rows in any order, gathered on the host so that no whole copy is made."""

import dataclasses

import jax
import numpy as np

from mapml.arrays import Array, cast, namespace
from mapml.objective import design as linear
from mapml.objective.layout import as_stored
from mapml.objective.parts import examine
from mapml.objective.problem import Problem
from mapml.objective.programs import equations
from mapml.objective.rows import Block, take
from mapml.objective.tracing import Traced

_BYTES_PER_LEG = 1 << 22
_MOST_BATCHES_PER_LEG = 64


class Batches:
    """`objective` has no rows of its own; its `outputs` and `loss` take blocks from `stacked`."""

    def __init__(self, problem: Problem, size: int) -> None:
        """`size` may be all the rows, in order, for any model; fewer only if `problem.parts.is_rowwise()`."""
        data, space = problem.data, problem.space
        self.count, self.size, self._centre = len(data.y), size, problem.centre
        parts = examine(problem.model, problem.params, data, size)
        if space.design is not None:
            space = dataclasses.replace(space, design=dataclasses.replace(space.design, unmix=None))
        self.objective = dataclasses.replace(
            problem.objective,
            space=space,
            function=parts.function,
            likelihood=parts.likelihood,
            rows=None,  # type: ignore[arg-type]
        )
        table = linear.features(problem.terms, data.x) if problem.terms else None
        self._specs, self._columns = parts.x, Block(None if parts.x is None else data.x, table, data.y, data.weights)
        row_bytes = sum(column.size * column.dtype.itemsize for column in jax.tree.leaves(self._columns)) / self.count
        most = 1 if _convolves(parts.function) else _MOST_BATCHES_PER_LEG
        self.per_leg = int(np.clip(_BYTES_PER_LEG / (row_bytes * self.size), 1, most))

    def epoch(self, order: Array) -> Array:
        """The rows in `order`, a batch to a line. The last is filled up with -1, which stands for no row."""
        filled = namespace(order).pad(order, (0, -self.count % self.size), constant_values=-1)
        return filled.reshape(-1, self.size)

    def stacked(self, positions: Array) -> Block:
        """A block for each line of `positions`, on a leading axis."""
        rows = take(jax.tree.map(namespace(positions).asarray, self._columns), positions)
        weights = (positions >= 0) * (1 if rows.weights is None else rows.weights)
        features = None if rows.features is None else rows.features - self._centre
        return Block(as_stored(rows.x, self._specs), *cast((features, rows.y, weights)))


def _convolves(function: Traced | None) -> bool:
    """Inside a compiled loop, XLA takes the gradient of a convolution on a CPU ten times slower."""
    steps = () if function is None else equations(function.program.traced)
    return any(eqn.primitive.name == "conv_general_dilated" for eqn in steps)
