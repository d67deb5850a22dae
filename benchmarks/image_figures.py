"""Check linear classifiers against scikit-learn's figures: python benchmarks/image_figures.py FOLDER

The folder holds cifar10_subset.npz, mnist_t10k.npz and usps.npz.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
from PIL import Image

import mapml
from mapml import functions, likelihoods


def check(name, found, low, high):
    print(f"{name}: {found:.4f}, expected {low:g} to {high:g}")
    if not low <= found <= high:
        raise SystemExit(f"{name} is out of range.")


def accuracy(fit, x, y):
    return np.mean(mapml.predict(fit, x).labels == y)


def airplanes_and_automobiles(folder):
    data = np.load(folder / "cifar10_subset.npz")
    parts = [(data[f"x_{part}"], data[f"y_{part}"]) for part in ("train", "test")]
    train, (x, y) = ((images[labels < 2] / 255, labels[labels < 2]) for images, labels in parts)
    model = mapml.Model(functions.linear(), likelihoods.bernoulli(), {"coef": dist.Normal(0, 0.1)})
    with warnings.catch_warnings(action="ignore", category=mapml.FitWarning):
        separated = mapml.fit_ml(model, *train)
    best = mapml.fit_map(model, *train)
    assert (separated.status, best.status) == (mapml.Status.NO_OPTIMUM, mapml.Status.CONVERGED)
    check("CIFAR, ML log density", mapml.predict(separated, x).log_prob(y).mean(), -np.inf, -4.6)
    check("CIFAR, MAP log density", mapml.predict(best, x).log_prob(y).mean(), -0.386, -0.384)
    check("CIFAR, MAP accuracy", accuracy(best, x, y), 0.844, 0.846)


def digits_from_another_source(folder):
    mnist, usps = np.load(folder / "mnist_t10k.npz"), np.load(folder / "usps.npz")
    x, y = mnist["x"] / 255, mnist["y"]
    model = mapml.Model(functions.linear(), likelihoods.categorical(), {"coef": dist.Normal(0, 0.3)})
    fit = mapml.fit_map(model, x[:8000], y[:8000])
    assert fit.converged
    check("MNIST accuracy", accuracy(fit, x[8000:], y[8000:]), 0.9335, 0.9355)
    for margin, expected in [(0, 0.3508), (4, 0.7529)]:
        size = (28 - 2 * margin,) * 2
        images = [np.pad(Image.fromarray(a).resize(size, Image.Resampling.BILINEAR), margin) for a in usps["x_test"]]
        found = accuracy(fit, np.stack(images) / 255, usps["y_test"])
        check(f"USPS accuracy, margin of {margin}", found, expected - 0.002, expected + 0.002)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    airplanes_and_automobiles(folder)
    digits_from_another_source(folder)
