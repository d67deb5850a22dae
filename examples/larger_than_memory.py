"""Exact fits, standard errors and predictions from a simulated file four times the size of a cap on the heap."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods

COLUMNS, ROWS_AT_ONCE = 60, 50_000
SLOPES = np.linspace(-0.3, 0.3, COLUMNS)


def write(path, rows):
    """One table, with the target in its last column."""
    table, random = np.lib.format.open_memmap(path, "w+", shape=(rows, COLUMNS + 1)), np.random.default_rng(0)
    for first in range(0, rows, ROWS_AT_ONCE):
        x = random.random((min(ROWS_AT_ONCE, rows - first), COLUMNS))
        table[first : first + len(x)] = np.column_stack([x, x @ SLOPES + random.logistic(size=len(x)) > 0])
    table.flush()


def show(title, model, x, y):
    started = time.perf_counter()
    fit = mapml.fit_map(model, x, y)
    score = mapml.predict(fit, x).log_prob(y).mean()
    print(
        f"{title}: {fit.status.name}, first slope {fit.params['coef'][0]:.4f} +- {fit.std_errors['coef'][0]:.4f}, "
        f"log density {score:.5f} a row, {time.perf_counter() - started:.0f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=float, default=1.0, help="in GB; JAX itself needs most of 1 (default: 1)")
    parser.add_argument("--quick", action="store_true", help="a small file, and no cap")
    options = parser.parse_args()
    cap = int(options.cap * 1e9)
    with tempfile.TemporaryDirectory() as folder:
        write(file := Path(folder) / "rows.npy", 60_000 if options.quick else 4 * cap // (8 * (COLUMNS + 1)) + 1)
        if not options.quick:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        data = np.load(file, mmap_mode="r")
        limit = "no cap" if options.quick else f"a heap capped at {cap / 1e9:.2f} GB"
        print(f"{len(data):,} simulated rows in {data.nbytes / 1e9:.2f} GB, with {limit}. The first slope is -0.3.")
        logistic = mapml.Model(functions.linear(), likelihoods.bernoulli(), prior={"coef": dist.Normal(0, 1)})
        show("logistic", logistic, data[:, :-1], data[:, -1])
        show(
            "least squares on the labels",
            logistic.replace(likelihood=likelihoods.gaussian()),
            data[:, :-1],
            data[:, -1],
        )
