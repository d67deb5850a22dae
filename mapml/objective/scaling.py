"""The natural size of a step in each parameter, which gives a network its random start and conditions its training.

It is what standardising x and y would do, but as a change of coordinates, so parameters keep the user's units.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import (
    Array,
    Params,
    as_float,
    as_key,
    cast,
    host_random,
    is_distant,
    is_traced,
    namespace,
    precision,
    record,
    static,
    to_host,
)
from mapml.data import Data, prepare
from mapml.functions import Term
from mapml.likelihoods import Laplace
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.networks import Network, networks_in
from mapml.objective.distributions import is_distribution, is_kinked, is_location_scale, unwrapped
from mapml.objective.matching import hold
from mapml.objective.parameters import Leaf, gather
from mapml.passes import left_in_place, spread_sample, take, together

_ROWS_TO_MEASURE = 2048
_WIDE = 32  # columns; so many are likely to be pixels or counts, all in one unit
_PLAIN_UNIT = 0.3  # for a bias, a logarithm, or a value that gives no hint
_LAST_LAYER_START = 0.3  # of a unit, so that the first outputs are near the baseline
_OFFSET_IN_FLOAT32 = 100  # in standard deviations: it costs two of seven digits

type Path = tuple[Any, ...]


@record
class Scaling:
    """A linear map from steps, in which 1 is a large move, to changes in unconstrained pieces by slot."""

    units: list[Array]
    centres: list[Array]  # of the inputs to a kernel, about which it turns so that its bias need not follow
    shears: tuple[tuple[int, int], ...] = static()  # the slots of each such kernel and bias

    def __call__(self, steps: list[Any]) -> list[Any]:
        moves = self._scaled(steps)
        for (kernel, bias), centre in zip(self.shears, self.centres, strict=True):
            moves[bias] = moves[bias] - namespace(moves, centre).tensordot(centre, moves[kernel], centre.ndim)
        return moves

    def transpose(self, gradients: list[Any]) -> list[Any]:
        gradients = list(gradients)
        for (kernel, bias), centre in zip(self.shears, self.centres, strict=True):
            gradients[kernel] = gradients[kernel] - jnp.tensordot(centre, gradients[bias], 0)
        return self._scaled(gradients)

    def _scaled(self, pieces: list[Any]) -> list[Any]:
        return [None if piece is None else piece * unit for piece, unit in zip(pieces, self.units, strict=True)]


class Layer(NamedTuple):
    kernel: Path
    bias: Path
    inputs: Array | None  # some rows of them, unless they are activations
    is_last: bool


@contextmanager
def prepared(model: Model, data: tuple[Any, ...], dtype: Any, in_batches: bool = False) -> Iterator[tuple[Model, Data]]:
    """As `prepare`, within `dtype` or else the precision that suits the model."""
    with precision(dtype):
        model, rows = prepare(model, *left_in_place(*data))
        rows = together(rows)
        suited = working_precision(model, rows, in_batches) if dtype is None else dtype
    with precision(suited):
        yield model, rows


def working_precision(model: Model, data: Data, in_batches: bool = False) -> Any:
    """float32 for a network, unless that would lose the data's variation to their offset; else None, the default."""
    starts = jax.tree.leaves(dict(model.init))
    is_module = in_batches and starts and all(getattr(leaf, "dtype", None) == np.float32 for leaf in starts)
    if is_traced(data) or not (is_module or networks_in(model)):
        return None
    priors = jax.tree.leaves(dict(model.prior), is_leaf=is_distribution)
    if not in_batches and (isinstance(model.likelihood, Laplace) or any(map(is_kinked, priors))):
        return None  # Landing exactly on a kink takes the digits.
    if max(column.size for column in jax.tree.leaves(data)) >= 2**31:
        return None  # In single precision JAX counts positions in 32 bits too.
    rows = _some_rows(data)
    for table in jax.tree.leaves((rows.x, rows.y)):
        centre, spread = _moments(table.reshape(len(table), -1))
        if (abs(centre) > _OFFSET_IN_FLOAT32 * spread).any() or not 1e-8 < spread.min() <= spread.max() < 1e8:
            return None
    return np.float32


