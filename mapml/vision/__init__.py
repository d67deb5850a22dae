"""Cameras and poses, on the same objective and estimators as every other model. Conventions are OpenCV's."""

from mapml.vision.calibration import Calibration, calibrate, calibration_model
from mapml.vision.cameras import project
from mapml.vision.poses import Pose, estimate_pose
from mapml.vision.rotations import Motion, rotate, rotation_matrix, rotation_vector

__all__ = [
    "Calibration",
    "Motion",
    "Pose",
    "calibrate",
    "calibration_model",
    "estimate_pose",
    "project",
    "rotate",
    "rotation_matrix",
    "rotation_vector",
]
