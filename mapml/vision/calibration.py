"""`calibrate`, and the model behind it."""

import dataclasses
import warnings
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from mapml.arrays import Array, Params, precision
from mapml.data import prepare
from mapml.errors import FitWarning, InputError, listing, suggestion
from mapml.estimation import uncertainty
from mapml.estimation.assembly import assemble
from mapml.estimation.modes import Options, describe, find_mode
from mapml.groups import Grouped
from mapml.model import Model
from mapml.objective.distributions import is_distribution, typical_value
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.results.fit import Fit, register
from mapml.results.tables import Table
from mapml.status import Status
from mapml.vision.cameras import DISTORTION, INTRINSICS, intrinsics, pixels_of, rays_of
from mapml.vision.centring import may_centre, uncentred
from mapml.vision.focal import camera_guess
from mapml.vision.guesses import pose_guesses
from mapml.vision.rotations import rotation_matrix, rotation_vector, turned
from mapml.vision.views import Observations, is_robust, noise_model, observations

_VAGUE = 0.2  # a focal length with this relative error is noise: the valley that it lies in is far from straight
_PARALLEL = 0.01  # radians
_OUTLYING = 10  # robust standard deviations


@dataclasses.dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Calibration(Fit):
    """A `Fit` of a camera and of each view's pose.

    Attributes:
        residuals: seen minus projected pixels, an array for each view. `pixels` are those seen.
        outliers: rows (view, point) whose residuals are over 10 robust standard deviations, worst first.
        camera_covariance: of fx, fy, cx, cy, skew, k1, k2, p1, p2, k3, for any number of views.
    """

    residuals: list[np.ndarray]
    pixels: list[np.ndarray]
    outliers: np.ndarray
    camera_covariance: np.ndarray
    image_size: np.ndarray

    @property
    def rms(self) -> float:
        """Of the distance in pixels, over all points."""
        return float(np.sqrt((np.concatenate(self.residuals) ** 2).sum(axis=1).mean()))

    @property
    def camera_matrix(self) -> np.ndarray:
        p = self.params
        return np.array([[p["fx"], p["skew"], p["cx"]], [0, p["fy"], p["cy"]], [0, 0, 1]])

    @property
    def dist_coeffs(self) -> np.ndarray:
        return np.array([self.params[name] for name in DISTORTION])

    def table(self) -> Table:
        whole = super().table()
        rows = {row[0]: row for row in whole.rows}
        shown = [rows.pop(name) for name in INTRINSICS] + [row for name, row in rows.items() if "[" not in name]
        views = f"{len(self.residuals)} views, rms {self.rms:.4g} px. Their poses are in params."
        return whole._replace(rows=shown, notes=[views, *whole.notes])


register(Calibration)


def calibrate(
    points: Any,
    pixels: Any,
    image_size: Any,
    distortion: Any = DISTORTION,
    skew: bool = False,
    likelihood: Any = None,
    prior: Any = None,
    fixed: Any = None,
    *,
    progress: bool | None = None,
    max_steps: int = 600,
) -> Calibration:
    """The camera, and its pose in each view, from where known points were seen. No starting guess is needed.

    Args:
        points: for each view, (n, 3) points on the target, flat or not; or one such array for all views.
        pixels: for each view, (n, 2). Views may differ in n.
        image_size: (width, height).
        distortion: which of k1, k2, p1, p2 and k3 to estimate. The rest, and by default `skew`, are zero.
        likelihood: Gaussian by default. `likelihoods.student_t()` withstands misplaced corners.
        prior, fixed: by parameter name, as for a `Model`. With a prior this is the MAP fit, else the ML fit.

    If the views do not determine the focal length, the status is `NOT_IDENTIFIED`, and a `FitWarning` says so.
    """
    seen = observations(points, pixels, "view")
    with precision():
        centres = seen.centres * may_centre(prior, fixed)
        model, x, y = _model(seen, centres, image_size, distortion, skew, likelihood, prior, fixed)
        problem = pose(*prepare(model, x, y), with_prior=bool(model.prior))
        if y.size <= problem.free.sum() - problem.is_noise.sum() and not model.prior:
            raise InputError(
                f"{len(y)} points give {y.size} numbers, too few for {problem.free.sum()} parameters. Add points or "
                "views, estimate less distortion, or give a prior."
            )
        options = Options(progress, max_steps=max_steps)
        attempt = find_mode(problem, options)[0]
        if attempt.outcome.axes is None:
            raise InputError("Noise or priors with a kink take up to 1,000 parameters. Use likelihoods.student_t().")
        attempt = attempt._replace(outcome=uncentred(problem, attempt.outcome, centres))
        fit, undetermined = assemble(problem, attempt.outcome, int(attempt.steps), std_errors=True)
        note, warn = describe(problem, attempt, undetermined, options)
        fit = dataclasses.replace(fit, status=Status(int(fit.status)), note=note, history=attempt.history)
        found = _calibration(fit, seen, _camera_covariance(problem, attempt.outcome, fit), image_size)
    if warn or not found.converged:
        warnings.warn(found.message, FitWarning, stacklevel=2)
    return found


