"""From a tree and its arrays to the value. A user's `recompose` first runs here."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorpost.codecs.libraries import library
from tensorpost.errors import (
    DecodeError,
    TensorpostError,
    UnknownTypeError,
    printable,
    show_error,
)
from tensorpost.objects.arrival import Arrival
from tensorpost.registry.binding import Binding
from tensorpost.registry.builtin import CORE_TYPES
from tensorpost.registry.registry import Registry
from tensorpost.wire.outline import TypedNode
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ARRAY_KINDS
from tensorpost.wire.table import PICKLE
from tensorpost.wire.tree import PLAIN, TreeReader

TENSOR_NAMES = ("torch.Tensor", "torch.nn.Parameter")  # of the tensors that are not dense

_CORE_CLASSES = {f"builtins.{cls.__name__}": cls for cls in CORE_TYPES}


def resolve_types(arrival: Arrival, registry: Registry, allow_pickle: bool) -> list[Any]:
    """For each type of the table, its binding, or the class itself at version 0."""
    resolved = []
    for name, version in arrival.message.table.types:
        try:
            resolved.append(_resolve(name, version, arrival.arrays, registry, allow_pickle))
        except DecodeError as error:
            where = arrival.outline().where(lambda n: type(n) is TypedNode and n.name == name)  # noqa: B023
            raise type(error)(f"cannot decode {where}: {error}") from error.__cause__
    arrival.resolved = resolved
    return resolved


def _resolve(
    name: str, version: int, arrays: str | None, registry: Registry, allow_pickle: bool
) -> Any:
    if not version and name in _CORE_CLASSES:
        return _CORE_CLASSES[name]
    if version and arrays == "numpy" and name in TENSOR_NAMES:
        raise DecodeError("numpy has no sparse, quantized or meta tensors; leave out arrays=")
    if name == PICKLE and arrays is not None:
        raise DecodeError("the arrays inside a pickle cannot be converted; leave out arrays=")
    binding = _pickle_binding(allow_pickle) if name == PICKLE else _find(name, registry)
    if not version:
        return binding.cls
    if arrays == "torch" and name.startswith("numpy.") and issubclass(binding.cls, np.ndarray):
        raise DecodeError(f"torch has no counterpart of this {name}; leave out arrays=")
    if version > binding.version:
        raise UnknownTypeError(
            f"the sender has version {version} of {name}, and this side only {binding.version}; "
            "update its decomposer here"
        )
    if version < binding.version and binding.upgrade is None:
        raise UnknownTypeError(
            f"the sender has version {version} of {name}, and this side {binding.version}; "
            "give its decomposer an upgrade(data, version)"
        )
    return binding


def _pickle_binding(allow_pickle: bool) -> Binding:
    if not allow_pickle:
        raise DecodeError(
            "it is a pickle, which can run code; pass allow_pickle=True if you trust the sender"
        )
    from tensorpost.codecs.pickled import BINDING

    return BINDING


def _find(name: str, registry: Registry) -> Binding:
    try:
        binding = registry._for_name(name)
    except ImportError as error:
        raise UnknownTypeError(
            f"the type {printable(name)} needs a library that is missing ({show_error(error)}); "
            'for torch, pip install "tensorpost[torch]"'
        ) from error
    if binding is None:
        raise UnknownTypeError(
            f"the type {printable(name)} is not registered here; register it with "
            f'tensorpost.register, adding aliases=["{printable(name)}"] if it has another name here'
        )
    return binding


def recompose(
    arrival: Arrival, binding: Binding, index: int, ordinal: int, children: list[Any]
) -> Any:
    version = arrival.message.table.types[index][1]
    try:
        data = children[0] if len(children) == 1 else tuple(children)
        if version != binding.version and binding.upgrade is not None:
            data = binding.upgrade(data, version)
        return binding.decomposer.recompose(data)
    except Exception as error:
        # What a library says of bad data may quote that data.
        ours = type(binding.decomposer).__module__.startswith("tensorpost.codecs.")
        hidden = ours and binding.name != PICKLE and not isinstance(error, TensorpostError)
        why = f"its data is not valid ({type(error).__name__})" if hidden else show_error(error)
        where = arrival.outline().where(lambda n: type(n) is TypedNode and n.ordinal == ordinal)
        text = f"cannot decode {where} as {binding.name}: {why}"
        raise DecodeError(text) from None if hidden else error


class Values:
    """Fetched entries. One entry in one role is one object, however often it is named."""

    __slots__ = ("_arrival", "_dressed", "plain")

    def __init__(self, arrival: Arrival, values: Mapping[int, Any]) -> None:
        self._arrival, self.plain = arrival, values
        self._dressed: dict[tuple[int, int], Any] = {}

    def get(self, index: int, role: int) -> Any:
        if role == PLAIN:
            return self.plain[index]
        if (index, role) not in self._dressed:
            self._dressed[index, role] = with_role(self._arrival, index, self.plain[index], role)
        return self._dressed[index, role]


def with_role(arrival: Arrival, index: int, value: Any, role: int) -> Any:
    if role == PLAIN:
        return value
    if arrival.entries[index].spec.kind != "torch":
        raise malformed("something that is no tensor is marked as a parameter")
    try:
        return library(arrival.arrays or "torch").with_role(value, role)
    except RuntimeError:
        raise malformed("a tensor that is not of floats is marked as requiring grad") from None


class Builder(TreeReader):
    """Subclasses say what an entry becomes."""

    __slots__ = ("_named_bytes", "arrival", "types")

    def __init__(self, arrival: Arrival, types: list[Any]) -> None:
        self.arrival, self.types = arrival, types
        self._named_bytes: set[int] = set()

    def leaf(self, index: int, role: int) -> Any:
        raise NotImplementedError

    def entry(self, index: int, role: int) -> Any:
        # Codecs copy bytes, so naming one run many times would multiply memory.
        if self.arrival.entries[index].spec.kind not in ARRAY_KINDS:
            if index in self._named_bytes:
                raise ValueError
            self._named_bytes.add(index)
        return self.leaf(index, role)

    def named_class(self, index: int) -> Any:
        if not isinstance(self.types[index], type):
            raise ValueError
        return self.types[index]

    def binding(self, index: int) -> Binding:
        binding = self.types[index]
        if type(binding) is not Binding:
            raise ValueError
        return binding

    def typed(self, index: int, children: list[Any], ordinal: int) -> Any:
        return recompose(self.arrival, self.binding(index), index, ordinal, children)


class EagerBuilder(Builder):
    __slots__ = ("_placed", "_values")

    def __init__(
        self,
        arrival: Arrival,
        types: list[Any],
        values: Mapping[int, Any],
        placed: Mapping[int, Any],
    ) -> None:
        """`placed` holds the arrays of an `into=` target, by ordinal."""
        super().__init__(arrival, types)
        self._values, self._placed = Values(arrival, values), placed

    def leaf(self, index: int, role: int) -> Any:
        if self._placed and self.count in self._placed:
            return self._placed[self.count]
        return self._values.plain[index] if role == PLAIN else self._values.get(index, role)
