"""Servers on loopback that misbehave on purpose."""

import contextlib
import io
import itertools
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import tensorpost as tp


class FaultyProxy:
    """A TCP proxy. Each new connection takes the next fault: None, or (kind, direction, at).

    "cut", "stall" and "flip" strike after `at` bytes "up" or "down"; "slow" pauses `at` seconds
    between pieces; "status" answers with the status `at`.
    """

    def __init__(self, url, faults=()):
        self.upstream = "127.0.0.1", urlsplit(url).port
        self.faults = iter(faults)
        self.connections = 0
        self.moved = {"up": 0, "down": 0}
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"{urlsplit(url).scheme}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.url += urlsplit(url).path
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in (self._listener, *self._sockets):
            _hang_up(sock)
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                self._sockets.append(client)
                arguments = client, next(self.faults, None) or (None, None, None)
                threading.Thread(target=self._attend, args=arguments, daemon=True).start()

    def _attend(self, client, fault):
        with contextlib.suppress(OSError):
            if fault[0] == "status":
                client.recv(65536)
                client.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % fault[2])
            else:
                upstream = socket.create_connection(self.upstream)
                self._sockets.append(upstream)
                arguments = client, upstream, "up", fault
                threading.Thread(target=self._pump, args=arguments, daemon=True).start()
                return self._pump(upstream, client, "down", fault)
        _hang_up(client)

    def _pump(self, source, sink, direction, fault):
        kind, at = (fault[0], fault[2]) if fault[1] == direction else (None, 0)
        passed = 0
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := bytearray(source.recv(4096 if kind == "slow" else 65536)):
                strikes = passed <= at < passed + len(data)
                if kind == "slow":
                    time.sleep(at)
                elif strikes and kind == "flip":
                    data[at - passed] ^= 4
                elif strikes and kind in ("cut", "stall"):
                    self.moved[direction] += at - passed
                    sink.sendall(data[: at - passed])
                    if kind == "stall":
                        return
                    break
                passed += len(data)
                self.moved[direction] += len(data)
                sink.sendall(data)
        _hang_up(source)
        _hang_up(sink)


def _hang_up(sock):
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def always(*fault):
    return itertools.repeat(fault)


@contextlib.contextmanager
def http_server(answer):
    """`answer(request)` gives (status, headers, body), or None if it has answered by itself."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            if reply := answer(self):
                status, headers, body = reply
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    if value is not None:
                        self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = do_CONNECT = respond  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Shelf(tp.Provider, tp.Source):
    """The smallest transport that a user could write. It notes what is asked of it."""

    def __init__(self):
        self.bodies, self.requests, self.finished = {}, [], []

    def offer(self, ref, body, receivers):
        if receivers is not None:
            raise tp.EncodeError("this shelf cannot count receivers")
        self.bodies[ref] = body

    def withdraw(self, ref):
        self.bodies.pop(ref, None)

    def open(self, ref, start, stop):
        if ref not in self.bodies:
            raise tp.ExpiredError("gone")
        self.requests.append((start, stop))
        return io.BytesIO(self.bodies[ref].read(start, stop - start))

    def done(self, ref, receiver_id):
        self.finished.append(receiver_id)

    @property
    def moved(self):
        return sum(stop - start for start, stop in self.requests)
