"""Calibration against Zhang's published camera, OpenCV, and simulated truth."""

import json
import os
import runpy
import sys

import cv2
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT, failing, reference

import mapml
from mapml import InputError, Model, Status, functions, likelihoods, plots, vision

SIZE, CAMERA = (640, 480), {"fx": 800, "fy": 800, "cx": 320, "cy": 240}
BOARD = 0.025 * np.array([(x - 4, y - 2.5, 0) for y in range(6) for x in range(9)])


def views_of(name):
    views = [view for _, view in pd.read_csv(reference(f"calibration/{name}/points.csv")).groupby("view")]
    expected = json.loads(reference(f"calibration/{name}/expected.json").read_text())
    return [v[["X", "Y", "Z"]].to_numpy() for v in views], [v[["u", "v"]].to_numpy() for v in views], expected


def simulated(seed, tilt=0.5, views=5, points=BOARD, camera=CAMERA):
    random = np.random.default_rng(seed)
    heading = random.uniform(0, 2 * np.pi) + 2.4 * np.arange(views)
    rotations = np.stack([tilt * np.cos(heading), tilt * np.sin(heading), random.normal(0, 0.2, views)], axis=1)
    places = random.uniform([-0.04, -0.03, 0.45], [0.04, 0.03, 0.7], (views, 3))
    return random.normal(vision.project(points, rotations[:, None], places[:, None], camera), 0.1)


def test_zhangs_camera_to_its_printed_digits():
    points, pixels, expected = views_of("zhang1998")
    fit, published = vision.calibrate(points, pixels, SIZE, ("k1", "k2"), skew=True), expected["published"]
    names = {"fx": "alpha", "skew": "gamma", "fy": "beta", "cx": "u0", "cy": "v0", "k1": "k1", "k2": "k2"}
    for (ours, theirs), digit in zip(names.items(), [0.01, 1e-5, 0.01, 1e-3, 1e-3, 1e-6, 2e-6], strict=True):
        assert_allclose(fit.params[ours], published[theirs], atol=digit)
        assert_allclose(fit.std_errors[ours], expected["computed_here"]["sd"][theirs], rtol=1e-4)
    assert_allclose(vision.rotation_matrix(fit.params["rotation"]), [v["R"] for v in published["views"]], atol=2e-6)
    assert_allclose(fit.params["translation"], [v["t"] for v in published["views"]], atol=1e-4)
    assert_allclose(fit.rms, expected["computed_here"]["rms"])
    assert fit.message == "Converged." and fit.params["p1"] == fit.std_errors["p1"] == 0


def test_opencvs_estimates_and_errors():
    points, pixels, expected = views_of("opencv_left")
    fit = vision.calibrate([p.astype("f4") for p in points], [p.astype("f4")[:, None] for p in pixels], SIZE)
    expected = expected["fits"]["k1_k2_p1_p2_k3"]
    for name, error in expected["sd"].items():
        assert_allclose(fit.params[name], expected["estimate"][name], atol=1e-3 * error)
        assert_allclose(fit.std_errors[name], error, rtol=1e-4)
    for name, short in {"rotation": "rvec", "translation": "tvec"}.items():
        assert_allclose(fit.params[name], [view[short] for view in expected["views"]], atol=1e-6)
        assert_allclose(fit.std_errors[name], [view[f"{short}_sd"] for view in expected["views"]], rtol=1e-4)
    pose = fit.params["rotation"][3], fit.params["translation"][3]
    seen = vision.project(points[3], *pose, (fit.camera_matrix, fit.dist_coeffs)) + fit.residuals[3]
    assert_allclose(seen, pixels[3], atol=1e-4)


@pytest.mark.slow
def test_corrupted_corners_are_withstood_and_named():
    points, pixels, _ = views_of("zhang1998")
    pixels = np.array(pixels)
    assert_allclose(vision.calibrate(points, pixels, SIZE, ("k1", "k2")).params["fx"], 832.207, atol=1e-3)
    pixels.reshape(-1, 2)[::50] += np.random.default_rng(0).uniform(-50, 50, (26, 2))
    fit = vision.calibrate(points, pixels, SIZE, ("k1", "k2"))
    assert_allclose(fit.params["fx"], 859.69, atol=0.01)
    assert "use likelihood=likelihoods.student_t()" in fit.message
    fit = vision.calibrate(points, pixels, SIZE, ("k1", "k2"), likelihood=likelihoods.student_t())
    assert_allclose(fit.params["fx"], 830.95, atol=0.01)
    assert_array_equal(np.flatnonzero(np.linalg.norm(fit.residuals, axis=-1) > 3), np.arange(0, 1280, 50))
    assert_array_equal(np.sort(fit.outliers @ [256, 1]), np.arange(0, 1280, 50))


