"""Files of format 1 must open whole in every release. Those in format_1/ are never written again."""

import dataclasses
import json
import re
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from saving import cases
from support import ROOT

import mapml
from mapml.saving.distributions import ARGUMENTS
from mapml.saving.vocabulary import RECORDS

FOLDER = Path(__file__).parent / "format_1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
NOT_STORED = {"tangent": {"model"}, "grouped": {"of_group", "reads_no_globals"}}


def nodes():
    found = []
    for path in FOLDER.glob("*.mapml"):
        with zipfile.ZipFile(path) as archive:
            json.loads(archive.read("mapml.json"), object_hook=lambda node: found.append(node) or node)
    return [node for node in found if "kind" in node]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_prints_and_predicts_what_its_result_did(name, quick_compilation):
    result = mapml.load(FOLDER / f"{name}.mapml", cases.CUSTOM.get(name))
    assert cases.table_rows(result) == EXPECTED[name]["table"]
    tolerance = 1e-4 if name in ("convnet", "network") else 1e-10  # networks are float32
    assert_allclose(cases.predicted(name, result)[::7], EXPECTED[name]["predicted"], rtol=tolerance)


def test_a_line_has_its_closed_form():
    fit = mapml.load(FOLDER / "line.mapml")
    assert fit.status is mapml.Status.CONVERGED
    assert_allclose([fit.params["intercept"], *fit.params["coef"], *fit.std_errors["coef"]], [1.4, 0.8, 0.12**0.5])


def test_every_prior_and_constraint_is_rebuilt():
    loaded, original = mapml.load(FOLDER / "priors.mapml"), cases.every_prior()
    for part in ("prior", "constraints"):
        for new, old in zip(getattr(loaded, part)["w"], getattr(original, part)["w"], strict=True):
            assert type(new) is type(old)
            assert part != "prior" or (new.batch_shape, new.event_shape) == (old.batch_shape, old.event_shape)
            for ours, theirs in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
                assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("kind", RECORDS)
def test_no_class_gains_or_loses_a_field_unnoticed(kind):
    """If this fails, see the note in mapml/saving/vocabulary.py."""
    cls = RECORDS[kind].cls
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set(cls._fields)
    assert set(RECORDS[kind].fields.values()) == fields - NOT_STORED.get(kind, set())


def test_the_files_hold_the_whole_vocabulary_and_the_manual_describes_it():
    found, page = nodes(), (ROOT / "docs" / "saving.md").read_text()
    records = {node["kind"]: set(node) - {"kind"} for node in found if node["kind"] in RECORDS}
    assert records == {kind: set(record.fields) for kind, record in RECORDS.items()}
    assert {(node["kind"], node["name"]): list(node["arguments"]) for node in found if "arguments" in node} == ARGUMENTS
    words = {word for node in found for word in (node["kind"], *node)} | {name for _, name in ARGUMENTS}
    assert words <= set(re.findall(r"\w+", page))


def test_stored_status_codes_keep_their_meaning():
    names = ["CONVERGED", "EXACT_FIT", "NOT_IDENTIFIED", "NO_OPTIMUM", "STALLED", "MAX_STEPS", "EPOCHS_DONE"]
    assert [mapml.Status(code).name for code in np.arange(7)] == names
