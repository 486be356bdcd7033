"""Many peers, and peers that hang up, freeze or die. The long timeouts here must never run out."""

import contextlib
import http.client
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.mailbox.inbox import Envelope, Inbox
from tensorpost.mailbox.outbox import Outbox
from tensorpost.testing import assert_same
from tests.support.network import FaultyProxy, always
from tests.support.processes import eventually

LARGE = np.ones(4_000_000)
LONG = 600


def raw(server, line, headers="", body=b""):
    sock = socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=20)
    line = line.replace(" ", f" {urlsplit(server.url).path}", 1)
    sock.sendall(f"{line} HTTP/1.1\r\n{headers}\r\n".encode() + body)
    return sock


def status(sock):
    with contextlib.closing(http.client.HTTPResponse(sock)) as response:
        response.begin()
        return response.status


def test_more_peers_may_wait_than_there_are_connections():
    tokens = {str(n): f"token-{n}" for n in range(24)}
    with tp.serve(token=tokens, uploads=True, max_connections=4) as server:
        sites = [tp.connect(server.url, token=token) for token in tokens.values()]
        with ThreadPoolExecutor(len(sites)) as pool:
            waiting = [pool.submit(site.receive, "later", timeout=60) for site in sites]
            eventually(lambda: not server._routes.waiting_slots._value)
            with raw(
                server, "GET /outbox?task=1&wait_ms=9000", "Authorization: Bearer token-0\r\n"
            ) as extra:
                assert status(extra) == 204
            tp.connect(server.url, token="token-0", timeout=5).send(LARGE[:100_000], task_id=1)
            server.send("go", task_id="later")
            assert {future.result() for future in waiting} == {"go"}


def test_a_sender_hears_of_its_message_though_the_server_closes_at_once():
    for _ in range(30):
        with ThreadPoolExecutor() as pool, tp.serve(uploads=True) as server:
            sent = pool.submit(tp.connect(server.url, timeout=2).send, 1, task_id=1)
            server.receive(1)
        assert sent.exception() is None


def test_a_poll_that_is_hung_up_on_frees_its_connection(server):
    with raw(server, "GET /outbox?task=1&wait_ms=10000"):
        eventually(lambda: server._listener._clients)
    eventually(lambda: not server._listener._clients, 5)


def test_a_cancelled_download_frees_the_sender():
    cancel = threading.Event()
    with (
        tp.serve(timeout=LONG) as server,
        FaultyProxy(server.url, [("slow", "down", 0.01)]) as slow,
    ):
        delivery = server.send(LARGE, task_id=1)
        with pytest.raises(tp.TransferCancelledError):
            tp.connect(slow.url).receive(1, cancel=cancel, progress=lambda *_: cancel.set())
        assert "cancelled" in str(delivery.wait(timeout=LONG)["anonymous"])


def test_ctrl_c_in_a_receive_is_reported(server):
    def press(*_):
        raise KeyboardInterrupt

    delivery = server.send(LARGE, task_id=1)
    with pytest.raises(KeyboardInterrupt):
        tp.connect(server.url).receive(1, progress=press)
    assert delivery.state() == {"anonymous": "failed"}


def test_a_reader_that_freezes_or_hangs_up_blocks_nobody():
    with tp.serve(timeout=LONG) as server:
        delivery = server.send(LARGE, task_id=1)
        (ref,) = server._held
        with raw(server, f"GET /{ref}") as frozen:
            frozen.recv(1)
            assert isinstance(delivery.wait(timeout=0.3)["anonymous"], tp.TransferTimeoutError)
            with contextlib.suppress(OSError):  # the server may have hung up first
                frozen.shutdown(socket.SHUT_WR)
            eventually(lambda: not server._listener._clients)


