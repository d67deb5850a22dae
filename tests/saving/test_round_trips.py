"""What is loaded is what was saved, and custom code must be handed back."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saving import cases
from saving.cases import COLUMNS, CUSTOM, Decay, T, Y

import mapml
from mapml import InputError, Model, functions, likelihoods

FILES = Path(__file__).parent / "format_1"

pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture
def again(tmp_path):
    def again(result, model=None):
        mapml.save(result, tmp_path / "result")
        return mapml.load(tmp_path / "result", model)

    return again


def assert_same(new, old):
    assert type(new) is type(old) or isinstance(old, jax.Array)
    if isinstance(old, dist.Distribution):
        assert_allclose(*(np.hstack([np.ravel(a) for a in jax.tree.leaves(d)]) for d in (new, old)), rtol=1e-6)
    elif dataclasses.is_dataclass(old):
        for field in dataclasses.fields(old):
            assert_same(getattr(new, field.name), getattr(old, field.name))
    elif isinstance(old, Mapping):
        assert_same(sorted(new.items(), key=lambda i: str(i[0])), sorted(old.items(), key=lambda i: str(i[0])))
    elif isinstance(old, list | tuple):
        for pair in zip(new, old, strict=True):
            assert_same(*pair)
    elif not isinstance(old, dist.constraints.Constraint):
        assert_array_equal(new, old, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.CASES)
def test_a_fresh_result_comes_back_field_for_field(name, again):
    result = cases.made(name)
    loaded = again(result, CUSTOM.get(name))
    assert_same(loaded, result)
    assert isinstance(result, Model) or (repr(loaded), loaded._repr_html_()) == (repr(result), result._repr_html_())
    assert_array_equal(cases.predicted(name, loaded), cases.predicted(name, result))


@pytest.mark.parametrize("name", ["path", "pose", "network", "validation", "custom"])
def test_a_loaded_result_can_be_saved_again(name, again):
    result = mapml.load(FILES / f"{name}.mapml", CUSTOM.get(name))
    assert_same(again(result, CUSTOM.get(name)), result)


def test_a_member_of_a_loaded_path_has_its_own_prior_and_refits(again):
    member = again(mapml.load(FILES / "path.mapml")[2])
    assert member.model.prior["coef"].batch_shape == () and member.model.prior["coef"].scale == 10
    assert_allclose(mapml.fit_map(member.model, T, Y).params["coef"], member.params["coef"])


def test_classes_levels_and_scaling_are_those_of_the_training_rows():
    fit = mapml.load(FILES / "softmax.mapml")
    whole, one = mapml.predict(fit, COLUMNS), mapml.predict(fit, pd.DataFrame(COLUMNS).iloc[5:6, ::-1])
    assert list(one.classes) == ["high", "low", "mid"] and "coef[site[west], mid]" in fit.names
    assert_allclose(one.probs, whole.probs[5:6])


def test_repeated_values_are_stored_once_unless_they_are_all_there_is(again, tmp_path):
    posterior = mapml.load(FILES / "network.mapml")
    assert posterior.draws["kernels"][0].strides[1] == 0
    model = again(cases.RIDGE.replace(init={"coef": np.broadcast_to(1.0, 10**5)}, fixed={"a": pd.Series([1.0, 2])}))
    assert model.init["coef"].sum() == 10**5 and list(model.fixed["a"]) == [1, 2]


def test_custom_code_must_be_handed_back():
    with pytest.raises(InputError, match=r"at function \(decay\).*model=model"):
        mapml.load(FILES / "custom.mapml")
    with pytest.raises(InputError, match=r"must be the mapml\.Model"):
        mapml.load(FILES / "custom.mapml", cases.decay)


def slower(params, x):
    return cases.decay(params, 0.999 * x)


def other_level(params):
    return dist.Normal(params["centre"], 2.0).expand([3])


BENT_OTHERWISE = functions.add(season=functions.basis(cases.waves), bend=lambda p, x: p * x["time"] ** 3)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("custom", {"function": slower}, "function computes other values"),
        ("custom", {"function": lambda p, x: p["missing"] * x}, "fails on the saved parameters.*'missing'"),
        ("custom", {"function": functions.linear()}, "at function .* none there"),
        ("custom", {"likelihood": lambda p, f, x: dist.Laplace(f, p["sigma"])}, "likelihood computes other"),
        ("custom", {"init": {"curve": {"height": 1.0}}}, r"at init\['curve'\] \(Decay\)"),
        ("sum", {"function": BENT_OTHERWISE}, "function computes other"),
        ("groups", {"function": functions.grouped(lambda p, row: p["level"], "patient", "level")}, "function computes"),
        ("groups", {"prior": {"level": other_level}}, "prior computes other"),
        ("groups", {"likelihood": likelihoods.poisson()}, r"likelihoods\.gaussian"),
        ("line", {}, r"functions\.linear"),
    ],
)
def test_a_wrong_model_is_refused(name, changes, cause):
    with pytest.raises(InputError, match=f"not the model that was saved.*{cause}"):
        mapml.load(FILES / f"{name}.mapml", CUSTOM.get(name, CUSTOM["custom"]).replace(**changes))


def test_code_may_be_rewritten_or_changed_on_purpose():
    rewritten = CUSTOM["custom"].replace(function=lambda p, t: p["curve"][0] / jnp.exp(t * p["curve"][1]))
    assert isinstance(mapml.load(FILES / "custom.mapml", rewritten).mean["curve"], Decay)
    assert mapml.load(FILES / "custom.mapml", rewritten.replace(function=slower), check=False).model.function is slower


def test_with_no_parameters_to_try_code_goes_by_its_name_and_numbers_come_from_the_file(again):
    tuned = CUSTOM["custom"].replace(prior={"sigma": dist.HalfNormal(7.0)})
    assert again(tuned, CUSTOM["custom"]).prior["sigma"].scale == 7
    with pytest.raises(InputError, match="function is slower, not decay"):
        again(tuned, tuned.replace(function=slower))


class Narrow(dist.Normal):
    pass


def test_a_distribution_of_the_users_own_is_custom_code(again):
    model = cases.RIDGE.replace(prior={"coef": Narrow(0.0, 1.0).expand([2])})
    assert again(model, model).prior["coef"].base_dist.scale == 1
    for other, cause in [(None, "Narrow"), (model.replace(prior={"coef": Narrow(0.0, 2.0).expand([2])}), "arguments")]:
        with pytest.raises(InputError, match=cause):
            again(model, other)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "init", "options"),
    [
        (lambda k: lambda p, x: p["a"] * T**k + x, {"a": 1.0}, {}),
        (lambda k: functions.mlp(2, lambda h: jnp.sin(k * h)), None, {"epochs": 1}),
    ],
    ids=["captured rows", "activation"],
)
def test_other_places_for_custom_code(again, function, init, options):
    first, same, other = (Model(function(k), likelihoods.gaussian(), init=init) for k in (1, 1, 2))
    fit = mapml.fit_ml(first, T, Y, **options)
    assert_array_equal(mapml.predict(again(fit, same), T).mean, mapml.predict(fit, T).mean)
    with pytest.raises(InputError, match="function computes other values"):
        again(fit, other)


@pytest.mark.slow
def test_an_equinox_module_a_peak_far_away_and_a_batch_made_by_vmap(again):
    equinox = pytest.importorskip("equinox")
    layer = equinox.nn.Linear(1, 1, key=jax.random.key(0))
    model = Model(lambda p, x: jax.vmap(p["layer"])(x[:, None])[:, 0], likelihoods.gaussian(), init={"layer": layer})
    assert_same(again(fit := mapml.fit_ml(model, T, Y), model), fit)

    def peak(width):
        return Model(lambda p, x: jnp.exp(-((x - p["at"]) ** 2) / width), likelihoods.gaussian(), init={"at": 502.0})

    with pytest.raises(InputError, match="computes other values"):
        again(mapml.fit_ml(peak(8), 500 + T, np.exp(-((T - 3) ** 2) / 8) + Y / 100), peak(9))

    fits = jax.vmap(lambda s: mapml.fit_map(cases.RIDGE.replace(prior={"coef": dist.Normal(0, s)}), T, Y))(T[1:4])
    loaded = again(fits)
    assert repr(loaded) == repr(fits) and np.isclose(loaded[1].model.prior["coef"].scale, T[2])
