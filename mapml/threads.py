"""Passes over large NumPy arrays on every core."""

import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import threadpoolctl

from mapml.arrays import Array, is_traced, precision, working_dtype

_CELLS_PER_STRETCH = 1 << 17  # stays in a core's cache
_STRETCHES_PER_THREAD = 3
_LOCK = threading.Lock()
_LIMITS: list[Any] = []


def stretches(table: Array) -> list[slice]:
    """Runs of rows that cover the table; a single one under a trace."""
    width = max(table.size // len(table), 1)
    step = len(table) if is_traced(table) else max(_CELLS_PER_STRETCH // width, min(width, 1024))
    return [slice(first, first + step) for first in range(0, len(table), step)]


def sum_over(runs: list[slice], function: Callable[[slice], Any]) -> Any:
    """The sum of `function` over runs of rows."""
    return over_runs(runs, function, operator.add)


def each_run(runs: list[slice], function: Callable[[slice], None]) -> None:
    over_runs(runs, function, lambda *_: None)


def over_runs(runs: list[slice], function: Callable[[slice], Any], combine: Callable[[Any, Any], Any]) -> Any:
    return functools.reduce(combine, _by_thread(runs, lambda share: functools.reduce(combine, map(function, share))))


def for_each[T](jobs: Sequence[T], function: Callable[[T], Any]) -> list[Any]:
    """The results of long jobs, of which even two are worth a thread each."""
    if (workers := min(len(jobs), os.cpu_count() or 1, 16)) < 2:
        return list(map(function, jobs))
    with one_blas_thread():
        return in_threads(jobs, function, workers)


def in_threads[T](jobs: Sequence[T], function: Callable[[T], Any], workers: int) -> list[Any]:
    """The results, in the caller's precision. Ctrl-C returns at once, and the jobs under way end by themselves."""
    pool, dtype, device = ThreadPoolExecutor(workers), working_dtype(), jax.config.values["jax_default_device"]

    def in_precision(job: T) -> Any:
        with precision(dtype), jax.default_device(device):
            return function(job)

    try:
        return list(pool.map(in_precision, jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _by_thread(runs: list[slice], function: Callable[[Iterable[slice]], Any]) -> list[Any]:
    workers = min(len(runs) // _STRETCHES_PER_THREAD, os.cpu_count() or 1, 16)
    if workers < 2:
        return [function(runs)]
    shares = [runs[len(runs) * i // workers : len(runs) * (i + 1) // workers] for i in range(workers)]
    stop = threading.Event()
    try:  # BLAS splits the product of a tall, narrow block badly, so each thread takes whole blocks instead.
        return for_each(shares, lambda share: function(itertools.takewhile(lambda _: not stop.is_set(), share)))
    finally:
        stop.set()  # on Ctrl-C


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """For small products, or work that brings its own threads: idle BLAS threads would spin beside it."""
    with _LOCK:  # The setting is the whole process's, so the last thread to leave restores what the first found.
        _LIMITS.append(_LIMITS[0] if _LIMITS else _libraries().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _LOCK:
            if (limit := _LIMITS.pop()) and not _LIMITS:
                limit.restore_original_limits()


@functools.cache
def _libraries() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()
