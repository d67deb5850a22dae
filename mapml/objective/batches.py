"""The objective on small batches of rows, in any order."""

import dataclasses
from typing import Any

from mapml import likelihoods
from mapml.arrays import Array, cast, namespace, working_dtype
from mapml.devices import split_of
from mapml.objective import design as linear
from mapml.objective.density import Objective
from mapml.objective.parts import examine
from mapml.objective.problem import Problem
from mapml.objective.rows import Block, lay_out

_LINEAR_BLOCK = 1024


def in_batches_of(problem: Problem, size: int) -> Objective:
    """An objective whose `outputs` and `loss` take the blocks that `batch_at` gives for `size` positions.

    Those may be all the rows, in order, for any model; others only if `problem.parts.is_rowwise()`.
    """
    data, objective = problem.data, problem.objective
    parts = examine(problem.model, problem.params, data, size)
    objective = dataclasses.replace(objective, function=parts.function, likelihood=parts.likelihood)
    design = problem.space.design
    if design is None or not isinstance(parts.likelihood, likelihoods.Gaussian):
        return objective
    # These rows may have been replaced by a summary, which cannot be split.
    table: Any = problem.table
    centre, split = problem.centre, split_of(table)
    if table.itemsize > working_dtype().itemsize:
        table, centre = linear.centred(table, centre), None
    block = _LINEAR_BLOCK if split is None else min(_LINEAR_BLOCK, len(table) // split.shares)
    rows = lay_out(Block(None, table, *cast((data.y, data.weights))), block, cast(centre))
    space = dataclasses.replace(problem.space, design=dataclasses.replace(design, unmix=None))
    return dataclasses.replace(objective, space=space, rows=rows)


def batch_at(objective: Objective, positions: Array) -> Block:
    """The rows at `positions`, where -1 stands for no row. Call it under `jit`."""
    block = objective.rows.at(positions.clip(0))
    return block._replace(weights=block.weights * (positions >= 0))


def into_batches(order: Array, size: int) -> Array:
    """The positions in `order`, a batch to a line. The last is filled up with -1."""
    return namespace(order).pad(order, (0, -len(order) % size), constant_values=-1).reshape(-1, size)
