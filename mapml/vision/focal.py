"""A closed-form start for a camera, from the projective map of each view."""

import numpy as np

from mapml.arrays import Params
from mapml.vision.guesses import random_subsets, typical
from mapml.vision.views import Views

_FLAT = 0.05  # of the points' width; a target this thin is taken for a plane
_SUBSETS = 80
_MOST_VIEWS = 40  # that are consulted


def camera_guess(sets: list[Views], image_size: np.ndarray, robust: bool) -> Params:
    """The principal point is the middle of the image, the pixels are square, and there is no distortion."""
    middle, unit = (image_size - 1) / 2, image_size.max()
    conditions, focals = [np.zeros((0, 2))], [np.zeros(0)]
    for views in sets:
        views = views[:: -(-len(views) // _MOST_VIEWS)]
        extents, axes = views.extents, views.axes
        is_flat = extents[:, 0] < _FLAT * extents[:, 1]
        points, pixels = views.points @ axes / extents[:, 2, None, None], (views.pixels - middle) / unit
        if is_flat.any():
            maps = _maps(points[is_flat][..., 1:], pixels[is_flat], views.counted[is_flat], robust)
            conditions.append(_conditions(maps))
        if (is_solid := ~is_flat & (views.counts >= 6)).any():
            rows = _maps(points[is_solid], pixels[is_solid], views.counted[is_solid], robust)[..., :3]
            across = np.linalg.norm(np.cross(rows[:, :2], rows[:, 2:]), axis=-1).mean(axis=1)
            focals.append(across / (rows[:, 2] ** 2).sum(axis=-1))
    candidates = np.concatenate(focals)
    if not len(candidates):
        candidates = np.array([_agreed_focal(np.concatenate(conditions))])
    focal = unit * float(np.clip(np.nan_to_num(np.median(candidates), nan=1.0), 0.15, 100))
    return {"fx": focal, "fy": focal, "cx": middle[0], "cy": middle[1]}


def _conditions(homographies: np.ndarray) -> np.ndarray:
    """Rows (a, b) with a + b f^2 = 0: the plane's two axes are at right angles, and equally long."""
    first, second = np.moveaxis(
        homographies[..., :2] / np.linalg.norm(homographies[:, :2, :2], axis=(1, 2))[:, None, None], -1, 0
    )
    terms = np.concatenate([2 * first * second, first**2 - second**2])
    return np.stack([terms[:, :2].sum(axis=1), terms[:, 2]], axis=1)


def _agreed_focal(conditions: np.ndarray) -> float:
    """The weighted median of what the conditions say. A view that faces the camera says nothing, at no weight."""
    squares, weights = -conditions[:, 0] / conditions[:, 1], abs(conditions).prod(axis=1)
    is_usable = (squares > 0) & (abs(conditions[:, 0]) > 0.01)
    if not is_usable.any():
        return 1.0
    order = np.flatnonzero(is_usable)[np.argsort(squares[is_usable])]
    return float(np.sqrt(squares[order[np.searchsorted(np.cumsum(weights[order]), weights[order].sum() / 2)]]))


def _maps(points: np.ndarray, pixels: np.ndarray, counted: np.ndarray, robust: bool) -> np.ndarray:
    """Each view's direct linear transform. If `robust`, on the points that agree with the best of many subsets."""
    points = np.concatenate([points, np.ones_like(points[..., :1])], axis=-1)
    if robust:
        each, size = np.arange(len(points))[:, None, None], 2 * points.shape[-1] - 2
        subsets = random_subsets(counted.sum(axis=1), _SUBSETS, size)
        maps = _transform(points[each, subsets], pixels[each, subsets], np.ones(subsets.shape))
        seen = points[:, None] @ maps.mT
        squares = np.nan_to_num(((seen[..., :2] / seen[..., 2:] - pixels[:, None]) ** 2).sum(axis=-1), nan=np.inf)
        errors = typical(squares, counted, size)
        counted = counted & (squares[each[:, 0, 0], errors.argmin(axis=1)] <= (3 * errors.min(axis=1)[:, None]) ** 2)
    return _transform(points, pixels, counted)


def _transform(points: np.ndarray, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    points, none = points * weights[..., None], np.zeros_like(points)
    rows = np.block([[points, none, -pixels[..., :1] * points], [none, points, -pixels[..., 1:] * points]])
    return np.linalg.eigh(rows.mT @ rows)[1][..., 0].reshape(*points.shape[:-2], 3, -1)
