"""A small result of every kind, on simulated data. `python -m saving.cases FOLDER`, run in tests/, saves them all."""

import json
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

import mapml
from mapml import Model, functions, likelihoods, vision

_random = np.random.default_rng(0)
T = np.linspace(0, 4, 24)
Y = 3 * np.exp(-0.7 * T) + _random.normal(0, 0.1, 24)
COLUMNS = {"time": T, "load": _random.normal(500, 30, 24), "patient": np.arange(24) % 3}
COLUMNS |= {"site": np.array(["north", "east", "west", "east"] * 6), "is_late": T > 2}
LABELS = np.array(["low", "mid", "high"])[np.digitize(Y + _random.normal(0, 0.5, 24), [0.4, 1.2])]
PICTURES = _random.random((24, 4, 4))
BOARD = np.stack(np.meshgrid(np.arange(4.0), np.arange(3.0), [0.0]), axis=-1).reshape(-1, 3)
CAMERA = {"fx": 800.0, "fy": 800.0, "cx": 320.0, "cy": 240.0}
TILTS = [[0.5, 0, 0], [0, 0.5, 0.1], [-0.4, 0.3, 0], [0.2, -0.5, 0.3]]
SEEN = [vision.project(BOARD, tilt, [-1.5, -1, 9], CAMERA) + _random.normal(0, 0.1, (12, 2)) for tilt in TILTS]


class Decay(NamedTuple):
    height: np.ndarray
    rate: np.ndarray


def decay(params, x):
    return params["curve"].height * jnp.exp(-params["curve"].rate * x)


def waves(x):
    return jnp.stack([jnp.sin(x["time"]), jnp.cos(x["time"])], axis=1)


def noise(params, outputs, x):
    return dist.Normal(outputs, params["sigma"])


NORMAL, WEIGHTS = {"coef": dist.Normal(0, 2)}, {"kernels": dist.Normal(0, 1), "biases": dist.Normal(0, 1)}
RIDGE = Model(functions.polynomial(2, domain=(0, 4)), likelihoods.gaussian(), NORMAL | {"sigma": dist.HalfNormal(1)})
SCALED = functions.linear(columns=["time", "load", "site", "is_late"], standardize=True)
SOFTMAX = Model(SCALED, likelihoods.categorical(), NORMAL)
NETWORK = Model(functions.mlp([3]), likelihoods.gaussian(), WEIGHTS)
CUSTOM = {
    "custom": Model(decay, noise, {"sigma": dist.HalfNormal(1)}, init={"curve": Decay(np.ones(()), np.ones(()))}),
    "sum": Model(
        functions.add(season=functions.basis(waves), trend=SCALED, bend=lambda p, x: p * x["time"] ** 2),
        likelihoods.student_t(),
        init={"bend": 0.0},
    ),
    "groups": Model(
        functions.grouped(lambda p, row: p["level"] + p["slope"] * row["time"], "patient", ["level"]),
        likelihoods.gaussian(),
        {"level": lambda p: dist.Normal(p["centre"], 1.0).expand([3]), "centre": dist.Normal(0, 5)},
        init={"slope": 0.0},
    ),
}


def every_prior():
    """A model, never fitted, with each distribution, constraint and transform that a file can name."""
    two, root, base = np.array([1.0, 2.0]), np.array([[1.0, 0], [0.5, 2]]), dist.Normal(0.5, 2)
    shares = np.array([0.25, 0.75])
    located = [dist.Cauchy, dist.Gumbel, dist.Laplace, dist.Levy, dist.Logistic, dist.LogNormal, dist.SoftLaplace]
    paired = [dist.Beta, dist.Gamma, dist.Gompertz, dist.InverseGamma, dist.Kumaraswamy, dist.LogUniform]
    paired += [dist.Pareto, dist.Uniform, dist.VonMises, dist.Weibull]
    chain = [transforms.AffineTransform(0.5, 2.0), transforms.SoftplusTransform(), transforms.PowerTransform(2.0)]
    priors = [
        *(kind(1.5, 2.5) for kind in located + paired),
        *(kind(1.5) for kind in (dist.Chi2, dist.Exponential, dist.HalfCauchy, dist.HalfNormal)),
        *(kind(0.5, 2.0, 0.25) for kind in (dist.AsymmetricLaplace, dist.AsymmetricLaplaceQuantile)),
        *(kind(2, 1.5) for kind in (dist.LKJ, dist.LKJCholesky)),
        *(dist.TruncatedDistribution(base, **ends) for ends in ({"low": 0}, {"high": 3}, {"low": 0, "high": 3})),
        dist.StudentT(3, two, 2.0).to_event(1),
        dist.Dirichlet(two),
        dist.MultivariateNormal(two, root @ root.T),
        dist.MultivariateStudentT(4, two, root),
        dist.LowRankMultivariateNormal(two, root[:, :1], two),
        dist.MatrixNormal(root, root, 2 * root),
        dist.GaussianRandomWalk(0.5, 3),
        dist.ZeroSumNormal(2.0, (3,)),
        dist.ImproperUniform(constraints.greater_than(1.0), (), ()),
        dist.FoldedDistribution(base),
        base.expand([2]),
        dist.TransformedDistribution(base, chain),
        dist.TransformedDistribution(base, [transforms.SigmoidTransform(), transforms.ExpTransform()]),
        dist.TransformedDistribution(base.expand([2]), transforms.OrderedTransform()),
        dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(two, two)),
        dist.MixtureGeneral(dist.Categorical(logits=shares), [base, dist.Laplace(0, 1)]),
    ]
    named = "circular corr_cholesky corr_matrix l1_ball lower_cholesky nonnegative ordered_vector positive real simplex"
    named += " positive_definite positive_ordered_vector real_matrix real_vector scaled_unit_lower_cholesky"
    named += " softplus_lower_cholesky softplus_positive unit_interval"
    regions = [
        *(getattr(constraints, name) for name in named.split()),
        *(kind(two) for kind in (constraints.greater_than_eq, constraints.less_than, constraints.less_than_eq)),
        *(kind(-np.inf, two) for kind in (constraints.interval, constraints.open_interval)),
        constraints.independent(constraints.positive, 1),
        constraints.zero_sum(1),
    ]
    return Model(functions.linear(), likelihoods.laplace(2), {"w": priors}, constraints={"w": regions})


