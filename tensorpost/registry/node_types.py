"""What the typed nodes of a tree become, given a registry. A user's `recompose` runs here."""

from __future__ import annotations

from typing import Any

from tensorpost.errors import DecodeError, EncodeError, LimitError, TensorpostError, show_error
from tensorpost.registry.binding import Binding
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import Derived
from tensorpost.wire.message import Message
from tensorpost.wire.outline import TypedNode, read_outline
from tensorpost.wire.paths import where
from tensorpost.wire.scans import follow
from tensorpost.wire.tree_reader import NodeType


class BoundType(NodeType):
    """A type that has a decomposer, whose data has this `version` and comes from this `message`."""

    __slots__ = ("_decomposer", "_follows_data", "_message", "_upgrade", "binding")

    def __init__(self, binding: Binding, version: int, message: Message | None = None) -> None:
        NodeType.__init__(self, binding.name, version)
        self.binding, self._message = binding, message
        self._decomposer = binding.decomposer
        self._upgrade = binding.upgrade if version != binding.version else None
        self.two_phase = binding.two_phase
        self._follows_data = False  # whether it may hand shared data to a library
        if message is not None and message.version > 1:
            is_ours = binding.built_in or isinstance(binding.decomposer, Derived)
            self._follows_data = is_ours and not getattr(binding.decomposer, "stores_data", False)

    def make(self, children: list[Any], position: int) -> Any:
        try:
            return self._decomposer.recompose(self._data(children))
        except Exception as error:
            raise self._failure(error, position) from self._cause(error)

    def create(self, arguments: list[Any], position: int) -> Any:
        try:
            if type(arguments) is not list or not self.two_phase:
                raise DecodeError("its decomposer here takes no arguments; update it")
            return self._decomposer.create(*arguments)
        except Exception as error:
            raise self._failure(error, position) from self._cause(error)

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        try:
            self._decomposer.fill(value, self._data(children))
        except Exception as error:
            raise self._failure(error, position) from self._cause(error)

    def _data(self, children: list[Any]) -> Any:
        if self._follows_data and (len(children) == 1 or not self._decomposer.container):
            follow(children)
        data = children[0] if len(children) == 1 else tuple(children)
        return data if self._upgrade is None else self._upgrade(data, self.version)

    def _cause(self, error: Exception) -> Exception | None:
        """What a library says of bad data may quote that data, so it is not passed on."""
        return None if self.binding.built_in and not isinstance(error, TensorpostError) else error

    def _failure(self, error: Exception, position: int) -> DecodeError:
        hidden = self._cause(error) is None
        why = f"its data is not valid ({type(error).__name__})" if hidden else show_error(error)
        root = None if self._message is None else read_outline(self._message)
        path = where(root, lambda node: type(node) is TypedNode and node.position == position)
        kind = LimitError if type(error) is LimitError else DecodeError
        return kind(f"cannot decode {path} as {self.name}: {why}")


class NamedType(NodeType):
    """A class or a function as a value."""

    __slots__ = ("_value",)

    def __init__(self, name: str, value: Any) -> None:
        NodeType.__init__(self, name, 0)
        self._value = value

    def itself(self) -> Any:
        return self._value


def container_parts(data: Any) -> tuple[Any, Any, Any]:
    """The arguments, items and extra in what a container's `decompose` returned."""
    if type(data) is Constructed:
        return data.arguments, data.items, data.extra
    if type(data) is not tuple or len(data) != 2 or type(data[0]) not in (list, dict):
        raise EncodeError("a container's decompose must return (list or dict, extra)")
    return (), data[0], data[1]
