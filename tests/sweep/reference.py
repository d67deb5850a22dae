"""A problem's objective in NumPy, and a slow solver for it that makes no use of its structure.

Outputs are in extended precision, slopes come from complex steps, and curvatures from differences of those. Each step
minimises a quadratic model plus the kinks and bounds, through its dual, whose only constraints are bounds.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from sweep.families import FAMILIES, KNOWN_SIGMA, PRIORS

_IMAGINARY = 1e-30
_FLAT = 1e15  # an axis this many times longer than the coordinates alone allow
_MOST_STEPS = 80


class Objective:
    """Of a stack of vectors: coef, intercept, then the logs of the likelihood's own parameters."""

    def __init__(self, problem):
        self.problem, self.structure = problem, problem.structure
        self.family, self.prior = FAMILIES[self.structure.likelihood], PRIORS[self.structure.prior]
        self.weights = np.ones(len(problem.y)) if problem.weights is None else problem.weights
        self.loc, self.scale = problem.loc.ravel(), problem.scale.ravel()
        self.slopes, self.signal = len(self.loc), len(self.loc) + self.family.width
        self.has_kinked_noise = self.structure.likelihood == "laplace"
        self.has_kinked_prior = self.structure.prior == "Laplace"

    def vector(self, params):
        own = [np.log(params[name]) for name in self.family.own]
        return np.concatenate([np.ravel(params["coef"]), np.ravel(params["intercept"]), own]).astype(np.longdouble)

    def misses(self, at):
        """The outputs; the residual in place of the first, if that is y's location."""
        coef = at[..., : self.slopes].reshape(*at.shape[:-1], *self.problem.loc.shape)
        outputs = self.problem.outputs(coef, at[..., self.slopes : self.signal])
        if self.family.has_units:
            outputs[..., 0] -= self.problem.y
        return outputs.astype(complex)

    def own(self, at):
        if self.structure.likelihood == KNOWN_SIGMA:
            return {"sigma": self.problem.noise}
        return {name: np.exp(at[..., self.signal + i, None].astype(complex)) for i, name in enumerate(self.family.own)}

    def standard(self, at):
        return ((at[..., : self.slopes] - self.loc) / self.scale).astype(complex)

    def by_data(self, at):
        counted = self.weights > 0
        return self.family.cost(self.misses(at), self.problem.y, **self.own(at))[..., counted] @ self.weights[counted]

    def by_prior(self, at):
        cost = self.prior.cost(self.standard(at)).sum(axis=-1) * self.structure.is_map
        for name in self.family.own if self.structure.has_noise_prior else ():
            log = np.log(self.own(at)[name][..., 0] / (self.problem.unit if name == "sigma" else 1))
            cost = cost + log + log**2 / 18
        return cost

    def smooth(self, at):
        return self.by_data(at) + self.by_prior(at)

    def noise_kinks(self, at):
        if not self.has_kinked_noise:
            return np.zeros((*at.shape[:-1], 0))
        return (self.weights * self.misses(at)[..., 0] / self.own(at)["sigma"])[..., self.weights > 0]

    def corners(self, at):
        """Values that each cost `max(low * value, high * value)`: kinks, then distances to the bounds."""
        parts = [(self.noise_kinks(at), -1, 1), *[(self.standard(at), -1, 1)] * self.has_kinked_prior]
        for side, end in zip((1, -1), self.prior.support, strict=True):
            if np.isfinite(end):  # The model's bounds are these float64 numbers, however they round.
                clearance = side * (at[..., : self.slopes] - (self.loc + self.scale * end)) / self.scale
                parts.append((clearance.astype(complex), -np.inf, 0))
        low, high = (np.concatenate([np.full(part[0].shape[-1], part[i]) for part in parts]) for i in (1, 2))
        return np.concatenate([part[0] for part in parts], axis=-1), low, high

    def value(self, at):
        values, _, high = self.corners(at)
        return float(np.nan_to_num(self.smooth(at).real + abs(values.real) @ high, nan=np.inf))

    def rounding(self, at, share):
        """How much the value changes if each coordinate in turn is off by that share of itself."""
        return sum(abs(self.value(at + move) - self.value(at)) for move in np.diag(at * share))

    def log_likelihood(self, at):
        return -self.by_data(at).real - abs(self.noise_kinks(at).real).sum()

    def inside(self, at):
        ends = (self.loc + self.scale * (end or 1e-18) for end in self.prior.support)  # Some curves divide by it.
        return np.concatenate([np.clip(at[: self.slopes], *ends), at[self.slopes :]])

    def clearance(self, at):
        return abs(self.standard(at).real[:, None] - self.prior.support).min(axis=1)

    def starts(self):
        """The truth and the prior's centre, inside any bounds and with the level and the noise set to suit."""
        truth = self.vector(self.problem.truth)
        for coef in [truth[: self.slopes], self.loc][: 1 + (self.structure.prior != "flat")]:
            at = self.inside(np.concatenate([coef, truth[self.slopes :]]))
            at[self.slopes : self.signal] -= (self.misses(at) - self.misses(truth)).real.mean(axis=0)
            if "sigma" in self.family.own and (at != truth).any():
                at[self.signal] = np.log(abs(self.misses(at)).mean())
            yield at

    def expected(self, centre, per_row):
        """Has the expected information at `centre` for its curvature. `per_row` is that on the log of the scale."""
        misses, sigma = self.misses(centre)[..., 0].real, self.own(centre)["sigma"].real

        def cost(at):
            by_scale = per_row * self.weights.sum() * np.log(self.own(at)["sigma"][..., 0] / sigma[0]) ** 2
            return (((self.misses(at)[..., 0] - misses) / sigma) ** 2 @ self.weights + by_scale) / 2 + self.by_prior(at)

        return cost

    def steering(self, centre):
        """Has a curvature to step by, which is finite along any way that only corners can stop."""
        base = self.expected(centre, 1) if self.has_kinked_noise else self.smooth
        has_corners = self.has_kinked_prior or np.isfinite(self.prior.support[0])
        return lambda at: base(at) + 1e-3 * has_corners * ((self.standard(at) - self.standard(centre)) ** 2).sum(-1)

    def first_axes(self, at, held=False):
        """Short ones, for the coordinates that are not held. A softmax's flat shifts are left out."""
        sizes = np.ones(len(at))
        sizes[: self.signal] = np.linalg.norm(slopes(self.misses, at, np.eye(len(at)))[: self.signal], axis=(1, 2))
        if self.family.has_units:
            width = self.family.width
            sigma = np.exp(self.misses(at)[:, 1].real.mean()) if width > 1 else np.ravel(self.own(at)["sigma"])[0].real
            sizes[: self.signal : width] /= sigma
        sizes[: self.slopes] = np.maximum(sizes[: self.slopes], 1 / self.scale)
        keep = ~np.broadcast_to(held, len(at))
        if self.structure.likelihood != "categorical":
            return np.diag(1 / sizes)[:, keep]
        contrasts, is_flat = scipy.linalg.null_space(np.ones((1, 3))), self.structure.prior == "flat"
        blocks = [contrasts if is_flat else np.eye(3)[:, own] for own in keep[: self.slopes].reshape(-1, 3)]
        return scipy.linalg.block_diag(*blocks, contrasts) / sizes[:, None]


