"""The manual, the examples, and the direction of imports."""

import ast
import importlib
import inspect
import re
import runpy
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from support import ROOT

import mapml

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK_PAGES = {"README.md", "tutorial.md"}
LAYERS = [
    *[
        "errors",
        "metrics",
        "status",
        "arrays",
        "special",
        "compiling",
        "threads",
        "memory",
        "devices",
        "lazy",
        "passes",
        "progress",
    ],
    *["progress", "model", "data", "labels", "results", "mixtures", "likelihoods", "networks", "groups", "functions"],
    *["objective", "solvers", "estimation", "densities", "prediction", "posterior", "neighbors", "selection"],
    *["vision", "plots", "saving", "interop"],
]
EXAMPLES = {
    "choose_degree_and_scale": r"\n[236] +\(best\)",
    "ridge_and_lasso": r"lasso: .* keeps cyl, hp, wt",
    "robust_noise": r"Gaussian +5\.04[\s\S]*Student-t +1\.1",
    "varying_noise": r"varying \(best\)",
    "compare_estimators": r"test log density +-\S+e\+0\d +-4\.\d+ +-4\.\d+ +-4\.\d+",
    "electricity_demand": r"RMSE of the cubic: 19\.",
    "occams_razor": "prefers degree 2",
    "plausible_hypotheses": "mean sd of the curve",
    "polynomial_degree": r"9 +\S+ +\S+e\+05 +\S+ +22\.",
    "recover_formula": r"c x\^a y\^b: predicts 225 at",
}
TESTED_ELSEWHERE = {
    "scale/test_files.py": ["larger_than_memory"],
    "scale/test_sharded.py": ["sharded_rows"],
    "test_image_examples.py": ["colouring", "digits", "domain_gap", "two_classes"],
    "test_robots.py": ["avoid_obstacle", "motion_model", "symmetric_pose"],
    "vision/test_calibration.py": ["calibrate_camera"],
}
SHARED_BY_EXAMPLES = {"common", "pictures"}


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name not in QUICK_PAGES)) for page in PAGES],
)
def test_a_page_runs_and_its_links_lead_somewhere(page):
    text, names = page.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, str(page), "exec"), names)
    assert all((page.parent / target).exists() for target in re.findall(r"\]\((?!https:)([\w./-]+)", text))


def test_the_readme_links_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_links_to_headings_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], page.name


def public_names(module):
    own = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return getattr(module, "__all__", None) or [name for name in own if not name.startswith("_")]


def test_the_api_page_has_every_public_name_with_its_true_arguments():
    _, *parts = re.split(r"^## `([\w.]+)`$", (ROOT / "docs" / "api.md").read_text(), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    modules = {name for name in mapml.__all__ if inspect.ismodule(getattr(mapml, name))}
    assert set(sections) == {"mapml", *(f"mapml.{name}" for name in (*modules, *mapml._ON_DEMAND))}
    for title, text in sections.items():
        module = importlib.import_module(title)
        assert set(public_names(module)) - modules <= set(re.findall(r"`(\w+)[`(]", text)), title
        for name, arguments in re.findall(r"`(\w+)\((.*?)\)`", text):
            listed = re.findall(r"\w+", arguments)
            assert listed == [a for a in inspect.signature(getattr(module, name)).parameters if a in listed], name


def test_every_example_is_run_by_a_test_and_shown_in_the_gallery():
    scripts = {path.stem for path in (ROOT / "examples").glob("*.py")} - SHARED_BY_EXAMPLES
    assert scripts == set(EXAMPLES).union(*TESTED_ELSEWHERE.values())
    for file, names in TESTED_ELSEWHERE.items():
        assert all(f'"{name}' in (ROOT / "tests" / file).read_text() for name in names)
    assert all(f"(../examples/{name}.py)" in (ROOT / "docs" / "examples.md").read_text() for name in scripts)


@pytest.fixture
def run_example(monkeypatch, tmp_path):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, "--quick", "--output", str(tmp_path), *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").stat().st_size > 10_000

    return run


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_prints_its_result_and_saves_a_picture(name, run_example, capsys):
    run_example(name)
    assert re.search(EXAMPLES[name], capsys.readouterr().out)


@pytest.mark.slow
def test_an_example_on_the_users_own_file(run_example, tmp_path, capsys):
    path, columns = tmp_path / "mine.csv", ["--x", "$a", "--y", "b"]
    text = "$a,b\n" + "".join(f"{a},{a**3 + np.sin(a):.3f}\n" for a in range(20))
    path.write_text(text)
    run_example("electricity_demand", path, *columns)
    assert "20 rows" in capsys.readouterr().out
    for broken, cause in [
        (text.replace(",", ";"), "comma-separated"),
        (text + "20,n/a\n", "nothing in data row 21"),
        (text + "190,36100\n", "total"),
    ]:
        path.write_text(broken)
        with pytest.raises(SystemExit, match=cause):
            run_example("electricity_demand", path, *columns)


def test_imports_point_down_only():
    for path in (ROOT / "mapml").rglob("*.py"):
        layer = path.relative_to(ROOT / "mapml").parts[0].removesuffix(".py")
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        used = {
            f"{node.module}.{alias.name}".split(".")[1]
            for node in imports
            for alias in node.names
            if node.module.startswith("mapml")
        }
        assert layer == "__init__" or used <= set(LAYERS[: LAYERS.index(layer) + 1]), path
