"""The likelihood rises with every degree, but the evidence prefers the simplest polynomial that is adequate."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods

options = common.options(__doc__, common.DEMAND)
x, y = common.load(options, least_rows=30)
rows = np.unique(np.linspace(0, len(y) - 1, 120).astype(int))
x, y, degrees = x[rows], y[rows], range(1, 8)
# The evidence is the likelihood averaged over the prior, so every parameter needs a proper one.
prior = {
    "coef": dist.Normal(0, 10 * y.std()),
    "intercept": dist.Normal(y.mean(), 10 * y.std()),
    "sigma": dist.HalfNormal(y.std()),
}

best_fit, evidence = [], []
print("degree   greatest log likelihood   log evidence")
for degree in degrees:
    model = mapml.Model(functions.polynomial(degree, domain=(x.min(), x.max())), likelihoods.gaussian(), prior)
    best_fit.append(mapml.fit_ml(model, x, y).log_likelihood)
    evidence.append(mapml.fit_laplace(model, x, y).log_evidence)
    print(f"{degree:>6} {best_fit[-1]:>25.1f} {evidence[-1]:>14.1f}")
print(f"\nOn {len(y)} rows the evidence prefers degree {degrees[np.argmax(evidence)]}.")

figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
axes.plot(degrees, best_fit, "o-", color="C3", label="greatest log likelihood")
axes.plot(degrees, evidence, "o-", color="C0", label="log evidence")
axes.plot(degrees[np.argmax(evidence)], max(evidence), "o", markersize=15, color="C0", fillstyle="none")
axes.set(xlabel="degree", ylabel="nats")
axes.legend()
common.save(figure, options, __file__)
