"""Workloads for softmax regression on raw pixels, where Fashion-MNIST is installed."""

import sys

import numpy as np
import numpyro.distributions as dist
import pictures
import scipy.special
from harness import Workload
from sklearn.linear_model import LogisticRegression

import mapml
from mapml import functions, likelihoods

MODEL = mapml.Model(functions.linear(), likelihoods.categorical(), {"coef": dist.Normal(0, 1)})
PEER = "scikit-learn newton-cg, float32"


def softmax(rows, peer_tolerance, minimum=None):
    """Both get the same float32 pixels. A peer tolerance three times looser ends over 0.4 nats short."""

    def data(random):
        images = pictures.load(pictures.FASHION_MNIST)
        return images.x_train[:rows].reshape(rows, -1) / np.float32(255), images.y_train[:rows]

    def objective(answer, x, y):
        coef, intercept = map(np.float64, answer)
        return np.sum(coef**2) / 2 - scipy.special.log_softmax(x @ coef + intercept, axis=1)[np.arange(rows), y].sum()

    def ours(x, y):
        fit = mapml.fit_map(MODEL, x, y)
        assert fit.converged
        constant = fit.params["coef"].size * np.log(2 * np.pi) / 2
        assert minimum is None or abs(fit.log_likelihood + fit.log_prior + constant + minimum) < 0.4
        return fit.params["coef"], fit.params["intercept"]

    def theirs(x, y):
        fitted = LogisticRegression(solver="newton-cg", tol=peer_tolerance, max_iter=1000).fit(x, y)
        return fitted.coef_.T, fitted.intercept_

    name, slow = f"softmax MAP, Fashion-MNIST, {rows:,} x 784", (PEER,) if rows > 10_000 else ()
    return Workload(name, data, {"mapml": ours, PEER: theirs}, objective, 0.4, slow=slow)


if pictures.FASHION_MNIST.exists():
    WORKLOADS = [softmax(60_000, 3e-6, minimum=20993.57), softmax(5000, 3e-5)]
else:
    WORKLOADS = []
    print(f"Skipping softmax on Fashion-MNIST: {pictures.FASHION_MNIST} not found.", file=sys.stderr)
