"""What the typed nodes of a tree become, given a registry. A user's `recompose` runs here."""

from __future__ import annotations

from collections import OrderedDict
from types import SimpleNamespace

import numpy as np

from tensorpost.errors import (
    DecodeError,
    EncodeError,
    LimitError,
    TensorpostError,
    UnknownTypeError,
    show_error,
)
from tensorpost.registry.binding import Binding
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import Derived
from tensorpost.wire.budget import current_budget, follow
from tensorpost.wire.columns import Column, has_large_atom
from tensorpost.wire.message import Message
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.outline import TypedNode, read_outline
from tensorpost.wire.paths import where

# Flags of a type. Only a class that was written in Python is on the heap and can be changed.
_IMMUTABLE, _ON_HEAP, _HOLDS_OBJECTS = 1 << 8, 1 << 9, 1 << 14


def frees_recursively(cls: type) -> bool:
    """Whether this is a compiled type whose values can hold others. See `wire.chains`."""
    if cls is OrderedDict or cls is SimpleNamespace:  # these free their contents as a dict does
        return False
    flags = cls.__flags__
    is_compiled = flags & _IMMUTABLE or not flags & _ON_HEAP
    return bool(is_compiled and (flags & _HOLDS_OBJECTS or cls is np.ndarray))


class BoundType(NodeType):
    """A type that has a decomposer, whose data has this `version` and comes from this `message`."""

    __slots__ = ("_decomposer", "_follows_data", "_message", "_shape", "_upgrade", "binding")

    def __init__(self, binding: Binding, version: int, message: Message | None = None) -> None:
        self.name, self.version = binding.name, version
        self.binding, self._message = binding, message
        decomposer = self._decomposer = binding.decomposer
        self._shape = decomposer._shape
        self._upgrade = binding.upgrade if version != binding.version else None
        self.two_phase = binding.two_phase
        self.frees_recursively = frees_recursively(binding.cls)
        # One of our own decomposers that declares no shape may hand shared data to a library.
        self._follows_data = self._shape is None and (
            binding.built_in or isinstance(decomposer, Derived)
        )

    def make(self, children: list[object], position: int) -> object:
        try:
            return self._decomposer.recompose(self._data(children))
        except Exception as error:
            raise self._failure(error, position) from self._cause(error)

    def create(self, arguments: list[object], position: int) -> object:
        try:
            if type(arguments) is not list or not self.two_phase:
                raise DecodeError("its decomposer here takes no arguments; update it")
            if self._decomposer._arguments_shape is not None:
                self._decomposer._arguments_shape.check(arguments)
            return self._decomposer.create(*arguments)
        except Exception as error:
            raise self._failure(error, position) from self._cause(error)

    def fill(self, value: object, children: list[object], position: int) -> None:
        try:
            self._decomposer.fill(value, self._data(children))
        except Exception as error:
            raise self._failure(error, position) from self._cause(error)

    def make_many(self, columns: list[Column], position: int) -> list[object]:
        """The decomposer is asked once for all, unless each value needs a step of its own."""
        is_plain = type(self) is BoundType and self._upgrade is None
        budget = current_budget()
        if is_plain and not self.binding.container and budget is not None and budget.shares:
            is_plain = not has_large_atom(columns)  # the shape's check charges each reading of one
        has_arguments = len(columns) == 3 and self._decomposer._takes_argument_columns
        if is_plain and (has_arguments or len(columns) == (2 if self.binding.container else 1)):
            try:
                values = self._decomposer._recompose_many(columns)
            except Exception:  # it is raised again below, with the path of the value at fault
                values = None
            if values is not None:
                return values
        return NodeType.make_many(self, columns, position)

    def _data(self, children: list[object]) -> object:
        data = children[0] if len(children) == 1 else tuple(children)
        if self._follows_data and (len(children) == 1 or not self.binding.container):
            follow(children)
        if self._upgrade is not None:
            data = self._upgrade(data, self.version)
        if self._shape is not None:
            self._shape.check(data)
        return data

    def _cause(self, error: Exception) -> Exception | None:
        """What a library says of bad data may quote that data, so it is not passed on."""
        return None if self.binding.built_in and not isinstance(error, TensorpostError) else error

    def _failure(self, error: Exception, position: int) -> DecodeError:
        hidden = self._cause(error) is None
        why = f"its data is not valid ({type(error).__name__})" if hidden else show_error(error)
        try:
            root = None if self._message is None else read_outline(self._message)
        except DecodeError:  # the budget is used up, or the tree is wrong further on
            root = None
        path = where(root, lambda node: type(node) is TypedNode and node.position == position)
        text = f"cannot decode {path} as {self.name}: "
        if type(error) is UnknownTypeError:
            return UnknownTypeError(text + str(error), missing=error.missing)
        return (LimitError if type(error) is LimitError else DecodeError)(text + why)


class NamedType(NodeType):
    """A class or a function as a value."""

    __slots__ = ("_value",)

    def __init__(self, name: str, value: object) -> None:
        NodeType.__init__(self, name, 0)
        self._value = value

    def itself(self) -> object:
        return self._value


def container_parts(data: object) -> tuple[tuple[object, ...], object, object]:
    """The arguments, items and extra in what a container's `decompose` returned."""
    if type(data) is Constructed:
        return data.arguments, data.items, data.extra
    if type(data) is not tuple or len(data) != 2 or type(data[0]) not in (list, dict):
        raise EncodeError("a container's decompose must return (list or dict, extra)")
    return (), data[0], data[1]