class Mode(NamedTuple):
    at: np.ndarray
    value: float
    held: np.ndarray  # coordinates pressed against a kink or a bound
    errors: np.ndarray


def slopes(function, at, axes):
    return function(at + 1j * _IMAGINARY * axes.T).imag / _IMAGINARY


def curvature(function, at, axes, difference):
    rows, columns = np.triu_indices(axes.shape[1])
    centres, offsets = at + 1j * _IMAGINARY * axes.T[rows], difference * axes.T[columns]
    hessian = np.zeros((axes.shape[1],) * 2)
    change = (function(centres + offsets) - function(centres - offsets)).imag
    hessian[rows, columns] = hessian[columns, rows] = change / (2 * _IMAGINARY * difference)
    return hessian


def whitened(function, at, axes, first, difference):
    """Axes one standard deviation long and whether all curve up; or None if one is flat."""
    for _ in range(10):
        hessian = curvature(function, at, axes, difference)
        if not np.isfinite(hessian).all():
            return None
        values, vectors = np.linalg.eigh(hessian)
        axes = axes @ (vectors / np.sqrt(np.maximum(abs(values), 1e-6 * max(abs(values).max(), 1e-2))))
        if abs(axes / abs(first).max(axis=1, keepdims=True).clip(1e-300)).max() > _FLAT:
            return None
        if (abs(np.log(abs(values))) < 2).all():
            return axes, values.min() > 0
    return None


