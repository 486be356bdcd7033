import gc
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import FaultyProxy, Shelf
from tests.support.processes import eventually, python

DATA = np.arange(100_000)


def test_a_reference_ends_after_its_receivers(server):
    message = tp.encode(DATA, provider=server, receivers=2)
    assert server.stats() == {"references": 1, "bytes": DATA.nbytes}
    tp.decode(message, source=server.url)
    with pytest.raises(tp.TransferError, match="1 of 2 receivers"):
        server.wait(message, timeout=0.1)
    threading.Timer(0.1, tp.decode, [message], {"source": server.url}).start()
    server.wait(message)
    assert server.stats() == {"references": 0, "bytes": 0}
    with pytest.raises(tp.ExpiredError):
        tp.decode(message, source=server.url)


def test_waiting_without_receivers_says_why_it_cannot_end(server):
    with pytest.raises(tp.TransferError, match="receivers=N"):
        server.wait(tp.encode(DATA, provider=server), timeout=0.05)


def test_a_done_whose_answer_is_lost_counts_once(server):
    message = tp.encode(DATA, provider=server, receivers=2)
    with FaultyProxy(server.url) as rehearsal:
        unfinished = tp.decode(tp.encode(DATA, provider=server), source=rehearsal.url, lazy=True)
        unfinished[:]
        before_done = rehearsal.moved["down"]
        unfinished.close()
    with FaultyProxy(server.url, [("cut", "down", before_done)]) as proxy:
        tp.decode(message, source=proxy.url)
        assert proxy.connections == 2
    assert_same(DATA, tp.decode(message, source=server.url))


def test_an_idle_reference_expires_but_not_under_a_download():
    provider = tp.MemoryProvider(ttl=0.2)
    busy, idle = (tp.encode(DATA, provider=provider, receivers=1) for _ in range(2))
    ref = tp.inspect(busy)["references"][0]["id"]
    stream = provider.open(ref, 0, 16)
    provider.wait(idle)
    provider.done(ref, "someone else")
    time.sleep(0.4)
    assert provider.stats()["references"] == 1
    assert stream.readinto(bytearray(16)) == 16
    stream.close()
    assert provider.stats()["references"] == 0


def test_waits_count_an_open_stream_as_activity(server):
    message = tp.encode(DATA, provider=server, receivers=1)
    ref = tp.inspect(message)["references"][0]["id"]
    stream = server.open(ref, 0, 16)
    threading.Timer(0.6, lambda: (server.done(ref, "slow"), stream.close())).start()
    server.wait(message, timeout=0.2)


def test_a_release_stops_a_running_download():
    provider = tp.MemoryProvider()
    message = tp.encode(np.zeros(1 << 20), provider=provider)
    ref = tp.inspect(message)["references"][0]["id"]
    stream = provider.open(ref, 0, 8 << 20)
    with pytest.raises(tp.TransferError, match="outside"):
        provider.open(ref, 0, 9 << 20)
    provider.release(message)
    with pytest.raises(tp.ExpiredError):
        stream.readinto(bytearray(1))


def test_a_provider_that_is_dropped_takes_its_thread_with_it():
    before = set(threading.enumerate())
    provider = tp.MemoryProvider()
    tp.encode(DATA, provider=provider)
    (reaper,) = set(threading.enumerate()) - before
    del provider
    reaper.join(10)
    assert not reaper.is_alive()


def test_each_transfer_is_logged_with_its_totals(server, caplog):
    with caplog.at_level(logging.INFO, "tensorpost"):
        message = tp.encode(DATA, provider=server)
        tp.decode(message, source=server.url)
        server.release(message)
    assert "received 800000 bytes" in caplog.text and "800000 bytes, 800000 sent" in caplog.text


