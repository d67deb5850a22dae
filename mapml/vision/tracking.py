"""Follows several guesses at each frame's pose to their optima, all frames in lockstep, and keeps the distinct ones."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mapml.arrays import Array, cast
from mapml.data import Data, prepare
from mapml.estimation.assembly import assemble
from mapml.estimation.lockstep import Lockstep
from mapml.estimation.modes import Options, describe, find_mode
from mapml.estimation.search import Outcome
from mapml.model import Model
from mapml.objective.distributions import is_distribution, typical_value
from mapml.objective.problem import pose
from mapml.objective.regions import region
from mapml.objective.rows import take
from mapml.selection.members import Gathering
from mapml.status import Status
from mapml.vision.cameras import rays_of
from mapml.vision.centring import may_centre, uncentred
from mapml.vision.guesses import mirror_guess, pose_guesses
from mapml.vision.rotations import rotate, rotation_matrix, rotation_vector
from mapml.vision.views import Views, is_robust

_STEPS_BY_ROUND = (4, 5, 8, 16)
_AT_ONCE = 80  # few, so that a lone frame or the last slow ones cost little
_MIRROR = 1  # its place among the guesses
_MERGING, _SAME = 0.15, 1e-3  # radians between two guesses: on their way, and at their ends


class Rivals(NamedTuple):
    """Optima other than each frame's best, best first."""

    frames: np.ndarray
    poses: np.ndarray  # (rivals, 2, 3)
    nats: np.ndarray


class Template:
    """The problem of one frame, which serves all that are padded to its length."""

    def __init__(self, model: Model, views: Views) -> None:
        init = {name: start for name, start in model.init.items() if _is_unbounded(model.prior.get(name))}
        init |= {name: _centre(model.prior[name]) for name in model.init if name not in init}
        rows = views.points[0], views.pixels[0], np.ones(views.counted.shape[1])
        self.problem = problem = pose(*prepare(model.replace(init=init), *rows), with_prior=bool(model.prior))
        self.lockstep = None if problem.has_corners else Lockstep(problem, _AT_ONCE)
        slots = zip(
            problem.space.slots, problem.space.split(np.arange(problem.space.size)), problem.regions, strict=True
        )
        self.places = {slot.path[0]: (where, place) for slot, where, place in slots if where is not None}