def _fit(function, likelihood, x, y, prior=None, **options):
    return mapml.fit_map(Model(function, likelihood, prior), x, y, **options)


# By name: how to make the result, and rows to predict at.
CASES = {
    "line": (lambda: mapml.fit_ml(Model(functions.linear(), likelihoods.gaussian()), range(5), [1, 3, 2, 5, 4]), T),
    "softmax": (lambda: mapml.fit_map(SOFTMAX, COLUMNS, LABELS), COLUMNS),
    "logistic": (lambda: _fit(SCALED, likelihoods.bernoulli(), COLUMNS, np.where(Y > 1, b"y", b"n"), NORMAL), COLUMNS),
    "counts": (lambda: _fit(functions.linear(), likelihoods.poisson(), T, np.round(3 * abs(Y))), T),
    "varying": (lambda: _fit(functions.linear(), likelihoods.heteroscedastic(), T, Y), T),
    "mixture": (lambda: _fit(functions.linear(), likelihoods.gaussian_mixture(2), T, Y + 5 * (T * 23 % 8 > 3)), T),
    "convnet": (
        lambda: _fit(functions.convnet([2], 2), likelihoods.categorical(), PICTURES, LABELS, batch_size=8, epochs=2),
        PICTURES,
    ),
    "custom": (lambda: mapml.fit_laplace(CUSTOM["custom"], T, Y, draws=50), T),
    "sum": (lambda: mapml.fit_ml(CUSTOM["sum"], COLUMNS, Y), COLUMNS),
    "groups": (lambda: mapml.fit_map(CUSTOM["groups"], COLUMNS, Y), COLUMNS),
    "network": (lambda: mapml.fit_laplace(NETWORK, T, Y, draws=20, curvature="last_layer"), T),
    "batch": (lambda: mapml.fit_batch(RIDGE, T, Y + np.arange(20)[:, None]), T),
    "path": (lambda: mapml.fit_path(RIDGE, T, Y, "coef", [0.1, 1, 10]), T),
    "bootstrap": (lambda: mapml.bootstrap(RIDGE, T, Y, draws=20), T),
    "nuts": (lambda: mapml.sample_posterior(RIDGE, T, Y, draws=30, chains=2), T),
    "comparison": (lambda: _with_few_draws(mapml.compare(RIDGE, T, Y, test=(T, Y))), T),
    "validation": (lambda: mapml.cross_validate({0.5: RIDGE, ("wide", 2): RIDGE.replace(prior=None)}, T, Y), None),
    "tuned": (lambda: mapml.tune_prior(RIDGE, T, Y, "coef"), None),
    "priors": (every_prior, None),
    "votes": (lambda: mapml.neighbors.classify(T, LABELS, T[:5] + 0.05, k=3), None),
    "calibration": (
        lambda: vision.calibrate(BOARD, SEEN, (640, 480), distortion=["k1"]),
        {"point": BOARD, "view": np.arange(12) % 4},
    ),
    "pose": (lambda: vision.estimate_pose([BOARD] * 4, SEEN, CAMERA), BOARD),
}


def _with_few_draws(comparison):
    comparison.results.update(laplace=mapml.fit_laplace(RIDGE, T, Y, draws=30), nuts=None)
    return comparison


def made(name):
    with warnings.catch_warnings(action="ignore", category=mapml.FitWarning):  # failed runs must be saved too
        return CASES[name][0]()


def predicted(name, result):
    """Means, then standard deviations. Of a batch or a comparison, those of one member."""
    if (x := CASES[name][1]) is None:
        return np.zeros(0)
    if isinstance(result, mapml.Comparison):
        result = result.results["laplace"]
    if isinstance(result, mapml.Fit) and np.ndim(result.status):
        result = result[2]
    prediction = mapml.predict(result, x)
    return np.concatenate([prediction.mean.ravel(), prediction.std.ravel()])


def table_rows(result):
    return [[str(cell) for cell in row] for row in result.table().rows[:3]] if hasattr(result, "table") else []


if __name__ == "__main__":
    folder, expected = Path(sys.argv[1]), {}
    folder.mkdir(exist_ok=True)
    for name in CASES:
        mapml.save(result := made(name), folder / f"{name}.mapml")
        expected[name] = {"table": table_rows(result), "predicted": predicted(name, result)[::7].tolist()}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in expected.items())
    (folder / "expected.json").write_text(f"{{\n{lines}\n}}\n")
