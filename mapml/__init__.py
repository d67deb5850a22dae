"""One model, three answers: maximum likelihood, MAP and the full posterior."""

import importlib
from types import ModuleType

from mapml import functions, likelihoods, metrics, neighbors, vision
from mapml.densities import init_params, log_likelihood, log_posterior, log_prior, simulate
from mapml.devices import shard_rows
from mapml.errors import FitWarning, InputError
from mapml.estimation.fitting import fit_map, fit_ml
from mapml.model import Model
from mapml.posterior.laplace import fit_laplace
from mapml.posterior.sampling import sample_posterior
from mapml.prediction import Prediction, predict
from mapml.results.fit import Fit
from mapml.results.posterior import Posterior
from mapml.saving import load, save
from mapml.selection.batches import fit_batch
from mapml.selection.comparison import Comparison, compare
from mapml.selection.paths import fit_path
from mapml.selection.resampling import bootstrap
from mapml.selection.tuning import tune_prior
from mapml.selection.validation import Validation, cross_validate
from mapml.status import Status

__all__ = [
    "Comparison",
    "Fit",
    "FitWarning",
    "InputError",
    "Model",
    "Posterior",
    "Prediction",
    "Status",
    "Validation",
    "bootstrap",
    "compare",
    "cross_validate",
    "fit_batch",
    "fit_laplace",
    "fit_map",
    "fit_ml",
    "fit_path",
    "functions",
    "init_params",
    "likelihoods",
    "load",
    "log_likelihood",
    "log_posterior",
    "log_prior",
    "metrics",
    "neighbors",
    "predict",
    "sample_posterior",
    "save",
    "shard_rows",
    "simulate",
    "tune_prior",
    "vision",
]
_ON_DEMAND = ("interop", "plots")  # What these need is slow to import, so they wait until they are wanted.


def __getattr__(name: str) -> ModuleType:
    if name in _ON_DEMAND:
        return importlib.import_module(f"mapml.{name}")
    raise AttributeError(f"module 'mapml' has no attribute {name!r}")
