"""Workloads for neighbors.search: Fashion-MNIST where it is installed, and simulated rows."""

import faiss
import numpy as np
import pictures
from harness import Workload
from sklearn.neighbors import NearestNeighbors

from mapml import neighbors


def workload(name, rows, k, metric, dtype=None):
    """Each contestant gets the rows in the type it is quickest with, converted before the clock starts."""
    singles = []

    def data(random):
        tables = [table.reshape(len(table), -1).astype(dtype or table.dtype) for table in rows(random)]
        singles[:] = [table.astype(np.float32, copy=False) for table in tables]
        return tables

    def by_faiss(train, queries):
        return faiss.knn(singles[1], singles[0], k, faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_L1)[1]

    def by_sklearn(train, queries):
        spelt = "euclidean" if metric == "l2" else "manhattan"  # "l2" misses its matrix products
        return NearestNeighbors(n_neighbors=k, metric=spelt, n_jobs=-1).fit(singles[0]).kneighbors(singles[1])[1]

    def total_distance(indices, train, queries):
        gaps = (train[column] - queries.astype(float) for column in indices.T)
        return sum(np.linalg.norm(gap, int(metric[1]), axis=1).sum() for gap in gaps)

    contestants = {
        "mapml": lambda train, queries: neighbors.search(train, queries, k, metric)[1],
        "scikit-learn": by_sklearn,
        "FAISS": by_faiss,
    }
    return Workload(f"{metric.upper()} neighbours, {name}, k = {k}", data, contestants, total_distance, 1e-6)


def fashion(queries):
    def rows(random):
        images = pictures.load(pictures.FASHION_MNIST)
        return images.x_train, images.x_test[:queries]

    return rows


def normal(rows, queries, columns):
    return lambda random: np.split(random.standard_normal((rows + queries, columns), np.float32), [rows])


WORKLOADS = [
    workload("2,000 in 50,000 x 128 Normal", normal(50_000, 2000, 128), 10, "l2"),
    workload("500 in 50,000 x 128 Normal", normal(50_000, 500, 128), 10, "l1"),
    workload("5,000 in 100,000 x 3 Normal", normal(100_000, 5000, 3), 5, "l2"),
    workload("100 in 1,000 x 20 Normal", normal(1000, 100, 20), 5, "l2"),
]
if pictures.FASHION_MNIST.exists():
    WORKLOADS[:0] = [
        workload("2,000 in Fashion-MNIST", fashion(2000), 1, "l2"),
        workload("200 in Fashion-MNIST", fashion(200), 1, "l1"),
        workload("2,000 in Fashion-MNIST as float32", fashion(2000), 10, "l2", np.float32),
    ]
