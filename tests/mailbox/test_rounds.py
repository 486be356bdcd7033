import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.processes import free_port

TOKENS = {name: f"token-{name}" for name in "abcd"}
DATA = np.arange(100_000)

pytestmark = pytest.mark.usefixtures("route")


@pytest.fixture
def hub():
    with tp.serve(token=TOKENS, uploads=True) as server:
        yield server


@pytest.fixture
def sites(hub):
    return {name: tp.connect(hub.url, token=token) for name, token in TOKENS.items()}


def test_collect_yields_each_peer_once_as_they_come_and_ends_at_the_count(hub, sites):
    for name, value in [("c", 1), ("c", 2), ("a", 3)]:
        sites[name].send(value, task_id=1)
    answers = hub.collect(1, count=3)
    assert [next(answers), next(answers)] == [("c", 1), ("a", 3)]
    threading.Timer(0.1, lambda: sites["d"].send(4, task_id=1)).start()
    assert list(answers) == [("d", 4)]
    for name in "abd":
        sites[name].send(name, task_id=1)
    assert list(hub.collect(1)) == [("c", 2), ("a", "a"), ("b", "b"), ("d", "d")]


def test_collect_ends_at_its_deadline_whatever_still_comes(hub, sites):
    sites["a"].send("in time", task_id=1)
    answers = hub.collect(1, deadline=0)
    sites["b"].send("late", task_id=1)
    assert list(answers) == [("a", "in time")]
    assert list(hub.collect(1, count=9, deadline=0.1)) == [("b", "late")]
    threading.Timer(0.1, hub.close_task, [2]).start()
    assert list(hub.collect(2)) == []


def test_collect_can_be_cancelled_and_loses_nothing(hub, sites):
    cancel = threading.Event()
    cancel.set()
    sites["a"].send(DATA, task_id=1)
    with pytest.raises(tp.TransferCancelledError):
        list(hub.collect(1, cancel=cancel))
    assert_same(DATA, hub.receive(1, timeout=0))


def test_a_bad_message_is_reported_once_and_the_round_goes_on(hub, sites, caplog):
    sites["a"].send(len, task_id=1, allow_pickle=True)
    sites["b"].send(DATA, task_id=1)
    sites["c"].send(3, task_id=1)
    sites["a"].send("corrected", task_id=1)
    errors = []
    options = {"limits": tp.Limits(max_bytes=1000), "on_error": lambda *seen: errors.append(seen)}
    assert dict(hub.collect(1, count=2, **options)) == {"c": 3, "a": "corrected"}
    assert [(peer, type(error)) for peer, error in errors][1:] == [("b", tp.LimitError)]
    assert_same({"b": DATA}, dict(hub.collect(1, deadline=0)))
    assert caplog.text.count("from the peer 'a'") == 1
    assert hub.receive(1, allow_pickle=True, timeout=0) is len


def test_no_key_that_a_peer_chooses_ends_the_round(hub, sites):
    sent = {"a": {"model": {"w": 1, "W": 2}}, "b": {"other": 1}, "c": {"model": {"w": 3}}}
    for name, value in sent.items():
        sites[name].send(value, task_id=1)
    errors = {}
    got = hub.collect(1, deadline=0, select="model", rename=str.upper, on_error=errors.__setitem__)
    assert dict(got) == {"c": {"W": 3}} and list(errors) == ["a", "b"]
    with pytest.raises(ValueError, match="Lazy"):
        next(hub.collect(1, deadline=0, into=tp.decode(tp.encode(DATA), lazy=True)))


def test_a_message_that_is_read_in_part_is_done_with(hub, sites):
    value = {"wanted": DATA, "rest": DATA + 1}
    sites["a"].send(value, task_id=1)
    delivery = hub.send(value, task_id=1, peers="a")
    for side in (hub, sites["a"]):
        assert_same(DATA, side.receive(1, select="wanted"))
    assert delivery.state() == {"a": "done"} and hub.stats()["references"] == 0


