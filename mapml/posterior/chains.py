"""Runs chains side by side, a thread each, so that every core works without any device setting."""

import os
import threading
import time
from collections.abc import Callable

import numpy as np

from mapml.arrays import Array, cast, to_host
from mapml.devices import uploaded
from mapml.objective.density import Objective
from mapml.posterior import kernel
from mapml.posterior.kernel import Chain, Settings, Transitions
from mapml.threads import in_threads

_SECONDS_PER_LEG = 0.3


class Chains:
    """Where the chains stand. Everything that moves them is in `kernel`."""

    def __init__(
        self, objective: Objective, positions: Array, random: np.random.Generator, advance: Callable[[int], object]
    ) -> None:
        self.positions, self.step = positions, 1.0
        self._objective, self._random, self.advance = uploaded(objective), random.spawn(1)[0], advance
        self._rows = objective.rows
        self._seconds_per_transition = 1e-8 * objective.rows.count * positions.shape[1]

    def run(self, settings: Settings, count: int) -> Transitions:
        """`count` transitions of each chain, stacked by chain. If `settings.adapt`, `step` is tuned."""
        seeds = self._random.integers(2**32, size=(len(self.positions), 2), dtype=np.uint32)
        chains = [kernel.new_chain(cast(p), self.step, seed) for p, seed in zip(self.positions, seeds, strict=True)]
        settings, stop = uploaded(settings), threading.Event()
        # Compiled here, or each thread would compile its own.
        chains[0] = to_host(kernel.leg(self._objective, settings, chains[0], np.int32(0))[0])
        # Programs that span devices wait for each other, so they must start in the same order everywhere.
        is_spanning = self._rows.split is not None and self._rows.split.mesh.size > 1
        workers = 1 if is_spanning else min(len(chains), 2 * (os.cpu_count() or 1))
        try:
            ends, made = zip(
                *in_threads(chains, lambda c: self._run_one(settings, c, count, stop), workers), strict=True
            )
        finally:
            stop.set()  # on Ctrl-C
        self.positions = np.stack([chain.position for chain in ends])
        self.step = float(np.exp(np.mean(np.log([kernel.tuned_step(chain) for chain in ends]))))
        return Transitions(*map(np.stack, zip(*made, strict=True)))

    def _run_one(
        self, settings: Settings, chain: Chain, count: int, stop: threading.Event
    ) -> tuple[Chain, Transitions]:
        legs, longest = [], kernel.longest_leg(len(chain.position))
        while count and not stop.is_set():
            length = int(np.clip(_SECONDS_PER_LEG / self._seconds_per_transition, 1, min(count, longest)))
            started = time.perf_counter()
            chain, made = to_host(kernel.leg(self._objective, settings, chain, np.int32(length)))
            if not self._rows.spans_processes:  # Their clocks differ.
                self._seconds_per_transition = (time.perf_counter() - started) / length
            legs.append([rows[:length].copy() for rows in made])
            self.advance(length)
            count -= length
        return chain, Transitions(*map(np.concatenate, zip(*legs, strict=True)))
