import base64
import contextlib
import http.client
import logging
import socket
import threading
import time
from urllib.parse import urlsplit

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import http_server
from tests.support.processes import eventually

DATA = np.arange(50_000)


def test_tokens_let_peers_in_and_reach_no_log_or_error(caplog):
    caplog.set_level(logging.DEBUG)
    with tp.serve(token={"a": "s3cret-a", "b": "s3cret-b"}) as server:
        message = tp.encode(DATA, provider=server, receivers=2)
        for source in (server.url, tp.connect(server.url, token="s3cret-x")):
            with pytest.raises(tp.TransferError, match=r"401.*token=") as caught:
                tp.decode(message, source=source)
            assert "s3cret" not in str(caught.value)
        for token in ("s3cret-a", "s3cret-a", "s3cret-b"):
            assert_same(DATA, tp.decode(message, source=tp.connect(server.url, token=token)))
        server.wait(message)
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    "start",
    [
        lambda: tp.connect("http://user:s3cret@127.0.0.1:1"),
        lambda: tp.connect("http://127.0.0.1:1/?key=s3cret"),
        lambda: tp.connect("127.0.0.1:1/s3cret"),
        lambda: tp.connect("http://127.0.0.1:1", token="s3cret\r\nHost: x"),
        lambda: tp.connect("http://127.0.0.1:1", cafile="ca.pem"),
        lambda: tp.connect("https://127.0.0.1:1", keyfile="key.pem"),
        lambda: tp.serve(token={"a": "s3cret", "b": "s3cret"}),
        lambda: tp.serve(token={1: "s3cret"}),
        lambda: tp.serve(token=""),
        lambda: tp.serve(certfile="missing.pem"),
        lambda: tp.serve(cafile="ca.pem"),
        lambda: tp.serve(spill_dir="missing"),
        lambda: tp.serve(port=70_000),
        lambda: tp.serve(8000),
    ],
)
def test_a_wrong_setting_is_refused_without_showing_secrets(start):
    with pytest.raises(tp.TensorpostError) as caught:
        start()
    assert isinstance(caught.value, ValueError) and "s3cret" not in str(caught.value)


def test_serving_beyond_loopback_needs_a_credential_or_an_opt_in():
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(tp.TensorpostError, match="insecure=True"):
            tp.serve(host)


def test_a_default_server_lets_in_only_those_who_have_its_url(server, caplog):
    caplog.set_level(logging.DEBUG)
    message, (address, _, secret) = tp.encode(DATA, provider=server), server.url.rpartition("/")
    tp.Publisher(server, "policy").publish(DATA)
    server.send(DATA, task_id=1)
    with tp.serve() as other:
        others = other.url.rpartition("/")[2]
    for url in address, f"{address}/{others}", server.url[:-1]:
        for call in (
            lambda url: tp.decode(message, source=url),
            lambda url: tp.Subscriber(url, "policy").pull(),
            lambda url: tp.connect(url).receive(1),
            lambda url: tp.connect(url).send(1, task_id=1),
        ):
            with pytest.raises(tp.TransferError, match=r"401.*server\.url.*insecure=True"):
                call(url)
    assert_same(DATA, tp.connect(server.url + "/").receive(1))
    assert secret[-20:-1] not in caplog.text


def test_the_secret_of_a_url_reaches_no_error(monkeypatch):
    monkeypatch.setattr("tensorpost.transfer.retry._HOPELESS_AFTER", 0.01)
    with tp.serve() as server:
        url, message = server.url, tp.encode(DATA, provider=tp.MemoryProvider())
        for call in (
            lambda: tp.decode(message, source=url),
            lambda: tp.decode(message, source=url.removeprefix("http://")),
            lambda: tp.decode(message, source=tp.Store(url)),
            lambda: tp.encode(DATA, provider=url),
            lambda: tp.load(f"{url}/model.safetensors"),
            lambda: tp.Subscriber(url, "policy").wait(timeout=0.01),
            lambda: tp.Publisher(url, "policy").publish(1),
            lambda: (server.close(), tp.decode(message, source=url)),
        ):
            with pytest.raises(tp.TensorpostError) as caught:
                call()
            assert url[-32:-16] not in str(caught.value)


