"""The parts of a batch's model, a member at a time.

In a batch every array gains a leading axis, of which a NumPyro distribution's own shapes know nothing. So its
arguments describe it only once that axis is taken off.
"""

from typing import Any

import jax
import numpy as np

type Shape = tuple[int, ...]


def member(tree: Any, index: Shape) -> Any:
    return jax.tree.map(lambda leaf: leaf if callable(leaf) else np.asarray(leaf)[index], tree)


def unstacked(tree: Any, shape: Shape) -> list[Any]:
    """Every member's version of `tree`, or just one if they are all alike."""
    first = (0,) * len(shape)
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(tree) if not callable(leaf)]
    varying = (a for a in arrays if any(a.strides[: len(shape)]))
    is_shared = all(np.array_equal(a, np.broadcast_to(a[first], a.shape), equal_nan=True) for a in varying)
    return [member(tree, index) for index in ([first] if is_shared else np.ndindex(shape))]


def stacked(members: list[Any], shape: Shape) -> Any:
    def stack(*leaves: Any) -> Any:
        if callable(leaves[0]):
            return leaves[0]
        whole = (*shape, *np.shape(leaves[0]))
        return np.broadcast_to(leaves[0], whole) if len(leaves) == 1 else np.stack(leaves).reshape(whole)

    return jax.tree.map(stack, *members)
