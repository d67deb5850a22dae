"""The pinhole camera with radial and tangential distortion, in OpenCV's conventions."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Params, as_float, is_traced, namespace
from mapml.data import array, numbers
from mapml.errors import InputError, listing
from mapml.results.fit import Fit
from mapml.vision.rotations import components, rotation_matrix

PINHOLE = ("fx", "fy", "cx", "cy", "skew")
DISTORTION = ("k1", "k2", "p1", "p2", "k3")
INTRINSICS = PINHOLE + DISTORTION
_NO_TURN, _NO_SHIFT = np.eye(3), np.zeros(3)


def project(points: Any, rotation: Any, translation: Any, camera: Any) -> Array:
    """The pixels of world `points`, (..., 3), seen from a pose that maps world to camera.

    `camera` is a calibration, a dict with fx, fy, cx, cy and any of skew, k1, k2, p1, p2, k3, a camera matrix, or a
    pair `(camera_matrix, dist_coeffs)`. As in OpenCV, a point behind the camera is mirrored through it.

    >>> project([[1, 0, 0]], [0, 0, 0], [0, 0, 4], {"fx": 800, "fy": 800, "cx": 320, "cy": 240})
    array([[520., 240.]])
    """
    points, rotation, translation = (
        triples(name, value)
        for name, value in (("points", points), ("rotation", rotation), ("translation", translation))
    )
    return pixels_of(intrinsics(camera), points, rotation_matrix(rotation), translation)


@dataclasses.dataclass(frozen=True)
class Viewpoint:
    """A model's function from points to pixels, for a known camera. Its parameters are the pose."""

    values: tuple[float, ...]  # of the intrinsics; only the pinhole's if nothing is distorted
    reads_no_globals = True

    @classmethod
    def of(cls, camera: Params) -> Viewpoint:
        names = INTRINSICS if any(camera[name] for name in DISTORTION) else PINHOLE
        return cls(tuple(float(camera[name]) for name in names))

    @property
    def camera(self) -> Params:
        return dict(zip(INTRINSICS, self.values, strict=False))

    def __call__(self, params: Params, points: Array) -> Array:
        values = jnp.asarray(np.array(self.values))  # An array is passed to the program, so any camera reuses it.
        camera = dict(zip(INTRINSICS, values, strict=False))
        both = _coordinates(camera, points, rotation_matrix(params["rotation"]), params["translation"])
        return jnp.moveaxis(jnp.stack(both), 0, -1)  # Stacked on the last axis, XLA would not vectorise them.


def pixels_of(camera: Params, points: Array, matrix: Array = _NO_TURN, translation: Array = _NO_SHIFT) -> Array:
    """By default, for points in the camera's frame."""
    both = _coordinates(camera, points, matrix, translation)
    return namespace(both).stack(both, axis=-1)


def _coordinates(camera: Params, points: Array, matrix: Array, translation: Array) -> tuple[Array, Array]:
    # One at a time: XLA vectorises along the points then, not along an axis of three.
    entries, shift = components(matrix.reshape(*matrix.shape[:-2], 9)), components(translation)
    x, y, depth = (sum(entries[3 * i + j] * points[..., j] for j in range(3)) + shift[i] for i in range(3))
    nearness = 1 / depth
    x, y = x * nearness, y * nearness
    x, y = _distorted(camera, x, y) if "k1" in camera else (x, y)
    return camera["fx"] * x + camera["skew"] * y + camera["cx"], camera["fy"] * y + camera["cy"]


def rays_of(camera: Params, pixels: np.ndarray) -> np.ndarray:
    """The points at a depth of 1 that have these pixels. Past the radius where distortion folds back, roughly."""
    wanted_y = (pixels[..., 1] - camera["cy"]) / camera["fy"]
    wanted_x = (pixels[..., 0] - camera["cx"] - camera["skew"] * wanted_y) / camera["fx"]
    x, y = wanted_x, wanted_y
    for _ in range(20 if any(np.any(camera.get(name, 0)) for name in DISTORTION) else 0):
        moved, gain = _distorted(camera, x, y), np.clip(_radial(camera, x**2 + y**2), 0.3, 3)
        x, y = (
            np.clip(now + 0.8 * (want - got) / gain, -3 * abs(want) - 1, 3 * abs(want) + 1)
            for now, want, got in zip((x, y), (wanted_x, wanted_y), moved, strict=True)
        )
    return np.stack([x, y, np.ones_like(x)], axis=-1)


def intrinsics(camera: Any) -> Params:
    """A dict of all ten, from any of the forms that `project` takes."""
    camera = camera.params if isinstance(camera, Fit) else camera
    if not isinstance(camera, Mapping):
        camera = (
            _from_opencv(*camera)
            if isinstance(camera, tuple | list) and len(camera) == 2
            else _from_opencv(camera, None)
        )
    if missing := [name for name in PINHOLE[:4] if name not in camera]:
        raise InputError(f"camera has no {listing(missing)}; it has {listing(camera)}.")
    if unknown := [name for name in camera if name not in (*INTRINSICS, "rotation", "translation", "sigma", "df")]:
        raise InputError(f"camera has {listing(unknown)}, but its parameters are {listing(INTRINSICS, 10)}.")
    found = {name: as_float(camera.get(name, 0.0)) for name in INTRINSICS}
    if not is_traced(found):
        if not all(np.isfinite(value).all() for value in found.values()):
            raise InputError("camera has a parameter that is NaN or infinite.")
        if not (np.all(found["fx"] > 0) and np.all(found["fy"] > 0)):
            raise InputError(f"camera must have positive focal lengths, not {found['fx']} and {found['fy']}.")
    return found


def triples(name: str, value: Any) -> Array:
    """Rows of three numbers. OpenCV's columns, (3, 1), become rows."""
    values = as_float(numbers(name, array(name, value)))
    values = values[..., 0] if values.shape[-2:] == (3, 1) else values
    if values.shape[-1] != 3:
        raise InputError(f"{name} must have 3 numbers on its last axis, but has shape {values.shape}.")
    return values


def _radial(camera: Params, square: Array) -> Array:
    return 1 + square * (camera["k1"] + square * (camera["k2"] + square * camera["k3"]))


def _distorted(camera: Params, x: Array, y: Array) -> tuple[Array, Array]:
    square = x**2 + y**2
    gain = _radial(camera, square) + 2 * (camera["p1"] * y + camera["p2"] * x)
    return x * gain + camera["p2"] * square, y * gain + camera["p1"] * square


def _from_opencv(matrix: Any, coefficients: Any) -> Params:
    matrix = as_float(numbers("camera", array("camera", matrix)))
    if matrix.shape != (3, 3) or not (
        is_traced(matrix) or np.allclose(matrix[[1, 2, 2, 2], [0, 0, 1, 2]], [0, 0, 0, 1])
    ):
        raise InputError("A camera matrix must be [[fx, skew, cx], [0, fy, cy], [0, 0, 1]]. Is this one transposed?")
    coefficients = as_float([] if coefficients is None else coefficients).reshape(-1)
    if not is_traced(coefficients) and coefficients[5:].any():
        raise InputError("Only the first five distortion coefficients, k1, k2, p1, p2 and k3, may differ from zero.")
    pinhole = matrix[[0, 1, 0, 1, 0], [0, 1, 2, 2, 1]]
    return dict(zip(PINHOLE, pinhole, strict=True)) | dict(zip(DISTORTION, coefficients, strict=False))
