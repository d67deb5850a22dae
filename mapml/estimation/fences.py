"""A second way to a mode within bounds: in the parameters themselves, which a fading log barrier keeps inside.

Mapping bounds away to infinity bends a straight valley, such as that between a positive slope and its intercept.
Steps then crawl along it if it is very narrow.
"""

import dataclasses

import numpy as np

from mapml.arrays import Array, cast, to_host
from mapml.estimation import false_modes, interior
from mapml.estimation.search import Outcome, Search
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.problem import Problem
from mapml.objective.regions import Region
from mapml.status import Status

_MOST_STEPS = 2000
_BESIDE_THE_BOUND = 40.0


def suits(problem: Problem) -> bool:
    is_plain = not (problem.is_density or problem.space.moving) and problem.space.size <= DENSE_UP_TO
    return is_plain and any(place.fenced for place in _regions(problem))


def solve(problem: Problem, start: Array) -> tuple[Outcome, Search]:
    """The outcome in the coordinates of `problem`, and the search that found it."""
    regions = _regions(problem)
    space = dataclasses.replace(problem.space, regions=tuple(regions))
    chosen = space.join([place.fenced for place in regions])
    fenced = dataclasses.replace(
        problem,
        objective=dataclasses.replace(problem.objective, space=space),
        regions=regions,
        start=np.where(problem.free, space.encode(to_host(problem.space.decode(start).params), regions), 0),
        edges=problem.edges * ~chosen,
    )
    found = interior.solve(search := Search(fenced, _MOST_STEPS), fenced.start, None)
    found = false_modes.checked(fenced, found)
    if (np.clip(found.vector, *interior.fences(fenced)) != found.vector).any():  # The last steps have no barrier.
        found = found._replace(status=np.int32(Status.STALLED))
    return _mapped(fenced, found, chosen & (problem.edges > 0) & problem.free, start), search


def _mapped(fenced: Problem, found: Outcome, chosen: Array, start: Array) -> Outcome:
    """With the `chosen` coordinates as the logs of their distances to the bounds."""
    lower, upper = interior.fences(fenced)
    mapped = Region((lower, upper)).inverse(found.vector)
    on_bound = chosen & np.isinf(mapped)
    pinned = np.where(on_bound, np.where(mapped > 0, 1, -1), found.pinned)
    vector = np.where(on_bound, start + _BESIDE_THE_BOUND * pinned, np.where(chosen, mapped, found.vector))
    slopes = 1 / (found.vector - lower) + np.where(np.isinf(lower), -1, 1) / (upper - found.vector)
    axes = np.where(chosen & ~on_bound, slopes, 1)[:, None] * found.axes
    return found._replace(
        vector=cast(vector), axes=cast(axes), geometry=None, pinned=pinned, held=found.held & ~on_bound
    )


def _regions(problem: Problem) -> list[Region]:
    own = problem.parts.function_reads() - problem.parts.likelihood_reads()
    return [
        dataclasses.replace(place, boxed=True, fenced=True)
        if slot.size and slot.path[0] in own and place.bounds is not None and place.joint is None
        else place
        for slot, place in zip(problem.space.slots, problem.regions, strict=True)
    ]
