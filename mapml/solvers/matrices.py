"""Matrices that are inverted in elementwise operations: small ones, and arrowheads of small blocks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mapml.arrays import Array


class Dense(NamedTuple):
    matrix: Array

    def diagonal(self) -> Array:
        return jnp.diag(self.matrix)

    def times(self, vector: Array) -> Array:
        return _times(self.matrix, vector)

    def inverse(self, added: Array) -> tuple[Dense, Array]:
        """With `added` on the diagonal; and whether that was positive definite."""
        inverse, is_definite = _invert(self.matrix + jnp.diag(added))
        return Dense(inverse), is_definite


class Arrowhead(NamedTuple):
    """For S shared coordinates, then G groups of L that meet no other group. Everything costs time linear in G."""

    shared: Array  # (S, S)
    cross: Array  # (G, L, S)
    local: Array  # (G, L, L)

    def diagonal(self) -> Array:
        return _join(jnp.diag(self.shared), jnp.diagonal(self.local, axis1=1, axis2=2))

    def times(self, vector: Array) -> Array:
        head, rest = _split(vector, self.cross)
        top = _times(self.shared, head) + jnp.tensordot(rest, self.cross, 2)
        return _join(top, _times(self.cross, head) + _times(self.local, rest))

    def inverse(self, added: Array) -> tuple[_Eliminated, Array]:
        head, rest = _split(added, self.cross)
        local, are_definite = jax.vmap(lambda block, extra: _invert(block + jnp.diag(extra)))(self.local, rest)
        pulled = (local[..., None] * self.cross[:, None]).sum(axis=2)
        shared, is_definite = _invert(self.shared + jnp.diag(head) - jnp.tensordot(self.cross, pulled, [(0, 1)] * 2))
        return _Eliminated(shared, pulled, local), is_definite & are_definite.all()


class _Eliminated(NamedTuple):
    """The inverse of an arrowhead, through the Schur complement."""

    shared: Array
    pulled: Array  # how each group's optimum moves against the shared coordinates
    local: Array

    def diagonal(self) -> Array:
        through_shared = ((self.pulled @ self.shared) * self.pulled).sum(axis=-1)
        return _join(jnp.diag(self.shared), jnp.diagonal(self.local, axis1=1, axis2=2) + through_shared)

    def times(self, vector: Array) -> Array:
        head, rest = _split(vector, self.pulled)
        top = _times(self.shared, head - jnp.tensordot(rest, self.pulled, 2))
        return _join(top, _times(self.local, rest) - _times(self.pulled, top))


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices * vectors[..., None, :]).sum(axis=-1)


def _split(vector: Array, cross: Array) -> tuple[Array, Array]:
    return vector[: cross.shape[2]], vector[cross.shape[2] :].reshape(cross.shape[:2])


def _join(head: Array, rest: Array) -> Array:
    return jnp.concatenate([head, rest.reshape(-1)])


def _invert(matrix: Array) -> tuple[Array, Array]:
    """By sweeping. Under `vmap`, LAPACK would take one call for each matrix."""
    if not (size := len(matrix)):
        return matrix, jnp.array(True)

    def sweep(swept: Array, index: Array) -> tuple[Array, Array]:
        here, row = jnp.arange(size) == index, swept[index]
        line = jnp.where(here, -1.0, row)
        return jnp.where(here | here[:, None], 0.0, swept) - line * (line / row[index])[:, None], row[index]

    swept, pivots = jax.lax.scan(sweep, matrix, jnp.arange(size))
    return -swept, (pivots > 0).all()
