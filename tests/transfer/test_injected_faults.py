"""An error at every step of a download, for each way to receive and each encoding.

A step is a place where a function of the package is entered, or where a built-in that it called
returns. A run without faults finds them. Each then fails once, at a seeded visit, with a seeded
error. Ctrl-C strikes only the caller's thread, as the real one does.
"""

import contextlib
import io
import itertools
import os
import random
import sys
import threading
import time
import types
from collections import Counter

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.arrays import staging
from tensorpost.mailbox.receiving import _Incoming
from tensorpost.transfer import worker
from tensorpost.transfer.chunks import Chunks
from tests.support.network import Shelf

PACKAGE = os.path.dirname(tp.__file__)
ERRORS = [MemoryError, OSError, KeyboardInterrupt]
OLD = np.random.default_rng(0).standard_normal((3, 500), np.float32).astype(np.float16)
OLD[0, :100] = 0  # a small array of nothing but noise would not be compressed
NEW = OLD.copy()
NEW[:, ::3] *= 2


class Injector:
    """Counts steps from the first report of progress on, and raises at one of them."""

    def __init__(self, step=None, visit=0, error=None):
        self.step, self.visit, self.error = step, visit, error
        self.visits, self.armed, self.struck = Counter(), False, False

    def progress(self, done, total):
        self.armed = True

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if self.armed and event in ("call", "c_return") and code.co_filename.startswith(PACKAGE):
            thread = threading.current_thread()
            if thread is threading.main_thread() or thread.name == "tensorpost-download":
                step = code.co_filename, frame.f_lineno, event, thread is threading.main_thread()
                self.visits[step] += 1
                if step == self.step and self.visits[step] == self.visit and can_raise(frame):
                    self.struck = True
                    raise self.error("injected")

    def __enter__(self):
        threading.setprofile(self)
        sys.setprofile(self)

    def __exit__(self, *_):
        self.armed = False
        sys.setprofile(None)
        threading.setprofile(None)


def can_raise(frame):
    """Python only prints an error from a finalizer."""
    return frame is None or (frame.f_code.co_name != "__del__" and can_raise(frame.f_back))


def join_workers():
    for thread in threading.enumerate():
        if thread.name in ("tensorpost-download", "tensorpost-work"):
            thread.join(20)
            assert not thread.is_alive()


class TwoStreams(Shelf):
    def stream_count(self, nbytes):
        return 2


def decoder(data, **fixed):
    return lambda **options: tp.decode(data, **fixed, **options)


def by_reference(provider, source, value, options):
    message = tp.encode(value, provider=provider, inline_limit=0, **options)
    return decoder(message, source=source)


def after_the_download(report):
    """Ctrl-C while a peer says "done" must leave it open whether the server has heard."""
    return lambda *arguments: sys.setprofile(None) or report(*arguments)


def from_mailbox(server, site, value, options):
    deliveries = []

    def receive(**receiving):
        if not deliveries or "done" in deliveries[-1].state().values():  # a failed one stays
            deliveries.append(server.send(value, task_id=1, inline_limit=0, **options))
        return site.receive(1, **receiving)

    return receive


def from_ranks(value, options):
    def rows(tree, start, stop):
        return {"w": tp.Shard(tree["w"][start:stop], shape=OLD.shape, offset=(start, 0))}

    provider, parts = tp.MemoryProvider(), []
    for box in ((0, 2), (2, 3)):
        own = options | ({"base": rows(options["base"], *box)} if "base" in options else {})
        message = tp.encode(rows(value, *box), provider=provider, inline_limit=0, **own)
        parts.append((message, provider))
    return lambda **options: tp.decode_shards(parts, **options)


def receiver(way, value, options, stack, folder):
    if way == "message":
        return decoder(tp.encode(value, **options))
    if way == "frames":
        return decoder(tp.encode_frames(value, **options))
    if way == "stream":
        data = tp.encode(value, **options)
        return lambda **options: tp.read(io.BytesIO(data), **options)
    if way in ("file", "views"):
        (folder / "m.tp").write_bytes(tp.encode(value, **options))
        if way == "views":
            return lambda into, **options: tp.load(folder / "m.tp", copy=False, **options)
        return lambda **options: tp.load(folder / "m.tp", **options)
    if way == "checkpoint":
        tp.save(value, folder)
        return lambda **options: tp.load(folder, **options)
    if way == "ranks":
        return from_ranks(value, options)
    if way in ("http", "mailbox"):
        server = stack.enter_context(tp.serve())
        site = stack.enter_context(tp.connect(server.url))
        return (by_reference if way == "http" else from_mailbox)(server, site, value, options)
    provider = {
        "store": tp.Store(folder),
        "bucket": tp.Store(f"memory://{folder.name}"),
        "own source": TwoStreams(),
    }.get(way, tp.MemoryProvider())
    receive = by_reference(provider, provider, value, options)
    if way == "lazy":
        return lambda into, **options: tp.fetch(receive(lazy=True, **options))
    return receive


def target_for(encoding):
    """The base, as tensors whose memory is contiguous or not."""
    memory = torch.zeros(3, 1000, dtype=torch.float32 if encoding == "cast" else torch.float16)
    target = memory[:, ::2] if "strided" in encoding else memory.view(-1)[:1500].view(3, 500)
    return memory, {"w": target.copy_(torch.from_numpy(OLD))}


