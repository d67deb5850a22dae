"""One of two processes: prints the fits of some models to rows that both hold half of."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import Model, functions, likelihoods
from mapml.results.form import flatten

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(600, 2))
Y = X @ [1, -1] + RANDOM.standard_t(4, 600)


def results(x, y, own_x):
    prior = {
        "w": lambda p: dist.Normal(np.zeros(2), 1 + p["s"]),
        "s": dist.LogNormal(0, 1),
        "b": dist.StudentT(3, 0, 2),
    }
    custom = Model(lambda p, x: jnp.tanh(x) @ p["w"] + p["b"], lambda p, f, x: dist.StudentT(4, f, p["s"]), prior)
    network = Model(functions.mlp([3]), likelihoods.gaussian(), {"kernels": dist.Normal(0, 1)})
    fits = {
        "line": mapml.fit_map(Model(functions.linear(), likelihoods.gaussian()), x, y),
        "custom": mapml.fit_map(custom, x, y),
        "minibatches": mapml.fit_map(network, x, y, epochs=2),
    }
    found = {name: flatten(fit.params).tolist() for name, fit in fits.items()}
    return found | {"predicted": mapml.predict(fits["custom"], own_x).std.tolist()}


if __name__ == "__main__":
    address, process = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    x, y, _ = mapml.shard_rows(np.split(X, 2)[process], np.split(Y, 2)[process])
    print(json.dumps(results(x, y, x)))
