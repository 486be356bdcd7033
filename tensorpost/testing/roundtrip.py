"""`assert_roundtrip` and `assert_same`."""

from __future__ import annotations

from typing import Any

from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode, encode_frames
from tensorpost.registry.registry import Registry
from tensorpost.testing.compare import differences
from tensorpost.transfer.memory import MemoryProvider


def assert_same(sent: object, got: object, *, ties: bool = False, shared: bool = False) -> None:
    """Fail unless `got` has the types, dtypes, shapes and bits of `sent`. Either may have cycles.

    Args:
        sent: The original.
        got: Its copy.
        ties: Also require that arrays are tied (the same view of the same memory) in `got` exactly
            where they are in `sent`.
        shared: Also require that, and that a mutable container, an array or an instance is met
            twice in `got` exactly where it is in `sent`, and that tensors have their attributes.

    Raises:
        AssertionError: With the path of the first difference.
    """
    for difference in differences(sent, got, ties=ties, shared=shared):
        raise AssertionError(difference)


def assert_roundtrip(
    value: object,
    *,
    registry: Registry | None = None,
    allow_pickle: bool = False,
    ties: bool = False,
    shared: bool = False,
) -> None:
    """Fail unless `value` comes back the same attached, by reference, and in frames.

    Args:
        value: What to send.
        registry: The registry of both sides.
        allow_pickle: Let what has no decomposer travel as a pickle.
        ties: Check ties too, as `assert_same` does.
        shared: Check ties and sharing too, as `assert_same` does.

    Raises:
        AssertionError: With the path of the first difference, and the way that it was sent.
    """
    options: dict[str, Any] = {"registry": registry, "allow_pickle": allow_pickle}
    provider = MemoryProvider()
    attached = encode(value, **options)
    odd_chunks = len(attached) // 7 % 100_003 + 13  # so that borders fall inside elements
    referenced = encode(value, provider=provider, inline_limit=0, chunk_size=odd_chunks, **options)
    frames = encode_frames(value, **options)
    messages = {"attached": attached, "by reference": referenced, "in frames": frames}
    try:
        for way, message in messages.items():
            got = decode(message, source=provider, **options)
            for difference in differences(value, got, ties=ties, shared=shared):
                raise AssertionError(f"{difference} (sent {way})")
    finally:
        provider.release(referenced)
