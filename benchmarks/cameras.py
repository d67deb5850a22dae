"""Workloads for calibration and pose. Only the starry night frames are real, and they are left out if absent."""

import json
import warnings
from pathlib import Path

import cv2
import numpy as np
from harness import Workload

import mapml
from mapml import vision

STARRY_NIGHT = Path(__file__).resolve().parents[2] / "shared" / "data" / "pose" / "starry_night"
CAMERA = {"fx": 800, "fy": 805, "cx": 325, "cy": 236, "k1": -0.2, "k2": 0.1, "p1": 1e-3, "p2": -5e-4}
BOARD = np.float32([(x, y, 0) for y in range(6) for x in range(9)]) * np.float32(0.025)


def board_views(count, random):
    rotations = random.normal(0, [0.3, 0.3, 0.5], (count, 1, 3))
    places = random.uniform([-0.05, -0.04, 0.4], [0.05, 0.04, 0.7], (count, 1, 3))
    pixels = vision.project(BOARD - BOARD.mean(axis=0), rotations, places, CAMERA)
    return np.float32(pixels + random.normal(0, 0.2, pixels.shape))  # OpenCV calibrates from float32 only


def profiled(points, pixels, rotations, translations, camera):
    """Minus the log likelihood of each view at its best noise, up to a constant."""
    views = zip(points, pixels, rotations, translations, strict=True)
    return np.array([((seen - vision.project(p, r, t, camera)) ** 2).sum() for p, seen, r, t in views])


def calibration(count):
    def ours(pixels):
        fit = vision.calibrate(BOARD, pixels, (640, 480))
        assert fit.converged and fit.std_errors["fx"] > 0
        return fit.params["rotation"], fit.params["translation"], fit

    def by_opencv(function):
        def run(pixels):
            _, matrix, distortion, rotations, translations, *_ = function(
                [BOARD] * count, list(pixels), (640, 480), None, None
            )
            return rotations, translations, (matrix, distortion)

        return run

    def objective(answer, pixels):
        return pixels.size / 2 * np.log(profiled([BOARD] * count, pixels, *answer).sum())

    contestants = {
        "mapml": ours,
        "calibrateCameraExtended": by_opencv(cv2.calibrateCameraExtended),
        "calibrateCamera (no errors)": by_opencv(cv2.calibrateCamera),
    }
    name = f"calibration, {count:,} views x 54 points"
    return Workload(name, lambda random: (board_views(count, random),), contestants, objective, 1e-3)


def poses(name, frames, matrix):
    """`frames(random)` gives all points, all pixels, and where each frame after the first begins."""

    def by_frame(method):
        lists = []

        def run(points, pixels, firsts):
            if not lists:
                lists.extend([np.split(points, firsts), np.split(pixels, firsts)])
            return method(*lists)

        return run

    def ours(points, pixels):
        with warnings.catch_warnings(action="ignore", category=mapml.FitWarning):
            fit = vision.estimate_pose(points, pixels, matrix)
        assert np.isfinite(fit.pose_covariance).all()
        return fit.params["rotation"], fit.params["translation"]

    def by_opencv(refine):
        def loop(points, pixels):
            found = [
                refine(p, seen, matrix, None, *cv2.solvePnP(p, seen, matrix, None, flags=cv2.SOLVEPNP_SQPNP)[1:])
                for p, seen in zip(points, pixels, strict=True)
            ]
            return list(zip(*found, strict=True))

        return by_frame(loop)

    def objective(answer, points, pixels, firsts):
        views = np.split(points, firsts), np.split(pixels, firsts)
        return np.mean([len(view) for view in views[0]] * np.log(profiled(*views, *answer, matrix)))

    contestants = {
        "mapml": by_frame(ours),
        "solvePnP, RefineLM (no errors)": by_opencv(cv2.solvePnPRefineLM),
        "solvePnP, RefineVVS (no errors)": by_opencv(cv2.solvePnPRefineVVS),
    }
    return Workload(name, frames, contestants, objective, 5e-5 * 7)


def starry_night():
    camera = json.loads((STARRY_NIGHT / "camera.json").read_text())
    table = np.loadtxt(STARRY_NIGHT / "observations.csv", delimiter=",", skiprows=1, usecols=range(7))
    table = table[np.bincount(frame := table[:, 0].astype(int))[frame] >= 6]
    data = table[:, 2:5].copy(), table[:, 5:].copy(), np.flatnonzero(np.diff(table[:, 0])) + 1
    matrix = np.array([[camera["fu"], 0, camera["cu"]], [0, camera["fv"], camera["cv"]], [0, 0, 1]])
    return poses("pose, 729 starry night frames", lambda random: data, matrix)


def clouds(count, size):
    matrix = np.array([[800.0, 0, 320], [0, 800, 240], [0, 0, 1]])

    def frames(random):
        points = random.uniform(-1, 1, (count, size, 3))
        pixels = vision.project(points, random.normal(size=(count, 1, 3)), [0, 0, 6], matrix)
        return points.reshape(-1, 3), random.normal(pixels).reshape(-1, 2), size * np.arange(1, count)

    return poses(f"pose, {count:,} x {size} points", frames, matrix)


WORKLOADS = [
    calibration(200),
    *([starry_night()] if STARRY_NIGHT.exists() else []),
    calibration(12),
    clouds(5000, 20),
    clouds(1, 20),
]
