"""Where along each coordinate the objective has a corner: a prior's kink, or a bound that can be reached."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, may_hold, namespace
from mapml.objective.density import Objective
from mapml.objective.distributions import is_kinked, log_density, unwrapped
from mapml.objective.kinks import kink_of
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.parameters import Leaf
from mapml.objective.parts import Parts
from mapml.objective.regions import Region
from mapml.objective.space import Space
from mapml.objective.tracing import Traced

MOST_ACTIVE = 5000  # coordinates off their corners, whose Hessian is formed
SMALL_UP_TO = 50  # parameters; a nonlinear model this small is better served by trust regions


class Kinks(NamedTuple):
    noise: bool  # the likelihood has one
    slots: frozenset[int]  # whose priors have one
    aligned: frozenset[int]  # those of them where it stands at a set value of each entry


class Corners(NamedTuple):
    """One entry for each coordinate. The objective is smooth but for `slope * |coordinate - knot|`."""

    knot: Array
    slope: Array
    lower: Array
    upper: Array


def find_kinks(parts: Parts, leaves: list[Leaf], priors: tuple[Any, ...]) -> Kinks:
    slots = {i for i, leaf in enumerate(leaves) if priors and is_kinked(leaf.prior) and not _is_fixed(leaf)}
    moving = {
        slot
        for group in priors
        if isinstance(group, Traced)
        for slot, sources in group.sources().items()
        if slot in slots and unwrapped(sources).loc
    }
    aligned = {i for i in slots - moving if leaves[i].region.joint is None}
    return Kinks(parts.is_kinked(), frozenset(slots), frozenset(aligned))


def with_boxes(parts: Parts, leaves: list[Leaf], priors: tuple[Any, ...], kinks: Kinks) -> list[Leaf]:
    """The leaves, with boxes for the bounds of the function's own parameters if an active-set solver suits."""
    size, is_linear = sum(leaf.start.size for leaf in leaves), parts.function is None
    if size > DENSE_UP_TO:
        suits = bool(kinks.slots) or (min(size, np.prod(parts.y_shape)) if is_linear else size) <= MOST_ACTIVE
    else:
        suits = not kinks.noise and (is_linear or bool(kinks.slots and size > SMALL_UP_TO))
    if not suits or kinks.slots != kinks.aligned:
        return leaves
    # A scale may be bounded by zero too, but nothing is defined there.
    scales = parts.likelihood_reads().union(*(prior.reads() for prior in priors if isinstance(prior, Traced)))
    return [
        leaf._replace(constraint=replace(leaf.region, boxed=True), support=Region())
        if leaf.path[0] not in scales and _can_reach_bounds(leaf)
        else leaf
        for leaf in leaves
    ]


def _can_reach_bounds(leaf: Leaf) -> bool:
    """Whether a leaf has plain bounds, at which its prior neither vanishes nor diverges."""
    place = leaf.region
    if place.bounds is None or place.joint is not None or _is_fixed(leaf):
        return False
    ends = (np.where(np.isfinite(bound), bound, leaf.start) for bound in place.bounds)
    return leaf.prior is None or all(np.isfinite(_log_density(cast(leaf.prior), cast(end))).all() for end in ends)


def corners_of(space: Space, priors: dict[int, Any], aligned: frozenset[int]) -> Corners:
    """For priors by slot. Where bounds are mapped away to infinity, only the knot means anything."""
    columns = []
    for i, (slot, place) in enumerate(zip(space.slots, space.regions, strict=True)):
        knot, slope = 0.0, 0.0
        if i in aligned:
            kink = kink_of(priors[i])
            knot = place.inverse(kink.loc + np.zeros(slot.shape))
            xp = namespace(knot, kink)
            knot, slope = xp.where(xp.isfinite(knot), knot, 0), xp.where(xp.isfinite(knot), kink.slope, 0)
        columns.append((knot, slope, *(place.limits() if place.boxed else (-np.inf, np.inf))))
    return cast(Corners(*(space.join(list(pieces)) for pieces in zip(*columns, strict=True))))


def slopes_of(space: Space, priors: dict[int, Any], aligned: frozenset[int]) -> Array:
    """Only the slopes, for priors on unbounded or boxed coordinates."""
    return space.join([kink_of(priors[i]).slope if i in aligned else 0.0 for i in range(len(space.slots))])


def corners_at(objective: Objective, vector: Array, aligned: frozenset[int]) -> Corners:
    params = objective.space.decode(jnp.asarray(vector)).params
    return corners_of(objective.space, objective.distributions(params), aligned)


def _is_fixed(leaf: Leaf) -> bool:
    return leaf.fixed is not None and not may_hold(leaf.fixed != leaf.fixed)


@jax.jit
def _log_density(prior: Any, value: Array) -> Array:
    return log_density(prior, value, check_support=False)
