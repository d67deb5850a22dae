import jax
import numpy as np
import scipy.special
from numpy.testing import assert_allclose

from mapml.arrays import precision
from mapml.special import normal_cdf, softplus

Z = np.array([-700, -30, -3, -1e-9, 0, 1e-9, 3, 30, 700])


def test_the_normal_cdf_keeps_its_digits_in_the_tail():
    with precision():
        assert_allclose(normal_cdf(Z.view()), scipy.special.ndtr(Z), rtol=1e-12)


def test_softplus_and_its_derivatives_keep_their_digits_in_both_tails():
    with precision():
        found = [jax.vmap(f)(Z.view()) for f in (softplus, jax.grad(softplus), jax.grad(jax.grad(softplus)))]
    up, down = scipy.special.expit(Z), scipy.special.expit(-Z)
    assert_allclose(found, [np.logaddexp(0, Z), up, up * down], rtol=1e-12)