def test_a_url_has_no_secret_if_peers_have_a_credential_or_need_none(certs):
    mutual = {"certfile": certs["server"], "cafile": certs["ca"]}
    for options in {"token": "t"}, {"insecure": True}, mutual, {"certfile": certs["server"]}:
        with tp.serve(**options) as server:
            assert bool(urlsplit(server.url).path) == (list(options) == ["certfile"])


def test_a_port_that_is_taken(server):
    with pytest.raises(tp.TransferError, match="port=0"):
        tp.serve(port=urlsplit(server.url).port)


def test_mutual_tls_names_the_peer(certs):
    with tp.serve(certfile=certs["server"], cafile=certs["ca"], uploads=True) as server:
        for name, certificate in [("site-1", "client"), ("site-2.test", "dns_client")]:
            tp.connect(server.url, cafile=certs["ca"], certfile=certs[certificate]).send(
                name, task_id=1
            )
            assert server.receive(1, peer=name) == name
        message = tp.encode(DATA, provider=server)
        for options in (
            {"cafile": certs["ca"]},
            {"cafile": certs["other_ca"], "certfile": certs["client"]},
        ):
            with pytest.raises(tp.TransferError, match="TLS"):
                tp.decode(message, source=tp.connect(server.url, **options))
        with pytest.raises(tp.TensorpostError, match="pass peers="):
            server.send(1, task_id=1)


def test_a_token_does_not_follow_a_redirect_to_another_host(server):
    message, seen = tp.encode(DATA, provider=server), []

    def redirect_to(url):
        def answer(request):
            seen.append(request.headers["Authorization"])
            return (
                (307, {"Location": url + request.path}, b"")
                if request.command == "GET"
                else (405, {}, b"")
            )

        return answer

    with http_server(redirect_to(server.url)) as other, http_server(redirect_to(other)) as first:
        assert_same(DATA, tp.decode(message, source=tp.connect(first, token="t")))
    assert seen[:2] == ["Bearer t", None]
    for location, said in [("", "more than 5"), ("file://", "no HTTP URL")]:
        with http_server(redirect_to(location)) as url, pytest.raises(tp.TransferError, match=said):
            tp.decode(message, source=url)


def test_what_a_server_says_reaches_no_terminal_raw(server):
    message = tp.encode(DATA, provider=server)

    def answer(request):
        return (
            403,
            {"Tensorpost-Protocol": 2},
            b"\x1b[2J" + request.headers["Authorization"].encode(),
        )

    with http_server(answer) as url, pytest.raises(tp.TransferError) as caught:
        tp.decode(message, source=tp.connect(url, token="s3cret"))
    assert r"\x1b[2JBearer <token>" in str(caught.value)


@contextlib.contextmanager
def forward_proxy(seen):
    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def answer(request):
        seen.append((request.command, request.headers["Proxy-Authorization"]))
        port = urlsplit(request.path if "//" in request.path else f"//{request.path}").port
        if request.command == "CONNECT":
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                threading.Thread(
                    target=pump, args=(upstream, request.connection), daemon=True
                ).start()
                return pump(request.connection, upstream)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
            upstream.request(
                request.command, request.path.split(str(port), 1)[1], headers=request.headers
            )
            reply = upstream.getresponse()
            return reply.status, {"Content-Range": reply.getheader("Content-Range")}, reply.read()

    with http_server(answer) as url:
        yield url


@pytest.mark.parametrize("tls", [False, True])
def test_proxy_settings_are_honoured(certs, monkeypatch, tls):
    # The only servers that a test may reach are on loopback, which is never proxied.
    monkeypatch.setattr("tensorpost.transfer.http.proxies.is_loopback", lambda host: False)
    seen, variable = [], "HTTPS_PROXY" if tls else "HTTP_PROXY"
    with (
        tp.serve(certfile=certs["server"] if tls else None) as server,
        forward_proxy(seen) as proxy,
    ):
        message = tp.encode(DATA, provider=server)

        def fetch():
            with tp.connect(server.url, cafile=certs["ca"] if tls else None) as link:
                assert_same(DATA, tp.decode(message, source=link))

        monkeypatch.setenv(variable, proxy.replace("//", "//me:p%40ss@"))
        fetch()
        assert seen[0] == (
            "CONNECT" if tls else "GET",
            "Basic " + base64.b64encode(b"me:p@ss").decode(),
        )
        monkeypatch.setenv(variable, "socks5://127.0.0.1:1")
        with pytest.raises(tp.TransferError, match="NO_PROXY"):
            fetch()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        fetch()


