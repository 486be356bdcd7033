"""What the typed nodes of a tree become, given a registry. A user's `recompose` runs here."""

from __future__ import annotations

from typing import Any

from tensorpost.errors import DecodeError, EncodeError, TensorpostError, show_error
from tensorpost.registry.binding import Binding
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import Derived
from tensorpost.wire.message import Message
from tensorpost.wire.outline import TypedNode, read_outline
from tensorpost.wire.paths import where
from tensorpost.wire.tree_reader import NodeType


class BoundType(NodeType):
    """A type that has a decomposer, whose data has this `version` and comes from this `message`."""

    __slots__ = ("_decomposer", "_message", "_upgrade", "binding")

    def __init__(self, binding: Binding, version: int, message: Message | None = None) -> None:
        NodeType.__init__(self, binding.name, version)
        self.binding, self._message = binding, message
        self._decomposer = binding.decomposer
        self._upgrade = binding.upgrade if version != binding.version else None
        self.two_phase = binding.two_phase
        if message is not None and message.version > 1:
            is_ours = binding.built_in or isinstance(binding.decomposer, Derived)
            self.follows_data = is_ours and not (binding.two_phase or binding.decomposer.container)
            self.hashes_data = _hashes_its_fields(binding.cls)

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
        return DecodeError(f"cannot decode {path} as {self.name}: {why}")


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


def _hashes_its_fields(cls: type) -> bool:
    """True for a hash that a library made. One that is written by hand is trusted to be quick."""
    method: Any = cls.__hash__
    if method is None or method is object.__hash__:
        return False
    source = getattr(getattr(method, "__code__", None), "co_filename", "<")
    return source.startswith("<") or "pydantic" in source
