"""`encode` and `encode_frames`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.memory import Bytes
from tensorpost.engine.writing.layout import to_bytes, to_pieces
from tensorpost.engine.writing.prepare import prepare
from tensorpost.options import ENCODE_DEFAULTS, EncodeOptions, Unpack, encode_options, lists_options
from tensorpost.transfer.provider import offer_all


@lists_options(EncodeOptions)
def encode(obj: Any, **options: Unpack[EncodeOptions]) -> bytes:
    """Turn `obj` into a message. With a `provider`, large arrays are left with it.

    Example: `message = encode({"step": 7, "weights": model.state_dict()})`

    Args:
        obj: Any value whose types are built in or registered.
        **options: See `EncodeOptions`.

    Raises:
        EncodeError: a part of `obj` cannot travel faithfully. The error gives its path.
        TransferError: the provider did not take the arrays.
    """
    checked = encode_options(options) if options else ENCODE_DEFAULTS
    layout, offers = prepare(obj, checked)
    message = to_bytes(layout)
    if offers:
        offer(offers, checked)
    return message


@lists_options(EncodeOptions)
def encode_frames(obj: Any, **options: Unpack[EncodeOptions]) -> list[Bytes]:
    """The message of `encode` as a list of buffers, with no copy of the arrays.

    Without `snapshot`, the buffers are views of the arrays' memory, which must not be changed,
    resized or freed while they are in use. `decode` takes the list, or the buffers joined.

    Example: `socket.send_multipart(encode_frames(state), copy=False)`
    """
    checked = encode_options(options)
    layout, offers = prepare(obj, checked)
    pieces = to_pieces(layout, whole_arrays=True, snapshot=checked["snapshot"])
    frames = [piece.toreadonly() if isinstance(piece, memoryview) else piece for piece in pieces]
    offer(offers, checked)
    return frames


def offer(bodies: Mapping[str, Buffer], options: Any) -> None:
    """Leave the bodies that `prepare` gave with the provider of these options."""
    if bodies:
        offer_all(options["provider"], bodies, options["receivers"])
