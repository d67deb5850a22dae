"""The same fits and predictions through frames and the scikit-learn wrappers. All data are simulated."""

import functools

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
from glum import GeneralizedLinearRegressor
from harness import Workload
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import mapml
from mapml import functions, interop, likelihoods

RIDGE = mapml.Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Normal(0, 1)})
LOGISTIC = RIDGE.replace(likelihood=likelihoods.bernoulli())
SIZES = [(100, 4), (10_000, 20), (500_000, 40)]
TEXT = {"colour": 3, "region": 12}  # levels


class Rows:
    """`x` as the user holds it, and coded as an array for scoring. The harness counts the array's bytes."""

    def __init__(self, given, coded):
        self.given, self.coded, self.nbytes = given, coded, coded.nbytes


def simulated(frame, rows, columns, levels_as, is_binary, random):
    table = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1))
    named, coded = {f"x{i}": column.copy() for i, column in enumerate(table.T)}, [table]
    for name, count in TEXT.items() if levels_as else ():
        positions = random.permutation(rows) % count
        named[name] = np.array([f"{name} {i:02}" for i in range(count)])[positions]
        coded.append(positions[:, None] == np.arange(1, count))
    coded = np.hstack(coded)
    y = coded @ random.normal(size=coded.shape[1]) / np.sqrt(columns) + random.logistic(size=rows)
    x = table if frame is None else frame(named)
    if levels_as == "categories":
        x = (
            x.astype(dict.fromkeys(TEXT, "category"))
            if frame is pd.DataFrame
            else x.cast({name: pl.Enum(np.unique(named[name])) for name in TEXT})
        )
    return Rows(x, coded), (y > 0) * 1.0 if is_binary else y


def peers(frame, is_binary, levels_as, rows):
    """By name, a maker of each."""

    def scikit_learn():
        last = LogisticRegression(solver="newton-cholesky") if is_binary else Ridge()
        encoder = OneHotEncoder(drop="first", sparse_output=False), list(TEXT)
        return make_pipeline(make_column_transformer(encoder, remainder="passthrough"), last) if levels_as else last

    def glum():
        family = "binomial" if is_binary else "normal"
        return GeneralizedLinearRegressor(family=family, alpha=1 / rows, l1_ratio=0, drop_first=True)

    # glum ignores text, and fails on the categories of Polars 2.
    has_glum = levels_as is None or (levels_as == "categories" and frame is pd.DataFrame)
    return {"scikit-learn": scikit_learn} | ({"glum": glum} if has_glum else {})


def title(call, way, levels_as, rows, columns):
    return f"way in: {call}, {way}{f' with {levels_as}' * bool(levels_as)}, {rows:,} x {columns}"


def fitting(way, frame, rows, columns, levels_as=None, is_binary=False):
    model = LOGISTIC if is_binary else RIDGE

    def ours(x, y):
        if frame is None:
            return (interop.Classifier if is_binary else interop.Regressor)(model).fit(x.given, y).result_
        return mapml.fit_map(model, x.given, y)

    def objective(fitted, x, y):
        if isinstance(fitted, mapml.Fit):
            coef, intercept = fitted.params["coef"], fitted.params["intercept"]
        elif hasattr(fitted, "steps"):  # Its indicators come first.
            coef, intercept = np.roll(fitted[-1].coef_.ravel(), columns), fitted[-1].intercept_
        else:
            coef, intercept = fitted.coef_.ravel(), fitted.intercept_
        f = x.coded @ coef + intercept
        return np.sum(np.logaddexp(0, f) - y * f if is_binary else (y - f) ** 2 / 2) + coef @ coef / 2

    theirs = {
        n: lambda x, y, make=m: make().fit(x.given, y) for n, m in peers(frame, is_binary, levels_as, rows).items()
    }
    data = functools.partial(simulated, frame, rows, columns, levels_as, is_binary)
    name = title("logistic" if is_binary else "ridge", way, levels_as, rows, columns)
    return Workload(name, data, {"mapml": ours, **theirs}, objective, 5e-5 * (columns + 1))


def predicting(way, frame, rows, columns, levels_as=None):
    fitted = {}

    def data(random):
        x, y = simulated(frame, rows, columns, levels_as, False, random)
        fitted["mapml"] = interop.Regressor(RIDGE).fit(x.given, y)
        fitted.update({name: make().fit(x.given, y) for name, make in peers(frame, False, levels_as, rows).items()})
        return x, y

    def ours(x, y):
        wrapper = fitted["mapml"]
        return wrapper.predict(x.given) if frame is None else mapml.predict(wrapper.result_, x.given).mean

    theirs = {
        name: lambda x, y, name=name: fitted[name].predict(x.given) for name in peers(frame, False, levels_as, rows)
    }
    name = title("predict", way, levels_as, rows, columns)
    return Workload(name, data, {"mapml": ours, **theirs}, lambda mean, x, y: np.mean((y - mean) ** 2), 1e-6)


FRAMES = {"pandas": pd.DataFrame, "Polars": pl.DataFrame}
WORKLOADS = [
    workload
    for size in SIZES
    for workload in [
        *(
            kind(way, frame, *size, levels_as)
            for kind in (fitting, predicting)
            for way, frame in FRAMES.items()
            for levels_as in (None, "categories", "text")
        ),
        fitting("pandas", pd.DataFrame, *size, is_binary=True),
        fitting("wrapper", None, *size),
        fitting("wrapper", None, *size, is_binary=True),
        predicting("wrapper", None, *size),
    ]
]