def calibration_model(
    points: Any,
    pixels: Any,
    image_size: Any,
    distortion: Any = DISTORTION,
    skew: bool = False,
    likelihood: Any = None,
    prior: Any = None,
    fixed: Any = None,
) -> tuple[Model, dict[str, np.ndarray], np.ndarray]:
    """`(model, x, y)` for any estimator, from the arguments of `calibrate`, with its start as `init`.

    `x` has a row for each point of each view: its `point` and the number of its `view`. `y` has its pixel.
    """
    seen = observations(points, pixels, "view")
    with precision():
        return _model(seen, 0 * seen.centres, image_size, distortion, skew, likelihood, prior, fixed)


def _pixel(params: Params, row: dict[str, Array]) -> Array:
    return pixels_of(params, row["point"], params["rotation"], params["translation"])


def _with_matrix(view: Params) -> Params:
    return view | {"rotation": rotation_matrix(view["rotation"])}


PROJECTION = Grouped(_pixel, "view", ("rotation", "translation"), _with_matrix, reads_no_globals=True)


def _model(
    seen: Observations,
    origins: np.ndarray,
    image_size: Any,
    distortion: Any,
    skew: bool,
    likelihood: Any,
    prior: Any,
    fixed: Any,
) -> tuple[Model, dict[str, np.ndarray], np.ndarray]:
    size, estimated = (
        _checked_size(image_size, seen),
        (distortion,) if isinstance(distortion, str) else tuple(distortion or ()),
    )
    for name in estimated:
        if name not in DISTORTION:
            raise InputError(
                f"distortion names {name!r}, but may name only {listing(DISTORTION)}.{suggestion(name, DISTORTION)}"
            )
    model = Model(PROJECTION, noise_model(likelihood), prior, fixed=fixed, rowwise=True)
    unused = [name for name in (*DISTORTION, "skew") if name not in estimated + ("skew",) * bool(skew)]
    if idle := [name for name in unused if name in model.prior and name not in model.fixed]:
        raise InputError(f"prior names {listing(idle)}, which distortion and skew leave at zero.")
    held = dict.fromkeys(unused, 0.0) | dict(model.fixed)
    sets, robust = seen.by_length(int(np.median(seen.counts))), is_robust(model.likelihood)
    camera = camera_guess([views for _, views in sets], size, robust)
    believed = {name: typical_value(p) for name, p in model.prior.items() if name in camera and is_distribution(p)}
    camera |= {
        name: float(value)
        for name, value in believed.items()
        if _is_better_guess(model.prior[name], camera[name], value)
    }
    camera = intrinsics(camera | {name: value for name, value in held.items() if name in INTRINSICS})
    matrices, translations, errors = (np.empty((len(seen.counts), *shape)) for shape in ((3, 3), (3,), ()))
    for chosen, views in sets:
        guesses = pose_guesses(views, rays_of(camera, views.pixels), robust)
        matrices[chosen], translations[chosen], errors[chosen] = (values[:, 0] for values in guesses)
    init = camera | {
        "rotation": rotation_vector(matrices),
        "translation": translations + turned(matrices, origins - seen.centres),
    }
    if "sigma" in getattr(model.likelihood, "parameter_names", tuple)() and "sigma" not in model.prior:
        init["sigma"] = max(float(np.median(errors) * camera["fx"]), 1e-3)
    model = model.replace(
        init={name: _allowed(value, model.prior.get(name)) for name, value in init.items()}, fixed=held
    )
    return model, {"point": seen.points - origins[seen.view], "view": seen.view}, seen.pixels


def _is_better_guess(prior: Any, guess: float, believed: Array) -> bool:
    """Whether the prior all but rules the closed-form guess out."""
    if not np.isfinite(believed):
        return False
    return not (prior.support(guess) and prior.log_prob(guess) > prior.log_prob(believed) - 4.5)


def _allowed(value: Array, prior: Any) -> Array | None:
    """None, which leaves the start to the prior, for a guess outside its support."""
    is_bounded = is_distribution(prior) and prior.support is not constraints.real
    return None if is_bounded and not np.ndim(value) and not prior.support(value) else value


