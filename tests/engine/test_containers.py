"""Every read option on every container, and every write option on every container that takes it.

A container here is a function that stores a value and returns the call that reads it. An option is
a function that checks it, given such a container. A test fails if an option has no such function.
"""

import asyncio
import contextlib
import dataclasses
import io
import pickle
import threading
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorpost as tp
from tensorpost.integrations.dcp import Writer
from tensorpost.testing import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
KEY = bytes(range(32))


def state(shift=0):
    return {"a.w": torch.arange(6000.0).reshape(60, 100) + shift, "b.w": torch.ones(3) + shift}


def zeros(dtype=torch.float32):
    return {key: torch.zeros_like(tensor, dtype=dtype) for key, tensor in state().items()}


def message(value, folder, **options):
    return partial(tp.decode, bytearray(tp.encode(value, **options)))


def frames(value, folder, **options):
    return partial(tp.decode, [bytearray(frame) for frame in tp.encode_frames(value, **options)])


def references(value, folder, **options):
    data = tp.encode(value, **{"provider": tp.Store(folder), "inline_limit": 0, **options})
    return partial(tp.decode, data, source=folder)


def stream(value, folder, **options):
    tp.write(value, file := io.BytesIO(), **options)
    return lambda **more: tp.read(io.BytesIO(file.getvalue()), **more)


def asynchronous(value, folder, **options):
    data = bytearray(asyncio.run(tp.encode_async(value, **options)))
    return lambda **more: asyncio.run(tp.decode_async(data, **more))


def ranks(value, folder, **options):
    def part(rows):
        return {**value, "a.w": tp.Shard(value["a.w"][rows], (60, 100), (rows.start, 0))}

    parts = [tp.encode(part(rows), **options) for rows in (slice(0, 25), slice(25, 60))]
    return partial(tp.decode_shards, parts)


def file(value, folder, **options):
    tp.save(value, folder / "f.safetensors", **options)
    return partial(tp.load, folder / "f.safetensors")


def shards(value, folder, **options):
    tp.save_in_background(value, folder, max_shard_size=100, **options).result()
    return partial(tp.load, folder)


def open_file(value, folder, **options):
    tp.save(value, opened := io.BytesIO(), **options)
    return lambda **more: tp.load(io.BytesIO(opened.getvalue()), **more)


def run(value, folder, key=None, **options):
    tp.Checkpoints(folder, key=key).save(value, step=1, **options).result()
    return lambda key=None, **more: tp.Checkpoints(folder, key=key).load(**more)


def topic(value, folder, **options):
    publisher = tp.Publisher(folder, "t", **options)
    publisher.publish({**value, "b.w": torch.zeros(3)})
    publisher.publish(value)  # so that the version is a full copy and a delta

    def pull(key=None, limits=None, **more):
        subscriber = tp.Subscriber(folder, "t", key=key, limits=limits)
        subscriber.pull(**more)
        return subscriber.value

    return pull


def written_by(save, name):
    def container(value, folder):
        save(value, folder / name)
        return partial(tp.load, folder / name)

    container.__name__ = name
    return container


def pickled(value, path):
    path.write_bytes(pickle.dumps(value))


OURS = [
    message,
    frames,
    references,
    stream,
    asynchronous,
    ranks,
    file,
    shards,
    open_file,
    run,
    topic,
]
folder_of_ranks = written_by(lambda v, at: dcp.save(v, storage_writer=Writer(at)), "ranks")
stock_folder = written_by(lambda v, at: dcp.save(v, checkpoint_id=at), "dcp")
their_file = written_by(safetensors.torch.save_file, "their.safetensors")
PICKLES = [written_by(torch.save, "state.pt"), written_by(pickled, "state.pkl")]
CONTAINERS = [*OURS, folder_of_ranks, stock_folder, their_file, *PICKLES]
FILES = [file, shards, open_file, run]


def same(expected, got):
    assert_same(dict(sorted(expected.items())), dict(sorted(got.items())))


