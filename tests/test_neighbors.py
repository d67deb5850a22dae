"""Neighbours against SciPy's plain distances, on rows chosen to defeat each shortcut."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsClassifier
from support import ROOT, reference

import mapml
from mapml import neighbors


def smooth(random, rows, columns):
    return random.normal(size=(rows, columns)).cumsum(axis=1)


KINDS = {
    "smooth": smooth,
    "noise": lambda random, *shape: random.normal(size=shape).astype(np.float32),
    "bytes": lambda random, *shape: (128 + 6 * smooth(random, *shape)).clip(0, 255).astype(np.uint8),
    "signed extremes": lambda random, *shape: random.choice(np.int8([-128, 127]), shape),
    "booleans": lambda random, *shape: random.random(shape) < 0.03,
    "copies": lambda random, *shape: random.integers(9, size=(7, shape[1]))[random.integers(7, size=shape[0])],
    "far clusters": lambda random, *shape: smooth(random, *shape) + 1e9 * random.integers(2, size=(shape[0], 1)),
    "outliers": lambda random, *shape: smooth(random, *shape) * np.where(random.random((shape[0], 1)) < 0.01, 1e40, 1),
    "tiny": lambda random, *shape: smooth(random, *shape) * 1e-60,
}


def check(train, queries, k, metric):
    table = cdist(queries, train, "euclidean" if metric == "l2" else "cityblock")
    distances, indices = neighbors.search(train, queries, k, metric)
    np.testing.assert_allclose(distances, np.sort(table, axis=1)[:, :k], rtol=1e-13)
    np.testing.assert_allclose(distances, np.take_along_axis(table, indices, axis=1), rtol=1e-13)
    assert ((np.diff(distances) > 0) | (np.diff(indices) > 0)).all()
    if train.dtype.kind != "f":  # whole numbers tie exactly, in any order of summation
        np.testing.assert_array_equal(indices, np.argsort(table, axis=1, kind="stable")[:, :k])


@pytest.mark.parametrize("metric", ["l1", "l2"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_is_that_of_measuring_every_pair(kind, metric):
    random = np.random.default_rng(0)
    for rows, queries, columns, k in [(2000, 128, 128, 3), (1000, 200, 2, 4), (900, 20, 5, 40), (30, 4, 3, 30)]:
        check(*np.split(KINDS[kind](random, rows + queries, columns), [rows]), k, metric)


def test_long_rows_of_bytes_are_summed_exactly():
    check(*np.split(np.random.default_rng(0).choice(np.uint8([0, 253]), (210, 3001)), [200]), 5, "l2")


def test_a_large_memmap_is_searched_in_bounded_memory(tmp_path):
    train = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(300_000, 8, 16)).swapaxes(1, 2)
    train[:] = np.random.default_rng(0).integers(256, size=train.shape, dtype=np.uint8)
    train[299_000] = train[5]
    tracemalloc.start()
    distances, indices = neighbors.search(train, train[[299_000, 170_000]], 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert indices[0].tolist() == [5, 299_000] and indices[1, 0] == 170_000
    assert distances[1, 1] == pytest.approx(np.linalg.norm(train[170_000] - train[indices[1, 1]].astype(float)))
    assert peak < 2.5 * train.size  # a float32 copy would be four times its size


@pytest.mark.parametrize("unit", [1.0, 2.0**-600, 2.0**600])
def test_a_large_offset_costs_no_digits(unit):
    distances, indices = neighbors.search((1e9 + np.array([0, 1, 3])) * unit, [(1e9 + 2.25) * unit], k=3)
    assert (distances / unit).tolist() == [[0.75, 1.25, 2.25]] and indices.tolist() == [[2, 1, 0]]


def test_bytes_do_not_wrap():
    a = np.uint8([[56, 32, 10, 18], [90, 23, 128, 133], [24, 26, 178, 200], [2, 0, 255, 220]])
    b = np.uint8([[10, 20, 24, 17], [8, 10, 89, 100], [12, 16, 178, 170], [4, 32, 233, 112]])
    for query in (b[None], b.reshape(1, 16), jax.numpy.asarray(b[None], "float32")):
        assert neighbors.search(a[None], query, metric="l1")[0].item() == 456


@pytest.mark.parametrize("labels", [["a", "b"], ["b", "a"], [7, -1], [True, False], pd.Series(["z", "y"])])
def test_equal_votes_go_to_the_nearer(labels):
    votes = neighbors.classify([1, 5], labels, [0], k=2)
    assert votes.labels.tolist() == [labels[0]] and votes.probs.tolist() == [[0.5, 0.5]]
    assert votes.classes.tolist() == sorted(labels) and str(labels[0]) in str(votes)


def test_votes_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    train, queries, labels = random.normal(size=(300, 4)), random.normal(size=(50, 4)), random.integers(3, size=300)
    votes = neighbors.classify(train, np.eye(3)[labels], queries, 7)
    np.testing.assert_allclose(votes.probs, KNeighborsClassifier(7).fit(train, labels).predict_proba(queries))
    assert (votes.probs[range(50), votes.labels] == votes.probs.max(axis=1)).all()


def test_cifar_accuracy():
    with np.load(reference("images/cifar10_subset.npz")) as data:
        votes = neighbors.classify(data["x_train"], data["y_train"], data["x_test"], metric="l1")
        assert np.mean(votes.labels == data["y_test"]) == 0.274


def test_fashion_mnist_accuracy(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import pictures

    if not pictures.FASHION_MNIST.exists():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    data = pictures.load(pictures.FASHION_MNIST)
    for metric, accuracy in [("l1", 0.848), ("l2", 0.846)]:
        votes = neighbors.classify(data.x_train, data.y_train, data.x_test[:2000], metric=metric)
        assert np.mean(votes.labels == data.y_test[:2000]) == accuracy


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"k": 0}, "k must be"),
        ({"k": 4}, "only 3 rows"),
        ({"metric": "cosine"}, "'l2' or 'l1'"),
        ({"queries": [1.0, 2.0, 3.0]}, r"query\[None\]"),
        ({"train": np.ones((3, 2, 4)), "queries": np.ones((1, 4, 2))}, r"shape \(4, 2\)"),
        ({"queries": [[0, np.nan, 0]]}, "queries has NaN at row 0, column 1"),
        ({"train": np.eye(3, dtype=int) + 2**60}, "common offset"),
        ({"train": np.full((3, 3), -1.7e308)}, "overflow"),
        ({"labels": [0, 1]}, "labels has 2"),
        ({"labels": [0, np.nan, 1]}, "labels has a missing label at row 1"),
        ({"train": pd.DataFrame(np.eye(3)), "queries": pd.DataFrame(np.eye(3))[[2, 1]]}, "no column 0"),
    ],
)
def test_bad_input_is_named(changes, cause):
    with pytest.raises(mapml.InputError, match=cause):
        neighbors.classify(**{"train": np.eye(3), "labels": [0, 1, 1], "queries": np.eye(3)} | changes)
