"""Predictions from a fit or a posterior."""

from mapml.prediction.predict import Prediction, predict

__all__ = ["Prediction", "predict"]
