"""NIST's Statistical Reference Datasets, with default settings throughout."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import cos, exp, pi, sin
from support import flat, reference

import mapml
from mapml import functions, likelihoods

LINEAR = {
    "Norris": functions.linear(),
    "Pontius": functions.polynomial(2),
    "NoInt1": functions.linear(intercept=False),
    "NoInt2": functions.linear(intercept=False),
    "Filip": functions.polynomial(10),
    "Longley": functions.linear(),
    **{f"Wampler{i}": functions.polynomial(5) for i in range(1, 6)},
}
EXACT = {"Wampler1", "Wampler2", "Lanczos1"}


def rise(b, x):
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def gauss(b, x):
    return b[0] * exp(-b[1] * x) + sum(b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))


def rational(b, x):
    degree = len(b) // 2
    return sum(b[k] * x**k for k in range(degree + 1)) / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))


def enso(b, x):
    waves = [(12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])]
    return b[0] + sum(c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period) for period, c, s in waves)


NONLINEAR = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": rise,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **{f"Gauss{i}": gauss for i in (1, 2, 3)},
    "Hahn1": rational,
    "Kirby2": rational,
    **{f"Lanczos{i}": lanczos for i in (1, 2, 3)},
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": rise,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - jnp.arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational,
}


def load(kind, name):
    """x, y, and a row of numbers for each parameter, which ends with its estimate and standard deviation."""
    lines = reference(f"nist/{kind}/{name}.dat").read_text().splitlines()
    rows = [found[1].split() for line in lines[:60] if (found := re.match(r"\s*[Bb]\d+ +=?([-+.\dE ]+)$", line))]
    table = np.loadtxt(lines[60:])
    y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]
    return table[:, 1:].squeeze(), y, np.array(rows, float)


@pytest.mark.parametrize("name", LINEAR)
def test_linear_problem_to_seven_digits(name):
    x, y, certified = load("lls", name)
    fit = mapml.fit_ml(mapml.Model(LINEAR[name], likelihoods.gaussian()), x, y)
    assert fit.status == (mapml.Status.EXACT_FIT if name in EXACT else mapml.Status.CONVERGED)
    np.testing.assert_allclose(flat(fit.params), certified[:, 0], rtol=1e-7)
    if name not in EXACT:
        np.testing.assert_allclose(flat(fit.std_errors), certified[:, 1], rtol=1e-7)


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_problem_to_six_digits(name, start):
    x, y, certified = load("nls", name)
    model = mapml.Model(
        lambda p, x: NONLINEAR[name](p["b"], x), likelihoods.gaussian(), init={"b": certified[:, start]}
    )
    fit = mapml.fit_ml(model, x, y)
    assert fit.converged
    np.testing.assert_allclose(fit.params["b"], certified[:, 2], rtol=1e-6)
    if name not in EXACT:
        np.testing.assert_allclose(fit.std_errors["b"], certified[:, 3], rtol=1e-4)
