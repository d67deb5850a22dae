"""Closed-form starts for poses, for many views at once. A pose here is of the points less their centre."""

from typing import NamedTuple

import numpy as np

from mapml.objective.rows import concatenated
from mapml.vision.rotations import rotation_matrix, rotation_vector
from mapml.vision.views import Views

_RANDOM_TRIPLES = 60  # with half of the points wrong, one triple is clean 9,997 times in 10,000
_CELLS_AT_ONCE = 1 << 20
_SLIDES = 1.6  # times the error of the pose between them; at 1.2, one true rival in a hundred was lost
_THIN = 0.3  # of the points' width, below which their mirrored pose can look much the same


class Guesses(NamedTuple):
    """Leading axes: view, then guess."""

    matrix: np.ndarray
    translation: np.ndarray
    error: np.ndarray  # the typical distance from the rays, at a depth of 1; infinite for a guess not worth following


def pose_guesses(views: Views, rays: np.ndarray, robust: bool) -> Guesses:
    """The best of the poses that triples of points allow, its mirror image, and the best unlike either."""
    size = max(_CELLS_AT_ONCE // (4 * (_RANDOM_TRIPLES if robust else 2) * views.points.shape[1]), 1)
    if len(views) > size:
        runs = [slice(first, first + size) for first in range(0, len(views), size)]
        return concatenated([pose_guesses(views[run], rays[run], robust) for run in runs])
    each = np.arange(len(views))
    triples = _spread_triples(views.points, 4 if views.counts.min() < 6 else 2)
    if robust:
        triples = np.hstack([triples, random_subsets(views.counts, _RANDOM_TRIPLES, 3)])
    matrices, translations = _three_point_poses(*(a[each[:, None, None], triples] for a in (views.points, rays)))
    errors = _errors(views, rays, matrices, translations, robust)
    first = errors.argmin(axis=1)
    best, translation, error = matrices[each, first], translations[each, first], errors[each, first]
    mirrored, is_thin = _mirrored(views, best, translation), _is_thin(views)
    is_like = [np.einsum("vgij,vij->vg", matrices, known) > 1 + 2 * np.cos(0.5) for known in (best, mirrored)]
    errors = np.where(is_like[0] | (is_like[1] & is_thin[:, None]), np.inf, errors)
    other = errors.argmin(axis=1)
    is_worthy = (errors[each, other] < 2 * error) | (views.counts < 6)
    return Guesses(
        np.stack([best, mirrored, matrices[each, other]], axis=1),
        np.stack([translation, translation, translations[each, other]], axis=1),
        np.stack([error, np.where(is_thin, error, np.inf), np.where(is_worthy, errors[each, other], np.inf)], axis=1),
    )


def mirror_guess(
    views: Views, rays: np.ndarray, matrix: np.ndarray, translation: np.ndarray, robust: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The mirror image of a fitted pose, and whether it may lead to another optimum.

    It does not if it fits far worse than the pose that faces the camera, over which it would slide back.
    """
    mirrored = _mirrored(views, matrix, translation)
    facing = rotation_matrix(rotation_vector(mirrored @ matrix.mT) / 2) @ matrix
    both = np.stack([mirrored, facing], axis=1)
    there, between = _errors(views, rays, both, np.stack([translation] * 2, axis=1), robust).T
    return mirrored, _is_thin(views) & ~(there > _SLIDES * between)


def random_subsets(counts: np.ndarray, number: int, size: int) -> np.ndarray:
    """Distinct rows of each view, which depend on nothing but its count."""
    draws = np.random.default_rng(0).random((size, number))
    chosen = np.zeros((len(counts), number, 0), int)
    for taken, draw in enumerate(draws):
        row = (draw * (counts[:, None] - taken)).astype(int)
        for earlier in np.moveaxis(np.sort(chosen), -1, 0):
            row += row >= earlier
        chosen = np.concatenate([chosen, row[..., None]], axis=-1)
    return chosen


def typical(squares: np.ndarray, counted: np.ndarray, fitted: int) -> np.ndarray:
    """The root of the median of (views, guesses, points) squares, past those of the `fitted` points."""
    ordered = np.sort(np.where(counted[:, None], squares, np.inf), axis=-1)
    counts = counted.sum(axis=1)
    middle = np.minimum((counts + fitted) // 2, counts - 1)
    return np.sqrt(np.take_along_axis(ordered, middle[:, None, None], axis=-1)[..., 0])


def _mirrored(views: Views, matrix: np.ndarray, translation: np.ndarray) -> np.ndarray:
    """Tilted as far the other way from the line of sight."""
    return _reflection(translation) @ matrix @ _reflection(views.axes[..., 0])


def _is_thin(views: Views) -> np.ndarray:
    return views.extents[:, 0] < _THIN * views.extents[:, 1]


def _errors(views: Views, rays: np.ndarray, matrices: np.ndarray, translations: np.ndarray, robust: bool) -> np.ndarray:
    # Single precision is enough to rank guesses, and halves the memory that is swept.
    used, shape = slice(views.counts.max()), (len(views), matrices.shape[1], 3, -1)
    points, rays, counted = views.points[:, used].mT.astype("f4"), rays[:, used].mT.astype("f4"), views.counted[:, used]
    seen = (matrices.reshape(len(views), -1, 3).astype("f4") @ points).reshape(shape)
    seen += translations[..., None].astype("f4")
    misses = seen[:, :, :2] / seen[:, :, 2:] - rays[:, None, :2]
    squares = np.where(seen[:, :, 2] > 0, misses[:, :, 0] ** 2 + misses[:, :, 1] ** 2, 1e6)
    if robust:
        return typical(squares, counted, 3).astype(float)
    return np.sqrt((squares @ counted[..., None].astype("f4"))[..., 0] / views.counts[:, None])


def _spread_triples(points: np.ndarray, number: int) -> np.ndarray:
    def offsets(rows: np.ndarray) -> np.ndarray:
        return points - points[np.arange(len(points)), rows, None]

    def squares(vectors: np.ndarray) -> np.ndarray:
        return np.einsum("vpi,vpi->vp", vectors, vectors)

    from_a = offsets(a := squares(points).argmax(axis=1))
    from_b = offsets(b := (to_a := squares(from_a)).argmax(axis=1))
    areas = to_a * (to_b := squares(from_b)) - np.einsum("vpi,vpi->vp", from_a, from_b) ** 2
    d = np.minimum(np.minimum(to_a, to_b), squares(offsets(c := areas.argmax(axis=1)))).argmax(axis=1)
    return np.array([[a, b, c], [d, b, c], [a, d, c], [a, b, d]][:number]).transpose(2, 0, 1)


def _three_point_poses(points: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Four poses for each triple, from the law of cosines. Noise can make a root complex; its real part then serves."""
    rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    a, b, c = np.moveaxis(((points[..., [1, 0, 0], :] - points[..., [2, 2, 1], :]) ** 2).sum(axis=-1), -1, 0)
    cos_a, cos_b, cos_c = np.moveaxis((rays[..., [1, 0, 0], :] * rays[..., [2, 2, 1], :]).sum(axis=-1), -1, 0)
    # With depths s, u s and (1 + w) s, u is top / bottom and the side b is s^2 span. Each is a polynomial in w.
    zero, one = 0 * a, 0 * a + 1
    span = np.array([one, 2 - 2 * cos_b, 2 - 2 * cos_b])
    top, bottom = (a - c) / b * span - np.array([one, 2 * one, zero]), 2 * np.array([zero, -cos_a, cos_c - cos_a])
    lower = _product(bottom, bottom)[2:]
    quartic = _product(np.array([zero, zero, one]) - c / b * span, lower) + _product(top, top - 2 * cos_c * bottom)
    companion = np.zeros((*a.shape, 4, 4)) + np.eye(4, k=-1)
    companion[..., 0, :] = np.nan_to_num(np.moveaxis(-quartic[1:] / quartic[0], 0, -1), posinf=0, neginf=0)
    v = 1 + np.linalg.eigvals(companion).real
    a, b, c, cos_a, cos_b, cos_c = (value[..., None] for value in (a, b, c, cos_a, cos_b, cos_c))
    spans = 1 + v * (v - 2 * cos_b)
    either = cos_c + np.multiply.outer([1, -1], np.sqrt(np.maximum(cos_c**2 - 1 + c / b * spans, 0)))
    misses = abs(either * (either - 2 * v * cos_a) + v**2 - a / b * spans)
    depths = np.stack([0 * v + 1, np.where(misses[0] < misses[1], *either), v], axis=-1) * np.sqrt(b / spans)[..., None]
    seen = depths[..., None] * rays[..., None, :, :]
    matrices = _frames(seen).mT @ _frames(points)[..., None, :, :]
    translations = np.einsum("...pi->...i", seen) / 3 - np.einsum(
        "...ij,...j->...i", matrices, points.mean(axis=-2)[..., None, :]
    )
    return matrices.reshape(len(points), -1, 3, 3), translations.reshape(len(points), -1, 3)


def _product(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Of two quadratics, highest power first."""
    return np.array([sum(one[i] * other[power - i] for i in range(3) if 0 <= power - i < 3) for power in range(5)])


def _frames(triangles: np.ndarray) -> np.ndarray:
    """Orthonormal rows: along the first side, across it, and normal to the triangle."""
    along = _unit(triangles[..., 1, :] - triangles[..., 0, :])
    normal = _unit(np.cross(along, triangles[..., 2, :] - triangles[..., 0, :]))
    return np.stack([along, np.cross(normal, along), normal], axis=-2)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.einsum("...i,...i->...", vectors, vectors))[..., None]


def _reflection(normals: np.ndarray) -> np.ndarray:
    return np.eye(3) - 2 * _unit(normals)[..., None] * _unit(normals)[..., None, :]
