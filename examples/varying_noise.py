"""Noise that varies with the input: the same bumps give the mean and the log of the standard deviation."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods, plots

# A crash test of motorcycle helmets: milliseconds after the impact, and the head's acceleration in g.
options = common.options(__doc__, ("MASS/mcycle", "times", "accel"))
x, y = common.load(options, least_rows=40)

centres, spacing = np.linspace(x.min(), x.max(), 12, retstep=True)
bumps = functions.basis(lambda x: np.exp(-0.5 * ((x[:, None] - centres) / spacing) ** 2))
size = 2 * y.std()
models = {
    "constant": mapml.Model(bumps, likelihoods.gaussian(), {"coef": dist.Normal(0, size)}),
    "varying": mapml.Model(bumps, likelihoods.heteroscedastic(), {"coef": dist.Normal(0, np.array([[size, 1]]))}),
}
print(mapml.cross_validate(models, x, y))

figure, panels = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, layout="constrained")
for axes, (name, model) in zip(panels, models.items(), strict=True):
    plots.predictions(mapml.fit_map(model, x, y), x, y, ax=axes).set_title(f"{name} noise, with a 90% band")
    common.label(axes, options)
common.save(figure, options, __file__)
