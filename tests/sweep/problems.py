"""Draws problems in awkward units. Those of one structure have the same shapes, and so share compiled programs."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from mapml import Model, functions, likelihoods
from sweep.families import FAMILIES, KNOWN_SIGMA, PRIORS

ROWS = (14, 40, 120)


def custom_line(params, x):
    return x @ params["coef"] + params["intercept"]


def bent(x, xp=jnp):
    return xp.stack([x[:, 0], x[:, 1], xp.abs(x[:, 2]) ** 0.5], axis=1)


def decay(c, t, xp):
    return c[0] * xp.exp(-c[1] * t)


def saturation(c, t, xp):
    return c[0] * t / (c[1] + t)


def peak(c, t, xp):
    return c[0] * xp.exp(-(((t - c[1]) / c[2]) ** 2) / 2)


def custom(curve):
    return lambda params, x: curve(params["coef"], x[:, 0], jnp) + params["intercept"]


# Each function, and its features for the reference.
LINES = {
    "linear": (functions.linear(), lambda x: x),
    "polynomial": (functions.polynomial(3, columns=[0]), lambda x: x[:, :1] ** np.arange(1, 4)),
    "basis": (functions.basis(bent), lambda x: bent(x, np)),
    "add": (
        functions.add(curve=functions.polynomial(2, columns=[0]), line=functions.linear(columns=[1, 2])),
        lambda x: np.column_stack([x[:, 0], x[:, 0] ** 2, x[:, 1:]]),
    ),
    "custom line": (custom_line, lambda x: x),
}
CURVES = {curve.__name__: (custom(curve), curve) for curve in (decay, saturation, peak)}


class Structure(NamedTuple):
    function: str
    likelihood: str
    prior: str
    rows: int
    is_map: bool
    is_weighted: bool
    has_noise_prior: bool


class Problem(NamedTuple):
    structure: Structure
    model: Model
    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    outputs: Callable  # (coef, intercept) -> outputs, for stacks of them in extended precision
    features: np.ndarray | None  # of a function that is linear in its parameters
    truth: dict[str, Any]  # coef as (slopes, outputs), intercept as (outputs,), and the likelihood's own
    loc: np.ndarray  # of the prior on coef
    scale: np.ndarray
    noise: float  # its size; zero if y lies on the function
    unit: float  # of y
    is_redundant: bool  # the features would be dependent, but for rounding


def structures(seed):
    """Every likelihood under every prior, with the rest dealt at random."""
    random = np.random.default_rng(seed)
    for likelihood, prior in itertools.product(FAMILIES, PRIORS):
        function = random.choice([*LINES, "linear", *(CURVES if FAMILIES[likelihood].width == 1 else ())])
        is_map = prior != "flat" and (prior != "Uniform" or random.random() < 0.5)
        is_weighted, has_noise_prior = (random.random(2) < [0.5, 0.5 * is_map]).tolist()
        yield Structure(
            str(function), likelihood, prior, int(random.choice(ROWS)), is_map, is_weighted, has_noise_prior
        )


def draw(structure, seed):
    random, family = np.random.default_rng(seed), FAMILIES[structure.likelihood]
    unit = 10 ** random.uniform(-6, 6) if family.has_units else 1.0
    noise = unit * 10 ** random.uniform(-5 if random.random() < 0.3 else -1.5, 0.5) if family.has_units else 1.0
    # How far each output varies, and around what. Levels far from zero make a class or an event rare.
    spread = np.full(family.width, 10 ** random.uniform(-1, 0.7 if family.width == 3 else 0.3))
    level = random.normal(0, random.choice([0.5, 2.5]), family.width)
    if family.has_units:
        spread[0], level[0] = unit, unit * random.choice([0, 1, 1e3, 1e6]) * random.normal()
        spread[1:], level[1:] = random.uniform(0, 0.6), np.log(noise)
    make = _curve if structure.function in CURVES else _line
    x, outputs, features, coef, intercept, is_redundant = make(structure, random, spread, level)
    if structure.prior == "flat" and "sigma" in family.own and random.random() < 0.05:
        noise = 0.0
    y = family.draw(random, outputs(coef, intercept).astype(float), noise)

    weights = None
    if structure.is_weighted:
        weights = random.integers(1, random.choice([3, 10, 300]), len(y)) + random.choice([0, 1]) * random.random(
            len(y)
        )
        weights[random.choice(len(y), 2, replace=False)] = 0
    guess = coef * 0 if features is not None else _near(coef, structure.function, random)
    if features is None:
        scale = abs(coef if structure.function != "peak" else coef[[0, 2, 2]]) * 10 ** random.uniform(-1, 0)
    else:
        sizes = features.std(axis=0).astype(float)
        scale = spread / np.where(sizes > 1e-12 * abs(features[0]), sizes, 1)[:, None] * 10 ** random.uniform(-1.5, 1.5)
    loc, scale = (0 * guess, scale + 2 * abs(guess)) if structure.prior == "HalfNormal" else (guess, scale)
    own = {name: {"sigma": noise or unit, "df": 4.0, "shape": 3.0}[name] for name in family.own}
    start = (y.mean() if family.has_units else 0.0) if features is None else 0.0
    model = _model(structure, guess, start, loc, scale, noise, unit)
    truth = {"coef": coef, "intercept": intercept, **own}
    return Problem(structure, model, x, y, weights, outputs, features, truth, loc, scale, noise, unit, is_redundant)


def _line(structure, random, spread, level):
    """Some columns are skewed, rare indicators, near copies or exact copies, and all are scaled and shifted."""
    z = random.normal(size=(structure.rows, 3))
    if random.random() < 0.2:
        z[:, 0] = np.exp(z[:, 0] * random.uniform(0.5, 1.5))
    if random.random() < 0.3:
        z[:, random.integers(3)] = random.random(len(z)) < random.uniform(0.03, 0.5)
    if random.random() < 0.35:
        z[:, 1] = z[:, 0] + random.choice([0, 1e-1, 1e-3, 1e-5]) * z[:, 1]
    offsets = random.choice([0, 3, 300, 1e6], 3)
    if structure.function in ("polynomial", "add"):
        offsets[0] = random.choice([0, 3, 200])
    if structure.function == "basis":
        offsets[2] = random.choice([0, 3])
    x, expand = (z + offsets) * 10 ** random.uniform(-6, 6, 3), LINES[structure.function][1]
    features = expand(x.astype(np.longdouble))
    clean = expand(z + offsets * (structure.function == "basis") * [0, 0, 1])
    signal = clean @ random.normal(size=(clean.shape[1], len(spread)))
    signal = (signal - signal.mean(axis=0)) / np.maximum(signal.std(axis=0), 0.3) * spread
    centred = (features - features[0] - (features - features[0]).mean(axis=0)).astype(float)
    sizes = np.where(centred.any(axis=0), centred.std(axis=0), 1)
    coef = np.linalg.lstsq(centred / sizes, signal, rcond=1e-9)[0] / sizes[:, None]

    def outputs(coef, intercept):
        return features @ coef + intercept[..., None, :]

    design = np.column_stack([np.ones(len(z)), clean])
    intercept = (level - features.mean(axis=0) @ coef).astype(float)
    return x, outputs, features, coef, intercept, np.linalg.matrix_rank(design, 1e-9) < design.shape[1]


def _curve(structure, random, spread, level):
    curve, unit = CURVES[structure.function][1], 10 ** random.uniform(-6, 6)
    offset = random.choice([0, 300, 1e6]) * (structure.function == "peak")
    x = (random.uniform(0, 10, (structure.rows, 1)) + offset) * unit
    shape = {
        "decay": [random.uniform(0.2, 1) / unit],
        "saturation": [random.uniform(0.5, 4) * unit],
        "peak": [(offset + random.uniform(3, 7)) * unit, random.uniform(0.7, 2) * unit],
    }[structure.function]

    def outputs(coef, intercept):
        heights = curve(np.moveaxis(coef, -2, 0), x[:, 0].astype(np.longdouble), np)
        return heights[..., None] + intercept[..., None, :]

    return x, outputs, None, np.array([3 * spread[0], *shape])[:, None], level, False


def _near(coef, function, random):
    """A start such as one would read off a plot."""
    return coef + random.uniform(-0.4, 0.4, coef.shape) * (coef[[0, 2, 2]] if function == "peak" else coef)


def _model(structure, guess, intercept, loc, scale, noise, unit):
    family, distribution = FAMILIES[structure.likelihood], PRIORS[structure.prior].distribution
    function = (LINES | CURVES)[structure.function][0]
    guess, loc, scale = (values if family.width > 1 else values[:, 0] for values in (guess, loc, scale))
    prior, init, positive = {}, {}, {}
    if distribution and structure.function == "add":
        prior = {
            name: {"coef": distribution(loc[s], scale[s])} for name, s in (("curve", np.s_[:2]), ("line", np.s_[2:]))
        }
    elif distribution:
        prior = {"coef": distribution(loc, scale)}
    if structure.function in ("custom line", *CURVES):
        init = {"coef": guess, "intercept": np.full(guess.shape[1:], intercept)}
    if structure.likelihood.startswith("custom"):
        positive = dict.fromkeys(family.own, dist.constraints.positive)
        init |= {name: unit if name == "sigma" else 1.0 for name in family.own}
    if structure.has_noise_prior:
        prior |= {name: dist.LogNormal(np.log(unit) if name == "sigma" else 0.0, 3.0) for name in family.own}
    likelihood = likelihoods.gaussian(noise) if structure.likelihood == KNOWN_SIGMA else family.likelihood
    return Model(function, likelihood, prior, init=init, constraints=positive)
