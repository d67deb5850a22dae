"""A slice of `benchmarks/stress.py`: seeded problems in awkward units, each judged by an independent solver."""

import dataclasses

import numpy as np
import pytest
from sweep import verdicts
from sweep.problems import Structure, draw, structures
from sweep.verdicts import Verdict, judge

pytestmark = pytest.mark.usefixtures("quick_compilation")
SOUND = {Verdict.RIGHT, Verdict.RIGHTLY_FLAGGED}


@pytest.mark.parametrize(
    "kind",
    [
        ("add", "gaussian", "flat"),
        ("linear", "bernoulli", "flat"),
        ("custom line", "poisson", "Normal"),
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in [("polynomial", "categorical", "Laplace"), ("linear", "laplace", "Uniform")]
        ),
    ],
    ids=" ".join,
)
def test_the_verdict_the_optimum_and_the_errors_are_right(kind):
    structure = Structure(*kind, rows=14, is_map=kind[2] != "flat", is_weighted=True, has_noise_prior=False)
    found = {seed: judge(draw(structure, seed)) for seed in range(30)}
    assert not {seed: words for seed, words in found.items() if words[0] not in SOUND}
    assert sum(verdict == Verdict.RIGHT for verdict, _ in found.values()) >= 5


def test_the_reference_catches_a_wrong_answer(monkeypatch):
    problem = draw(Structure("add", "gaussian", "flat", 14, False, True, False), 1)
    fit = verdicts.fitted(problem)
    assert judge(problem)[0] == Verdict.RIGHT
    moved = fit.params | {"sigma": fit.params["sigma"] * (1 + 0.1 * fit.std_errors["sigma"] / fit.params["sigma"])}
    for changes in (
        {"params": moved},
        {"variances": 1.1 * fit.variances},
        {"log_likelihood": fit.log_likelihood + 0.1},
    ):
        monkeypatch.setattr(verdicts, "fitted", lambda _, changes=changes: dataclasses.replace(fit, **changes))
        assert judge(problem)[0] == Verdict.WRONG


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "expected"),
    [
        pytest.param((21, 2, 23), Verdict.RIGHTLY_FLAGGED, id="a lasso's tie that a strong signal tilts"),
        pytest.param((22, 10, 3), Verdict.RIGHT, id="a corner of a box far from zero"),
        pytest.param((23, 20, 34), Verdict.RIGHT, id="an optimum barely off its kink"),
        pytest.param((23, 24, 4), Verdict.RIGHTLY_FLAGGED, id="a peak on one row under Laplace noise"),
        pytest.param((26, 31, 5), Verdict.RIGHTLY_FLAGGED, id="a collapse on some rows that a prior halts"),
        pytest.param((31, 29, 30), Verdict.RIGHT, id="Laplace noise finer than the log of a bounded parameter"),
        pytest.param((11, 20, 19), Verdict.RIGHT, id="a Student t that collapses on two rows"),
        pytest.param((0, 5, 8), Verdict.RIGHT, id="a bounded prior that would call the signal noise"),
        pytest.param((0, 9, 8), Verdict.RIGHT, id="a heavy-tailed prior with a mode at its centre"),
        pytest.param((0, 23, 4), Verdict.RIGHT, id="a narrow valley that the map to a bound bends"),
        pytest.param((0, 26, 4), Verdict.RIGHTLY_FLAGGED, id="a lasso's tie under Laplace noise"),
        pytest.param((0, 29, 4), Verdict.RIGHT, id="errors of bounded parameters under Laplace noise"),
        pytest.param((0, 29, 1), Verdict.RIGHT, id="Laplace noise in the last digits of y"),
        pytest.param((0, 45, 9), Verdict.RIGHT, id="a saddle of a linear function"),
        pytest.param((0, 70, 4), Verdict.RIGHTLY_FLAGGED, id="counts with no overdispersion"),
        pytest.param((1, 12, 21), Verdict.RIGHTLY_FLAGGED, id="a curve that tends to a line"),
        pytest.param((1, 18, 10), Verdict.RIGHT, id="df on its way back from infinity"),
        pytest.param((1, 24, 0), Verdict.RIGHT, id="a trust region that stiff axes cramp"),
        pytest.param((1, 26, 2), Verdict.RIGHT, id="heavy weights under Laplace noise"),
        pytest.param((1, 62, 11), Verdict.RIGHT, id="a kink at the end of a narrow valley"),
        pytest.param((1, 64, 11), Verdict.RIGHT, id="a coordinate that leaves one bound for the middle"),
        pytest.param((2, 16, 12), Verdict.RIGHTLY_FLAGGED, id="a ridge between bounds"),
        pytest.param((2, 28, 8), Verdict.RIGHT, id="Laplace noise in a bent valley"),
        pytest.param((2, 35, 3), Verdict.RIGHT, id="a bound that nothing presses against"),
        pytest.param((2, 42, 24), Verdict.RIGHT, id="a custom softmax far from the origin"),
        pytest.param((2, 62, 8), Verdict.RIGHTLY_FLAGGED, id="a lasso's tie that rounding tilts"),
        pytest.param((3, 10, 21), Verdict.RIGHTLY_FLAGGED, id="a ridge that ends on a bound"),
        pytest.param((3, 28, 17), Verdict.RIGHT, id="a path that rounding ends before it is straight"),
        pytest.param((3, 71, 0), Verdict.RIGHT, id="a start on a bound, in small units"),
        pytest.param((4, 34, 16), Verdict.RIGHT, id="a coordinate so near its bound that it seems flat"),
        pytest.param((4, 44, 0), Verdict.RIGHT, id="coordinates deep inside their kinks"),
        pytest.param((4, 45, 17), Verdict.RIGHT, id="the curvature of a softmax whose logits shift a long way"),
        pytest.param((5, 11, 32), Verdict.RIGHT, id="a bound that a narrow valley leads away from"),
        pytest.param((5, 27, 14), Verdict.RIGHTLY_FLAGGED, id="a heavy tail that outweighs Laplace noise"),
    ],
)
def test_problems_that_once_went_wrong(seed, expected):
    verdict, grounds = judge(draw(list(structures(seed[0]))[seed[1]], seed))
    assert verdict == expected, grounds


