"""Gaussian noise lets a few outliers drag a line away. Student-t and Laplace noise do not."""

import common
import matplotlib.pyplot as plt

import mapml
from mapml import functions, likelihoods, plots

# Belgian international calls, in millions. For 1964 to 1969 the minutes were recorded instead.
options = common.options(__doc__, ("MASS/phones", "year", "calls"))
x, y = common.load(options, least_rows=8)

noises = {"Gaussian": likelihoods.gaussian(), "Student-t": likelihoods.student_t(1), "Laplace": likelihoods.laplace()}
fits = {name: mapml.fit_ml(mapml.Model(functions.linear(), noise), x, y) for name, noise in noises.items()}
print(f"{'noise':<12}{'slope':>8}{'error':>8}{'AIC':>8}")
for name, fit in fits.items():
    print(f"{name:<12}{fit.params['coef'][0]:>8.3g}{fit.std_errors['coef'][0]:>8.2g}{fit.aic:>8.1f}")

figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
plots.predictions(fits, x, y, mass=0.5, ax=axes).set_title("Each band should hold half of the rows")
common.label(axes, options)
common.save(figure, options, __file__)
