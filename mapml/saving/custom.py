"""The user's own code and classes. A file keeps only their place in the model, and `load` is handed them again."""

from typing import Any

import jax
import numpy as np

from mapml.saving.distributions import is_numpyro


def name_of(part: Any) -> str:
    return str(getattr(part, "__name__", type(part).__name__))


def numbers_in(part: Any) -> list[float]:
    """A summary of a distribution's parameters that does not depend on the order of its leaves."""
    leaves = (np.asarray(leaf) for leaf in jax.tree.leaves(part) if not callable(leaf))
    return sorted(float(np.nan_to_num(leaf.sum())) for leaf in leaves if leaf.dtype.kind in "biuf")


def take_apart(tree: Any) -> tuple[dict[str, Any], Any]:
    """The leaves of a pytree of the user's own class, such as an Equinox module, by path; and its structure."""
    leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_numpyro)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}, structure


def is_tree(value: Any) -> bool:
    return not is_numpyro(value) and not jax.tree_util.all_leaves([value])
