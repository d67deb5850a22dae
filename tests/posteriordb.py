"""Ten posteriors from posteriordb (Magnusson, Torgander, Buerkner, Zhang, Carpenter and Vehtari) as Models.

Each takes the data and returns (model, x, y, reported), where `reported` maps draws to the reference's quantities.
"""

import json

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from mapml import Model, functions, likelihoods


def regression(columns, y, prior=None):
    """The reference's beta is the intercept, then the slopes."""

    def reported(draws):
        return {"beta": np.concatenate([draws["intercept"][..., None], draws["coef"]], -1), "sigma": draws["sigma"]}

    return Model(functions.linear(), likelihoods.gaussian(), prior), np.column_stack(columns), y, reported


def diamonds(data):
    half_t = dist.FoldedDistribution(dist.StudentT(3, 0, 10))
    prior = {"coef": dist.Normal(0, 1), "intercept": dist.StudentT(3, 8, 10), "sigma": half_t}
    model, x, y, _ = regression(data["X"].T[1:], data["Y"], prior)
    return model, x - x.mean(axis=0), y, lambda d: {"b": d["coef"], "Intercept": d["intercept"], "sigma": d["sigma"]}


def earnings(data):
    return regression([data["height"]], data["earn"])


def eight_schools(data):
    prior = {"eta": dist.Normal(np.zeros(8), 1), "mu": dist.Normal(0, 5), "tau": dist.HalfCauchy(5)}
    model = Model(lambda p, x: p["mu"] + p["tau"] * p["eta"], lambda p, f, x: dist.Normal(f, x), prior)
    return model, data["sigma"], data["y"], lambda d: d | {"theta": d["mu"][..., None] + d["tau"][..., None] * d["eta"]}


def gp_regression(data):
    def covariance(p, x):
        return p["alpha"] ** 2 * jnp.exp(-0.5 * ((x[:, None] - x) / p["rho"]) ** 2) + p["sigma"] * jnp.eye(len(x))

    prior = {"rho": dist.Gamma(25, 4), "alpha": dist.HalfNormal(2), "sigma": dist.HalfNormal(1)}
    return Model(covariance, lambda p, f, x: dist.MultivariateNormal(0, f), prior), data["x"], data["y"], dict


def kid_interaction(data):
    columns = [data["mom_hs"], data["mom_iq"], data["mom_hs"] * data["mom_iq"]]
    return regression(columns, data["kid_score"], {"sigma": dist.HalfCauchy(2.5)})


def kid_iq(data):
    return regression([data["mom_iq"]], data["kid_score"], {"sigma": dist.HalfCauchy(2.5)})


def kilpisjarvi(data):
    prior = {
        "intercept": dist.Normal(data["pmualpha"], data["psalpha"]),
        "coef": dist.Normal(data["pmubeta"], data["psbeta"]),
    }
    model, x, y, _ = regression([data["x"]], data["y"], prior)
    return model, x, y, lambda d: {"alpha": d["intercept"], "beta": d["coef"][..., 0], "sigma": d["sigma"]}


def gaussian_mixture(data):
    def mixture(p, means, x):
        shares = dist.Categorical(jnp.stack([p["theta"], 1 - p["theta"]]))
        return dist.MixtureSameFamily(shares, dist.Normal(means, p["sigma"]))

    prior = {"mu": dist.Normal(np.zeros(2), 2), "sigma": dist.HalfNormal(np.full(2, 2.0)), "theta": dist.Beta(5, 5)}
    model = Model(lambda p, x: p["mu"], mixture, prior, constraints={"mu": constraints.ordered_vector})
    return model, None, data["y"], dict


def mesquite(data):
    names = ["diam1", "diam2", "canopy_height", "total_height", "density", "group"]
    return regression([data[name] for name in names], data["weight"])


def correlated_regression(data):
    prior = {"coef": dist.Normal(0, 10), "sigma": dist.HalfNormal(10)}
    model = Model(functions.linear(intercept=False), likelihoods.gaussian(), prior)
    return model, data["X"], data["y"], lambda d: {"beta": d["coef"], "sigma": d["sigma"]}


POSTERIORS = {
    "diamonds-diamonds": diamonds,
    "earnings-earn_height": earnings,
    "eight_schools-eight_schools_noncentered": eight_schools,
    "gp_pois_regr-gp_regr": gp_regression,
    "kidiq-kidscore_interaction": kid_interaction,
    "kidiq-kidscore_momiq": kid_iq,
    "kilpisjarvi_mod-kilpisjarvi": kilpisjarvi,
    "low_dim_gauss_mix-low_dim_gauss_mix": gaussian_mixture,
    "mesquite-mesquite": mesquite,
    "sblrc-blr": correlated_regression,
}


def load(folder):
    """The posterior in a folder of the reference data."""
    data = json.loads((folder / "data.json").read_text())
    return POSTERIORS[folder.name]({name: np.array(values, float) for name, values in data.items()})
