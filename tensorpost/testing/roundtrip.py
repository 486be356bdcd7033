"""`assert_roundtrip` and `assert_same`."""

from __future__ import annotations

from typing import Any

from tensorpost.decoder import decode
from tensorpost.encoder import encode, encode_frames
from tensorpost.registry.registry import Registry
from tensorpost.testing.compare import differences
from tensorpost.transfer.memory import MemoryProvider


def assert_same(sent: Any, got: Any) -> None:
    """Fail, with the path, unless `got` has the types, dtypes, shapes and bits of `sent`."""
    for difference in differences(sent, got):
        raise AssertionError(difference)


def assert_roundtrip(
    value: Any, *, registry: Registry | None = None, allow_pickle: bool = False
) -> None:
    """Fail unless `value` comes back the same attached, by reference, and in frames."""
    options: dict[str, Any] = {"registry": registry, "allow_pickle": allow_pickle}
    provider = MemoryProvider()
    attached = encode(value, **options)
    odd_chunks = len(attached) // 7 % 100_003 + 13  # so that borders fall inside elements
    messages = {
        "attached": attached,
        "by reference": encode(
            value, provider=provider, inline_limit=0, chunk_size=odd_chunks, **options
        ),
        "in frames": encode_frames(value, **options),
    }
    try:
        for way, message in messages.items():
            for difference in differences(value, decode(message, source=provider, **options)):
                raise AssertionError(f"{difference} (sent {way})")
    finally:
        provider.release(messages["by reference"])
