"""The table's type names, looked up in the receiver's registry before anything is downloaded."""

from __future__ import annotations

from tensorpost.engine.reading.receiver import Receiver
from tensorpost.errors import DecodeError, UnknownTypeError, printable, show_error, show_path
from tensorpost.registry.advice import unknown_types_error
from tensorpost.registry.binding import Binding
from tensorpost.registry.node_types import BoundType, NamedType
from tensorpost.registry.registry import Registry, default_registry
from tensorpost.registry.withheld import withholding
from tensorpost.wire.message import Message
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.nodes import TypedNode
from tensorpost.wire.paths import nodes
from tensorpost.wire.table import PICKLE, PICKLED_ITEM, SHARD, TENSORS


class UnusableType(NodeType):
    """A type that cannot be made here: for this reason, or with None for want of a registration.

    That is an error only if the part of the message that is read has one.
    """

    __slots__ = ("error",)

    def __init__(self, name: str, version: int, error: DecodeError | None) -> None:
        super().__init__(name, version)
        self.error = error


def resolve_types(message: Message, receiver: Receiver) -> list[NodeType]:
    """How to make each of the message's types. One that cannot be made is an `UnusableType`."""
    resolved = []
    for name, version in message.table.types:
        try:
            found = _resolve(name, version, message, receiver)
        except ImportError as error:
            extra = '; for torch, pip install "tensorpost[torch]"' if "torch" in name else ""
            problem = UnknownTypeError(
                f"the type {printable(name)} needs a library that is missing "
                f"({show_error(error)}){extra or '; install it'}"
            )
            found = UnusableType(name, version, problem)
        except DecodeError as error:
            found = UnusableType(name, version, error.with_traceback(None))
        resolved.append(found)
    return withholding(resolved, message, receiver.registry) if len(resolved) > 1 else resolved


def check_types(root: object, registry: Registry = default_registry) -> None:
    """Raise for the unusable types in an outline. One error names all that are not registered."""
    unknown: dict[str, str] = {}
    for path, node in nodes(root):
        if type(node) is TypedNode and isinstance(node.kind, UnusableType):
            error = node.kind.error
            if error is not None:
                raise type(error)(f"cannot decode {show_path(path)}: {error}")
            unknown.setdefault(node.name, "" if unknown else show_path(path))
    if unknown:
        raise unknown_types_error(unknown, next(iter(unknown.values())), registry)


def _resolve(name: str, version: int, message: Message, receiver: Receiver) -> NodeType:
    arrays = receiver.arrays
    if not version:
        value = receiver.registry._named(name)
        if value is None:
            return UnusableType(name, version, None)
        return NamedType(receiver.registry._name_of(value) or name, value)
    if name == SHARD and version == 1:
        return NodeType(name, version)  # the outline knows it
    if arrays not in (None, "torch") and name in TENSORS:  # their decomposer may lack its library
        raise DecodeError(f"{arrays} has no sparse, quantized or meta tensors; leave out arrays=")
    is_pickle = name in (PICKLE, PICKLED_ITEM)
    binding = _pickle_binding(name, receiver) if is_pickle else receiver.registry._for_name(name)
    if binding is None:
        return UnusableType(name, version, None)
    if arrays is not None and binding.decomposer.array_kind not in (None, arrays):
        raise DecodeError(f"{arrays} has no counterpart of this {name}; leave out arrays=")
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
    return BoundType(binding, version, message)


def _pickle_binding(name: str, receiver: Receiver) -> Binding:
    if receiver.arrays is not None:
        raise DecodeError("the arrays inside a pickle cannot be converted; leave out arrays=")
    if not receiver.config.allow_pickle:
        raise DecodeError(
            "it is a pickle, which can run code; pass allow_pickle=True if you trust the sender"
        )
    from tensorpost.codecs.pickled import BINDING, ITEM_BINDING

    return BINDING if name == PICKLE else ITEM_BINDING
