"""Data frames, against the same fits on arrays that are coded here."""

import datetime
import decimal
import subprocess
import sys
import tracemalloc

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from support import LINE, LOGISTIC, flat

import mapml
from mapml import InputError, Model, fit_map, fit_ml, functions, likelihoods, predict
from mapml.data import inputs, matched_tables

pytestmark = pytest.mark.usefixtures("quick_compilation")

ROWS = 30
_random = np.random.default_rng(0)
SIZE = _random.uniform(1, 9, ROWS)
COLOUR = np.resize(["red", "blue", "green", "red"], ROWS)
PRICE = 2 * SIZE + 3 * (COLOUR == "red") + _random.normal(size=ROWS)
COLUMNS = {"size": SIZE, "colour": COLOUR.tolist()}
CODED = np.column_stack([SIZE, COLOUR == "green", COLOUR == "red"])
KNOWN = pd.DataFrame(COLUMNS | {"y": PRICE})
JUNK = {
    "id": [f"row {i}" for i in range(ROWS)],
    "day": [datetime.date(2020, 1, 1 + i) for i in range(ROWS)],
    "gaps": np.where(SIZE > 5, np.nan, SIZE),
}
NAMES = ["coef[size]", "coef[colour[green]]", "coef[colour[red]]", "intercept", "sigma"]
RIDGE = LINE.replace(prior={"coef": dist.Normal(0, 2)})
libraries = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, dict])


def with_cell(values, row, cell):
    return [cell if i == row else value for i, value in enumerate(values)]


@libraries
def test_text_becomes_indicators_and_prediction_goes_by_name(frame):
    fit, peer = fit_ml(LINE, frame(COLUMNS), PRICE), smf.ols("y ~ colour + size", KNOWN).fit()
    assert fit.names == NAMES
    assert "coef[colour[red]]" in fit._repr_html_()
    assert_allclose(flat(fit.params), peer.params.iloc[[0, 3, 1, 2]])
    assert_allclose(flat(fit.std_errors), peer.bse.iloc[[0, 3, 1, 2]])
    new = {"note": [None, "n/a"], "colour": ["red", "red"], "size": [1, 20]}
    assert_allclose(predict(fit, frame(new)).mean, peer.predict(pd.DataFrame(new)))
    assert_allclose(fit.model.function(fit.params, frame(new)), peer.predict(pd.DataFrame(new)))


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (pd.Categorical(COLOUR, ["pink", "red", "green", "blue"]), ("red", "green", "blue")),
        (pd.Series(COLOUR, dtype=pd.CategoricalDtype(["red", "green", "blue"], True)), ("red", "green", "blue")),
        (pl.Series(COLOUR, dtype=pl.Enum(["red", "pink", "green", "blue"])), ("red", "green", "blue")),
        (pl.Series(COLOUR, dtype=pl.Categorical), ("blue", "green", "red")),
        (pd.Series(COLOUR, dtype=object), ("blue", "green", "red")),
        (pd.Series(COLOUR, dtype="string"), ("blue", "green", "red")),
        (COLOUR.astype("S"), ("blue", "green", "red")),
        (pd.Series(np.resize([8, 10, 6, 8], ROWS), dtype="category"), (6, 8, 10)),
        (pd.Series(np.resize(["8", "4", "6", "8"], ROWS), dtype="category"), ("4", "6", "8")),
        (pd.cut(np.resize([8, 4, 6, 8], ROWS), [0, 5, 7, 10]), ("(0, 5]", "(5, 7]", "(7, 10]")),
    ],
)
def test_levels_keep_their_own_order_and_only_those_that_occur(column, levels):
    x = (pl.DataFrame if isinstance(column, pl.Series) else pd.DataFrame)({"size": SIZE, "kind": column})
    fit = fit_ml(LINE, x, PRICE)
    assert fit.model.function.coding == (1, levels)
    assert_allclose(predict(fit, x).mean, predict(fit_ml(LINE, CODED, PRICE), CODED).mean)


