"""How a fit ended."""

from enum import IntEnum


class Status(IntEnum):
    """The verdict on a fit. Only `CONVERGED` and `EXACT_FIT` count as converged."""

    CONVERGED = 0
    EXACT_FIT = 1
    NOT_IDENTIFIED = 2
    NO_OPTIMUM = 3
    STALLED = 4
    MAX_STEPS = 5
    EPOCHS_DONE = 6
