import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import FaultyProxy, Shelf, always, http_server
from tests.support.processes import command, eventually, free_port, running

DATA = np.random.default_rng(0).random(50_000)


def offer(server, value=DATA, **options):
    return tp.encode(value, provider=server, **{"chunk_size": 16384, **options})


@pytest.mark.parametrize(
    "fault",
    [
        ("cut", "down", 300_000),
        ("flip", "down", 300_000),
        ("status", None, 503),
        ("status", None, 429),
        ("cut", "down", 9),
    ],
)
def test_a_fault_is_retried_from_the_last_good_chunk(server, fault):
    with FaultyProxy(server.url, [fault] * 3) as proxy:
        assert_same(DATA, tp.decode(offer(server, receivers=1), source=proxy.url))
        assert proxy.connections > 1
        assert proxy.moved["down"] < DATA.nbytes + 150_000
    eventually(lambda: not server.stats()["references"])


def test_200_seeded_transfers_end_exact_or_in_our_error(server):
    value = {"w": np.random.default_rng(1).random(300_000), "b": b"x" * 70_000}

    def transfer(seed):
        rng, uploads = random.Random(seed), seed % 3 == 0
        kinds = rng.choices(["cut", "flip", "status", "stall"], [5, 5, 3, 1], k=rng.randint(1, 5))
        faults = [
            (kind, rng.choice(["up", "down", "up" if uploads else "down"]),
             503 if kind == "status" else rng.randrange(rng.choice([400, 2_000_000])))
            for kind in kinds
        ]  # fmt: skip
        with FaultyProxy(server.url, faults) as proxy, tp.connect(proxy.url, timeout=1) as link:
            try:
                message = offer(link if uploads else server, value, chunk_size=100_000)
                got = tp.decode(message, source=server if uploads else link, timeout=1)
                server.release(message)
            except tp.TensorpostError as error:
                return type(error).__name__
        assert_same(value, got)
        return "exact"

    with ThreadPoolExecutor(4) as pool:
        outcomes = Counter(pool.map(transfer, range(200)))
    print(outcomes)
    assert outcomes["exact"] > 120


def test_an_upload_resumes(server):
    value = np.random.default_rng(2).random(700_000)
    faults = [("cut", "up", 2_500_000), ("flip", "up", 1_200_000), ("status", None, 502)]
    with FaultyProxy(server.url, faults) as proxy:
        message = offer(tp.connect(proxy.url), value)
        assert proxy.moved["up"] < 2 * value.nbytes
    assert_same(value, tp.decode(message, source=server))


def test_a_slow_healthy_upload_outlasts_the_timeout(server):
    value = np.arange(130_000)
    with FaultyProxy(server.url, always("slow", "up", 0.006)) as proxy:
        message = offer(tp.connect(proxy.url, timeout=1), value)
    assert_same(value, tp.decode(message, source=server))


def test_a_slow_healthy_link_outlasts_the_timeout(server):
    with FaultyProxy(server.url, always("slow", "down", 0.02)) as proxy:
        assert_same(DATA, tp.decode(offer(server, chunk_size=None), source=proxy.url, timeout=1))


@pytest.mark.parametrize(
    "fault",
    [("stall", "down", 99_999), ("stall", "up", 0), ("status", None, 503), ("cut", "down", 999)],
)
def test_a_link_that_never_delivers_ends_in_an_error(server, fault):
    with FaultyProxy(server.url, always(*fault)) as proxy, pytest.raises(tp.TransferError):
        tp.decode(offer(server, chunk_size=None), source=proxy.url, timeout=0.4)


def test_a_dead_server(server):
    message = offer(server)
    with pytest.raises(tp.TransferError, match="is running"):
        tp.decode(message, source=f"http://127.0.0.1:{free_port()}")


