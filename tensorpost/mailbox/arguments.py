"""Checks on the arguments of the mailbox's calls, made before they wait."""

from __future__ import annotations

from collections.abc import Mapping

from tensorpost.engine import DecodeConfig, ReceiveOptions
from tensorpost.errors import UsageError, printable
from tensorpost.options import DEFAULT_TIMEOUT

_LONGEST_WAIT = 2_000_000  # sockets and locks overflow on longer ones


def check_wait(name: str, value: object) -> None:
    """Check a wait for mail, which may be 0, unlike the timeout of a transfer."""
    if not isinstance(value, (int, float)) or not 0 <= value <= _LONGEST_WAIT:
        raise UsageError(
            f"{name} must be a number of seconds from 0 to {_LONGEST_WAIT:,}, "
            f"not {printable(repr(value))}"
        )


def receiving_config(options: Mapping[str, object], timeout: float, call: str) -> DecodeConfig:
    """Check the options of a `receive`. With `timeout=0`, the download has the usual timeout."""
    check_wait("timeout", timeout)
    config = DecodeConfig.of(options, ReceiveOptions, call)
    return config.replace(timeout=timeout or DEFAULT_TIMEOUT)