class Scales:
    """What the data and the priors say of each parameter's size."""

    def __init__(self, model: Model, data: Data, with_prior: bool, terms: tuple[Any, ...] = ()) -> None:
        """`terms` stand in for those of a linear function that works in coordinates of its own, already centred."""
        self._params, leaves = gather(model, data)
        self._model, self._leaves, self._with_prior = model, {leaf.path: leaf for leaf in leaves}, with_prior
        rows = _some_rows(data)
        self._level, spread = _output_scale(model, self._params, data, rows)
        self._layers = _layers(model, self._leaves, rows, terms)
        self._units = {path: _own_unit(leaf) for path, leaf in self._leaves.items()}
        self._centres: dict[tuple[Path, Path], Array] = {}
        for layer in self._layers:
            self._measure(layer, spread if layer.is_last else 1.0, sheared=not terms)

    def scaling(self, slots: Any) -> Scaling:
        """For the free slots of a space."""
        index = {slot.path: i for i, slot in enumerate(slots) if not getattr(slot, "centred", False)}
        pairs = [pair for pair in self._centres if set(pair) <= set(index)]
        units = [self._units[slot.path] for slot in slots]
        shears = tuple((index[kernel], index[bias]) for kernel, bias in pairs)
        return cast(Scaling(units, [self._centres[pair] for pair in pairs], shears))

    def start(self, key: Any) -> Params:
        """The model's start, with every layer of a ready network that `init` leaves out drawn at random."""
        leaves, sizes = list(self._leaves.values()), dict.fromkeys(self._leaves, 0.0)
        networks = networks_in(self._model)
        for layer in self._layers:
            if (network := networks.get(layer.kernel[:-2])) is not None:
                gain = 1.0 if network.activation == "tanh" else math.sqrt(2)
                sizes[layer.kernel] = _LAST_LAYER_START if layer.is_last else gain
                sizes[layer.bias] = 0.0 if layer.is_last else 1 / math.sqrt(self._fan_in(layer)) / _PLAIN_UNIT
        noise = _normal(key, [leaf.start.shape for leaf in leaves])
        steps = [values * (sizes[leaf.path] * self._is_open(leaf)) for leaf, values in zip(leaves, noise, strict=True)]
        outputs = {layer.bias for layer in self._layers if layer.is_last}
        starts = []
        for leaf, move in zip(leaves, self.scaling(leaves)(steps), strict=True):
            move = move + self._level if leaf.path in outputs and leaf.is_unbounded else move
            starts.append(_moved(leaf, cast(move)) if self._is_open(leaf) else leaf.start)
        return jax.tree.structure(self._params).unflatten(starts)

    def _measure(self, layer: Layer, output_unit: Array, sheared: bool) -> None:
        kernel, bias = self._leaves[layer.kernel], self._leaves.get(layer.bias)
        if bias is not None and bias.region.everywhere:
            self._units[bias.path] = self._capped(_PLAIN_UNIT * output_unit, self._prior_scale(bias))
        if not kernel.region.everywhere:
            return
        shape = kernel.start.shape[: 1 if layer.is_last else -1]
        unit = output_unit / math.sqrt(max(math.prod(shape), 1))
        if layer.inputs is not None:
            centre, spread = _moments(layer.inputs.reshape(-1, layer.inputs.shape[-1]))
            xp, outputs = namespace(centre), (..., *[None] * (kernel.start.ndim - len(shape)))
            if bias is not None and bias.is_unbounded and kernel.is_unbounded:
                # A bias that its prior holds near zero cannot make up for a large offset.
                unit = self._capped(unit / spread[outputs], 3 * self._prior_scale(bias) / abs(centre[outputs]))
                if sheared:
                    self._centres[kernel.path, bias.path] = xp.broadcast_to(centre, shape)
            else:
                unit = unit / xp.hypot(centre, spread)[outputs]
        self._units[kernel.path] = self._capped(unit, self._prior_scale(kernel))

    def _fan_in(self, layer: Layer) -> int:
        return math.prod(self._leaves[layer.kernel].start.shape[:-1])

    def _prior_scale(self, leaf: Leaf) -> Array:
        return unwrapped(leaf.prior).scale if self._with_prior and is_location_scale(leaf.prior) else np.inf

    def _is_open(self, leaf: Leaf) -> bool:
        """Whether its start is ours to choose."""
        given = self._model.init
        for step in leaf.path:
            if isinstance(given, list | tuple):
                given = given[step] if isinstance(step, int) else given
            elif hasattr(given, "get"):
                given = given.get(step)
        return given is None and leaf.region.joint is None

    @staticmethod
    def _capped(unit: Array, most: Array) -> Array:
        return namespace(unit, most).minimum(unit, most)


