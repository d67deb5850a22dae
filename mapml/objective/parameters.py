"""Gathers each parameter's start, prior, region and fixed value from the model, and checks them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import constraints

from mapml.arrays import Array, Params, Tree, as_float, cast, is_traced, namespace, to_host
from mapml.data import Data, fits_within
from mapml.errors import InputError, listing, suggestion
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.objective.distributions import is_distribution, typical_value
from mapml.objective.regions import Region, region
from mapml.objective.tracing import MissingParameter, call

_STEP_INSIDE = 4.0  # in unconstrained units, for a start that sits on a bound


class Leaf(NamedTuple):
    """All that the model says of one array among the parameters."""

    path: tuple[Any, ...]
    start: Array
    prior: Any  # at the start, if it is hierarchical
    constraint: Region
    support: Region
    fixed: Array | None


def gather(model: Model, data: Data) -> tuple[Params, list[Leaf]]:
    """Starting values for all parameters, each inside its region, and the leaves in the order of that tree."""
    defaults = _ready_starts(model, data)
    names = list(dict.fromkeys([*defaults, *model.init, *model.fixed, *model.prior]))
    for name in model.constraints:
        if name not in names:
            hint = suggestion(name, names) or " Give it a start in init."
            raise InputError(f"constraints names {name!r}, but the parameters are {listing(names)}.{hint}")
    params: Params = {}
    leaves: dict[str, list[Leaf]] = {}
    while names:
        waiting: dict[str, Exception] = {}
        for name in names:
            try:
                # A prior may read its own parameter, for its shape.
                own = _merged(defaults.get(name), _arrays(f"init[{name!r}]", model.init.get(name)))
                prior = prior_at(model.prior.get(name), name, params if own is None else params | {name: own})
            except MissingParameter as error:
                waiting[name] = error
                continue
            params[name], leaves[name] = _parameter(model, name, defaults.get(name), prior)
        if len(waiting) == len(names):
            raise next(iter(waiting.values()))
        names = list(waiting)
    return params, [leaf for name in sorted(params) for leaf in leaves[name]]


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
    params = {name: _arrays(f"params[{name!r}]", value) for name, value in params.items()}
    for name, spec in model.fixed.items():
        spec = _arrays(f"fixed[{name!r}]", spec)
        values, structure = jax.tree.flatten(params.setdefault(name, spec))
        fixed = per_leaf(f"fixed[{name!r}]", spec, params[name], _is_array)
        params[name] = structure.unflatten(map(_hold, values, fixed))
    return params


_EXPECTED = {
    "prior": "a NumPyro distribution, a callable params -> distribution, or a tree of them like the parameter",
    "constraints": "a NumPyro constraint, such as dist.constraints.positive, or a tree of them",
    "init": "numbers shaped like the parameter",
    "fixed": "numbers shaped like the parameter",
}


def _ready_starts(model: Model, data: Data) -> Params:
    function, likelihood = model.function, model.likelihood
    starts = likelihood.init(data.y, data.weights) if isinstance(likelihood, ReadyLikelihood) else {}
    if not isinstance(function, ReadyFunction):
        return starts
    if isinstance(likelihood, ReadyLikelihood):
        baseline = likelihood.baseline(data.y, data.weights)
    else:
        baseline = np.zeros(_output_shape(model, data))
    if baseline.ndim > 1:
        raise InputError(f"y has shape {data.y.shape}; a ready function needs (rows,) or (rows, outputs).")
    return function.init(data.x, baseline) | starts


def _output_shape(model: Model, data: Data) -> tuple[int, ...]:
    """A custom likelihood may want another width than y's, which the user shows by the shape of `coef`."""
    prior = model.prior.get("coef")
    shapes: Any = np.shape(model.init.get("coef", 0)), prior.shape() if is_distribution(prior) else ()
    return next((shape[1:] for shape in shapes if len(shape) == 2 and shape[1] > 1), data.y.shape[1:])


def _parameter(model: Model, name: str, default: Tree, prior: Tree) -> tuple[Tree, list[Leaf]]:
    given, fixed = (_arrays(f"{role}[{name!r}]", getattr(model, role).get(name)) for role in ("init", "fixed"))
    if default is None and given is None:
        template = jax.tree.map(_unknown_like, prior if fixed is None else fixed, is_leaf=is_distribution)
    else:
        template = _merged(default, given)
    paths, structure = jax.tree.flatten_with_path(template)
    constraint = model.constraints.get(name)
    entries = zip(
        paths,
        per_leaf(f"init[{name!r}]", given, template, _is_array),
        per_leaf(f"prior[{name!r}]", prior, template, is_distribution),
        per_leaf(f"constraints[{name!r}]", constraint, template, lambda c: isinstance(c, constraints.Constraint)),
        per_leaf(f"fixed[{name!r}]", fixed, template, _is_array),
        strict=True,
    )
    is_scale = default is not None and name in ("sigma", "df") and isinstance(model.likelihood, ReadyLikelihood)
    own = region(constraints.positive if is_scale else None)
    leaves = [_leaf((name, *map(_key, path)), value, own, *rest) for (path, value), *rest in entries]
    return structure.unflatten([leaf.start for leaf in leaves]), leaves


