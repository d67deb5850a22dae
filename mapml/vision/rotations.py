"""Rotations and rigid motions. They take NumPy arrays or run under JAX, with finite derivatives of every order.

A rotation vector is the axis times the angle in radians. Leading axes broadcast.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, as_float, is_traced, namespace


def rotation_matrix(rotation: Any) -> Array:
    """Rodrigues' formula."""
    rotation = as_float(rotation)
    xp, square = namespace(rotation), (rotation**2).sum(axis=-1)[..., None, None]
    is_small = square < 1e-3  # The angle itself has no derivative at zero, so there a series in its square stands in.
    half = xp.sqrt(xp.where(is_small, 1.0, square)) / 2
    sinc = xp.where(is_small, 1 - square / 24 * (1 - square / 80 * (1 - square / 168)), xp.sin(half) / half)
    cosine = xp.where(is_small, 1 - square / 8 * (1 - square / 48 * (1 - square / 120)), xp.cos(half))
    outer = rotation[..., None] * rotation[..., None, :]
    return (
        np.eye(3, dtype=rotation.dtype) * (1 - square * sinc**2 / 2)
        + sinc * cosine * cross_matrix(rotation)
        + sinc**2 / 2 * outer
    )


def rotation_vector(matrix: Any) -> Array:
    """The inverse of `rotation_matrix`, with an angle of at most pi."""
    matrix = as_float(matrix)
    xp, transposed = namespace(matrix), matrix.swapaxes(-1, -2)
    trace = xp.trace(matrix, axis1=-2, axis2=-1)[..., None, None]
    twist = (matrix - transposed)[..., [2, 0, 1], [1, 2, 0]][..., None]
    # Each row of this is a multiple of the quaternion. The largest is accurate at any angle.
    products = xp.block([[matrix + transposed + (1 - trace) * np.eye(3), twist], [twist.swapaxes(-1, -2), 1 + trace]])
    largest = xp.diagonal(products, axis1=-2, axis2=-1).argmax(axis=-1)
    quaternion = xp.take_along_axis(products, largest[..., None, None], axis=-2)[..., 0, :]
    quaternion = quaternion * xp.where(quaternion[..., 3:] < 0, -1.0, 1.0)
    axis, real = quaternion[..., :3], quaternion[..., 3:]
    square = (axis**2).sum(axis=-1, keepdims=True)
    is_small = square < 1e-4 * real**2
    length, near = xp.sqrt(xp.where(is_small, 1.0, square)), xp.where(is_small, real, 1.0)
    ratio = square / near**2
    series = (1 - ratio / 3 + ratio**2 / 5 - ratio**3 / 7) / near
    return 2 * axis * xp.where(is_small, series, xp.arctan2(length, real) / length)


def rotate(rotation: Any, points: Any) -> Array:
    return turned(rotation_matrix(rotation), as_float(points))


def turned(matrix: Array, points: Array) -> Array:
    return sum(matrix[..., i] * points[..., i, None] for i in range(3))


def components(values: Array) -> tuple[Array, ...]:
    """Along the last axis. Indexed one at a time, each would pad its own copy of the whole in a gradient."""
    return jnp.unstack(values, axis=-1) if is_traced(values) else tuple(np.moveaxis(values, -1, 0))


def cross_matrix(vector: Array) -> Array:
    """The matrix of `cross(vector, ...)`."""
    xp, (x, y, z) = namespace(vector), components(vector)
    return xp.stack([0 * x, -z, y, z, 0 * x, -x, -y, x, 0 * x], axis=-1).reshape(*vector.shape, 3)


def tangent_jacobian(rotation: np.ndarray) -> np.ndarray:
    """The small rotation, applied after `rotation`, that each change in its vector amounts to."""
    angle, cross = np.linalg.norm(rotation, axis=-1)[..., None, None], cross_matrix(rotation)
    second = np.where(angle < 1e-3, 1 / 6, (1 - np.sinc(angle / np.pi)) / np.maximum(angle, 1e-3) ** 2)
    return np.eye(3) + np.sinc(angle / (2 * np.pi)) ** 2 / 2 * cross + second * cross @ cross


class Motion(NamedTuple):
    """The rigid motion `rotate(rotation, points) + translation`. `a @ b` is `b`, then `a`."""

    rotation: Array
    translation: Array

    def apply(self, points: Any) -> Array:
        return rotate(self.rotation, points) + as_float(self.translation)

    def inverse(self) -> Motion:
        back = -as_float(self.rotation)
        return Motion(back, -rotate(back, self.translation))

    def __matmul__(self, other: Motion) -> Motion:
        both = rotation_matrix(self.rotation) @ rotation_matrix(other.rotation)
        return Motion(rotation_vector(both), self.apply(other.translation))
