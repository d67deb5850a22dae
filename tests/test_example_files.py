"""The examples' one way to read a CSV file."""

import importlib

import pytest
from support import ROOT

CLEAN = "temp,load\n1.5,20\n2,31.5\n4,27\n"


@pytest.fixture
def read(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    common, path = importlib.import_module("common"), tmp_path / "mine.csv"

    def read(text):
        path.write_text(text, encoding="utf-8")
        return common.numbers(common.read_csv(path), ["temp", "load"], 3).tolist()

    return read


@pytest.mark.parametrize("text", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace(",", " , "), CLEAN.replace("\n", "\r\n\r\n")])
def test_harmless_differences_give_the_clean_result(read, text):
    assert read(text) == [[1.5, 2, 4], [20, 31.5, 27]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace(",", ";"), "separator is ';'"),
        (CLEAN.replace(",", "\t"), r"separator is '\\t'"),
        (CLEAN.replace(",", ";").replace(".", ","), "separator is ';'"),
        ("Load in May\n" + CLEAN, "title row"),
        ("Load in May,\n" + CLEAN, "title row"),
        ("Load in May\nby Ann\n" + CLEAN, "title row"),
        (CLEAN.replace("1.5,20", '"1,5",20'), "'1,5' in data row 1.*decimal comma"),
        (CLEAN.replace(".", ","), "decimal comma"),
        (CLEAN.replace("31.5", "31,5"), "decimal comma"),
        (CLEAN.replace("temp", "Temp"), "Did you mean 'Temp'"),
    ],
)
def test_another_layout_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(SystemExit, match=cause):
        read(text)
