"""Run each workload beside its peers and print a Markdown table: python benchmarks/run.py [PATTERN]"""

import argparse
import functools
import importlib
import json
import os
import re
import sys
from pathlib import Path
from subprocess import check_output

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "examples"))  # for its loader of image sets

# These pin OpenBLAS to an older processor's kernels, which would slow the peers. It reads them when it loads.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)

# The files that build a `Workload` list them in WORKLOADS. A first call's process imports only its own, and its peers.
SUITES = sorted(p.stem for p in HERE.glob("*.py") if re.search(r"^from harness import.*Workload", p.read_text(), re.M))


def main():
    import harness
    import jax
    import threadpoolctl

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the workloads to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS, help="timings of each; the quickest counts")
    parser.add_argument("--first-call", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        suite, name, contestant = options.first_call
        workload = next(w for w in importlib.import_module(suite).WORKLOADS if w.name == name)
        jax.devices()
        print(json.dumps(workload.first_call(options.seed, contestant)))
        return

    kernels = {pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}
    print(f"{os.cpu_count()} cores, JAX {jax.__version__} on {jax.default_backend()}, BLAS kernels {kernels}")
    workloads = [(suite, w) for suite in SUITES for w in importlib.import_module(suite).WORKLOADS]
    if matching := [(suite, w) for suite, w in workloads if re.search(options.pattern, w.name)]:
        print_header(harness.HEADER)
    for suite, workload in matching:
        command = [sys.executable, __file__, "--seed", str(options.seed), "--first-call", suite, workload.name]
        fresh = functools.partial(first_call_in_new_process, command)
        for row in workload.measure(options.seed, fresh, options.rounds):
            print_row(row)
    import posteriors  # its peers are slow to import, and a first call's process does without them

    if chosen := [name for name in posteriors.WORKLOADS if re.search(options.pattern, name)]:
        print_header(posteriors.HEADER)
    for name in chosen:
        for row in posteriors.WORKLOADS[name](name, options.seed):
            print_row(row)


def first_call_in_new_process(command, contestant):
    return json.loads(check_output([*command, contestant]))


def print_header(cells):
    print()
    print_row(cells)
    print_row(["---"] * len(cells))


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