@pytest.mark.slow
def test_200_rounds_with_8_receivers_leave_everything_flat():
    code = """
        import gc, time, numpy as np, psutil, tensorpost as tp
        from concurrent.futures import ThreadPoolExecutor
        gc.disable()  # arrays must not wait for the cycle collector
        tokens, me, marks = {f"site-{i}": f"secret-{i}" for i in range(8)}, psutil.Process(), []
        with tp.serve(token=tokens, uploads=True) as server, ThreadPoolExecutor(8) as pool:
            links = [tp.connect(server.url, token=token) for token in tokens.values()]
            for turn in range(220):
                delivery = server.send({"w": np.full(131_072, turn)}, task_id=turn)
                list(pool.map(lambda link: link.send(link.receive(turn), task_id=turn), links))
                assert not any(delivery.wait().values())
                for peer in tokens:
                    assert tp.fetch(server.receive(turn, peer=peer, lazy=True))["w"][-1] == turn
                if turn in (19, 219):
                    time.sleep(0.5)
                    marks.append((me.memory_info().rss >> 20, me.num_threads(), len(me.open_files() + me.net_connections())))
            print(server.stats()["references"], *(after - before for before, after in zip(*marks)))
    """
    references, megabytes, threads, descriptors = map(int, python(code, torch=False).split())
    assert (references, threads, descriptors) == (0, 0, 0)
    assert megabytes < 32, "1,800 MB went through"


@pytest.mark.parametrize("memory_budget", [1 << 30, 0])
def test_a_relay_fetches_each_chunk_once_for_all_its_receivers(weights, memory_budget, tmp_path):
    upstream = Shelf()
    message = tp.encode(weights, provider=upstream, chunk_size=10_000)
    with (
        tp.serve(memory_budget=memory_budget, spill_dir=tmp_path) as relay,
        ThreadPoolExecutor(6) as pool,
    ):
        relay.relay(message, source=upstream, receivers=6)
        assert upstream.moved == 0
        for got in pool.map(lambda _: tp.decode(message, source=relay.url), range(6)):
            assert_same(weights, got)
        relay.wait(message)
    assert upstream.moved == tp.inspect(message)["references"][0]["size"]
    eventually(lambda: len(upstream.finished) == 1)


def test_a_relay_needs_no_torch_key_or_types(server, weights, registry, tmp_path):
    import dataclasses

    options = {"registry": registry, "key": bytes(16)}
    value = registry.register(dataclasses.make_dataclass("Private", ["weights"]))(weights)
    message = tp.encode(value, provider=server, receivers=1, **options)
    code = "import sys, tensorpost as tp; tp.Store(sys.argv[2]).relay(sys.stdin.buffer.read(), source=sys.argv[1])"
    python(code, server.url, tmp_path, input=message, torch=False)
    server.wait(message)
    assert_same(value, tp.decode(message, source=tmp_path, **options))


def test_a_relay_passes_on_what_went_wrong_upstream(server):
    upstream, array = Shelf(), DATA.copy()
    message = tp.encode(array, provider=upstream)
    server.relay(message, source=upstream)
    array[0] += 1
    with pytest.raises(tp.TransferError, match=r"upstream.*digest"):
        tp.decode(message, source=server.url)
    upstream.release(message)
    with pytest.raises(tp.ExpiredError, match="upstream"):
        tp.decode(message, source=server.url)


def test_a_relay_outlasts_an_outage_upstream(server):
    upstream = Shelf()
    message, working = tp.encode(DATA, provider=upstream), upstream.open
    upstream.open = lambda *_: (_ for _ in ()).throw(ConnectionResetError())
    server.relay(message, source=upstream, timeout=0.1)
    threading.Timer(0.5, setattr, [upstream, "open", working]).start()
    assert_same(DATA, tp.decode(message, source=server.url))


def test_a_relay_that_is_released_early_tells_upstream():
    upstream, relay = Shelf(), tp.MemoryProvider()
    message = tp.encode(DATA, provider=upstream)
    relay.relay(message, source=upstream)
    relay.release(message)
    gc.collect()
    eventually(lambda: upstream.finished)


def test_a_process_that_exits_waits_for_a_done_that_is_on_its_way():
    code = """
        import threading, time, numpy as np, tensorpost as tp
        begun = threading.Event()
        class Slow(tp.MemoryProvider):
            def done(self, ref, receiver_id):
                begun.set()
                time.sleep(0.3)
                print("told", flush=True)
        provider = Slow()
        message = tp.encode(np.ones(1 << 20), provider=provider)
        tp.decode(message, source=provider, lazy=True)  # dropped, so a thread calls `done`
        assert begun.wait(30)
    """
    assert python(code, torch=False) == "told"
