"""Checks on the arguments of the mailbox's calls, made before they wait or send."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorpost.engine.reading.receiver import receiver_options
from tensorpost.errors import UsageError, printable
from tensorpost.options import (
    DEFAULT_TIMEOUT,
    Flag,
    Progress,
    TrustOptions,
    UnknownOptionError,
    encode_options,
)
from tensorpost.wire.limits import Limits

_LONGEST_WAIT = 2_000_000  # sockets and locks overflow on longer ones


class StreamerOptions(TrustOptions, total=False):
    """The options of `encode` and `decode` that do not depend on where an array is in a value."""

    inline_limit: int
    chunk_size: int | None
    snapshot: bool
    shared: bool
    split: int | None
    compress: bool
    dtype: Any
    quantize: int | None
    limits: Limits | None
    lazy: bool
    copy: bool
    device: Any
    progress: Progress
    cancel: Flag | None


def check_wait(name: str, value: object) -> None:
    """Unlike a transfer's timeout, a wait for mail may be 0."""
    if not isinstance(value, (int, float)) or not 0 <= value <= _LONGEST_WAIT:
        raise UsageError(
            f"{name} must be a number of seconds from 0 to {_LONGEST_WAIT:,}, "
            f"not {printable(repr(value))}"
        )


def for_encode(options: Mapping[str, Any], *fixed: str) -> dict[str, Any]:
    """A `send`'s options, checked. `fixed` are those that it sets itself."""
    _refuse(options, "provider", *fixed)
    encode_options(options)
    return dict(options)


def for_decode(options: Mapping[str, Any], timeout: float) -> dict[str, Any]:
    """A `receive`'s options, checked. With `timeout=0`, the download has the usual timeout."""
    check_wait("timeout", timeout)
    _refuse(options, "source")
    receiver_options(options)
    return {**options, "timeout": timeout or DEFAULT_TIMEOUT}


def _refuse(options: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if name in options:
            raise UnknownOptionError(f"the mailbox sets {name}= itself; leave it out")
