"""Training and test error against polynomial degree: underfitting, overfitting, and the prior that cures it."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods, metrics

options = common.options(__doc__, common.DEMAND)
x, y = common.load(options, least_rows=30)
train = np.isin(np.arange(len(y)), np.linspace(0, len(y) - 1, 20).astype(int))
degrees = [0, 1, 2, 3, 5, 7, 9]
# On the domain every power lies in [-1, 1], so each may move the curve by about the spread of y.
prior = {"coef": dist.Normal(0, 2 * y[train].std())}

errors = {(name, rows): [] for name in ("ML", "MAP") for rows in ("train", "test")}
print("degree  " + "".join(f"{name + ' ' + rows:>12}" for name, rows in errors))
for degree in degrees:
    model = mapml.Model(functions.polynomial(degree, domain=(x.min(), x.max())), likelihoods.gaussian(), prior)
    for name, estimator in {"ML": mapml.fit_ml, "MAP": mapml.fit_map}.items():
        predicted = mapml.predict(estimator(model, x[train], y[train]), x).mean
        errors[name, "train"].append(np.sqrt(metrics.squared_error(y[train], predicted[train])))
        errors[name, "test"].append(np.sqrt(metrics.squared_error(y[~train], predicted[~train])))
    print(f"{degree:>6}  " + "".join(f"{values[-1]:>12.4g}" for values in errors.values()))

figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
for (name, rows), values in errors.items():
    style = {"color": "C0" if name == "ML" else "C1", "linestyle": "-" if rows == "test" else ":"}
    axes.plot(degrees, values, marker="o", label=f"{name}, {rows}", **style)
axes.set(xlabel="degree", ylabel="RMSE", title="Fitted to 20 rows, tested on the rest")
axes.set_ylim(0, 2 * errors["ML", "test"][0])
axes.legend()
common.save(figure, options, __file__)
