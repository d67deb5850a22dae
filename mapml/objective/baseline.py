"""A start for a linear function whose bounds keep its slopes from starting at zero."""

from mapml.arrays import Array, Params, as_float, cast, namespace
from mapml.likelihoods import LocationScale
from mapml.model import Model
from mapml.objective.matching import hold
from mapml.objective.parameters import Leaf
from mapml.objective.parts import Noise
from mapml.objective.space import Space
from mapml.passes import spread_sample

_LEAST_SHARE = 1e-8


def near_baseline(model: Model, space: Space, leaves: list[Leaf], table: Array, noise: Noise) -> Params:
    """Starts whose outputs stay near the likelihood's baseline: on raw features, a prior's mean could overflow them."""
    design, starts, end = space.design, [leaf.start for leaf in leaves], 0
    assert design is not None
    has_link = not (noise.names or isinstance(model.likelihood, LocationScale))
    for i in design.coefs:
        leaf, end = leaves[i], end + len(starts[i])
        if leaf.region.everywhere or leaf.path[0] in model.init:
            continue
        columns, xp = slice(end - len(leaf.start), end), namespace(table, leaf)
        if has_link and leaf.region.joint is None:
            spread = as_float(table[spread_sample(len(table), 256)][:, columns]).std(axis=0) * table.shape[1] ** 0.5
            least = xp.clip(0 * leaf.start, *leaf.region.limits())
            share = xp.clip(1 / (abs(leaf.start - least).T * spread).T, _LEAST_SHARE, 1)
            starts[i] = hold(cast(least + share * (leaf.start - least)), leaf.fixed)
        if design.shifted and "intercept" not in model.init:
            assert design.intercept is not None
            starts[design.intercept] = cast(starts[design.intercept] - design.centre[columns] @ starts[i])
    return space.structure.unflatten(starts)
