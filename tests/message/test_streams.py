import io
import os
import socket
import threading
import tracemalloc

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same


class Dribble(io.RawIOBase):
    """It cannot seek, and moves a few bytes a call."""

    def __init__(self, data=b"", step=1009):
        self.buffer, self.step = io.BytesIO(data), step

    def write(self, data):
        return self.buffer.write(data[: self.step])

    def readinto(self, buffer):
        return self.buffer.readinto(buffer[: self.step])


class Minimal:
    def __init__(self):
        self.data = b""

    def write(self, data):
        self.data += data

    def read(self, n):
        taken, self.data = self.data[:n], self.data[n:]
        return taken


def test_messages_follow_each_other_through_short_reads_and_writes(weights):
    values, raw, minimal = [weights, None, {"again": weights["counts"]}], Dribble(), Minimal()
    for stream in (raw, minimal):
        for value in values:
            tp.write(value, stream)
    for stream in (Dribble(raw.buffer.getvalue(), 7919), minimal):
        assert_same(values, [tp.read(stream) for _ in values])
        with pytest.raises(EOFError):
            tp.read(stream)


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_large_message_crosses_in_bounded_memory(kind):
    if kind == "pipe":
        ends = os.pipe()
        reader, writer = open(ends[0], "rb", buffering=0), open(ends[1], "wb")  # noqa: SIM115
    else:
        ends = socket.socketpair()
        reader, writer = ends[0].makefile("rb"), ends[1].makefile("wb")
    value, target = np.arange(16_000_000)[::2], np.zeros(8_000_000, int)
    with reader, writer:
        tracemalloc.start()
        sender = threading.Thread(target=tp.write, args=(value, writer))
        sender.start()
        tp.read(reader, into=target)
        sender.join()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < value.nbytes / 2 and (value == target).all()


def test_an_end_inside_a_message_is_corruption():
    message = tp.encode({"a": np.arange(4)})
    for size in range(1, len(message)):
        with pytest.raises(tp.CorruptError, match="truncated"):
            tp.read(io.BytesIO(message[:size]))


def test_a_message_that_cannot_be_decoded_does_not_spoil_the_next(weights):
    stream = io.BytesIO(tp.encode([weights, len], allow_pickle=True) + tp.encode("next"))
    with pytest.raises(tp.DecodeError, match="allow_pickle"):
        tp.read(stream)
    assert tp.read(stream) == "next"


def test_nothing_is_written_for_a_value_that_is_refused():
    stream = io.BytesIO()
    with pytest.raises(tp.EncodeError):
        tp.write([np.ones(9), len], stream)
    assert not stream.getvalue()


def test_streams_take_the_options_of_encode_and_decode(weights, server):
    stream = io.BytesIO()
    tp.write(weights, stream, provider=server, key=bytes(16), compress=True)
    stream.seek(0)
    assert_same(weights, tp.read(stream, source=server.url, key=bytes(16)))


def test_a_failed_write_leaves_no_reference(weights, server):
    closed = io.BytesIO()
    closed.close()
    with pytest.raises(tp.TransferError):
        tp.write(weights, closed, provider=server)
    assert server.stats()["references"] == 0


def test_mistakes():
    closed, blocked = io.BytesIO(), Dribble()
    closed.close()
    blocked.write = blocked.readinto = lambda data: None
    for stream, said in [
        (io.StringIO(), "binary"),
        ("a.tp", "binary"),
        (closed, "closed"),
        (blocked, "blocking"),
    ]:
        with pytest.raises(tp.TensorpostError, match=said):
            tp.write(1, stream)
        with pytest.raises(tp.TensorpostError, match=said):
            tp.read(stream)
    with pytest.raises(tp.TensorpostError, match=r"tensorpost\.load"):
        tp.read(io.BytesIO(), lazy=True)


def test_with_a_snapshot_an_array_may_change_during_the_write():
    array = np.zeros(1 << 20)

    class Training(io.BytesIO):
        def write(self, data):
            array[:] += 1
            return super().write(data)

    tp.write(array, stream := Training(), snapshot=True)
    assert array.all() and not tp.decode(stream.getvalue()).any()
