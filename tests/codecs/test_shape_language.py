"""The language of shapes, and runs of values that are checked and built a column at a time."""

import datetime as dt
import enum
import uuid

import ml_dtypes
import numpy as np
import pytest

import tensorpost as tp
from tensorpost.registry import shapes as s
from tensorpost.wire.budget import Budget
from tests.codecs.forging import Forger, data_of

Level = enum.IntEnum("Level", "LOW")
RING = []
RING.append(RING)

# A declaration, data that fits it, data that does not, and what the error says.
CASES = [
    (int, 2**64 - 1, True, "data must be int, not bool"),
    (int, -(2**63), 2**64, "is out of range"),
    (s.Int(0, 3), 3, Level.LOW, "must be int, not .*Level"),
    (s.BigInt(9000), -(2**8999), 2**9000, "more than 9,000 bits"),
    (s.BigInt(8), 1, 1.0, "must be int"),
    (None, None, 0, "must be NoneType"),
    (s.Choice("a"), "a", "\x1b[2J", r"unknown: '\\\\x1b"),
    (s.Choice("a"), "a", b"a", "must be str"),
    (s.Instance(int), Level.LOW, "1", "must be int"),
    (s.Loaded("numpy", "generic", subclasses=True), np.int8(), 1, "numpy.generic"),
    (s.OneOf(s.Loaded("absent", "Class"), None), None, 1, "cannot be of the type int"),
    ([int, str], [1, ""], (1, ""), "must be list, not tuple"),
    ((int, s.ANY), (1, RING), (1,), "must have 2 items, not 1"),
    (s.ListOf([int]), [[1]], [[1], [""]], r"data\[1\]\[0\] must be int"),
    (s.TupleOf(int, 1), (1,), (1, 2), "more than 1 items"),
    (s.DictOf(str, int), {"a": 1}, {1: 1}, "<key> must be str"),
    (s.DictOf(int, int), {1: 1}, {1: ""}, "<item> must be int"),
    ({"a": int, "b": s.Maybe(str)}, {"a": 1}, {"b": ""}, 'lacks the field "a"'),
    ({"a": int}, {"a": 1}, {"a": 1, 2: 3}, "unknown field"),
    (s.OneOf([int, int], [int], str), [1], [1, ""], r"\[1\] must be int"),
    (s.Nested(int), [(1, [2])], [[["x"]]], "must be int"),
    (s.Nested(int), 1, RING, "nests too deeply"),
]


@pytest.mark.parametrize(("declaration", "good", "bad", "problem"), CASES, ids=range(len(CASES)))
def test_a_shape_takes_only_its_exact_types(declaration, good, bad, problem):
    shape = s.shape_of(declaration)
    shape.check(good)
    assert shape.fits_all([good, good]) and not shape.fits_all([good, bad])
    with pytest.raises(tp.DecodeError, match=problem):
        shape.check(bad)


def test_a_slip_in_a_declaration_is_an_error():
    with pytest.raises(TypeError, match="does not declare a shape"):
        s.shape_of(["int"])


def test_checking_shared_parts_is_charged():
    doubled = [1]
    for _ in range(60):
        doubled = [doubled, doubled]
    with Budget(tree_bytes=100), pytest.raises(tp.LimitError):
        s.Nested(int).check(doubled)


@pytest.mark.parametrize(
    ("value", "bad"),
    [
        (dt.date(2024, 1, 1), [2024, 1, True]),
        (dt.date.min, [2024, 13, 1]),
        (np.int16(1), b"abc"),
        (uuid.UUID(int=7), b"abc"),
    ],
)
def test_one_bad_value_in_a_run_is_refused(value, bad):
    binding, data = data_of(value)
    rows = [data_of(value)[1] for _ in range(20)]
    assert tp.decode(Forger(binding).message(rows)) == [value] * 20
    with pytest.raises(tp.DecodeError, match=binding.name):
        tp.decode(Forger(binding).message([*rows, bad, data]))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", "u8", "i1", ml_dtypes.bfloat16])
def test_a_run_of_scalars_keeps_each_ones_bits(dtype):
    raw = np.random.default_rng(0).choice([0, 1, 0x7F, 0x81, 0xF1, 0xFF], 8000).astype("u1")
    got = tp.decode(tp.encode(list(raw.view(dtype))))
    assert b"".join(np.asarray(item).tobytes() for item in got) == raw.tobytes()
    assert {type(item) for item in got} == {np.dtype(dtype).type}


def test_a_run_of_times_keeps_zones_and_folds():
    zones = [None, dt.timezone.utc, dt.timezone(dt.timedelta(hours=1), "east")]
    times = [dt.datetime(2024, 1, 1 + n, tzinfo=zones[n % 3], fold=n % 2) for n in range(20)]
    for sent in times, [value.timetz() for value in times]:
        assert repr(tp.decode(tp.encode(sent))) == repr(sent)
