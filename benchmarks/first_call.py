"""Whole scripts that make one small MAP fit, each in a new process: python benchmarks/first_call.py"""

import compileall
import subprocess
import sys
import time
from pathlib import Path

DATA = """
import numpy as np
random = np.random.default_rng(0)
x = random.normal(size=(100, 3))
y = x @ [1, 2, 3] + random.normal(size=100)
"""
SCRIPTS = {
    "mapml": """
import numpyro.distributions as dist, mapml
prior = {"coef": dist.Normal(0, 1), "sigma": dist.HalfNormal(1)}
print(mapml.fit_map(mapml.Model(mapml.functions.linear(), mapml.likelihoods.gaussian(), prior), x, y))
""",
    "NumPyro SVI, AutoDelta, 1,000 steps": """
import jax, numpyro, numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO, autoguide
def model():
    coef = numpyro.sample("coef", dist.Normal(np.zeros(3), 1))
    intercept = numpyro.sample("intercept", dist.Normal(0, 100))
    numpyro.sample("y", dist.Normal(x @ coef + intercept, numpyro.sample("sigma", dist.HalfNormal(1))), obs=y)
svi = SVI(model, autoguide.AutoDelta(model), numpyro.optim.Adam(0.05), Trace_ELBO())
print(svi.run(jax.random.key(0), 1000, progress_bar=False).params)
""",
    "scikit-learn Ridge": "from sklearn.linear_model import Ridge\nprint(Ridge().fit(x, y).coef_)",
    "importing JAX, Optax and NumPyro": "import jax, optax, numpyro",
}


def seconds(script):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", DATA + script], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


if __name__ == "__main__":
    compileall.compile_dir(Path(__file__).resolve().parent.parent / "mapml", quiet=1)
    rounds = [[seconds(script) for script in SCRIPTS.values()] for _ in range(5)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    print("| script | seconds | over mapml's |\n| --- | --- | --- |")
    for name, taken in zip(SCRIPTS, best, strict=True):
        print(f"| {name} | {taken:.2f} | {taken / best[0]:.2f}x |")
