"""Poses against motion capture, OpenCV, SciPy, and simulated truth."""

import json
import os
import warnings

import cv2
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.spatial.transform import Rotation
from support import reference

import mapml
from mapml import FitWarning, InputError, likelihoods, vision

MATRIX = np.array([[800.0, 0, 320], [0, 800, 240], [0, 0, 1]])
SQUARE = np.array([[-1.0, 1, 0], [1, 1, 0], [1, -1, 0], [-1, -1, 0]]) / 20


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return vision.estimate_pose(*arguments, **options)


def squares(points, pixels, rotation, translation, camera=MATRIX):
    return ((pixels - vision.project(points, rotation, translation, camera)) ** 2).sum()


@pytest.mark.slow
def test_starry_night():
    folder = reference("pose/starry_night")
    camera = json.loads((folder / "camera.json").read_text())
    camera = {"fx": camera["fu"], "fy": camera["fv"], "cx": camera["cu"], "cy": camera["cv"]}
    frames = {n: rows for n, rows in pd.read_csv(folder / "observations.csv").groupby("frame") if len(rows) >= 6}
    points, pixels = ([rows[c].to_numpy() for rows in frames.values()] for c in (["X", "Y", "Z"], ["u_left", "v_left"]))
    with pytest.warns(FitWarning, match="ambiguous") as caught:
        fits = vision.estimate_pose(points, pixels, camera)
    truth = pd.read_csv(folder / "poses.csv").set_index("frame").loc[list(frames)]
    true, found = (
        vision.Motion(truth[["rx", "ry", "rz"]].to_numpy(), truth[["tx", "ty", "tz"]].to_numpy()),
        vision.Motion(fits.params["rotation"], fits.params["translation"]),
    )
    assert len(caught) == 1 and len(frames) == 729 and fits.converged.all()
    assert_allclose(np.degrees(np.median(np.linalg.norm((found @ true.inverse()).rotation, axis=1))), 1.391, atol=5e-4)
    shifts = found.translation - true.translation
    assert_allclose(100 * np.median(np.linalg.norm(shifts, axis=1)), 7.28, atol=5e-3)
    assert [n for n, others in zip(frames, fits.alternatives, strict=True) if others and others[0].nats < 3] == [
        1838,
        1884,
    ]
    one = vision.estimate_pose(points[5], pixels[5], camera)
    assert_allclose(one.pose_covariance, fits[5].pose_covariance, rtol=1e-6)
    assert one.status is mapml.Status.CONVERGED and one.rows == len(points[5])


@pytest.mark.parametrize("thickness", [0, 0.05, 1])
@pytest.mark.slow
def test_no_start_from_the_truth_or_from_opencv_finds_a_better_pose(thickness, compilations):
    random, count = np.random.default_rng(0), 20 * int(os.environ.get("MAPML_RANDOM_PROBLEMS", 10))
    points = [random.uniform(-1, 1, (n, 3)) * [1, 1, thickness] for n in random.integers(4, 13, count)]
    rotations = Rotation.random(count, rng=random).as_rotvec()
    places = random.uniform([-1, -1, 3], [1, 1, 20], (count, 3))
    pixels = [random.normal(vision.project(*view, MATRIX)) for view in zip(points, rotations, places, strict=True)]
    fits = quietly(points, pixels, MATRIX)
    assert fits.converged.mean() > 0.99
    for fit, p, seen, rotation, place in zip(fits, points, pixels, rotations, places, strict=True):
        for start in (
            (rotation.reshape(3, 1), place.reshape(3, 1)),
            cv2.solvePnP(p, seen, MATRIX, None, flags=cv2.SOLVEPNP_SQPNP)[1:],
        ):
            refined = cv2.solvePnPRefineLM(p, seen, MATRIX, None, *map(np.copy, start))
            assert squares(p, seen, fit.params["rotation"], fit.params["translation"]) < squares(p, seen, *refined) * (
                1 + 1e-6
            )
    compilations.clear()
    quietly(points[:3], pixels[:3], MATRIX + np.diag([5, 5, 0]))
    assert not compilations


