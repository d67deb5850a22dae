"""Bridges to ArviZ, scikit-learn and NumPyro. ArviZ and scikit-learn are optional, and imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from mapml.interop.inference_data import to_arviz
from mapml.interop.numpyro_model import to_numpyro

if TYPE_CHECKING:
    from mapml.interop.estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor", "to_arviz", "to_numpyro"]


def __getattr__(name: str) -> Any:
    if name in ("Classifier", "Regressor"):
        return getattr(importlib.import_module("mapml.interop.estimators"), name)
    raise AttributeError(f"module 'mapml.interop' has no attribute {name!r}")