def reads_into(read):
    target = zeros()
    got = read(into=target)
    same(state(), target)
    assert got["a.w"] is target["a.w"]
    net = torch.nn.ModuleDict(
        {key[0]: torch.nn.ParameterDict({"w": t}) for key, t in zeros().items()}
    )
    read(into=net.to("meta"))
    same(state(), net.state_dict())
    columns = torch.zeros(60, 10)
    read(into={"a.w": tp.Shard(columns, (60, 100), (0, 20)), ...: ...})
    assert torch.equal(columns, state()["a.w"][:, 20:30])


def reads_select(read):
    assert_same(state()["b.w"], read(select="b.w"))
    same({"w": state()["a.w"]}, read(select="a"))


def reads_rename(read):
    same({key.upper(): tensor for key, tensor in state().items()}, read(rename=str.upper))


def reads_strict(read):
    target = {**zeros(), "more": torch.zeros(1)}
    with pytest.raises(tp.DecodeError, match="nothing was written"):
        read(into=target)
    with pytest.warns(tp.MismatchWarning, match=r"1 missing key \(more\)$"):
        read(into=target, strict=False)
    assert target["b.w"].all()


def reads_cast(read):
    read(into=(target := zeros(torch.float64)), cast=True)
    same({key: tensor.double() for key, tensor in state().items()}, target)


def reads_arrays(read):
    same({key: tensor.numpy() for key, tensor in state().items()}, read(arrays="numpy"))


def reads_lazy(read):
    tree = read(lazy=True)
    assert torch.equal(tree["a.w"][20:30, 5:7], state()["a.w"][20:30, 5:7])
    same(state(), tp.fetch(tree))


def reads_copy(read):
    got = read(copy=False)
    same(state(), got)


def reads_device(read):
    same(state(), read(device="cpu"))
    with pytest.raises(ValueError, match="device='nowhere'"):
        read(device="nowhere")


def reads_progress(read):
    seen = []
    read(progress=lambda *pair: seen.append(pair))
    assert seen == sorted(seen) and seen[-1][0] == seen[-1][1] >= 24_000


def reads_cancel(read):
    cancel = threading.Event()
    same(state(), read(cancel=cancel))
    cancel.set()
    with pytest.raises(tp.TransferCancelledError):
        read(cancel=cancel)


def reads_limits(read):
    same(state(), read(limits=tp.Limits(max_bytes=10**6)))
    for limits in (tp.Limits(max_bytes=20_000), tp.Limits(max_arrays=1)):
        with pytest.raises(tp.LimitError):
            read(limits=limits)


def reads_key(read):
    with pytest.raises(tp.DecodeError, match=r"unsigned|key="):
        read(key=KEY)


def reads_source(read):
    """A container that holds its own bytes has no use for it."""
    same(state(), read(**{"source": tp.MemoryProvider(), **getattr(read, "keywords", {})}))


def reads_with(**options):
    return lambda read: same(state(), read(**options))


READS = {
    name.removeprefix("reads_"): check
    for name, check in list(globals().items())
    if name.startswith("reads_")
}
del READS["with"]
READS |= {  # these change nothing here; `WRITES` has the values for which they matter
    "registry": reads_with(registry=tp.Registry()),
    "allow_pickle": reads_with(allow_pickle=True),
    "timeout": reads_with(timeout=60),
    "base": reads_with(base=zeros()),
}
NOT_READ = {stream: {"lazy"}, ranks: {"lazy"}, topic: {"lazy", "copy", "base", "source"}}
NOT_READ[run] = {"source", "timeout"}


