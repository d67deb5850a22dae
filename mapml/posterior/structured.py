"""The Laplace approximation for networks and large models: a Gaussian for each layer, in the Fisher's axes."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml import memory
from mapml.arrays import Array, Params, cast, host_random, to_host, working_dtype
from mapml.errors import InputError, listing
from mapml.likelihoods import Classifier
from mapml.networks import ConvNet, networks_in
from mapml.objective.arrowhead import is_grouped
from mapml.objective.density import Objective
from mapml.objective.distributions import unwrapped
from mapml.objective.layout import DENSE_UP_TO, widest_row
from mapml.objective.naming import form_of
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.objective.space import Space
from mapml.posterior import fisher, hessian
from mapml.posterior.fisher import MOST_SIDE, Basis, Group
from mapml.posterior.frame import read_out, standard_normal
from mapml.posterior.linearised import Linearised
from mapml.progress import progress_bar
from mapml.results.form import Form

TITLES = {"dense": "dense", "kronecker": "Kronecker", "last_layer": "last layer"}
_NO_CURVATURE = 1e-5  # in units where a proper prior gives 1
_MOST_MISFIT = 2.0  # in a standard deviation
_FEWEST_TANGENTS, _MOST_FEATURES = 32, 1024
_WORK_PER_ROW = 1 << 24  # multiplications that more tangents than the fewest may take


def curvature_for(problem: Problem, asked: str | None) -> str:
    """The structure to use, which is a key of `TITLES`."""
    networks, size = networks_in(problem.model), problem.space.size
    if asked is None and is_grouped(problem):
        # Separate blocks would ignore how the groups make up for the shared parameters, and understate their errors.
        if size > MOST_SIDE:
            raise InputError(
                f"fit_laplace takes up to {MOST_SIDE:,} parameters of a grouped model, not {size:,}. The standard "
                "errors of fit_map are those of the same Gaussian, at any size."
            )
        return "dense"
    if asked is None:
        # Over all its layers a classifier is too unsure even of rows like its own, and a ConvNet slow to predict.
        is_classifier = isinstance(problem.model.likelihood, Classifier)
        by_last = any(is_classifier or isinstance(network, ConvNet) for network in networks.values())
        return "last_layer" if by_last and size > DENSE_UP_TO else all_layers(problem)
    if not isinstance(asked, str) or (asked := asked.lower().replace("-", "_").replace(" ", "_")) not in TITLES:
        raise InputError(f"curvature must be one of {listing(TITLES)}, not {asked!r}.")
    if asked == "last_layer" and not networks:
        raise InputError(
            'curvature="last_layer" needs functions.mlp or convnet. For a module of your own use "kronecker", '
            "and hold its earlier layers with fixed."
        )
    if asked == "dense" and size > MOST_SIDE:
        raise InputError(f'curvature="dense" takes up to {MOST_SIDE:,} parameters, not {size:,}. Use "kronecker".')
    if asked == "dense":
        memory.require(40 * size**2, f"A dense covariance of {size:,} parameters", 'Pass curvature="kronecker".')
    return asked


def all_layers(problem: Problem) -> str:
    """The default structure among those that leave out no parameter."""
    return "dense" if problem.space.size <= DENSE_UP_TO else "kronecker"


class Gaussian:
    """Around `params`, in plain unconstrained coordinates. Axes with no curvature at all are held at the mode."""

    def __init__(self, problem: Problem, params: Params, curvature: str, key: Any, progress: bool | None) -> None:
        self._centred = [slot.centred for slot in problem.space.slots]
        self.problem = problem = _in_plain_coordinates(problem)
        self.groups, self._random = _groups(problem, curvature), host_random(key)
        self.slots = sorted(i for group in self.groups for i in group.slots)
        self.vector = np.where(problem.free, problem.space.encode(params, problem.regions), 0).astype(working_dtype())
        self.pieces: list[Any] = problem.space.split(self.vector)
        priors = self._prior_precisions()
        with progress_bar(progress, "measuring curvature", "rows") as advance:
            self.bases, by_data = fisher.measure(problem, self.pieces, self.groups, priors, key, advance)
        by_prior = [basis.diagonal(prior) for basis, prior in zip(self.bases, priors, strict=True)]
        self.precisions = [
            np.where(a + b > _NO_CURVATURE, a + b, np.inf) for a, b in zip(by_data, by_prior, strict=True)
        ]
        self.size = sum(precision.size for precision in self.precisions)

    def log_volume(self) -> float:
        """Of the Gaussian, were its peak 1."""
        by_axis = [
            np.log(basis.units * (2 * np.pi / precision) ** 0.5)[precision < np.inf]
            for basis, precision in zip(self.bases, self.precisions, strict=True)
        ]
        return float(sum(map(np.sum, by_axis)))

    def moves(self, positions: Array) -> dict[int, Array]:
        """For a stack of standard Normal positions, a stack of moves for each slot that varies."""
        moves, slots, count = {}, self.problem.space.slots, len(positions)
        parts = np.split(positions, np.cumsum([precision.size for precision in self.precisions])[:-1], axis=1)
        for group, basis, precision, part in zip(self.groups, self.bases, self.precisions, parts, strict=True):
            flat = cast(basis).moves(cast(part).reshape(count, *group.shape) * cast(precision**-0.5)).reshape(count, -1)
            ends = np.cumsum([slots[i].size for i in group.slots])
            for i, piece in zip(group.slots, np.split(flat, ends[:-1], axis=1), strict=True):
                piece = piece.reshape(count, *self.pieces[i].shape)
                moves[i] = piece - piece.mean(axis=-1, keepdims=True) if self._centred[i] else piece
        return moves

    def drawn(self, count: int) -> tuple[Params, Form]:
        """Draws of the parameters, and what predicts with them."""
        problem, space = self.problem, self.problem.space
        moves = self.moves(standard_normal(count, self.size, self._random))
        if problem.is_linear:
            pieces = [moves[i].reshape(count, -1) for i, slot in enumerate(space.slots) if slot.size]
            return read_out(problem, (self.vector + np.hstack(pieces))[None])
        mode, tangents = to_host(_pushed(space, self.pieces, self.moves(self._directions())))
        leaves = [np.broadcast_to(leaf, (1, count, *leaf.shape)) for leaf in jax.tree.leaves(mode)]
        for i, values in to_host(_decoded(space, self.pieces, moves)).items():
            leaves[i] = values[None]
        positions = standard_normal(count, len(tangents[self.slots[0]]), self._random)
        slopes, reads = np.hstack([np.ones((count, 1)), positions])[None], problem.objective.likelihood_reads
        tangent = Linearised(
            problem.model, mode, tangents, slopes, np.zeros((1, count)), reads, problem.parts.is_rowwise()
        )
        return space.structure.unflatten(leaves), dataclasses.replace(form_of(problem, None), affine=tangent)

    def misfit(self) -> str | None:
        """A message if the true curvature is far from this one along some direction."""
        space, kept = self.problem.space, np.concatenate([p.ravel() < np.inf for p in self.precisions])

        def whitened(position: Array) -> Array:
            moves = self.moves(position[None])
            direction = space.join([moves[i][0] if i in moves else 0 for i in range(len(space.slots))])
            pieces = space.split(hessian.times(self.problem, self.vector, direction))
            back = zip(self.groups, self.bases, self.precisions, strict=True)
            found = np.concatenate([(b.coordinates(g.matrix(pieces)) * p**-0.5).ravel() for g, b, p in back])
            return np.where(kept, found, position)

        least, most = hessian.extremes(whitened, np.random.default_rng(0).normal(size=self.size))
        if least > _MOST_MISFIT**-2 and most < _MOST_MISFIT**2:
            return None
        how = (
            f"{most**0.5:.2g} times too wide"
            if least * most > 1
            else f"{max(least, 1e-8) ** -0.5:.2g} times too narrow"
        )
        return (
            f"Kronecker factors do not suit this model: along some direction the Gaussian is at least {how}, so its "
            "errors are wrong. Use sample_posterior, or functions.grouped if each row reads one group's parameters."
        )

    def _directions(self) -> Array:
        """Positions whose outer products add up to the identity: exactly if they can be so many, else on average."""
        problem = self.problem
        outputs = sum(leaf.size for leaf in jax.tree.leaves(problem.parts.outputs)) / len(problem.data.y)
        is_whole = len(self.slots) == sum(slot.size > 0 for slot in problem.space.slots)
        work = self.size + is_whole * 30 * widest_row(problem.model, problem.parts.function, problem.parts.x)
        count = int(max(_FEWEST_TANGENTS, min(_MOST_FEATURES / max(outputs, 1), _WORK_PER_ROW / work)))
        if self.size <= count:
            return np.eye(self.size)
        normal = self._random.standard_normal((count, self.size), np.float32)
        return (normal if self.size > MOST_SIDE else np.linalg.qr(normal.T)[0].T * self.size**0.5) / count**0.5

    def _prior_precisions(self) -> list[Array]:
        problem = self.problem
        for i in self.slots:
            if problem.priors[i] is not None and unwrapped(problem.priors[i]).event_dim:
                raise InputError(
                    f"Structured curvature needs priors that take each entry alone, but that on "
                    f"{problem.space.slots[i].label!r} is joint. Use sample_posterior."
                )
        bare = problem.objective.without_rows()
        found = to_host(_prior_curvatures(bare, self.pieces))
        return [np.maximum(group.matrix(found), 0).astype(float) for group in self.groups]


class Exact(Gaussian):
    """With the whole Hessian, as `hessian.factored` gives it."""

    def __init__(self, problem: Problem, vector: Array, factors: tuple[Array, Array, Array], key: Any) -> None:
        slots, (units, axes, precision) = problem.space.slots, factors
        self.problem, self.vector, self.pieces = problem, vector, problem.space.split(vector)
        self.slots, self.size = [i for i, slot in enumerate(slots) if slot.size], len(vector)
        self.groups, self.bases = (Group(tuple(self.slots), (self.size, 1)),), [Basis(units[:, None], axes, None)]
        self.precisions, self._centred, self._random = [precision[:, None]], [False] * len(slots), host_random(key)


def around(
    problem: Problem, params: Params, curvature: str, key: Any, progress: bool | None, vouch: bool
) -> tuple[Gaussian, str, str | None]:
    """The Gaussian and its structure. With `vouch`, a better one if need be, or else a message that it is no good.

    The blocks of a network or a ready linear function are known. Any other function may tie its parameters together
    in ways that blocks ignore, so it gets its whole Hessian, or else the blocks are tested.
    """
    is_custom = vouch and not (problem.is_linear or networks_in(problem.model))
    if is_custom and curvature == "kronecker" and problem.space.size <= MOST_SIDE:
        vector = cast(np.where(problem.free, problem.space.encode(params, problem.regions), 0))
        if factors := hessian.factored(problem, vector, progress):
            return Exact(problem, vector, factors, key), "dense", None
    gaussian = Gaussian(problem, params, curvature, key, progress)
    is_diagonal = vouch and problem.is_linear and max(max(group.shape) for group in gaussian.groups) > MOST_SIDE
    return gaussian, curvature, gaussian.misfit() if curvature == "kronecker" and (is_custom or is_diagonal) else None


def _in_plain_coordinates(problem: Problem) -> Problem:
    """With an entry for each of the user's: no centred features, and no class left out of a softmax."""
    if problem.is_linear:
        problem = pose(problem.model, problem.data, with_prior=True, plain=True).over_coordinates()
    space = problem.space
    slots = tuple(s._replace(free_shape=s.shape, centred=False) if s.centred else s for s in space.slots)
    plain = dataclasses.replace(space, slots=slots)
    free = plain.join([True if held is None else np.isnan(held) for held in space.fixed])
    return dataclasses.replace(problem, objective=dataclasses.replace(problem.objective, space=plain), free=free)


