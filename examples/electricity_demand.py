"""Electricity demand from the day's peak temperature: a line, and a cubic that also sees the heating."""

import common
import matplotlib.pyplot as plt
import numpy as np

import mapml
from mapml import functions, likelihoods, metrics

options = common.options(__doc__, common.DEMAND)
x, y = common.load(options, least_rows=12)
held_out = np.arange(len(y)) % 4 == 0
grid = np.linspace(x.min(), x.max(), 200)

figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
axes.scatter(x, y, s=8, color="0.5")
for name, function in {"line": functions.linear(), "cubic": functions.polynomial(3)}.items():
    fit = mapml.fit_ml(mapml.Model(function, likelihoods.gaussian()), x[~held_out], y[~held_out])
    error = np.sqrt(metrics.squared_error(y[held_out], mapml.predict(fit, x[held_out]).mean))
    print(f"{fit}\nHeld-out RMSE of the {name}: {error:.4g}\n")
    prediction = mapml.predict(fit, grid)
    axes.plot(grid, prediction.mean, label=f"{name}, held-out RMSE {error:.3g}")
    axes.fill_between(grid, *prediction.interval(0.9), alpha=0.15)

axes.legend(title="maximum likelihood, with 90% bands")
common.label(axes, options)
common.save(figure, options, __file__)
