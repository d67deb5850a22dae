"""Times contestants side by side, and checks that they reached the same objective."""

import ctypes
import dataclasses
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

ROUNDS = 7  # the quickest counts: page faults on a shared machine can treble a peer's time
PAUSE_SECONDS = 0.4  # idle BLAS threads spin for a while, and would slow the next contestant
LEAST_SECONDS = 0.05  # quicker calls are repeated back to back


@dataclasses.dataclass
class Workload:
    """`contestants` take NumPy arrays and return NumPy arrays, so no asynchronous work escapes the clock."""

    name: str
    data: Callable
    contestants: dict[str, Callable]
    objective: Callable  # of a contestant's answer; lower is better, and for a fit it is in nats
    tolerance: float
    slow: tuple[str, ...] = ()  # contestants that are run only once

    def measure(self, seed, fresh, rounds=ROUNDS):
        """Markdown rows. `fresh(contestant)` runs `first_call` in a new process."""
        data = self.data(np.random.default_rng(seed))
        values, times = {}, {}
        for name, run in self.contestants.items():
            time.sleep(PAUSE_SECONDS)
            started, answer = time.perf_counter(), run(*data)
            times[name] = [time.perf_counter() - started] * (name in self.slow)
            values[name] = self.objective(answer, *data)
        for _ in range(rounds):
            for name, run in self.contestants.items():
                if name not in self.slow:
                    times[name].append(seconds_per_call(run, data))
        warm = {name: min(seconds) for name, seconds in times.items()}
        best, size = min(values.values()), sum(array.nbytes for array in data) / 1e6
        if values["mapml"] - best > self.tolerance:
            raise SystemExit(f"{self.name}: mapml ended {values['mapml'] - best:.3g} above a peer")
        for name in self.contestants:
            cold = ["", ""]
            if name not in self.slow:
                first, first_memory, warm_memory = fresh(name)
                cold = [duration(first), f"{first_memory:.0f} / {warm_memory:.0f}"]
            gap = values[name] - best
            yield [
                f"{self.name} ({size:.3g} MB)" if name == "mapml" else "",
                name,
                duration(warm[name]),
                "" if name == "mapml" else f"{warm[name] / warm['mapml']:.2f}x",
                *cold,
                f"{gap:.0e}" + " (short)" * int(gap > self.tolerance),
            ]

    def first_call(self, seed, contestant):
        """Its time, and the peak MB beyond the data and the imports; then a warm call's extra peak."""
        data, run = self.data(np.random.default_rng(seed)), self.contestants[contestant]
        seconds, first_memory = with_peak_memory(run, data)
        return seconds, first_memory, with_peak_memory(run, data)[1]


HEADER = ["workload", "contestant", "warm", "mapml's lead", "first call", "peak MB, first / warm", "above best"]


def seconds_per_call(run, data):
    time.sleep(PAUSE_SECONDS)
    started, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - started < LEAST_SECONDS:
        run(*data)
        calls += 1
    return (time.perf_counter() - started) / calls


def with_peak_memory(run, data):
    """Memory is the kernel's high-water mark, so this needs Linux and glibc."""

    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1.024e-3

    time.sleep(PAUSE_SECONDS)
    ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier calls freed would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")
    before, started = megabytes("VmRSS"), time.perf_counter()
    run(*data)
    return time.perf_counter() - started, megabytes("VmHWM") - before


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"
