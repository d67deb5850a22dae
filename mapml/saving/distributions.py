"""NumPyro's distributions, constraints and transforms, by their public names and named arguments.

Their leaves will not do: those differ between versions, and their order differs between runs.
"""

import functools
import inspect
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from mapml.arrays import precision, to_host

_MOST_DIMENSIONS = 5000  # of an LKJ, the one constructor that allocates on the word of an integer

# For each kind, the names that take each list of arguments.
SIGNATURES = {
    "distribution": {
        "loc scale": "Cauchy Gumbel Laplace Levy Logistic LogNormal Normal SoftLaplace",
        "scale": "HalfCauchy HalfNormal",
        "rate": "Exponential",
        "df": "Chi2",
        "df loc scale": "StudentT",
        "low high": "LogUniform Uniform",
        "concentration": "Dirichlet",
        "concentration rate": "Gamma Gompertz InverseGamma",
        "concentration1 concentration0": "Beta Kumaraswamy",
        "scale concentration": "Weibull",
        "scale alpha": "Pareto",
        "loc concentration": "VonMises",
        "loc scale asymmetry": "AsymmetricLaplace",
        "loc scale quantile": "AsymmetricLaplaceQuantile",
        "loc scale_tril": "MultivariateNormal",
        "df loc scale_tril": "MultivariateStudentT",
        "loc cov_factor cov_diag": "LowRankMultivariateNormal",
        "loc scale_tril_row scale_tril_column": "MatrixNormal",
        "scale num_steps": "GaussianRandomWalk",
        "scale event_shape": "ZeroSumNormal",
        "dimension concentration sample_method": "LKJ LKJCholesky",
        "support batch_shape event_shape": "ImproperUniform",
        "base_dist": "FoldedDistribution",
        "base_dist batch_shape": "ExpandedDistribution",
        "base_dist reinterpreted_batch_ndims": "Independent",
        "base_dist low": "LeftTruncatedDistribution",
        "base_dist high": "RightTruncatedDistribution",
        "base_dist low high": "TwoSidedTruncatedDistribution",
        "base_distribution transforms": "TransformedDistribution",
        "probs": "CategoricalProbs",
        "logits": "CategoricalLogits",
        "mixing_distribution component_distribution": "MixtureSameFamily",
        "mixing_distribution component_distributions support": "MixtureGeneral",
    },
    "constraint": {
        "": "circular corr_cholesky corr_matrix l1_ball lower_cholesky nonnegative ordered_vector positive "
        "positive_definite positive_ordered_vector real real_matrix real_vector scaled_unit_lower_cholesky simplex "
        "softplus_lower_cholesky softplus_positive unit_interval",
        "lower_bound": "greater_than greater_than_eq",
        "upper_bound": "less_than less_than_eq",
        "lower_bound upper_bound": "interval open_interval",
        "base_constraint reinterpreted_batch_ndims": "independent",
        "event_dim": "zero_sum",
    },
    "transform": {
        "": "OrderedTransform SigmoidTransform SoftplusTransform",
        "domain": "ExpTransform",
        "exponent": "PowerTransform",
        "loc scale domain": "AffineTransform",
    },
}
_HOMES = {"distribution": dist, "constraint": constraints, "transform": transforms}
_ATTRIBUTES = {"base_distribution": "base_dist"}
ARGUMENTS = {
    (kind, name): arguments.split()
    for kind, signatures in SIGNATURES.items()
    for arguments, names in signatures.items()
    for name in names.split()
}


def is_numpyro(value: Any) -> bool:
    return isinstance(value, dist.Distribution | constraints.Constraint | transforms.Transform)


def describe(value: Any) -> tuple[str, str, dict[str, Any]] | None:
    """The kind, name and arguments of `value`; None if it is not in the table, as no subclass is."""
    if (found := _names().get(type(value))) is None:
        return None
    arguments = {name: getattr(value, _ATTRIBUTES.get(name, name)) for name in ARGUMENTS[found]}
    return *found, {name: np.array(a) if isinstance(a, np.ndarray) else a for name, a in arguments.items()}


def build(kind: str, name: str, arguments: dict[str, Any]) -> Any:
    if set(arguments) != set(ARGUMENTS.get((kind, name), [None])):
        raise ValueError(f"it names the unknown {kind} {name}({', '.join(arguments)})")
    if arguments.get("dimension", 0) > _MOST_DIMENSIONS:
        raise ValueError(f"it claims an {name} of over {_MOST_DIMENSIONS:,} dimensions")
    if any(a.size > 1 and 0 in a.strides for a in jax.tree.leaves(arguments) if isinstance(a, np.ndarray)):
        raise ValueError(f"an argument of {name} is not stored in full")
    maker = getattr(_HOMES[kind], name)
    if not isinstance(maker, type):
        return maker
    if "validate_args" in inspect.signature(maker.__init__).parameters:  # type: ignore[misc]
        arguments = arguments | {"validate_args": False}  # each check would compile
    with precision():
        return to_host(maker(**arguments))


@functools.cache
def _names() -> dict[type, tuple[str, str]]:
    found = {(kind, name): getattr(_HOMES[kind], name) for kind, name in ARGUMENTS}
    return {maker if isinstance(maker, type) else type(maker): key for key, maker in found.items()}
