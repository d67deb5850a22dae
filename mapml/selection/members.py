"""Runs many fits, and gathers them into one `Fit` with a leading axis."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from mapml import memory
from mapml.arrays import Array, Params, precision, under_trace
from mapml.errors import FitWarning, InputError, listing
from mapml.objective.layout import DENSE_UP_TO
from mapml.progress import progress_bar
from mapml.results.fit import Fit
from mapml.results.form import Form
from mapml.status import Status
from mapml.threads import for_each, one_blas_thread

_ERRORS_UP_TO = 100  # parameters, by default: every member would keep a covariance matrix
_VARYING = (
    "params",
    "covariance",
    "variances",
    "log_likelihood",
    "log_prior",
    "steps",
    "status",
    "dof",
    "bounds",
    "rank",
)


class Crew:
    """Runs jobs on every core, under one progress bar."""

    def __init__(self, advance: Callable[[int], object]) -> None:
        self.advance = advance

    def map[T](self, function: Callable[[T], Any], jobs: Sequence[T], counted: bool = False) -> list[Any]:
        """With `counted`, each job is one fit on the progress bar."""

        def run(job: T) -> Any:
            result = function(job)
            self.advance(int(counted))
            return result

        return for_each(jobs, run)


@contextmanager
def crew(title: str, total: int | None, dtype: Any, progress: bool | None) -> Iterator[Crew]:
    """The members' own warnings are silenced; the caller issues one for them all."""
    if under_trace():
        raise InputError(f"{title} cannot run under jit or vmap. There, map fit_map over the cases with jax.vmap.")
    silence = warnings.catch_warnings(action="ignore", category=FitWarning)
    with silence, one_blas_thread(), precision(dtype), progress_bar(progress, title, "fits", total) as advance:
        yield Crew(advance)


def wants_errors(std_errors: bool | None, size: int) -> bool:
    return size <= (_ERRORS_UP_TO if std_errors is None else DENSE_UP_TO * bool(std_errors))


class Gathering:
    """Room for `count` members, filled in any order from any thread."""

    def __init__(self, count: int) -> None:
        self.count, self.reasons = count, dict[int, str]()
        self._template: Fit | None = None
        self._lock = threading.Lock()

    def put(self, where: int | Array, fit: Fit) -> None:
        """One member at an index, or a batch of them at an array of indices."""
        with self._lock:
            if self._template is None:
                self._template, leading = fit, np.ndim(where)
                each = sum(np.size(a) for a in jax.tree.leaves(_varying(fit))) / np.size(where)
                remedy = "Use fewer at a time, or std_errors=False."
                memory.require(8 * each * self.count, f"The results of {self.count:,} fits", remedy)
                self._stacks = jax.tree.map(lambda a: _blank((self.count, *np.shape(a)[leading:]), a), _varying(fit))
                self._stacks["status"][:] = Status.STALLED
            for stack, values in zip(jax.tree.leaves(self._stacks), jax.tree.leaves(_varying(fit)), strict=True):
                stack[where] = values
            if not np.ndim(where) and not fit.converged:
                self.refuse(int(where), fit.message)

    def refuse(self, index: int, reason: str) -> None:
        """Only the first reason is kept, for the message."""
        self.reasons = dict([min([*self.reasons.items(), (index, reason)])])

    def stacked(self, prior: Any = None) -> Fit:
        """`prior`, if the members differ in it, has the leading axis already."""
        if self._template is None:
            raise InputError(*self.reasons.values())
        stacks, shared = dict(self._stacks), self._template
        slopes_and_level = stacks.pop("affine")
        form, rows = jax.tree.map(lambda a: np.broadcast_to(a, (self.count, *np.shape(a))), (shared.form, shared.rows))
        if slopes_and_level is not None:
            form = dataclasses.replace(form, affine=dataclasses.replace(form.affine, **slopes_and_level))
        if prior is not None:
            form = dataclasses.replace(form, model=form.model.replace(prior={**form.model.prior, **prior}))
        return dataclasses.replace(shared, **stacks, form=form, rows=rows, note=None, history=None)

    def fit(self, kind: str, prior: Any = None) -> Fit:
        """The same, with a message on those `kind` that failed."""
        if (fit := self.stacked(prior)).converged.all():
            return fit
        (first, reason), failed = *self.reasons.items(), np.flatnonzero(~fit.converged)
        note = f"{len(failed)} of {self.count} {kind} did not converge ({listing(failed)}). For {first}: {reason}"
        return dataclasses.replace(fit, note=note)


def as_chain(fits: Fit) -> tuple[Params, Form]:
    """The members of a batch as the draws of one chain, and the form that a `Posterior` of them needs."""
    form, chained = fits[0].form, functools.partial(jax.tree.map, lambda values: values[None])
    if form.affine is not None:
        slopes, level = chained((fits.form.affine.slopes, fits.form.affine.level))
        form = dataclasses.replace(form, affine=dataclasses.replace(form.affine, slopes=slopes, level=level))
    return chained(fits.params), form


def warn_of_failures(fit: Fit) -> Fit:
    if not fit.converged.all():
        warnings.warn(fit.message, FitWarning, stacklevel=3)
    return fit


def _varying(fit: Fit) -> dict[str, Any]:
    affine = fit.form.affine and {"slopes": fit.form.affine.slopes, "level": fit.form.affine.level}
    return {name: getattr(fit, name) for name in _VARYING} | {"affine": affine}


def _blank(shape: tuple[int, ...], like: Array) -> np.ndarray:
    dtype = np.asarray(like).dtype
    return np.full(shape, np.nan if dtype.kind == "f" else 0, dtype)
