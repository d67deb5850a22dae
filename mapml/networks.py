"""Ready neural networks. Their `kernels` and `biases` act on `x` as it is given, so priors are in the user's units."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Params, Tree, as_array, record, static
from mapml.data import TableReader, as_columns, check_count
from mapml.errors import InputError
from mapml.model import Model, ReadyFunction

MAX_PARAMETERS = 100_000_000
_CELLS_AT_ONCE = 1 << 24  # in the widest layer; more rows than that pass through in blocks
_SIDE = 3

# These are kept by name, since JAX's own functions cannot all be pickled.
_ACTIVATIONS = ("celu", "elu", "gelu", "leaky_relu", "relu", "selu", "sigmoid", "silu", "softplus", "tanh")

type Shape = tuple[int, ...]
type Activation = str | Callable[[Array], Array]


def mlp(hidden: Any, activation: Activation = "tanh", columns: Any = None, outputs: int | None = None) -> Perceptron:
    """Dense layers of the `hidden` widths, then a linear one. Rows of any shape are flattened.

    Layer i is `activation(h @ kernels[i] + biases[i])`. `activation` is a function, or its name in `jax.nn`.
    `columns` is as in `linear`. `outputs` is needed only by a custom likelihood that takes another number of
    outputs than `y` has columns.

    >>> network = mlp([64, 32], activation=jax.nn.silu)
    """
    return Perceptron(
        True, _widths("hidden", hidden, 1), _checked(activation), _output_shape(outputs), as_columns(columns)
    )


def convnet(channels: Any, hidden: Any = 128, activation: Activation = "relu", outputs: int | None = None) -> ConvNet:
    """For pictures shaped (rows, height, width) or (rows, height, width, colours).

    Each of `channels` is a 3x3 convolution, a 2x2 maximum, the bias and the activation. Dense layers of the
    `hidden` widths follow, as in `mlp`. The picture's own edge is extended outwards, and later layers see zeros there.

    >>> network = convnet([16, 32])
    """
    widths = _widths("hidden", hidden, 0)
    return ConvNet(True, widths, _checked(activation), _output_shape(outputs), _widths("channels", channels, 1))


@record
class Network(ReadyFunction):
    """Layers that end in dense ones. Without `intercept`, the last has no bias."""

    intercept: bool = static()
    hidden: Shape = static()
    activation: Activation = static()
    output_shape: Shape | None = static()

    @property
    def reads_no_globals(self) -> bool:
        """So it is traced only once, unless the activation is the user's own."""
        return isinstance(self.activation, str)

    def inputs(self, x: Tree) -> Array:
        """What the first layer reads. Entries that share a position on the last axis share their units."""
        raise NotImplementedError

    def front(self, row_shape: Shape) -> tuple[list[Shape], int]:
        """The shapes of the kernels that come before the dense ones, and how many features they leave."""
        return [], math.prod(row_shape)

    def through_front(self, params: Params, rows: Array) -> Array:
        return rows

    def __call__(self, params: Params, x: Tree) -> Array:
        rows = self.inputs(x)
        front, width = self.front(rows.shape[1:])
        self._check(params, rows.shape[1:], [*front, (width,)])

        def outputs(block: Array) -> Array:
            h = self.through_front(params, jnp.asarray(block, jnp.result_type(*params["kernels"], float)))
            for index in range(len(front), len(front) + len(self.hidden)):
                h = self.activate(h @ params["kernels"][index] + params["biases"][index])
            return jnp.tensordot(h, params["kernels"][-1], 1) + (params["biases"][-1] if self.intercept else 0.0)

        count, size = rows.shape[0], max(1, _CELLS_AT_ONCE // self.widest(rows.shape[1:]))
        if jax.export.is_symbolic_dim(count) or count <= size:
            return outputs(rows)
        return jax.lax.map(lambda row: outputs(row[None])[0], rows, batch_size=max(1, size // 16))

    def widest(self, row_shape: Shape) -> int:
        """About the most numbers that a layer holds for one row."""
        front, width = self.front(row_shape)
        return max([width, *self.hidden, *(math.prod(row_shape[:-1]) * shape[-1] for shape in front[:1])])

    def activate(self, values: Array) -> Array:
        function = getattr(jax.nn, self.activation) if isinstance(self.activation, str) else self.activation
        return jax.vmap(function)(values)  # so that no activation can couple the rows

    def init(self, x: Tree, baseline: Array) -> Params:
        """All zeros but the last bias; `objective.scaling` draws the start around these."""
        if self.output_shape not in (None, baseline.shape):
            raise InputError(
                f"outputs is {math.prod(self.output_shape or ())}, but the likelihood takes outputs of shape "
                f"{baseline.shape} for each row. Leave outputs out."
            )
        front, width = self.front(self.inputs(jax.tree.map(lambda column: column[:1], x)).shape[1:])
        widths = (width, *self.hidden)
        shapes = [*front, *zip(widths, self.hidden, strict=False), (widths[-1], *baseline.shape)]
        if (count := sum(map(math.prod, shapes))) > MAX_PARAMETERS:
            raise InputError(f"This network has {count:,} parameters; the limit is {MAX_PARAMETERS:,}.")
        biases = [np.zeros(shape[-1]) for shape in shapes[:-1]] + [baseline] * self.intercept
        return {"kernels": [np.zeros(shape) for shape in shapes], "biases": biases}

    def output_paths(self, params: Params) -> set[tuple[Any, ...]]:
        """Those of the last layer's kernel and bias."""
        return {(name, len(params["kernels"]) - 1) for name in ("kernels", "biases")}

    def _check(self, params: Params, row_shape: Shape, wanted: list[Shape]) -> None:
        kernels, depth = params["kernels"], len(wanted) + len(self.hidden)
        if len(kernels) != depth or len(params["biases"]) != depth - (not self.intercept):
            raise InputError(f"kernels and biases must be lists with an array for each of the {depth} layers.")
        if any(kernel.shape[: len(shape)] != shape for kernel, shape in zip(kernels, wanted, strict=False)):
            raise InputError(
                f"x gives rows of shape {row_shape}, which do not fit the network's kernels "
                f"{[kernel.shape for kernel in kernels]}. Rows go on the first axis, even if there is only one."
            )


@record
class Perceptron(TableReader, Network):
    columns: tuple[Any, ...] | None = static()
    coding: tuple[Any, ...] | None = static(default=None, kw_only=True)

    def inputs(self, x: Tree) -> Array:
        return self.table(x)

    def bind(self, x: Tree, weights: Array | None) -> Self:
        return self.with_coding(x)


@record
class ConvNet(Network):
    channels: Shape = static()

    def inputs(self, x: Tree) -> Array:
        if np.ndim(x) not in (3, 4):
            raise InputError(
                "convnet needs x as one array of pictures, (rows, height, width) or (rows, height, width, colours), "
                f"not {getattr(x, 'shape', type(x).__name__)}. Flat rows must be reshaped."
            )
        return as_array(x)[..., None] if x.ndim == 3 else as_array(x)

    def bind(self, x: Tree, weights: Array | None) -> Self:
        return self

    def front(self, row_shape: Shape) -> tuple[list[Shape], int]:
        *sides, colours = row_shape
        shapes: list[Shape] = [
            (_SIDE, _SIDE, *pair) for pair in zip((colours, *self.channels), self.channels, strict=False)
        ]
        return shapes, self.channels[-1] * math.prod(-(-side // 2 ** len(shapes)) for side in sides)

    def through_front(self, params: Params, rows: Array) -> Array:
        for index in range(len(self.channels)):
            # Zeros round the picture itself would be an edge as strong as its offset.
            padded = jnp.pad(rows, [(0, 0), (1, 1), (1, 1), (0, 0)], "constant" if index else "edge")
            rows = self.activate(_pooled(_convolved(padded, params["kernels"][index])) + params["biases"][index])
        return rows.reshape(rows.shape[0], -1)


def networks_in(model: Model) -> dict[tuple[str, ...], Network]:
    """The model's ready networks, by the path to their parameters."""
    parts = model.function.ready_parts() if isinstance(model.function, ReadyFunction) else {}
    return {path: part for path, part in parts.items() if isinstance(part, Network)}


def _convolved(padded: Array, kernel: Array) -> Array:
    """As one matrix product. XLA's own convolution trains half as fast on a CPU, and twenty times slower in a loop."""
    height, width = (side - _SIDE + 1 for side in padded.shape[1:3])
    patches = [padded[:, i : i + height, j : j + width] for i in range(_SIDE) for j in range(_SIDE)]
    return jnp.concatenate(patches, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


def _pooled(maps: Array) -> Array:
    """The maximum of each 2x2 square, in the form whose gradient a CPU takes fastest."""
    count, height, width, channels = maps.shape
    maps = jnp.pad(maps, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], constant_values=-np.inf)
    maps = maps.reshape(count, -(-height // 2), 2, -(-width // 2), 2, channels)
    for axis in (2, 3):
        first, second = jnp.unstack(maps, axis=axis)
        maps = jnp.where(first >= second, first, second)
    return maps


def _widths(name: str, given: Any, least: int) -> Shape:
    widths = tuple(given) if np.iterable(given) else (given,)
    if len(widths) < least:
        raise InputError(f"{name} must give the width of at least one layer; with none, use functions.linear().")
    for width in widths:
        check_count(f"Each of {name}", width, 1)
    return tuple(map(int, widths))


def _checked(activation: Any) -> Activation:
    for name in _ACTIVATIONS:
        if activation is getattr(jax.nn, name) or (isinstance(activation, str) and activation == name):
            return name
    if not callable(activation):
        raise InputError(f"activation must be a JAX function or one of {', '.join(_ACTIVATIONS)}, not {activation!r}.")
    return activation


def _output_shape(outputs: int | None) -> Shape | None:
    if outputs is None:
        return None
    check_count("outputs", outputs, 1)
    return (int(outputs),)