def step(objective, at, axes):
    """The move, the nats that it should gain, and the multipliers of the corners."""
    slope, (values, low, high) = slopes(objective.smooth, at, axes), objective.corners(at)
    if not len(low):
        return -axes @ slope, slope @ slope / 2, np.zeros(0)
    normals, values = slopes(lambda moved: objective.corners(moved)[0], at, axes), values.real
    sizes = np.linalg.norm(normals, axis=0).clip(1e-300)
    multipliers = _in_box(normals / sizes, slope, values / sizes, low * sizes, high * sizes) / sizes
    left = slope + normals @ multipliers
    return -axes @ left, left @ left / 2 + (abs(values) @ high - multipliers @ values), multipliers


def _in_box(matrix, offset, reward, low, high):
    """Minimise `|offset + matrix @ s|^2 / 2 - reward @ s` between bounds, freeing one entry at a time."""
    s, free = np.where((reward > 0) | np.isinf(low), high, low), np.zeros(len(low), bool)
    for _ in range(10 * len(s)):
        slope = matrix.T @ (offset + matrix @ s) - reward
        root = np.linalg.qr(np.vstack([matrix[:, free], 1e-9 * np.eye(free.sum())]), "r")
        move = np.zeros(len(s))
        move[free] = -scipy.linalg.cho_solve((root, False), slope[free], check_finite=False)
        room = np.where(move != 0, (np.where(move > 0, high, low) - s) / move, np.inf)
        s = np.clip(s + min(room.min(), 1) * move, low, high)
        if room.min() < 1:
            stop = room.argmin()
            s[stop], free[stop] = (high if move[stop] > 0 else low)[stop], False
            continue
        slope = matrix.T @ (offset + matrix @ s) - reward
        urge = np.where(s == high, slope, -slope) * ~free
        if not urge.max() > 1e-11:
            break
        free[urge.argmax()] = True
    return s


def descend(objective, at, difference=1e-3):
    """The isolated mode that steps from `at` lead to, or None. `difference` is in standard deviations."""
    # A tie on a bound is no flat direction if the prior curves, nor if it is only a softmax's shift.
    may_rest = objective.structure.prior == "HalfNormal" or objective.structure.likelihood == "categorical"
    resting = (objective.clearance(at) < 1e-12) & may_rest
    at = objective.inside(at)
    axes = first = objective.first_axes(at)
    value, earlier, blur = objective.value(at), None, objective.rounding(at, 100 * np.finfo(at.dtype).eps)
    for _ in range(_MOST_STEPS):
        if (found := whitened(objective.steering(at), at, axes, first, difference)) is None:
            return None
        axes = found[0]
        move, gain, multipliers = step(objective, at, axes)
        if is_near := gain < (1e-8 if earlier is None else 1e-5) + 1e-12 * abs(value) + blur:
            # On the way to infinity the gain vanishes too, but the errors go on growing.
            mode = _mode(objective, at, multipliers, resting, difference)
            if mode is None or (earlier is not None and np.allclose(mode.errors, earlier.errors, 0.01, 0)):
                return mode
            earlier = mode
        move = move / max(1, abs(move[objective.signal :]).max(initial=0))
        haze = 1e-6 + blur + 1e-13 * abs(value)
        shares = (s for s in 0.5 ** np.arange(40) if objective.value(objective.inside(at + s * move)) < value + haze)
        share = next(shares, 0)
        at = objective.inside(at + share * move)
        while share == 1 and not is_near and objective.value(on := objective.inside(at + move)) < objective.value(at):
            at, move = on, 2 * move
        value = objective.value(at)
    return None


