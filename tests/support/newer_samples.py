"""Values that the first release cannot carry: graphs, any class, shards and other libraries."""

import array
import collections
import dataclasses
import io
import ipaddress
import re

import attrs
import msgspec
import numpy as np
import pydantic
import torch

import tensorpost as tp
from tests.codecs.values import need

CALLS = []


def activation(*arguments, **keywords):
    """Travels as a value. Decoding must never call it."""
    CALLS.append(len(arguments))


class Plain:
    def __init__(self, **attributes):
        for name, item in attributes.items():
            setattr(self, name, item)


class Slotted:
    __slots__ = ("a", "b")
    __init__ = Plain.__init__


class Stateful(Plain):
    def __getstate__(self):
        return 1, self.a

    def __setstate__(self, state):
        _, self.a = state


class Sized(Plain):
    def __new__(cls, *, size):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


class Reduced:
    def __init__(self, size):
        self.size = size

    def __reduce__(self):
        return Reduced, (self.size,), vars(self)


class Table(dict):
    pass


class Members(set):
    pass


class Pair(tuple):
    pass


class Grid(np.ndarray):
    pass


class Tagged(torch.Tensor):
    pass


class SiteError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Record:
    a: object


@attrs.frozen
class Attrs:
    a: object


class Model(pydantic.BaseModel):
    a: object


class Struct(msgspec.Struct):
    a: object


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(4.0))
        self.register_buffer("seen", torch.tensor(3))


REGISTRY = tp.Registry()
for target in [activation, Plain, Slotted, Stateful, Sized, Reduced, Table, Members, Pair, Grid]:
    REGISTRY.register(target, name=f"golden.{target.__name__}")
for target in [Tagged, SiteError, Record, Attrs, Model, Struct, Net]:
    REGISTRY.register(target, name=f"golden.{target.__name__}")


def tagged(value, note="note"):
    value.note = note
    return value


def sharing():
    parts = [[1], {"a": 2}, {3: 4}, {5}, (6, [7]), frozenset({8}), bytearray(b"9"), "text" * 64]
    parts += [collections.OrderedDict(w=np.arange(3)), Record((10,))]
    return [parts, parts[::-1]]


def cycles():
    ring, queue, members, inner = [], collections.deque(), set(), []
    ring.append({"ring": ring, "queue": queue, "w": torch.arange(3)})
    queue.append(ring)
    members.add(Slotted(a=members))
    inner.append(through_tuple := (inner, 1))
    keyed = Plain()
    keyed.table = {(keyed, 1): keyed}
    return [ring, members, through_tuple, keyed]


def instances():
    return [
        Plain(w=np.arange(3), act=activation, cls=Slotted),
        Slotted(a=1),
        Stateful(a=torch.ones(2)),
        tagged(Table(a=1)),
        tagged(Members({1, 2})),
        tagged(np.eye(2).view(Grid)),
        tagged(torch.ones(2).as_subclass(Tagged)),
        tagged(SiteError("north", 3)),
        Attrs(1),
        Model(a=2),
        Struct(3),
    ]


def constructed():
    reduced = Reduced(3)
    reduced.me = reduced
    return [Sized(size=2), reduced, tagged(Pair((1, np.arange(2))))]


def standard():
    failure = FileNotFoundError(2, "no such file", "a.txt")
    failure.__cause__ = KeyError("w")
    return [
        failure,
        re.compile("a+", re.I),
        array.array("d", [1.5]),
        io.BytesIO(b"state"),
        ipaddress.ip_network("10.0.0.0/8"),
        collections.ChainMap({"a": 1}, {"b": 2}),
        collections.UserList([1]),
    ]


def matrix():
    return np.arange(24, dtype="f4").reshape(4, 6)


def steps(levels):
    """Each group of 64 has the scale `levels`, so its whole numbers are quantized exactly."""
    values = (np.arange(200) % (2 * levels + 1) - levels).astype("f4")
    values[::64], values[5] = levels, np.inf
    return [values, torch.from_numpy(values).bfloat16()]


# By name: a value, the options that it is encoded with, and the format that it needs.
MESSAGES = {
    "sharing": (sharing, {"shared": True}, 2),
    "cycles": (cycles, {"shared": True}, 2),
    "instances": (instances, {}, 1),
    "constructed": (constructed, {}, 2),
    "standard": (standard, {}, 1),
    "shard-0": (lambda: {"w": tp.Shard(matrix()[:1], (4, 6), (0, 0))}, {}, 1),
    "shard-1": (lambda: {"w": tp.Shard(matrix()[1:], (4, 6), (1, 0))}, {"split": 2}, 1),
    "tiles": (lambda: {"w": matrix()}, {"split": 2}, 1),
    "quantized-8": (lambda: steps(127), {"quantize": 8}, 1),
    "quantized-4": (lambda: steps(7), {"quantize": 4}, 1),
}


def _frame():
    pd = need("pandas")
    columns = {
        "n": pd.array([2**60 + 1, None], "Int64"),
        "x": [0.5, 1.5],
        "level": pd.Categorical([3, 1], [1, 3], ordered=True),
    }
    index = pd.MultiIndex.from_tuples([(1, 2), (3, 4)], names=["a", "b"])
    with pd.option_context("future.infer_string", True):  # as pandas 3 did for the stored frames
        return [pd.DataFrame(columns, index)]


# By the family in `tests.codecs.values` that compares them. Their bytes depend on the library.
LIBRARIES = {
    "torch": lambda: [
        torch.arange(5.0).topk(2),
        torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)]),
        torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)], layout=torch.jagged),
    ],
    "pandas": _frame,
    "scipy": lambda: [need("scipy.sparse").csr_array(np.eye(3, 4, dtype="f4"))],
    "pyarrow": lambda: [need("pyarrow").table({"a": [1, None], "b": [["x"], []]})],
    "polars": lambda: [need("polars").DataFrame({"a": [1, None], "b": ["x", "y"]})],
    "images": lambda: [need("PIL.Image").new("RGB", (3, 2), "red")],
    "jax": lambda: [need("jax.random").key(7)],
    "tensordict": lambda: [need("tensordict").TensorDict({"a": torch.ones(2, 3)}, [2])],
    "batches": lambda: [need("transformers").BatchEncoding({"input_ids": torch.arange(3)})],
}
