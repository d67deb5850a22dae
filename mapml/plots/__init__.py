"""Pictures of fits and posteriors. Each takes Matplotlib axes, or makes its own, and returns them.

Where a plot takes `results`, that is a `Fit`, a `Posterior`, a `Comparison`, or a dict of results by title.
"""

from mapml.plots.cameras import calibration_residuals, projection_uncertainty
from mapml.plots.classes import confusion, reliability
from mapml.plots.data import predictions, residuals
from mapml.plots.parameters import contours, intervals
from mapml.plots.pictures import neighbors, templates
from mapml.plots.runs import progress, traces
from mapml.plots.selection import coefficient_paths, validation_curve

__all__ = [
    "calibration_residuals",
    "coefficient_paths",
    "confusion",
    "contours",
    "intervals",
    "neighbors",
    "predictions",
    "progress",
    "projection_uncertainty",
    "reliability",
    "residuals",
    "templates",
    "traces",
    "validation_curve",
]
