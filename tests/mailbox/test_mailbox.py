import copy
import dataclasses
import json
import threading
import uuid
from collections import OrderedDict, deque, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import FaultyProxy, always
from tests.support.processes import eventually, free_port

TOKENS = {"a": "token-a", "b": "token-b", "c": "token-c"}
DATA = np.arange(100_000)

pytestmark = pytest.mark.usefixtures("route")


@pytest.fixture
def hub():
    with tp.serve(token=TOKENS, uploads=True) as server:
        yield server


@pytest.fixture
def sites(hub):
    return {name: tp.connect(hub.url, token=token) for name, token in TOKENS.items()}


def test_uploads_are_off_by_default():
    with tp.serve() as server:
        for call in (
            lambda link: tp.encode(DATA, provider=link),
            lambda link: link.send(1, task_id=1),
            lambda _: server.receive(1),
        ):
            with pytest.raises(tp.TensorpostError, match="uploads=True"):
                call(tp.connect(server.url))


def test_uploads_have_a_quota_and_spill_past_the_budget(tmp_path):
    with tp.serve(
        uploads=True, upload_quota=2_000_000, memory_budget=900_000, spill_dir=tmp_path
    ) as server:
        link = tp.connect(server.url)
        messages = [tp.encode(DATA + n, provider=link, receivers=1) for n in range(2)]
        link.wait(messages[0])
        assert [held.body._memory is None for held in server._held.values()] == [False, True]
        with pytest.raises(tp.TransferError, match="upload_quota"):
            tp.encode(DATA, provider=link)
        for n, message in enumerate(messages):
            assert_same(DATA + n, tp.decode(message, source=server))
        link.release(tp.encode(np.tile(DATA, 2), provider=link))
        assert server.stats()["references"] == 0


def test_an_upload_is_invisible_until_whole_and_an_abandoned_one_is_dropped():
    with tp.serve(uploads=True, upload_quota=4_000_000, timeout=0.3) as server:
        with (
            FaultyProxy(
                server.url, [("stall", "up", 1_500_000), *[("stall", "up", 0)] * 9]
            ) as proxy,
            pytest.raises(tp.TransferError),
        ):
            tp.connect(proxy.url, timeout=0.3).offer(
                "c" * 32, tp.Buffer(3 << 20, lambda _, n: bytes(n)), None
            )
        with pytest.raises(tp.ExpiredError):
            server.open("c" * 32, 0, 1)
        eventually(lambda: not server._routes.uploads._uploads)
        tp.encode(np.tile(DATA, 4), provider=tp.connect(server.url))


def test_a_peer_cannot_touch_anothers_upload(hub, sites):
    message = tp.encode(DATA, provider=sites["a"])
    sites["b"].release(message)
    ref = tp.inspect(message)["references"][0]["id"]
    with pytest.raises(tp.TransferError, match="taken"):
        sites["b"].offer(ref, tp.Buffer(1, lambda *_: b"x"), None)
    assert_same(DATA, tp.decode(message, source=hub))


@pytest.mark.parametrize("value", [DATA, "small"], ids=["referenced", "inline"])
def test_either_side_may_come_first(hub, sites, value):
    with ThreadPoolExecutor() as pool:
        early = [pool.submit(hub.receive, 1, peer="a"), pool.submit(sites["a"].receive, 1)]
        threading.Event().wait(0.1)
        for task in (1, 2):
            sites["a"].send(value, task_id=task)
            delivery = hub.send(value, task_id=task, peers="a")
        for got in (*(f.result() for f in early), hub.receive(2), sites["a"].receive(2)):
            assert_same(value, got)
    assert delivery.wait() == {"a": None}
    assert hub.stats()["references"] == 0


def test_tasks_and_peers_never_mix(hub, sites):
    tasks = ["t", "t/../x?y=1&z#\r\n", "重み\udc80", "", uuid.UUID(int=1)]
    for task in tasks:
        for name, site in sites.items():
            site.send((name, task), task_id=task)
            hub.send((name, task), task_id=task, peers=[name])
    for task in reversed(tasks):
        for name in "bca":
            assert hub.receive(task, peer=name) == sites[name].receive(task) == (name, task)
    for receive in (hub.receive, sites["a"].receive):
        with pytest.raises(tp.TransferError, match="timed out"):
            receive("t", timeout=0.1)


