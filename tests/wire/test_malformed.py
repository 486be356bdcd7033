"""Messages with valid digests and wrong content."""

import tracemalloc

import msgpack
import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support import samples
from tests.support.forge import (
    PAIRS,
    SET,
    TUPLE,
    attributed,
    entry,
    forge,
    form,
    seal,
    split,
    typed,
    with_fresh_digests,
)
from tests.support.network import Shelf

BYTE = [form("uint8", [1])]
HUGE = 1 << 40


def test_a_message_written_from_the_specification_is_read():
    message = forge(
        {"w": entry(0), "rest": [TUPLE, [PAIRS, 1, 2], typed(0, [1.0, 2.0])]},
        types=[["builtins.complex", 1]],
        forms=[form("int16", [2, 3], order=[1, 0])],
        body=np.arange(6, dtype="<i2").tobytes(),
    )
    expected = {"w": np.arange(6, dtype="i2").reshape(3, 2).T, "rest": ({1: 2}, 1 + 2j)}
    assert_same(expected, tp.decode(message))
    assert split(tp.encode(expected)) == split(message)


def node(name, *children, more=()):
    return forge(typed(0, *children), types=[[name, 1], *more])


def as_type(name, data):
    """Any encodable data, under the name of a built-in type."""
    registry = tp.Registry()

    class Carrier:
        pass

    class Carry(tp.Decomposer[Carrier]):
        def decompose(self, value):
            return data

        recompose = decompose

    registry.register(Carry, name="x")
    table, tree, body = split(tp.encode(Carrier(), registry=registry))
    document = msgpack.unpackb(table)
    document[0][0][0] = name
    return seal(msgpack.packb(document), tree, body, version=3)


def planes(frame, size):
    stored = len(frame).to_bytes(4, "little") + frame
    encoding = ["planes", 1 << 21, 1, [len(stored)], False]
    return forge(entry(0), forms=[form("uint8", [size])], rows=[[0, 0, 0, encoding]], body=stored)


def sparse(layout, **parts):
    return as_type(
        "torch.Tensor", {"layout": layout, "shape": [2, 2], "requires_grad": False, **parts}
    )


def masked(data, mask=None, fill=None):
    return as_type(
        "numpy.ma.MaskedArray", {"data": data, "mask": mask, "fill_value": fill, "hard": False}
    )


def objects(dtype, shape, flat):
    return as_type(
        "numpy.ndarray", {"dtype": np.dtype(dtype), "shape": shape, "fortran": False, "flat": flat}
    )


def viewed(*view, shape=(2,), kind="numpy"):
    """An entry of 8 bytes, and a view of 2-byte elements."""
    forms = [form("uint8", [8]), form("int16", shape, kind)]
    rows = [[0, 0, 0, None], [1, 0, 0, ["view", *view]]]
    return forge([entry(0), entry(1)], forms=forms, rows=rows, body=bytes(range(8)), version=3)


def with_attributes(attributes):
    forms = [form("uint8", [1], "torch")]
    return forge(attributed(entry(0), attributes), forms=forms, body=b"x", version=3)


def test_a_view_and_attributes_written_from_the_specification_are_read():
    parent, view = tp.decode(viewed(0, 6, [-4]))
    assert view.tolist() == [0x0706, 0x0302] and np.shares_memory(parent, view)
    assert tp.decode(with_attributes({"flag": True})).flag


TWISTER = {"bit_generator": "MT19937", "state": {"key": [1] * 624, "pos": 10**9}}
TORCH_STATE = bytes(torch.Generator().manual_seed(0).get_state().tolist())

