"""Pictures of fits and posteriors. Each takes Matplotlib axes, or makes its own, and returns them.

Where a plot takes `results`, that is a `Fit`, a `Posterior`, a `Comparison`, or a dict of results by title.
"""

from mapml.plots.data import predictions, residuals
from mapml.plots.parameters import contours, intervals
from mapml.plots.runs import progress, traces

__all__ = ["contours", "intervals", "predictions", "progress", "residuals", "traces"]
