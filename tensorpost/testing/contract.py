"""The contract of a transport."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from tensorpost.buffers.buffer import buffer_of
from tensorpost.errors import ExpiredError, TensorpostError, show_error
from tensorpost.message.decoder import decode
from tensorpost.message.encoder import encode
from tensorpost.testing.roundtrip import assert_same
from tensorpost.transfer.provider import Provider
from tensorpost.transfer.source import Source

_DATA = np.random.default_rng(0).bytes(300_007)


def assert_transport(provider: Provider, source: Source) -> None:
    """Fail, naming each broken rule, unless `source` serves what `provider` is offered."""
    broken = []
    for rule in _RULES:
        try:
            rule(provider, source)
        except Exception as error:
            broken.append(f"{rule.__doc__} {show_error(error)}")
    if broken:
        raise AssertionError("the transport breaks its contract:\n  " + "\n  ".join(broken))


@contextlib.contextmanager
def _offered(
    provider: Provider, data: bytes = _DATA, receivers: int | None = None
) -> Iterator[str]:
    ref = provider.new_ref()
    provider.offer(ref, buffer_of(data), receivers)
    try:
        yield ref
    finally:
        provider.withdraw(ref)


def _expect(source: Source, ref: str, start: int, stop: int, data: bytes = _DATA) -> None:
    stream = source.open(ref, start, stop)
    buffer, done = memoryview(bytearray(stop - start)), 0
    try:
        while done < len(buffer) and (n := stream.readinto(buffer[done : done + 70_001])):
            done += n
    finally:
        getattr(stream, "close", lambda: None)()
    if buffer[:done] != data[start:stop]:
        raise AssertionError(f"bytes {start} to {stop} came back wrong")


def _expect_gone(source: Source, ref: str) -> None:
    for _ in range(20):  # a server may still be closing the last stream
        try:
            _expect(source, ref, 0, 1)
        except ExpiredError:
            return
        time.sleep(0.05)
    raise AssertionError("it can still be read")


def _ranges(provider: Provider, source: Source) -> None:
    """Any range can be read, again and again, and each reference has its own bytes."""
    size = len(_DATA)
    with _offered(provider) as ref, _offered(provider, b"x") as other:
        for start, stop in [(0, size), (0, 1), (size - 1, size), (65_535, 200_001), (0, size)]:
            _expect(source, ref, start, stop)
        _expect(source, other, 0, 1, b"x")


def _abandoned(provider: Provider, source: Source) -> None:
    """A stream that is closed early does not disturb the next."""
    with _offered(provider) as ref:
        stream = source.open(ref, 0, len(_DATA))
        stream.readinto(memoryview(bytearray(10)))
        getattr(stream, "close", lambda: None)()
        _expect(source, ref, 5, 500)


def _withdrawn(provider: Provider, source: Source) -> None:
    """A withdrawn or unknown reference raises ExpiredError, and withdrawing it is no error."""
    with _offered(provider) as ref:
        provider.withdraw(ref)
        _expect_gone(source, ref)
    _expect_gone(source, provider.new_ref())


def _uncounted(provider: Provider, source: Source) -> None:
    """Without `receivers`, `done` does not end a reference."""
    with _offered(provider) as ref:
        source.done(ref, "a")
        _expect(source, ref, 0, 10)
    source.done(ref, "a")


def _counted(provider: Provider, source: Source) -> None:
    """`receivers` is refused, or the reference ends when that many different ones are done."""
    with contextlib.ExitStack() as stack:
        try:
            ref = stack.enter_context(_offered(provider, receivers=2))
        except TensorpostError:
            return
        source.done(ref, "a")
        source.done(ref, "a")
        _expect(source, ref, 0, 10)
        source.done(ref, "b")
        _expect_gone(source, ref)


def _values(provider: Provider, source: Source) -> None:
    """Several receivers can decode one message at once, eagerly and by rows."""
    grid = np.random.default_rng(0).random((1200, 600))
    value: dict[str, Any] = {"grid": grid, "strided": grid[::7, ::3], "blob": _DATA}
    message = encode(value, provider=provider)
    try:
        with ThreadPoolExecutor(3) as pool:
            for got in pool.map(lambda _: decode(message, source=source), range(3)):
                assert_same(value, got)
        assert_same(grid[700:705], decode(message, source=source, lazy=True)["grid"][700:705])
    finally:
        provider.release(message)


_RULES: list[Callable[[Provider, Source], None]] = [
    _ranges,
    _abandoned,
    _withdrawn,
    _uncounted,
    _counted,
    _values,
]
