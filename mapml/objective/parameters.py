"""Gathers each parameter's start, prior, region and fixed value from the model, and checks them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import constraints

from mapml.arrays import Array, Params, Tree, cast, is_traced, namespace, to_host
from mapml.data import Data, fits_within
from mapml.errors import InputError, listing, suggestion
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.networks import Network, networks_in
from mapml.objective.distributions import is_distribution, typical_value
from mapml.objective.matching import as_arrays, hold, is_array, per_leaf, prior_at
from mapml.objective.regions import Region, region
from mapml.objective.tracing import MissingParameter
from mapml.passes import sampled

_ROWS_TO_START_FROM = 20_000
STEP_INSIDE = 4.0  # in unconstrained units, for a start that sits on a bound


class Leaf(NamedTuple):
    """All that the model says of one array among the parameters."""

    path: tuple[Any, ...]
    start: Array
    prior: Any  # at the start, if it is hierarchical
    constraint: Region
    support: Region
    fixed: Array | None

    @property
    def region(self) -> Region:
        return self.constraint & self.support

    @property
    def is_unbounded(self) -> bool:
        return self.region.everywhere and self.fixed is None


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
                own = _merged(defaults.get(name), as_arrays(f"init[{name!r}]", model.init.get(name)))
                prior = prior_at(model.prior.get(name), name, params if own is None else params | {name: own})
            except MissingParameter as error:
                waiting[name] = error
                continue
            params[name], leaves[name] = _parameter(model, name, defaults.get(name), prior)
        if len(waiting) == len(names):
            raise next(iter(waiting.values()))
        names = list(waiting)
    return params, [leaf for name in sorted(params) for leaf in leaves[name]]


def some_targets(data: Data) -> tuple[Array, Array | None]:
    """Enough of y, with its weights, to tell its size and spread."""
    return (data.y, data.weights) if data.weights is not None else (sampled(data.y, _ROWS_TO_START_FROM), None)


def _ready_starts(model: Model, data: Data) -> Params:
    function, likelihood = model.function, model.likelihood
    starts = likelihood.init(*some_targets(data)) if isinstance(likelihood, ReadyLikelihood) else {}
    if not isinstance(function, ReadyFunction):
        return starts
    if isinstance(likelihood, ReadyLikelihood):
        baseline = likelihood.baseline(*some_targets(data))
    else:
        baseline = np.zeros(_output_shape(model, data))
    if baseline.ndim > 1 and not isinstance(function, Network):
        raise InputError(f"y has shape {data.y.shape}; a ready function needs (rows,) or (rows, outputs).")
    return function.init(data.x, baseline) | starts


def _output_shape(model: Model, data: Data) -> tuple[int, ...]:
    """A custom likelihood may want another width than y's, which the user shows by the shape of `coef`."""
    for network in networks_in(model).values():
        if network.output_shape is not None:
            return network.output_shape
    prior = model.prior.get("coef")
    shapes: Any = np.shape(model.init.get("coef", 0)), prior.shape() if is_distribution(prior) else ()
    return next((shape[1:] for shape in shapes if len(shape) == 2 and shape[1] > 1), data.y.shape[1:])


def _parameter(model: Model, name: str, default: Tree, prior: Tree) -> tuple[Tree, list[Leaf]]:
    given, fixed = (as_arrays(f"{role}[{name!r}]", getattr(model, role).get(name)) for role in ("init", "fixed"))
    if default is None and given is None:
        template = jax.tree.map(_unknown_like, prior if fixed is None else fixed, is_leaf=is_distribution)
    else:
        template = _merged(default, given)
    paths, structure = jax.tree.flatten_with_path(template)
    constraint = model.constraints.get(name)
    entries = zip(
        paths,
        per_leaf(f"init[{name!r}]", given, template, is_array),
        per_leaf(f"prior[{name!r}]", prior, template, is_distribution),
        per_leaf(f"constraints[{name!r}]", constraint, template, lambda c: isinstance(c, constraints.Constraint)),
        per_leaf(f"fixed[{name!r}]", fixed, template, is_array),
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
    if not all(fits_within(np.shape(bound), shape) for bound in place.bounds or ()):
        raise InputError(f"The bounds on {label!r} do not fit its shape {shape}.")
    if place.bounds and not is_traced(place) and np.any(np.greater_equal(*place.limits())):
        raise InputError(f"The prior and constraints leave no value of {label!r} possible. To hold it, use fixed.")
    if fixed is not None:
        fixed = cast(xp.broadcast_to(fixed, shape))
        _check_fixed(label, fixed, place)
    if given is not None:
        start = cast(xp.broadcast_to(given, shape))
        outside = not is_traced(start, place) and _is_outside(hold(start, fixed), place)
        if outside or not (is_traced(start) or np.isfinite(start).all()):
            raise InputError(f"init gives {label!r} the start {given}, which is outside {_describe(place)}.")
    else:
        start = cast(default)
    return Leaf(path, hold(_inside(start, place, prior, given is not None), fixed), prior, constraint, support, fixed)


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
    fallback = xp.nan_to_num(fallback, nan=0.0, posinf=STEP_INSIDE, neginf=-STEP_INSIDE)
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


def _unknown_like(entry: Any) -> np.ndarray:
    return np.full(entry.shape() if is_distribution(entry) else np.shape(entry), np.nan)


def _merged(default: Tree, given: Tree) -> Tree:
    """The shapes of the defaults, with whatever else the user gave."""
    if isinstance(default, Mapping) and isinstance(given, Mapping):
        return given | {key: _merged(value, given.get(key)) for key, value in default.items()}  # type: ignore[operator]
    return given if default is None else default


def _key(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))
