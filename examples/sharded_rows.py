"""Logistic regression on simulated rows that are split over devices, and over processes that each make their own.

The devices here are virtual CPUs. On a cluster, start this once on each host with its --process and a --coordinator.
"""

import argparse
import socket
import subprocess
import sys

import jax
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods

SLOPES = np.array([1.0, -0.5, 0.0])
MODEL = mapml.Model(functions.linear(), likelihoods.bernoulli(), prior={"coef": dist.Normal(0, 1)})


def load(process, rows):
    """Stands in for reading this process's own file. The files differ in length."""
    random = np.random.default_rng(process)
    x = random.normal(size=(rows + 7 * process + 1, len(SLOPES)))
    return x, x @ SLOPES + random.logistic(size=len(x)) > 0


def work(options):
    jax.config.update("jax_num_cpu_devices", options.devices)
    if options.processes > 1:
        jax.distributed.initialize(
            options.coordinator, options.processes, options.process, coordinator_bind_address=options.coordinator
        )
    own_x, own_y = load(options.process, options.rows)
    x, y, weights = mapml.shard_rows(own_x, own_y)

    # Every process makes the same calls, and gets the same results.
    results = {
        "ML": mapml.fit_ml(MODEL, x, y, weights=weights),
        "MAP": mapml.fit_map(MODEL, x, y, weights=weights),
        "Laplace": mapml.fit_laplace(MODEL, x, y, weights=weights),
        "NUTS": mapml.sample_posterior(MODEL, x, y, weights=weights, draws=300),
    }
    labels = mapml.predict(results["Laplace"], x).labels[: len(own_y)]  # of this process's rows, less the padding
    if options.process == 0:
        print(f"{len(x):,} simulated rows on {jax.device_count()} devices in {jax.process_count()} process(es)")
        print("truth   ", *(f"{slope:11.7f}" for slope in SLOPES))
        for name, result in results.items():
            estimate = result.params if isinstance(result, mapml.Fit) else result.mean
            print(f"{name:8}", *(f"{slope:11.7f}" for slope in estimate["coef"]))
        print(f"accuracy on this process's rows: {np.mean(labels == own_y):.4f}")


def start_processes(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, __file__, *sys.argv[1:], "--coordinator", address, "--process"]
    workers = [subprocess.Popen([*command, str(process)]) for process in range(count)]
    try:
        sys.exit(max(abs(worker.wait()) for worker in workers))
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="for each process (default: %(default)s)")
    parser.add_argument("--devices", type=int, default=2, help="virtual CPUs in each process (default: %(default)s)")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--process", type=int, default=0, help="which of them this is")
    parser.add_argument("--coordinator", help="host:port of process 0; without it, all are started on this machine")
    parser.add_argument("--quick", action="store_const", const=1000, dest="rows", help="1,000 rows for each process")
    arguments = parser.parse_args()
    if arguments.processes > 1 and arguments.coordinator is None:
        start_processes(arguments.processes)
    work(arguments)
