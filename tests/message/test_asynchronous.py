import asyncio
import contextlib
import gc
import io
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.message import asynchronous
from tensorpost.testing import assert_same
from tests.support.network import Shelf


@contextlib.asynccontextmanager
async def connected():
    """A reader, and the writer at its far end."""
    near, far = socket.socketpair()
    reader, unused = await asyncio.open_connection(sock=near)
    _, writer = await asyncio.open_connection(sock=far)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()
        unused.transport.abort()


async def in_pieces(data, size):
    for start in range(0, len(data), size):
        yield b""
        yield data[start : start + size]


async def cancel_often(task):
    while not task.done():
        task.cancel()
        await asyncio.sleep(0.001)
    assert task.cancelled()


def test_messages_follow_each_other_on_a_socket(weights, server):
    values = [weights, None, {"again": weights["counts"]}]

    async def main():
        async with connected() as (reader, writer):

            async def send():
                for value in values:
                    await tp.write_async(value, writer)
                writer.write(await tp.encode_async(weights, provider=server, key=bytes(16)))
                writer.write_eof()

            sending = asyncio.create_task(send())
            assert_same(values, [await tp.read_async(reader) for _ in values])
            assert_same(weights, await tp.read_async(reader, source=server, key=bytes(16)))
            with pytest.raises(EOFError):
                await tp.read_async(reader)
            await sending

    asyncio.run(main())


class Slotted:
    """It takes no weak reference, and gives the same buffer each time."""

    __slots__ = ("buffer", "stream")

    def __init__(self, data, size):
        self.stream, self.buffer = io.BytesIO(data), memoryview(bytearray(size))

    async def __anext__(self):
        if n := self.stream.readinto(self.buffer):
            return self.buffer[:n]
        raise StopAsyncIteration


@pytest.mark.parametrize("make", [in_pieces, Slotted])
@pytest.mark.parametrize("size", [7, 1000, 10**6])
def test_an_iterators_pieces_may_span_messages(make, size):
    values = [np.arange(5000), "two", {"three": np.ones(3)}]

    async def main():
        iterator = make(b"".join(map(tp.encode, values)), size)
        assert_same(values, [await tp.read_async(iterator) for _ in values])
        with pytest.raises(EOFError):
            await tp.read_async(iterator)
        await tp.read_async(in_pieces(tp.encode(1) * 2, size))

    asyncio.run(main())
    gc.collect()
    assert not asynchronous._unread


def test_a_slow_reader_holds_the_writer_back_and_memory_stays_bounded():
    value, target = np.arange(8_000_000), np.zeros(8_000_000, int)

    async def main():
        async with connected() as (reader, writer):
            sending = asyncio.create_task(tp.write_async(value, writer))
            while not writer.transport.get_write_buffer_size():
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)
            assert not sending.done() and writer.transport.get_write_buffer_size() < 2 << 20
            await tp.read_async(reader, into=target)
            await sending

    tracemalloc.start()
    try:
        asyncio.run(main())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < value.nbytes / 4 and (value == target).all()


def test_an_async_function_or_method_takes_the_pieces(weights):
    pieces = []

    class File:
        async def write(self, data):
            pieces.append(data)

    for stream in (File(), File().write):
        pieces.clear()
        asyncio.run(tp.write_async(weights, stream))
        assert_same(weights, tp.decode(b"".join(pieces)))
        assert {type(piece) for piece in pieces} == {bytes} and max(map(len, pieces)) <= 1 << 20


def test_an_idle_read_takes_no_thread_and_can_be_cancelled_without_loss():
    async def main():
        async with connected() as (reader, writer):
            threads = set(threading.enumerate())
            waiting = asyncio.create_task(tp.read_async(reader, timeout=0.01))
            await asyncio.sleep(0.1)
            assert set(threading.enumerate()) <= threads
            await cancel_often(waiting)
            cancel = threading.Event()
            asyncio.get_running_loop().call_later(0.06, cancel.set)
            with pytest.raises(tp.TransferCancelledError):
                await tp.read_async(reader, cancel=cancel)
            writer.write(tp.encode("late"))
            assert await tp.read_async(reader, cancel=threading.Event()) == "late"

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["timeout", "cancel", "eof"])
def test_a_message_that_stops_halfway(ending):
    message, target = tp.encode(np.ones(500_000)), np.zeros(500_000)

    async def main():
        async with connected() as (reader, writer):
            writer.write(message[:2_500_000])
            timeout = 0.3 if ending == "timeout" else 200
            reading = asyncio.create_task(tp.read_async(reader, into=target, timeout=timeout))
            await writer.drain()
            if ending == "cancel":
                await cancel_often(reading)
            else:
                if ending == "eof":
                    writer.write_eof()
                with pytest.raises(tp.CorruptError if ending == "eof" else tp.TransferTimeoutError):
                    await reading

    asyncio.run(main())
    assert not target[-1]


