"""Where the chains start, and what the search for a mode shows of the posterior."""

from typing import NamedTuple

import numpy as np

from mapml.arrays import Array, cast
from mapml.errors import listing
from mapml.estimation import dense, large, rounding, uncertainty
from mapml.estimation.modes import Options, find_mode
from mapml.estimation.search import Outcome, Search, evaluate
from mapml.estimation.starts import around_start
from mapml.objective.curvature import Order
from mapml.objective.naming import coordinate_names, entry_names
from mapml.objective.problem import Problem
from mapml.posterior.frame import Frame, at_mode
from mapml.solvers.geometry import sensitivities
from mapml.status import Status

_STEPS_TO_MODE = 1000
_DISPERSION = 2.0  # of the starts, in standard deviations
_STEPS_TO_RIVAL = 100
_LEAST_SHARE = 0.02  # of the heaviest mode's mass, for another to count


class Launch(NamedTuple):
    frame: Frame
    positions: Array
    is_laplace: bool  # the frame is the Gaussian at the one mode
    ceiling: Array  # a start with a higher objective is drawn towards the centre
    improper: str | None  # why, if the posterior cannot be normalised
    undetermined: Array
    blurred: str | None = None  # why, if the precision is too coarse for it


def find_launch(problem: Problem, chains: int, random: np.random.Generator, progress: bool | None) -> Launch:
    mode = find_mode(problem, Options(progress, max_steps=_STEPS_TO_MODE))[0].outcome
    modes = _weighty_modes(problem, mode, random) if mode.status == Status.CONVERGED and mode.axes is not None else []
    frame = at_mode(problem, modes[0]) if modes else _rough_frame(problem, mode)
    positions = (_DISPERSION if len(modes) == 1 else 1) * random.normal(size=(chains, frame.dimensions))
    # With chains in each mode, R-hat shows whether they can pass between them.
    for index, other in enumerate(modes[1:chains], 1):
        offset = np.linalg.solve(frame.axes[problem.free], (other.vector - frame.centre)[problem.free])
        positions[index :: len(modes)] = offset
    highest = max(other.value for other in modes) if modes else _value_at_centre(problem, mode, frame)
    # A Gaussian's density falls by 2 nats a dimension at that dispersion.
    ceiling = highest + 20 + 6 * frame.dimensions
    return Launch(
        frame, positions, len(modes) == 1, ceiling, *_impropriety(problem, mode), rounding.fault(problem, mode)
    )


def _weighty_modes(problem: Problem, first: Outcome, random: np.random.Generator) -> list[Outcome]:
    """The distinct modes that a few more starts reach, heaviest first. Chains in one would never see a mirror image."""
    if problem.objective.by_gram:
        return [first]
    modes, shape = [first], (2, len(first.vector))
    offsets = random.choice([-1, 1], shape) * random.uniform(1.2, 3, shape)  # far enough to change each sign
    for start in around_start(problem, np.vstack([offsets, -offsets])):
        search = Search(problem, _STEPS_TO_RIVAL)
        vector, geometry = dense.steer(search, start, prior_weight=1.0)
        if _is_new(problem, vector, modes):
            found = dense.finish(search, (vector, geometry), None)
            modes += [found] if found.status == Status.CONVERGED and _is_new(problem, found.vector, modes) else []
    masses = np.array([at_mode(problem, mode).log_volume(problem.free) - mode.value for mode in modes])
    return [modes[i] for i in np.argsort(-masses) if masses[i] > masses.max() + np.log(_LEAST_SHARE)]


def _is_new(problem: Problem, vector: Array, modes: list[Outcome]) -> bool:
    moves = ((vector - mode.vector, mode.geometry.root) for mode in modes)
    return all(np.linalg.norm(root @ (move * ~problem.is_noise)) > 3 for move, root in moves)


def _rough_frame(problem: Problem, mode: Outcome) -> Frame:
    """Where no Gaussian fits: a scale for each coordinate, enough to take out its units."""
    centre = problem.start if mode.status == Status.NO_OPTIMUM else mode.vector
    if mode.axes is None:
        return Frame(centre, large.scales(problem, centre))
    geometry = Search(problem, 1).look(centre, problem.free, Order.GAUSS_NEWTON, None)[0].geometry
    scale = np.where(geometry.metric > 0, 1 / sensitivities(geometry), np.maximum(abs(centre), 1))
    scale = np.where(problem.edges > 0, np.minimum(scale, 1), scale)
    return Frame(centre, np.diag(scale)[:, problem.free])


def _value_at_centre(problem: Problem, mode: Outcome, frame: Frame) -> Array:
    if mode.status != Status.NO_OPTIMUM:
        return mode.value
    return evaluate(problem.objective, frame.centre)[0]


def _impropriety(problem: Problem, mode: Outcome) -> tuple[str | None, Array]:
    """Why the posterior cannot be normalised, if the search for a mode showed that, and the entries at fault."""
    if mode.status == Status.EXACT_FIT:
        return (
            "The posterior is improper: the data fit exactly, so it piles up without limit as the noise goes to "
            "zero. Fix the noise scale, or give it a prior that vanishes at zero, such as dist.LogNormal."
        ), np.False_
    collapse = (mode.suspects & ((problem.edges > 0) | problem.is_noise)).any()
    runaway = mode.status == Status.NO_OPTIMUM and not collapse
    if not (runaway or (mode.status == Status.NOT_IDENTIFIED and _is_level(problem, mode))):
        return None, np.False_
    undetermined, names = np.False_, coordinate_names(problem, mode.suspects)
    if mode.axes is not None:
        undetermined = uncertainty.uncertainty(problem, mode, uncertainty.estimates(problem, mode)).undetermined
        names = list(np.array(entry_names(problem))[undetermined])
    return (
        f"The posterior is improper: it does not fall away along {listing(names)}, so the draws mean nothing there. "
        "Give them a prior, such as dist.Normal(0, 1), or remove a redundant one."
    ), undetermined


def _is_level(problem: Problem, mode: Outcome) -> bool:
    """Whether a weak direction stays level far out. A ring, or a quartic bowl, has no curvature yet is proper."""
    if mode.axes is None:
        return True
    search, size = Search(problem, 1), np.maximum(abs(mode.vector), 1 / np.maximum(mode.geometry.metric, 1e-3))
    ways = [100 * axis / abs(axis / size).max() for axis in mode.axes.T[mode.weak]]
    return any(search.at(cast(mode.vector + sign * way)).value < mode.value + 1 for way in ways[:8] for sign in (1, -1))
