"""Functions whose rows fall into groups, each with a few parameters of its own."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mapml.arrays import Params, Tree
from mapml.data import Frame
from mapml.errors import InputError


def grouped(function: Callable[..., Any], by: str, local: Any) -> Grouped:
    """`function(params, x)`, where each of the parameters named in `local` has one entry for each group.

    The column `x[by]` numbers each row's group from 0. `function` sees one row at a time, with its own group's entries,
    and other parameters whole. Fits then take time linear in the number of groups, and have errors for any number.

    >>> lines = grouped(lambda p, x: p["level"] + p["slope"] * x["time"], by="patient", local=["level"])
    """
    names = (local,) if isinstance(local, str) else tuple(local)
    if not callable(function) or not names:
        raise InputError('grouped takes a function and names of parameters, as in grouped(f, "patient", ["level"]).')
    return Grouped(function, by, names)


@dataclasses.dataclass(frozen=True)
class Grouped:
    of_row: Callable[..., Any]
    by: str
    local: tuple[str, ...]
    of_group: Callable[[Params], Params] = dict  # work on a group's own parameters that its rows can share
    reads_no_globals: bool = False  # true of the library's own code, which then is traced only once

    def __call__(self, params: Params, x: Tree) -> Tree:
        if not hasattr(x, "keys"):
            raise InputError(f"A grouped function needs x as a dict or frame, with the column {self.by!r}.")
        own = {name: jax.tree.map(jnp.asarray, params[name]) for name in self.local}
        if len({leaf.shape[:1] for leaf in jax.tree.leaves(own)} | {()}) != 2 or not all(
            map(jnp.ndim, jax.tree.leaves(own))
        ):
            raise InputError(f"Each of {list(self.local)} needs a first axis with one entry for each group; see init.")
        group = jnp.asarray(x[self.by]).astype(int)
        # A group that does not exist gives NaN, where plain indexing would give the last one's values.
        by_row = jax.tree.map(lambda a: jnp.take(a, group, axis=0, mode="fill"), jax.vmap(self.of_group)(own))
        return jax.vmap(lambda mine, row: self.of_row({**params, **mine}, row))(
            by_row, x if isinstance(x, Frame) else dict(x)
        )