def _mode(objective, at, multipliers, resting, difference):
    """Coordinates that began `resting` on a bound, and have stayed, need nothing to press them there."""
    own = multipliers[objective.noise_kinks(at).size :].reshape(-1, objective.slopes)
    pressed = (abs(own) < 1 - 1e-10) if objective.has_kinked_prior else (own < -1e-9)
    held = np.pad(pressed.any(axis=0) | (resting & (objective.clearance(at) < 1e-4)), (0, len(at) - objective.slopes))
    first = objective.first_axes(at, held)
    found = whitened(
        objective.expected(at, 1) if objective.has_kinked_noise else objective.smooth, at, first, first, difference
    )
    if found is None or not found[1]:
        return None
    axes, structure = found[0], objective.structure
    if structure.likelihood in ("gaussian", "custom Normal") and not structure.is_map:
        rows, used = objective.weights.sum(), objective.signal - held.sum()
        if (found := whitened(objective.expected(at, 2), at, axes, first, difference)) is None:
            return None
        axes = found[0]
        axes[: objective.signal] *= (rows / (rows - used)) ** 0.5
    return Mode(at, objective.value(at), held, np.linalg.norm(axes, axis=1))


def is_tied(objective, mode):
    """Whether a linear programme can move the slopes, but not the outputs, inside the box or at no more cost."""
    features, width = objective.problem.features[objective.weights > 0], objective.family.width
    standard = ((features - features[0]) * objective.problem.scale[:, 0]).astype(float)
    size = np.linalg.norm(standard, axis=0).clip(1e-300)
    same_outputs = scipy.linalg.orth((standard / size).T, 1e-8).T * size
    same_outputs /= abs(same_outputs).max(axis=1, keepdims=True)
    z, held = objective.standard(mode.at).real.reshape(-1, width), mode.held[: objective.slopes].reshape(-1, width)
    for own, is_held in zip(z.T, held.T, strict=True):  # Each move is a rise less a fall.
        up, down = (np.where(is_held, 1, side * np.sign(own)) for side in (1, -1))
        costs = np.concatenate([up, down]) * objective.has_kinked_prior
        shut = np.concatenate([is_held & (own > 0), is_held & (own < 0)]) & (not objective.has_kinked_prior)
        for push in np.vstack([np.eye(len(own)), -np.eye(len(own))]):
            equal = np.vstack([same_outputs, push])
            bounds = [(0, 0 if is_shut else 1e3) for is_shut in shut]
            found = scipy.optimize.linprog(
                costs, None, None, np.hstack([equal, -equal]), np.eye(len(equal))[-1], bounds
            )
            if found.success and found.fun < 1e-7:
                return True
    return False


def is_separated(objective):
    """Whether a linear programme finds a direction, free of any prior, that helps some row for ever and hurts none."""
    problem, counted = objective.problem, objective.weights > 0
    if objective.family.gains is None:
        return False
    design = np.ones((counted.sum(), 1))
    if problem.features is not None and problem.structure.prior == "flat":
        design = np.column_stack([design, (problem.features - problem.features[0])[counted].astype(float)])
    design = scipy.linalg.orth(design / np.linalg.norm(design, axis=0).clip(1e-300), 1e-9)
    gains = np.einsum("nd,ngk->ngdk", design, objective.family.gains(problem.y[counted]))
    gains = gains.reshape(-1, design.shape[1] * objective.family.width)
    return scipy.optimize.linprog(-gains.sum(axis=0), -gains, np.zeros(len(gains)), bounds=(-1, 1)).fun < -1e-5
