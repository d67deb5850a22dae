"""Run each workload beside its peers and print a Markdown table: python benchmarks/run.py [PATTERN]"""

import argparse
import json
import os
import re
import sys
from subprocess import check_output

# These pin OpenBLAS to an older processor's kernels, which would slow the peers. It reads them when it loads.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)


def main():
    import fits
    import harness
    import jax
    import threadpoolctl

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the workloads to run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    workloads = {workload.name: workload for workload in fits.WORKLOADS}
    if options.first_call:
        name, contestant = options.first_call
        jax.devices()
        print(json.dumps(workloads[name].first_call(options.seed, contestant)))
        return

    kernels = {pool["architecture"] for pool in threadpoolctl.threadpool_info() if "architecture" in pool}
    print(f"{os.cpu_count()} cores, JAX {jax.__version__} on {jax.default_backend()}, BLAS kernels {kernels}")
    if chosen := [name for name in workloads if re.search(options.pattern, name)]:
        print_header(harness.HEADER)
    for name in chosen:
        command = [sys.executable, __file__, "--seed", str(options.seed), "--first-call", name]
        for row in workloads[name].measure(options.seed, lambda who, c=command: json.loads(check_output([*c, who]))):
            print_row(row)
    import posteriors  # its peers are slow to import, and a first call's process does without them

    if chosen := [name for name in posteriors.WORKLOADS if re.search(options.pattern, name)]:
        print_header(posteriors.HEADER)
    for name in chosen:
        for row in posteriors.WORKLOADS[name](name, options.seed):
            print_row(row)


def print_header(cells):
    print()
    print_row(cells)
    print_row(["---"] * len(cells))


def print_row(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
