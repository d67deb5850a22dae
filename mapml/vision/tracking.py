"""Follows several guesses at each frame's pose to their optima, all frames in lockstep, and keeps the distinct ones."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from mapml.arrays import Array, cast
from mapml.data import Data, prepare
from mapml.estimation.assembly import assemble
from mapml.estimation.lockstep import Lockstep
from mapml.estimation.modes import Options, describe, find_mode
from mapml.estimation.search import Outcome
from mapml.model import Model
from mapml.objective.distributions import is_distribution, typical_value
from mapml.objective.posing import pose
from mapml.objective.regions import region
from mapml.objective.rows import concatenated
from mapml.passes import take
from mapml.selection.members import Gathering
from mapml.status import Status
from mapml.vision.cameras import rays_of
from mapml.vision.centring import may_centre, uncentred
from mapml.vision.guesses import mirror_guess, pose_guesses
from mapml.vision.rotations import rotate, rotation_matrix, rotation_vector
from mapml.vision.views import Views, is_robust

_STEPS_BY_ROUND = (4, 5, 8, 12, 20)  # in each of the solver's stages
_MIRROR = 1  # its place among the guesses
_MERGING, _SAME = 0.15, 1e-3  # radians between two guesses: on their way, and at their ends


class Rivals(NamedTuple):
    """Optima other than each frame's best, best first."""

    frames: np.ndarray
    poses: np.ndarray  # (rivals, 2, 3)
    nats: np.ndarray


class _Ends(NamedTuple):
    """Where each guess of each frame has got to. The arrays are filled in place."""

    vectors: np.ndarray
    alive: np.ndarray
    values: np.ndarray
    is_sound: np.ndarray
    best: np.ndarray  # by frame

    @property
    def ranks(self) -> np.ndarray:
        """An uncertified guess that ties with a certified one is the same optimum, and comes second."""
        return np.where(self.is_sound, self.values, self.values + 1e-6)