def _layers(model: Model, leaves: dict[Path, Leaf], rows: Data, terms: tuple[Any, ...]) -> list[Layer]:
    parts = model.function.ready_parts() if isinstance(model.function, ReadyFunction) else {}
    layers = []
    for path, part in zip(parts, terms or parts.values(), strict=True):
        if isinstance(part, Term):
            layers.append(Layer((*path, "coef"), ("intercept",), part.features(rows.x), True))
        elif isinstance(part, Network):
            kernels = [known for known in leaves if known[:-1] == (*path, "kernels")]
            for i, kernel in enumerate(kernels):
                is_last = kernel == kernels[-1]
                bias = ("intercept",) if is_last and not part.intercept else (*path, "biases", i)
                layers.append(Layer(kernel, bias, None if i else part.inputs(rows.x), is_last))
    return layers


def _some_rows(data: Data) -> Data:
    if is_distant(data):
        data = take(data, spread_sample(len(data.y), _ROWS_TO_MEASURE))
        data = data if data.weights is None or data.weights.any() else data._replace(weights=None)
    if data.weights is None or is_traced(data.weights):
        return take(data, spread_sample(len(data.y), _ROWS_TO_MEASURE))
    rows = np.flatnonzero(data.weights)
    return take(data, rows[spread_sample(len(rows), _ROWS_TO_MEASURE)])


def _moments(table: Array) -> tuple[Array, Array]:
    """Each column's mean, and a positive spread that a column which is seldom on cannot make tiny."""
    xp = namespace(table)
    moved = table - table[0] if table.dtype.kind == "f" else as_float(table) - table[0]
    mean, spread = moved.mean(axis=0), moved.std(axis=0)
    centre, spread = as_float(table[0]) + mean, xp.maximum(as_float(spread), abs(moved).max(axis=0) / 8)
    if table.shape[1] >= _WIDE:
        is_sparse = (table == table.min(axis=0)).mean(axis=0) > 0.5
        spread = xp.where(is_sparse, xp.maximum(spread, xp.quantile(spread, 0.75)), spread)
    return centre, xp.where(moved.any(axis=0) | (spread > abs(centre)), spread, xp.maximum(abs(centre), 1))


def _output_scale(model: Model, params: Params, data: Data, rows: Data) -> tuple[Array, Array]:
    """How far the outputs lie from their start, and how much they vary: as y does where they are its location."""
    likelihood, xp = model.likelihood, namespace(rows)
    spread = xp.where(xp.ptp(rows.y, axis=0) > 0, rows.y.std(axis=0), 1.0)
    if not isinstance(likelihood, ReadyLikelihood):
        seen = rows if is_distant(data) else data
        return (rows.y.mean(axis=0), spread) if _is_centred_on_outputs(model, params, seen) else (0.0, 1.0)
    if hasattr(likelihood, "classes"):
        return 0.0, 1.0
    # An output is a location if the baseline follows a shift of y in proportion.
    base, once, twice = (likelihood.baseline(rows.y + times * spread, rows.weights) for times in (0, 1, 2))
    follows = abs((twice - once) - (once - base)) < 0.1 * abs(once - base)
    return 0.0, xp.where(follows & (abs(once - base) > 1e-3 * spread.min()), abs(once - base), 1.0)


def _is_centred_on_outputs(model: Model, params: Params, data: Data) -> bool:
    if is_traced(data, params) or not isinstance(model.function, ReadyFunction):
        return False
    try:
        noise = unwrapped(model.likelihood(params, y := cast(data.y), data.x))
    except Exception:  # Then y is no valid output. Any true fault is reported when the model is traced.
        return False
    return is_location_scale(noise) and not is_traced(noise) and np.array_equal(noise.loc, y)


def _own_unit(leaf: Leaf) -> Array:
    """From its start alone: a module's layers come drawn at their natural size."""
    xp = namespace(leaf.start)
    if not (leaf.region.everywhere and leaf.start.size):
        return _PLAIN_UNIT if leaf.start.ndim > 1 else 1.0
    size = xp.sqrt(xp.mean(leaf.start**2))
    return xp.where(size > 0, size, _PLAIN_UNIT) if leaf.start.ndim > 1 else xp.maximum(size, _PLAIN_UNIT)


def _moved(leaf: Leaf, move: Array) -> Array:
    return hold(to_host(leaf.region.forward(leaf.region.inverse(leaf.start) + move)[0]), leaf.fixed)


def _normal(key: Any, shapes: list[tuple[int, ...]]) -> list[Array]:
    if is_traced(key):
        return list(map(jax.random.normal, jax.random.split(as_key(key), len(shapes)), shapes, strict=True))
    return list(map(host_random(key).standard_normal, shapes))