@pytest.mark.slow
def test_a_robust_fit_names_one_moved_corner_and_survives_many():
    pixels = simulated(0)
    pixels[2, 17, 0] += 40
    fit = vision.calibrate(BOARD, pixels, SIZE, likelihood=likelihoods.student_t())
    assert abs(fit.params["fx"] - 800) < 8 and "point 17 of view 2" in fit.message
    assert_array_equal(fit.outliers, [[2, 17]])
    assert len(plots.calibration_residuals(fit).collections[1].get_offsets()) == 1
    for seed in range(int(os.environ.get("MAPML_RANDOM_PROBLEMS", 4))):
        pixels, random = simulated(seed), np.random.default_rng(seed)
        wrong = random.random(pixels.shape[:2]) < 0.1
        pixels[wrong] = random.uniform(0, SIZE, (wrong.sum(), 2))
        fit = vision.calibrate(BOARD, pixels, SIZE, likelihood=likelihoods.student_t())
        assert fit.converged and abs(fit.params["fx"] - 800) < 4 * fit.std_errors["fx"] < 40
    plt.close("all")


@pytest.mark.parametrize("seed", range(int(os.environ.get("MAPML_RANDOM_PROBLEMS", 4))))
def test_a_board_that_faces_the_camera_gives_no_focal_length(seed):
    fit = failing(vision.calibrate, Status.NOT_IDENTIFIED, "Tilt the board", BOARD, simulated(seed, tilt=0), SIZE)
    assert fit.std_errors["fx"] == np.inf and fit.rms < 0.16


def test_one_tilt_is_not_enough_either():
    pixels = np.random.default_rng(0).normal(simulated(0)[0], 0.1, (5, 54, 2))
    failing(vision.calibrate, Status.NOT_IDENTIFIED, "in different directions", BOARD, pixels, SIZE)


@pytest.mark.slow
def test_intervals_cover_nine_times_in_ten():
    intervals = [vision.calibrate(BOARD, simulated(seed), SIZE).interval(0.9) for seed in range(300)]
    assert 0.86 < np.mean([low["fx"] < 800 < high["fx"] for low, high in intervals]) < 0.94


@pytest.mark.parametrize(("focal", "k1"), [(300, -0.25), (800, 0.2), (4000, 0)])
def test_a_solid_target_far_from_the_origin_needs_no_guess(focal, k1):
    solid = np.random.default_rng(1).uniform(-0.1, 0.1, (54, 3)) * 800 / focal * [1, 1, 0.6]
    pixels = simulated(0, points=solid, camera=CAMERA | {"fx": focal, "fy": focal, "k1": k1})
    near, far = (vision.calibrate(solid + origin, pixels, SIZE) for origin in (0, [5e5, 4e6, 100]))
    assert near.converged and abs(near.params["fx"] - focal) < 4 * near.std_errors["fx"]
    assert_allclose(
        [far.params["fx"], far.std_errors["fx"], far.rms],
        [near.params["fx"], near.std_errors["fx"], near.rms],
        rtol=1e-4,
    )