def _groups(problem: Problem, curvature: str) -> tuple[Group, ...]:
    slots = problem.space.slots
    varying = {slot.path: i for i, slot in enumerate(slots) if slot.size}
    layers = []  # the paths in each, and how many outputs it has
    if problem.space.design is not None:
        paths = [slots[i].path for i in problem.space.design.coefs]
        layers.append(([*paths, ("intercept",)], math.prod(slots[problem.space.design.coefs[0]].shape[1:])))
    for path in networks_in(problem.model):
        kernels = [slot for slot in slots if slot.path[:-1] == (*path, "kernels")]
        for depth, kernel in enumerate(kernels):
            own = [kernel.path, (*path, "biases", depth)]
            if kernel is kernels[-1]:
                layers.append((own, math.prod(kernel.shape[1:])))
            elif curvature == "last_layer":
                varying = {known: i for known, i in varying.items() if known not in own}
            else:
                layers.append((own, kernel.shape[-1]))
    if curvature == "dense":
        layers = [([path for path in varying if path[0] not in problem.noise.names], 1)]
    members = [([varying.pop(path) for path in paths if path in varying], width) for paths, width in layers]
    for i in varying.values():
        shape = slots[i].free_shape or ()
        members.append(([i], _width(shape) if len(shape) > 1 else 1))
    sized = [(chosen, sum(slots[i].size for i in chosen), width) for chosen, width in members if chosen]
    if not sized:
        raise InputError("The last layer is fixed, which leaves nothing to approximate.")
    return tuple(Group(tuple(chosen), (size // w, w) if size % w == 0 else (size, 1)) for chosen, size, w in sized)


def _width(shape: tuple[int, ...]) -> int:
    """The columns that make an array most nearly square, since a module may put its outputs first or last."""
    return min((math.prod(shape[cut:]) for cut in range(1, len(shape))), key=lambda w: w + math.prod(shape) / w)


@jax.jit
def _prior_curvatures(objective: Objective, pieces: list[Any]) -> list[Any]:
    def of_slot(index: int) -> Array:
        def cost(piece: Array) -> Array:
            return -objective.log_prior(objective.space.from_pieces([*pieces[:index], piece, *pieces[index + 1 :]]))

        return jax.jvp(jax.grad(cost), (pieces[index],), (jnp.ones_like(pieces[index]),))[1]

    return [None if piece is None else of_slot(i) for i, piece in enumerate(pieces)]


def _moved(space: Space, pieces: list[Any], moves: dict[int, Array]) -> dict[int, Array]:
    leaves = jax.tree.leaves(
        space.from_pieces([p + moves[i] if i in moves else p for i, p in enumerate(pieces)]).params
    )
    return {i: leaves[i] for i in moves}


_decoded = jax.jit(jax.vmap(_moved, (None, None, 0)))


@jax.jit
def _pushed(space: Space, pieces: list[Any], moves: dict[int, Array]) -> tuple[Params, dict[int, Array]]:
    """The parameters at the mode, and how they change along each move."""
    zeros = {i: jnp.zeros_like(pieces[i]) for i in moves}
    along = jax.vmap(lambda move: jax.jvp(functools.partial(_moved, space, pieces), (zeros,), (move,))[1])
    return space.from_pieces(pieces).params, along(moves)