def test_an_upload_notices_a_server_that_closes_without_reading():
    def serve_badly(listener):
        with listener, listener.accept()[0] as sock:
            sock.recv(65536)
            sock.sendall(b"HTTP/1.1 204 OK\r\nTensorpost-Offset: 0\r\n\r\n")
            sock.recv(1)
            sock.shutdown(socket.SHUT_WR)
            listener.close()
            with tp.serve(port=port, uploads=True, insecure=True) as restarted:
                return restarted.receive(1)

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    site = tp.connect(f"http://127.0.0.1:{port}", timeout=LONG)
    site._client.request_size = 64 << 20  # more than the sockets' buffers hold
    with ThreadPoolExecutor() as pool:
        received = pool.submit(serve_badly, listener)
        site.send(LARGE, task_id=1)
        assert_same(LARGE, received.result())


@pytest.mark.parametrize("fault", [OSError, KeyboardInterrupt])
def test_a_failed_upload_gives_its_quota_back_at_once(fault):
    size, reads = 3 << 20, []

    def read(offset, n):
        reads.append(n)
        if sum(reads) > size + (1 << 20):
            raise fault
        return bytes(n)

    with tp.serve(uploads=True, upload_quota=4 << 20) as server:
        with pytest.raises((tp.EncodeError, KeyboardInterrupt)):
            tp.connect(server.url).send(tp.Buffer(size, read), task_id=1)
        assert server._routes.uploads._quota.has_room(4 << 20)


@pytest.mark.parametrize("killed", ["a", "b"])
def test_a_killed_senders_upload_gives_way(killed):
    with tp.serve(token={"a": "a", "b": "b"}, uploads=True, upload_quota=4 << 20) as server:
        path, token = f"/uploads/{'c' * 32}", f"Authorization: Bearer {killed}\r\n"
        with raw(server, f"POST {path}?size={3 << 20}&receivers=1", token) as sock:
            assert status(sock) == 204
        raw(server, f"PUT {path}?offset=0", f"{token}Content-Length: 999999\r\n", b"x").close()
        eventually(lambda: server._routes.uploads._uploads["c" * 32].broken_off)
        tp.connect(server.url, token="a").send(bytes(3 << 20), task_id=1)
        assert len(server.receive(1)) == 3 << 20


def test_a_slow_upload_for_the_task_extends_the_wait(server):
    value = np.arange(200_000)
    with FaultyProxy(server.url, always("slow", "up", 0.005)) as slow, ThreadPoolExecutor() as pool:
        pool.submit(tp.connect(slow.url).send, value, task_id=1)
        eventually(lambda: slow.moved["up"])
        assert_same(value, server.receive(1, timeout=1.5))


def test_only_messages_older_than_the_ttl_are_dropped():
    inbox, old, new = Inbox(), Envelope("t", "a", b""), Envelope("t", "a", b"")
    inbox.post(old, "1"), inbox.post(new, "2")
    old.posted_at -= 100
    assert inbox.take_older(50) == [old] and inbox.take_all("t") == [new]


def drain_inbox(n, peers):
    inbox = Inbox()
    for i in range(n):
        inbox.post(Envelope("t", str(i % peers), b""), str(i))
    assert all(inbox.take("t", lambda: 0, None) for _ in range(n))


def drain_outbox(n, peers):
    outbox, message = Outbox(tp.MemoryProvider()), tp.encode(1)
    names = [str(i) for i in range(peers)]
    for i in range(n // peers):
        outbox.post(i, names, message)
    for i in reversed(range(n // peers)):
        for name in names:
            outbox.report(outbox.peek(name, str(i), "", (), 0).id, name, "", "done", "")


@pytest.mark.parametrize("drain", [drain_inbox, drain_outbox])
@pytest.mark.parametrize("many_peers", [False, True])
def test_draining_takes_a_linear_number_of_steps(drain, many_peers):
    def steps(n):
        events, before = [], sys.getprofile()
        sys.setprofile(lambda *_: events.append(None))
        try:
            drain(n, n if many_peers else 1)
        finally:
            sys.setprofile(before)
        return len(events)

    assert steps(1000) < 12 * steps(100)
