"""Workloads for networks. Run as a script, it checks full-size figures: python benchmarks/networks.py [NAME]"""

import argparse
import functools
import sys
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import scipy.special
from harness import Workload

import mapml
from mapml import functions, likelihoods

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "examples"))
import pictures  # noqa: E402

UNIT_PRIOR = {"kernels": dist.Normal(0, 1)}
HIDDEN, BATCH, EPOCHS = 256, 200, 5


@functools.cache
def fashion():
    return pictures.load(pictures.FASHION_MNIST)


def by_mapml(x, y):
    model = mapml.Model(functions.mlp(HIDDEN, jax.nn.relu), likelihoods.categorical(), UNIT_PRIOR)
    params = mapml.fit_map(model, x, y, batch_size=BATCH, epochs=EPOCHS).params
    return params["kernels"], params["biases"]


def by_scikit_learn(x, y):
    from sklearn.neural_network import MLPClassifier

    with warnings.catch_warnings(action="ignore"):  # that the epochs ran out
        fitted = MLPClassifier((HIDDEN,), alpha=BATCH / len(y), batch_size=BATCH, max_iter=EPOCHS, random_state=0)
        fitted.fit(x, y)
    return fitted.coefs_, fitted.intercepts_


def by_torch(x, y):
    """With its fused Adam, and without a DataLoader, which would double the time."""
    import torch

    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    first, last = torch.nn.Linear(x.shape[1], HIDDEN), torch.nn.Linear(HIDDEN, 10)
    network, x, y = torch.nn.Sequential(first, torch.nn.ReLU(), last), torch.from_numpy(x), torch.from_numpy(y)
    optimizer = torch.optim.Adam(network.parameters(), weight_decay=1 / len(y), fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(y)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(x.index_select(0, rows)), y[rows]).backward()
            optimizer.step()
    torch.set_flush_denormal(False)
    return [a.weight.detach().numpy().T for a in (first, last)], [a.bias.detach().numpy() for a in (first, last)]


def training_set(random):
    return fashion().x_train.reshape(-1, 784) / np.float32(255), fashion().y_train


def test_loss(answer, x, y):
    """Nats for each held-out picture."""
    (kernels, biases), x, y = answer, fashion().x_test.reshape(-1, 784) / 255, fashion().y_test
    logits = np.maximum(x @ kernels[0] + biases[0], 0) @ kernels[1] + biases[1]
    return -scipy.special.log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()


CONTESTANTS = {"mapml": by_mapml, "scikit-learn": by_scikit_learn, "PyTorch": by_torch}
NAME = f"Fashion-MNIST network, {HIDDEN} units, {EPOCHS} epochs"
WORKLOADS = [Workload(NAME, training_set, CONTESTANTS, test_loss, 0.01)] if pictures.FASHION_MNIST.is_dir() else []


def convnet():
    data, started = fashion(), np.array([time.perf_counter(), time.process_time()])
    model = mapml.Model(functions.convnet([16, 32]), likelihoods.categorical(), UNIT_PRIOR)
    fit = mapml.fit_map(model, data.x_train, data.y_train, epochs=5)
    wall, cpu = [time.perf_counter(), time.process_time()] - started
    accuracy = np.mean(mapml.predict(fit, data.x_test).labels == data.y_test)
    print(f"Fashion-MNIST ConvNet: accuracy {accuracy:.4f} after {wall:.0f} s ({cpu:.0f} CPU-s), compilation included")
    return accuracy >= 0.91


def wall_following():
    path = ROOT.parent / "shared" / "data" / "robot" / "wall_following" / "sensor_readings_24.csv"
    table = np.loadtxt(path, str, delimiter=",", skiprows=1)
    x, y = table[:, :-1].astype(float), table[:, -1]
    model = mapml.Model(functions.mlp(32), likelihoods.categorical(), UNIT_PRIOR)
    fits = [mapml.fit_map(model, x[:3819], y[:3819], key=key) for key in range(3)]
    accuracy = np.array([np.mean(mapml.predict(fit, x[3819:]).labels == y[3819:]) for fit in fits])
    print(f"Wall following, three starts: accuracy {accuracy.round(4)}, {[fit.status.name for fit in fits]}")
    return accuracy.min() >= 0.9 and all(fit.converged for fit in fits)


if __name__ == "__main__":
    checks = {"convnet": convnet, "wall_following": wall_following}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=checks)
    name = parser.parse_args().name
    if short := [key for key, check in checks.items() if name in (None, key) and not check()]:
        raise SystemExit(f"Short of its figure: {', '.join(short)}")
