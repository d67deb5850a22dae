"""`estimate_pose`: where a known camera is, in one frame or thousands."""

import dataclasses
import functools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mapml.errors import FitWarning, InputError, listing
from mapml.model import Model
from mapml.results.fit import Fit, register
from mapml.selection.members import Gathering, crew
from mapml.vision.cameras import Viewpoint, intrinsics, triples
from mapml.vision.rotations import tangent_jacobian
from mapml.vision.tracking import Rivals, Template, Tracker
from mapml.vision.views import Views, is_one_view, noise_model, observations

_SHORTEST = 24  # points that a frame is padded to
_FRAMES_PER_JOB = 512
_AMBIGUOUS = 3.0  # nats


class Alternative(NamedTuple):
    """Another local optimum."""

    rotation: np.ndarray
    translation: np.ndarray
    nats: float  # by which it is less probable


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Pose(Fit):
    """A `Fit` of `rotation` and `translation`, with a leading axis if there were many frames.

    Attributes:
        alternatives: a list of other optima, best first; for many frames, one list each.
    """

    alternatives: Any = None

    @property
    def pose_covariance(self) -> np.ndarray:
        """Of a small rotation applied after the estimate, then of the translation. It is valid at any angle."""
        assert self.covariance is not None
        rows = np.array([self.names.index(f"{name}[{i}]") for name in ("rotation", "translation") for i in range(3)])
        change = np.zeros((*np.shape(self.status), 6, 6)) + np.eye(6)
        change[..., :3, :3] = tangent_jacobian(self.params["rotation"])
        return change @ self.covariance[..., rows[:, None], rows] @ change.mT

    def __getitem__(self, index: Any) -> Fit:
        chosen, frames = super().__getitem__(index), np.arange(len(self.status))[index].tolist()
        others = self.alternatives and (
            self.alternatives[frames] if isinstance(frames, int) else [self.alternatives[i] for i in frames]
        )
        return dataclasses.replace(chosen, alternatives=others)  # type: ignore[call-arg]


register(Pose, "alternatives")


def estimate_pose(
    points: Any,
    pixels: Any,
    camera: Any,
    likelihood: Any = None,
    prior: Any = None,
    init: Any = None,
    *,
    progress: bool | None = None,
) -> Pose:
    """The rotation vector and translation that map world to camera, with their covariance. No guess is needed.

    Args:
        points, pixels: (n, 3) and (n, 2), with n at least 4; or a list of each, for frames of any n.
        camera: as for `project`. It is taken as exact.
        likelihood: Gaussian by default, with a `sigma` per frame. Student-t withstands mismatches.
        prior: on `rotation`, `translation` or `sigma`, the same for every frame.
        init: a pose to try as well, as a dict, a pair or a `Pose`. It may have a row for each frame.

    A flat target far away looks much the same in two poses. The other is in `alternatives`, and a `FitWarning`
    says if it is within 3 nats.
    """
    seen = observations(points, pixels, "frame")
    count, camera, is_one = len(seen.counts), intrinsics(camera), is_one_view(pixels)
    if any(map(np.ndim, camera.values())):
        raise InputError("camera must be a single camera, with one number for each parameter.")
    start = {"rotation": np.zeros(3), "translation": np.array([0.0, 0, 1])}
    model = Model(Viewpoint.of(camera), noise_model(likelihood), prior, init=start, rowwise=True)
    given, found = _given(init, count), Gathering(count)
    with crew("estimate_pose", count, None, progress) as workers:

        def track(job: tuple[Template, np.ndarray, Views]) -> Rivals:
            template, frames, views = job
            rivals = Tracker(template, views).solve(found, frames, None if given is None else given[frames])
            workers.advance(len(frames))
            return rivals

        jobs = []
        for frames, views in seen.by_length(_SHORTEST):
            template, shares = Template(model, views), -(-len(frames) // _FRAMES_PER_JOB)
            jobs += [(template, frames[first::shares], views[first::shares]) for first in range(shares)]
        rivals = workers.map(track, jobs)
    fits = found.fit("frames")
    alternatives = _by_frame(rivals, count)
    notes = [fits.message] * (not fits.converged.all())
    if close := [frame for frame, others in enumerate(alternatives) if others and others[0].nats < _AMBIGUOUS]:
        gap = (
            f"only {alternatives[0][0].nats:.2g} nats behind" if is_one else f"within 3 nats in frames {listing(close)}"
        )
        notes.append(
            f"The pose is ambiguous: another is {gap}; see alternatives. Come closer, add points off the target's "
            "plane, or give a prior."
        )
    fields: dict[str, Any] = vars(fits) | {"rows": seen.counts}
    poses = Pose(**fields, alternatives=alternatives)
    if notes:
        warnings.warn(note := " ".join(notes), FitWarning, stacklevel=2)
    return dataclasses.replace(poses[0] if is_one else poses, note=note if notes else "Converged.")  # type: ignore[return-value]


def _given(init: Any, count: int) -> np.ndarray | None:
    """(frames, 2, 3): a rotation and a translation each."""
    init = init.params if isinstance(init, Fit) else init
    if init is None:
        return None
    pair = [init.get(name) for name in ("rotation", "translation")] if isinstance(init, Mapping) else init
    if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2 or any(part is None for part in pair):
        raise InputError("init must give both a rotation and a translation, as a dict or a pair.")
    parts = list(map(functools.partial(triples, "init"), pair))
    if any(part.shape not in ((3,), (count, 3)) for part in parts):
        raise InputError(f"init must hold vectors of shape (3,) or ({count}, 3), not {[part.shape for part in parts]}.")
    return np.stack([np.broadcast_to(part, (count, 3)) for part in parts], axis=1)


def _by_frame(found: list[Rivals], count: int) -> list[list[Alternative]]:
    alternatives: list[list[Alternative]] = [[] for _ in range(count)]
    for rivals in found:
        for frame, rotation, translation, nats in zip(
            rivals.frames.tolist(), *rivals.poses.swapaxes(0, 1), rivals.nats.tolist(), strict=True
        ):
            alternatives[frame].append(Alternative(rotation, translation, nats))
    return alternatives