def test_one_failed_peer_is_named_and_does_not_stop_the_rest(hub, sites, registry):
    value = registry.register(dataclasses.make_dataclass("Task", ["data"]))(DATA)
    delivery = hub.send(value, task_id=1, registry=registry)
    with pytest.raises(tp.UnknownTypeError):
        sites["a"].receive(1)
    assert_same(value, sites["b"].receive(1, registry=registry))
    outcomes = delivery.wait(timeout=0.3)
    assert outcomes["b"] is None
    assert "'a'" in str(outcomes["a"]) and "not registered" in str(outcomes["a"])
    assert "'c'" in str(outcomes["c"]) and "timed out" in str(outcomes["c"])
    assert hub.stats()["references"] == 0


def test_a_failed_receive_loses_nothing(hub, sites):
    sites["a"].send(DATA, task_id=1)
    delivery = hub.send(DATA, task_id=1, peers=["a"])
    for receive in (hub.receive, sites["a"].receive):
        with pytest.raises(tp.DecodeError):
            receive(1, into=np.zeros(1))
        assert_same(DATA, tp.fetch(receive(1, lazy=True)))
    assert delivery.wait() == {"a": None}


def test_a_lazy_peer_succeeds_only_once_it_has_fetched(hub, sites):
    delivery = hub.send(DATA, task_id=1, peers=["a", "b"])
    first, second = (sites[name].receive(1, lazy=True) for name in "ab")
    first.fetch()
    outcomes = delivery.wait(timeout=0.2)
    assert outcomes["a"] is None and outcomes["b"] is not None
    with pytest.raises(tp.ExpiredError):
        second.fetch()


def test_a_message_whose_answer_is_lost_arrives_once(hub):
    with FaultyProxy(
        hub.url, [("cut", "down", 0), ("flip", "up", 260), None, ("cut", "down", 170)]
    ) as proxy:
        with tp.connect(proxy.url, token="token-a") as site:
            site.send("once" * 30, task_id=1)
        assert hub.receive(1) == "once" * 30
        with pytest.raises(tp.TransferError, match="timed out"):
            hub.receive(1, timeout=0.1)
        hub.send("back" * 30, task_id=1, peers="a")
        assert site.receive(1) == "back" * 30


def test_waits_end_on_cancel_close_and_ttl(hub, sites):
    cancel = threading.Event()
    threading.Timer(0.1, cancel.set).start()
    for receive in (sites["a"].receive, hub.receive):
        with pytest.raises(tp.TransferCancelledError):
            receive(1, cancel=cancel, timeout=200)
    delivery = hub.send(DATA, task_id=1)
    threading.Timer(0.1, hub.close).start()
    with pytest.raises(tp.TransferError, match="closed"):
        hub.receive(1, timeout=200)
    assert "closed" in str(delivery.wait()["a"])
    with tp.serve(uploads=True, ttl=0.3) as server:
        tp.connect(server.url).send(1, task_id=1)
        assert "ttl" in str(server.send(DATA, task_id=1).wait()["anonymous"])
        eventually(lambda: not server._routes.inbox._letters)


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda hub: hub.send(1, task_id=1, peers=["nobody"]), "it has .'a', 'b', 'c'"),
        (lambda hub: hub.receive(1, peer="nobody"), "it has .'a', 'b', 'c'"),
        (lambda hub: hub.send(1, task_id=1, peers=[]), "empty"),
        (lambda hub: hub.send(1, task_id=None), "task_id"),
        (lambda hub: hub.send(1, task_id="x" * 2000), "1024"),
        (lambda hub: tp.Streamer("http://127.0.0.1:1"), "endpoint"),
        (lambda hub: tp.Streamer(hub, arrays="jax"), "arrays"),
        (lambda hub: tp.Streamer(hub).attach("train", 1, ["tensorpost:detached:0"]), "peer="),
    ],
)
def test_mistakes(hub, call, said):
    with pytest.raises(ValueError, match=said):
        call(hub)


class Shareable(dict):
    pass


def test_a_streamer_moves_tensors_beside_json(hub, sites):
    weight = torch.rand(300, 300)
    payload = {
        "round": 3,
        "weights": {"w": weight, "tied": weight},
        "more": [torch.ones(1), "tensorpost:detached:0"],
    }
    sent, server_side = copy.deepcopy(payload), tp.Streamer(hub)
    text = json.dumps(server_side.detach("train", "t1", payload, peers=["a", "b"]))
    assert_same(sent, payload)
    weight += 1
    for name in "ab":
        site_side = tp.Streamer(sites[name])
        got = site_side.attach("train", "t1", json.loads(text))
        assert_same(sent, got)
        assert got["weights"]["w"] is got["weights"]["tied"]
        answer = site_side.detach("train", "t1", {name: torch.full((2,), ord(name))})
    assert_same({"b": torch.full((2,), 98)}, server_side.attach("train", "t1", answer, peer="b"))


