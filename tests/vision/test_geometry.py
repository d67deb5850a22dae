"""Rotations against SciPy, and projection against OpenCV."""

import cv2
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from mapml import InputError, vision
from mapml.vision.cameras import intrinsics, rays_of

RANDOM = np.random.default_rng(0)
ANGLES = np.array([0, 1e-9, 1e-4, 0.0199, 0.0201, 0.0316, 0.0317, 1, 3, np.pi - 1e-9])
VECTORS = ANGLES[:, None] * Rotation.random(len(ANGLES), rng=RANDOM).as_matrix()[:, 0]
MATRIX, DISTORTION = np.array([[800.0, 0, 320], [0, 790, 250], [0, 0, 1]]), np.array([[-0.3, 0.1, 2e-3, -1e-3, 0.02]])


def test_rotations_match_scipy_at_every_angle():
    matrices = Rotation.from_rotvec(VECTORS).as_matrix()
    assert_allclose(vision.rotation_matrix(VECTORS), matrices, atol=2e-15)
    assert_allclose(vision.rotation_vector(matrices), VECTORS, rtol=1e-13, atol=1e-16)


def test_derivatives_are_finite_at_no_rotation():
    jacobian = jax.jit(jax.jacrev(vision.rotate))(np.zeros(3), np.array([1.0, 2, 3]))
    assert_allclose(jacobian, [[0, 3, -2], [-3, 0, 1], [2, -1, 0]])
    there_and_back = jax.jacrev(lambda v: vision.rotation_vector(vision.rotation_matrix(v)))
    first, second = jax.jit(jax.vmap(lambda v: (there_and_back(v), jax.jacfwd(there_and_back)(v))))(VECTORS[:-1])
    assert_allclose(first, np.eye(3) + 0 * first, atol=1e-4)
    assert np.isfinite(second).all()


def test_motions_compose_and_invert():
    one, other, points = (
        vision.Motion(VECTORS[8], [1, 2, 3]),
        vision.Motion(VECTORS[7], [0, -1, 4]),
        RANDOM.normal(size=(5, 3)),
    )
    assert_allclose((one @ other).apply(points), one.apply(other.apply(points)))
    assert_allclose(one.inverse().apply(one.apply(points)), points)


def test_projection_matches_opencv_and_is_undone_by_the_rays():
    points, translation = RANDOM.uniform(-1, 1, (50, 3)), np.array([[0.1], [0], [4]])
    expected = cv2.projectPoints(points, VECTORS[7], translation, MATRIX, DISTORTION)[0][:, 0]
    assert_allclose(vision.project(points, VECTORS[7], translation, (MATRIX, DISTORTION)), expected, atol=1e-10)
    seen = vision.rotate(VECTORS[7], points) + translation.T
    assert_allclose(rays_of(intrinsics((MATRIX, DISTORTION)), expected), seen / seen[:, 2:], atol=1e-8)


@pytest.mark.parametrize(
    ("camera", "match"),
    [
        (MATRIX.T, "transposed"),
        ({"fx": 1, "fy": 1}, "no cx, cy"),
        ({"fx": 1, "fy": 1, "cx": 0, "cy": 0, "k4": 1}, "k4"),
        ((MATRIX, np.ones(8)), "first five"),
    ],
)
def test_a_bad_camera_is_named(camera, match):
    with pytest.raises(InputError, match=match):
        vision.project(np.ones((1, 3)), np.zeros(3), np.zeros(3), camera)
