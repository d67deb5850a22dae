"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

from mapml.errors import InputError
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.prediction import Prediction
from mapml.results.form import Result
from mapml.saving import archive, trials
from mapml.saving.reader import Reader, wrong_model
from mapml.saving.vocabulary import KINDS, SAVED
from mapml.saving.writer import Writer
from mapml.selection.comparison import Comparison

_LEAST_BYTES = 128  # of any file
_IF_INTENDED = "If you changed it on purpose, pass check=False"


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write any result, or a `Model`, to one file. A file already at `path` survives a write that fails.

    The file holds the model with its names, classes and scaling, but no code and no pickle.
    """
    if isinstance(result, Prediction):
        raise InputError(
            "A Prediction is computed on demand. Save the result that it came from and predict again, or keep its "
            "summaries with np.savez(path, mean=prediction.mean, std=prediction.std)."
        )
    if not isinstance(result, SAVED) or type(result) not in KINDS:
        raise InputError(
            f"save takes a result or a Model, then a path; its first argument is a {type(result).__name__}."
        )
    path, writer = _as_path(path), Writer()
    node = writer.node(result, "result")
    if writer.most_repeats > max(_LEAST_BYTES, sum(array.nbytes for array in writer.arrays.values())):
        node = (writer := Writer(folds_repeats=False)).node(result, "result")  # or `load` would not believe it
    fitted = _fitted(result)
    found = trials.run(fitted)[0] if writer.custom_parts and fitted is not None else {}
    found = {role: runs for role, runs in found.items() if any(place.startswith(role) for place in writer.custom_parts)}
    archive.write(path, {"result": node, "trials": writer.node(found, "trials")}, writer.arrays)


def load(path: str | os.PathLike[str], model: Model | None = None, *, check: bool = True) -> Any:
    """What `save` wrote. Nothing in the file is run or imported.

    Args:
        model: needed only if the saved one had callables or classes of your own. Those alone are taken from it.
        check: whether to try those callables on made-up rows, and refuse them if they compute something new.

    A file that is damaged, foreign or from a newer format, and a missing or wrong `model`, raise `InputError`.
    """
    path = _as_path(path)
    if not isinstance(model, Model | None):
        raise InputError(f"model must be the mapml.Model that was fitted, not a {type(model).__name__}.")
    description, arrays = archive.read(path)
    reader = Reader(arrays, path.stat().st_size, model)
    with archive.damage_reported(path):
        result, saved = reader.value(description["result"]), reader.value(description["trials"])
        if not isinstance(result, SAVED):
            raise ValueError("it holds no result")
        if model is not None and check:
            _check_model(result, model, saved, reader.renamed)
    return result


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path must be the name of a file, not a {type(path).__name__}.")
    return Path(path)


def _fitted(result: Any) -> Result | None:
    """A result with parameters to try the model at. Of a comparison's, ML alone may lack some."""
    candidates = reversed(result.results.values()) if isinstance(result, Comparison) else [result]
    return next((one for one in candidates if isinstance(one, Result)), None)


def _check_model(result: Any, given: Model, saved: trials.Trials, renamed: dict[str, tuple[str, str]]) -> None:
    fitted = _fitted(result)
    for role in ("function", "likelihood"):
        part = getattr(result if fitted is None else fitted.model, role, None)
        if isinstance(part, ReadyFunction | ReadyLikelihood) and type(getattr(given, role)) is not type(part):
            raise wrong_model(f"the saved {role} is {role}s.{KINDS.get(type(part), type(part).__name__)}")
    found, failure = trials.run(fitted) if saved and fitted is not None else ({}, None)
    for role, runs in saved.items():
        if role not in found and failure is not None:
            raise wrong_model(f"it fails on the saved parameters ({str(failure).rstrip('.')})") from failure
        if not trials.agree(runs, found.get(role, [])):
            raise wrong_model(f"its {role} computes other values. {_IF_INTENDED}")
    for place, (old, new) in renamed.items():
        if not place.startswith(tuple(saved)):
            raise wrong_model(f"its {place} is {new}, not {old}. {_IF_INTENDED}")
