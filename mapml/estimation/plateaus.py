"""Far out in the log of a distance to a bound, the objective is level whichever way the mode lies.

A coordinate can drift there while the others are still far off, and then seem to have arrived.
"""

import numpy as np

from mapml.arrays import cast, under_trace
from mapml.estimation.diagnosis import RISEN, SAME_VALUE
from mapml.estimation.search import Search
from mapml.objective.curvature import Order
from mapml.solvers.geometry import sensitivities
from mapml.solvers.newton import Point

_FADED = 0.01  # per unit of the log, in standard deviations
_ROUNDS, _PROBES = 3, 16


def escaped(search: Search, point: Point, nats: float) -> Point:
    """The end of further Newton steps, if there is a way down from any plateau that `point` lies on."""
    problem = search.problem
    for _ in range(0 if under_trace() else _ROUNDS):
        faded = problem.free & (problem.edges > 0) & (sensitivities(point.geometry) < _FADED)
        if search.exhausted or not (faded.any() and np.isfinite(point.value)):
            break
        slope, curvature = search.look(point.params, problem.free, Order.EXACT, None)[1]
        # On the way back from a bound the objective curves down. Towards infinity, rounding hides even that.
        bend, rise = curvature.diagonal(), (point.params - problem.start) * (problem.edges == 1)
        way = faded * np.where(rise > RISEN, -rise, np.where(bend < 0, np.sign(slope) * np.log(-bend), 0))
        if not way.any():
            break
        probes = [cast(point.params + share * way) for share in np.linspace(1, 0, _PROBES, endpoint=False)]
        values = [search.at(probe).value for probe in probes]
        if min(values) < point.value - nats - point.rounding:
            point = search.newton(probes[np.argmin(values)], problem.free, Order.EXACT, nats)
            continue
        if (faded & (rise > RISEN)).any():  # There may be a mode beyond a ridge, now that the others have settled.
            rival = search.newton(probes[0], problem.free, Order.EXACT, nats)
            point = rival if rival.value < point.value - SAME_VALUE else point
        break
    return point