def test_nullable_boolean_and_decimal_types():
    count, flag = np.arange(ROWS) % 7, COLOUR == "red"
    expected = flat(fit_ml(LINE, np.column_stack([SIZE, count, flag]), PRICE).params)
    columns = {"size": SIZE, "count": count, "flag": flag}
    for x, y in [
        (pd.DataFrame(columns).convert_dtypes(), pd.Series(PRICE, dtype="Float64")),
        (pd.DataFrame(columns).astype(object), pd.Series(map(decimal.Decimal, PRICE))),
        (pl.DataFrame(columns).cast({"count": pl.Decimal(5, 2)}), pl.Series(PRICE)),
        (pl.DataFrame(columns).cast({"count": pl.UInt8}), pl.DataFrame({"price": PRICE})),
        (pl.DataFrame(columns).cast({"count": pl.Int128}), PRICE),
        (pd.DataFrame(columns), pl.LazyFrame({"price": PRICE})),
        (pl.DataFrame(columns), pd.DataFrame({"price": PRICE}).convert_dtypes()),
    ]:
        assert_allclose(flat(fit_ml(LINE, x, y).params), expected)


FAULTS = [
    (with_cell(SIZE.round(1).astype(str).tolist(), 7, "84,5"), "numbers as text.*'84,5' at row 7.*decimal"),
    (with_cell(SIZE.round().astype(str).tolist(), 7, "n/a"), "numbers as text.*'n/a' at row 7.*Convert"),
    (["$1,200", "$30"] * 15, "numbers as text.*row 0.*categorical"),
    (JUNK["id"], "identifier.*'row 0' is only at row 0.*Drop"),
    (JUNK["day"], "2020.*row 0.*days since"),
    ([datetime.datetime(2020, 1, 2, 3)] * ROWS, "2020.*row 0.*days since"),
    ([datetime.timedelta(1)] * ROWS, "row 0.*days since"),
    (["2020-01-02", "2020-01-03"] * 15, "dates.*row 0.*days since"),
    (["2.1.2020", "3 Feb 2020"] * 15, "dates.*row 0.*days since"),
    (with_cell(COLUMNS["colour"], 4, None), "empty at row 4.*fill"),
    (with_cell(COLUMNS["colour"], 4, " "), "empty at row 4.*fill"),
    (with_cell(range(ROWS), 4, None), "at row 4.*fill"),
    (with_cell([True, False] * 15, 4, None), "at row 4.*fill"),
]


@libraries
@pytest.mark.parametrize(("column", "message"), FAULTS)
def test_a_bad_column_is_named_with_its_row_and_remedy(frame, column, message):
    with pytest.raises(InputError, match=r"x\['bad'\].*" + message):
        fit_ml(LINE, frame({"size": SIZE, "bad": column}), PRICE)


@pytest.mark.parametrize("dtype", ["Int64", "Float32", "boolean", "string", "category"])
def test_an_empty_nullable_cell(dtype):
    column = pd.Series(with_cell([1, 0] * 15, 3, None), index=np.arange(ROWS) + 50, dtype=object).astype(dtype)
    with pytest.raises(InputError, match=r"x\['a'\].*row 3.*fill.*iloc"):
        fit_ml(LINE, column.to_frame("a"), PRICE)


