"""The checked way in for pictures of known points."""

import dataclasses
import functools
from typing import Any

import numpy as np

from mapml import likelihoods
from mapml.data import array, numbers
from mapml.errors import InputError


@dataclasses.dataclass(frozen=True)
class Views:
    """Padded to one length with each view's own rows again, which `counted` leaves out."""

    points: np.ndarray  # (views, length, 3), less `centres`
    pixels: np.ndarray
    counted: np.ndarray
    centres: np.ndarray
    extents: np.ndarray  # of the points along their principal axes, least first
    axes: np.ndarray  # as columns

    def __getitem__(self, chosen: Any) -> Views:
        return Views(*(getattr(self, field.name)[chosen] for field in dataclasses.fields(self)))

    def __len__(self) -> int:
        return len(self.points)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return self.counted.sum(axis=1)


@dataclasses.dataclass(frozen=True)
class Observations:
    """All views' rows, one after another."""

    points: np.ndarray
    pixels: np.ndarray
    counts: np.ndarray
    noun: str  # what the caller calls a view

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def view(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @functools.cached_property
    def centres(self) -> np.ndarray:
        return np.add.reduceat(self.points, self.firsts) / self.counts[:, None]

    def by_length(self, shortest: int) -> list[tuple[np.ndarray, Views]]:
        """Sets of views with their indices, padded to `shortest` or four times that, and so on, to bound the waste."""
        lengths = shortest * 4 ** np.ceil(np.log2(np.maximum(self.counts / shortest, 1)) / 2).astype(int)
        return [(chosen := np.flatnonzero(lengths == n), self._padded(chosen, n)) for n in np.unique(lengths)]

    def _padded(self, chosen: np.ndarray, length: int) -> Views:
        counts, positions = self.counts[chosen, None], np.arange(length)
        rows, centres = self.firsts[chosen, None] + positions % counts, self.centres[chosen]
        points, counted = self.points.take(rows, axis=0) - centres[:, None], positions < counts
        squares, axes = np.linalg.eigh((points * counted[..., None]).mT @ points)
        extents = np.sqrt(np.maximum(squares, 0) / counts)
        views = Views(points, self.pixels.take(rows, axis=0), counted, centres, extents, axes)
        if (thin := extents[:, 1] <= 1e-5 * extents[:, 2] + 1e-14 * abs(centres).max(axis=1)).any():
            raise InputError(
                f"The points of {self.noun} {chosen[thin.argmax()]} are collinear, so nothing fixes the rotation about "
                "their line. Add a point off it."
            )
        if (still := (views.pixels == views.pixels[:, :1]).all(axis=(1, 2))).any():
            raise InputError(f"The pixels of {self.noun} {chosen[still.argmax()]} are all the same.")
        return views


def is_one_view(values: Any) -> bool:
    """Rows of numbers, or OpenCV's rows of one row each."""
    first = next(iter(np.asarray(values) if hasattr(values, "columns") else values), ())
    return np.ndim(first) == 1 or (np.shape(first)[:1] == (1,) and all(np.shape(row)[:1] == (1,) for row in values))


def observations(points: Any, pixels: Any, noun: str) -> Observations:
    """`points` may be given once for all views, and without z if they lie in a plane."""
    for name, values in (("points", points), ("pixels", pixels)):
        if not hasattr(values, "__len__") or not len(values):
            raise InputError(f"{name} must hold an array for each {noun}, but is {values!r}.")
    pixels = [pixels] if is_one_view(pixels) else pixels
    points = [points] * len(pixels) if is_one_view(points) else points
    if len(points) != len(pixels):
        raise InputError(f"points has {len(points)} {noun}s, but pixels has {len(pixels)}.")
    (points, counts), (pixels, pixel_counts) = _joined("points", points, (3, 2)), _joined("pixels", pixels, (2,))
    if (unequal := counts != pixel_counts).any():
        index = unequal.argmax()
        raise InputError(f"In {noun} {index} there are {counts[index]} points but {pixel_counts[index]} pixels.")
    if counts.min() < 4:
        raise InputError(
            f"In {noun} {counts.argmin()} there are {counts.min()} points, too few: a pose needs at least 4."
        )
    return Observations(np.pad(points, [(0, 0), (0, 3 - points.shape[1])]), pixels, counts, noun)


def noise_model(likelihood: Any) -> Any:
    """With one scale for both axes of the image."""
    likelihood = likelihoods.gaussian() if likelihood is None else likelihood
    is_ready = isinstance(likelihood, likelihoods.LocationScale)
    return dataclasses.replace(likelihood, pooled=True) if is_ready else likelihood


def is_robust(likelihood: Any) -> bool:
    return type(likelihood) is not likelihoods.Gaussian


def _joined(name: str, views: Any, widths: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    if (
        all(type(view) is np.ndarray and view.dtype.kind in "fiu" and view.ndim > 1 for view in views)
        and len({view.shape[1:] for view in views}) == 1
    ):
        joined = np.concatenate(views, dtype=float)
        if joined.shape[1:] in [*((w,) for w in widths), *((1, w) for w in widths)] and np.isfinite(joined).all():
            return joined.reshape(-1, joined.shape[-1]), np.array([len(view) for view in views])
    tables = [_table(f"{name}[{index}]", view, widths) for index, view in enumerate(views)]
    padded = [np.pad(table, [(0, 0), (0, widths[0] - table.shape[1])]) for table in tables]
    return np.concatenate(padded, dtype=float), np.array([len(table) for table in tables])


def _table(name: str, view: Any, widths: tuple[int, ...]) -> np.ndarray:
    table = array(name, view)
    table = table.reshape(-1, table.shape[-1]) if table.ndim == 3 and 1 in table.shape[:2] else table
    if table.ndim != 2 or table.shape[1] not in widths:
        raise InputError(f"{name} must have shape (points, {widths[0]}), not {table.shape}.")
    return numbers(name, table)
