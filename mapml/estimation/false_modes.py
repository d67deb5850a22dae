"""Modes that pass every test of the objective, and are made of nothing but rounding."""

import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, cast, choose, may_hold, namespace, under_trace
from mapml.estimation.diagnosis import RISEN, status_of
from mapml.estimation.search import Outcome, Search
from mapml.estimation.uncertainty import AT_THE_BOUND
from mapml.objective.distributions import unwrapped
from mapml.objective.problem import Problem
from mapml.status import Status

_ROUNDINGS = 30  # a column that rounding alone sets apart gives about 0.3
_UNCURVED = (type(None), dist.Uniform, dist.Laplace, dist.Exponential)  # priors
_LEVEL = 1e3  # a standard error, in widths of a box
_JUMP = 1.0  # nats
_VAGUE = 100.0  # a standard error, in the log of a parameter


def checked(problem: Problem, outcome: Outcome) -> Outcome:
    if outcome.axes is None:
        return outcome
    if _jumps_at_bound(problem, outcome):
        return outcome._replace(status=np.int32(Status.NO_OPTIMUM), suspects=outcome.pinned != 0)
    redundant, endless = _redundant(problem, outcome) | _level(problem, outcome), _endless(problem, outcome)
    if not may_hold(is_false := (outcome.status <= Status.NOT_IDENTIFIED) & (redundant | endless).any()):
        return outcome
    status = status_of(endless=endless.any(), flat=True)
    return choose(is_false, outcome._replace(status=status, weak=outcome.weak | redundant | endless), outcome)


def _jumps_at_bound(problem: Problem, outcome: Outcome) -> bool:
    """Whether the fit beside a bound is not the fit on it, as when a peak narrows to a spike on one row."""
    if under_trace() or problem.is_linear or outcome.status != Status.CONVERGED or not outcome.pinned.any():
        return False
    near, on = (
        Search(problem, 1).at(cast(outcome.vector + far * outcome.pinned)).report.sums.log_likelihood
        for far in (0, AT_THE_BOUND)
    )
    return not abs(near - on) <= _JUMP


def _redundant(problem: Problem, outcome: Outcome) -> Array:
    """Axes that only the last digits of the features hold: a column in kelvins, say, beside the same in Celsius.

    Centring hides how coarse those digits are.
    """
    space, design, axes, xp = problem.space, problem.space.design, outcome.axes, namespace(outcome, problem.centre)
    if design is None or not design.shifted or problem.centre is None:
        return np.False_
    firsts = np.cumsum([0, *(slot.size for slot in space.slots)])

    def of_slot(values: Array, i: int) -> Array:
        return values[firsts[i] : firsts[i + 1]].reshape(*space.slots[i].free_shape or (), -1)

    assert design.intercept is not None
    level, found, end = xp.linalg.norm(of_slot(axes, design.intercept), axis=-1), np.False_, 0
    for i in design.coefs:
        centre, end = problem.centre[end : end + space.slots[i].shape[0]], end + space.slots[i].shape[0]
        prior, place = unwrapped(problem.priors[i]) if problem.with_prior else None, problem.regions[i]
        if space.slots[i].size and (place.everywhere or place.boxed):
            # Any other prior is enough to hold an axis, unless the rounding has dragged the slopes far along it.
            most = np.inf if isinstance(prior, _UNCURVED) else abs(of_slot(outcome.vector, i))
            blur = np.finfo(centre.dtype).eps * xp.tensordot(abs(centre), xp.minimum(abs(of_slot(axes, i)), most), 1)
            limit = level[..., None] if level.shape == blur.shape[:-1] else level.mean()
            found = found | (_ROUNDINGS * blur > limit).reshape(-1, axes.shape[1]).any(axis=0)
    return found


def _level(problem: Problem, outcome: Outcome) -> Array:
    """Axes so long that the objective is level from one bound to the other."""
    if not (problem.is_boxed or may_hold(problem.edges > 1)):
        return np.False_
    widths = problem.space.join([-np.subtract(*place.limits()) if place.boxed else np.inf for place in problem.regions])
    # A logit's error is also large near either bound.
    longest = namespace(problem.edges).where(problem.edges > 1, _LEVEL**2, _LEVEL * widths)
    return (abs(outcome.axes) > longest[:, None]).any(axis=0)


def _endless(problem: Problem, outcome: Outcome) -> Array:
    """Axes of a likelihood's own parameter that has risen until it no longer matters, as a concentration may."""
    risen = (problem.edges == 1) & (outcome.vector > problem.start + RISEN)
    if not may_hold(risen):
        return np.False_
    own = problem.parts.likelihood_reads() - problem.parts.function_reads()
    risen = risen & problem.space.join([slot.path[0] in own for slot in problem.space.slots])
    return (risen[:, None] & (abs(outcome.axes) > _VAGUE)).any(axis=0)
