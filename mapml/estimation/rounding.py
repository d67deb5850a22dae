"""Whether single precision has resolved a fit, judged in single precision."""

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, epsilon, working_dtype
from mapml.errors import listing
from mapml.estimation import large, uncertainty
from mapml.estimation.search import Outcome
from mapml.networks import networks_in
from mapml.objective.density import Objective
from mapml.objective.naming import entry_names
from mapml.objective.problem import Problem
from mapml.objective.rows import Block
from mapml.results.form import flatten
from mapml.status import Status

_MOST_BLUR = 0.05  # standard errors
_REMEDY = "Centre and scale x and y, or pass dtype=float64, on a CPU if the device lacks it."
_PROBES = 4


def _applies(problem: Problem) -> bool:
    """A network's weights mean nothing one by one, so their rounding does not matter."""
    return working_dtype() == np.float32 and not networks_in(problem.model)


def doubt(problem: Problem) -> str:
    """To follow any other message of failure."""
    return f" Or float32 is too coarse for these numbers. {_REMEDY}" if _applies(problem) else ""


def fault(problem: Problem, outcome: Outcome, is_loose: bool = False) -> str | None:
    """Why a sound outcome may be far from the float64 one. With `is_loose`, the user chose to stop short."""
    if not _applies(problem) or outcome.status > Status.EXACT_FIT or (outcome.axes is None and problem.is_linear):
        return None
    if outcome.status == Status.EXACT_FIT:
        return f"The residuals vanish in float32, which may be too coarse to see the noise. {_REMEDY}"
    rounded = problem.softened(noise=1.0, prior=1.0) if problem.has_corners else problem
    gradients = np.asarray(_shaken_gradients(rounded.objective, cast(outcome.vector)), float)
    gradients = gradients[1:] - gradients[0] * (is_loose or problem.has_corners or outcome.axes is None)
    if outcome.axes is None:
        blur = np.full(
            len(entry_names(problem)), np.sqrt(np.mean((gradients * large.scales(problem, outcome.vector)) ** 2))
        )
    else:
        found = uncertainty.estimates(problem, outcome)
        spread, values = np.asarray(found.spread, float), flatten(found.params)
        moves = np.sqrt(np.mean((gradients @ outcome.axes @ spread.T) ** 2, axis=0))
        errors = np.linalg.norm(spread, axis=1)
        blur = np.where(errors > 0, (moves + np.spacing(abs(values)) / 2) / errors, 0)
    if not (blurred := ~(blur <= _MOST_BLUR)).any():
        return None
    return (
        f"float32 cannot resolve this fit: its rounding may move {listing(np.array(entry_names(problem))[blurred])} "
        f"by {np.max(np.nan_to_num(blur, nan=np.inf)):.2g} standard errors. {_REMEDY}"
    )


@jax.jit
def _shaken_gradients(objective: Objective, vector: Array) -> Array:
    """The gradient, then again with each number in the rows off by about a rounding, as the true ones may be."""

    def of_probe(probe: Array) -> Array:
        def shaken(values: Array) -> Array:
            if values.dtype != np.float32:
                return values
            bits = jax.lax.bitcast_convert_type(values, np.uint32)
            mixed = (bits ^ (bits >> 11) ^ (probe * np.uint32(0x85EBCA6B))) * np.uint32(0x9E3779B1)
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(0xC2B2AE35)
            is_exact = (values == jnp.round(values)) & (abs(values) < 1 / epsilon())
            moved = jnp.where(mixed >> 31 == 0, bits + 1, bits - 1)
            return jnp.where(is_exact | (probe == 0), values, jax.lax.bitcast_convert_type(moved, np.float32))

        def shake(block: Block) -> Block:
            return jax.tree.map(shaken, block._replace(weights=None))._replace(weights=block.weights)

        return objective.value_and_gradient(vector, shake)[1]

    return jax.lax.map(of_probe, jnp.arange(_PROBES + 1, dtype=np.uint32))
