"""The examples on images, in their quick mode."""

import re
import runpy
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from support import ROOT


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """Runs an example, and returns the numbers on each line that it printed, by the words before them."""

    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", str(tmp_path), *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000
        lines = re.findall(r"^(\S.*?)((?: +-?\d+\.\d+)+)", capsys.readouterr().out, re.MULTILINE)
        return {" ".join(words.split()): np.array(numbers.split(), float) for words, numbers in lines}

    yield run
    plt.close("all")


@pytest.fixture
def unoptimised():
    """For runs that are over long before their optimisation would pay."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.mark.slow
def test_every_classifier_reads_most_digits(run, unoptimised):
    found = run("digits")
    assert len(found) == 7
    assert all(scores[0] > 0.75 for scores in found.values())


@pytest.mark.slow
def test_a_prior_rescues_two_separable_classes(run):
    found = run("two_classes")
    assert found["Laplace"][1] > np.log(0.5) > found["ML"][1]


@pytest.mark.slow
def test_laplace_beats_its_own_network_across_a_domain_gap(run, unoptimised):
    found = run("domain_gap")
    assert found["turned 30 degrees MAP"][0] < found["as trained MAP"][0] - 0.3
    assert all(found[f"turned {a} degrees Laplace"][2] > found[f"turned {a} degrees MAP"][2] for a in (30, 45))


@pytest.mark.slow
def test_a_mixture_colours_better_than_a_gaussian(run):
    found = run("colouring")
    assert found["mixture MAP"][0] > found["Gaussian MAP"][0] + 1


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [("colouring", [], "in colour"), ("two_classes", ["--classes", 0, 7], "two different ones of 0, 1")],
)
def test_pictures_that_do_not_suit(run, tmp_path, name, arguments, cause):
    np.savez(tmp_path / "grey.npz", x=np.zeros((100, 4, 4), np.uint8), y=np.arange(100) % 2)
    with pytest.raises(SystemExit, match=cause):
        run(name, tmp_path / "grey.npz", *arguments)
