"""The model record, and the protocol through which it finds ready parts."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
from numpyro.distributions import Distribution

from mapml.arrays import Array, Params, Tree
from mapml.errors import InputError


class ReadyFunction:
    """A function that brings its own parameters."""

    intercept: bool

    def __call__(self, params: Params, x: Tree) -> Array:
        raise NotImplementedError

    def bind(self, x: Tree, weights: Array | None) -> Self:
        """Store what must stay the same at prediction time: which columns are read, and their scaling."""
        raise NotImplementedError

    def init(self, x: Tree, baseline: Array) -> Params:
        """Parameters that output the constant `baseline`, whose shape is that of one row of outputs."""
        raise NotImplementedError

    def ready_parts(self) -> dict[tuple[str, ...], ReadyFunction]:
        """The ready functions that this one sums, by the path to their parameters."""
        return {(): self}

    def linear_terms(self) -> dict[tuple[str, ...], Any] | None:
        """If the outputs are `intercept + sum(term.features(x) @ coef)`, each term by the path to its `coef`."""
        return None


class ReadyLikelihood:
    """A likelihood that knows its targets and brings its own parameters. Its rows are independent."""

    def __call__(self, params: Params, outputs: Array, x: Tree) -> Distribution:
        raise NotImplementedError

    def bind(self, y: Array) -> Self:
        """Store what must stay the same on other rows: the classes."""
        return self

    def encode(self, y: Array) -> Array:
        """Targets as the numbers that the distribution is over."""
        return y

    def baseline(self, y: Array, weights: Array | None) -> Array:
        """A good constant row of outputs for the encoded targets."""
        raise NotImplementedError

    def check_outputs(self, outputs: Tree, y_shape: tuple[int, ...]) -> None:
        """Raise unless the function's outputs, of which only shapes are given, suit the encoded targets."""
        raise NotImplementedError

    def parameter_names(self) -> tuple[str, ...]:
        """The likelihood's own parameters, which are all positive."""
        return ()

    def init(self, y: Array, weights: Array | None) -> Params:
        return {}


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A function of parameters, a likelihood for the targets, and a prior on the parameters.

    Args:
        function: `function(params, x)`, any pure JAX function of all rows at once.
        likelihood: `likelihood(params, outputs, x)`, returning the NumPyro distribution of `y`.
        prior: by parameter name, a NumPyro distribution or `params -> distribution`. A name left out is flat.
        init: starting values, which also give shapes. Ready parts and priors supply their own.
        constraints: by parameter name, a NumPyro constraint. A prior's support is a constraint too.
        fixed: parameters held constant. NaN entries stay free.
        rowwise: your word that row i of the outputs depends on row i of `x` alone.

    >>> import numpyro.distributions as dist
    >>> from mapml import functions, likelihoods
    >>> line = Model(functions.linear(), likelihoods.gaussian())
    >>> ridge = line.replace(prior={"coef": dist.Normal(0, 1)})
    """

    function: Callable[..., Any]
    likelihood: Callable[..., Any]
    prior: Any = None
    _: dataclasses.KW_ONLY
    init: Any = None
    constraints: Any = None
    fixed: Any = None
    rowwise: bool = False

    def __post_init__(self) -> None:
        _check_part("function", self.function, "function(params, x)", ReadyLikelihood)
        _check_part("likelihood", self.likelihood, "likelihood(params, outputs, x)", ReadyFunction)
        for field in _BY_NAME:
            given = {} if getattr(self, field) is None else getattr(self, field)
            if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
                raise InputError(f"{field} must be a dict keyed by parameter name, not {given!r}.")
            entries = {name: value for name, value in given.items() if value is not None}
            object.__setattr__(self, field, MappingProxyType(entries))

    def replace(self, **changes: Any) -> Model:
        """A copy with some parts changed."""
        return dataclasses.replace(self, **changes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Model._assemble, (self.rowwise, self._parts())

    def _parts(self) -> tuple[Any, ...]:
        return (self.function, self.likelihood, *(dict(getattr(self, field)) for field in _BY_NAME))

    @classmethod
    def _assemble(cls, rowwise: bool, parts: tuple[Any, ...]) -> Model:
        function, likelihood, *by_name = parts
        return cls(function, likelihood, rowwise=rowwise, **dict(zip(_BY_NAME, by_name, strict=True)))

    def tree_flatten(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(self._parts())
        code = tuple(leaf if callable(leaf) else None for leaf in leaves)
        return [leaf for leaf in leaves if not callable(leaf)], (structure, code, self.rowwise)

    @classmethod
    def tree_unflatten(cls, aux: Any, numbers: list[Any]) -> Model:
        structure, code, rowwise = aux
        remaining = iter(numbers)
        leaves = [next(remaining) if leaf is None else leaf for leaf in code]
        return cls._assemble(rowwise, structure.unflatten(leaves))


_BY_NAME = ("prior", "init", "constraints", "fixed")


def _check_part(role: str, part: Any, signature: str, other_role: type) -> None:
    if isinstance(part, other_role):
        raise InputError("The function comes first and the likelihood second: Model(function, likelihood).")
    if getattr(part, "__module__", "") == f"mapml.{role}s" and hasattr(part, "__name__"):
        raise InputError(f"{role}s.{part.__name__} must be called: write {role}s.{part.__name__}(...).")
    if not callable(part) or isinstance(part, Distribution | type):
        raise InputError(f"{role} must be a ready part or a callable {signature}, not {part!r}.")
