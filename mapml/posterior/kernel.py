"""One chain's compiled transitions: NumPyro's No-U-Turn tree, around an integrator that knows the Gaussian part.

In a good frame the posterior is nearly a standard Normal, whose Hamiltonian flow is a rotation. Doing that
rotation exactly, and kicking only with what is left of the force, allows steps several times a leapfrog's
(the split of Shahbaba, Lan, Johnson and Neal, 2014). It is reversible and keeps volume, so NUTS stays exact.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.hmc_util import IntegratorState, build_tree, dual_averaging

from mapml.arrays import Array
from mapml.objective.density import Objective
from mapml.posterior.frame import Frame

MOST_DEPTH = 10
# Longer steps make draws more antithetic, which flatters the means and slows the variances and tails.
LONGEST_STEP = 0.95
_SPAN = 3 * LONGEST_STEP  # of a whole trajectory while rotating: just under half a turn
_HALVINGS = 60


class Settings(NamedTuple):
    frame: Frame
    rotate: Array  # false for a plain leapfrog, which is safer in the tails of a posterior far from Gaussian
    depth: Array
    adapt: Array  # whether the step size is being tuned
    acceptance: Array  # that it is tuned for
    ceiling: Array  # a chain entering the frame above this objective is first drawn towards the centre


class Chain(NamedTuple):
    position: Array
    value: Array  # NaN until the chain has entered the frame
    gradient: Array
    tuning: tuple[Array, ...]  # NumPyro's dual averaging state, which starts with the log step size
    seed: Array
    transitions: Array


class Transitions(NamedTuple):
    position: Array
    gradient: Array
    diverged: Array
    gradients: Array


def new_chain(position: Array, step: float, seed: Array) -> Chain:
    number = position.dtype.type
    log_step = number(np.log(step))
    return Chain(
        position,
        number(np.nan),
        0 * position,
        (log_step, log_step, number(0), np.int32(0), log_step),
        seed,
        np.int32(0),
    )


def tuned_step(chain: Chain) -> float:
    return float(np.exp(min(chain.tuning[1], np.log(LONGEST_STEP))))


def longest_leg(dimensions: int) -> int:
    return int(np.clip((1 << 18) // dimensions, 4, 500))


@jax.jit
def leg(objective: Objective, settings: Settings, chain: Chain, count: Array) -> tuple[Chain, Transitions]:
    """`count` transitions, in buffers of `longest_leg` rows. How a chain is cut into legs does not change it."""
    frame = settings.frame
    # Coordinates that are held have a scale of zero. A standard Normal stands in for them.
    idle = frame.axes == 0 if frame.axes.ndim == 1 else False

    def potential(position: Array) -> tuple[Array, Array]:
        (value, _), gradient = objective.value_and_gradient(frame.vector(position))
        return value + jnp.sum(idle * position**2) / 2, frame.pulled_back(gradient) + idle * position

    def integrate(step: Array, _: Any, state: Any) -> IntegratorState:
        position, momentum, _, gradient = state
        spring = settings.rotate.astype(step.dtype)
        cos, sin = jnp.where(settings.rotate, jnp.cos(step), 1), jnp.where(settings.rotate, jnp.sin(step), step)
        momentum = momentum - step / 2 * (gradient - spring * position)
        position, momentum = cos * position + sin * momentum, cos * momentum - spring * sin * position
        value, gradient = potential(position)
        return IntegratorState(position, momentum - step / 2 * (gradient - spring * position), value, gradient)

    def transition(index: Array, carried: tuple[Chain, Transitions]) -> tuple[Chain, Transitions]:
        chain, made = carried
        momentum_key, tree_key = jax.random.split(jax.random.fold_in(key, chain.transitions))
        momentum = jax.random.normal(momentum_key, chain.position.shape, chain.position.dtype)
        step = jnp.minimum(jnp.exp(chain.tuning[0]), LONGEST_STEP)
        # Past half a turn a rotation only comes back, and the tree's test for a U-turn can miss it.
        half_turn = jnp.ceil(jnp.log2(0.8 * np.pi / step + 1))
        depth = jnp.where(settings.rotate, jnp.minimum(half_turn, settings.depth), settings.depth)
        step = jnp.where(settings.rotate & ~settings.adapt, jnp.minimum(step, _SPAN / (2**depth - 1)), step)
        state = IntegratorState(chain.position, momentum, chain.value, chain.gradient)
        tree = build_tree(
            integrate, _kinetic, state, jnp.ones_like(momentum), step, tree_key, max_tree_depth=(depth, MOST_DEPTH)
        )
        tuned = dual_averaging()[1](settings.acceptance - tree.sum_accept_probs / tree.num_proposals, chain.tuning)
        tuning = jax.tree.map(
            lambda new, old: jnp.where(settings.adapt, new, old).astype(old.dtype), tuned, chain.tuning
        )
        chain = Chain(
            tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad, tuning, chain.seed, chain.transitions + 1
        )
        row = Transitions(chain.position, chain.gradient, tree.diverging, tree.num_proposals)
        return chain, jax.tree.map(lambda rows, value: rows.at[index].set(value.astype(rows.dtype)), made, row)

    def outside(carried: tuple[Chain, Array]) -> Array:
        chain, tries = carried
        usable = jnp.isfinite(chain.value + chain.gradient.sum()) & (
            (chain.value <= settings.ceiling) | (chain.transitions > 0)
        )
        return ~usable & (tries < _HALVINGS)

    def enter(carried: tuple[Chain, Array]) -> tuple[Chain, Array]:
        chain, tries = carried
        position = jnp.where(tries > 0, chain.position / 2, chain.position)
        value, gradient = potential(position)
        return chain._replace(position=position, value=value, gradient=gradient), tries + 1

    # Philox compiles sooner, but XLA cannot partition it over devices.
    key = jax.random.wrap_key_data(chain.seed, impl="threefry2x32" if objective.rows.split else "philox4x32")
    size = longest_leg(frame.dimensions)
    rows = jnp.zeros((size, frame.dimensions), chain.position.dtype)
    chain, _ = jax.lax.while_loop(outside, enter, (chain, 0))
    empty = Transitions(rows, rows, jnp.zeros(size, bool), jnp.zeros(size, np.int32))
    return jax.lax.fori_loop(0, count, transition, (chain, empty))


def _kinetic(_: Any, momentum: Array) -> Array:
    return jnp.sum(momentum**2) / 2