@pytest.mark.slow
def test_kinks_that_cannot_be_sharpened_enough_are_not_called_converged():
    assert judge(draw(list(structures(21))[24], (21, 24, 1)))[0] in (Verdict.RIGHT, Verdict.WRONGLY_FLAGGED)


@pytest.mark.slow
def test_a_spike_on_one_row_is_not_a_peak_of_no_width():
    assert judge(draw(list(structures(31))[29], (31, 29, 7)))[0] != Verdict.WRONG


@pytest.mark.slow
def test_a_box_across_which_the_objective_is_level_is_not_left():
    problem = draw(list(structures(6))[40], (6, 40, 11))
    fit = verdicts.fitted(problem)
    assert not fit.converged and (abs(fit.params["coef"]) <= problem.scale[:, 0]).all()


@pytest.mark.slow
def test_a_verdict_near_the_limit_of_rounding_does_not_depend_on_the_order_of_the_rows():
    problem = draw(list(structures(5))[11], (5, 11, 32))
    orders = [np.random.default_rng(seed).permutation(len(problem.y)) for seed in range(12)]
    assert all(verdicts.fitted(problem._replace(x=problem.x[o], y=problem.y[o])).converged for o in orders)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [114, 233, 317])
def test_copies_of_a_column_in_a_box_are_not_identified(seed):
    problem = draw(Structure("linear", "laplace", "Uniform", 14, True, True, False), seed)
    assert judge(problem)[0] == Verdict.RIGHTLY_FLAGGED