class Tracker:
    """For frames that are padded to one length. Arrays of guesses have the leading axes frame and guess."""

    def __init__(self, template: Template, views: Views) -> None:
        self._problem, self._lockstep, self._places = template.problem, template.lockstep, template.places
        model: Any = self._problem.model
        self._views, self._camera = views, model.function.camera
        self._rays, self._is_robust = rays_of(self._camera, views.pixels), is_robust(model.likelihood)
        self._origins = views.centres * may_centre(model.prior)
        points = views.points + (views.centres - self._origins)[:, None]
        self._rows = cast({"x": points, "y": views.pixels, "weights": views.counted})

    def solve(self, found: Gathering, frames: np.ndarray, given: np.ndarray | None) -> Rivals:
        """Put each frame's best fit in `found`, at `frames`."""
        vectors, alive = self._starts(given)
        owners, steps = np.arange(len(frames)), np.zeros(alive.shape, int)
        values, is_sound = np.where(alive, 0.0, np.inf), np.zeros(alive.shape, bool)
        if self._lockstep is not None:
            alive = self._steer(vectors, alive, values, steps)
            outcomes, taken = self._in_groups(functools.partial(self._lockstep.solve, is_near=True), vectors, alive)
            vectors[alive], values[alive], is_sound[alive] = outcomes.vector, outcomes.value, outcomes.status == 0
            steps[alive] += taken
            values = np.where(alive & np.isfinite(values), values, np.inf)
            # An uncertified guess that ties with a certified one is the same optimum.
            best = np.where(is_sound, values, values + 1e-6).argmin(axis=1)
            if (done := is_sound[owners, best]).any():
                chosen = take(outcomes, (np.cumsum(alive).reshape(alive.shape) - 1)[owners, best][done])
                chosen = uncentred(self._problem, chosen, self._origins[done])
                found.put(frames[done], assemble(self._problem, chosen, steps[owners, best][done], True)[0])
        else:
            best, done = 0 * owners, np.zeros(len(frames), bool)

        for frame in np.flatnonzero(~done).tolist():
            outcomes = self._one_by_one(found, frame, frames[frame], vectors[frame][alive[frame]])
            vectors[frame, alive[frame]] = [outcome.vector for outcome in outcomes]
            values[frame, alive[frame]] = [outcome.value for outcome in outcomes]
            is_sound[frame, alive[frame]] = [outcome.status == Status.CONVERGED for outcome in outcomes]
            best[frame] = values[frame].argmin()
        values[owners, best] = np.minimum(values[owners, best], np.nextafter(values.min(axis=1), -np.inf))
        is_rival = is_sound & ~self._is_behind_a_twin(vectors, values, _SAME)
        is_rival[owners, best] = False
        nats, (owner, _) = (values - values.min(axis=1, keepdims=True))[is_rival], np.nonzero(is_rival)
        poses = self._poses(vectors[is_rival])
        poses[:, 1] -= rotate(poses[:, 0], self._origins[owner])
        return take(Rivals(frames[owner], poses, nats), np.argsort(nats, kind="stable"))

    def _starts(self, given: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Vectors, and which are worth following."""
        views, model = self._views, self._problem.model
        matrices, translations, errors = pose_guesses(views, self._rays, self._is_robust)
        rotations = rotation_vector(np.nan_to_num(matrices))
        translations = translations + rotate(rotations, (self._origins - views.centres)[:, None])
        if given is not None:
            moved = given[:, 1] + rotate(given[:, 0], self._origins)
            rotations, translations = np.hstack([rotations, given[:, :1]]), np.hstack([translations, moved[:, None]])
            errors = np.hstack([errors, errors[:, :1]])
        if is_distribution(belief := model.prior.get("rotation")):
            # Past a half turn the same rotation has a second vector, which may be the one that the prior means.
            other = rotations * (1 - 2 * np.pi / np.linalg.norm(rotations, axis=-1, keepdims=True))
            misses = [np.linalg.norm(option - _centre(belief), axis=-1, keepdims=True) for option in (rotations, other)]
            rotations = np.where(misses[1] < misses[0], other, rotations)
        sigma = np.maximum(errors[:, :1] * self._camera["fx"] / 2, 1e-3) + np.zeros(errors.shape)
        vectors = np.zeros((*errors.shape, 1)) + self._problem.start
        for name, values in {"rotation": rotations, "translation": translations, "sigma": sigma}.items():
            if name in self._places:
                where, place = self._places[name]
                vectors[..., where] = np.where(np.isfinite(free := place.inverse(values)), free, vectors[..., where])
        return vectors, np.isfinite(errors) | (np.arange(errors.shape[1]) == 0)

    def _steer(self, vectors: np.ndarray, alive: np.ndarray, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """In rounds, dropping guesses that have arrived or joined a better one. Returns those still alive."""
        assert self._lockstep is not None
        waiting = np.zeros(alive.shape, bool)
        waiting[:, _MIRROR] = may_centre(self._problem.model.prior)
        moving = alive = alive & ~waiting
        for most in _STEPS_BY_ROUND:
            ends, taken = self._in_groups(functools.partial(self._lockstep.steer, most=most), vectors, moving)
            vectors[moving], values[moving], steps[moving] = ends.vector, ends.value, steps[moving] + taken
            unfinished = np.zeros(alive.shape, bool)
            unfinished[moving], moving = ~ends.has_arrived, unfinished
            alive = alive & ~self._is_behind_a_twin(vectors, np.where(alive, values, np.inf), _MERGING)
            if waiting.any():  # The mirror of a fitted pose is a better guess than that of a guess.
                waiting[:, _MIRROR] = self._mirror(vectors, np.where(alive, values, np.inf).argmin(axis=1))
                alive, moving, waiting = alive | waiting, moving | waiting, waiting & False
            if not (moving := moving & alive).any():
                break
        if may_centre(self._problem.model.prior):
            angles = np.linalg.norm(vectors[..., where := self._places["rotation"][0]], axis=-1, keepdims=True)
            vectors[..., where] *= np.where(angles > np.pi, 1 - 2 * np.pi * np.round(angles / (2 * np.pi)) / angles, 1)
        return alive

    def _mirror(self, vectors: np.ndarray, best: np.ndarray) -> np.ndarray:
        """Make each frame's mirror guess from its `best` one, and say whether it is worth following."""
        vectors[:, _MIRROR] = vectors[np.arange(len(best)), best]
        rotation, translation = self._poses(vectors[:, _MIRROR]).swapaxes(0, 1)
        matrix, is_worthy = mirror_guess(
            self._views, self._rays, rotation_matrix(rotation), translation, self._is_robust
        )
        vectors[:, _MIRROR, self._places["rotation"][0]] = rotation_vector(np.nan_to_num(matrix))
        return is_worthy

    def _in_groups(self, method: Callable[..., Any], vectors: np.ndarray, chosen: np.ndarray) -> Any:
        assert self._lockstep is not None
        starts, owners, size = vectors[chosen], np.nonzero(chosen)[0], self._lockstep.size
        runs = [slice(first, first + size) for first in range(0, len(starts), size)]
        groups = [method(starts[run], take(self._rows, owners[run])) for run in runs]
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *groups)

    def _one_by_one(self, found: Gathering, frame: int, place: int, starts: np.ndarray) -> list[Outcome]:
        problem, options = self._problem.with_data(Data(**take(self._rows, frame))), Options(progress=False)
        attempts = [find_mode(dataclasses.replace(problem, start=start), options)[0] for start in starts]
        best = min(attempts, key=lambda attempt: attempt.outcome.value)
        fit, undetermined = assemble(problem, uncentred(problem, best.outcome, self._origins[frame]), best.steps, True)
        found.put(int(place), dataclasses.replace(fit, note=describe(problem, best, undetermined, options)[0]))
        return [attempt.outcome for attempt in attempts]

    def _is_behind_a_twin(self, vectors: np.ndarray, values: np.ndarray, angle: float) -> np.ndarray:
        behind, some = np.zeros(values.shape, bool), (values < np.inf).sum(axis=1) > 1
        if some.any():
            matrices = rotation_matrix(self._poses(vectors[some])[..., 0, :]).reshape(-1, values.shape[1], 9)
            ranks = np.argsort(np.argsort(values[some], axis=1, kind="stable"), axis=1)
            is_alike = matrices @ matrices.mT > 1 + 2 * np.cos(angle)
            behind[some] = (is_alike & (ranks[:, None] < ranks[..., None])).any(axis=2)
        return behind

    def _poses(self, vectors: np.ndarray) -> np.ndarray:
        def value(name: str) -> Array:
            where, place = self._places[name]
            return vectors[..., where] if place.everywhere else np.asarray(place.forward(vectors[..., where])[0])

        return np.stack([value("rotation"), value("translation")], axis=-2)


def _is_unbounded(prior: Any) -> bool:
    return not is_distribution(prior) or region(prior.support).everywhere


def _centre(prior: Any) -> np.ndarray:
    return np.asarray(typical_value(prior)) + np.zeros(3)
