import arviz
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal, stats

from mapml.posterior.diagnostics import mixing, pareto_k


@pytest.mark.parametrize("memory", [-0.3, 0, 0.8])
@pytest.mark.parametrize("flaw", ["none", "shifted", "wider", "ties"])
def test_mixing_matches_arviz(memory, flaw):
    draws = signal.lfilter([1], [1, -memory], np.random.default_rng(0).standard_t(3, (4, 1000)))
    draws[0] = draws[0] * (3 if flaw == "wider" else 1) + (flaw == "shifted")
    draws = draws.round() if flaw == "ties" else draws
    with np.errstate(all="ignore"):
        found = mixing(draws[..., None])
    assert_allclose(found.r_hat, arviz.rhat(draws), rtol=1e-6)
    assert_allclose(found.ess, arviz.ess(draws, method="bulk"), rtol=0.1)
    assert_allclose(found.tail_ess, arviz.ess(draws, method="tail", prob=(0.05, 0.95)), rtol=0.1)


@pytest.mark.parametrize("shape", [0.2, 0.7, 1.2])
def test_pareto_k_recovers_a_known_tail(shape):
    ratios = stats.genpareto(shape).ppf((np.arange(20_000) + 0.5) / 20_000)
    assert_allclose(pareto_k(np.log(ratios)), shape, atol=0.03)
