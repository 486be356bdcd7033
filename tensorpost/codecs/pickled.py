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
from typing import Any

import cloudpickle
import numpy as np

from tensorpost.codecs.codec import Codec
from tensorpost.errors import DecodeError
from tensorpost.registry.binding import bind
from tensorpost.registry.reduced import unshared
from tensorpost.registry.registry import Registry
from tensorpost.registry.shapes import ANY, Int, ListOf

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


def is_pickled_by_name(value: object) -> bool:
    """Whether any two pickles of it give the same object, and hold nothing of its own."""
    if isinstance(value, (types.ModuleType, np.ufunc)):
        return True
    if isinstance(value, enum.Enum):
        return is_pickled_by_name(type(value))
    if isinstance(value, types.BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, (type, types.ModuleType))
    if not isinstance(value, (type, types.FunctionType)) or value.__module__ == "__main__":
        return False
    if value.__module__ == "builtins":
        return True
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    by_value = cloudpickle.list_registry_pickle_by_value()
    return found is value and not any(f"{value.__module__}.".startswith(f"{m}.") for m in by_value)


def _fits_table(dtype: np.dtype[Any]) -> bool:
    if dtype.hasobject or dtype.metadata is not None:
        return False
    return all(_fits_table(dtype[name].base) for name in dtype.names or ())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        torch = sys.modules.get("torch")
        self._tensor_types = (torch.Tensor, torch.nn.Parameter) if torch else ()
        self._positions: dict[int, int] = {}
        self.arrays: list[object] = []

    def reducer_override(self, value: object) -> object:
        own = unshared(value)
        return super().reducer_override(value) if own is value else own.__reduce_ex__(5)

    def persistent_id(self, value: Any) -> object:
        """The array's position, and at its first mention the attributes that it was given."""
        cls = type(value)
        if cls not in self._tensor_types and (
            cls is not np.ndarray or not _fits_table(value.dtype)
        ):
            return None
        if id(value) in self._positions:
            return self._positions[id(value)], None
        self._positions[id(value)] = len(self.arrays)
        self.arrays.append(value)
        return len(self.arrays) - 1, getattr(value, "__dict__", None) or None


class _Survey(_Pickler):
    """Pickles only to learn which objects a value holds, and whether an earlier one held any."""

    def __init__(
        self,
        owners: dict[int, tuple[object, _Survey]],
        scopes: dict[int, object],
        registry: Registry,
    ) -> None:
        super().__init__(io.BytesIO())
        self._owners, self._registry = owners, registry
        # cloudpickle gives the functions of one script one dict of globals, which they thus share.
        self.globals_ref = scopes
        self._classes: set[type] = set()
        self._constants: set[int] = set()  # the attributes of those classes
        self.overlaps = False

    def persistent_id(self, value: Any) -> object:
        cls = type(value)
        if cls in _IMMUTABLE:
            return None
        if is_pickled_by_name(value) or id(value) in self._constants:
            return 0
        if cls not in self._classes:
            self._classes.add(cls)
            for base in filter(is_pickled_by_name, cls.__mro__):
                self._constants.update(map(id, vars(base).values()))
        if (array := super().persistent_id(value)) is not None:
            return array
        binding = self._registry._for_type(type(value))
        if isinstance(value, np.dtype) or (binding is not None and binding.decomposer._by_value):
            return None  # its copies are as good as itself
        if self._owners.setdefault(id(value), (value, self))[1] is self:
            return None
        self.overlaps = True
        return 0


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: bytes, arrays: list[object]) -> None:
        super().__init__(io.BytesIO(stream))
        self._arrays = arrays

    def persistent_load(self, pid: tuple[int, dict[str, object] | None]) -> object:
        position, attributes = pid
        if attributes:
            vars(self._arrays[position]).update(attributes)
        return self._arrays[position]


class _Joint:
    """The objects that one pickle holds. It arrives as the list of them."""

    def __init__(self, items: list[object]) -> None:
        self.items = items


def joint_items(
    unknown: list[object], outside: list[object], registry: Registry
) -> dict[int, tuple[object, int]] | None:
    """By id, what stands for each object of `outside` that must be an item of a joint pickle.

    `outside` has every object that the encoder met, and `unknown` those that it must pickle.
    """
    if len(outside) == 1:
        return None
    owners: dict[int, tuple[object, _Survey]] = {}
    scopes: dict[int, object] = {}
    overlaps = False
    for value in unknown:
        survey = _Survey(owners, scopes, registry)
        try:
            survey.dump(value)
        except Exception:  # pickled alone, it fails again, with its path
            return None
        overlaps |= survey.overlaps
    joint = _Joint([value for value in outside if id(value) in owners])
    if not overlaps and len(joint.items) <= len(unknown):
        return None
    return {id(value): (joint, k) for k, value in enumerate(joint.items)}


def _decompose(value: object) -> list[object]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value.items if type(value) is _Joint else value)
    return [file.getvalue(), pickler.arrays]


def _unpickled(stream: bytes, arrays: list[object]) -> object:
    return _Unpickler(stream, arrays).load()


def _item_of(items: object, position: int) -> object:
    if type(items) is not list:
        raise DecodeError("it names an item of a pickle that is no list")
    return items[position]


BINDING = bind(
    Codec("tensorpost", object, [bytes, ListOf(ANY)], _decompose, _unpickled, name="pickle")
)
ITEM_BINDING = bind(
    Codec("tensorpost", object, [ANY, Int(0)], lambda item: item, _item_of, name="pickle.item")
)
