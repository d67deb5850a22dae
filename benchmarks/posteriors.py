"""Workloads for sample_posterior, scored by the smallest effective sample size per second, warm-up included."""

import functools
import statistics
import sys
import time
from pathlib import Path
from typing import NamedTuple

import arviz
import harness
import numpy as np
import numpyro.distributions as dist
import samplers

import mapml
from mapml import functions, likelihoods

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests"))

HEADER = [
    "workload",
    "contestant",
    "seconds",
    "bulk ESS/s",
    "mapml's lead",
    "tail ESS/s",
    "mapml's lead",
    "means off, sd",
]
BEST = {
    "mapml": samplers.by_mapml,
    "NumPyro at its best": samplers.numpyro_at_its_best,
    "NumPyro at its best, float32": functools.partial(samplers.numpyro_at_its_best, double=False),
}
OTHERS = {"NumPyro MCMC": samplers.numpyro_plain, "nutpie low-rank": samplers.nutpie_low_rank}
SLOW_SECONDS = 8  # a run this long is not repeated


class Score(NamedTuple):
    seconds: float
    bulk: float
    tail: float
    offset: float  # of the worst mean from mapml's, in standard deviations


def scores(contestants, problem, seed):
    """Medians of three runs, with ESS by ArviZ for everyone."""
    results, reference = {}, None
    for name, make in contestants.items():
        run, timed = make(*problem), []
        if name == "mapml":
            reference = flat(run(seed))
        while len(timed) < 3 and not (timed and timed[0].seconds > SLOW_SECONDS):
            time.sleep(harness.PAUSE_SECONDS)
            started = time.perf_counter()
            draws = run(seed + 1 + len(timed))
            seconds, draws = time.perf_counter() - started, flat(draws)
            bulk = min(arviz.ess(column, method="bulk") for column in draws)
            tail = min(arviz.ess(column, method="tail", prob=(0.05, 0.95)) for column in draws)
            offsets = abs(draws.mean((1, 2)) - reference.mean((1, 2))) / reference.std((1, 2))
            timed.append(Score(seconds, bulk / seconds, tail / seconds, offsets.max()))
        results[name] = Score(*map(statistics.median, zip(*timed, strict=True)))
    return results


def flat(draws):
    """(entry, chain, draw)"""
    columns = [np.reshape(draws[name], (samplers.CHAINS, samplers.DRAWS, -1)) for name in sorted(draws)]
    return np.concatenate(columns, axis=2).transpose(2, 0, 1).astype(float)


def rows(workload, results):
    ours = results["mapml"]
    for name, score in results.items():
        leads = ("", "") if score is ours else (f"{ours.bulk / score.bulk:.1f}x", f"{ours.tail / score.tail:.1f}x")
        cells = f"{score.seconds:.3g}", f"{score.bulk:,.0f}", leads[0], f"{score.tail:,.0f}", leads[1]
        yield [workload if score is ours else "", name, *cells, f"{score.offset:.2f}"]


def regression(count, likelihood, noise):
    """Simulated: 25 columns of unit variance, neighbours correlated at 0.8."""

    def measure(name, seed):
        random = np.random.default_rng(seed)
        x = random.normal(size=(count, 25)) @ np.linalg.cholesky(0.8 ** abs(np.arange(25)[:, None] - np.arange(25))).T
        y = noise(x @ random.normal(0, 0.2, 25), random)
        prior = {"coef": dist.Normal(0, 1), "intercept": dist.Normal(0, 5)}
        prior |= {name: dist.HalfNormal(5) for name in likelihood.parameter_names()}
        yield from rows(name, scores(BEST | OTHERS, (mapml.Model(functions.linear(), likelihood, prior), x, y), seed))

    return measure


def reference_posteriors(name, seed):
    import posteriordb

    folders = [ROOT.parent / "shared/data/posteriordb" / posterior for posterior in posteriordb.POSTERIORS]
    if not all(folder.exists() for folder in folders):
        print(f"{name}: skipped, for want of {folders[0].parent}", file=sys.stderr)
        return
    each = []
    for folder in folders:
        each.append(scores(BEST | OTHERS, posteriordb.load(folder)[:3], seed))
        yield from rows(folder.name.split("-")[1], {who: each[-1][who] for who in list(BEST)[:2]})
    means = {who: Score(*map(statistics.geometric_mean, zip(*(s[who] for s in each), strict=True))) for who in each[0]}
    yield from rows(f"{name}, geometric mean", means)


WORKLOADS = {
    "NUTS, logistic 10,000 x 25": regression(
        10_000, likelihoods.bernoulli(), lambda f, random: 1.0 * (f + random.logistic(size=len(f)) > 0)
    ),
    "NUTS, linear 100,000 x 25": regression(
        100_000, likelihoods.gaussian(), lambda f, random: f + random.normal(size=len(f))
    ),
    "NUTS, posteriordb": reference_posteriors,
}
