"""A camera from only three views of a small board: with no prior, with one, and the posterior."""

import argparse
from pathlib import Path

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd

import mapml
from mapml import plots, vision

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", type=Path, help="corners, with the columns view, X, Y, Z, u, v")
parser.add_argument("--size", nargs=2, type=int, default=(640, 480), help="the image's width and height")
parser.add_argument("--output", type=Path, default=Path("output"), help="folder for the picture")
parser.add_argument("--quick", action="store_true", help=common.ALWAYS_QUICK)
options = parser.parse_args()
width, height = options.size

truth = {}
if options.csv:
    table = common.numbers(common.read_csv(options.csv), ["view", "X", "Y", "Z", "u", "v"], least_rows=12).T
    views = [table[table[:, 0] == view] for view in np.unique(table[:, 0])[:3]]
    points, pixels = [view[:, 1:4] for view in views], [view[:, 4:] for view in views]
    print(f"Data: the first {len(views)} views of {options.csv}\n")
else:
    truth = {"fx": 800, "fy": 800, "cx": 324, "cy": 236, "k1": -0.2, "k2": 0.1, "k3": 0}
    points = 0.025 * np.array([(x - 4, y - 2.5, 0) for y in range(6) for x in range(9)])
    rotations = np.array([[0.4, 0, 0], [0, 0.4, 0.1], [-0.3, -0.3, 0]])
    places = np.array([[0.03, 0, 0.7], [-0.04, 0.02, 0.65], [0, -0.03, 0.7]])
    pixels = np.random.default_rng(0).normal(vision.project(points, rotations[:, None], places[:, None], truth), 0.3)
    print(f"Data: simulated, from {truth}\n")

# What holds for most lenses: the centre is near the middle, and higher terms of distortion are small.
prior = {"cx": dist.Normal(width / 2, width / 50), "cy": dist.Normal(height / 2, width / 50)}
prior |= {
    name: dist.Normal(0, scale) for name, scale in {"k1": 0.5, "k2": 0.2, "k3": 0.1, "p1": 0.002, "p2": 0.002}.items()
}
try:
    fits = {
        "ML": vision.calibrate(points, pixels, options.size),
        "MAP": vision.calibrate(points, pixels, options.size, prior=prior),
    }
except mapml.InputError as error:
    raise SystemExit(error) from None
posterior = mapml.fit_laplace(*vision.calibration_model(points, pixels, options.size, prior=prior))

estimates = {name: (fit.params, fit.std_errors) for name, fit in fits.items()} | {
    "Laplace": (posterior.mean, posterior.std)
}
names = ["fx", "cx", "cy", "k1", "k2", "k3"]
print(
    pd.DataFrame(
        {title: {n: f"{mean[n]:.4g} ± {std[n]:.2g}" for n in names} for title, (mean, std) in estimates.items()}
    )
)

figure, panels = plt.subplots(1, 3, figsize=(15, 4.2), layout="constrained")
plots.calibration_residuals(fits["MAP"], ax=panels[0])
for axes, (title, fit) in zip(panels[1:], fits.items(), strict=True):
    if fit.converged:
        plots.projection_uncertainty(fit, ax=axes).set_title(f"{title}: uncertainty of the projection")
common.save(figure, options, __file__)
