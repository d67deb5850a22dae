"""Requests that cannot fit in memory are refused at once, and Ctrl-C stops those that are long."""

import signal
import subprocess
import sys
import time

import numpy as np
import numpyro.distributions as dist
import pytest
from support import LINE, X, Y

import mapml
from mapml import Model, functions, likelihoods

WIDE = Model(functions.linear(), likelihoods.gaussian(1.0), {"coef": dist.Normal(0, 1)})
REQUESTS = {
    "fewer draws": lambda: mapml.fit_laplace(LINE, X, Y, draws=10**12),
    "Ask for fewer": lambda: mapml.sample_posterior(LINE, X, Y, draws=10**12),
    "kronecker": lambda: mapml.fit_laplace(WIDE, np.ones((2, 500_000)), [0, 1], curvature="dense"),
    "fewer at a time": lambda: mapml.predict(mapml.fit_ml(LINE, X, Y), np.zeros(10**6)).sample(0, 10**6),
    "Lower the degree": lambda: mapml.fit_ml(LINE.replace(function=functions.polynomial(6)), np.eye(100), np.ones(100)),
    "fewer queries": lambda: mapml.neighbors.search(np.zeros(10**6), np.zeros(10**6), k=10**6),
    "Use fewer": lambda: mapml.bootstrap(LINE, X, Y, draws=10**12),
}


@pytest.mark.parametrize("remedy", REQUESTS)
def test_a_request_beyond_memory_names_its_remedy(remedy):
    with pytest.raises(mapml.InputError, match=remedy):
        REQUESTS[remedy]()


SCRIPT = """
import os, sys, tempfile
import jax, jax.numpy as jnp, numpy as np, numpyro.distributions as dist, optax
import mapml
from mapml import Model, functions, likelihoods

random = np.random.default_rng(0)
logistic = Model(functions.linear(), likelihoods.bernoulli(), {{"coef": dist.Normal(0, 1)}})
x, y = random.random({shape}), random.random({shape}[0]) < 0.5

def on_disk(values):
    mapped = np.memmap(tempfile.TemporaryFile(), float, "w+", shape=values.shape, order="F")
    mapped[:] = values
    return mapped

def compiled(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration") and "{program}" in fun_name:
        print("running", flush=True)

jax.monitoring.register_event_duration_secs_listener(compiled)
try:
    {call}
except KeyboardInterrupt:
    print("stopped", flush=True)
os._exit(0)
"""
LONG = {
    "one long pass": ("leg", (140_000, 990), "mapml.fit_map(logistic, x, y, restarts=9)"),
    "a file": ("leg", (140_000, 990), "mapml.fit_map(logistic, on_disk(x), y, restarts=9)"),
    "many steps": ("leg", (20_000, 5), "mapml.fit_map(logistic, x, y, epochs=10**6)"),
    "chains": ("(leg)", (200_000, 20), "mapml.sample_posterior(logistic, x, y, draws=10**5)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", LONG)
def test_ctrl_c_is_heard_within_two_seconds(case):
    program, shape, call = LONG[case]
    script = SCRIPT.format(program=program, shape=shape, call=call)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "running\n"
        time.sleep(0.5)
        child.send_signal(signal.SIGINT)
        try:
            assert child.communicate(timeout=2)[0].endswith("stopped\n")
        finally:
            child.kill()
