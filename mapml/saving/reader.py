"""From plain JSON values and a set of arrays to a result. Only what the fixed tables name is ever called."""

import math
from typing import Any

import jax
import numpy as np

from mapml.errors import InputError
from mapml.model import Model
from mapml.results.fit import Fit
from mapml.results.form import Result
from mapml.saving import custom, distributions, members
from mapml.saving.archive import Refusal
from mapml.saving.vocabulary import RECORDS
from mapml.saving.writer import PLAIN, Writer
from mapml.status import Status
from mapml.vision.calibration import PROJECTION

_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefd"}


class Reader:
    def __init__(self, arrays: dict[str, np.ndarray], file_size: int, model: Model | None) -> None:
        self._arrays, self._file_size = arrays, file_size
        self._given = None if model is None else _custom_parts(model)
        self.renamed: dict[str, tuple[str, str]] = {}  # by place, the names that a callable had and has

    def value(self, node: Any) -> Any:
        if type(node) in PLAIN:
            return node
        if type(node) is list:
            return [item if type(item) in PLAIN else self.value(item) for item in node]
        match node:
            case {"kind": "tuple", "items": list(items)}:
                return tuple(self.value(items))
            case {"kind": "dict", "items": list(items)}:
                return dict(self.value(items))
            case {"kind": "array", "dtype": str(dtype), "values": values} if dtype in _DTYPES:
                return np.array(values, dtype)
            case {"kind": "stored", "name": str(name)}:
                return self._arrays[name]
            case {"kind": "scalar", "array": array}:
                return self.value(array)[()]
            case {"kind": "repeated", "shape": list(shape), "array": array} if array["kind"] != "repeated":
                once = self.value(array)
                return np.broadcast_to(once, self._within_reason(shape, once.size))
            case {"kind": "by_member", "shape": list(shape), "items": list(items)}:
                return members.stacked(self.value(items), self._within_reason(shape, 1))
            case {"kind": "bytes", "hex": str(digits)}:
                return bytes.fromhex(digits)
            case {"kind": "status", "code": int(code)}:
                return Status(code)
            case {"kind": "unknown_camera"}:
                return PROJECTION
            case {"kind": "custom", "place": str(place), "name": str(name), "numbers": list(numbers)}:
                return self._code(place, name, numbers)
            case {"kind": "custom_tree", "place": str(place), "name": str(name), "leaves": dict(leaves)}:
                return self._tree(place, name, leaves)
            case {"kind": str(kind), "name": str(name), "arguments": dict(arguments)}:
                return distributions.build(kind, name, {key: self.value(item) for key, item in arguments.items()})
            case {"kind": str(kind), **fields} if kind in RECORDS:
                return self._record(kind, fields)
        raise ValueError(f"it holds an unknown or malformed {node['kind']!r}")

    def _record(self, kind: str, fields: dict[Any, Any]) -> Any:
        record = RECORDS[kind]
        if odd := set(fields) ^ set(record.fields):
            raise ValueError(f"a {kind} in it has or lacks {sorted(odd)}")
        made = record.make(**{attribute: self.value(fields[name]) for name, attribute in record.fields.items()})
        if isinstance(made, Result):
            _check_whole(made)
        return made

    def _within_reason(self, shape: list[int], stored: int) -> tuple[int, ...]:
        if not all(type(length) is int for length in shape) or math.prod(shape) > stored * self._file_size:
            raise ValueError(f"it claims an array of shape {shape}")
        return tuple(shape)

    def _part(self, place: str, name: str) -> Any:
        if self._given is None:
            raise Refusal(
                f"The saved model has code of your own at {place} ({name}), and a file holds no code. Pass the model "
                "that was fitted: mapml.load(path, model=model)."
            )
        if place not in self._given:
            raise wrong_model(f"the saved one has code of your own at {place} ({name}), and this one has none there")
        return self._given[place]

    def _code(self, place: str, name: str, numbers: list[float]) -> Any:
        part = self._part(place, name)
        found = custom.numbers_in(part)
        if distributions.is_numpyro(part) and custom.name_of(part) != name:
            raise wrong_model(f"its {place} is a {custom.name_of(part)}, not a {name}")
        if len(found) != len(numbers) or not np.allclose(found, numbers, rtol=1e-5, atol=0):
            raise wrong_model(f"its {place} has other arguments than the saved {name}")
        if custom.name_of(part) != name:
            self.renamed[place] = name, custom.name_of(part)
        return part

    def _tree(self, place: str, name: str, leaves: dict[str, Any]) -> Any:
        paths, structure = custom.take_apart(self._part(place, name))
        if set(paths) != set(leaves):
            raise wrong_model(f"its {place} differs from the saved {name} in {min(set(paths) ^ set(leaves))!r}")
        return structure.unflatten([self.value(leaves[path]) for path in paths])


def wrong_model(cause: str) -> Refusal:
    return Refusal(f"This is not the model that was saved: {cause}.")


def _custom_parts(model: Model) -> dict[str, Any]:
    writer = Writer()
    try:
        writer.node(model, "model")
    except InputError as error:
        raise wrong_model(f"it could not have been. {error}".rstrip(".")) from None
    return writer.custom_parts


def _check_whole(result: Result) -> None:
    values, leading = (result.params, np.ndim(result.status)) if isinstance(result, Fit) else (result._values(), 2)
    count = sum(math.prod(leaf.shape[leading:]) for leaf in jax.tree.leaves(values))
    if not isinstance(result.model, Model) or count != len(result.form.names):
        raise ValueError(f"it has {len(result.form.names)} names for {count} parameters, or no model")
