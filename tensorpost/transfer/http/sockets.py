"""Socket operations that never leave one end waiting for another that has gone.

A peer that closes in the ordinary way while its window is full leaves the sender blocked until its
timeout. So we reset the connections that we abandon, and a blocked sender looks for a hang-up.
"""

from __future__ import annotations

import contextlib
import ipaddress
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable

from tensorpost.buffers.memory import Bytes

HANG_UP_CHECK = 0.25  # seconds between two looks at a connection that is waiting

_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
# `poll` needs no descriptor of its own, and unlike `select` it takes those above 1023.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def is_loopback(host: str) -> bool:
    """Tell whether a name or an address can only mean this machine."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def abort(sock: socket.socket) -> None:
    """Wake the thread that uses `sock`, and make its `close` reset the connection."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
    with contextlib.suppress(OSError):
        socket.socket.shutdown(sock, socket.SHUT_RDWR)  # beneath TLS, which is not thread-safe


def has_hung_up(sock: socket.socket) -> bool:
    """Tell whether the connection has ended. This neither blocks nor consumes anything."""
    try:
        with _Selector() as selector:
            selector.register(sock, selectors.EVENT_READ)
            return bool(selector.select(0)) and not socket.socket.recv(sock, 1, socket.MSG_PEEK)
    except (OSError, ValueError):
        return True


def send_all(
    sock: socket.socket, pieces: Iterable[Bytes], moved: Callable[[], object] = lambda: None
) -> None:
    """Send every piece. The socket's timeout counts idle time, where `sendall` counts it all."""
    timeout = sock.gettimeout()
    assert timeout is not None
    sock.settimeout(min(timeout, HANG_UP_CHECK))
    try:
        for piece in pieces:
            view, idle_since = memoryview(piece), time.monotonic()
            while len(view):
                try:
                    view = view[sock.send(view) :]
                except TimeoutError:
                    if has_hung_up(sock):
                        raise BrokenPipeError("the other side hung up") from None
                    if time.monotonic() - idle_since >= timeout:
                        raise
                else:
                    idle_since = time.monotonic()
                    moved()
    finally:
        sock.settimeout(timeout)