@pytest.mark.parametrize("angle", [0, 1, np.pi - 1e-4])
def test_the_covariance_covers_nine_times_in_ten_at_any_angle_and_origin(angle):
    random, origin = np.random.default_rng(0), np.array([30.0, -40, 10])
    points, rotation = random.uniform(-1, 1, (20, 3)) + origin, angle * np.array([0.6, 0, 0.8])
    place = [0, 0, 6] - vision.rotate(rotation, origin)
    fits = vision.estimate_pose(
        points, random.normal(vision.project(points, rotation, place, MATRIX), 0.05, (1000, 20, 2)), MATRIX
    )
    turn = (Rotation.from_rotvec(fits.params["rotation"]) * Rotation.from_rotvec(rotation).inv()).as_rotvec()
    misses = np.hstack([turn, fits.params["translation"] - place])
    distances = np.vecdot(misses, np.linalg.solve(fits.pose_covariance, misses[..., None])[..., 0])
    assert 0.87 < np.mean(distances < 6 * stats.f.ppf(0.9, 6, 34)) < 0.93
    low, high = fits.interval(0.9)
    assert 0.87 < np.mean((low["translation"] < place) & (place < high["translation"])) < 0.93


@pytest.mark.slow
def test_a_far_square_has_two_poses_as_opencv_finds_and_a_prior_picks_one():
    pixels = np.random.default_rng(0).normal(vision.project(SQUARE, [0.4, 0.1, 0], [0.1, 0, 3], MATRIX), 0.5)
    known = likelihoods.gaussian(0.5)
    with pytest.warns(FitWarning, match="ambiguous"):
        fit = vision.estimate_pose(SQUARE, pixels, MATRIX, known)
    _, rotations, translations, _ = cv2.solvePnPGeneric(SQUARE, pixels, MATRIX, None, flags=cv2.SOLVEPNP_IPPE)
    both = [
        cv2.solvePnPRefineVVS(SQUARE, pixels, MATRIX, None, *pose, (3, 200, 1e-15))
        for pose in zip(rotations, translations, strict=True)
    ]
    both.sort(key=lambda pose: squares(SQUARE, pixels, *pose))
    (other,) = fit.alternatives
    assert fit.converged
    assert_allclose([fit.params["rotation"], other.rotation], [pose[0].ravel() for pose in both], atol=1e-4)
    assert_allclose(other.nats, np.diff([squares(SQUARE, pixels, *pose) for pose in both])[0] / (2 * 0.5**2), atol=1e-5)
    fit = vision.estimate_pose(SQUARE, pixels, MATRIX, known, prior={"rotation": dist.Normal(other.rotation, 0.1)})
    assert_allclose(fit.params["rotation"], other.rotation, atol=1e-4)


@pytest.mark.slow
def test_wrong_matches_and_distortion():
    random, camera = np.random.default_rng(0), (MATRIX, [-0.3, 0.1, 1e-3, 0, 0])
    points, rotations = random.uniform(-1, 1, (24, 3)), Rotation.random(20, rng=random).as_rotvec()
    pixels = random.normal(vision.project(points, rotations[:, None], [0, 0, 4], camera), 0.3)
    pixels[:, :3] = random.uniform(0, 480, (20, 3, 2))
    fits = vision.estimate_pose(points, pixels, camera, likelihoods.student_t())
    assert_allclose(fits.params["translation"], [[0, 0, 4]] * 20, atol=0.02)
    assert_allclose(mapml.predict(fits[3], points[3:]).mean, pixels[3, 3:], atol=1.5)


def test_pixels_without_noise_give_the_exact_pose():
    points = np.random.default_rng(0).uniform(-1, 1, (8, 3))
    fit = vision.estimate_pose(points, vision.project(points, [0.3, -2, 1], [0, 1, 6], MATRIX), MATRIX)
    assert fit.status == mapml.Status.EXACT_FIT and not fit.alternatives
    assert_allclose([fit.params["rotation"], fit.params["translation"]], [[0.3, -2, 1], [0, 1, 6]], atol=1e-10)


@pytest.mark.parametrize(
    ("points", "options", "match"),
    [
        (SQUARE[:3], {}, "3 points, too few"),
        (np.outer(np.arange(4), [1, 2, 3]) + 1e6, {}, "collinear"),
        (SQUARE, {"init": {"rotation": np.zeros(3)}}, "both a rotation and a translation"),
        (SQUARE.T, {}, r"shape \(points, 3\)"),
    ],
)
def test_bad_input_is_named(points, options, match):
    with pytest.raises(InputError, match=match):
        vision.estimate_pose(points, np.arange(2.0 * len(points)).reshape(-1, 2) ** 2, MATRIX, **options)
