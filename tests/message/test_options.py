"""A wrong option fails at once, and clearly, on every call that takes options."""

import asyncio
import inspect
import io

import numpy as np
import pytest
import torch

import tensorpost as tp

VALUE = {"w": np.ones(2)}
MESSAGE = tp.encode(VALUE)


class Untouchable(io.RawIOBase):
    def readinto(self, *_):
        raise AssertionError("the stream was used before the options were checked")

    write = readinto


async def untouched(*_):
    yield pytest.fail("the stream was used before the options were checked")


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """The calls that encode, and those that decode. No mail is waiting, and no file exists."""
    path = tmp_path_factory.mktemp("options") / "none"
    with tp.serve(uploads=True) as server, tp.connect(server.url) as peer:
        encoding = [
            lambda **o: tp.encode(VALUE, **o),
            lambda **o: tp.encode_frames(VALUE, **o),
            lambda **o: tp.write(VALUE, Untouchable(), **o),
            lambda **o: tp.save(VALUE, path, **o),
            lambda **o: tp.save_in_background(VALUE, path, **o),
            lambda **o: asyncio.run(tp.encode_async(VALUE, **o)),
            lambda **o: asyncio.run(tp.write_async(VALUE, untouched, **o)),
            lambda **o: tp.DeltaEncoder(**o),
            lambda **o: tp.DeltaEncoder().encode(VALUE, **o),
            lambda **o: server.send(VALUE, task_id=1, **o),
            lambda **o: peer.send(VALUE, task_id=1, **o),
            lambda **o: tp.Streamer(server, **o),
            lambda **o: tp.Publisher(server, "policy", **o),
        ]
        decoding = [
            lambda **o: tp.decode(MESSAGE, **o),
            lambda **o: tp.decode_shards([MESSAGE], **o),
            lambda **o: tp.read(Untouchable(), **o),
            lambda **o: tp.load(path, **o),
            lambda **o: asyncio.run(tp.decode_async(MESSAGE, **o)),
            lambda **o: asyncio.run(tp.read_async(untouched(), **o)),
            lambda **o: server.receive(1, timeout=0, **o),
            lambda **o: server.collect(1, deadline=0, **o),
            lambda **o: peer.receive(1, timeout=0, **o),
            lambda **o: peer.receive_next(timeout=0, **o),
            lambda **o: tp.Subscriber(server.url, "policy").pull(timeout=0.1, **o),
        ]
        yield {"encode": encoding, "decode": decoding, "both": encoding + decoding}
    assert not path.exists()


@pytest.mark.parametrize(
    ("side", "options", "said"),
    [
        ("both", {"registri": None}, "registri"),
        ("both", {"registry": {}}, "registry must be a Registry, not a dict"),
        ("both", {"registry": tp.Registry}, "registry must be a Registry"),
        ("both", {"key": "secret"}, "key must be at least 16"),
        ("encode", {"dtype": torch.int8}, "dtype must be one of floats"),
        ("encode", {"shared": "no"}, "shared must be True or False"),
        ("decode", {"arrays": "numpi"}, "numpi"),
        ("decode", {"cast": torch.bfloat16}, "cast must be True or False"),
        ("decode", {"strict": "no"}, "strict must be True or False"),
        ("decode", {"rename": "module."}, "rename must be a function or a mapping"),
        ("decode", {"limits": 5}, "limits must be a Limits"),
        ("decode", {"device": "nowhere"}, "device='nowhere' cannot be used"),
    ],
)
def test_a_wrong_option_fails_at_once(calls, side, options, said):
    for call in calls[side]:
        with pytest.raises(TypeError if said == "registri" else ValueError, match=said):
            call(**options)


def test_a_misspelt_option_gets_the_nearest_name_or_all():
    with pytest.raises(tp.TensorpostError, match="no option compres=; did you mean compress="):
        tp.DeltaEncoder(compres=True)
    with pytest.raises(tp.TensorpostError, match=r"no option zzz=; it has .*strict, cast"):
        tp.decode(MESSAGE, zzz=1)
    with pytest.raises(tp.TensorpostError, match=r"no option dtype=; pass into= .* cast=True"):
        tp.load("none", dtype=torch.bfloat16)


def test_an_option_of_the_other_side_is_named_as_such():
    with pytest.raises(tp.TensorpostError, match="no option compress=; only the sender"):
        tp.decode(MESSAGE, compress=True)
    with pytest.raises(tp.TensorpostError, match="no option select=; only the receiver"):
        tp.encode(VALUE, select="w")


def test_a_fetch_checks_its_options_too():
    tree = tp.decode(MESSAGE, lazy=True)
    for call in (tp.fetch, tp.iter_fetch):
        with pytest.raises(ValueError, match=r"cancel must be a threading\.Event"):
            call(tree, cancel=True)


def test_every_public_call_types_its_options():
    members = [getattr(tp, name) for name in tp.__all__]
    members += [member for cls in members if isinstance(cls, type) for member in vars(cls).values()]
    found = {
        function.__qualname__: function.__annotations__.get("options")
        for function in members
        if inspect.isfunction(function) and function.__code__.co_flags & inspect.CO_VARKEYWORDS
        if function.__name__ not in ("__array__", "_replace")  # numpy's and the dataclasses'
    }
    assert len(found) > 15 and [n for n, kind in found.items() if "Unpack[" not in str(kind)] == []
