"""Files that must be refused, and writes that must leave the old file alone."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from saving import cases

import mapml
from mapml import InputError

FILES = Path(__file__).parent / "format_1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.mapml"


@pytest.fixture(scope="module")
def fit():
    return mapml.load(FILES / "line.mapml")


def rewrite(path, name, change):
    """A copy with sound checksums, whose members went through `change`."""
    with zipfile.ZipFile(FILES / f"{name}.mapml") as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
        for member in source.namelist():
            copy.writestr(member, change(member, source.read(member)), 0 if name != "votes" else None)


def npy(array, allow_pickle=False):
    np.save(buffer := io.BytesIO(), array, allow_pickle)
    return buffer.getvalue()


def test_a_file_cut_anywhere(path):
    whole = (FILES / "nuts.mapml").read_bytes()
    for length in [*range(40, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="damaged"):
            mapml.load(path)


def test_a_changed_byte_is_reported_or_changes_nothing(path):
    whole, refused = (FILES / "nuts.mapml").read_bytes(), 0
    expected = mapml.load(FILES / "nuts.mapml")
    for position in range(0, len(whole), 11):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :])
        try:
            loaded = mapml.load(path)
        except InputError:
            refused += 1
        else:
            assert repr(loaded) == repr(expected) and jax.tree.all(
                jax.tree.map(np.array_equal, *(r.draws for r in (loaded, expected)))
            )
    assert refused > len(whole) / 11 / 2


def test_foreign_files(path):
    np.savez(archive := io.BytesIO(), a=np.arange(3))
    for content in [b"", b"x,y\n1,2\n", pickle.dumps({"a": 1}), npy(np.arange(3)), archive.getvalue()]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"not written by mapml\.save"):
            mapml.load(path)
    with pytest.raises(FileNotFoundError):
        mapml.load(path.with_name("absent"))


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("line", '"format":1', '"format":2', "format 2, from a newer mapml"),
        ("line", '"format":1', '"format":"one"', "damaged: its format"),
        ("line", '"kind":"linear"', '"kind":"os.system"', "unknown or malformed 'os.system'"),
        ("line", '"method":', '"extra":1,"method":', "has or lacks .'extra'"),
        ("line", '"dtype":"float64"', '"dtype":"object"', "unknown or malformed 'array'"),
        ("line", '"coef[0]",', "", "2 names for 3 parameters"),
        ("line", '"trials":', f'"deep":{"[" * 100_000},"trials":', "damaged"),
        ("line", '"result":', '"result":3,"other":', "holds no result"),
        ("tuned", '"name":"Normal"', '"name":"__import__"', "unknown distribution __import__"),
        ("priors", '"dimension":2', '"dimension":1000000', "claims an LKJ"),
        ("network", '"activation":"tanh"', '"activation":"__getattribute__"', "activation must be"),
        ("network", '"shape":[1,20,', '"shape":[1,20000000000,', "claims an array"),
        ("batch", '"by_member","shape":[20]', '"by_member","shape":[20000000000]', "claims an array"),
    ],
    ids=lambda value: value[:20],
)
def test_a_description_that_makes_no_sense(path, name, old, new, cause):
    rewrite(path, name, lambda member, content: content.replace(old.encode(), new.encode()))
    with pytest.raises(InputError, match=cause):
        mapml.load(path)


@pytest.mark.parametrize(
    ("name", "member", "content", "cause"),
    [
        ("nuts", "0.npy", npy(np.array([{}]), allow_pickle=True), "has the type object"),
        ("nuts", "0.npy", npy(np.zeros(1)).replace(b"(1,), }" + b" " * 12, b"(1000000000000,), }"), "claims the shape"),
        ("votes", "0.npy", npy(np.zeros(10**5)), "claim more bytes"),
        ("votes", "mapml.json", json.dumps({"format": 1}).encode() + b" " * 10**7, "description claims"),
    ],
    ids=["pickle", "shape", "deflated array", "deflated description"],
)
def test_members_that_claim_too_much(path, name, member, content, cause):
    rewrite(path, name, lambda found, original: content if found == member else original)
    with pytest.raises(InputError, match=cause):
        mapml.load(path)


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_an_existing_file_survives_a_failed_write(path, fit, monkeypatch, error):
    def fail(descriptor):
        raise error

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        mapml.save(fit, path)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "old"


def test_saving_keeps_a_link_and_a_files_permissions(path, fit):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    mapml.save(fit, str(link))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600 and repr(mapml.load(path)) == repr(fit)


def test_what_cannot_be_saved(path, fit):
    odd_key = mapml.Validation({object(): 0}, {}, {}, {}, {}, None, "")
    for arguments, cause in [
        ((path, fit), "a result or a Model, then a path"),
        ((fit, None), "name of a file"),
        ((fit, path.parent), "is a folder"),
        ((fit, path / "below"), "no folder"),
        ((mapml.predict(fit, cases.T), path), "predict again"),
        ((odd_key, path), r"a key of result\.log_density"),
    ]:
        with pytest.raises(InputError, match=cause):
            mapml.save(*arguments)
    with pytest.raises(InputError, match="under jit"):
        jax.make_jaxpr(lambda traced: mapml.save(traced, path))(fit)
    assert not list(path.parent.iterdir())
