"""cloudpickle, for what has no decomposer. The arrays inside still go through the table.

Each such value is a pickle of its own, unless two of them share an object, or one shares an object
with the rest of the value. Then all go in one *joint* pickle, of which the tree names items.
"""

from __future__ import annotations

import enum
import io
import pickle
import sys
import types
from collections.abc import Hashable
from typing import Any

import cloudpickle
import numpy as np

from tensorpost.codecs.simple import Simple, exactly
from tensorpost.registry.binding import bind
from tensorpost.registry.registry import Registry
from tensorpost.wire.table import PICKLE, PICKLED_ITEM

_IMMUTABLE = frozenset(
    {
        type(None),
        bool,
        int,
        float,
        str,
        bytes,
        tuple,
        frozenset,
        types.CodeType,
        pickle.PickleBuffer,
    }
)


def was_pickled(name: str, value: Any) -> bool:
    """Whether the first release pickled this value of a built-in type, and lost nothing by that.

    With `allow_pickle=True` it is still pickled, since that release has no other way to read it.
    """
    if not name.startswith("tensorpost.") or name.startswith("tensorpost.nested."):
        return False
    if isinstance(value, BaseException):
        return value.__cause__ is None
    return type(value) is not memoryview


def is_pickled_by_name(value: Any) -> bool:
    """Whether any two pickles of it give the same object."""
    if isinstance(value, (type, types.ModuleType, enum.Enum, np.ufunc)):
        return True
    if isinstance(value, types.BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, (type, types.ModuleType))
    if not isinstance(value, types.FunctionType) or value.__module__ == "__main__":
        return False
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        torch = sys.modules.get("torch")
        self._tensor_types = (torch.Tensor, torch.nn.Parameter) if torch else ()
        self._positions: dict[int, int] = {}
        self.arrays: list[Any] = []

    def persistent_id(self, value: Any) -> Any:
        """The array's position, and at its first mention the attributes that it was given."""
        cls = type(value)
        if cls not in self._tensor_types and (cls is not np.ndarray or value.dtype.hasobject):
            return None
        if id(value) in self._positions:
            return self._positions[id(value)], None
        self._positions[id(value)] = len(self.arrays)
        self.arrays.append(value)
        return len(self.arrays) - 1, getattr(value, "__dict__", None) or None


class _Survey(_Pickler):
    """Pickles only to learn which objects a value holds, and whether an earlier one held any."""

    def __init__(self, owners: dict[int, Any], registry: Registry, shared: bool) -> None:
        super().__init__(io.BytesIO())
        self._owners, self._registry, self._shared = owners, registry, shared
        self._constants: set[int] = set()  # the classes that were met, and their attributes
        self.overlaps = False

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls in _IMMUTABLE and not (self._shared and cls in (tuple, frozenset) and value):
            return None
        if is_pickled_by_name(value) or id(value) in self._constants:
            return 0
        if id(cls) not in self._constants:
            attributes = (item for base in cls.__mro__ for item in vars(base).values())
            self._constants.update(map(id, (cls, *attributes)))
        if (array := super().persistent_id(value)) is not None:
            return array
        binding = self._registry._for_type(type(value))
        is_plain = binding is not None and binding.built_in and not binding.identity
        if is_plain and isinstance(value, Hashable):
            return None  # such as a dtype or a date, whose copies are as good as itself
        if self._owners.setdefault(id(value), (value, self))[1] is self:
            return None
        self.overlaps = True
        return 0


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, arrays: list[Any]) -> None:
        super().__init__(io.BytesIO(stream))
        self._arrays = arrays

    def persistent_load(self, pid: Any) -> Any:
        position, attributes = pid
        if attributes:
            vars(self._arrays[position]).update(attributes)
        return self._arrays[position]


class _Joint:
    """The objects that one pickle holds. It arrives as the list of them."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items


def joint_items(
    unknown: list[Any], outside: list[Any], registry: Registry, shared: bool
) -> dict[int, Any] | None:
    """By id, what stands for each object of `outside` that must be an item of a joint pickle.

    `outside` has every object that the encoder met, and `unknown` those that it must pickle.
    """
    if len(outside) == 1:
        return None
    owners: dict[int, tuple[Any, _Survey]] = {}
    overlaps = False
    for value in unknown:
        survey = _Survey(owners, registry, shared)
        try:
            survey.dump(value)
        except Exception:  # pickled alone, it fails again, with its path
            return None
        overlaps |= survey.overlaps
    joint = _Joint([value for value in outside if id(value) in owners])
    if not overlaps and len(joint.items) <= len(unknown):
        return None
    return {id(value): ([joint, k], ITEM_BINDING) for k, value in enumerate(joint.items)}


def _decompose(value: Any) -> Any:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value.items if type(value) is _Joint else value)
    return [file.getvalue(), pickler.arrays]


def _item(data: Any) -> Any:
    return exactly(list, data[0])[exactly(int, data[1])]


BINDING = bind(Simple(object, PICKLE, _decompose, lambda data: _Unpickler(*data).load()))
ITEM_BINDING = bind(Simple(object, PICKLED_ITEM, list, _item))
