"""A verdict in words: the cause, the parameters, and the remedy."""

import jax
import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, Params, cast, is_distant
from mapml.data import Data, place
from mapml.errors import InputError, listing
from mapml.estimation import diagnosis
from mapml.estimation.search import Outcome
from mapml.model import Model
from mapml.objective.distributions import log_density, unwrapped
from mapml.objective.naming import coordinate_names, entry_names
from mapml.objective.parts import examine
from mapml.objective.problem import Problem
from mapml.objective.tracing import convert
from mapml.passes import at_hand, take
from mapml.status import Status
from mapml.threads import stretches


def describe(
    problem: Problem, outcome: Outcome, steps: int, entries: Array | None, own_optimizer: bool
) -> tuple[str, bool]:
    """The message for an outcome, and whether it calls for a warning. `entries` marks those undetermined."""
    undetermined = [] if entries is None or not entries.any() else list(np.array(entry_names(problem))[entries])
    status, suspects = Status(int(outcome.status)), coordinate_names(problem, outcome.suspects)
    if status == Status.CONVERGED:
        if problem.is_regression and outcome.report.sums.targets <= diagnosis.signal_rank(
            problem, problem.free, outcome.weak
        ):
            return (
                "Converged, but the errors are infinite: weights are counts of rows, and these sum to no more than "
                "the number of parameters. Scale them to sum to the number of rows."
            ), True
        if suspects and problem.kinks.noise:
            return (
                f"Converged. As for the median of an even count, a short range of {listing(suspects)} fits equally "
                "well, and this is a point inside it."
            ), False
        pinned = coordinate_names(problem, (outcome.pinned != 0) | outcome.held)
        is_bounded = any(problem.regions[slot].bounds for slot in problem.kinks.slots) or outcome.pinned.any()
        corner = "the kink of the prior" + " or a bound" * bool(is_bounded) if problem.kinks.slots else "a bound"
        return f"Converged, with {listing(pinned)} on {corner}." if pinned else "Converged.", False
    if status == Status.EXACT_FIT:
        if diagnosis.spare_targets(problem, problem.free, outcome.weak) > 0:
            return "Converged: the residuals vanish, to rounding.", False
        return (
            "The model merely interpolates: it has a parameter for every target, so the noise and the errors "
            "are unknown. Use more rows, fewer parameters, or a prior."
        ), True
    if status == Status.NOT_IDENTIFIED:
        return _not_identified(problem, outcome, undetermined or suspects or ["the parameters"]), True
    if status == Status.NO_OPTIMUM:
        return _no_optimum(problem, outcome, undetermined, suspects), True
    return _unfinished(problem, outcome, steps, own_optimizer), True


def bad_start(problem: Problem) -> InputError:
    """Why the density, or its derivatives, are not finite at the start."""
    params = jax.tree.map(jax.numpy.asarray, problem.params)
    for slot, prior, value in zip(problem.space.slots, problem.priors, jax.tree.leaves(params), strict=True):
        if problem.with_prior and prior is not None and not np.isfinite(log_density(cast(prior), value)).all():
            return InputError(f"The prior on {slot.label!r} has no finite density at its start, {value}.")
    at_start = "at the start (" + listing(f"{name}={value}" for name, value in problem.params.items())[:200] + ")"
    data = problem.data
    in_runs = is_distant(data) and problem.parts.is_rowwise()
    for run in stretches(max(jax.tree.leaves(data), key=lambda column: column.size)) if in_runs else [slice(0, None)]:
        if error := _bad_rows(
            problem.model, params, take(data, run) if in_runs else at_hand(data), run.start, at_start
        ):
            return error
    return InputError(
        f"The derivatives of the density are not finite {at_start}. Set another start in init, away from "
        "any point where the function has an infinite slope."
    )