MALFORMED = {
    "table is not a list": seal(b"\x01", b"\xc0"),
    "table is not msgpack": seal(b"\xc1", b"\xc0"),
    "table of maps": seal(msgpack.packb([{}, {}, {}, {}]), b"\xc0"),
    "type without a version": forge(None, types=[["a", "1"]]),
    "tree is not msgpack": forge(b"\xc1" * 300),
    "two trees": forge(b"\x01\x02"),
    "nested declared lengths": forge(b"\xdd\x00\x01\x00\x00" * 200 + bytes(70_000)),
    "deep nesting": forge(b"\x91" * 10_001 + b"\xc0"),
    "view past its parent": viewed(0, 5, [2]),
    "view before its parent": viewed(0, 0, [-2]),
    "view that overlaps itself": viewed(0, 0, [1]),
    "view that repeats one element": viewed(0, 0, [0], shape=[1 << 30]),
    "view of itself": viewed(1, 0, [2]),
    "view of a negative index": viewed(-2, 0, [2]),
    "view of no entry": viewed(2, 0, [2]),
    "view with too few strides": viewed(0, 0, []),
    "view at half a byte": viewed(0, 0.5, [2]),
    "view of another kind": viewed(0, 0, [2], kind="torch"),
    "attribute that hides a method": with_attributes({"sum": 1}),
    "attribute that names memory": with_attributes({"__array_interface__": {}}),
    "attributes in a list": with_attributes([1]),
    "stray marker": forge([1, TUPLE]),
    "stray marker in a node": forge([TUPLE, SET]),
    "unknown extension": forge(msgpack.ExtType(99, bytes(4))),
    "short extension": forge(msgpack.ExtType(1, b"")),
    "entry out of range": forge(entry(5)),
    "type out of range": forge(typed(3, None)),
    "node without data": node("builtins.complex"),
    "class as a node": forge(typed(0, 1), types=[["builtins.int", 0]]),
    "node as a class": forge(entry(0, role=6), types=[["builtins.complex", 1]]),
    "unhashable member": forge([SET, []]),
    "odd pairs": forge([PAIRS, 1]),
    "int key in a map": forge({1: 2}),
    "colliding keys": forge(
        [SET, *(msgpack.ExtType(5, (n * (2**61 - 1)).to_bytes(12, "little")) for n in range(999))]
    ),
    "shape beyond the body": forge(entry(0), forms=[form("uint8", [1 << 30])], body=b"x"),
    "negative shape": forge(entry(0), forms=[form("uint8", [-1])]),
    "empty, of an impossible shape": forge(entry(0), forms=[form("float64", [0, 2**62])]),
    "too many axes": forge(entry(0), forms=[form("uint8", [1] * 65)], body=b"x"),
    "bad order": forge(entry(0), forms=[form("uint8", [1, 1], order=[0, 0])], body=b"x"),
    "form is not a list": forge(entry(0), forms=[b"\x01"]),
    "unknown kind": forge(entry(0), forms=[form("uint8", [0], kind="cupy")]),
    "unknown dtype": forge(entry(0), forms=[form("float7", [0])]),
    "pointers from bytes": forge(entry(0), forms=[form("object", [1])], body=b"A" * 8),
    "pointers in a record": forge(
        entry(0),
        forms=[form(["record", [["a", "object", 0, None]], 8, False, False], [1])],
        body=b"A" * 8,
    ),
    "field outside its record": node(
        "numpy.dtype", ["record", [["a", "int64", 4, None]], 8, False, False]
    ),
    "another machine's long double": node("numpy.dtype", ["longdouble", "1/2"]),
    "time unit of zero": node("numpy.dtype", "<M8[0s]"),
    "overlapping entries": forge(None, forms=BYTE, rows=[[0, 0, 0, None]] * 2, body=b"xy"),
    "unowned bytes": forge(None, forms=BYTE, body=b"xy"),
    "negative offset": forge(None, forms=BYTE, rows=[[0, 0, -1, None]], body=b"x"),
    "too few digests": forge(None, bodies=[[bytes(16), 9, 1, "xxh3", b""]]),
    "unknown digest": forge(None, bodies=[[bytes(16), 0, 1, "unchecked", b""]]),
    "path as a reference": forge(None, bodies=[["../../etc/passwd", 0, 1, "xxh3", b""]]),
    "two attached bodies": forge(None, bodies=[[None, 0, 1, "xxh3", b""]] * 2),
    "unknown encoding": forge(None, forms=BYTE, rows=[[0, 0, 0, ["brotli"]]]),
    "encoding without fields": forge(None, forms=BYTE, rows=[[0, 0, 0, ["planes"]]]),
    "blocks that do not add up": forge(
        None, forms=BYTE, rows=[[0, 0, 0, ["planes", 4, 1, [], False]]]
    ),
    "block that expands too far": planes(zstandard.compress(bytes(1 << 26)), 50_000),
    "block that is not zstd": planes(b"not zstd", 500),
    "bytes named twice": forge([entry(0)] * 2, forms=[form("uint8", [1], kind="bytes")], body=b"x"),
    "array as a parameter": forge(entry(0, role=3), forms=BYTE, body=b"x"),
    "ints that require grad": forge(
        entry(0, role=2), forms=[form("uint8", [1], kind="torch")], body=b"x"
    ),
    "a module's name": node("os.system", "true"),
    "zone as a path": node("zoneinfo.ZoneInfo", "../../../etc/passwd"),
    "range as a list": as_type("collections.deque", (range(HUGE), None)),
    "size from a range": as_type("torch.Size", range(HUGE)),
    "subarray from a range": as_type("numpy.dtype", ("subarray", "uint8", range(9**7))),
    "fill value from a range": masked(np.zeros(1, "i1,i1"), np.zeros(1, "?,?"), range(9**7)),
    "missing string from a range": as_type("numpy.dtype", {"na_object": range(1)}),
    "endless empty records": objects([("a", "O", (0,))], [HUGE], [[]]),
    "digest that is no name": forge(None, bodies=[[None, 0, 1, 5, b""]]),
    "fields in a map": forge(entry(0), forms=[form(["record", {}, 0, False, False], [0], "torch")]),
    "repeated member": forge([SET, 1, 1]),
    "long fraction": as_type("fractions.Fraction", [3**90_000, 2**90_000]),
    "long range": as_type("builtins.range", [0, 3**90_000, 2**60_000]),
    "method replaced": node(
        "collections.OrderedDict", {}, {"items": entry(1, role=6)}, more=[["builtins.list", 0]]
    ),
    "scalar of a huge dtype": as_type("numpy.void", [np.dtype("V2000000000"), b""]),
    "objects beyond their items": objects("O", [HUGE], []),
    "strings from a number": objects("i4,O", [1], [b"", [1]]),
    "mask of another shape": masked(np.zeros(0), np.zeros(3, bool)),
    "fill value of a huge record": masked(np.zeros(0, [("a", "S2000000000")])),
    "coo index out of range": sparse(
        "sparse_coo", indices=torch.tensor([[0], [9]]), values=torch.ones(1), coalesced=False
    ),
    "csr column out of range": sparse(
        "sparse_csr",
        crow_indices=torch.tensor([0, 1, 1]),
        col_indices=torch.tensor([9]),
        values=torch.ones(1),
    ),
    "csr row out of range": sparse(
        "sparse_csr",
        crow_indices=torch.tensor([0, HUGE, 1]),
        col_indices=torch.tensor([0]),
        values=torch.ones(1),
    ),
    "quantized beyond its data": sparse(
        "quantized",
        dtype=torch.qint8,
        ints=torch.zeros(1, dtype=torch.int8),
        scale=1.0,
        zero_point=0,
    ),
    "twister out of range": as_type("numpy.random.MT19937", [TWISTER, None]),
    "torch's twister out of range": as_type(
        "torch.Generator",
        TORCH_STATE[:8]
        + (624).to_bytes(4, "little")
        + TORCH_STATE[12:16]
        + (624).to_bytes(8, "little")
        + TORCH_STATE[24:],
    ),
    "huge seed pool": as_type(
        "numpy.random.SeedSequence", {"entropy": 1, "spawn_key": [], "pool_size": 10**9}
    ),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_message_is_refused_in_little_memory(name):
    tracemalloc.start()
    try:
        with pytest.raises(tp.DecodeError):
            tp.decode(MALFORMED[name])
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_declared_reference_that_cannot_fit_is_a_limit():
    size = 1 << 46
    body = [bytes(16), size, 1 << 30, "xxh3", bytes(8 << 16)]
    for kind in ("numpy", "torch", "bytes", "bytearray"):
        message = forge(entry(0), forms=[form("uint8", [size], kind)], bodies=[body])
        with pytest.raises(tp.LimitError, match="max_bytes"):
            tp.decode(message, source=Shelf())
        with pytest.raises((tp.LimitError, tp.ExpiredError)):
            tp.decode(message, source=Shelf(), limits=tp.Limits(max_bytes=2 * size))


@pytest.mark.parametrize(
    ("limit", "least", "value"),
    [
        ("max_bytes", 80_006, np.zeros(10_000)),
        ("max_arrays", 3, [np.zeros(1), np.zeros(1), np.zeros(1)]),
        ("max_depth", 4, [[[["leaf"]]]]),
        ("max_tree_bytes", 1008, "x" * 1000),
    ],
)
def test_each_limit_is_exact_and_names_itself(limit, least, value):
    message = tp.encode(value, compress=True)
    assert_same(value, tp.decode(message, limits=tp.Limits(**{limit: least})))
    with pytest.raises(tp.LimitError, match=limit):
        tp.decode(message, limits=tp.Limits(**{limit: least - 1}))


def test_errors_never_print_the_payload():
    for name in ("decimal.Decimal", "torch.device", "uuid.UUID", "torch.dtype"):
        with pytest.raises(tp.DecodeError) as caught:
            tp.decode(node(name, "s3cret"))
        assert "s3cret" not in f"{caught.value} {caught.value.__cause__}"


SEEDS = [split(tp.encode(value, compress=True)) for value in samples.all_values().values()]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=600)
@given(st.sampled_from(SEEDS), st.integers(0, 2), st.integers(0, 10**6), st.integers(0, 255))
def test_any_changed_byte_decodes_or_raises_our_error(seed, section, position, byte):
    parts = [bytearray(part) for part in seed]
    if parts[section]:
        parts[section][position % len(parts[section])] = byte
    try:
        tp.encode(tp.decode(with_fresh_digests(*map(bytes, parts), version=3)))
    except (tp.DecodeError, tp.EncodeError) as error:
        assert str(error).replace("\n", "").isprintable()
