"""How time and memory grow with the rows, and what a step costs when they are sharded: python benchmarks/scale.py"""

import argparse
import functools
import math
import re
import tempfile

import harness
import jax
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import arrays, functions, likelihoods
from mapml.estimation import search

COLUMNS = 20
MODEL = mapml.Model(functions.linear(), likelihoods.bernoulli(), {"coef": dist.Normal(0, 1)})
ESTIMATORS = {
    "fit_ml": mapml.fit_ml,
    "fit_map": mapml.fit_map,
    "fit_laplace": mapml.fit_laplace,
    "sample_posterior, 4 x 100 draws": functools.partial(mapml.sample_posterior, draws=100),
}


def simulated(rows):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, COLUMNS))
    return x, x @ np.linspace(-0.5, 0.5, COLUMNS) + random.logistic(size=rows) > 0


def on_disk(x, y):
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, float, "w+", shape=x.shape)
    mapped[:] = x
    return mapped, y


def cost(run, *data):
    """Warm seconds, and the peak MB that a warm call adds."""
    run(*data)
    first = harness.with_peak_memory(run, data)
    return min([first, *(harness.with_peak_memory(run, data) for _ in range(2 * (first[0] < 2)))])[0], first[1]


def growth(rows):
    def fitted(x, y):
        return mapml.predict(fit, x).mean

    fit = mapml.fit_map(MODEL, *simulated(1000))
    cases = {name: (functools.partial(estimator, MODEL), lambda *a: a) for name, estimator in ESTIMATORS.items()}
    cases |= {
        "predict": (fitted, lambda *a: a),
        "fit_map, memmap": (cases["fit_map"][0], on_disk),
        "fit_map, two virtual devices": (cases["fit_map"][0], lambda *a: mapml.shard_rows(*a)[:2]),
    }
    print(f"| call | {rows:,} rows | {10 * rows:,} rows | ratio | extra MB | at 10x |\n" + "| --- " * 6 + "|")
    for name, (run, placed) in cases.items():
        (few, low), (many, high) = (cost(run, *placed(*simulated(count))) for count in (rows, 10 * rows))
        times = " | ".join(map(harness.duration, (few, many)))
        print(f"| {name} | {times} | {many / few:.1f} | {low:.0f} | {high:.0f} |", flush=True)


def exchange(rows):
    """Counts the steps over all the rows, and reads what each exchanges from the compiled program."""
    leg, steps, calls = search._newton_leg, [], []

    def counted(objective, *rest):
        run = leg(objective, *rest)
        if objective.rows.count == rows:
            steps.append(int(run.steps) - int(rest[3].steps))
            calls.append((objective, *rest))
        return run

    search._newton_leg = counted
    mapml.fit_map(MODEL, *mapml.shard_rows(*simulated(rows))[:2])
    with arrays.precision():
        text = leg.plain.lower(*calls[0]).compile().as_text()
    results = re.findall(r"= (.*) all-reduce(?:-start)?\(", text)
    shapes = re.findall(r"f64\[([\d,]*)\]", " ".join(results))
    size = 8 * sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)
    print(f"\n{sum(steps)} steps on all {rows:,} rows, each one pass and {len(results)} all-reduce of {size:,} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    count = parser.parse_args().rows
    jax.config.update("jax_num_cpu_devices", 2)
    growth(count)
    exchange(10 * count)