@pytest.fixture(scope="module", params=CONTAINERS, ids=lambda container: container.__name__)
def stored(request, tmp_path_factory):
    return request.param, request.param(state(), tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize("option", tp.DecodeOptions.__annotations__)
def test_every_read_option_on_every_container(stored, option):
    container, read = stored
    is_refused = option in NOT_READ.get(container, ())
    with pytest.raises(tp.UsageError) if is_refused else contextlib.nullcontext():
        READS[option](read)


@dataclasses.dataclass
class Point:
    x: int


def writes_registry(store):
    registry = tp.Registry()
    registry.register(Point)
    read = store({**state(), "p": Point(1)}, registry=registry)
    assert read(registry=registry)["p"] == Point(1)
    assert_same(state()["b.w"], read(select="b.w"))
    with pytest.raises(tp.UnknownTypeError, match="Point"):
        read()


def writes_allow_pickle(store):
    read = store({**state(), "p": Point(1)}, allow_pickle=True)
    assert read(allow_pickle=True)["p"] == Point(1)
    with pytest.raises(tp.DecodeError, match="allow_pickle"):
        read()


def writes_key(store):
    read = store(state(), key=KEY)
    same(state(), read(key=KEY))
    for key in (None, KEY[::-1]):
        with pytest.raises(tp.DecodeError):
            read(key=key)


def writes_shared(store):
    config = [1]
    value = {**state(), "x": config, "y": config}
    value["view"] = value["b.w"][1:]
    kept, plain = store(value)(), store(value, shared=False)()
    assert kept["x"] is kept["y"] and kept["view"].data_ptr() == kept["b.w"][1:].data_ptr()
    assert plain["x"] is not plain["y"] and plain["x"] == plain["y"]


def writes_dtype(store):
    assert {tensor.dtype for tensor in store(state(), dtype=torch.float64)().values()} == {
        torch.float64
    }
    got = store(state(), dtype=lambda name: torch.bfloat16 if name == "b.w" else None)()
    same({**state(), "b.w": state()["b.w"].bfloat16()}, got)


def writes_base(store):
    read, target = store(state(), base=state()), state()
    same(state(), read(base=target, into=target))
    with pytest.raises(tp.BaseMismatchError):
        read(base=state(1))


def writes_quantize(store):
    error = (store(state(), quantize=8)()["a.w"] - state()["a.w"]).abs().max()
    assert 0 < error <= 6000 / 253


def writes_snapshot(store):
    read = store(value := state(), snapshot=True)
    value["a.w"] += 1
    same(state(), read())


def writes_provider(store):
    provider = tp.MemoryProvider()
    same(state(), store(state(), provider=provider, inline_limit=0)(source=provider))


def writes_receivers(store):
    provider = tp.MemoryProvider()
    read = store(state(), provider=provider, inline_limit=0, receivers=1)
    same(state(), read(source=provider))
    with pytest.raises(tp.ExpiredError):
        read(source=provider)


def writes_with(**options):
    return lambda store: reads_into(store(state(), **options))


WRITES = {
    name.removeprefix("writes_"): check
    for name, check in list(globals().items())
    if name.startswith("writes_")
}
WRITES |= {
    "compress": writes_with(compress=True),
    "split": writes_with(split=4),
    "chunk_size": writes_with(chunk_size=1001),
    "inline_limit": writes_with(inline_limit=100),
}
FOR_FILES = {"registry", "key", "allow_pickle", "shared", "dtype"}
NOT_WRITTEN = dict.fromkeys(FILES, tp.EncodeOptions.__annotations__.keys() - FOR_FILES)
NOT_WRITTEN[topic] = {"provider", "receivers", "base"}


@pytest.mark.parametrize("option", tp.EncodeOptions.__annotations__)
@pytest.mark.parametrize("container", OURS)
def test_every_write_option_on_every_container(container, option, tmp_path_factory):
    def store(value, **options):
        return container(value, tmp_path_factory.mktemp("written"), **options)

    is_refused = option in NOT_WRITTEN.get(container, ())
    with pytest.raises(TypeError, match="no option") if is_refused else contextlib.nullcontext():
        WRITES[option](store)


@pytest.mark.parametrize("wrong", ["false", 0, 1, None])
def test_every_switch_takes_only_a_bool(wrong):
    calls = {
        tp.EncodeOptions: partial(tp.encode, 1),
        tp.DecodeOptions: partial(tp.decode, tp.encode(1)),
    }
    switches = [
        (call, name)
        for group, call in calls.items()
        for name, hint in group.__annotations__.items()
        if hint.__origin__ is bool
    ]
    assert len(switches) == 9
    for call, name in switches:
        with pytest.raises(ValueError, match=f"{name} must be True or False"):
            call(**{name: wrong})
    assert tp.decode(tp.encode(1, shared=np.True_)) == 1
