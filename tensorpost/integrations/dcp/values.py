"""The values that are no tensors. Each is stored as a message of its own, where torch pickles."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import tensorpost as tp

_SHARD = "tensorpost.shard"


@dataclass(frozen=True)
class Types:
    """The types that a checkpoint may hold, with the calls that encode and decode them."""

    registry: tp.Registry | None = None
    allow_pickle: bool = False

    def __post_init__(self) -> None:
        tp.encode(None, registry=self.registry, allow_pickle=self.allow_pickle)  # checks them

    def __reduce__(self) -> tuple[type[Types], tuple[tp.Registry, bool]]:
        """`async_save` may pickle this for a process in which nothing has been registered."""
        registry = tp.default_registry if self.registry is None else self.registry
        return Types, (registry, self.allow_pickle)

    def encode(self, value: object, name: str | None = None) -> bytes:
        """Encode the value that has this name in the flattened state, or else its layout."""
        with _naming(name):
            message = tp.encode(value, registry=self.registry, allow_pickle=self.allow_pickle)
            if _SHARD.encode() in message and _SHARD in tp.inspect(message)["types"]:
                raise tp.EncodeError(
                    "only one rank's part of its shards would be saved; "
                    "use DTensors, and hold them in dicts and lists"
                )
        return message

    def decode(self, message: bytes, name: str | None = None) -> object:
        """Decode what `encode` gave."""
        with _naming(name):
            return tp.decode(message, registry=self.registry, allow_pickle=self.allow_pickle)


@contextlib.contextmanager
def _naming(name: str | None) -> Iterator[None]:
    """Say in an error which part of the state dict it is about."""
    try:
        yield
    except tp.TensorpostError as error:
        error.args = (f"in the state dict's {'keys' if name is None else repr(name)}: {error}",)
        raise
