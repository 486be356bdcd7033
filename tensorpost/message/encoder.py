"""`encode` and `encode_frames`."""

from __future__ import annotations

import sys

from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.engine import (
    DEFAULT_ENCODE,
    EncodeConfig,
    EncodeOptions,
    Layout,
    WriteContainer,
    lists_options,
    write,
)
from tensorpost.options import Unpack


class InBytes(WriteContainer[bytes]):
    """The container of a message that is one `bytes` object."""

    is_in_memory = True

    def store(self, layout: Layout) -> bytes:
        return layout.to_bytes()


class InFrames(WriteContainer[list[Bytes]]):
    """The container of a message that is a list of buffers."""

    is_in_memory = True

    def __init__(self, snapshot: bool) -> None:
        self._snapshot = snapshot

    def store(self, layout: Layout) -> list[Bytes]:
        if layout.table.attached_size() < SMALL:
            return [layout.to_bytes()]
        pieces = layout.pieces(whole_arrays=True, snapshot=self._snapshot)
        if sys.modules.get("torch"):
            from tensorpost.message.pinning import pinned

            pieces = map(pinned, pieces)
        return [piece.toreadonly() if isinstance(piece, memoryview) else piece for piece in pieces]


IN_BYTES, _IN_VIEWS = InBytes(), InFrames(False)


@lists_options(EncodeOptions)
def encode(obj: object, **options: Unpack[EncodeOptions]) -> bytes:
    """Turn `obj` into a message. With a `provider`, large arrays are left with it.

    Example: `message = encode({"step": 7, "weights": model.state_dict()})`

    Args:
        obj: Any value whose types are built in or registered.
        **options: See `EncodeOptions`.

    Raises:
        EncodeError: a part of `obj` cannot travel faithfully. The error gives its path.
        TransferError: the provider did not take the arrays.
    """
    return write(obj, EncodeConfig.of(options) if options else DEFAULT_ENCODE, IN_BYTES)


def encode_with(obj: object, config: EncodeConfig) -> bytes:
    """Do what `encode` does, for a caller that has checked its options."""
    return write(obj, config, IN_BYTES)


@lists_options(EncodeOptions)
def encode_frames(obj: object, **options: Unpack[EncodeOptions]) -> list[Bytes]:
    """Return the message of `encode` as a list of buffers, with no copy of the arrays.

    Without `snapshot`, the buffers are views of the arrays' memory, which must not change while
    they are in use. Until they are dropped, a tensor's storage cannot be resized. `decode` takes
    the list, or the buffers joined.

    Example: `socket.send_multipart(encode_frames(state), copy=False)`
    """
    config = EncodeConfig.of(options) if options else DEFAULT_ENCODE
    return write(obj, config, InFrames(True) if config.snapshot else _IN_VIEWS)
