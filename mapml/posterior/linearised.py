"""A function replaced by its tangent at the mode, for predicting from a structured Laplace posterior.

That Gaussian is the posterior of the tangent. It is wide along directions that leave the outputs alone only to
first order, so its draws put through the network itself would predict far worse than the mode does.
"""

import jax
import jax.numpy as jnp
import numpy as np

from mapml import devices
from mapml.arrays import Array, Params, Tree, cast, namespace, precision, record, static, to_host
from mapml.data import row_count
from mapml.model import Model
from mapml.objective.layout import widest_row
from mapml.objective.parts import trace_parts
from mapml.objective.tracing import Traced, convert
from mapml.passes import take

_CELLS_AT_ONCE = 1 << 19
_TANGENTS_AT_ONCE = 8


@record
class Linearised:
    """Takes the place of a linear function's `Affine`. Its features are the outputs and their derivatives."""

    model: Model
    mode: Params
    tangents: dict[int, Array]  # a stack for each leaf that varies, by its position
    slopes: Array  # by chain and draw: 1, then a standard Normal position along each tangent
    level: Array
    by_draw: tuple[str, ...] = static()  # the parameters that the likelihood reads
    is_rowwise: bool = static()

    def inputs(self, x: Tree, slopes: Array) -> tuple[Tree, Array]:
        with precision(jax.tree.leaves(self.mode)[0].dtype):
            count = row_count(x)
            parts = trace_parts(self.model, cast(self.mode), x, count)
            if split := devices.split_of(x):
                found = _features(
                    parts.function, *cast((self.mode, self.tangents)), devices.arrays_of(convert(x, parts.x))
                )
                return jax.tree.map(lambda leaf: devices.Shards(leaf, split), found), slopes
            mode, tangents = jax.device_put(cast((self.mode, self.tangents)))
            if count is None or not self.is_rowwise:
                return to_host(_features(parts.function, mode, tangents, convert(x, parts.x))), slopes
            if count > (most := max(1, _CELLS_AT_ONCE // widest_row(self.model, parts.function, parts.x))):
                parts = trace_parts(self.model, mode, x, most)
            positions = np.resize(np.arange(count), (-(-count // most), min(most, count)))
            blocks = [
                to_host(_features(parts.function, mode, tangents, convert(take(x, p), parts.x))) for p in positions
            ]
            return jax.tree.map(lambda *rows: namespace(rows).concatenate(rows)[:count], *blocks), slopes

    def for_prediction(self, draws: Params) -> Params:
        """Only the likelihood needs the draws. The function gets the mode, as a single one."""
        alone = jax.tree.map(lambda value: value[None, None], self.mode)
        return alone | {name: draws[name] for name in self.by_draw}


@jax.jit
def _features(function: Traced, mode: Params, tangents: dict[int, Array], x: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(mode)

    def outputs(varied: dict[int, Array]) -> Tree:
        return function(structure.unflatten([varied.get(i, leaf) for i, leaf in enumerate(leaves)]), x)

    at_mode, along = jax.linearize(outputs, {i: leaves[i] for i in tangents})
    moves = jax.lax.map(along, tangents, batch_size=_TANGENTS_AT_ONCE)
    return jax.tree.map(lambda f, m: jnp.moveaxis(jnp.concatenate([f[None], m]), 0, -1), at_mode, moves)