MAKE_NEW_ARRAYS = ["lazy", "views"]
WAYS = ["message", "frames", "stream", "file", "memory", "own source", "store", "http", "lazy"]
WAYS += ["mailbox", "ranks"]
ENCODINGS = {
    "plain": {},
    "compressed": {"compress": True},
    "quantized": {"quantize": 8},
    "strided delta": {},
}
CASES = [
    *itertools.product(WAYS, ENCODINGS),
    *itertools.product(["checkpoint", "bucket", "views"], ["plain"]),
    ("checkpoint", "cast"),
    ("own source", "cast"),
    ("ranks", "tiled delta"),
]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(("way", "encoding"), CASES)
def test_a_run_ends_exact_or_in_an_error_and_a_second_completes_it(
    way, encoding, tmp_path, monkeypatch
):
    monkeypatch.setattr(staging, "_SLOT_PATIENCE", 0.01)  # only to save time
    monkeypatch.setattr(_Incoming, "report", after_the_download(_Incoming.report))
    rng, value = random.Random(way + encoding), {"w": torch.from_numpy(NEW)}
    options = dict(ENCODINGS.get(encoding, {}))
    if "delta" in encoding:
        options["base"] = target_for(encoding)[1]
    stored = tp.inspect(tp.encode(value, **options))["size"]
    assert (stored < NEW.nbytes) == (encoding not in ("plain", "cast"))
    options |= {"chunk_size": stored // 3, "split": 2 if "tiled" in encoding else None}

    def attempt(receive, injector):
        memory, target = target_for(encoding)
        given = {"into": target, "base": target if "delta" in encoding else None}
        given["cast"] = encoding == "cast"
        try:
            with injector:  # a worker that dies at its first step is found by the timeout
                timeout = 0.2 if injector.step else 30
                got = receive(progress=injector.progress, timeout=timeout, **given)
        except (tp.TensorpostError, *ERRORS) as error:
            assert injector.struck or isinstance(error, tp.TransferTimeoutError)
            assert "that were wanted" not in str(error), "a chunk was placed twice, or not at all"
            at_the_end = memory.numpy().tobytes()
            join_workers()
            assert memory.numpy().tobytes() == at_the_end, "a later write"
            got = receive(**given)
        assert torch.equal(got["w"], expected), (injector.step, injector.error)
        assert way in MAKE_NEW_ARRAYS or got["w"] is target["w"]
        return injector

    with contextlib.ExitStack() as stack:
        receive = receiver(way, value, options, stack, tmp_path)
        expected = receive(into=None, base=options.get("base"))["w"]  # it imports, and connects
        tolerance = 0.1 if encoding == "quantized" else 0
        torch.testing.assert_close(expected, value["w"], rtol=0, atol=tolerance)
        steps = sorted(attempt(receive, Injector()).visits.items())
        struck = 0
        for step, visits in steps:
            error = rng.choice(ERRORS if step[-1] else ERRORS[:2])
            struck += attempt(receive, Injector(step, rng.randint(1, visits), error)).struck
    assert struck > 0.8 * len(steps) > 20


def test_a_block_that_takes_several_copies_is_never_left_half_patched():
    """It would be neither the base nor the result, and no second call could mend it."""
    old = torch.zeros(3, 700, 200, dtype=torch.float64)
    new = old.clone()
    new[:, ::50, 0] = 1
    message, memory = tp.encode(new, base=old), torch.zeros(3, 700, 201, dtype=torch.float64)
    target = memory[:, :, :200]

    class Interrupter(torch.overrides.TorchFunctionMode):
        """Ctrl-C before or after one of the copies. It sees those of compiled code too."""

        def __init__(self, moment):
            self.moment, self.moments = moment, 0

        def tick(self, function):
            if function is torch.Tensor.copy_:
                self.moments += 1
                if self.moments == self.moment:
                    raise KeyboardInterrupt

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.tick(function)
            result = function(*args, **kwargs or {})
            self.tick(function)
            return result

    with Interrupter(None) as counter:
        tp.decode(message, base=target, into=target)
    assert counter.moments > 4
    for moment in range(1, counter.moments + 1):
        memory.zero_()
        with pytest.raises(KeyboardInterrupt), Interrupter(moment):
            tp.decode(message, base=target, into=target)
        assert torch.equal(tp.decode(message, base=target, into=target), new)


def test_an_error_just_after_a_chunk_was_placed_does_not_place_it_again(monkeypatch):
    shelf, value = Shelf(), {"w": torch.from_numpy(NEW)}
    message = tp.encode(value, provider=shelf, inline_limit=0, quantize=8, chunk_size=500)
    placed, errors = [], [OSError("no clock")]
    place = Chunks.place_verified

    def clock():
        if placed and errors:
            raise errors.pop()
        return time.monotonic()

    monkeypatch.setattr(Chunks, "place_verified", lambda *a: placed.append(a[1]) or place(*a))
    monkeypatch.setattr(worker, "time", types.SimpleNamespace(monotonic=clock))
    assert torch.allclose(tp.decode(message, source=shelf)["w"], value["w"], atol=0.1)
    assert not errors and placed == [0, 1, 2, 3]