def _bad_rows(model: Model, params: Params, data: Data, first_row: int, at_start: str) -> InputError | None:
    def at(index: Array) -> str:
        return place([first_row + index[0], *index[1:]])

    parts = examine(model, params, data, len(data.y))
    x = data.x if parts.x is None else convert(data.x, parts.x)
    outputs = (parts.function or model.function)(params, x)
    for leaf in jax.tree.leaves(outputs):
        if not np.isfinite(leaf).all():
            where = f", at {at(np.argwhere(~np.isfinite(leaf))[0])}" if np.ndim(leaf) else ""
            return InputError(f"The function is NaN or infinite {at_start}{where}. Set another start in init.")
    distribution = parts.likelihood(params, outputs, x)
    inner = unwrapped(distribution)
    for name, value in inner.get_args().items():
        allowed = inner.arg_constraints[name]
        if not dist.constraints.is_dependent(allowed) and not np.all(allowed(value)):
            return InputError(
                f"The likelihood's {name} is outside {allowed} {at_start}. Set another start in init, and keep "
                "it valid with constraints."
            )
    if distribution.support is not None and not (inside := np.atleast_1d(distribution.support(data.y))).all():
        index = np.argwhere(~inside)[0]
        return InputError(
            f"y has {data.y[tuple(index)]} at {at(index)}, which is outside the support of the "
            f"{type(inner).__name__} likelihood {at_start}."
        )
    if not (finite := np.isfinite(np.atleast_1d(log_density(distribution, data.y)))).all():
        return InputError(
            f"y has no finite density at {at(np.argwhere(~finite)[0])} {at_start}. Set another start in init."
        )
    return None


def _not_identified(problem: Problem, outcome: Outcome, names: list[str]) -> str:
    dead: Array = np.zeros(0) if outcome.geometry is None else problem.free & (outcome.geometry.metric == 0)
    if dead.any() and not problem.is_linear:
        return (
            f"The predictions do not depend on {listing(coordinate_names(problem, dead))} here, so the fit cannot "
            "move them. Start nearer the data with init, or give them a prior and use restarts."
        )
    few_rows = diagnosis.spare_targets(problem, problem.free, np.zeros(0)) < 0
    cause = "there are more parameters than targets" if few_rows else "other values fit equally well"
    return (
        f"The data do not determine {listing(names)}: {cause}. Remove or fix a redundant parameter or column, "
        "or give them a prior and use fit_map."
    )


def _no_optimum(problem: Problem, outcome: Outcome, undetermined: list[str], suspects: list[str]) -> str:
    collapsed = diagnosis.has_collapsed(problem, outcome.report, 0.0) or (outcome.suspects & (problem.edges > 0)).any()
    if collapsed:
        return (
            f"No optimum exists: the density grows without limit as {listing(suspects or ['the noise scale'])} "
            "collapses to its bound. Fix it, give it a prior that vanishes there, such as dist.InverseGamma or "
            "dist.LogNormal, or use sample_posterior."
        )
    if undetermined and {name.split("[")[0] for name in undetermined} <= problem.noise.names:
        return (
            f"No optimum exists: the fit keeps improving as {listing(undetermined)} grows, because the noise has no "
            "heavy tails. Use likelihoods.gaussian(), or give it a value or a prior."
        )
    names = listing(undetermined or suspects or ["parameters"])
    return (
        f"No optimum exists: the fit keeps improving as {names} run off to infinity, "
        "as when a column separates the classes or a group has no events. Give them a prior, such as "
        "dist.Normal(0, 1), and use fit_map."
    )


def _unfinished(problem: Problem, outcome: Outcome, steps: int, own_optimizer: bool) -> str:
    gap = (
        f", about {float(outcome.gap):.2g} nats short of an optimum" if diagnosis.CERTIFIED < outcome.gap < 1e6 else ""
    )
    if outcome.status == Status.MAX_STEPS:
        remedy = "raise the learning rate or leave optimizer out" if own_optimizer else "start nearer with init"
        return f"Out of steps after {steps}{gap}. Raise max_steps, or {remedy}."
    if own_optimizer:
        return f"The optimizer stopped improving{gap}. Lower or decay its learning rate, or leave optimizer out."
    if outcome.weak.any() and outcome.gap <= diagnosis.CERTIFIED:
        return "Stalled at a saddle point, not an optimum. Set another start in init, or use restarts."
    return (
        f"Stalled{gap}: no step improves the fit. The model may have a kink or a jump here, or the start may be "
        "too far from the data. Set another start in init, or use restarts."
    )
