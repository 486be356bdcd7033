"""Answers that HTTP allows and our own server never gives, and forward proxies."""

import socket
import time
from email.utils import formatdate

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import http_server
from tests.support.processes import free_port

DATA = np.arange(50_000)
BODY = DATA.tobytes()
MESSAGE = tp.encode(DATA, provider=tp.MemoryProvider())


def ranges(request, most=10**9, body=BODY):
    if request.command == "POST":
        return 405, {}, b""
    start, last = map(int, request.headers["Range"][6:].split("-"))
    piece = body[start : min(last + 1, start + most)]
    return 206, {"Content-Range": f"bytes {start}-{start + len(piece) - 1}/{len(body)}"}, piece


def test_a_shorter_206_is_continued_unless_the_copy_is_cut_short():
    with http_server(lambda request: ranges(request, 70_000)) as url:
        assert_same(DATA, tp.decode(MESSAGE, source=url))
    with (
        http_server(lambda request: ranges(request, body=BODY[:-1])) as url,
        pytest.raises(tp.TransferError, match="cut short"),
    ):
        tp.decode(MESSAGE, source=url)


@pytest.mark.parametrize("count", [2, 100])
def test_interim_responses_are_skipped_but_not_for_ever(count):
    def answer(request):
        request.wfile.write(b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" * count)
        return ranges(request)

    with http_server(answer) as url:
        if count == 2:
            assert_same(DATA, tp.decode(MESSAGE, source=url))
        else:
            with pytest.raises(tp.TransferError, match="no HTTP answer"):
                tp.decode(MESSAGE, source=url, timeout=0.5)


def test_a_retry_after_may_be_a_date_on_a_wrong_clock():
    times = []

    def answer(request):
        times.append(time.monotonic())
        request.date_time_string = lambda: formatdate(1000, usegmt=True)
        pauses = [formatdate(1001, usegmt=True), "1 Jan 99999999999 00:00 GMT"]
        if len(times) <= len(pauses):
            return 503, {"Retry-After": pauses[len(times) - 1]}, b""
        return ranges(request)

    with http_server(answer) as url:
        assert_same(DATA, tp.decode(MESSAGE, source=url))
    assert times[1] - times[0] >= 0.9


def test_a_temporary_dns_failure_is_waited_out(monkeypatch):
    resolve, until = socket.getaddrinfo, time.monotonic() + 0.6
    monkeypatch.setattr("tensorpost.transfer.retry._HOPELESS_AFTER", 0.1)

    def flaky(*arguments):
        if time.monotonic() < until:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return resolve(*arguments)

    with http_server(ranges) as url:
        monkeypatch.setattr(socket, "getaddrinfo", flaky)
        assert_same(DATA, tp.decode(MESSAGE, source=url))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_never_goes_through_a_proxy(monkeypatch, host):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{free_port()}")
    with http_server(ranges) as url:
        assert_same(DATA, tp.decode(MESSAGE, source=url.replace("127.0.0.1", host)))


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("reply", ["down", "refuses", "hangs up"])
def test_errors_name_the_proxy_and_not_its_password(monkeypatch, scheme, reply):
    monkeypatch.setattr("tensorpost.transfer.http.proxies.is_loopback", lambda host: False)
    with http_server(lambda _: (407, {}, b"") if reply == "refuses" else None) as url:
        address = f"127.0.0.1:{free_port()}" if reply == "down" else url.removeprefix("http://")
        monkeypatch.setenv(f"{scheme}_proxy", f"http://me:s3cret@{address}")
        with pytest.raises(tp.TransferError, match=f"the proxy {address}") as caught:
            tp.connect(f"{scheme}://127.0.0.1:{free_port()}").receive(1, timeout=0.1)
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("headers", "said"),
    [
        ({}, "no ID"),
        ({"Tensorpost-Letter": "a" * 32, "Content-Length": 999}, "ended early"),
        ({"Tensorpost-Letter": "a" * 32, "Content-Length": 10**17}, "max_bytes"),
    ],
)
def test_an_answer_that_is_no_mail(headers, said):
    with (
        http_server(lambda _: (200, headers, tp.encode(1))) as url,
        pytest.raises(tp.TensorpostError, match=said),
    ):
        tp.connect(url).receive(1, timeout=0)


@pytest.mark.parametrize(("status", "said"), [(404, "only a tensorpost server"), (204, "how much")])
def test_an_upload_to_another_kind_of_server(status, said):
    with (
        http_server(lambda _: (status, {}, b"")) as url,
        pytest.raises(tp.TransferError, match=said),
    ):
        tp.encode(DATA, provider=tp.connect(url, timeout=0.1))