def test_a_source_that_blocks_for_ever_still_times_out_or_is_cancelled():
    shelf, gate, cancel = Shelf(), threading.Event(), threading.Event()
    message = offer(shelf)
    shelf.open = lambda *_: gate.wait()
    with pytest.raises(tp.TransferError, match="timed out"):
        tp.decode(message, source=shelf, timeout=0.2)
    threading.Timer(0.1, cancel.set).start()
    with pytest.raises(tp.TransferCancelledError):
        tp.decode(message, source=shelf, cancel=cancel, timeout=200)
    gate.set()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_stops_a_stalled_download(server):
    code = "import sys, tensorpost as tp; tp.decode(bytes.fromhex(sys.argv[1]), source=sys.argv[2], timeout=200)"
    with (
        FaultyProxy(server.url, always("stall", "down", 999)) as proxy,
        running(
            command(code, offer(server).hex(), proxy.url),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as receiver,
    ):
        eventually(lambda: proxy.moved["down"])
        receiver.send_signal(signal.SIGINT)
        assert receiver.wait(20) == -signal.SIGINT


def test_a_failing_progress_callback_stops_the_download(server):
    with pytest.raises(ZeroDivisionError):
        tp.decode(offer(server), source=server.url, progress=lambda done, total: 1 / (total - done))


def test_a_failure_to_say_done_loses_nothing(caplog):
    shelf = Shelf()
    shelf.done = lambda *_: 1 / 0
    assert_same(DATA, tp.decode(offer(shelf), source=shelf, timeout=0.2))
    assert "was not told" in caplog.text


def static(shelf, headers=None, status=206, shift=0):
    def answer(request):
        if request.command == "POST":
            return 405, {}, b""
        (body,) = shelf.bodies.values()
        start, last = (int(n) + shift for n in request.headers["Range"][6:].split("-"))
        if status == 200:
            return 200, {}, bytes(body)
        ranged = {"Content-Range": f"bytes {start}-{last}/{body.size}", **(headers or {})}
        return status, ranged, body.read(start, last + 1 - start)

    return answer


def test_a_server_that_ignores_range_or_answers_another_is_noticed():
    shelf = Shelf()
    message = offer(shelf)
    with http_server(static(shelf, status=200)) as url:
        assert_same(DATA, tp.decode(message, source=url))
        with pytest.raises(tp.TransferError, match="ignores Range"):
            tp.decode(message, source=url, lazy=True)[9000:9001]
    with (
        http_server(static(shelf, shift=1)) as url,
        pytest.raises(tp.TransferError, match="another range"),
    ):
        tp.decode(message, source=url)


def test_a_response_without_a_length_and_a_retry_after_are_understood():
    shelf, times = Shelf(), []
    message, serve = offer(shelf), static(shelf, {"Content-Length": None})

    def answer(request):
        times.append(time.monotonic())
        return (429, {"Retry-After": 1}, b"") if len(times) == 1 else serve(request)

    with http_server(answer) as url:
        assert_same(DATA, tp.decode(message, source=url))
    assert times[1] - times[0] >= 0.9


def test_connections_are_kept_alive_and_a_stale_one_is_replaced():
    with (
        tp.serve(timeout=0.5) as server,
        FaultyProxy(server.url) as proxy,
        tp.connect(proxy.url) as link,
    ):
        message = offer(server)
        for _ in range(5):
            tp.decode(message, source=link)
        assert proxy.connections == 1
        eventually(lambda: not server._listener._clients)
        assert_same(DATA, tp.decode(message, source=link))


def test_a_distant_server_is_read_over_several_connections(server):
    value = np.arange(3_000_000)
    with FaultyProxy(server.url) as proxy, tp.connect(proxy.url) as link:
        link._client.round_trip = 0.05
        assert_same(value, tp.decode(offer(server, value, chunk_size=None), source=link))
        assert proxy.connections >= 3


SENDER = """
    import sys, numpy as np, tensorpost as tp
    server = tp.serve()
    print(server.url, tp.encode(np.arange(6_000_000), provider=server).hex(), flush=True)
    sys.stdin.read()
"""
PEER = """
    import sys, numpy as np, tensorpost as tp
    link, value = tp.connect(sys.argv[1]), np.arange(2_000_000)
    print(flush=True)
    while True:
        tp.decode(bytes.fromhex(sys.argv[2]), source=link)
        link.release(tp.encode(value, provider=link))
"""


@pytest.mark.parametrize("after", [0, 0.005, 0.02])
def test_killing_the_sender_ends_the_receiver_in_an_error_or_whole(after):
    with running(command(SENDER)) as sender:
        url, message = sender.stdout.readline().decode().split()
        threading.Timer(after, sender.kill).start()
        with pytest.raises(tp.TransferError):
            while True:
                assert_same(
                    np.arange(6_000_000), tp.decode(bytes.fromhex(message), source=url, timeout=0.5)
                )


def test_killing_peers_leaves_the_server_sound():
    rng, value = random.Random(0), np.arange(2_000_000)
    with tp.serve(uploads=True, timeout=0.5) as server:
        message = offer(server, value, chunk_size=None)
        for _ in range(8):
            with running(command(PEER, server.url, message.hex())) as peer:
                peer.stdout.readline()
                time.sleep(rng.random() / 8)
            assert_same(value, tp.decode(message, source=server.url))
        eventually(lambda: not server._listener._clients)
        eventually(
            lambda: all(u.spool is None for u in server._routes.uploads._uploads.copy().values())
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_a_server_runs_and_a_clean_exit_with_live_references():
    code = """
        import os, warnings, numpy as np, tensorpost as tp
        warnings.simplefilter("ignore", DeprecationWarning)
        server, value = tp.serve(), np.arange(3_000_000)
        link, message = tp.connect(server.url), tp.encode(value, provider=server)
        held = tp.decode(message, source=link, lazy=True)
        held[:5]
        if os.fork() == 0:
            assert (tp.decode(message, source=link) == value).all()
            try:
                tp.encode(value, provider=server)
            except tp.TransferError:
                server.close()
                raise SystemExit(0)
            raise SystemExit(1)
        assert os.wait()[1] == 0
        assert (tp.decode(message, source=link) == value).all()
    """
    with running(command(code), stderr=-1) as process:
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 0)


def test_a_child_can_work_though_its_parent_was_busy_at_the_fork():
    code = """
        import os, signal, threading, time, warnings, torch, tensorpost as tp
        from tensorpost.arrays.staging import ring_for
        warnings.simplefilter("ignore", DeprecationWarning)
        provider, strided = tp.MemoryProvider(ttl=0.1), torch.ones(8)[::2]
        tp.encode(strided, provider=provider, inline_limit=0)
        holder = threading.Thread(target=provider._changed.acquire)
        holder.start(), holder.join()
        slots = ring_for(strided.device)._slots
        while not slots.empty():
            slots.get()
        if os.fork() == 0:
            signal.alarm(30)
            tp.encode(strided, provider=provider, inline_limit=0)
            while provider.stats()["references"]:
                time.sleep(0.05)
            os._exit(0)
        assert os.wait()[1] == 0
    """
    with running(command(code)) as process:
        assert process.wait(60) == 0


def test_a_clean_exit_in_the_middle_of_transfers():
    code = """
        import threading, urllib.request, torch, tensorpost as tp
        server, strided = tp.serve(), [torch.ones(3000, 3000)[:, ::2] for _ in range(3)]
        message, flowing = tp.encode(strided, provider=server), threading.Event()
        url = f"{server.url}/{tp.inspect(message)['references'][0]['id']}"
        def read():
            try:
                while True:
                    with urllib.request.urlopen(url) as response:
                        while response.read(1 << 20):
                            flowing.set()
            except Exception:
                pass
        threading.Thread(target=read, daemon=True).start()
        flowing.wait()
        batches = tp.iter_fetch(tp.decode(message, source=server.url, lazy=True), batch_bytes=1)
        next(batches)
    """
    for _ in range(3):
        with running(command(code), stderr=-1) as process:
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 0)
