"""Encode objects that hold tensors, and decode them again: fast, verified and safe."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tensorpost import codecs as _codecs  # noqa: F401 - announces the built-in decomposers
from tensorpost.buffers.buffer import Buffer
from tensorpost.errors import (
    BaseMismatchError,
    ConflictError,
    CorruptError,
    DecodeError,
    EncodeError,
    ExpiredError,
    ForbiddenError,
    LimitError,
    MismatchWarning,
    MissingExtraError,
    TensorpostError,
    TransferCancelledError,
    TransferError,
    TransferTimeoutError,
    UnknownTypeError,
    UsageError,
)
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.registry import Registry, default_registry, register
from tensorpost.storage import locations as _locations  # noqa: F401 - lets source= be a URL
from tensorpost.transfer.source import Source

if TYPE_CHECKING:
    from tensorpost.arrays.backend import ArrayBackend
    from tensorpost.arrays.deferred import Deferred
    from tensorpost.arrays.lazy import Lazy
    from tensorpost.arrays.shards import Shard
    from tensorpost.checkpoint.loading import load
    from tensorpost.checkpoint.runs import Checkpoints
    from tensorpost.checkpoint.saving import save, save_in_background
    from tensorpost.codecs.presets import preset
    from tensorpost.engine.options import DecodeOptions, EncodeOptions
    from tensorpost.engine.reading.fetching import fetch, iter_fetch
    from tensorpost.engine.writing.hashing import digest
    from tensorpost.mailbox.connection import Connection, connect
    from tensorpost.mailbox.outbox import Delivery
    from tensorpost.mailbox.server import Server, serve
    from tensorpost.mailbox.streamer import Streamer
    from tensorpost.message.asynchronous import decode_async, encode_async, read_async, write_async
    from tensorpost.message.decoder import decode, decode_shards
    from tensorpost.message.deltas import DeltaEncoder
    from tensorpost.message.encoder import encode, encode_frames
    from tensorpost.message.inspector import inspect
    from tensorpost.message.streams import read, write
    from tensorpost.storage.store import Store
    from tensorpost.transfer.memory import MemoryProvider
    from tensorpost.transfer.provider import Provider
    from tensorpost.transfer.spool import SpillPolicy
    from tensorpost.versions.publisher import Publisher
    from tensorpost.versions.subscriber import Subscriber
    from tensorpost.wire.limits import Limits

__version__ = "0.3.0"

__all__ = [
    "ArrayBackend",
    "BaseMismatchError",
    "Buffer",
    "Checkpoints",
    "ConflictError",
    "Connection",
    "CorruptError",
    "DecodeError",
    "DecodeOptions",
    "Decomposer",
    "Deferred",
    "Delivery",
    "DeltaEncoder",
    "EncodeError",
    "EncodeOptions",
    "ExpiredError",
    "ForbiddenError",
    "Lazy",
    "LimitError",
    "Limits",
    "MemoryProvider",
    "MismatchWarning",
    "MissingExtraError",
    "Provider",
    "Publisher",
    "Registry",
    "Server",
    "Shard",
    "Source",
    "SpillPolicy",
    "Store",
    "Streamer",
    "Subscriber",
    "TensorpostError",
    "TransferCancelledError",
    "TransferError",
    "TransferTimeoutError",
    "UnknownTypeError",
    "UsageError",
    "connect",
    "decode",
    "decode_async",
    "decode_shards",
    "default_registry",
    "digest",
    "encode",
    "encode_async",
    "encode_frames",
    "fetch",
    "inspect",
    "iter_fetch",
    "load",
    "preset",
    "read",
    "read_async",
    "register",
    "save",
    "save_in_background",
    "serve",
    "write",
    "write_async",
]

# Imported on first use, so that `import tensorpost` is quick and loads no network library.
_HOMES = {
    "encode": "message.encoder",
    "encode_frames": "message.encoder",
    "decode": "message.decoder",
    "decode_shards": "message.decoder",
    "DecodeOptions": "engine.options",
    "EncodeOptions": "engine.options",
    "Limits": "wire.limits",
    "ArrayBackend": "arrays.backend",
    "Lazy": "arrays.lazy",
    "Shard": "arrays.shards",
    "Deferred": "arrays.deferred",
    "preset": "codecs.presets",
    "Checkpoints": "checkpoint.runs",
    "Provider": "transfer.provider",
    "SpillPolicy": "transfer.spool",
    "decode_async": "message.asynchronous",
    "encode_async": "message.asynchronous",
    "read_async": "message.asynchronous",
    "write_async": "message.asynchronous",
    "DeltaEncoder": "message.deltas",
    "inspect": "message.inspector",
    "fetch": "engine.reading.fetching",
    "iter_fetch": "engine.reading.fetching",
    "MemoryProvider": "transfer.memory",
    "Store": "storage.store",
    "save": "checkpoint.saving",
    "save_in_background": "checkpoint.saving",
    "load": "checkpoint.loading",
    "read": "message.streams",
    "write": "message.streams",
    "Connection": "mailbox.connection",
    "connect": "mailbox.connection",
    "Delivery": "mailbox.outbox",
    "Server": "mailbox.server",
    "serve": "mailbox.server",
    "Streamer": "mailbox.streamer",
    "Publisher": "versions.publisher",
    "Subscriber": "versions.subscriber",
    "digest": "engine.writing.hashing",
}
_FOR_PICKLES = {"dumps": "encode", "loads": "decode", "dump": "write"}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # type checkers would take every misspelt name for one of these

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return importlib.import_module(f"{__name__}.testing")
        if name not in _HOMES:
            hint = f"; use {__name__}.{_FOR_PICKLES[name]}" if name in _FOR_PICKLES else ""
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")
        importlib.import_module(f"{__name__}.encodings")  # whatever reads a table needs them known
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
