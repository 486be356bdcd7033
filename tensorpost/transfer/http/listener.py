"""A listening socket, with a thread for each connection and a bound on their number.

Connections that do no work must not keep out those that would. As the server fills up it stops
keeping connections alive, and when it is full the one that has been stalled longest gives way.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import selectors
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tensorpost.errors import TensorpostError, TransferError, printable, show_error
from tensorpost.transfer.http.request import Activity
from tensorpost.transfer.http.sockets import abort
from tensorpost.transfer.lease import send_outstanding
from tensorpost.transfer.log import log

_STALLED = 1.0  # seconds without progress, after which a connection yields to a newcomer
_TICK = 0.5
_LAST_REPLY = 0.3
_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


@dataclass(eq=False)
class _Client:
    """An accepted connection."""

    sock: socket.socket
    activity: Activity


class Listener:
    """Accepts connections on a thread, calls `serve` for each, and `tick` twice a second."""

    def __init__(
        self,
        host: str,
        port: int,
        tls: ssl.SSLContext | None,
        *,
        max_connections: int,
        timeout: float,
        serve: Callable[[socket.socket, Activity], object],
        tick: Callable[[], None],
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=1024)
        except OSError as error:
            raise TransferError(
                f"cannot listen on {printable(host)}:{port} ({show_error(error)}); "
                "choose another host=, or port=0 for a free port"
            ) from error
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        self._tls, self._max_connections, self._timeout = tls, max_connections, timeout
        self._serve, self._tick = serve, tick
        self._clients: dict[_Client, threading.Thread] = {}
        self._changed = threading.Condition()
        self._wake, self._woken = socket.socketpair()
        self.closed = False
        self._thread = threading.Thread(target=self._listen, name="tensorpost-listen", daemon=True)
        _listeners.add(self)
        self._thread.start()

    def close(self) -> None:
        with self._changed:
            if self.closed:
                return
            self.closed = True
            self._changed.notify_all()
        self._wake.send(b"x")
        self._thread.join()
        with self._changed:
            clients = dict(self._clients)
        # A reply that is going out may tell a peer that its message has arrived, so let it finish.
        for client in clients:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(client.sock, socket.SHUT_RD)  # beneath TLS
        _join(clients.values(), _LAST_REPLY)
        for client in clients:
            abort(client.sock)
        _join(clients.values(), 2)
        self._close_sockets()

    def _close_sockets(self) -> None:
        for sock in (self._socket, self._wake, self._woken):
            sock.close()

    def _listen(self) -> None:
        ticked = time.monotonic()
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            selector.register(self._woken, selectors.EVENT_READ)
            while not self.closed:
                if selector.select(_TICK) and self._make_room():
                    self._accept()
                if time.monotonic() - ticked >= _TICK:
                    ticked = time.monotonic()
                    self._tick()

    def _is_crowded(self) -> bool:
        return len(self._clients) > self._max_connections * 7 / 8

    def _make_room(self) -> bool:
        with self._changed:
            if len(self._clients) >= self._max_connections and not self.closed:
                stalest = min(self._clients, key=lambda client: client.activity.at)
                if time.monotonic() - stalest.activity.at >= _STALLED:
                    abort(stalest.sock)
                    stalest.activity.touch()
                self._changed.wait(0.05)
            return len(self._clients) < self._max_connections and not self.closed

    def _accept(self) -> None:
        try:
            sock, _ = self._socket.accept()
        except OSError as error:  # out of file descriptors, or the client has left
            log().debug("cannot accept a connection: %s", show_error(error))
            time.sleep(0.01)
            return
        client = _Client(sock, Activity(self._is_crowded))
        thread = threading.Thread(
            target=self._attend, args=(client,), name="tensorpost-serve", daemon=True
        )
        with self._changed:
            try:
                thread.start()
            except RuntimeError:  # out of threads, or the interpreter is exiting
                sock.close()
            else:
                self._clients[client] = thread

    def _attend(self, client: _Client) -> None:
        try:
            client.sock.settimeout(self._timeout)
            client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls is not None:
                client.sock = self._tls.wrap_socket(
                    client.sock, True, do_handshake_on_connect=False
                )
                _shake_hands(client.sock)
            self._serve(client.sock, client.activity)
        except (OSError, TensorpostError) as error:
            log().debug("a connection ended: %s", show_error(error))
        except Exception:
            log().exception("a request failed")
        finally:
            client.sock.close()
            with self._changed:
                self._clients.pop(client, None)
                self._changed.notify_all()


def _join(threads: Iterable[threading.Thread], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _shake_hands(sock: ssl.SSLSocket) -> None:
    try:
        sock.do_handshake()
    except ssl.SSLError:
        # Closing on unread data resets the connection, and the client would miss the TLS alert.
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(_STALLED)
        for _ in range(16):
            if not sock.recv(1 << 16):
                break
        raise


@atexit.register
def _close_all() -> None:
    """Close all servers. A thread that is inside torch at exit would abort the process."""
    send_outstanding()  # some may be meant for these servers
    for listener in tuple(_listeners):
        listener.close()


def _leave_to_parent() -> None:
    """Close a forked child's copies of the sockets, so that it does not keep the ports open."""
    for listener in tuple(_listeners):
        listener.closed = True
        listener._changed = threading.Condition()
        listener._close_sockets()
        for client in tuple(listener._clients):
            with contextlib.suppress(OSError):
                os.close(client.sock.detach())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
