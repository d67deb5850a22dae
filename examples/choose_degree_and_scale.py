"""Choose a polynomial's degree by cross-validation, or keep a high degree and let the data set the prior."""

import common
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist

import mapml
from mapml import functions, likelihoods, plots

options = common.options(__doc__, common.DEMAND)
x, y = common.load(options, least_rows=60)


def polynomial(degree, scale=None):
    function = functions.polynomial(degree, domain=(x.min(), x.max()))
    return mapml.Model(function, likelihoods.gaussian(), {"coef": scale and dist.Normal(0, scale)})


by_degree = mapml.cross_validate({degree: polynomial(degree) for degree in (1, 2, 3, 6, 12)}, x, y)
print(by_degree)
by_scale = mapml.cross_validate({s: polynomial(12, s) for s in y.std() * np.geomspace(0.01, 1000, 16)}, x, y)
evident = mapml.tune_prior(polynomial(12, 1.0), x, y, "coef").prior["coef"].scale
print(f"\nAt degree 12, cross-validation picks the prior scale {by_scale.best:.3g}, and the evidence {evident:.3g}")

figure, panels = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
plots.validation_curve(by_degree, ax=panels[0]).set(xlabel="degree", title="No prior")
plots.validation_curve(by_scale, ax=panels[1]).set(xlabel="scale of the prior", title="Degree 12 (dotted: by evidence)")
panels[1].axvline(evident, color="0.3", linestyle=":")
common.save(figure, options, __file__)
