"""Rows that live on an accelerator or are split over several devices, and stay there."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mapml import memory
from mapml.arrays import Array, Distant, Tree, lengthened, under_trace, working_dtype
from mapml.errors import InputError


class Split(NamedTuple):
    """How rows are shared out. A single device is a mesh of one, with no `axes`."""

    mesh: Mesh
    axes: tuple[str, ...]

    @property
    def shares(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(self.axes or None))

    @property
    def everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def spans_processes(self) -> bool:
        return not self.sharding.is_fully_addressable

    def by_share(self, function: Callable[..., tuple[Tree, Tree]], *columns: Tree, pool: Any = jax.lax.psum) -> Any:
        """`function` on each device's own rows. Its first result is pooled, and its second has an entry per row."""
        if not self.axes:
            return function(*columns)

        def pooled(*own: Tree) -> tuple[Tree, Tree]:
            totals, each = function(*own)
            return _pooled(pool, totals, self.axes), each

        rows = self.sharding.spec
        specs: Any = {"in_specs": rows, "out_specs": (PartitionSpec(), rows)}
        # With the check on, a gradient taken inside would be summed over the devices a second time.
        return jax.shard_map(pooled, mesh=self.mesh, check_vma=False, **specs)(*columns)

    def collect(self, read: Callable[[Tree, Array], Tree], columns: Tree, positions: Array, count: int) -> Tree:
        """The rows at `positions` on every device. `read` takes them from a share, which has `count` rows."""

        def own_rows(own: Tree) -> tuple[Tree, None]:
            is_own = positions // count == (jax.lax.axis_index(self.axes) if self.axes else 0)
            rows = read(own, positions % count)
            return jax.tree.map(lambda a: jax.vmap(jnp.where)(is_own, a, jnp.zeros_like(a)), rows), None

        return self.by_share(own_rows, columns)[0]

    def place(self, rows: Array) -> Shards:
        """`rows`, which every process has whole unless they are on devices already, shared out in this way."""
        if len(rows) % self.shares:
            raise InputError(f"x, y and weights differ in rows: {len(rows)} cannot be split {self.shares} ways.")
        with jax.enable_x64(rows.dtype.itemsize == 8 and self.mesh.devices.flat[0].platform != "tpu"):
            if isinstance(rows, jax.Array):
                return Shards(jax.device_put(rows, self.sharding), self)
            return Shards(jax.make_array_from_callback(rows.shape, self.sharding, rows.__getitem__), self)

    def own_count(self, rows: int) -> int:
        """How many of so many rows this process has."""
        runs = {run.indices(rows) for (run,) in self.sharding.addressable_devices_indices_map((rows,)).values()}  # type: ignore[misc]
        return sum(len(range(*run)) for run in runs)

    def own_rows(self, array: jax.Array, axis: int) -> np.ndarray:
        """This process's part of an array that has an entry on `axis` for each row."""
        if not self.spans_processes:
            return np.asarray(array)
        placed = jax.device_put(array, NamedSharding(self.mesh, PartitionSpec(*[None] * axis, self.axes or None)))
        parts = {shard.index[axis].start or 0: shard.data for shard in placed.addressable_shards}
        return np.concatenate([parts[first] for first in sorted(parts)], axis)

    def from_own_rows(self, rows: np.ndarray) -> jax.Array:
        return jax.make_array_from_process_local_data(self.sharding, rows)

    def on_each(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda a: jax.make_array_from_process_local_data(self.everywhere, np.asarray(a)), tree)


class Shards(Distant):
    """A JAX array of rows, which the host may look at only a few at a time."""

    def __init__(self, array: jax.Array, split: Split) -> None:
        self.array, self.split, self.shape, self.dtype = array, split, array.shape, array.dtype

    def rows(self, positions: np.ndarray | slice) -> np.ndarray:
        wanted = np.arange(*positions.indices(len(self))) if isinstance(positions, slice) else positions % len(self)
        return np.asarray(run(_collected, self, wanted))

    def whole(self) -> np.ndarray:
        if self.split.spans_processes:
            raise InputError("This needs all the rows in one process, but they are sharded over several.")
        memory.require(self.nbytes, "This needs all the rows on the host, which", "Use fewer rows.")
        return np.asarray(self.array)

    def sum(self) -> Array:
        return np.asarray(run(lambda _, array: array.sum(), self))

    def changed(self, dtype: np.dtype, row_shape: tuple[int, ...]) -> Shards:
        dtype = dtype if dtype == self.dtype else jax.dtypes.canonicalize_dtype(dtype)
        is_same = (dtype, row_shape) == (self.dtype, self.shape[1:])
        return self if is_same else Shards(run(_changed, self, dtype, row_shape), self.split)


def run(program: Callable[..., Any], columns: Tree, *args: Any) -> Any:
    """`program(split, arrays, *args)`. Arrays of 64 bits keep them, whatever the working precision."""
    is_wide = any(column.itemsize == 8 for column in jax.tree.leaves(columns))
    with jax.enable_x64(is_wide or working_dtype() == np.float64):
        return program(split_of(columns), arrays_of(columns), *args)


