"""The curves that remain plausible shrink as the data grow, and as the prior tightens."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods

options = common.options(__doc__, common.DEMAND)
x, y = common.load(options, least_rows=30)
order, grid = np.random.default_rng(0).permutation(len(y)), np.linspace(x.min(), x.max(), 150)
function = functions.polynomial(5, domain=(x.min(), x.max()))
# With the noise known and Normal priors the posterior is Gaussian, so the Laplace approximation is exact.
sigma = mapml.fit_ml(mapml.Model(function, likelihoods.gaussian()), x, y).params["sigma"]

figure, panels = plt.subplots(2, 3, figsize=(10, 6), sharex=True, sharey=True, layout="constrained")
print("prior sd   rows   mean sd of the curve")
for row, scale in zip(panels, (10 * y.std(), y.std()), strict=True):
    model = mapml.Model(function, likelihoods.gaussian(sigma), {"coef": dist.Normal(0, scale)})
    for axes, count in zip(row, (4, 20, len(y)), strict=True):
        seen = order[:count]
        curves = mapml.predict(mapml.fit_laplace(model, x[seen], y[seen]), grid, noise=False)
        print(f"{scale:>8.3g} {count:>6} {curves.std.mean():>22.3g}")
        axes.plot(grid, curves.sample(key=0, n=30).T, color="C0", linewidth=0.7, alpha=0.5)
        axes.scatter(x[seen], y[seen], s=20 if count < 50 else 3, color="0.15", zorder=3)
        axes.set(title=f"{count} rows, prior sd {scale:.3g}", ylim=(y.min() - np.ptp(y) / 2, y.max() + np.ptp(y) / 2))
        common.label(axes, options)
        axes.label_outer()
figure.suptitle("Thirty degree-5 curves drawn from the posterior")
common.save(figure, options, __file__)