def test_a_streamer_keeps_containers_and_converts_arrays(server):
    pair = namedtuple("Pair", "left right")
    payload = Shareable(
        state=OrderedDict(w=torch.ones(2)), rest=(pair(torch.ones(1), object), deque([np.ones(1)]))
    )
    site_side = tp.Streamer(tp.connect(server.url), arrays="numpy", tasks="fit")
    got = site_side.attach("fit", 1, tp.Streamer(server, tasks=["fit"]).detach("fit", 1, payload))
    ones = np.ones(2, "f4")
    assert_same(
        Shareable(state=OrderedDict(w=ones), rest=(pair(ones[:1], object), deque([np.ones(1)]))),
        got,
    )


def test_other_tasks_and_payloads_without_tensors_pass_untouched(server):
    streamer = tp.Streamer(server, timeout=0.1)
    for task, payload in [("validate", {"w": torch.ones(1)}), ("train", {"plain": [1, (2,)]})]:
        assert streamer.detach(task, 1, payload) is payload
        assert streamer.attach(task, 1, payload) is payload
    (placeholder,) = tp.Streamer(tp.connect(server.url)).detach("train", 2, [torch.ones(1)])
    with pytest.raises(tp.DecodeError, match="not sent"):
        streamer.attach("train", 2, [placeholder + "7"])


def test_a_task_that_is_tried_again_gets_its_own_tensors(server):
    site_side = tp.Streamer(tp.connect(server.url))
    payloads = [site_side.detach("train", 1, [torch.tensor(n)]) for n in range(2)]
    assert tp.Streamer(server).attach("train", 1, payloads[1]) == [1]


def test_a_wrong_key_loses_no_letter_and_keeps_their_order(hub, sites):
    for name, number in [("a", 1), ("a", 2), ("b", 3)]:
        sites[name].send([number, DATA], task_id=1, key=bytes(16))
    with pytest.raises(tp.CorruptError, match="peer 'a'"):
        hub.receive(1, key=bytes(17))
    assert [hub.receive(1, key=bytes(16))[0] for _ in range(3)] == [3, 1, 2]


def test_a_refused_send_says_why_and_leaves_nothing_behind():
    with tp.serve(uploads=True, upload_quota=DATA.nbytes, token="right") as server:
        with pytest.raises(tp.TransferError, match="upload_quota"):
            tp.connect(server.url, token="right").send(DATA, task_id=1)
        assert server.stats()["references"] == 0
        with pytest.raises(tp.TransferError, match="401"):
            tp.connect(server.url, token="wrong").send("x" * (20 << 20), task_id=1)


def test_a_site_may_start_before_the_server():
    port = free_port()
    with ThreadPoolExecutor() as pool:
        early = pool.submit(tp.connect(f"http://127.0.0.1:{port}").receive, 1)
        threading.Event().wait(2.5)
        with tp.serve(port=port, insecure=True) as server:
            server.send("late", task_id=1)
            assert early.result() == "late"


def test_cancel_ends_a_wait_on_a_stalled_server(server):
    cancel = threading.Event()
    threading.Timer(0.1, cancel.set).start()
    with (
        FaultyProxy(server.url, always("stall", "up", 0)) as proxy,
        pytest.raises(tp.TransferCancelledError),
    ):
        tp.connect(proxy.url, timeout=1000).receive(1, timeout=1000, cancel=cancel)


def test_a_letter_that_keeps_failing_gives_way_to_its_correction(hub, sites):
    sites["a"].send(len, task_id=1, allow_pickle=True)
    sites["a"].send("corrected", task_id=1)
    for _ in range(2):
        with pytest.raises(tp.DecodeError, match="pickle"):
            hub.receive(1, peer="a")
    assert hub.receive(1, peer="a") == "corrected"
    assert hub.receive(1, peer="a", allow_pickle=True) is len


def test_discarding_a_task_gives_its_quota_back():
    with tp.serve(uploads=True, upload_quota=2 * DATA.nbytes + 200_000) as server:
        site = tp.connect(server.url)
        site.send(DATA, task_id="kept")
        for task in range(5):
            site.send(DATA, task_id=task)
            server.discard(task)
        assert server.stats()["references"] == 1
        assert (server.receive("kept") == DATA).all()


def test_a_streamer_names_the_absent_peer_and_frees_its_snapshot(hub, sites):
    streamer = tp.Streamer(hub, timeout=0.3)
    light = streamer.detach("train", 1, {"w": DATA}, peers=["a", "b"])
    tp.Streamer(sites["a"]).attach("train", 1, light)
    outcomes = streamer.wait("train", 1)
    assert outcomes["a"] is None and "timed out" in str(outcomes["b"])
    assert hub.stats()["references"] == 0 and streamer.wait("train", 1) == {}
