"""From a result to plain JSON values and a set of arrays."""

from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from mapml.errors import InputError
from mapml.groups import Grouped
from mapml.model import Model
from mapml.results.fit import Fit
from mapml.results.form import Result
from mapml.saving import custom, distributions, members
from mapml.saving.archive import ARRAY_KINDS
from mapml.saving.vocabulary import KINDS, RECORDS
from mapml.status import Status
from mapml.vision.calibration import PROJECTION

PLAIN = (type(None), bool, int, float, str)
_MOST_INLINE = 16  # entries; a smaller array costs less as JSON than as a member of the archive


class Writer:
    """`place` says where a value lies, as in `prior['w']`. Within a model, the file records it for custom parts."""

    def __init__(self, folds_repeats: bool = True) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.custom_parts: dict[str, Any] = {}
        self.most_repeats = 1
        self._folds_repeats, self._in_model = folds_repeats, False
        self._batch: tuple[int, ...] = ()

    def node(self, value: Any, place: str) -> Any:
        if type(value) in PLAIN:
            return value
        if type(value) in (list, tuple):
            items = [v if type(v) in PLAIN else self.node(v, f"{place}[{i}]") for i, v in enumerate(value)]
            return items if type(value) is list else {"kind": "tuple", "items": items}
        if type(value) in (dict, MappingProxyType):
            pairs = [[self.node(k, f"a key of {place}"), self.node(v, f"{place}[{k!r}]")] for k, v in value.items()]
            return {"kind": "dict", "items": pairs}
        if isinstance(value, jax.core.Tracer):
            raise InputError("A result cannot be saved under jit or vmap. Return it, and save it outside.")
        if hasattr(value, "__array__"):
            array = self._array(np.asarray(value), place)
            return {"kind": "scalar", "array": array} if isinstance(value, np.generic) else array
        if isinstance(value, bytes):
            return {"kind": "bytes", "hex": value.hex()}
        if isinstance(value, Status):
            return {"kind": "status", "code": int(value)}
        if isinstance(value, Grouped) and value == PROJECTION:
            return {"kind": "unknown_camera"}
        if type(value) in KINDS:
            return self._record(value, place)
        if found := distributions.describe(value):
            kind, name, arguments = found
            nodes = {key: self.node(argument, f"{place}.{key}") for key, argument in arguments.items()}
            return {"kind": kind, "name": name, "arguments": nodes}
        return self._custom(value, place)

    def _record(self, value: Any, place: str) -> Any:
        kind = KINDS[type(value)]
        fields = {name: getattr(value, attribute) for name, attribute in RECORDS[kind].fields.items()}
        if isinstance(value, Result):
            self._batch = np.shape(value.status) if isinstance(value, Fit) else ()
        if not isinstance(value, Model):
            return {"kind": kind} | {name: self.node(field, f"{place}.{name}") for name, field in fields.items()}
        self._in_model = True
        nodes = {name: self._part_of_model(part, name) for name, part in fields.items()}
        self._in_model = False
        return {"kind": kind} | nodes

    def _part_of_model(self, part: Any, place: str) -> Any:
        if not self._batch or place == "rowwise":
            return self.node(part, place)
        each = members.unstacked(dict(part) if isinstance(part, MappingProxyType) else part, self._batch)
        return {"kind": "by_member", "shape": list(self._batch), "items": [self.node(one, place) for one in each]}

    def _array(self, array: np.ndarray, place: str) -> Any:
        if array.dtype.kind not in ARRAY_KINDS:
            raise InputError(f"Cannot save {place}: a file holds numbers and text, not {array.dtype}.")
        if self._folds_repeats and array.size > _MOST_INLINE:
            # A network's frozen layers are broadcast along the draws, and written out would fill a disk.
            once = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
            if once.size < array.size:
                self.most_repeats = max(self.most_repeats, array.size // once.size)
                return {"kind": "repeated", "shape": list(array.shape), "array": self._array(once, place)}
        if 0 < array.size <= _MOST_INLINE and array.dtype.kind in "biuf" and array.itemsize <= 8:
            return {"kind": "array", "dtype": array.dtype.name, "values": array.tolist()}
        self.arrays[name := f"{len(self.arrays)}.npy"] = array
        return {"kind": "stored", "name": name}

    def _custom(self, value: Any, place: str) -> Any:
        if custom.is_tree(value):
            leaves, structure = custom.take_apart(value)
            home = self._home(value, place, lambda part: custom.take_apart(part)[1] == structure)
            nodes = {path: self.node(leaf, f"{place}.{path}") for path, leaf in leaves.items()}
            return {"kind": "custom_tree", "place": home, "name": custom.name_of(value), "leaves": nodes}
        if not callable(value):
            raise _unsaveable(value, place)
        home, numbers = self._home(value, place, lambda part: part is value), custom.numbers_in(value)
        if numbers != custom.numbers_in(self.custom_parts[home]):
            raise InputError(f"Cannot save this batch: its members differ in the custom {place}. Save each alone.")
        return {"kind": "custom", "place": home, "name": custom.name_of(value), "numbers": numbers}

    def _home(self, value: Any, place: str, matches: Any) -> str:
        """The place in the model from which `load` can take this code, or the class of this tree."""
        if self._in_model:
            self.custom_parts.setdefault(place, value)
            return place
        for home, part in self.custom_parts.items():
            if matches(part):
                return home
        raise _unsaveable(value, place)


def _unsaveable(value: Any, place: str) -> InputError:
    return InputError(
        f"Cannot save {place}, which is of type {type(value).__name__}. Use text, numbers or tuples of them there."
    )
