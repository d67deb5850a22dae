"""`tune_prior`: the scale of a prior, chosen by the data."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mapml.data import Data, prepare
from mapml.errors import FitWarning, InputError, listing
from mapml.estimation.assembly import assemble
from mapml.estimation.fitting import fit_map
from mapml.estimation.modes import Options, find_mode
from mapml.model import Model
from mapml.objective.distributions import unwrapped
from mapml.objective.parameters import gather
from mapml.objective.posing import pose
from mapml.posterior.frame import at_mode
from mapml.results.fit import Fit
from mapml.results.form import flatten
from mapml.selection.evidence import best_prior_scale, is_structured
from mapml.selection.members import Gathering, crew
from mapml.selection.paths import can_share_rows, fit_path
from mapml.selection.scales import checked_scales, scales_of, with_scale
from mapml.selection.validation import validate
from mapml.status import Status

_STRIDE = 10**0.5
_STRIDES_AT_ONCE = 4
_MOST_DECADES = 30  # each way from the scale that the model has
_LEVEL = 1e-2  # nats; scores this close are not told apart

# Each takes some scales.
type Path = Callable[[np.ndarray], Fit]
type Scores = Callable[[np.ndarray], tuple[np.ndarray, list[str | None]]]  # in nats, with any failure's message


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
    path: Path
    scores: Scores
    options = {"weights": weights, "key": key, "dtype": dtype}
    if by == "evidence" and is_structured(model, x, y):
        if scales is not None:
            raise InputError("The evidence of a network or a large model is maximised directly; leave scales out.")
        return best_prior_scale(model, x, y, name, progress=progress, **options, **laplace_options)
    if laplace_options:
        raise InputError(
            f"{listing(laplace_options)} would go unused: only a large model's evidence takes more options."
        )
    with crew("tune_prior", None, dtype, False):
        bound, rows = prepare(model, x, y, weights)
        if by == "evidence":
            evidence = _Evidence(bound, rows, name, dtype, progress)
            path, scores = evidence.path, evidence.scores
        else:
            folds = list(folds) if hasattr(folds, "__next__") else folds
            path = functools.partial(fit_path, model, x, y, name, std_errors=False, progress=False, **options)
            scores = functools.partial(_held_out, model, (x, y, weights), name, folds, key, dtype, progress)
        grid = _span(bound, rows, name, path) if scales is None else np.sort(checked_scales(scales).ravel())
        values, failures = scores(grid)
        best = int(np.argmax(values))
        scale, failure = grid[best], failures[best]
        if scales is None and 0 < best < len(grid) - 1:
            scale, failure = _refined(scores, grid[best - 1 : best + 2], values[best - 1 : best + 2], by == "evidence")
    if note := failure or _at_an_end(name, grid, values, scales is not None or by == "evidence"):
        warnings.warn(note, FitWarning, stacklevel=2)
    return with_scale(model, name, scale)


def _held_out(
    model: Model, data: tuple[Any, ...], name: str, folds: Any, key: Any, dtype: Any, progress: Any, scales: np.ndarray
) -> tuple[np.ndarray, list[str | None]]:
    models = {float(scale): with_scale(model, name, scale) for scale in scales}
    found = validate(models, data, folds, fit_map, key, dtype, progress)
    totals = [found.mean[scale] * len(found.log_density[scale]) for scale in scales]
    return np.nan_to_num(totals, nan=-np.inf), [None if found.converged[s] else found.message for s in scales]


class _Trial(NamedTuple):
    fit: Fit
    score: float
    failure: str | None


class _Evidence:
    """Up to a constant, which is how flat priors on other parameters drop out. No scale is fitted twice."""

    def __init__(self, model: Model, rows: Data, name: str, dtype: Any, progress: bool | None) -> None:
        self._shared, self._rows, self._name = pose(model, rows, with_prior=True), rows, name
        if self._shared.kinks.slots:
            raise InputError('A prior with a kink has no Laplace approximation to the evidence. Use by="cv".')
        self._crew = functools.partial(crew, "tune_prior", dtype=dtype, progress=progress)
        self._found: dict[float, _Trial] = {}

    def path(self, scales: np.ndarray) -> Fit:
        found = Gathering(len(scales))
        for index, trial in enumerate(self._trials(scales)):
            found.put(index, trial.fit)
        return found.stacked()

    def scores(self, scales: np.ndarray) -> tuple[np.ndarray, list[str | None]]:
        _, values, failures = zip(*self._trials(scales), strict=True)
        return np.array(values), list(failures)

    def _trials(self, scales: np.ndarray) -> list[_Trial]:
        new = [scale for scale in scales if scale not in self._found]
        with self._crew(len(new)) as workers:
            self._found.update(zip(new, workers.map(self._trial, new, counted=True), strict=True))
        return [self._found[scale] for scale in scales]

    def _trial(self, scale: float) -> _Trial:
        shared, model = self._shared, with_scale(self._shared.model, self._name, scale)
        if can_share_rows(model):
            problem = shared.with_priors(shared.priors_of(model)).over_coordinates()
        else:
            problem = pose(model, self._rows, with_prior=True).over_coordinates()
        mode, steps, _ = find_mode(problem, Options(progress=False))[0]
        fit = assemble(problem, mode._replace(axes=None), steps, std_errors=False)[0]
        if mode.status == Status.CONVERGED:
            return _Trial(fit, float(at_mode(problem, mode).log_volume(problem.free) - mode.value), None)
        status = Status(mode.status).name
        return _Trial(fit, -np.inf, f"The posterior has no single mode at any scale tried ({status}), so no evidence.")


def _span(model: Model, rows: Data, name: str, path: Path) -> np.ndarray:
    """Scales from where the prior overrules the data to where it leaves them alone, whatever the units."""
    own = float(np.exp(np.mean([np.log(scale).mean() for scale in scales_of(model.prior[name])])))
    centre = _centre(model, rows, name)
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
            fits = path(scales)
            offsets = flatten({name: fits.params[name]}, 1) - centre
            tried |= dict(zip(scales, zip(fits.log_likelihood, offsets, strict=True), strict=True))
            sound.update(scales[fits.converged])
            if is_end(scales[-1], scales[-2], way) or (way > 0 and not fits.converged[-2:].any()):
                break
    grid = np.array([scale for scale in sorted(tried) if scale < 1.1 * _STRIDE * max(sound, default=own)])
    # Of each level stretch at an end, one scale is enough.
    low = next((i for i in range(len(grid) - 1) if not is_end(grid[i], grid[i + 1], -1)), 0)
    high = next((i for i in range(len(grid) - 1, 0, -1) if not is_end(grid[i], grid[i - 1], 1)), len(grid) - 1)
    return grid[max(low - 1, 0) : max(high, low) + 2]


def _centre(model: Model, rows: Data, name: str) -> np.ndarray:
    """What the entries of `name` shrink towards."""
    leaves = [leaf for leaf in gather(model, rows)[1] if leaf.path[0] == name]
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
