"""When to try again, and when to give up."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from tensorpost.errors import (
    ForbiddenError,
    TensorpostError,
    TransferError,
    TransferTimeoutError,
    show_error,
)
from tensorpost.transfer.log import log

T = TypeVar("T")

COURTESY_TIMEOUT = 3.0  # for a request that the caller's result does not depend on
_HOPELESS_AFTER = 2.0  # seconds, for faults that seldom pass
_LONGEST_PAUSE = 1.0


class BusyError(ConnectionError):
    """The other side asked us to come back later."""

    def __init__(self, text: str, retry_after: float = 0) -> None:
        super().__init__(text)
        self.retry_after = retry_after


def _may_pass(error: Exception, awaits_server: bool) -> bool:
    if isinstance(error, ConnectionRefusedError):
        return awaits_server  # a server that has died has taken its references with it
    lasting = (PermissionError, FileNotFoundError, IsADirectoryError, NotADirectoryError)
    unknown_host = type(error).__name__ == "gaierror"
    return isinstance(error, OSError) and not isinstance(error, lasting) and not unknown_host


class Retry:
    """Backoff for one request. Its clock starts at a failure and stops at progress."""

    def __init__(
        self,
        what: str,
        timeout: float,
        sleep: Callable[[float], object] = time.sleep,
        *,
        awaits_server: bool = False,
    ):
        self._awaits_server = awaits_server
        self._what, self._timeout, self._sleep = what, timeout, sleep
        self.progressed()

    def progressed(self) -> None:
        self._failing_since = time.monotonic()
        self.failures = 0

    def pause(self, error: Exception) -> None:
        """Wait before the next try, or raise."""
        if isinstance(error, TensorpostError):
            raise error
        now = time.monotonic()
        if not self.failures and not isinstance(error, TimeoutError):  # that one has waited already
            self._failing_since = now
        patience = (
            self._timeout
            if _may_pass(error, self._awaits_server)
            else min(self._timeout, _HOPELESS_AFTER)
        )
        left = self._failing_since + patience - now
        if left <= 0:
            advice = (
                "check your credentials and access"
                if isinstance(error, PermissionError)
                else "check that the other side is running, and the URL's scheme, host and port"
            )
            kind = ForbiddenError if isinstance(error, PermissionError) else TransferError
            raise (TransferTimeoutError if _may_pass(error, self._awaits_server) else kind)(
                f"{self._what} failed after {self.failures + 1} tries: {show_error(error)}; "
                + advice
            ) from error
        log().debug("%s: trying again after %s", self._what, show_error(error))
        # The first try comes at once: a kept-alive connection may simply have been closed.
        backoff = min(0.02 * 2 ** min(self.failures, 10), _LONGEST_PAUSE) if self.failures else 0
        jitter = 0.75 + hash(now) % 100 / 200  # receivers that failed together return apart
        self.failures += 1
        self._sleep(min(left, max(backoff * jitter, getattr(error, "retry_after", 0))))

    def call(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                return attempt()
            except Exception as error:
                self.pause(error)