@pytest.mark.slow
def test_hundreds_of_unequal_views_have_errors_that_match_opencv():
    pixels = [seen[: 20 + view % 35].astype("f4") for view, seen in enumerate(simulated(0, views=170))]
    points = [BOARD[: len(seen)].astype("f4") for seen in pixels]
    fit = vision.calibrate(points, pixels, SIZE, fixed={"k3": 0})
    rms, matrix, *_, errors, pose_errors, _ = cv2.calibrateCameraExtended(
        points, pixels, SIZE, None, None, flags=cv2.CALIB_FIX_K3
    )
    assert fit.converged and fit.covariance is None
    with pytest.warns(mapml.FitWarning, match="Pareto k"):  # Slight bends add up over a thousand dimensions.
        posterior = mapml.fit_laplace(*vision.calibration_model(points, pixels, SIZE, fixed={"k3": 0}), draws=400)
    assert_allclose(posterior.std["fx"], fit.std_errors["fx"], rtol=0.15)
    assert_allclose([fit.rms, *fit.camera_matrix.flat], [rms, *matrix.flat], rtol=1e-6)
    assert_allclose([fit.std_errors[name] for name in ("fx", "fy", "cx", "cy", "k1")], errors.ravel()[:5], rtol=1e-3)
    assert_allclose(
        np.hstack([fit.std_errors["rotation"], fit.std_errors["translation"]]).ravel(), pose_errors.ravel(), rtol=1e-3
    )


@pytest.mark.slow
def test_the_example_and_the_uncertainty_that_it_draws(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["example", "--output", str(tmp_path)])
    names = runpy.run_path(str(ROOT / "examples" / "calibrate_camera.py"))
    (ml, best), posterior = names["fits"].values(), names["posterior"]
    assert "simulated" in capsys.readouterr().out and best.std_errors["k3"] < ml.std_errors["k3"] / 10
    assert_allclose(posterior.std["fx"], best.std_errors["fx"], rtol=0.05)
    # In the middle of the image only the principal point matters.
    middle = names["panels"][2].collections[0].get_array().reshape(49, 65)[24, 32]
    assert_allclose(middle, np.hypot(best.std_errors["cx"], best.std_errors["cy"]), rtol=0.02)
    plt.close("all")


@pytest.mark.slow
def test_any_grouped_function_equals_the_same_function_written_out():
    random = np.random.default_rng(0)
    x = {"patient": random.integers(12, size=80), "time": random.normal(size=80)}
    y = random.poisson(np.exp(1 + 0.5 * x["time"] + random.normal(0, 0.5, 12)[x["patient"]]))
    prior = {"level": lambda p: dist.Normal(p["centre"], 0.5).expand([12]), "centre": dist.Normal(0, 3)}
    function = functions.grouped(lambda p, x: p["level"] + p["slope"] * x["time"], "patient", ["level"])
    model = Model(function, likelihoods.poisson(), prior, init={"slope": 0.0})
    plain = model.replace(function=lambda p, x: p["level"][x["patient"]] + p["slope"] * x["time"])
    fit, expected = mapml.fit_map(model, x, y), mapml.fit_map(plain, x, y)
    assert_allclose(fit.params["level"], expected.params["level"], atol=1e-8)
    assert_allclose(fit.covariance, expected.covariance, atol=1e-7)
    draws = mapml.sample_posterior(model, x, y, chains=2)
    assert_allclose(draws.std["slope"], fit.std_errors["slope"], rtol=0.1)
    with pytest.raises(InputError, match="has 12 at row"):
        mapml.fit_map(model, x | {"patient": x["patient"] + 1}, y)


@pytest.mark.parametrize(
    ("points", "pixels", "options", "match"),
    [
        (BOARD[:3], simulated(0)[:, :3], {}, "view 0 there are 3 points"),
        (BOARD[:9], simulated(0)[:, :9], {}, "collinear"),
        (BOARD, simulated(0)[:, :50], {}, "54 points but 50 pixels"),
        ([BOARD] * 4, simulated(0), {}, "4 views, but pixels has 5"),
        (BOARD[[0, 1, 9, 10]], simulated(0)[:2, [0, 1, 9, 10]], {}, "too few for"),
        (BOARD, np.where(np.arange(54)[:, None] == 7, np.nan, simulated(0)), {}, r"pixels\[0\] has NaN at row 7"),
        (BOARD, simulated(0), {"image_size": (480, 640)}, r"\(width, height\)"),
        (BOARD, simulated(0), {"distortion": ["k4"]}, "k4"),
        (BOARD, simulated(0), {"fixed": {"fz": 1}}, "fz"),
    ],
)
def test_bad_input_is_named(points, pixels, options, match):
    with pytest.raises(InputError, match=match):
        vision.calibrate(points, pixels, **{"image_size": SIZE} | options)