def test_receive_next_gives_the_oldest_task_and_its_id(hub, sites):
    ids = [7, "7", uuid.UUID(int=5), "", "重み\udc80\r\n" * 200, -(10**30)]
    for n, task_id in enumerate(ids):
        hub.send([n, DATA], task_id=task_id, peers=["a", "b"])
    assert sites["b"].receive("")[0] == 3
    assert_same(
        [(i, [n, DATA]) for n, i in enumerate(ids)], [sites["a"].receive_next() for _ in ids]
    )
    assert [sites["b"].receive_next()[1][0] for _ in range(5)] == [0, 1, 2, 4, 5]
    threading.Timer(0.1, lambda: hub.send(len, task_id="bad", allow_pickle=True)).start()
    with pytest.raises(tp.DecodeError, match="in the task 'bad'"):
        sites["a"].receive_next()
    hub.send(1, task_id="good")
    assert sites["a"].receive_next() == ("good", 1)


def test_an_open_task_comes_once_to_each_new_connection(hub, sites):
    delivery = hub.send(DATA, task_id=1, peers="a", keep_open=True)
    for site in (sites["a"], tp.connect(hub.url, token="token-a")):
        assert_same((1, DATA), site.receive_next(timeout=0))
        with pytest.raises(tp.TransferTimeoutError):
            site.receive_next(timeout=0)
    hub.close_task(1)
    with pytest.raises(tp.TransferTimeoutError):
        tp.connect(hub.url, token="token-a").receive_next(timeout=0)
    assert delivery.wait() == {"a": None} and hub.stats()["references"] == 0


def test_asking_for_the_state_does_not_end_a_delivery(hub, sites):
    delivery = hub.send(DATA, task_id=1)
    sites["a"].receive(1)
    lazy = sites["b"].receive(1, lazy=True)
    with pytest.raises(tp.LimitError):
        sites["c"].receive(1, limits=tp.Limits(max_arrays=0))
    assert delivery.state() == {"a": "done", "b": "taken", "c": "failed", "d": "waiting"}
    for got in (lazy.fetch(), sites["c"].receive(1)):
        assert_same(DATA, got)
    assert isinstance(delivery.wait(timeout=0)["d"], tp.TransferTimeoutError)
    assert delivery.state() == {"a": "done", "b": "done", "c": "done", "d": "failed"}


def test_a_closed_task_tells_late_peers_and_holds_nothing(hub, sites):
    delivery = hub.send(DATA, task_id=1)
    for name in "ab":
        sites[name].send(DATA, task_id=1)
    kept = hub.receive(1, peer="a", lazy=True)
    with ThreadPoolExecutor() as pool:
        sites["d"].receive(1)
        waiting = pool.submit(sites["d"].receive, 1)
        hub.close_task(1)
        assert isinstance(waiting.exception(), tp.ExpiredError)
    assert_same(DATA, kept.fetch())
    for late in (
        lambda: sites["c"].send(DATA, task_id=1),
        lambda: sites["c"].send("small", task_id=1),
        lambda: sites["c"].receive(1),
        lambda: hub.receive(1),
    ):
        with pytest.raises(tp.ExpiredError, match="closed the task '1'"):
            late()
    assert "closed" in str(delivery.wait()["c"]) and hub.stats()["references"] == 0
    hub.send("again", task_id=1)
    sites["c"].send(sites["c"].receive(1), task_id=1)
    assert hub.receive(1) == "again"


def test_a_straggler_never_gets_weights_that_changed_after_the_close(hub, sites):
    weights, reads = bytearray(32 << 20), []

    def read(offset, n):
        reads.append(n)
        if sum(reads) > len(weights) + (4 << 20):  # after the digests, and the first chunks
            hub.close_task(1)
            weights[-1] = 1
        return bytes(weights[offset : offset + n])

    hub.send(tp.Buffer(len(weights), read), task_id=1)
    with pytest.raises(tp.ExpiredError):
        sites["a"].receive_next()
    hub.send("next", task_id=2)
    assert sites["a"].receive_next() == (2, "next")


def test_closing_a_task_stops_an_upload_that_is_under_way():
    size, reads = 3 << 20, []

    def read(offset, n):
        reads.append(n)
        if sum(reads) > size + (1 << 20):  # after the digests, and the first request
            server.close_task(1)
        return bytes(n)

    with tp.serve(uploads=True, upload_quota=4 << 20) as server:
        site = tp.connect(server.url)
        with pytest.raises(tp.ExpiredError, match="closed"):
            site.send(tp.Buffer(size, read), task_id=1)
        site.send(bytes(size), task_id=2)


