"""Four examples of an unknown rule. Which value at (3, 5) they imply depends on the model."""

import warnings

import common
import matplotlib.pyplot as plt
import numpy as np

import mapml
from mapml import functions, likelihoods

options = common.options(__doc__)
x, y = np.array([[2, 3], [7, 1], [5, 2], [2, 2]]), np.array([36, 49, 100, 16])
models = {
    "c x^a y^b": mapml.Model(
        lambda p, x: p["c"] * x[:, 0] ** p["a"] * x[:, 1] ** p["b"],
        likelihoods.gaussian(),
        init={"a": 1, "b": 1, "c": 1},
    ),
    "plane": mapml.Model(functions.linear(), likelihoods.gaussian()),
    "any quartic": mapml.Model(functions.polynomial(4), likelihoods.gaussian()),
}

figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
slice_at_3 = np.column_stack([np.full(100, 3), np.linspace(1, 5.5, 100)])
for name, model in models.items():
    with warnings.catch_warnings(action="ignore", category=mapml.FitWarning):  # printed below instead
        fit = mapml.fit_ml(model, x, y)
    print(f"{name}: predicts {mapml.predict(fit, [[3, 5]]).mean[0]:.6g} at (3, 5)")
    print(fit if fit.status == mapml.Status.EXACT_FIT else fit.message, end="\n\n")
    axes.plot(slice_at_3[:, 1], mapml.predict(fit, slice_at_3).mean, label=f"{name}: {fit.status.name}")

axes.plot(5, 225, "k*", markersize=12, label="the rule, (xy)^2")
axes.set(xlabel="y, with x = 3", ylabel="prediction")
axes.legend()
common.save(figure, options, __file__)
