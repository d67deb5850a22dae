"""Warm-up: brief where the first frame fits the posterior, and as long as it takes where it does not."""

import numpy as np

from mapml.arrays import Array, cast
from mapml.posterior.chains import Chains
from mapml.posterior.frame import Frame
from mapml.posterior.kernel import MOST_DEPTH, Settings, Transitions

_WINDOWS = (50, 60, 100, 200, 400)
_FINAL_WINDOW = 100
_NEAR_GAUSSIAN = 0.05  # the share of the squared force that a standard Normal leaves unexplained
_FAIRLY_GAUSSIAN = 0.15
_SETTLED = 1.6  # the most that a refit may stretch any axis for the frame to count as found


def settings(frame: Frame, rotate: bool, depth: int, acceptance: float | None, ceiling: float = np.inf) -> Settings:
    """With no `acceptance` the step size stays as it is."""
    flags = np.bool_(rotate), cast(depth), np.bool_(acceptance is not None)
    return Settings(cast(frame), *flags, *cast((acceptance or 0, ceiling)))


def warm_up(chains: Chains, frame: Frame, at_mode: bool, ceiling: float, budget: int | None) -> Settings:
    """Adapt the frame and the step size, in exactly `budget` transitions if that is given."""
    rotate, spent, diverged = at_mode, 0, False
    chains.step = 1.0 if at_mode else 0.1
    for index, window in enumerate(_WINDOWS):
        if budget is not None and spent + window > 0.8 * budget:
            break
        depth = MOST_DEPTH if index > 2 else 6 + index
        made = chains.run(settings(frame, rotate, depth, 0.8, np.inf if spent else ceiling), window)
        made, spent = Transitions(*(rows[:, window // 4 :] for rows in made)), spent + window
        diverged = bool(made.diverged.any())
        if rotate and not diverged and _misfit(made.position, made.gradient) < _NEAR_GAUSSIAN:
            if budget is None:
                return settings(frame, True, MOST_DEPTH, None)
            break
        frame, chains.positions, stretch, misfit = _refit(frame, chains.positions, made)
        rotate = misfit < _FAIRLY_GAUSSIAN and not diverged
        if index > 0 and stretch < _SETTLED:
            break
    if remaining := _FINAL_WINDOW if budget is None else budget - spent:
        acceptance = 0.95 if diverged else 0.85 if rotate else 0.9
        chains.run(settings(frame, rotate, MOST_DEPTH, acceptance, np.inf if spent else ceiling), remaining)
    return settings(frame, rotate, MOST_DEPTH, None)


def _misfit(positions: Array, gradients: Array) -> float:
    """The mean over the axes, unless one is much worse: a single heavy tail is enough to trap a rotation."""
    by_axis = ((gradients - positions) ** 2).reshape(-1, positions.shape[-1]).mean(axis=0)
    return float(max(by_axis.mean(), by_axis.max() / 2))


def _refit(frame: Frame, current: Array, made: Transitions) -> tuple[Frame, Array, float, float]:
    """A better frame, the chains' positions in it, the most that an axis changed, and the misfit that remains.

    The covariance is the geometric mean of the draws' and the inverse of their gradients'. For a Gaussian that
    is exact from any few draws, mixed or not. Each chain is taken about its own mean, in case of several modes.
    """
    positions, gradients = (rows.reshape(-1, frame.dimensions).astype(float) for rows in made[:2])
    moves, forces = ((rows - rows.mean(axis=1, keepdims=True)).reshape(positions.shape) for rows in made[:2])
    scale = np.sqrt(np.linalg.norm(moves, axis=0) / np.linalg.norm(forces, axis=0))
    scale = np.clip(np.nan_to_num(scale, nan=0.1), 1e-3, 1e3)
    change, stretches = scale, scale
    if frame.axes.ndim == 2 and len(positions) > 3 * frame.dimensions:
        change = scale[:, None] * _geometric_root(moves / scale, forces * scale)
        stretches = np.linalg.svdvals(change)
    step = Frame(positions.mean(axis=0), change)
    new = Frame(frame.vector(step.centre), frame.axes * change if change.ndim == 1 else frame.axes @ change)

    def inside(points: Array) -> Array:
        offsets = points - step.centre
        return offsets / change if change.ndim == 1 else np.linalg.solve(change, offsets.T).T

    misfit = _misfit(inside(positions), step.pulled_back(gradients))
    return new, inside(current), float(np.exp(np.abs(np.log(stretches)).max())), misfit


def _geometric_root(moves: Array, forces: Array) -> Array:
    """A root of the matrix S with S F S = M, where M and F are the second moments of moves and forces."""
    by_moves, by_forces = moves.T @ moves, forces.T @ forces
    ridge = (1e-6 * np.trace(by_moves) / len(by_moves) + 1e-100) * np.eye(len(by_moves))
    root, inverse_root = _power(by_forces + ridge, 0.5), _power(by_forces + ridge, -0.5)
    return inverse_root @ _power(root @ (by_moves + ridge) @ root, 0.25)


def _power(matrix: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent @ vectors.T