def _checked_size(image_size: Any, seen: Observations) -> np.ndarray:
    size = np.asarray(image_size)
    if size.shape != (2,) or size.dtype.kind not in "iuf" or not (size > 1).all():
        raise InputError(f"image_size must be (width, height) in pixels, not {image_size!r}.")
    shares = [((seen.pixels < -0.05 * s) | (seen.pixels > 1.05 * s)).any(axis=1).mean() for s in (size, size[::-1])]
    if shares[0] > 0 and shares[1] == 0:
        raise InputError(
            f"The pixels reach {seen.pixels.max(axis=0).round()}, outside an image_size of {tuple(size.tolist())}. "
            "It is (width, height), the reverse of an array's shape."
        )
    return size.astype(float)


def _camera_covariance(problem: Problem, outcome: Any, fit: Fit) -> np.ndarray:
    spread = uncertainty.estimates(problem, outcome).spread
    assert spread is not None
    rows = spread[[fit.form.names.index(name) for name in INTRINSICS]]
    return rows @ rows.T


def _calibration(fit: Fit, seen: Observations, covariance: np.ndarray, image_size: Any) -> Calibration:
    params = fit.params
    in_camera = turned(rotation_matrix(params["rotation"])[seen.view], seen.points) + params["translation"][seen.view]
    residuals = seen.pixels - pixels_of(params, in_camera)
    distances = np.linalg.norm(residuals, axis=1)
    far = np.flatnonzero(distances > max(_OUTLYING * np.median(distances) / np.sqrt(np.log(4)), 1e-3))
    far = far[np.argsort(-distances[far])]
    outliers = np.stack([seen.view[far], far - seen.firsts[seen.view[far]]], axis=1)
    fit = _with_honest_focal_length(fit, covariance, in_camera, seen)
    if len(far):
        named = listing((f"point {point} of view {view}" for view, point in outliers), 3)
        advice = (
            "" if is_robust(fit.model.likelihood) else " They bias this fit: use likelihood=likelihoods.student_t()."
        )
        fit = dataclasses.replace(
            fit, note=f"{fit.note} Outliers, up to {distances.max():.3g} px off: {named}.{advice}"
        )
    model = fit.model.replace(init={name: params[name] for name in fit.model.init})  # about the user's origin
    fields: dict[str, Any] = vars(fit) | {"form": dataclasses.replace(fit.form, model=model)}
    residuals, pixels = (np.split(values, seen.firsts[1:]) for values in (residuals, seen.pixels))
    return Calibration(
        **fields,
        residuals=residuals,
        pixels=pixels,
        outliers=outliers,
        camera_covariance=covariance,
        image_size=np.asarray(image_size),
    )


def _with_honest_focal_length(fit: Fit, covariance: np.ndarray, in_camera: np.ndarray, seen: Observations) -> Fit:
    """A board that faces the camera, or is always tilted alike, lets the focal length trade against distance."""
    focal = np.array([fit.params["fx"], fit.params["fy"]])
    within = in_camera - (np.add.reduceat(in_camera, seen.firsts) / seen.counts[:, None])[seen.view]
    depths = np.linalg.eigvalsh(within.T @ within)
    # Parallel planes fix two of the four numbers of a pinhole. Distortion that fits the noise would seem to fix more.
    is_parallel = depths[0] < _PARALLEL**2 * depths[1] and (covariance.diagonal()[:4] > 0).sum() > 2
    is_parallel = is_parallel and not {"cx", "cy"} <= set(fit.model.prior)
    is_clear = (np.sqrt(covariance.diagonal()[:2]) < _VAGUE * focal).all() and not is_parallel
    if is_clear or {"fx", "fy"} & set(fit.model.prior):
        return fit
    assert fit.variances is not None
    is_vague = np.array([name.startswith(("f", "translation", "k")) for name in fit.names]) & (fit.variances != 0)
    whole = None if fit.covariance is None else np.where(is_vague | is_vague[:, None], np.nan, fit.covariance)
    if whole is not None:
        whole[is_vague, is_vague] = np.inf
    note = (
        "The views do not determine fx and fy, which trade against the distance to the target. Tilt the board, by 30 "
        "degrees or so and in different directions, add views, or give fx and fy a prior."
    )
    variances = np.where(is_vague, np.inf, fit.variances)
    return dataclasses.replace(fit, status=Status.NOT_IDENTIFIED, note=note, variances=variances, covariance=whole)