@libraries
def test_what_prediction_refuses(frame):
    fit = fit_ml(LINE, COLUMNS, PRICE)
    for new, message in [
        ({"size": [1, 2], "colour": ["red", "Red"]}, r"'colour'\] has 'Red' at row 1.*Did you mean 'red'.*refit"),
        ({"size": [1], "colour": [2]}, r"'colour'\] has 2 at row 0"),
        ({"size": ["big", "small"], "colour": ["red", "red"]}, r"'size'\] has 'big' at row 0"),
        ({"size": [1], "color": ["red"]}, "no column 'colour'.*Did you mean 'color'"),
        ({"size": [], "colour": []}, "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(fit, frame(new))
    with pytest.raises(InputError, match="by name"):
        predict(fit, CODED)
    with pytest.raises(InputError, match="'red' at row 0"):
        predict(fit_ml(LINE, CODED, PRICE), frame(COLUMNS))


def test_the_categories_zero_and_one_are_levels_like_any_others():
    fit = fit_ml(LINE, pd.DataFrame({"arm": pd.Categorical(np.arange(ROWS) % 2)}), PRICE)
    assert_allclose(predict(fit, {"arm": [1]}).mean, PRICE[1::2].mean())
    with pytest.raises(InputError, match="has 2 at row 0, a level that was not seen"):
        predict(fit, {"arm": [2]})


def test_blank_labels_and_dates_are_no_targets():
    with pytest.raises(InputError, match=r"missing label at row 3.*fill.*'kind'"):
        fit_ml(LOGISTIC, SIZE, pl.Series("kind", with_cell(["a", "b"] * 15, 3, "")))
    with pytest.raises(InputError, match=r"row 0.*days since.*'day'"):
        fit_ml(LINE, SIZE, pl.DataFrame({"price": PRICE, "day": JUNK["day"]}))


def test_targets_are_named_and_indexes_must_agree():
    x, y = pd.DataFrame(COLUMNS), pd.Series(PRICE, name="price")
    for bad in (y.mask(y.index == 2), pl.Series("price", with_cell(PRICE, 2, None)), y.mask(y.index == 2).to_frame()):
        with pytest.raises(InputError, match=r"y has NaN at row 2.*'price'"):
            fit_ml(LINE, x, bad)
    fit, back = fit_ml(LINE, x, y), y[::-1]
    for call in [
        lambda: fit_ml(LINE, x, back),
        lambda: fit_ml(LINE, x, y, weights=back),
        lambda: fit_ml(LINE, {"a": y, "b": back}, PRICE),
        lambda: mapml.compare(LINE, x, y, test=(x, back)),
        lambda: mapml.cross_validate(LINE, x, y, folds=back > 10),
        lambda: mapml.fit_batch(LINE, x, [y, back]),
        lambda: mapml.plots.residuals(fit, x, back),
    ]:
        with pytest.raises(InputError, match=r"indexes.*row 0 is 0 in one and 29"):
            call()


def test_repeated_and_odd_names():
    x = pd.concat([pd.DataFrame(COLUMNS), pd.Series(SIZE**2), *[pd.Series(SIZE, name="twice")] * 2], axis=1)
    with pytest.raises(InputError, match="several columns named 'twice'"):
        fit_ml(LINE, x, PRICE)
    fit = fit_ml(LINE.replace(function=functions.linear(columns=[0, "size"])), x, PRICE)
    assert_allclose(np.roll(flat(fit.params), -1), np.polyfit(SIZE, PRICE, 2))


def test_a_series_is_a_frame_of_one_column():
    fit = fit_ml(LINE, pl.Series("size", SIZE), PRICE)
    assert fit.names[0] == "coef[size]"
    for new in ([2.0], [[2.0]], pd.Series([2.0]), {"size": [2.0]}):
        assert_allclose(predict(fit, new).mean, np.polyval(np.polyfit(SIZE, PRICE, 1), [2.0]))
    with pytest.raises(InputError, match="no column 'size'"):
        predict(fit, pd.Series([2.0], name="weight"))
    assert_allclose(predict(fit_ml(LINE, pd.Series(COLOUR), PRICE), ["red"]).mean, PRICE[COLOUR == "red"].mean())


def test_a_polynomial_never_squares_an_indicator():
    x = pd.DataFrame(COLUMNS | {"new": np.arange(ROWS) % 3 == 0})
    peer = smf.ols("y ~ (size + colour + new)**2 + I(size**2)", x.assign(y=PRICE)).fit()
    for domain in (None, (0, 10), [(0, 10)]):
        fit = fit_ml(LINE.replace(function=functions.polynomial(2, domain=domain)), x, PRICE)
        assert fit.converged
        assert_allclose(predict(fit, x).mean, peer.fittedvalues)
        assert_allclose(fit.model.function(fit.params, x), peer.fittedvalues)
    assert {"coef[size colour[red]]", "coef[colour[red] new]", "coef[size^2]"} < set(fit.names)


@libraries
def test_only_columns_that_are_read_are_checked(frame):
    x = frame(JUNK | COLUMNS | {"error": np.linspace(1, 2, ROWS)})
    parts = functions.add(
        kind=functions.linear(columns="colour"), size=functions.basis(lambda x: np.stack([x["size"]], axis=1))
    )
    fit = fit_ml(Model(parts, lambda p, f, x: dist.Normal(f, x["error"])), x, PRICE)
    peer = smf.wls("y ~ colour + size", KNOWN, weights=np.linspace(1, 2, ROWS) ** -2).fit()
    assert_allclose(predict(fit, x).mean, peer.fittedvalues)
    assert "kind.coef[colour[red]]" in fit.names

    def slope_on(name):
        return Model(lambda p, x: p["slope"] * x[name], likelihoods.gaussian(), init={"slope": 1})

    assert_allclose(fit_ml(slope_on("size"), x, PRICE).params["slope"], SIZE @ PRICE / (SIZE @ SIZE))
    for name, message in [("gaps", "NaN at row 0"), ("day", "row 0.*days since"), ("colour", "row 0.*factorize")]:
        with pytest.raises(InputError, match=rf"x\['{name}'\].*{message}"):
            fit_ml(slope_on(name), x, PRICE)


@pytest.mark.slow
def test_own_code_reads_columns_that_a_ready_function_reads_too():
    group = np.arange(ROWS) % 3
    x = pd.DataFrame({"size": SIZE, "group": pd.Categorical(group)})
    model = Model(functions.linear(), lambda p, f, x: dist.Normal(f, p["spread"][x["group"]] * x["size"]))
    params = {"coef": np.array([2.0, 1, -1]), "intercept": 0.5, "spread": np.array([1.0, 2, 3])}
    expected = dist.Normal(2 * SIZE + np.array([0.5, 1.5, -0.5])[group], (group + 1) * SIZE).log_prob(PRICE).sum()
    assert_allclose(mapml.log_likelihood(model, params, x, PRICE), expected, rtol=1e-5)


@pytest.mark.slow
def test_traced_columns_join_text_and_groups_ignore_it():
    fit = fit_ml(LINE, COLUMNS, PRICE)
    slopes = jax.grad(lambda size: predict(fit, COLUMNS | {"size": size}).mean.sum())(SIZE)
    assert_allclose(slopes, fit.params["coef"][0], rtol=1e-5)
    means = Model(functions.grouped(lambda p, row: p["mean"], "group", "mean"), likelihoods.gaussian(1))
    x = pd.DataFrame(JUNK | {"group": np.arange(ROWS) % 3})
    assert_allclose(
        fit_ml(means.replace(init={"mean": np.zeros(3)}), x, PRICE).params["mean"], PRICE.reshape(-1, 3).mean(0)
    )


def test_resampling_keeps_the_levels_of_all_rows():
    x, coded = pl.DataFrame(COLUMNS), CODED
    folds = np.where(COLOUR == "blue", 0, np.arange(ROWS) % 3)  # One fold holds every row of the baseline.
    scaled = RIDGE.replace(function=functions.linear(standardize=True))
    for estimator in (fit_map, lambda model, x, y: fit_map(model, x, y)):
        found, expected = (mapml.cross_validate(scaled, a, PRICE, folds, estimator) for a in (x, coded))
        assert_allclose(found.log_density["model"], expected.log_density["model"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda x: mapml.fit_laplace(RIDGE, x, PRICE).mean,
        lambda x: mapml.compare(RIDGE, x, PRICE, test=(x, PRICE)).scores["map"][:],
        lambda x: mapml.fit_batch(RIDGE, x, [PRICE, -PRICE]).params,
        lambda x: mapml.fit_path(RIDGE, x, PRICE, "coef", [0.5, 2]).params,
        lambda x: mapml.tune_prior(RIDGE, x, PRICE, "coef").prior["coef"].scale,
        lambda x: mapml.tune_prior(RIDGE, x, PRICE, "coef", by="cv", scales=[1e-3, 3]).prior["coef"].scale,
        lambda x: predict(mapml.bootstrap(RIDGE, x, PRICE, draws=8), x).mean,
        lambda x: mapml.simulate(RIDGE, mapml.init_params(RIDGE, x, PRICE), x, 0),
        lambda x: jax.grad(mapml.log_posterior, 1)(RIDGE, mapml.init_params(RIDGE, x, PRICE), x, PRICE),
        lambda x: jax.jit(lambda fit: predict(fit, x).mean)(fit_map(RIDGE, x, PRICE)),
        lambda x: fit_map(LOGISTIC.replace(prior=RIDGE.prior), x, pl.Series(np.where(PRICE > 11, "hi", "lo"))).params,
        lambda x: predict(fit_map(LINE.replace(function=functions.mlp(3)), x, PRICE, epochs=5), x).mean,
        lambda x: mapml.plots.contours(RIDGE, x, PRICE, ["intercept", "sigma"]).get_xlim(),
    ],
)
@pytest.mark.filterwarnings("ignore:The largest scale")
def test_every_call_takes_frames(call):
    expected = jax.tree.leaves(call(CODED))
    for frame in (pd.DataFrame, pl.LazyFrame):
        for found, wanted in zip(jax.tree.leaves(call(frame(COLUMNS))), expected, strict=True):
            assert_allclose(found, wanted, rtol=1e-5)
    plt.close("all")


def test_messages_name_the_level_at_fault():
    with pytest.warns(mapml.FitWarning, match=r"colour\[green\]"):
        fit_ml(LOGISTIC, COLUMNS, (COLOUR == "green") | (np.arange(ROWS) % 3 == 0))


def test_plots_name_columns_and_levels():
    x, y = pd.DataFrame(COLUMNS | JUNK), pl.DataFrame({"price": PRICE})["price"]
    ax = mapml.plots.predictions(fit_ml(LINE.replace(function=functions.linear(columns="colour")), x, y), x, y)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("colour", "price")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["blue", "green", "red"]
    assert_allclose(ax.lines[0].get_ydata()[::3], pd.Series(PRICE).groupby(COLOUR).mean())
    own = Model(lambda p, x: p["slope"] * x["size"], likelihoods.gaussian(), init={"slope": 1})
    assert mapml.plots.predictions(fit_ml(own, x, y), x, y).get_xlabel() == "size"
    plt.close("all")


def test_a_numeric_frame_is_copied_once_at_most():
    table = np.random.default_rng(0).normal(size=(100_000, 8))
    whole = pd.DataFrame(table, columns=list("abcdefgh"))
    assert np.shares_memory(inputs(LINE, whole).table, whole["a"].to_numpy())
    for x in (
        whole.assign(a=table[:, 0].copy()),
        pl.DataFrame({name: whole[name].to_numpy().copy() for name in whole}),
    ):
        tracemalloc.start()
        found, peak = inputs(LINE, x).table, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.3 * table.nbytes
        assert np.array_equal(found, table)
        assert found.flags.c_contiguous


def test_neighbours_tables_are_matched_by_name():
    train, queries = matched_tables(
        train=pd.DataFrame({"a": [1, 2], "b": [3, 4]}), queries=pl.LazyFrame({"b": [5], "note": ["x"], "a": [6]})
    )
    assert (train.tolist(), queries.tolist()) == ([[1, 3], [2, 4]], [[6, 5]])
    found = mapml.neighbors.classify(
        pd.DataFrame({"a": [0, 9], "b": [9, 0]}), pl.Series(["u", "v"]), {"b": [1], "a": [8]}
    )
    assert found.labels.tolist() == ["v"]
    with pytest.raises(InputError, match=r"train\['colour'\] has 'red' at row 0"):
        matched_tables(train=COLUMNS, queries=COLUMNS)


def test_too_many_indicators_are_refused():
    with pytest.raises(InputError, match=r"x\['shop'\] has 10,000 levels.*limit"):
        inputs(LINE, pd.DataFrame({"shop": pd.Categorical(np.arange(30_000) % 10_000)}))


@pytest.mark.slow
def test_arrays_and_dicts_import_no_frame_library():
    code = (
        "import sys, mapml; from mapml import functions as f, likelihoods as l;"
        "mapml.init_params(mapml.Model(f.linear(), l.gaussian()), {'a': [1, 2], 'b': ['u', 'v']}, [1, 2]);"
        "assert not {'narwhals', 'pandas', 'polars', 'sklearn', 'arviz'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
