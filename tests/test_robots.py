"""The reference figures of two real robots, and what each example on robots is meant to show."""

import re
import runpy
import sys

import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import ROOT, reference

import mapml
from mapml import functions, likelihoods


def test_odometry_gains_and_held_out_log_densities(quick_compilation):
    log = pd.read_csv(reference("robot/lost_in_the_woods/odometry_truth.csv"))
    heading = np.unwrap(log.theta_true)
    forward = np.diff(log.x_true) * np.cos(heading[:-1]) + np.diff(log.y_true) * np.sin(heading[:-1])
    x, x_test = np.split(log[["v", "omega"]].to_numpy()[1:], 2)
    y, y_test = np.split(np.column_stack([forward, np.diff(heading)]) / 0.1, 2)
    start = {"gain": np.ones(2), "bias": np.zeros(2)}
    fits = [
        mapml.fit_ml(mapml.Model(lambda p, x: p["gain"] * x + p["bias"], noise, init=start), x, y)
        for noise in (likelihoods.gaussian(), likelihoods.student_t(4), likelihoods.student_t(None))
    ]
    assert all(fit.converged for fit in fits)
    assert_allclose(fits[0].params["gain"], [0.92944, 0.92715], atol=5e-6)
    assert_allclose(fits[0].params["sigma"], [0.05795, 0.07599], atol=5e-6)
    densities = [mapml.predict(fit, x_test).log_prob(y_test).mean() for fit in fits]
    assert_allclose(densities, [1.97013, 2.36832, 2.41400], atol=5e-6)


def wall_following_accuracy(estimator, function, prior=None):
    log = pd.read_csv(reference("robot/wall_following/sensor_readings_24.csv"))
    y, x = log.pop("action").to_numpy(str), log.to_numpy()
    fit = estimator(mapml.Model(function, likelihoods.categorical(), prior), x[:3819], y[:3819])
    assert fit.converged
    return np.mean(mapml.predict(fit, x[3819:]).labels == y[3819:])


def test_wall_following_by_softmax(quick_compilation):
    assert_allclose(wall_following_accuracy(mapml.fit_ml, functions.linear()), 0.7031, atol=5e-5)


@pytest.mark.slow
def test_wall_following_by_a_network():
    assert wall_following_accuracy(mapml.fit_map, functions.mlp([32]), {"kernels": dist.Normal(0, 1)}) >= 0.89


@pytest.fixture
def table_of(monkeypatch, tmp_path, capsys, quick_compilation):
    """Runs an example, and gives the numbers in each row of the table that it prints."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", str(tmp_path), *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        text = capsys.readouterr().out
        assert text.startswith(f"Data: {arguments[0] if arguments else 'simulated'}")
        rows = re.findall(r"^(\S.*?)  +(-?\d.*)", text, re.MULTILINE)
        return {title: [float(cell) for cell in re.findall(r"-?[\d.]+", cells)] for title, cells in rows}

    yield run
    plt.close("all")


@pytest.mark.slow
def test_heavy_tails_predict_steps_better_and_a_posterior_covers_the_path(table_of):
    *gains, density, radius, holds = pd.DataFrame(table_of("motion_model")).iloc
    assert_allclose([gain["Student-t ML"] for gain in gains], 0.93, atol=0.02)
    assert density["Student-t ML"] > density["Gaussian ML"] + 0.1
    assert radius["t, 30 rows, Laplace"] > 1.5 * radius["t, 30 rows, MAP"]
    assert holds["t, 30 rows, Laplace"] >= 80 > max(holds["t, 30 rows, ML"], holds["t, 30 rows, MAP"])


def test_a_faulty_log_is_refused_with_its_cause(table_of, tmp_path):
    path, header = tmp_path / "log.csv", "t,v,omega,x_true,y_true,theta_true,true_valid\n"
    text = header + "".join(f"{k / 10},0.5,0,{k / 20},0,0,1\n" for k in range(400))
    for broken, cause in [
        (text.replace(",", ";"), "comma-separated"),
        ("Run 1\n" + text, "header on the first row"),
        (text.replace(",0.5,0,", ',"0,5",0,'), "'0,5' in data row 1"),
        (text + "40,0.5,,20,0,0,1\n", "'omega' has nothing in data row 401"),
        (text + "0,0.5,0,20,0,0,1\n", "increase, but does not in data row 401"),
        (text + "40,0.5,0,20,0,359,1\n", "radians"),
        (text.replace(",1\n", ",0\n"), "true_valid"),
        (header, "400 rows or more"),
    ]:
        path.write_text(broken)
        with pytest.raises(SystemExit, match=cause):
            table_of("motion_model", path)


@pytest.mark.slow
def test_a_gaussian_shortens_the_bones_and_a_mixture_keeps_both_poses(table_of):
    table = table_of("symmetric_pose")
    worst, _, thigh, distance = table.pop("Gaussian MAP")
    assert thigh < 36 and distance > 30
    assert list(table) == ["mixture ML", "mixture MAP", "mixture Laplace"]
    for density, _, thigh, distance in table.values():
        assert density > worst + 10 and abs(thigh - 45) < 1 and distance < 4


@pytest.mark.slow
def test_a_gaussian_hits_the_obstacle_and_a_mixture_passes_it(table_of):
    collisions = {name: row[1] for name, row in table_of("avoid_obstacle").items()}
    assert collisions.pop("Gaussian MAP") >= 6  # of 10
    assert collisions == {"mixture ML": 0, "mixture MAP": 0, "mixture Laplace": 0}