@pytest.mark.parametrize("quota", [1_000_000, {"a": 1_000_000}])
def test_one_peer_cannot_take_the_others_quota(quota):
    with tp.serve(token=TOKENS, uploads=True, peer_quota=quota) as server:
        a, b = (tp.connect(server.url, token=TOKENS[name]) for name in "ab")
        a.send(DATA, task_id=1)
        with pytest.raises(tp.TransferError, match="peer_quota of 1,000,000"):
            a.send(DATA, task_id=1)
        b.send(DATA, task_id=1)
        assert len(list(server.collect(1, count=2))) == 2
        a.send(DATA, task_id=2)


def test_a_timeout_has_its_own_error_and_zero_polls(hub, sites):
    for send, receive in [(hub.send, sites["a"].receive), (sites["a"].send, hub.receive)]:
        for timeout in (0, 0.05):
            with pytest.raises(tp.TransferTimeoutError, match="task '1'"):
                receive(1, timeout=timeout)
        send(DATA, task_id=1)
        assert_same(DATA, receive(1, timeout=0))
    with pytest.raises(tp.TransferTimeoutError, match="is running"):
        tp.connect(f"http://127.0.0.1:{free_port()}").receive(1, timeout=0)


@pytest.mark.parametrize("value", [DATA, 0], ids=["referenced", "inline"])
def test_threads_on_one_connection_never_share_a_message(hub, sites, value):
    for n in range(24):
        hub.send((n, value), task_id=1, peers="a")
    with ThreadPoolExecutor(6) as pool:
        got = pool.map(lambda _: sites["a"].receive(1, timeout=0)[0], range(24))
        assert sorted(got) == list(range(24))


def test_traffic_for_another_task_does_not_extend_a_timeout(hub, sites):
    with ThreadPoolExecutor() as pool:
        waiting, give_up = pool.submit(hub.receive, "quiet", timeout=0.3), time.monotonic() + 20
        while not waiting.done():
            assert time.monotonic() < give_up
            sites["a"].send(DATA[:10_000], task_id="busy")
            sites["a"].release(tp.encode(DATA[:10_000], provider=sites["a"]))
    assert isinstance(waiting.exception(), tp.TransferTimeoutError)


def test_messages_come_in_order_however_they_are_taken(hub, sites):
    rng, waiting = random.Random(0), []
    for n in range(150):
        if waiting and rng.random() < 0.45:
            peer = rng.choice([None, rng.choice(waiting)[0]])
            expected = next(item for item in waiting if peer in (None, item[0]))
            assert hub.receive(1, peer=peer, timeout=0) == expected
            waiting.remove(expected)
        else:
            waiting.append((rng.choice("abcd"), n))
            sites[waiting[-1][0]].send(waiting[-1], task_id=1)


def test_a_streamer_takes_options_and_can_keep_each_kind(hub, sites):
    payload = {"torch": torch.zeros(50_000), "numpy": DATA}
    light = tp.Streamer(sites["a"], key=bytes(16), compress=True).detach("train", 1, payload)
    assert hub.stats()["bytes"] < DATA.nbytes / 2
    strict = tp.Streamer(hub, key=bytes(16), limits=tp.Limits(max_bytes=1000))
    with pytest.raises(tp.LimitError):
        strict.attach("train", 1, light, peer="a")
    streamer = tp.Streamer(hub, arrays=None, key=bytes(16))
    assert_same(payload, streamer.attach("train", 1, light, peer="a"))


def test_a_streamer_shares_one_snapshot_among_sites(hub, sites):
    streamer, weights = tp.Streamer(hub), DATA.copy()
    light = {n: streamer.detach("train", n, {"w": weights.copy()}, peers=n) for n in "ab"}
    assert hub.stats() == {"references": 1, "bytes": DATA.nbytes}
    light["c"] = streamer.detach("train", "c", {"w": weights.reshape(2, -1)}, peers="c")
    weights[-1] = -1
    light["d"] = streamer.detach("train", "d", {"w": weights}, peers="d")
    for name, expected in zip("abcd", [DATA, DATA, DATA.reshape(2, -1), weights], strict=True):
        got = tp.Streamer(sites[name], arrays=None).attach("train", name, light[name])
        assert_same({"w": expected}, got)
    assert hub.stats()["references"] == 0
    again = streamer.detach("train", 2, [DATA], peers="a")
    assert_same([DATA], tp.Streamer(sites["a"], arrays=None).attach("train", 2, again))
