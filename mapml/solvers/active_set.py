"""The exact minimum of a convex quadratic plus absolute values, within a box.

Coordinates rest on corners (a knot or a bound) until the slope frees them, and are put back when they meet one.
The Cholesky factor of the free ones is updated as they come and go, and kept from one problem to the next. Its
size changes at every step, so this runs in NumPy and LAPACK rather than under `jit`.
"""

from typing import Any, Protocol

import numpy as np
from scipy.linalg import lapack

RIDGE = 1e-12  # makes a step along a flat direction merely long, so that it ends at a corner
_SLACK = 1e-9  # of a kink's slope, by which the optimality conditions may be missed
_TIE = 1e-8  # nats per standard deviation; a bound that is pressed less than this may as well not be
_MOST_ROUNDS = 500


class Bowl(Protocol):
    """A convex quadratic."""

    scale: np.ndarray  # the root of its Hessian's diagonal

    def gradient(self, point: np.ndarray) -> np.ndarray: ...

    def hessian(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray: ...


def on_corner(point: np.ndarray, corners: Any) -> np.ndarray:
    return ((point == corners.knot) & (corners.slope > 0)) | (point == corners.lower) | (point == corners.upper)


def pull(point: np.ndarray, gradient: np.ndarray, corners: Any) -> tuple[np.ndarray, np.ndarray]:
    """How steeply the objective falls as each coordinate rises, and as it sinks. At an optimum, neither does."""
    knot, slope, lower, upper = corners
    up, down = -gradient - np.copysign(slope, point - knot + 0.0), gradient - np.copysign(slope, knot - point + 0.0)
    up[point >= upper], down[point <= lower] = -np.inf, -np.inf
    return up, down


class ActiveSet:
    def __init__(self, bowl: Bowl, start: np.ndarray) -> None:
        self.bowl, self.point, self.gradient = bowl, start.copy(), bowl.gradient(start)
        self.active = np.zeros(0, int)
        self._tight = np.zeros(0, int)  # coordinates that are about to leave their corners
        self._side = np.zeros(len(start))  # of its knot that an active coordinate keeps to
        self._factor = np.zeros((32, 32), order="F")

    def minimise(self, corners: Any) -> bool:
        """Move to the optimum, and say whether its conditions hold. `corners` is (knot, slope, lower, upper)."""
        loose = ~on_corner(self.point, corners)
        loose[self.active] = False
        self._admit(np.flatnonzero(loose), np.where(self.point > corners.knot, 1.0, -1.0)[loose])
        slack = _SLACK * corners.slope + 1e-13 * self.bowl.scale
        for _ in range(_MOST_ROUNDS):
            self._settle(corners)
            up, down = pull(self.point, self.gradient, corners)
            excess = np.maximum(up, down) - slack
            excess[self.active] = -np.inf
            self._tight = np.flatnonzero(excess > -1000 * slack - _TIE * self.bowl.scale * (corners.slope == 0))
            if not len(freed := self._tight[excess[self._tight] > 0]):
                return True
            freed = freed[np.argsort(-excess[freed] / self.bowl.scale[freed])[: 8 + len(self.active) // 2]]
            at, knot = self.point[freed], corners.knot[freed]
            self._admit(freed, np.where(np.where(up[freed] > down[freed], at >= knot, at > knot), 1.0, -1.0))
        self._tight = self._tight[:0]
        return False

    def pivots(self, ties: bool = True) -> np.ndarray:
        """The share of each coordinate's curvature that those before it do not explain; near zero along a ridge.

        With `ties`, coordinates that are about to leave their corners count too.
        """
        count, shares = len(self.active), np.ones(len(self.point))
        if ties:
            self._admit(self._tight[:64], self._side[self._tight[:64]])
        shares[self.active] = (self._factor.diagonal()[: len(self.active)] / self.bowl.scale[self.active]) ** 2
        self.active = self.active[:count]
        return shares

    def decrement(self, corners: Any) -> float:
        """The nats that one more Newton step on the active coordinates would gain."""
        return float((self._solve(self._slopes(corners), transposed=True) ** 2).sum() / 2)

    def axes(self) -> np.ndarray:
        """Columns whose outer products sum to the inverse Hessian of the active coordinates."""
        axes = np.zeros((len(self.point),) * 2)
        axes[self.active, : len(self.active)] = self._solve(np.eye(len(self.active)))
        return axes

    def _slopes(self, corners: Any) -> np.ndarray:
        return self.gradient[self.active] + corners.slope[self.active] * self._side[self.active]

    def _settle(self, corners: Any) -> None:
        """Minimise over the active coordinates, leaving each one that meets a corner there."""
        if not len(self.active):
            return
        knot, slope, lower, upper = (values[self.active] for values in corners)
        side, slopes = self._side[self.active] * (slope > 0), self._slopes(corners)
        lower = np.where(side > 0, np.maximum(lower, knot), lower)
        upper = np.where(side < 0, np.minimum(upper, knot), upper)
        while len(self.active):
            at, step = self.point[self.active], -self._solve(self._solve(slopes, transposed=True))
            ends = np.where(step > 0, upper, lower)
            room = np.where(step != 0, (ends - at) / step, np.inf)
            share = min(room.min(), 1.0)
            moving = room > share * (1 + _SLACK)  # The ridge stops a step just short of a corner that is its goal.
            self.point[self.active] = np.where(moving, np.clip(at + share * step, lower, upper), ends)
            for position in np.flatnonzero(~moving)[::-1].tolist():
                self._drop(position)
            if not share < 1:
                break
            slopes, lower, upper = (1 - share) * slopes[moving], lower[moving], upper[moving]
        self.gradient = self.bowl.gradient(self.point)

    def _solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        return lapack.dtrtrs(self._factor[:, : len(right)], right, trans=int(transposed))[0] if len(right) else right

    def _admit(self, new: np.ndarray, sides: np.ndarray) -> None:
        if not len(new):
            return
        old, total = len(self.active), len(self.active) + len(new)
        if total > len(self._factor):
            self._factor = np.asfortranarray(np.pad(self._factor, (0, total + total // 2 - len(self._factor))))
        self._side[new], self.active = sides, np.concatenate([self.active, new])
        columns, floor = self.bowl.hessian(self.active, new), RIDGE * self.bowl.scale[new] ** 2
        cross = self._solve(columns[:old], transposed=True)
        rest = columns[old:] - cross.T @ cross
        while (found := lapack.dpotrf(rest + np.diag(floor)))[1] and floor.max() < np.inf:
            floor = 10 * floor  # Rounding has made a flat direction curve down.
        self._factor[:old, old:total], self._factor[old:total, old:total] = cross, found[0]

    def _drop(self, position: int) -> None:
        factor, count = self._factor, len(self.active)
        if position < count - 1:
            tail, moved = slice(position + 1, count), slice(position, count - 1)
            block = min(count - 1 - position, 8)
            folded = lapack.dtpqrt(0, block, factor[tail, tail], factor[position : position + 1, tail])[0]
            factor[:position, moved], factor[moved, moved] = factor[:position, tail], folded
        self.active = np.concatenate([self.active[:position], self.active[position + 1 :]])
