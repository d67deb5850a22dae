"""NUTS with default settings against outside answers."""

import json
import re

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import posteriordb
import pytest
from numpy.testing import assert_allclose
from support import reference

from mapml import Model, compare, functions, likelihoods, sample_posterior


@pytest.mark.parametrize("name", posteriordb.POSTERIORS)
@pytest.mark.slow
def test_posteriordb(name):
    folder = reference(f"posteriordb/{name}")
    model, x, y, reported = posteriordb.load(folder)
    posterior = sample_posterior(model, x, y)
    assert posterior.converged
    for entry, expected in json.loads((folder / "reference.json").read_text())["parameters"].items():
        parameter, *index = re.findall(r"\w+", entry)
        draws = reported(posterior.draws)[parameter][(..., *(int(i) - 1 for i in index))]
        assert abs(draws.mean() - expected["mean"]) < 0.1 * expected["sd"], entry
        assert_allclose(draws.std(), expected["sd"], rtol=0.1, err_msg=entry)


@pytest.mark.slow
def test_a_few_divergences_are_cured_whatever_the_key():
    model, x, y, _ = posteriordb.load(reference("posteriordb/eight_schools-eight_schools_noncentered"))
    assert all(sample_posterior(model, x, y, key=key).converged for key in range(20))


@pytest.mark.slow
def test_fifteen_rows_of_electricity_demand():
    data = pd.read_csv(reference("electricity/pittsburgh_all_year.csv"))
    train, test = data[:1401:100], data[data.date >= "2015"]
    prior = {"coef": dist.Normal(0, 1), "sigma": dist.HalfNormal(1)}
    model = Model(functions.polynomial(9, domain=(0, 100)), likelihoods.gaussian(), prior)
    scores = compare(model, train.high_temp_f, train.peak_demand_gw, (test.high_temp_f, test.peak_demand_gw)).scores
    assert_allclose(scores["ml"], [1262, -2.9e8, 0.153], rtol=0.02)
    assert_allclose(scores["map"], [0.20095, -1.541, 0.465], atol=6e-4)
    assert (abs(np.subtract(scores["nuts"], [0.20248, -0.1005, 0.700])) < [0.003, 0.03, 0.02]).all()
