"""Our clients with the first release's server, and its clients with ours."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.processes import command, python, running

LARGE = np.arange(1_500_000)

ECHO_SERVER = """
    import tensorpost as tp
    assert not hasattr(tp.Server, "collect")
    server = tp.serve(uploads=True, token={"a": "token-a"}, upload_quota=60_000_000)
    print(server.url, flush=True)
    while True:
        server.send(server.receive("in", timeout=200), task_id="out")
"""
SITE = """
    import sys, numpy as np, tensorpost as tp
    assert not hasattr(tp.Connection, "receive_next")
    site = tp.connect(sys.argv[1], token=sys.argv[2])
    name = site.receive("name")
    weights = site.receive("weights", lazy=True)
    site.send((name, weights[-20_000:]), task_id="answer")
    try:
        site.send(np.ones(50_000), task_id="closed")
    except tp.ExpiredError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def old_url(released):
    with running(command(ECHO_SERVER), **released) as server:
        yield server.stdout.readline().decode().strip()


@pytest.mark.parametrize("setting", [None, "default"])
def test_our_client_with_its_server(old_url, behind, setting):
    site = tp.connect(behind(old_url, setting) if setting else old_url, token="token-a")
    for value in ("small", LARGE, *([] if setting else ["x" * 2_000_000])):
        site.send(value, task_id="in")
        assert_same(value, site.receive("out"))
    for n in range(4):
        site.send(LARGE[n::9], task_id="in")
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: site.receive("out")[0], range(4))) == [0, 1, 2, 3]
    with pytest.raises(tp.TransferError, match="upload_quota"):
        site.send(bytes(61_000_000), task_id="in")
    with pytest.raises(tp.TransferError, match="upgrade"):
        site.receive_next()


def test_its_server_says_that_a_newer_message_needs_an_upgrade(old_url, monkeypatch):
    newer = bytearray(tp.encode(1))
    newer[6] = 9  # the format's version
    monkeypatch.setattr("tensorpost.mailbox.sending.encode", lambda *_, **__: bytes(newer))
    with pytest.raises(tp.TransferError, match=r"cannot read the message.*upgrade"):
        tp.connect(old_url, token="token-a").send(1, task_id="in")


@pytest.mark.parametrize("setting", [None, "cache"])
def test_its_clients_with_our_server(released, behind, setting):
    tokens = {"a": "token-a", "b": "token-b"}
    with tp.serve(token=tokens, uploads=True) as server:
        url = behind(server.url, setting) if setting else server.url
        server.close_task("closed")
        server.send(LARGE, task_id="weights", keep_open=True)
        for name in "aba":  # the second "a" is a site that has restarted
            server.send(name, task_id="name", peers=name)
            assert "answered 410" in python(SITE, url, tokens[name], **released)
            assert_same((name, LARGE[-20_000:]), server.receive("answer", peer=name))
        server.close_task("weights")
        assert server.stats()["references"] == 0
