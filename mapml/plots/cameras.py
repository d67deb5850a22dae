"""Plots of a calibration, across the image."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes

from mapml.arrays import precision
from mapml.errors import InputError
from mapml.plots.common import axes_or_new
from mapml.vision.calibration import Calibration
from mapml.vision.cameras import INTRINSICS, pixels_of, rays_of


def calibration_residuals(calibration: Calibration, *, ax: Axes | None = None) -> Axes:
    """Each point's residual as a magnified arrow, coloured by view, with outliers circled. Swirls mean a poor model."""
    ax, size = _image_axes(calibration, ax), calibration.image_size
    pixels, residuals = np.concatenate(calibration.pixels), np.concatenate(calibration.residuals)
    view = np.repeat(np.arange(len(calibration.pixels)), [len(seen) for seen in calibration.pixels])
    lengths = np.linalg.norm(residuals, axis=1)
    gain = float(f"{size.max() / 60 / max(np.median(lengths), 1e-6):.0g}")
    arrows = residuals * np.minimum(gain, size.max() / 12 / np.maximum(lengths, 1e-12))[:, None]
    ax.quiver(
        *pixels.T, *arrows.T, view % 10, cmap="tab10", clim=(0, 10), angles="xy", scale_units="xy", scale=1, width=0.002
    )
    if len(calibration.outliers):
        far = np.array([calibration.pixels[view][point] for view, point in calibration.outliers])
        ax.scatter(far[:, 0], far[:, 1], s=90, facecolors="none", edgecolors="k", label="outlier (arrow cut short)")
        ax.legend()
    ax.set_title(f"Residuals x {gain:g}, rms {calibration.rms:.3g} px")
    return ax


def projection_uncertainty(calibration: Calibration, *, ax: Axes | None = None) -> Axes:
    """How far off, in pixels, a direction fixed in the camera's frame is projected: the rms that the errors imply.

    The dots are the pixels that were seen. The error of the principal point is a floor under it all. Blank parts lie
    past the radius at which the fitted distortion folds back.
    """
    ax, (width, height) = _image_axes(calibration, ax), calibration.image_size
    if not np.isfinite([calibration.std_errors[name] for name in INTRINSICS]).all():  # type: ignore[index]
        raise InputError(f"This calibration has no finite errors to show. {calibration.message}")
    grid = np.stack(np.meshgrid(np.linspace(0, width, 65), np.linspace(0, height, 49)), axis=-1)
    with precision():
        rays, values = rays_of(calibration.params, grid), np.array([calibration.params[name] for name in INTRINSICS])
        slopes = np.asarray(_slopes(values, rays))
        spread = np.sqrt(((slopes @ calibration.camera_covariance) * slopes).sum(axis=(-2, -1)))
        spread[np.linalg.norm(pixels_of(calibration.params, rays) - grid, axis=-1) > 0.5] = np.nan
    shading = ax.pcolormesh(*grid.transpose(2, 0, 1), spread, norm="log", shading="gouraud", cmap="viridis")
    ax.figure.colorbar(shading, ax=ax, label="rms error, px", format="%.3g", shrink=0.8).ax.yaxis.set_minor_formatter(
        "{x:.3g}" if np.nanmax(spread) < 10 * np.nanmin(spread) else ""
    )
    seen = np.concatenate(calibration.pixels)
    ax.scatter(seen[:, 0], seen[:, 1], s=1.5, color="w", linewidths=0)
    ax.set_title("Uncertainty of the projection")
    return ax


@jax.jit
def _slopes(values: Any, rays: Any) -> Any:
    return jax.jacfwd(lambda at: pixels_of(dict(zip(INTRINSICS, at, strict=True)), rays))(values)


def _image_axes(calibration: Calibration, ax: Axes | None) -> Axes:
    if not isinstance(calibration, Calibration):
        raise InputError("This plot needs the result of vision.calibrate.")
    ax, (width, height) = axes_or_new(ax), calibration.image_size
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal", xlabel="u, px", ylabel="v, px")
    return ax
