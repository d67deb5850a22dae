"""Priors in the form that a compiled program takes, and the supports that move with other parameters."""

import graphlib
from collections.abc import Callable
from typing import Any

from mapml.arrays import Params, cast
from mapml.errors import InputError, listing
from mapml.model import Model
from mapml.objective.matching import is_hierarchical, priors_per_leaf
from mapml.objective.parameters import Leaf
from mapml.objective.regions import Region
from mapml.objective.tracing import Traced, trace


def prior_groups(model: Model, params: Params, leaves: list[Leaf]) -> tuple[dict[int, Any] | Traced, ...]:
    """Distributions by slot: one dict for the plain priors, and a traced callable for each hierarchical one."""
    names = _hierarchical(model)
    plain = {
        i: cast(leaf.prior) for i, leaf in enumerate(leaves) if leaf.prior is not None and leaf.path[0] not in names
    }
    traced = tuple(_by_slot(model, name, params, leaves, lambda prior: prior) for name in names)
    return (plain, *traced) if plain else traced


def _hierarchical(model: Model) -> list[str]:
    return [name for name, prior in model.prior.items() if is_hierarchical(prior)]


def _by_slot(model: Model, name: str, params: Params, leaves: list[Leaf], part: Callable[[Any], Any]) -> Traced:
    """Some `part` of the hierarchical prior on `name`, as a traced `params -> {slot: part}`."""
    slots = [i for i, leaf in enumerate(leaves) if leaf.path[0] == name]

    def evaluate(values: Params) -> dict[int, Any]:
        priors = zip(slots, priors_per_leaf(model.prior[name], name, values), strict=True)
        return {slot: part(prior) for slot, prior in priors if prior is not None}

    return trace(f"prior on {name!r}", evaluate, params)


def moving_supports(model: Model, params: Params, leaves: list[Leaf]) -> tuple[list[Leaf], tuple[Traced, ...]]:
    """Supports that depend on other parameters, in an order in which they can be worked out."""
    present = {leaf.path[0] for leaf in leaves}
    moving = {}
    for name in present.intersection(_hierarchical(model)):
        supports = _by_slot(model, name, params, leaves, lambda prior: prior.support)
        if supports.reads() - present:  # Maximum likelihood has dropped a parameter that sets this support.
            leaves = [leaf._replace(support=Region()) if leaf.path[0] == name else leaf for leaf in leaves]
        elif supports.reads():
            moving[name] = supports
    try:
        order = list(graphlib.TopologicalSorter({n: sorted(moving[n].reads()) for n in sorted(moving)}).static_order())
    except graphlib.CycleError as error:
        raise InputError(f"The supports of the priors on {listing(moving)} depend on each other.") from error
    return leaves, tuple(moving[name] for name in order if name in moving)
