"""When a call has returned or raised, nothing writes to the caller's memory."""

import io
import signal
import sys
import threading
import time

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.buffers import threads
from tests.support.network import FaultyProxy, Shelf, always
from tests.support.processes import eventually

ONES = np.ones(100_000)


class Gated(io.BytesIO):
    """After one chunk, a read blocks until the gate opens, and then writes."""

    def __init__(self, data):
        super().__init__(data)
        self.blocked, self.gate = threading.Event(), threading.Event()

    def readinto(self, buffer):
        if self.tell() >= 9000:
            self.blocked.set()
            self.gate.wait(20)
        return super().readinto(buffer[:9000])


class Interruptible(Gated):
    def interrupt(self):
        threading.Timer(0.05, self.gate.set).start()


class Wrapper:
    """It forwards `interrupt` to a stream that it is not blocked in."""

    def __init__(self, data):
        self.inner = Gated(data)

    def __getattr__(self, name):
        return (lambda: None) if name == "interrupt" else getattr(self.inner, name)


@pytest.mark.parametrize("kind", [Gated, Interruptible, Wrapper])
@pytest.mark.parametrize("ending", [tp.TransferTimeoutError, tp.TransferCancelledError, KeyError])
def test_a_read_that_outlives_its_call_never_reaches_the_target(kind, ending):
    shelf, stream, target = Shelf(), kind(ONES.tobytes()), np.zeros_like(ONES)
    message = tp.encode(ONES, provider=shelf, chunk_size=9000)
    shelf.open = lambda *_: stream
    options = {
        tp.TransferTimeoutError: {"timeout": 0.1},
        tp.TransferCancelledError: {"cancel": stream.blocked},
        KeyError: {"progress": lambda done, total: done and stream.blocked.wait() and {}[0]},
    }[ending]
    with pytest.raises(ending):
        tp.decode(message, source=shelf, into=target, **options)
    target[:] = 2
    stream.gate.set()
    eventually(lambda: stream.closed)
    assert (target == 2).all()


def test_a_stalled_server_and_an_unread_message_time_out(server):
    message = tp.encode(ONES, provider=server)
    for fault in [("stall", "down", 9999), ("status", None, 503)]:
        with (
            FaultyProxy(server.url, always(*fault)) as proxy,
            pytest.raises(tp.TransferTimeoutError),
        ):
            tp.decode(message, source=proxy.url, timeout=0.2)
    with pytest.raises(tp.TransferTimeoutError):
        server.wait(message, timeout=0.05)


def test_a_slow_progress_callback_is_no_timeout():
    shelf = Shelf()
    message = tp.encode(ONES, provider=shelf)
    got = tp.decode(message, source=shelf, timeout=0.3, progress=lambda n, _: n and time.sleep(0.4))
    assert got.all()


def test_a_users_source_has_every_hook_of_a_built_in(tmp_path):
    together, target, addresses = threading.Barrier(3, timeout=20), np.zeros_like(ONES), []

    class InPlace(io.BytesIO):
        def wait_readable(self):
            pass

        def readinto(self, buffer):
            addresses.append(np.shares_memory(np.asarray(buffer), target))
            return super().readinto(buffer)

    class Parallel(Shelf):
        spill_policy = tp.SpillPolicy(0, tmp_path)

        def stream_count(self, nbytes):
            return 3

        def open(self, ref, start, stop):
            together.wait()
            return InPlace(self.bodies[ref].read(start, stop - start))

    shelf = Parallel()
    message = tp.encode(ONES, provider=shelf, chunk_size=100_000)
    tp.decode(message, source=shelf, into=target)
    assert target.all() and addresses == [True] * 8
    tmp_path.rmdir()
    with pytest.raises(tp.TransferError, match="cannot spill"):
        Parallel().relay(message, source=shelf)

    class Local(tp.Source):
        is_local, damage_advice = True, "replace the tape"

        def open(self, ref, start, stop):
            opened.append(threading.current_thread())
            return io.BytesIO(bytes(stop - start))

    opened = []
    with pytest.raises(tp.CorruptError, match="replace the tape"):
        tp.decode(message, source=Local())
    assert opened == [threading.current_thread()]


def test_a_stream_that_miscounts_is_named():
    class Boastful:
        def readinto(self, buffer):
            return len(buffer) + 1

    shelf = Shelf()
    shelf.open = lambda *_: Boastful()
    with pytest.raises(tp.TransferError, match="readinto returned"):
        tp.decode(tp.encode(ONES, provider=shelf), source=shelf, timeout=0.3)


@pytest.fixture
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda nbytes: 3)


class Work:
    def __init__(self, seconds):
        self.seconds, self.log = seconds, []

    def __call__(self, item):
        if threading.current_thread() is not threading.main_thread():
            time.sleep(self.seconds)
        self.log.append(item)

    def assert_over(self):
        at_the_end = len(self.log)
        time.sleep(2 * self.seconds)
        assert len(self.log) == at_the_end


def test_ctrl_c_at_any_line_of_map_threads_leaves_no_work_running(three_threads):
    def run(strike_at):
        work, lines, earlier = Work(0.003), [], sys.gettrace()

        def trace(frame, event, argument):
            if frame.f_code.co_filename != threads.__file__:
                return None
            lines.append(frame.f_lineno)
            if len(lines) == strike_at:
                raise KeyboardInterrupt
            return trace

        try:
            sys.settrace(trace)
            threads.map_threads(work, range(5), 0)
        except KeyboardInterrupt:
            pass
        else:
            assert len(work.log) == 5
        finally:
            sys.settrace(earlier)
        work.assert_over()
        return len(lines)

    steps = run(None)
    assert steps > 40
    for step in range(1, steps + 10):
        run(step)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
def test_ctrl_c_again_and_again_still_waits(three_threads):
    finished, begun = [], threading.Event()

    def work(item):
        if threading.current_thread() is threading.main_thread():
            begun.wait()
        elif not begun.is_set():
            begun.set()
            for _ in range(5):
                time.sleep(0.03)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.1)
            finished.append(item)

    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.map_threads(work, range(2), 0)
        assert finished
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_a_workers_error_is_raised_once_the_others_have_stopped(three_threads):
    work = Work(0.02)

    def fail_elsewhere(item):
        if threading.current_thread() is threading.main_thread():
            eventually(lambda: work.log)
        else:
            work(item)
            raise MemoryError

    with pytest.raises(MemoryError):
        threads.map_threads(fail_elsewhere, range(50), 0)
    work.assert_over()
