"""Copies of a column make a level ridge. Rounding can tilt it towards a bound or a kink, where it passes for a mode."""

import itertools
from typing import Any

import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, as_float, cast, epsilon, namespace, to_host, under_trace
from mapml.estimation.search import Outcome
from mapml.estimation.uncertainty import AT_THE_BOUND
from mapml.objective.corners import Corners
from mapml.objective.problem import Problem
from mapml.passes import total
from mapml.solvers.active_set import pull
from mapml.status import Status

_ROUNDINGS = 30
_LEVEL = 1e-6  # of the slope that a lasso would have along the ridge if its terms did not cancel
_MOST_RIDGES = 8


def checked(problem: Problem, outcome: Outcome) -> Outcome:
    """`NOT_IDENTIFIED`, if there is such a ridge that neither a bound nor the prior closes off."""
    space, design = problem.space, problem.space.design
    if under_trace() or design is None or outcome.status != Status.CONVERGED or outcome.axes is None:
        return outcome
    has_corners = any(problem.regions[i].bounds or i in problem.kinks.slots for i in design.coefs)
    is_plain = not any(problem.regions[i].joint or space.slots[i].centred for i in design.coefs)
    if problem.is_density or not (has_corners and is_plain and (ridges := _ridges(problem))):
        return outcome
    slopes, places, corners = _by_output(problem, outcome)
    rises = -np.array(pull(slopes, np.zeros(slopes.shape), corners))  # as each slope goes up, and down
    for way, output in itertools.product([*ridges, *(-way for way in ridges)], range(slopes.shape[1])):
        moved = way != 0
        costs = (np.where(way > 0, *rises[..., output]) * abs(way))[moved]
        if np.isfinite(costs).all() and costs.sum() <= _LEVEL * abs(costs).sum():
            return _with_weak_axis(outcome, places[moved, output], way[moved])
    return outcome


def _ridges(problem: Problem) -> list[np.ndarray]:
    """Changes to the slopes that move the outputs only by the rounding of the features. Whitening has found them."""
    design: Any = problem.space.design
    if design.unmix is None or np.count_nonzero(design.unmix) <= len(design.unmix):
        return []
    sizes = np.linalg.norm(design.unmix, axis=0)
    sizes = np.where(sizes > 0, sizes, np.inf)
    _, singular, ways = np.linalg.svd(design.unmix / sizes)
    ways = ways[singular < 100 * epsilon() ** 0.5][-_MOST_RIDGES:]
    if not len(ways := ways * (abs(ways) > epsilon() ** 0.5) / sizes):
        return []
    is_level_free = design.shifted and design.intercept not in problem.signal_priors
    changes, terms = total(_changes, problem.table, ways.T, ways @ problem.centre * is_level_free)
    return list(ways[changes < _ROUNDINGS * epsilon() * terms])


def _changes(table: Array, ways: Array, level: Array) -> Array:
    table = as_float(table)
    return namespace(table).stack([abs(table @ ways - level), abs(table) @ abs(ways)]).sum(axis=1)


def _by_output(problem: Problem, outcome: Outcome) -> tuple[np.ndarray, np.ndarray, Corners]:
    """The slopes, their places in the vector and their corners, as (features, outputs). A curved prior holds one."""
    space, design = problem.space, problem.space.design
    assert design is not None
    working = to_host(space.decode(outcome.vector + AT_THE_BOUND * outcome.pinned).working)
    places: list[Any] = space.split(np.arange(space.size))
    tables = []
    for i in design.coefs:
        prior: Any = problem.signal_priors.get(i)
        values, place = working[i], np.asarray(0 if places[i] is None else places[i])
        knot, slope = (prior.loc, 1 / np.asarray(prior.scale)) if type(prior) is dist.Laplace else (0, 0)
        moves = problem.free[place] & (
            places[i] is not None and type(prior) in (type(None), dist.Uniform, dist.Laplace)
        )
        bounds = (np.where(moves, bound, values) for bound in problem.regions[i].limits())
        tables.append(np.array(np.broadcast_arrays(values, place, knot, slope, *bounds), float))
    slopes, positions, *corners = np.concatenate(tables, axis=1).reshape(6, len(design.centre), -1)
    return slopes, positions.astype(int), Corners(*corners)


def _with_weak_axis(outcome: Outcome, places: np.ndarray, way: np.ndarray) -> Outcome:
    """It is long enough to swamp the errors of the slopes that it moves."""
    axis, errors = np.zeros(len(outcome.vector)), np.linalg.norm(outcome.axes[places], axis=1)
    axis[places] = 1e4 * way * ((errors / abs(way)).max() or 1.0)
    axes, weak = cast(np.column_stack([outcome.axes, axis])), np.append(outcome.weak, True)
    return outcome._replace(status=np.int32(Status.NOT_IDENTIFIED), axes=axes, weak=weak)