def test_stalled_clients_cannot_starve_the_others():
    big = np.zeros(4_000_000)
    with tp.serve(max_connections=4, timeout=200) as server, contextlib.ExitStack() as stack:
        message = tp.encode(big, provider=server)
        ref = tp.inspect(message)["references"][0]["id"]
        for request in (
            b"",
            b"GET /",
            f"GET {urlsplit(server.url).path}/{ref} HTTP/1.1\r\n\r\n".encode(),
        ) * 2:
            address = "127.0.0.1", urlsplit(server.url).port
            stack.enter_context(socket.create_connection(address)).sendall(request)
        eventually(lambda: len(server._listener._clients) == 4)
        assert_same(big, tp.decode(message, source=server.url))
        assert len(server._listener._clients) <= 4


def test_a_stalled_receiver_gets_nothing_that_is_written_after_the_release(server):
    array, received = np.zeros(32 << 20, np.uint8), bytearray()
    message, url = tp.encode(array, provider=server), urlsplit(server.url)
    ref = tp.inspect(message)["references"][0]["id"]
    with socket.create_connection(("127.0.0.1", url.port), timeout=20) as sock:
        sock.sendall(f"GET {url.path}/{ref} HTTP/1.1\r\n\r\n".encode())
        held = server._held[ref]
        eventually(lambda: held.sent and time.monotonic() - held.active_at > 0.2)
        server.release(message)
        array[:] = 255
        with contextlib.suppress(ConnectionError):
            while data := sock.recv(1 << 20):
                received += data
    assert b"\xff" not in received


def ask(server, request):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=20) as sock:
        sock.sendall(request)
        reply = http.client.HTTPResponse(sock, method=request.split()[0].decode())
        reply.begin()
        return reply.status, reply.read()


@pytest.mark.parametrize(
    ("line", "header", "status", "size"),
    [
        ("GET /{ref}", "", 200, 400_000),
        ("HEAD /{ref}", "", 200, 0),
        ("GET /{ref}", "Range: bytes=-10", 206, 10),
        ("GET /{ref}", "Range: bytes=399990-", 206, 10),
        ("GET /{ref}", "Range: bytes=399990-999999", 206, 10),
        ("GET /{ref}", "Range: bytes=0-1,5-6", 200, 400_000),
        ("GET /{ref}", "Range: bytes=400000-", 416, None),
        ("GET /../{ref}", "", 404, None),
        ("GET /" + "0" * 32, "", 410, None),
        ("GET /?" + "a=1&" * 99, "", 400, None),
        ("PATCH /{ref}", "", 501, None),
        ("POST /{ref}/done", "", 400, None),
        ("POST /{ref}/done", "Transfer-Encoding: chunked", 411, None),
        ("POST /{ref}/done", "Content-Length: -1", 400, None),
        ("POST /uploads/{ref}?size=1&receivers=0", "", 403, None),
        ("PUT /uploads/{ref}?offset=0", "", 409, None),
        ("DELETE /uploads/{ref}", "", 204, None),
        ("PUT /inbox/{ref}?task=1", "Content-Length: 999999999999", 413, None),
        ("PUT /inbox/{ref}?task=1", "", 409, None),
        ("PUT /inbox/{ref}", "", 400, None),
        ("POST /outbox/{ref}?state=lost", "", 400, None),
    ],
)
def test_raw_requests(server, line, header, status, size):
    message = tp.encode(DATA, provider=server)
    line = line.format(ref=tp.inspect(message)["references"][0]["id"])
    line = line.replace(" ", f" {urlsplit(server.url).path}", 1)
    got, body = ask(server, f"{line} HTTP/1.1\r\n{header}\r\n\r\n".encode())
    assert got == status and size in (None, len(body))
    assert_same(DATA, tp.decode(message, source=server.url))


def test_a_request_with_no_version_is_refused(server, caplog):
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as sock:
        sock.sendall(b"GET /\r\n\r\n")
        assert sock.makefile("rb").read() == b"use HTTP/1.1"
    assert not caplog.text
