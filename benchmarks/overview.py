"""One line for each workload, beside its fastest peer of equal accuracy: python benchmarks/overview.py [PATTERN]

It is several times quicker than run.py, which shows every peer and times each first call in a new process.
"""

import argparse
import importlib
import re
import time

from run import SUITES, print_header, print_row  # first, for its choice of BLAS kernels

# isort: split
import harness
import jax
import numpy as np

HEADER = ["workload", "mapml", "fastest peer", "its time", "lead", "first call", "peak MB, mapml / peer"]
LONG_SECONDS = 1.5  # a peer that takes so long is timed once


def line(workload, seed, rounds):
    data, times, values, peaks = workload.data(np.random.default_rng(seed)), {}, {}, {}
    jax.clear_caches()
    started, ours = time.perf_counter(), workload.contestants["mapml"]
    ours(*data)
    first = time.perf_counter() - started
    for name, run in workload.contestants.items():
        answers = []
        times[name], peaks[name] = harness.with_peak_memory(lambda *a, run=run, to=answers: to.append(run(*a)), data)
        values[name] = workload.objective(answers.pop(), *data)
    for _ in range(rounds):
        for name, run in workload.contestants.items():
            if name == "mapml" or times[name] < LONG_SECONDS:
                times[name] = min(times[name], harness.seconds_per_call(run, data))
    short = {name for name, value in values.items() if value - min(values.values()) > workload.tolerance}
    if "mapml" in short:
        raise SystemExit(f"{workload.name}: mapml ended {values['mapml'] - min(values.values()):.3g} above a peer")
    peer = min(times.keys() - {"mapml"}, key=lambda name: (name in short, times[name]))
    own, theirs, cold = map(harness.duration, (times["mapml"], times[peer], first))
    lead, memory = f"{times[peer] / times['mapml']:.2f}x", f"{peaks['mapml']:.0f} / {peaks[peer]:.0f}"
    return [workload.name, own, peer + " (short)" * (peer in short), theirs, lead, cold, memory]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the workloads to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3, help="timings of each; the quickest counts")
    options, harness.PAUSE_SECONDS = parser.parse_args(), 0.15
    print_header(HEADER)
    for suite in SUITES:
        for workload in importlib.import_module(suite).WORKLOADS:
            if re.search(options.pattern, workload.name):
                print_row(line(workload, options.seed, options.rounds))