class Template:
    """The problem of one frame, which serves all that are padded to its length."""

    def __init__(self, model: Model, views: Views) -> None:
        init = {name: start for name, start in model.init.items() if _is_unbounded(model.prior.get(name))}
        init |= {name: _centre(model.prior[name]) for name in model.init if name not in init}
        rows = views.points[0], views.pixels[0], np.ones(views.counted.shape[1])
        self.problem = problem = pose(*prepare(model.replace(init=init), *rows), with_prior=bool(model.prior))
        self.lockstep = None if problem.has_corners else Lockstep(problem)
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
        ends = _Ends(
            vectors, alive, np.where(alive, 0.0, np.inf), np.zeros(alive.shape, bool), np.zeros(len(frames), int)
        )
        done = np.zeros(len(frames), bool) if self._lockstep is None else self._together(ends, found, frames)
        for frame in np.flatnonzero(~done).tolist():
            self._one_by_one(ends, found, frame, frames[frame])
        return self._rivals(ends, frames)

    def _together(self, ends: _Ends, found: Gathering, frames: np.ndarray) -> np.ndarray:
        """Fill in `ends`, and return the frames whose best guess was certified."""
        outcomes, latest, steps = self._follow(ends)
        ends.best[:] = ends.ranks.argmin(axis=1)
        if (done := ends.is_sound[best := (np.arange(len(frames)), ends.best)]).any():
            chosen = uncentred(self._problem, take(outcomes, latest[best][done]), self._origins[done])
            found.put(frames[done], assemble(self._problem, chosen, steps[best][done], True)[0])
        return done

    def _one_by_one(self, ends: _Ends, found: Gathering, frame: int, place: int) -> None:
        problem, options = self._problem.with_data(Data(**take(self._rows, frame))), Options(progress=False)
        attempts = {}
        for guess in np.flatnonzero(ends.alive[frame]):
            start = ends.vectors[frame, guess].copy()
            attempts[guess] = attempt = find_mode(dataclasses.replace(problem, start=start), options)[0]
            ends.vectors[frame, guess], ends.values[frame, guess] = attempt.outcome.vector, attempt.outcome.value
            ends.is_sound[frame, guess] = attempt.outcome.status == Status.CONVERGED
        ends.best[frame] = ends.values[frame].argmin()
        best = attempts[ends.best[frame]]
        fit, undetermined = assemble(problem, uncentred(problem, best.outcome, self._origins[frame]), best.steps, True)
        found.put(int(place), dataclasses.replace(fit, note=describe(problem, best, undetermined, options)[0]))

    def _rivals(self, ends: _Ends, frames: np.ndarray) -> Rivals:
        (vectors, _, values, is_sound, best), each = ends, np.arange(len(frames))
        values[each, best] = np.nextafter(values.min(axis=1), -np.inf)  # so that it wins any tie
        is_rival = is_sound & ~self._is_behind_a_twin(vectors, values, _SAME)
        is_rival[each, best] = False
        nats, owner = (values - values[each, best, None])[is_rival], np.nonzero(is_rival)[0]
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

    def _follow(self, ends: _Ends) -> tuple[Outcome, np.ndarray, np.ndarray]:
        """In rounds, dropping guesses that are certified or have joined a better one.

        Returns the outcomes of all rounds, the position among them of each guess's last, and each guess's steps.
        """
        vectors, alive, values, is_sound, _ = ends
        outcomes: list[Outcome] = []
        latest, steps = np.zeros((2, *alive.shape), int)
        if is_free := may_centre(self._problem.model.prior):
            alive[:, _MIRROR], values[:, _MIRROR] = False, np.inf
        for most in _STEPS_BY_ROUND:
            if not (moving := alive & ~is_sound).any():
                break
            outcome, taken = self._in_groups(vectors, moving, most)
            latest[moving] = sum(len(earlier.value) for earlier in outcomes) + np.arange(len(taken))
            outcomes.append(outcome)
            vectors[moving], steps[moving] = outcome.vector, steps[moving] + taken
            values[moving] = np.where(np.isfinite(outcome.value), outcome.value, np.inf)
            is_sound[moving] = outcome.status == Status.CONVERGED
            if is_free:
                is_sound &= ~self._unwind(vectors)
            alive &= ~self._is_behind_a_twin(vectors, ends.ranks, _MERGING)
            values[~alive], is_sound[~alive] = np.inf, False
            if is_free and len(outcomes) == 1:  # The mirror of a fitted pose is a better guess than that of a guess.
                alive[:, _MIRROR] = self._mirror(vectors, values.argmin(axis=1))
        return concatenated(outcomes), latest, steps

    def _unwind(self, vectors: np.ndarray) -> np.ndarray:
        """Bring rotations back within a half turn, and say which were past it."""
        angles = np.linalg.norm(vectors[..., where := self._places["rotation"][0]], axis=-1, keepdims=True)
        is_past = angles > np.pi + 1e-9
        vectors[..., where] *= np.where(is_past, 1 - 2 * np.pi * np.round(angles / (2 * np.pi)) / angles, 1)
        return is_past[..., 0]

    def _mirror(self, vectors: np.ndarray, best: np.ndarray) -> np.ndarray:
        """Make each frame's mirror guess from its `best` one, and say whether it is worth following."""
        vectors[:, _MIRROR] = vectors[np.arange(len(best)), best]
        rotation, translation = self._poses(vectors[:, _MIRROR]).swapaxes(0, 1)
        matrix, is_worthy = mirror_guess(
            self._views, self._rays, rotation_matrix(rotation), translation, self._is_robust
        )
        vectors[:, _MIRROR, self._places["rotation"][0]] = rotation_vector(np.nan_to_num(matrix))
        return is_worthy

    def _in_groups(self, vectors: np.ndarray, chosen: np.ndarray, most: int) -> tuple[Outcome, Array]:
        assert self._lockstep is not None
        starts, owners, size = vectors[chosen], np.nonzero(chosen)[0], self._lockstep.size
        runs = [slice(first, first + size) for first in range(0, len(starts), size)]
        groups = [self._lockstep.solve(starts[run], take(self._rows, owners[run]), most=most) for run in runs]
        return concatenated(groups)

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
