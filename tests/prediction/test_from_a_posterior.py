"""Against mixtures over the same draws, computed by SciPy."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import COUNTS, LINE

from mapml import likelihoods, predict, sample_posterior
from mapml.prediction import mixture

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=40)
Y = RANDOM.poisson(np.exp(1 + 0.5 * X))
NEW = np.linspace(-3, 3, 150)  # enough rows that the draws take several chunks


def outputs(posterior):
    draws = {
        name: values.reshape(4000, 1, -1).squeeze(axis=2 if values.size == 4000 else ())
        for name, values in posterior.draws.items()
    }
    return draws["intercept"] + draws["coef"] * (NEW if draws["coef"].ndim == 2 else NEW[:, None]), draws


@pytest.mark.parametrize(
    ("likelihood", "peer"),
    [
        (likelihoods.gaussian(), lambda f, p: stats.norm(f, p["sigma"])),
        (likelihoods.student_t(4), lambda f, p: stats.t(4, f, p["sigma"])),
        (likelihoods.poisson(), lambda f, p: stats.poisson(np.exp(f))),
    ],
    ids=["gaussian", "student_t", "poisson"],
)
@pytest.mark.slow
def test_with_and_without_noise(likelihood, peer):
    posterior = sample_posterior(LINE.replace(likelihood=likelihood), X, Y)
    components = peer(*outputs(posterior))
    means, prediction, curve = components.mean(), predict(posterior, NEW), predict(posterior, NEW, noise=False)
    assert_allclose([prediction.mean, curve.mean], [means.mean(axis=0)] * 2)
    assert_allclose([prediction.std**2, curve.std**2], [means.var(0) + components.var().mean(0), means.var(0)])
    assert_allclose(curve.interval(0.9), np.quantile(means, [0.05, 0.95], axis=0), atol=0.02 * curve.std.max())

    is_count = hasattr(components.dist, "pmf")
    log_densities = components.logpmf(3) if is_count else components.logpdf(3)
    assert_allclose(prediction.log_prob(np.full(150, 3)), special.logsumexp(log_densities, axis=0) - np.log(4000))
    for end, level in zip(prediction.interval(0.9), (0.05, 0.95), strict=True):
        if is_count:
            assert (components.cdf(end - 1).mean(0) < level).all()
            assert (components.cdf(end).mean(0) >= level).all()
        else:
            assert_allclose(components.cdf(end).mean(axis=0), level, rtol=1e-6)
    assert_allclose(prediction.sample(0, 3000).mean(axis=0), prediction.mean, atol=0.1 * prediction.std.max())
    assert_allclose(curve.sample(0, 3000).std(axis=0), curve.std, rtol=0.1)


def test_classes():
    model = LINE.replace(likelihood=likelihoods.categorical(), prior={"coef": dist.Normal(0, 2)})
    posterior = sample_posterior(model, X, np.array(list("abc"))[np.clip(Y // 2, 0, 2)])
    probs = special.softmax(outputs(posterior)[0], axis=-1)
    prediction, curve = predict(posterior, NEW), predict(posterior, NEW, noise=False)
    assert_allclose(prediction.probs, probs.mean(axis=0))
    assert_allclose(prediction.log_prob(["b"] * 150), np.log(probs.mean(axis=0)[:, 1]))
    assert_allclose(curve.std, probs.std(axis=0))
    assert_allclose(curve.interval(0.8), np.quantile(probs, [0.1, 0.9], axis=0), rtol=0.02)
    assert_allclose((prediction.sample(0, 2000) == "a").mean(axis=0), probs.mean(axis=0)[:, 0], atol=0.05)


def test_with_no_inputs_it_is_the_negative_binomial():
    prediction, exact = predict(sample_posterior(COUNTS, None, [0, 1, 1], draws=5000), None), stats.nbinom(4, 0.8)
    assert_allclose(prediction.log_prob([0, 1, 3]), exact.logpmf([0, 1, 3]), atol=0.05)
    assert_allclose(prediction.interval(0.9), exact.interval(0.9))


def test_memory_does_not_grow_with_draws_times_rows():
    prediction = predict(sample_posterior(LINE, X, Y), np.zeros(100_000))
    compiled = mixture.log_prob.plain.lower(prediction.mixture, np.zeros(prediction.mixture.shape)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20e6  # draws x rows would be 3.2 GB


def test_a_large_prediction_is_of_the_rows_as_they_were():
    posterior, x = sample_posterior(LINE, X, Y), np.zeros(100_000)
    prediction = predict(posterior, x)
    x += 1
    assert_allclose(prediction.mean, posterior.mean["intercept"])
