"""Fits a problem with mapml, and says how the answer compares with the reference's."""

import enum
import warnings

import numpy as np

import mapml
from sweep import reference
from sweep.families import KNOWN_SIGMA
from sweep.problems import LINES

_NATS_PER_PARAMETER = 5e-5
_ERRORS_WITHIN = 0.03
_DIFFERENCES = (1e-3, 1e-7, 1e-5, 0.05, 1e-9)  # Finer for a posterior far from Gaussian, coarser for one near rounding.


class Verdict(enum.Enum):
    RIGHT = "converged, and right"
    LESSER_MODE = "converged to a true mode, though another is higher"
    RIGHTLY_FLAGGED = "flagged, and the reference finds no isolated mode either"
    WRONGLY_FLAGGED = "flagged or refused, though the reference finds a mode"
    WRONG = "converged, and wrong"
    CRASH = "crashed with anything but InputError"


def fitted(problem):
    estimator = mapml.fit_map if problem.structure.is_map else mapml.fit_ml
    with warnings.catch_warnings(action="ignore", category=mapml.FitWarning):
        return estimator(problem.model, problem.x, problem.y, weights=problem.weights)


def judge(problem):
    """The verdict, and a few words on its grounds."""
    try:
        fit = fitted(problem)
    except mapml.InputError as error:
        fit, words = None, str(error)
    except Exception as error:
        return Verdict.CRASH, repr(error)
    objective = reference.Objective(problem)
    with np.errstate(all="ignore"):
        if fit is not None and fit.converged:
            return _of_claim(objective, fit)
        is_sound = not _fault(objective) and (not problem.noise or any(_modes(objective)))
    return Verdict.WRONGLY_FLAGGED if is_sound else Verdict.RIGHTLY_FLAGGED, words if fit is None else fit.message


def _fault(objective):
    """What shows, without any search, that there is no unique optimum."""
    if objective.problem.is_redundant and objective.structure.prior == "flat":
        return "the columns are redundant"
    return "the rows are separated" if reference.is_separated(objective) else None


def _modes(objective):
    return filter(None, (_descend(objective, start) for start in objective.starts()))


def _descend(objective, *start_and_difference):
    """Redundant columns leave a level line, unless corners stop it both ways. Only rounding tilts it."""
    mode = reference.descend(objective, *start_and_difference)
    has_corners = objective.structure.prior in ("Uniform", "Laplace")
    is_level = mode and objective.problem.is_redundant and has_corners and reference.is_tied(objective, mode)
    return None if is_level else mode


def _of_claim(objective, fit):
    params = _joined(fit.params)
    at = objective.vector(params)
    if not np.isfinite(at).all():
        return Verdict.WRONG, f"the parameters are {params}"
    if fault := _fault(objective):
        return Verdict.WRONG, fault
    if fit.status == mapml.Status.EXACT_FIT or not objective.problem.noise:
        terms = objective.problem.outputs(abs(params["coef"]).reshape(-1, 1), abs(params["intercept"]).reshape(1))
        missed = abs(objective.misses(at))[objective.weights > 0].max() / abs(terms).max()
        return Verdict.RIGHT if missed < 1e-12 else Verdict.WRONG, f"an exact fit, to {missed:.1e}"
    # No answer in float64 can be nearer than its own rounding allows.
    if objective.value(objective.inside(at)) > objective.value(at) + 1e-3:
        return Verdict.WRONG, "it is out of bounds"
    value = objective.value(at := objective.inside(at))
    rounding = objective.rounding(at, 100 * np.finfo(float).eps)
    if (
        not abs(off := fit.log_likelihood - objective.log_likelihood(at))
        < 1e-3 + 1e-8 * abs(value) + rounding + rounding**0.5
    ):
        return Verdict.WRONG, f"the log likelihood is off by {off:.2g}"
    for difference in _DIFFERENCES:
        mode = _descend(objective, at, difference)
        if not (fault := _mismatch(objective, fit, mode, value - rounding)):
            break
    else:
        return Verdict.WRONG, fault
    if not _is_convex(objective.structure):
        behind = max((mode.value - rival.value for rival in _modes(objective)), default=0)
        if behind > 0.01 + rounding:
            return Verdict.LESSER_MODE, f"by {behind:.3g} nats"
    return Verdict.RIGHT, ""


def _mismatch(objective, fit, mode, value):
    if mode is None:
        return "there is no isolated mode here"
    if value - mode.value > _NATS_PER_PARAMETER * len(mode.at):
        return f"{value - mode.value:.2g} nats short"
    errors = _joined(fit.std_errors)
    of_logs = [errors[name] / fit.params[name] for name in objective.family.own]
    errors = np.concatenate([errors["coef"].ravel(), errors["intercept"].ravel(), of_logs])
    ratios = np.where(mode.held, np.where(np.isnan(errors), 1, np.inf), errors / mode.errors)
    return None if (abs(ratios - 1) < _ERRORS_WITHIN).all() else f"the errors are off by factors of {ratios.round(3)}"


def _is_convex(structure):
    has_no_scale = structure.likelihood in (KNOWN_SIGMA, "bernoulli", "categorical", "poisson")
    return has_no_scale and structure.function in LINES and structure.prior != "Cauchy"


def _joined(params):
    if "curve" in params:
        return params | {"coef": np.concatenate([params["curve"]["coef"], params["line"]["coef"]])}
    return params
