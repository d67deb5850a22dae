"""Turns a model and data into a problem, finding whatever structure makes it cheaper."""

import dataclasses
import functools
from collections.abc import Container
from typing import Any

import jax
import numpy as np

from mapml.arrays import Array, Params, cast, is_distant, is_traced, namespace, under_trace
from mapml.data import Data
from mapml.errors import InputError, listing, suggestion
from mapml.model import Model
from mapml.objective import design as linear
from mapml.objective.baseline import near_baseline
from mapml.objective.corners import find_kinks, with_boxes
from mapml.objective.density import Objective
from mapml.objective.distributions import by_name
from mapml.objective.features import feature_table
from mapml.objective.layout import arrange
from mapml.objective.parameters import Leaf, gather, some_targets
from mapml.objective.parts import Parts, check_all_indices, examine, has_intercept, linear_terms
from mapml.objective.priors import moving_supports, prior_groups
from mapml.objective.problem import Problem, edges_of, resolution_of
from mapml.objective.space import Slot, Space
from mapml.objective.tracing import Traced
from mapml.passes import take


def pose(model: Model, data: Data, *, with_prior: bool, plain: bool = False, boxed: bool = False) -> Problem:
    """The problem of fitting a bound model.

    With `plain`, only constraints change the user's coordinates. With `boxed`, the solver may be left to keep to
    bounds itself, which lets it land on them.
    """
    params, leaves = gather(model, data)
    parts = examine(model, params, data, len(data.y))
    is_at_hand = not (is_traced(data) or is_distant(data))
    if is_at_hand and data.weights is not None and not data.weights.all() and parts.is_rowwise():
        return pose(model, take(data, data.weights > 0), with_prior=with_prior, plain=plain, boxed=boxed)
    check_all_indices(parts, data.x)
    priors = prior_groups(model, params, leaves)
    _check_all_read(model, params, parts.reads().union(*(p.reads() for p in priors if isinstance(p, Traced))))
    if not with_prior:
        leaves = [leaf for leaf in leaves if leaf.path[0] in parts.reads()]
    leaves, moving = moving_supports(model, params, leaves)
    params = {leaf.path[0]: params[leaf.path[0]] for leaf in leaves}
    kinks = find_kinks(parts, leaves, priors if with_prior else ())
    if boxed and not (moving or under_trace()):
        leaves = with_boxes(parts, leaves, priors, kinks)
    regions = [leaf.region for leaf in leaves]

    space = _space(parts, params, leaves, moving, data, with_prior)
    terms, design, table = _linear_design(
        model, data, leaves, pinned=range(len(leaves)) if plain or moving else kinks.slots
    )
    space = dataclasses.replace(space, design=design)
    noise = parts.noise({slot.path[0] for slot in space.slots if slot.size})

    rearrange = functools.partial(arrange, parts, space, table=table)
    layout = rearrange(data)
    priors = by_name(priors) if layout.rows.spans_processes else priors
    objective = Objective(
        space=layout.space,
        function=layout.parts.function,
        likelihood=layout.parts.likelihood,
        priors=priors if with_prior else (),
        jacobian=cast(0) if with_prior else None,
        rows=layout.rows,
        resolution=resolution_of(*some_targets(data)) if noise.may_collapse else None,
        likelihood_reads=tuple(sorted(parts.likelihood_reads())),
    )
    free = space.join([True if held is None else namespace(held).isnan(held) for held in space.fixed])
    params = params if design is None else near_baseline(model, space, leaves, table, noise)
    start = space.encode(params, regions)
    return Problem(
        model=model,
        data=data,
        objective=objective,
        sample=layout.sample,
        terms=terms,
        table=table,
        centre=None if design is None else design.centre,
        params=params,
        regions=regions,
        priors=[leaf.prior for leaf in leaves],
        start=namespace(start, free).where(free, start, 0),
        free=free,
        edges=edges_of(space, regions),
        is_noise=space.join([slot.path[0] in noise.names for slot in space.slots]),
        noise=noise,
        with_prior=with_prior,
        kinks=kinks,
        parts=parts,
        rearrange=rearrange,
    )


def _check_all_read(model: Model, params: Params, reads: set[str]) -> None:
    for name in params:
        role = next((role for role in ("init", "prior", "fixed") if name in getattr(model, role)), None)
        if name not in reads:
            raise InputError(
                f"{role or 'The function'} names {name!r}, but nothing in the model reads it. It reads "
                f"{listing(sorted(reads))}.{suggestion(name, reads)}"
            )


def _space(
    parts: Parts, params: Params, leaves: list[Leaf], moving: tuple[Traced, ...], data: Data, with_prior: bool
) -> Space:
    flat = [i for i, leaf in enumerate(leaves) if leaf.is_unbounded and not (with_prior and leaf.prior is not None)]
    centred = parts.softmax_shifts(params, data.x, flat)
    slots = tuple(_slot(leaf, i in centred) for i, leaf in enumerate(leaves))
    if not any(slot.size for slot in slots):
        raise InputError("The model has no free parameters. Give each a start in init, or a prior.")
    follows = {i for supports in moving for i in supports.shapes()}
    standing = tuple(leaf.constraint if i in follows else leaf.region for i, leaf in enumerate(leaves))
    return Space(standing, moving, tuple(leaf.fixed for leaf in leaves), None, slots, jax.tree.structure(params))


def _slot(leaf: Leaf, centred: bool) -> Slot:
    shape = leaf.start.shape
    if leaf.fixed is not None and not is_traced(leaf.fixed) and not np.isnan(leaf.fixed).any():
        return Slot(leaf.path, shape, None, False)
    return Slot(leaf.path, shape, (*shape[:-1], shape[-1] - 1) if centred else leaf.region.free_shape(shape), centred)


def _linear_design(
    model: Model, data: Data, leaves: list[Leaf], pinned: Container[int]
) -> tuple[tuple[Any, ...], linear.Design | None, Array | None]:
    """A linear function's working terms, design and features. Bounded and `pinned` leaves keep their coordinates."""
    if (by_path := linear_terms(model)) is None:
        return (), None, None
    positions = {leaf.path: i for i, leaf in enumerate(leaves)}
    movable = {leaf.path for i, leaf in enumerate(leaves) if leaf.is_unbounded and i not in pinned}
    intercept = positions["intercept",] if has_intercept(model) else None
    shifted = intercept is not None and ("intercept",) in movable
    better = [term.conditioned(data.x) if shifted and path in movable else None for path, term in by_path.items()]
    terms = tuple(term if new is None else new[0] for term, new in zip(by_path.values(), better, strict=True))
    width = sum(len(leaves[positions[path]].start) for path in by_path)
    table = feature_table(terms, data.x, width, model.rowwise)
    design = linear.Design(
        centre=linear.middle(table, data.weights),
        expansions=tuple(None if new is None else new[1:] for new in better),
        unmix=None,
        coefs=tuple(positions[path] for path in by_path),
        intercept=intercept,
        shifted=shifted,
    )
    return terms, design, table
