"""The log density of each row under each draw, where a prediction would average over the draws."""

import jax
import numpy as np

from mapml.arrays import Array
from mapml.compiling import compiled
from mapml.objective.distributions import row_log_densities
from mapml.prediction.mixture import Mixture
from mapml.prediction.pieces import over_rows
from mapml.prediction.predict import Prediction

_CELLS_AT_ONCE = 1 << 14


def log_prob_by_draw(prediction: Prediction, y: Array) -> Array:
    """(draws, rows), for encoded targets. Call it within `precision`."""
    return over_rows(_by_draw, prediction.mixture, prediction.rest, y, axis=1)


@compiled()
def _by_draw(mixture: Mixture, y: Array) -> Array:
    def of_draw(draw: Array) -> Array:
        return row_log_densities(mixture.component(draw), y)

    return jax.lax.map(of_draw, np.arange(mixture.count), batch_size=max(_CELLS_AT_ONCE // y.size, 1))