def _leaf(
    path: tuple[Any, ...], default: Array, own: Region, given: Any, prior: Any, constraint: Any, fixed: Any
) -> Leaf:
    label, shape, xp = ".".join(map(str, path)), default.shape, namespace(default, given, fixed)
    for role, value in (("init", given), ("fixed", fixed)):
        if value is not None and value.shape not in ((), shape):
            raise InputError(f"{role} gives {label!r} shape {value.shape}, but it has shape {shape}.")
    if prior is not None:
        _check_prior(label, prior, shape)
    try:
        constraint, support = region(constraint) & own, region(None if prior is None else prior.support)
    except NotImplementedError:
        raise InputError(
            f"{label!r} is limited to a discrete set or a sphere. Parameters must be continuous, with a "
            "constraint that NumPyro's biject_to knows."
        ) from None
    place = constraint & support
    if not all(fits_within(np.shape(bound), shape) for bound in place.limits()):
        raise InputError(f"The bounds on {label!r} do not fit its shape {shape}.")
    if not is_traced(place) and np.any(np.greater_equal(*place.limits())):
        raise InputError(f"The prior and constraints leave no value of {label!r} possible. To hold it, use fixed.")
    if fixed is not None:
        fixed = cast(xp.broadcast_to(fixed, shape))
        _check_fixed(label, fixed, place)
    if given is not None:
        start = cast(xp.broadcast_to(given, shape))
        outside = not is_traced(start, place) and _is_outside(_hold(start, fixed), place)
        if outside or not (is_traced(start) or np.isfinite(start).all()):
            raise InputError(f"init gives {label!r} the start {given}, which is outside {_describe(place)}.")
    else:
        start = cast(default)
    return Leaf(path, _hold(_inside(start, place, prior, given is not None), fixed), prior, constraint, support, fixed)


def _inside(start: Array, place: Region, prior: Any, given: bool) -> Array:
    """`start` where it is strictly inside the region; else the prior's centre, or a point near the edge."""
    free = place.inverse(start)
    if not is_traced(free) and np.isfinite(free).all():
        return start
    centre = start
    if not given and prior is not None:
        centre = to_host(typical_value(cast(prior))) + np.zeros(start.shape, start.dtype)
    fallback = place.inverse(centre)
    xp = namespace(free, fallback)
    fallback = xp.nan_to_num(fallback, nan=0.0, posinf=_STEP_INSIDE, neginf=-_STEP_INSIDE)
    return to_host(place.forward(cast(xp.where(xp.isfinite(free), free, fallback)))[0])


def _check_prior(label: str, prior: Any, shape: tuple[int, ...]) -> None:
    # A (K,) prior on a (D, K) parameter could mean either axis, so only a joint one may be of lower rank.
    ambiguous = prior.batch_shape != () and len(prior.shape()) != len(shape)
    if ambiguous or not fits_within(prior.shape(), shape) or shape[len(shape) - prior.event_dim :] != prior.event_shape:
        raise InputError(
            f"The prior on {label!r} has shape {prior.shape()}, but the parameter has shape {shape}. "
            "A prior is scalar, or has the rank of its parameter."
        )


def _check_fixed(label: str, fixed: Array, place: Region) -> None:
    if is_traced(fixed, place):
        return
    if np.isnan(fixed).any() and place.joint is not None:
        raise InputError(f"{label!r} has a joint constraint, so it can only be fixed whole.")
    lower, upper = place.limits()
    if np.any(np.isinf(fixed) | (fixed < lower) | (fixed > upper)):
        raise InputError(f"fixed holds {label!r} at {fixed}, which is outside {_describe(place)}.")


def _is_outside(value: Array, place: Region) -> bool:
    free = place.inverse(value)
    return not is_traced(free) and bool(np.isnan(free).any())


def _describe(place: Region) -> str:
    lower, upper = place.limits()
    return f"its range [{lower}, {upper}]" if place.joint is None else f"its constraint {place.joint}"


def _hold(value: Array, fixed: Array | None) -> Array:
    if fixed is None:
        return value
    xp = namespace(value, fixed)
    return xp.where(xp.isnan(fixed), value, fixed)


def _unknown_like(entry: Any) -> np.ndarray:
    return np.full(entry.shape() if is_distribution(entry) else np.shape(entry), np.nan)


def _merged(default: Tree, given: Tree) -> Tree:
    """The shapes of the defaults, with whatever else the user gave."""
    if isinstance(default, Mapping) and isinstance(given, Mapping):
        return given | {key: _merged(value, given.get(key)) for key, value in default.items()}  # type: ignore[operator]
    return given if default is None else default


def _arrays(role: str, tree: Tree) -> Tree:
    """Numbers as arrays. A list of plain numbers is one array; any other container is a tree."""

    def is_one_array(node: Any) -> bool:
        nested = isinstance(node, list | tuple) and len(node) > 0
        return nested and all(isinstance(item, int | float | np.number) or is_one_array(item) for item in node)

    try:
        return jax.tree.map(lambda leaf: cast(as_float(leaf)), tree, is_leaf=is_one_array)
    except (TypeError, ValueError) as error:
        raise InputError(f"{role} must be numbers, not {tree!r}.") from error


def _is_array(node: Any) -> bool:
    return hasattr(node, "dtype")


def _key(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))