def test_a_failed_or_cancelled_write_leaves_no_reference(weights, server):
    async def broken(data):
        raise ConnectionResetError("gone")

    async def main():
        with pytest.raises(tp.TransferError, match="gone"):
            await tp.write_async(weights, broken, provider=server)
        stalled = asyncio.Event()

        async def stall(data):
            stalled.set()
            await asyncio.sleep(200)

        writing = asyncio.create_task(tp.write_async(weights, stall, provider=server))
        await stalled.wait()
        await cancel_often(writing)

    asyncio.run(main())
    assert server.stats()["references"] == 0


def test_a_cancelled_encode_leaves_no_reference_though_the_executor_is_busy(weights):
    offering, ended = threading.Event(), threading.Event()

    class Slow(Shelf):
        def offer(self, *arguments):
            offering.set()
            time.sleep(0.1)
            super().offer(*arguments)

    async def main(shelf):
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        task = asyncio.create_task(tp.encode_async(weights, provider=shelf))
        while not offering.is_set():
            await asyncio.sleep(0.001)
        loop.run_in_executor(None, ended.wait, 60)  # what is queued next waits, and is cancelled
        await cancel_often(task)
        ended.set()
        assert not shelf.bodies

    asyncio.run(main(Slow()))


@pytest.mark.parametrize("ending", ["cancelled often", "loop shut down", "closed"])
def test_decode_async_outlasts_a_write_in_progress(ending):
    reading, written, target = threading.Event(), threading.Event(), np.zeros(100_000)

    class Slow(io.BytesIO):
        def wait_readable(self):
            pass

        def readinto(self, buffer):
            reading.set()
            time.sleep(0.2)
            n = super().readinto(buffer)
            written.set()
            return n

    shelf = Shelf()
    message = tp.encode(np.ones(100_000), provider=shelf)
    shelf.open = lambda ref, start, stop: Slow(shelf.bodies[ref].read(start, stop - start))

    async def main():
        call = tp.decode_async(message, source=shelf, into=target)
        if ending == "closed":
            call.send(None)
            reading.wait()
            call.close()
            assert written.is_set()
            return
        task = asyncio.create_task(call)
        task.add_done_callback(lambda _: at_the_end.append(written.is_set()))
        await asyncio.to_thread(reading.wait)
        if ending == "cancelled often":
            await cancel_often(task)

    at_the_end = []
    asyncio.run(main())
    assert at_the_end == ([] if ending == "closed" else [True])


def test_each_kind_of_stream_is_refused_by_the_other_kind_of_call():
    class Iterable:
        def __aiter__(self):
            return in_pieces(b"", 1)

    async def main():
        async with connected() as (reader, writer):
            for stream in (reader, in_pieces(b"", 1)):
                with pytest.raises(tp.TensorpostError, match="read_async"):
                    tp.read(stream)
            for stream in (writer, main):
                with pytest.raises(tp.TensorpostError, match="write_async"):
                    tp.write(1, stream)
            for call, said in [
                (tp.read_async(io.BytesIO()), r"tensorpost\.read"),
                (tp.read_async(Iterable()), "aiter"),
                (tp.read_async(reader, lazy=True), r"tensorpost\.load"),
                (tp.read_async(reader, timeot=1), "did you mean timeout"),
                (tp.write_async(1, io.BytesIO()), r"tensorpost\.write"),
                (tp.write_async(len, writer), "builtin|len"),
                (tp.decode_async(b"", cancel=1), "threading.Event"),
            ]:
                with pytest.raises(tp.TensorpostError, match=said):
                    await call
            await tp.write_async("the first", writer)
            assert await tp.read_async(reader) == "the first"

    asyncio.run(main())
