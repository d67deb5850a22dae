"""One model, three answers: maximum likelihood, MAP and the full posterior."""

from mapml import functions, likelihoods, metrics
from mapml.densities import init_params, log_likelihood, log_posterior, log_prior, simulate
from mapml.errors import FitWarning, InputError
from mapml.estimation.fitting import fit_map, fit_ml
from mapml.model import Model
from mapml.posterior.laplace import fit_laplace
from mapml.posterior.sampling import sample_posterior
from mapml.prediction import Prediction, predict
from mapml.results.fit import Fit
from mapml.results.posterior import Posterior
from mapml.status import Status

__all__ = [
    "Fit",
    "FitWarning",
    "InputError",
    "Model",
    "Posterior",
    "Prediction",
    "Status",
    "fit_laplace",
    "fit_map",
    "fit_ml",
    "functions",
    "init_params",
    "likelihoods",
    "log_likelihood",
    "log_posterior",
    "log_prior",
    "metrics",
    "predict",
    "sample_posterior",
    "simulate",
]
