"""`tune_prior`: the scale of a prior, chosen by the data."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from mapml.data import prepare
from mapml.errors import FitWarning, InputError, listing
from mapml.estimation.fitting import fit_map
from mapml.estimation.modes import Options, find_mode
from mapml.model import Model
from mapml.objective.distributions import unwrapped
from mapml.objective.parameters import gather
from mapml.objective.problem import pose
from mapml.posterior.evidence import best_prior_scale, is_structured
from mapml.posterior.frame import at_mode
from mapml.results.form import flatten
from mapml.selection.members import crew
from mapml.selection.paths import can_share_rows, fit_path
from mapml.selection.scales import checked_scales, scales_of, with_scale
from mapml.selection.validation import validate
from mapml.status import Status

_STRIDE = 10**0.5
_STRIDES_AT_ONCE = 4
_MOST_DECADES = 30  # each way from the scale that the model has
_LEVEL = 1e-2  # nats; scores this close are not told apart


def tune_prior(
    model: Model,
    x: Any,
    y: Any,
    name: str,
    by: str = "evidence",
    *,
    scales: Any = None,
    folds: Any = 5,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    **laplace_options: Any,
) -> Model:
    """The model, with the best scale for its prior on `name`.

    Args:
        by: "evidence" maximises the marginal likelihood, in Laplace's approximation, which is exact for a linear
            function with known Gaussian noise. Other parameters may have flat priors. "cv" maximises the held-out
            log density of the MAP fit, over `folds` as in `cross_validate`, and suits a lasso too.
        scales: the only ones to try. By default the search covers every scale that makes a difference.
        laplace_options: for the evidence of a network, or of over 1,000 parameters: those of `fit_laplace`.

    A `FitWarning` says if the best scale is the smallest or largest tried, as when the data show no sign of `name`.

    >>> import numpyro.distributions as dist
    >>> from mapml import Model, functions, likelihoods
    >>> ridge = Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Normal(0, 1)})
    >>> print(tune_prior(ridge, [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], "coef").prior["coef"].scale.round(3))
    0.735
    """
    if by not in ("evidence", "cv"):
        raise InputError(f'by must be "evidence" or "cv", not {by!r}.')
    with_scale(model, name, 1.0)
    options = {"weights": weights, "key": key, "dtype": dtype}
    if by == "evidence" and is_structured(model, x, y):
        if scales is not None:
            raise InputError("The evidence of a network or a large model is maximised directly; leave scales out.")
        return best_prior_scale(model, x, y, name, progress=progress, **options, **laplace_options)
    if laplace_options:
        raise InputError(
            f"{listing(laplace_options)} would go unused: only a large model's evidence takes more options."
        )
    if by == "evidence":
        scores = _evidence(model, (x, y, weights), name, dtype, progress)
    else:
        folds = list(folds) if hasattr(folds, "__next__") else folds
        scores = functools.partial(_held_out, model, (x, y, weights), name, folds, key, dtype, progress)
    with crew("tune_prior", None, dtype, False):
        grid = _span(model, x, y, name, options) if scales is None else np.sort(checked_scales(scales).ravel())
        values, failures = scores(grid)
        best = int(np.argmax(values))
        scale, failure = grid[best], failures[best]
        if scales is None and 0 < best < len(grid) - 1:
            scale, failure = _refined(scores, grid[best - 1 : best + 2], values[best - 1 : best + 2], by == "evidence")
    if note := failure or _at_an_end(name, grid, values, scales is not None or by == "evidence"):
        warnings.warn(note, FitWarning, stacklevel=2)
    return with_scale(model, name, scale)


Scores = Callable[[np.ndarray], tuple[np.ndarray, list[str | None]]]  # in nats, with any failure's message


def _held_out(
    model: Model, data: tuple[Any, ...], name: str, folds: Any, key: Any, dtype: Any, progress: Any, scales: np.ndarray
) -> tuple[np.ndarray, list[str | None]]:
    models = {float(scale): with_scale(model, name, scale) for scale in scales}
    found = validate(models, data, folds, fit_map, key, dtype, progress)
    totals = [found.mean[scale] * len(found.log_density[scale]) for scale in scales]
    return np.nan_to_num(totals, nan=-np.inf), [None if found.converged[s] else found.message for s in scales]


def _evidence(model: Model, data: tuple[Any, ...], name: str, dtype: Any, progress: bool | None) -> Scores:
    """Up to a constant, which is how flat priors on other parameters drop out."""
    with crew("tune_prior", None, dtype, False):
        bound, rows = prepare(model, *data)
        shared = pose(bound, rows, with_prior=True)
    if shared.kinks.slots:
        raise InputError('A prior with a kink has no Laplace approximation to the evidence. Use by="cv".')

    def score(scale: float) -> tuple[float, str | None]:
        scaled = with_scale(bound, name, scale)
        problem = (
            shared.with_priors(shared.priors_of(scaled))
            if can_share_rows(model)
            else pose(scaled, rows, with_prior=True)
        )
        mode = find_mode(problem := problem.over_coordinates(), Options(progress=False))[0].outcome
        if mode.status != Status.CONVERGED:
            return (
                -np.inf,
                f"The posterior has no single mode at any scale tried ({Status(mode.status).name}), so no evidence.",
            )
        return float(at_mode(problem, mode).log_volume(problem.free) - mode.value), None

    def scores(scales: np.ndarray) -> tuple[np.ndarray, list[str | None]]:
        with crew("tune_prior", len(scales), dtype, progress) as workers:
            values, failures = zip(*workers.map(score, list(scales), counted=True), strict=True)
        return np.array(values), list(failures)

    return scores


def _span(model: Model, x: Any, y: Any, name: str, options: dict[str, Any]) -> np.ndarray:
    """Scales from where the prior overrules the data to where it leaves them alone, whatever the units."""
    own = float(np.exp(np.mean([np.log(scale).mean() for scale in scales_of(model.prior[name])])))
    centre = _centre(model, x, y, name)
    tried: dict[float, tuple[float, np.ndarray]] = {}
    sound: set[float] = set()

    def is_end(scale: float, previous: float, way: int) -> bool:
        (likelihood, values), (old_likelihood, old_values) = tried[scale], tried[previous]
        is_level = abs(likelihood - old_likelihood) < _LEVEL
        # Under a tight prior the values still grow with its scale, or are zero. Under a loose one they stay.
        stays = values.any() and np.allclose(values, old_values, rtol=0.05, atol=0)
        return bool(is_level and (stays and abs(values).max() < scale if way > 0 else not stays))

    for way in (1, -1):
        for first in range(0, 2 * _MOST_DECADES, _STRIDES_AT_ONCE):
            scales = own * _STRIDE ** (way * np.arange(first, first + _STRIDES_AT_ONCE + 1.0))
            path = fit_path(model, x, y, name, scales, std_errors=False, progress=False, **options)
            offsets = flatten({name: path.params[name]}, 1) - centre
            tried |= dict(zip(scales, zip(path.log_likelihood, offsets, strict=True), strict=True))
            sound.update(scales[path.converged])
            if is_end(scales[-1], scales[-2], way) or (way > 0 and not path.converged[-2:].any()):
                break
    grid = np.array([scale for scale in sorted(tried) if scale < 1.1 * _STRIDE * max(sound, default=own)])
    # Of each level stretch at an end, one scale is enough.
    low = next((i for i in range(len(grid) - 1) if not is_end(grid[i], grid[i + 1], -1)), 0)
    high = next((i for i in range(len(grid) - 1, 0, -1) if not is_end(grid[i], grid[i - 1], 1)), len(grid) - 1)
    return grid[max(low - 1, 0) : max(high, low) + 2]


def _centre(model: Model, x: Any, y: Any, name: str) -> np.ndarray:
    """What the entries of `name` shrink towards."""
    leaves = [leaf for leaf in gather(*prepare(model, x, y))[1] if leaf.path[0] == name]
    priors = [getattr(unwrapped(leaf.prior), "base_dist", unwrapped(leaf.prior)) for leaf in leaves]
    return flatten({name: [getattr(p, "loc", 0) + 0 * leaf.start for p, leaf in zip(priors, leaves, strict=True)]})


def _refined(scores: Scores, scales: np.ndarray, values: np.ndarray, is_cheap: bool) -> tuple[float, str | None]:
    """The best scale between the ends of three, of which the middle is highest."""
    from scipy.optimize import minimize_scalar  # slow to import

    if is_cheap:
        bounds = np.log(scales[[0, 2]])
        found = minimize_scalar(lambda t: -scores(np.exp([t]))[0][0], bounds=bounds, options={"xatol": 1e-4})
        return float(np.exp(found.x)) if -found.fun >= values[1] else scales[1], None
    finer = np.geomspace(scales[0], scales[2], 9)[1:-1]
    values, failures = scores(finer)
    return finer[np.argmax(values)], failures[np.argmax(values)]


def _at_an_end(name: str, grid: np.ndarray, values: np.ndarray, top_matters: bool) -> str | None:
    if len(grid) > 1 and values[0] >= values.max() - _LEVEL:
        return (
            f"The smallest scale tried, {grid[0]:.3g}, is as good as any, so the data may show no sign of {name!r}. "
            "Leave it out of the model, or try smaller scales."
        )
    if len(grid) > 1 and top_matters and values[-1] >= values.max():
        return f"The largest scale tried for {name!r}, {grid[-1]:.3g}, is the best. Try larger scales."
    return None
