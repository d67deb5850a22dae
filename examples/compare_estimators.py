"""One flexible model and a handful of rows, fitted by ML, MAP, Laplace and NUTS, then tested on all other rows."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods, plots

options = common.options(__doc__, common.DEMAND)
x, y = common.load(options, least_rows=30)
train = np.isin(np.arange(len(y)), np.linspace(0, len(y) - 1, 15).astype(int))

spread = y[train].std()
model = mapml.Model(
    functions.polynomial(7, domain=(x.min(), x.max())),
    likelihoods.gaussian(),
    prior={"coef": dist.Normal(0, 2 * spread), "sigma": dist.HalfNormal(spread)},
)
comparison = mapml.compare(model, x[train], y[train], test=(x[~train], y[~train]))
print(comparison)

figure, panels = plt.subplots(2, 2, figsize=(9, 6.5), sharex=True, sharey=True, layout="constrained")
for axes, (name, result) in zip(panels.flat, comparison.results.items(), strict=True):
    axes.scatter(x[~train], y[~train], s=4, color="0.65")
    plots.predictions(result, x[train], y[train], grid=np.linspace(x.min(), x.max(), 150), ax=axes)
    score = comparison.scores[name]
    axes.set_title(f"test log density {score.log_density:.3g}, coverage {score.coverage:.0%}", fontsize="medium")
    axes.set_ylim(y.min() - 0.35 * np.ptp(y), y.max() + 0.35 * np.ptp(y))
    common.label(axes, options)
    axes.label_outer()
figure.suptitle("A degree-7 polynomial fitted to 15 rows (black), with 90% bands; test rows in grey")
common.save(figure, options, __file__)