def uploaded(tree: Tree) -> Tree:
    """Host arrays put on the device once, for many calls. Those that are on devices stay as they are."""
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, jax.Array) else jax.device_put(leaf), tree)


def split_of(tree: Tree) -> Split | None:
    return next((leaf.split for leaf in jax.tree.leaves(tree) if isinstance(leaf, Shards)), None)


def arrays_of(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.array if isinstance(leaf, Shards) else leaf, tree)


def find_split(values: list[Any]) -> Split | None:
    """That of the most finely split of some arrays. None if all are on the host, where NumPy reads them in place."""
    splits = [] if under_trace() else [_split(value) for value in values if _is_away(value)]
    return max(splits, key=lambda split: split.shares, default=None)


def with_automatic_sharding(function: Callable[[Tree], Any], rows: Tree) -> Any:
    """`function(rows)`. Traced rows whose type names their sharding would make every slice and product name its own."""
    typed = [jax.typeof(a).sharding for a in jax.tree.leaves(rows) if isinstance(a, jax.core.Tracer)]
    if (mesh := next((sharding.mesh for sharding in typed if any(sharding.spec)), None)) is None:
        return function(rows)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, out_sharding=PartitionSpec())(rows)


def shard_rows(x: Any, y: Any = None, weights: Any = None, *, mesh: Mesh | None = None) -> tuple[Any, Any, Any]:
    """`(x, y, weights)` split by rows over the devices of `mesh`, by default all, whatever the number of rows.

    Rows are added until they divide evenly: copies of the last one, with weight 0. So pass the weights on.
    With several processes, each passes only its own rows, and they need not have equally many.
    `x` is an array or a dict of arrays. 64-bit data stay so, except on a TPU.
    """
    mesh = Mesh(np.array(jax.devices()), ("rows",)) if mesh is None else mesh
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    x = {name: np.asarray(column) for name, column in x.items()} if isinstance(x, dict) else _on_host(x)
    columns = x, _on_host(y), _on_host(weights)
    shapes = [column.shape for column in jax.tree.leaves(columns)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise InputError(f"x, y and weights must have equally many rows, at least one, but have shapes {shapes}.")
    if any(column.dtype.kind not in "biuf" for column in jax.tree.leaves(columns)):
        raise InputError("Devices hold only numbers. Number the classes and categories before shard_rows.")
    count, own = shapes[0][0], len(sharding.addressable_devices)
    share: Any = -(-count // own)
    if not sharding.is_fully_addressable:
        from jax.experimental import multihost_utils

        share = multihost_utils.process_allgather(np.int32(share)).max()
    x, y, weights = lengthened(columns, own * share)
    counts = (np.arange(own * share) < count) * (np.float32(1) if weights is None else weights)
    with jax.enable_x64(mesh.devices.flat[0].platform != "tpu"):
        return jax.tree.map(lambda a: jax.make_array_from_process_local_data(sharding, a.view()), (x, y, counts))


def _pooled(pool: Callable[..., Array], totals: Tree, axes: tuple[str, ...]) -> Tree:
    """One exchange for each type of number, in turn. CPUs that start several at once can wait on different ones."""
    leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, totals))
    done = None
    for dtype in dict.fromkeys(leaf.dtype for leaf in leaves):
        flat, unravel = ravel_pytree({i: leaf for i, leaf in enumerate(leaves) if leaf.dtype == dtype})
        flat = flat if done is None else jax.lax.optimization_barrier((flat, done))[0]
        for i, leaf in unravel(done := pool(flat, axes).astype(dtype)).items():
            leaves[i] = leaf
    return structure.unflatten(leaves)


def _on_host(value: Any) -> np.ndarray | None:
    return None if value is None else np.asarray(value)


def _is_away(value: Any) -> bool:
    if not isinstance(value, jax.Array) or not value.ndim:
        return False
    return value.sharding.device_set != {jax.local_devices()[0]} or jax.default_backend() != "cpu"


def _split(value: jax.Array) -> Split:
    sharding = value.sharding
    if not isinstance(sharding, NamedSharding):
        return Split(Mesh(np.array(list(sharding.device_set)), ("devices",)), ())
    axes: Any = (*sharding.spec, None)[0] or ()
    # Made anew, the mesh leaves the sharding of intermediate arrays to XLA, which users' functions count on.
    mesh = Mesh(np.asarray(sharding.mesh.devices), sharding.mesh.axis_names)
    return Split(mesh, (axes,) if isinstance(axes, str) else tuple(axes))


@functools.partial(jax.jit, static_argnums=0)
def _collected(split: Split, array: Array, positions: Array) -> Array:
    return split.collect(lambda own, places: own[places], array, positions, len(array) // split.shares)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _changed(split: Split, array: Array, dtype: np.dtype, row_shape: tuple[int, ...]) -> Array:
    return split.by_share(lambda own: (None, own.astype(dtype).reshape(len(own), *row_shape)), array)[1]
