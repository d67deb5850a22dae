"""A posterior as ArviZ holds one."""

from typing import Any

import jax
import numpy as np

from mapml.arrays import Array, precision
from mapml.data import prepare
from mapml.errors import InputError
from mapml.objective.naming import axis_names
from mapml.prediction import predict
from mapml.prediction.pointwise import log_prob_by_draw
from mapml.results.posterior import Posterior

MAX_POINTWISE = 250_000_000  # draws times rows


def to_arviz(posterior: Posterior, x: Any = None, y: Any = None, *, weights: Any = None) -> Any:
    """The draws as ArviZ's `DataTree`.

    A posterior does not keep its data. Given the same `x`, `y` and `weights` as it was, the result has the log
    likelihood of each row under each draw, which `arviz.loo` needs. A row of weight 2 appears twice.
    """
    if not isinstance(posterior, Posterior):
        raise InputError(
            f"to_arviz takes a Posterior, not {type(posterior).__name__}. Use sample_posterior or fit_laplace."
        )
    if y is None and not (x is None and weights is None):
        raise InputError("The log likelihood needs y as well: to_arviz(posterior, x, y).")
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from error

    groups: dict[str, Any] = {"posterior": {}}
    dims: dict[str, list[str]] = {}
    coords: dict[str, Any] = {}
    for keys, draws in jax.tree.flatten_with_path(posterior.draws)[0]:
        path = tuple(getattr(key, "key", getattr(key, "idx", getattr(key, "name", None))) for key in keys)
        if path[0] in posterior.model.fixed and (draws == draws[0, 0]).all():
            continue  # ArviZ's diagnostics divide by the spread.
        groups["posterior"][label := ".".join(map(str, path))] = draws
        dims[label] = [f"{label}_dim_{axis}" for axis in range(draws.ndim - 2)]
        coords |= zip(dims[label], map(list, axis_names(posterior.model, path, draws.shape[2:])), strict=True)
    if posterior.sample_stats:
        groups["sample_stats"] = dict(posterior.sample_stats)
    if y is not None:
        name = "y_observed" if "y" in dims else "y"
        pointwise, observed = _pointwise(posterior, x, y, weights)
        groups |= {"log_likelihood": {name: pointwise}, "observed_data": {name: observed}}
        dims[name] = ["row"]
    converted = arviz.from_dict(groups, dims=dims, coords=coords)
    converted.posterior.attrs.update(inference_library="mapml", method=posterior.method, message=posterior.message)
    return converted


def _pointwise(posterior: Posterior, x: Any, y: Any, weights: Any) -> tuple[Array, Array]:
    """The log likelihood by chain, draw and row, and the encoded targets of those rows."""
    chains, draws = jax.tree.leaves(posterior.draws)[0].shape[:2]
    with precision():
        x, y, weights = prepare(posterior.model, x, y, weights)[1]
        if weights is not None and (weights % 1).any():
            raise InputError("Leaving out one row at a time needs weights that are whole numbers.")
        if (cells := chains * draws * (len(y) if weights is None else max(len(y), weights.sum()))) > MAX_POINTWISE:
            raise InputError(
                f"The log likelihood would have {cells:,.0f} entries, draws times rows; the limit is "
                f"{MAX_POINTWISE:,}. Pass a sample of the rows, or take fewer draws."
            )
        if y.shape[1:] != posterior.form.target_shape:
            raise InputError(f"y has rows of shape {y.shape[1:]}, not {posterior.form.target_shape} as in fitting.")
        table = log_prob_by_draw(predict(posterior, x), y)
    if table.ndim != 2:
        raise InputError("This likelihood treats all rows as one joint event, so no row can be left out.")
    rows = slice(None) if weights is None else np.repeat(np.arange(len(y)), weights.astype(int))
    return table.reshape(chains, draws, -1)[:, :, rows], y[rows]
