"""Matches what a model says by name (priors, starts, fixed values) to the leaves of its parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from mapml.arrays import Array, Params, Tree, as_float, cast, namespace
from mapml.errors import InputError, listing, suggestion
from mapml.model import Model
from mapml.objective.distributions import is_distribution
from mapml.objective.tracing import call

_EXPECTED = {
    "prior": "a NumPyro distribution, a callable params -> distribution, or a tree of them like the parameter",
    "constraints": "a NumPyro constraint, such as dist.constraints.positive, or a tree of them",
    "init": "numbers shaped like the parameter",
    "fixed": "numbers shaped like the parameter",
}


def is_hierarchical(prior: Tree) -> bool:
    return any(callable(p) and not is_distribution(p) for p in jax.tree.leaves(prior, is_leaf=is_distribution))


def prior_at(prior: Tree, name: str, params: Params) -> Tree:
    """The prior on `name`, with any `params -> distribution` in it called."""

    def resolve(node: Any) -> Any:
        if isinstance(node, type):
            raise InputError(f"prior[{name!r}] is the class {node.__name__}; call it, as in dist.Normal(0, 1).")
        try:
            return call(f"prior on {name!r}", node, params) if is_hierarchical(node) else node
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"The prior on {name!r} fails at the start: {error} Set another in init.") from error

    return jax.tree.map(resolve, prior, is_leaf=is_distribution)


def per_leaf(role: str, spec: Tree, value: Tree, is_entry: Callable[[Any], bool]) -> list[Any]:
    """An entry, or None, for each leaf of `value`, from one for them all or a matching tree of them."""
    if spec is None or is_entry(spec):
        return [spec] * len(jax.tree.leaves(value))
    if isinstance(spec, Mapping) and isinstance(value, Mapping):
        for key in spec:
            if key not in value:
                raise InputError(f"{role} names {key!r}, but has only {listing(value)}.{suggestion(key, value)}")
        pairs = [(spec.get(key), value[key]) for key in sorted(value)]
    else:
        entries = jax.tree.leaves(spec, is_leaf=is_entry)
        if isinstance(spec, list | tuple) and isinstance(value, list | tuple) and len(spec) == len(value):
            pairs = list(zip(spec, value, strict=True))
        elif type(spec) is type(value) and len(entries) == len(jax.tree.leaves(value)) and all(map(is_entry, entries)):
            return entries
        else:
            raise InputError(f"{role} cannot be {spec!r}: it takes {_EXPECTED[role.split('[')[0]]}.")
    return [entry for inner, part in pairs for entry in per_leaf(role, inner, part, is_entry)]


def priors_per_leaf(prior: Tree, name: str, params: Params) -> list[Any]:
    return per_leaf(f"prior[{name!r}]", prior_at(prior, name, params), params[name], is_distribution)


def complete(model: Model, params: Params) -> Params:
    """`params` as arrays, with the model's fixed values in place."""
    if not isinstance(params, Mapping):
        raise InputError(f"params must be a dict keyed by parameter name, not {type(params).__name__}.")
    params = {name: as_arrays(f"params[{name!r}]", value) for name, value in params.items()}
    for name, spec in model.fixed.items():
        spec = as_arrays(f"fixed[{name!r}]", spec)
        values, structure = jax.tree.flatten(params.setdefault(name, spec))
        fixed = per_leaf(f"fixed[{name!r}]", spec, params[name], is_array)
        params[name] = structure.unflatten(map(hold, values, fixed, strict=True))
    return params


def hold(value: Array, fixed: Array | None) -> Array:
    if fixed is None:
        return value
    xp = namespace(value, fixed)
    return xp.where(xp.isnan(fixed), value, fixed)


def as_arrays(role: str, tree: Tree) -> Tree:
    """Numbers as arrays. A list of plain numbers is one array; any other container is a tree."""

    def is_one_array(node: Any) -> bool:
        nested = type(node) in (list, tuple) and len(node) > 0
        return nested and all(isinstance(item, int | float | np.number) or is_one_array(item) for item in node)

    try:
        return jax.tree.map(lambda leaf: cast(as_float(leaf)), tree, is_leaf=is_one_array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{role} must be numbers, not {tree!r}.") from error


def is_array(node: Any) -> bool:
    return hasattr(node, "dtype")
