"""Samples of the built-in types, and what must be the same about them.

A family is a function that gives its library's awkward values, and one that lists a value's facts.
`samples_by_type` has one small, ordinary value of each type, for the tests of every codec and for
the benchmark.
"""

import argparse
import array
import builtins
import collections
import datetime as dt
import decimal
import fractions
import importlib
import io
import ipaddress
import os
import pathlib
import random
import re
import tempfile
import types
import uuid
import warnings
from functools import cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.errors import MismatchWarning
from tensorpost.testing import assert_same


def need(name):
    """An optional library. Where it is absent the test skips, unless all are required."""
    if os.environ.get("TENSORPOST_REQUIRE_ALL"):
        return importlib.import_module(name)
    return pytest.importorskip(name, reason=f"{name} is in the dependency group `ci`")


def _exceptions():
    plain = [
        cls("why", 2)
        for cls in vars(builtins).values()
        if isinstance(cls, type) and issubclass(cls, BaseException)
        if not re.search("Unicode..|Group", cls.__name__) and not issubclass(cls, SyntaxError)
    ]
    tagged = KeyError("w")
    tagged.weights, tagged.__notes__ = np.arange(3), ["on site 4"]
    tagged.__cause__ = OSError(2, "no such file", "a.txt", None, "b.txt")
    return [
        *plain,
        tagged,
        BlockingIOError(11, "busy", 7),
        ImportError("no", name="x", path="/y"),
        SyntaxError("bad", ("f.py", 1, 2, "x y")),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        UnicodeEncodeError("ascii", "é", 0, 1, "bad"),
        StopIteration(5),
        tp.LimitError("too large"),
        MismatchWarning("differs", ["a"], ["b"]),
    ]


def _exception_facts(error):
    names = [name for name in dir(error) if not name.startswith("__") and hasattr(error, name)]
    fields = {name: item for name in names if not callable(item := getattr(error, name))}
    cause = error.__cause__ and _exception_facts(error.__cause__)
    return str(error), fields, getattr(error, "__notes__", None), cause, error.__suppress_context__


def _standard():
    stream, text = io.BytesIO(b"abc" * 2000), io.StringIO("a\nb", newline="\r\n")
    stream.seek(5), text.seek(1)
    stream.name = "upload.bin"
    tagged = collections.UserDict(w=np.arange(3))
    tagged.site = "north"
    return [
        *(array.array(code, range(9)) for code in "bBhHiIlLqQfd"),
        array.array("d", range(3000)),
        array.array("i"),
        stream,
        text,
        re.compile(r"(?P<x>a+)\d", re.I | re.X),
        re.compile(b"\xff+", re.L),
        memoryview(b"abc" * 2000),
        memoryview(b""),
        memoryview(bytearray()),
        memoryview(bytearray(range(24))).cast("i", [2, 3]),
        memoryview(bytearray(range(24)))[::-2],
        memoryview(np.array(2.5)),
        ipaddress.ip_address("fe80::1%eth0"),
        ipaddress.ip_address("10.0.0.1"),
        *(
            make(text)
            for make in (ipaddress.ip_network, ipaddress.ip_interface)
            for text in ("10.0.0.0/8", "::/64")
        ),
        collections.ChainMap({"a": 1}, collections.OrderedDict(b=np.ones(2))),
        tagged,
        collections.UserList([1, np.ones(2)]),
        collections.UserString("text"),
    ]


def _standard_facts(value):
    if isinstance(value, memoryview):
        return value.format, value.shape, value.readonly, value.tobytes()
    if isinstance(value, io.IOBase):
        return value.getvalue(), value.tell(), vars(value)
    return vars(value) if type(value).__module__ == "collections" else repr(value)


def _numpy():
    with tempfile.TemporaryFile() as file:
        mapped = np.memmap(file, "f4", "w+", shape=(3, 4), order="F")
    mapped[:] = np.arange(4)
    return [mapped, mapped[1:], np.busdaycalendar("1111110", ["2024-01-01"])]


def _numpy_facts(value):
    return np.asarray(value) if type(value) is np.memmap else (value.weekmask, value.holidays)


def _torch():
    rows, rnn = [torch.rand(2, 4), torch.rand(0, 4), torch.rand(3, 4)], torch.nn.utils.rnn
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    starts, lengths = torch.tensor([0, 3, 6]), torch.tensor([1, 2])
    return [
        torch.__version__,
        torch.rand(5).topk(2),
        torch.linalg.svd(torch.rand(2, 2)),
        rnn.pack_sequence([torch.rand(3), torch.rand(2)]),
        rnn.pack_sequence([rows[0], rows[2]], enforce_sorted=False),
        torch.nn.UninitializedParameter(dtype=torch.half),
        torch.nn.UninitializedBuffer(device="meta"),
        torch.arange(5.0).untyped_storage(),
        torch.UntypedStorage(),
        torch.arange(5.0).storage(),
        jagged,
        jagged.transpose(1, 2),
        torch.nn.Parameter(jagged),
        torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True),
        torch.nested.nested_tensor_from_jagged(torch.rand(6, 2), starts, lengths),
        torch.nested.nested_tensor(rows, requires_grad=True),
        torch.nested.nested_tensor(rows).transpose(1, 2),
        torch.nested.nested_tensor([torch.tensor(1), torch.tensor(2)]),
        torch.nested.nested_tensor([], dtype=torch.half),
        torch.nn.Parameter(torch.nested.nested_tensor(rows)),
    ]


def _torch_facts(value):
    if not isinstance(value, torch.Tensor):
        is_storage = hasattr(value, "nbytes")
        return (value.tolist(), getattr(value, "dtype", None)) if is_storage else list(value)
    facts = value.dtype, value.device, value.requires_grad, isinstance(value, torch.nn.Parameter)
    return facts, [row.clone() for row in value.detach().unbind()] if value.is_nested else None


def _scipy():
    sparse = need("scipy.sparse")
    dense = np.array([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 4, 0], [0, 0, 0, 5]], "f4")
    layouts = "csr", "csc", "bsr", "coo", "dia", "lil", "dok"
    classes = [
        getattr(sparse, f"{name}_{kind}") for name in layouts for kind in ("array", "matrix")
    ]
    wide = sparse.csr_matrix(dense.astype(bool))
    wide.indices, wide.indptr = wide.indices.astype("i8"), wide.indptr.astype("i8")
    return [
        *(cls(dense[:3]) for cls in classes),
        *(cls((0, 3), dtype=complex) for cls in classes),
        wide,
        sparse.bsr_array(dense, blocksize=(2, 2)),
        sparse.coo_array(([1, 2, 0], ([1, 1, 0], [2, 2, 0])), shape=(2, 1 << 40)),
        sparse.coo_array(dense.reshape(2, 2, 4)),
        *(cls(dense[0]) for cls in (sparse.csr_array, sparse.coo_array, sparse.dok_array)),
    ]


def _scipy_facts(value):
    names = "indices", "indptr", "coords", "offsets", "has_canonical_format"
    stored = [getattr(value, name, None) for name in names], value.tocoo().data
    return value.shape, value.dtype, stored, value.tocoo().coords


def pandas_columns():
    pd, pa = need("pandas"), need("pyarrow")
    days = pd.date_range("2024-03-30", periods=3)
    return [
        *(np.arange(3).astype(code) for code in ("?", "i1", "u8", "f4", "c16", "m8[s]", "M8[ns]")),
        np.array([1, "a", (2, None)], object),
        pd.array([2**60 + 1, None, 3], "Int64"),
        *(pd.array([1, None, 0], name) for name in ("UInt8", "Float32", "boolean")),
        *(
            pd.array(["a", None, "é\0"], pd.StringDtype(storage, missing))
            for storage in ("python", "pyarrow")
            for missing in (pd.NA, np.nan)
        ),
        pd.Categorical(["lo", None, "lo"], ["lo", "hi"], ordered=True),
        pd.Categorical.from_codes([0, 299, -1], pd.RangeIndex(300)),
        pd.cut([1, 5, 9], 2),
        *(days.tz_localize(zone).array for zone in ("UTC", "Europe/Paris", "dateutil/Asia/Tokyo")),
        pd.period_range("2024", periods=3, freq="2Q-MAR").array,
        pd.interval_range(0, 3, closed="both").array,
        pd.arrays.IntervalArray.from_breaks(pd.date_range("2024", periods=4, tz="UTC")),
        pd.arrays.SparseArray([0, 7, 0]),
        pd.arrays.SparseArray([1.5, 2.5, np.nan], kind="block"),
        pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
        pd.array([decimal.Decimal("1.10"), None, None], pd.ArrowDtype(pa.decimal128(5, 2))),
    ]


def _pandas():
    pd, pytz, tz = need("pandas"), need("pytz"), need("dateutil.tz")
    columns = pandas_columns()
    series = [pd.Series(column, dtype=column.dtype, name=("loss", 1)) for column in columns]
    pairs = pd.MultiIndex.from_tuples([("x", 1), ("y", None), ("x", 2)], names=["site", None])
    indexes = [
        *(pd.Index(column, dtype=column.dtype, name="key") for column in columns),
        pd.RangeIndex(9, 0, -3, name=4),
        pd.date_range("2024", periods=3, freq="B", tz="Europe/Paris"),
        pd.timedelta_range(0, periods=3, freq="2h"),
        pd.bdate_range("2024", periods=3, freq="C", holidays=["2024-01-02"]),
        pairs,
        pairs.sort_values()[::-1],
    ]
    mixed = pd.concat([*series, *series[:3]], axis=1, keys=[0, *range(len(series) + 2)])
    tagged = pd.DataFrame(np.eye(3), pairs, pairs).set_flags(allows_duplicate_labels=False)
    tagged.attrs["scale"] = {"by": 2}
    zones = [
        *(None, dt.timezone(dt.timedelta(hours=-3)), pytz.utc, pytz.timezone("Asia/Tokyo")),
        *(pytz.FixedOffset(90), tz.tzutc(), tz.tzoffset("X", 60), tz.gettz("Europe/Paris")),
    ]
    offsets = [c for n, c in vars(pd.offsets).items() if n in pd.offsets.__all__]
    return [
        *series,
        *(part.array for part in series),
        *(part.dtype for part in series),
        *indexes,
        *(pd.Series([1, 2, 3], index) for index in indexes[-6:]),
        *(mixed, mixed.copy(), mixed.iloc[::2, ::-1], mixed[:0], tagged, tagged.T),
        *(pd.DataFrame(), pd.DataFrame(index=range(4)), pd.Series([b"a"], dtype="S1")),
        *(pd.NA, pd.NaT, pd.Timedelta(1), pd.Timedelta(np.timedelta64(2**40, "s"))),
        *(pd.Timestamp("2024-01-01 00:00:00.000000001", tz=zone) for zone in zones),
        pd.Timestamp(np.datetime64("12024-01-01", "s")),
        pd.Timestamp(dt.datetime(2024, 10, 27, 2, 30), tz=ZoneInfo("Europe/Paris"), fold=1),
        pd.Timestamp(dt.datetime(2024, 10, 27, 2, 30, fold=1)),
        *(pd.Period("2024-02", "3M"), pd.Interval(0.5, 2, "neither")),
        *(pd.CategoricalDtype(), pd.IntervalDtype(), pd.DateOffset(months=2, day=3)),
        pd.offsets.CustomBusinessHour(start=["09:00", "13:00"], end=["12:00", "17:00"]),
        *(cls(2) for cls in offsets if cls.__name__ not in ("BaseOffset", "Tick")),
    ]


def _pandas_facts(value):
    pd = need("pandas")
    if isinstance(value, pd.DataFrame):
        parts = [*value.axes, *(column for _, column in value.items())]
        return [_pandas_facts(part) for part in parts], value.attrs, repr(value.flags)
    if isinstance(value, pd.Series):
        return _pandas_facts(value.array), _pandas_facts(value.index), value.name, value.attrs
    if isinstance(value, (pd.Index, pd.api.extensions.ExtensionArray)):
        levels = [_pandas_facts(level) for level in getattr(value, "levels", ())]
        return repr(value), _pandas_facts(value.dtype), [repr(item) for item in value], levels
    settings = "unit", "fold", "tz", "storage", "na_value", "categories", "holidays"
    return type(value).__name__, repr(value), [repr(getattr(value, n, None)) for n in settings]


def _pyarrow():
    pa = need("pyarrow")
    codes = pa.array([0, 1, 0], pa.int8())
    arrays = [
        pa.array([1, None, 3], pa.uint16()),
        pa.array(range(2000))[1500:1503],
        pa.nulls(3),
        *(pa.array(["a" * 20, None, ""], kind) for kind in (pa.string(), pa.string_view())),
        pa.array([[{"x": 1.5}], None, []]),
        pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        pa.array([1, 2, None], pa.timestamp("ns", "Europe/Paris")),
        pa.array(["a", "b", "a"]).dictionary_encode(),
        pa.UnionArray.from_sparse(codes, [pa.array([1, 2, 3]), pa.array(["a", "b", "c"])]),
        pa.RunEndEncodedArray.from_arrays([2, 3], ["a", "b"]),
        pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
        pa.UnionArray.from_dense(codes, pa.array([0, 0, 1], "int32"), [codes, pa.array(["a"])]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2, 2))),
    ]
    table = pa.table(arrays, names=["same"] * len(arrays), metadata={"by": "me"})
    words = [pa.array([word]).dictionary_encode() for word in "ab"]
    return [
        *arrays,
        *(part.type for part in arrays),
        *(arrays[n][0] for n in (0, 2, 3, 5, 7, 8)),
        *(table, table[:0], table.select([]), pa.concat_tables([table, table[1:]])),
        *(table.to_batches()[0], table.schema, pa.field("f", pa.int8(), False, {"k": "v"})),
        *(pa.chunked_array(words), pa.chunked_array([], pa.int8()), pa.array(range(3000))),
        pa.py_buffer(b"abc"),
    ]


def _pyarrow_facts(value):
    if hasattr(value, "schema"):
        columns = [_pyarrow_facts(column) for column in value.columns]
        return _pyarrow_facts(value.schema), value.num_rows, columns
    if hasattr(value, "type") and not hasattr(value, "nullable"):
        return str(value.type), repr(value.to_pylist() if hasattr(value, "to_pylist") else value)
    content = value.to_pybytes() if hasattr(value, "to_pybytes") else str(value)
    return content, getattr(value, "metadata", None)


def _polars():
    pl = need("polars")
    columns = [
        pl.Series("big", [2**100, None], pl.Int128),
        pl.Series("text", ["a" * 20, None]),
        pl.Series("kind", ["a", "b"], pl.Categorical),
        pl.Series("level", ["hi", None], pl.Enum(["lo", "hi"])),
        pl.Series("nested", [[{"x": 1.5}], None]),
        pl.Series("fixed", np.eye(2, dtype="f4")),
        pl.Series("when", [1, 2], pl.Datetime("ns", "Europe/Paris")),
        pl.Series("time", [dt.time(1), None]),
        pl.Series("money", [decimal.Decimal("1.10"), None]),
        pl.Series("nothing", [None, None]),
    ]
    frame = pl.DataFrame(columns)
    return [
        *columns,
        *(column.dtype for column in columns),
        *(frame, frame[:0], pl.concat([frame, frame[1:]]), pl.DataFrame(), frame.schema),
        frame.drop(frame.columns),
        pl.Series(range(3000)),
        pl.Series([None] * 100_000).to_frame(),
        pl.Int64,
    ]


def _polars_facts(value):
    if hasattr(value, "rows"):
        return str(value.schema), value.shape, repr(value.rows())
    return _polars_facts(value.to_frame()) if hasattr(value, "to_frame") else repr(value)


def _images():
    pil, png, tiff = need("PIL.Image"), need("PIL.PngImagePlugin"), need("PIL.TiffImagePlugin")
    noise = np.random.default_rng(0).bytes(9000)
    colors = pil.frombytes("RGBA", (5, 3), noise)
    opened = []
    for name in ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"):
        colors.convert("RGB").save(file := io.BytesIO(), name)
        opened.append(pil.open(file))
    colors.info = {"dpi": (tiff.IFDRational(72, 1),) * 2, "title": png.iTXt("é", "fr", "titre")}
    return [
        *(pil.frombytes(mode, (5, 3), noise) for mode in pil.MODES),
        *(colors, colors.quantize(4), colors.convert("RGB").quantize(4).convert("PA")),
        *(pil.new("L", (0, 3)), pil.frombytes("L", (90, 100), noise)),
        *opened,
    ]


def _image_facts(image):
    palette = image.getpalette(None) if image.mode in ("P", "PA") else None
    return image.mode, image.size, image.tobytes(), palette, repr(image.info), image.format


def _jax():
    random = need("jax").random
    return [random.key(7), random.split(random.key(7), (2, 3)), random.key(7, impl="rbg")]


def _jax_facts(key):
    return str(key.dtype), key.shape, np.array(need("jax").random.key_data(key))


def _tensordicts():
    td = need("tensordict")
    items = {"a": torch.rand(2, 3), "b": {"c": torch.arange(2)}, "note": "text"}
    ragged = [td.TensorDict({"a": torch.rand(n), "id": str(n)}) for n in (1, 2)]
    return [
        td.TensorDict(items, [2]),
        td.TensorDict(items, [2], "cpu", names=["site"]).lock_(),
        td.TensorDict({"w": torch.nn.Parameter(torch.rand(2))}),
        td.TensorDict({}, [4, 0]),
        td.lazy_stack(ragged),
        td.LazyStackedTensorDict(batch_size=[3]),
        td.TensorDict({"id": td.NonTensorStack("a", "b")}, [2]),
    ]


def _tensordict_facts(value):
    if isinstance(value, torch.Tensor):
        return value
    if hasattr(value, "tensordicts"):
        items = [value.stack_dim, *map(_tensordict_facts, value.tensordicts)]
    elif type(value).__name__ == "NonTensorData":
        items = value.data
    else:
        items = {key: _tensordict_facts(item) for key, item in value.items()}
    return type(value).__name__, value.batch_size, value.device, value.names, value.is_locked, items


def _batches():
    transformers, tokenizers = need("transformers"), need("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ids = {"input_ids": torch.tensor([[0, 1]]), "words": [["a", "b"]]}
    return [
        transformers.BatchEncoding(ids),
        transformers.BatchEncoding(ids, tokenizer.encode("a b")),
        transformers.BatchFeature({"pixel_values": np.ones((1, 3, 2, 2))}),
    ]


def _batch_facts(batch):
    encodings = [(e.ids, e.tokens, e.offsets) for e in getattr(batch, "encodings", None) or ()]
    return dict(batch), encodings, getattr(batch, "n_sequences", None)


class Family(NamedTuple):
    build: Any
    facts: Any


FAMILIES = {
    "exceptions": Family(_exceptions, _exception_facts),
    "standard": Family(_standard, _standard_facts),
    "numpy": Family(_numpy, _numpy_facts),
    "torch": Family(_torch, _torch_facts),
    "scipy": Family(_scipy, _scipy_facts),
    "pandas": Family(_pandas, _pandas_facts),
    "pyarrow": Family(_pyarrow, _pyarrow_facts),
    "polars": Family(_polars, _polars_facts),
    "images": Family(_images, _image_facts),
    "jax": Family(_jax, _jax_facts),
    "tensordict": Family(_tensordicts, _tensordict_facts),
    "batches": Family(_batches, _batch_facts),
}


@cache
def values_of(family):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return FAMILIES[family].build()


def assert_alike(family, sent, got):
    assert type(got) is type(sent)
    assert_same(FAMILIES[family].facts(sent), FAMILIES[family].facts(got))


def _ordinary_python():
    noon, paris = dt.datetime(2024, 5, 17, 12, 30, 15, 250), ZoneInfo("Europe/Paris")
    items = {"a": 1, "b": 2.5}
    return [
        *(1 + 2j, range(100), slice(1, 9), ..., memoryview(b"some bytes"), ValueError("why")),
        *(collections.OrderedDict(items), collections.Counter("tensor"), collections.deque([1, 2])),
        *(collections.defaultdict(int, a=1), collections.ChainMap(items, {"c": 3})),
        *(collections.UserDict(items), collections.UserList([1]), collections.UserString("text")),
        *(types.SimpleNamespace(**items), argparse.Namespace(**items)),
        *(noon, noon.date(), noon.time(), dt.timedelta(3, 45), paris),
        dt.timezone(dt.timedelta(hours=2)),
        *(decimal.Decimal("19.99"), fractions.Fraction(22, 7), uuid.UUID(int=7**45)),
        *(
            cls("data/a.txt")
            for cls in (pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.Path)
        ),
        *(random.Random(1), array.array("d", range(20)), re.compile(r"(\w+)-\d+")),
        *(io.BytesIO(b"some bytes"), io.StringIO("some text")),
        *map(ipaddress.ip_address, ("10.0.0.1", "fe80::1")),
        *map(ipaddress.ip_network, ("10.0.0.0/8", "fe80::/64")),
        *map(ipaddress.ip_interface, ("10.0.0.1/8", "fe80::1/64")),
    ]


def _ordinary_numpy():
    grid, fields = np.arange(12.0).reshape(3, 4), [("x", "f4"), ("n", "i4")]
    bits = np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox
    return [
        *(
            np.array([1, "a", None], object),
            np.asmatrix(grid),
            np.ones(3, fields).view(np.recarray),
        ),
        *(np.ma.masked_less(grid, 3), np.ma.masked, grid.view(np.memmap), np.dtype("f4")),
        *(np.dtype(code).type(1) for code in "?bhilqBHILQefdgFDG"),
        *(np.datetime64("2024-05-17"), np.timedelta64(3, "s"), np.str_("text"), np.bytes_(b"raw")),
        *(np.ones(1, fields)[0], np.ones(1, fields).view(np.recarray)[0]),
        *(need("ml_dtypes").bfloat16(1.5), np.busdaycalendar(holidays=["2024-01-01"])),
        *(np.random.SeedSequence(1), np.random.default_rng(1), np.random.RandomState(1)),
        *(cls(1) for cls in (*bits, np.random.SFC64)),
    ]


def _ordinary_torch():
    rows = [torch.ones(3), torch.ones(2)]
    return [
        *(torch.eye(4).to_sparse(), torch.nn.Parameter(torch.ones(3, device="meta"))),
        *(torch.Size([2, 3]), torch.device("cpu"), torch.Generator(), torch.__version__),
        *(torch.float32, torch.strided, torch.channels_last, torch.per_tensor_affine),
        *(torch.nn.utils.rnn.pack_sequence(rows), torch.arange(5.0).topk(2)),
        *(torch.nn.UninitializedParameter(), torch.nn.UninitializedBuffer()),
        *(torch.arange(5.0).untyped_storage(), torch.arange(5.0).storage()),
        torch.nested.nested_tensor(rows, layout=torch.jagged),
    ]


def _ordinary_scipy():
    sparse, dense = need("scipy.sparse"), np.eye(20) + np.eye(20, k=3)
    layouts = "csr", "csc", "bsr", "coo", "dia", "lil", "dok"
    return [getattr(sparse, f"{n}_{kind}")(dense) for n in layouts for kind in ("array", "matrix")]


def _ordinary_pandas():
    pd, pa, numbers = need("pandas"), need("pyarrow"), np.arange(20)
    words, days = [f"w{n % 5}" for n in numbers], pd.date_range("2024", periods=20)
    indexes = [
        *(pd.Index(numbers), pd.CategoricalIndex(words), pd.interval_range(0, 20), days),
        *(pd.timedelta_range(0, periods=20), pd.period_range("2024", periods=20, freq="D")),
    ]
    nullable = [f"{kind}{bits}" for kind in ("Int", "UInt") for bits in (8, 16, 32, 64)]
    arrays = [
        *(index.array for index in indexes),
        *(pd.array([1, None, 0], name) for name in (*nullable, "Float32", "Float64", "boolean")),
        # In pandas 2.3, each of these has a class of its own.
        *(pd.array(words, pd.StringDtype(storage, np.nan)) for storage in ("python", "pyarrow")),
        *(pd.array(words, f"string[{storage}]") for storage in ("python", "pyarrow")),
        *(pd.arrays.SparseArray(numbers // 15), pd.array(numbers, pd.ArrowDtype(pa.int64()))),
    ]
    return [
        pd.DataFrame({"n": numbers, "x": numbers / 3, "word": words}),
        *(
            pd.Series(numbers, name="n"),
            pd.RangeIndex(20),
            pd.MultiIndex.from_arrays([words, numbers]),
        ),
        *(*indexes, *arrays, *(part.dtype for part in arrays[1:]), pd.DatetimeTZDtype("ns", "UTC")),
        *(pd.NA, pd.NaT, days[3], pd.Timedelta(3, "s"), pd.Period("2024-05"), pd.Interval(0, 1)),
        pd.offsets.MonthEnd(2),
    ]


def _ordinary_pyarrow():
    pa = need("pyarrow")
    table = pa.table({"n": range(20), "word": [f"w{n}" for n in range(20)]})
    return [
        *(table, table.to_batches()[0], table["word"], table.schema, table.field("n")),
        *(pa.array(range(20)), pa.scalar(7), pa.int64(), pa.py_buffer(b"some bytes")),
    ]


def _ordinary_polars():
    pl = need("polars")
    frame = pl.DataFrame({"n": range(20), "word": [f"w{n}" for n in range(20)]})
    return [frame, frame["n"], frame.schema, pl.Int64()]


def _ordinary_images():
    png, tiff = need("PIL.PngImagePlugin"), need("PIL.TiffImagePlugin")
    opened = [image for image in values_of("images") if image.format]
    plain = need("PIL.Image").new("RGB", (32, 32))
    return [plain, *opened, tiff.IFDRational(72, 1), png.iTXt("text", "en", "title")]


def _ordinary_others():
    jax, td, batches = need("jax"), need("tensordict"), values_of("batches")
    one = td.TensorDict({"a": torch.ones(2, 3)}, [2])
    return [
        *(jax.random.key(7), jax.numpy.ones(3), one, td.lazy_stack([one, one.clone()])),
        *(td.NonTensorData("text"), td.NonTensorStack("a", "b")),
        *(batches[0], batches[2], batches[1].encodings[0]),
    ]


ORDINARY = {
    "python": _ordinary_python,
    "numpy": _ordinary_numpy,
    "torch": _ordinary_torch,
    "scipy": _ordinary_scipy,
    "pandas": _ordinary_pandas,
    "pyarrow": _ordinary_pyarrow,
    "polars": _ordinary_polars,
    "images": _ordinary_images,
    "others": _ordinary_others,
}


def samples_by_type(*groups):
    """One small, ordinary value of each built-in type, by the type's name without `tensorpost.`.

    Where one function makes the codecs of many like classes, such as exceptions, one stands for all.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        values = [value for group in groups or ORDINARY for value in ORDINARY[group]()]
    registry = tp.Registry()
    return {registry._for_type(type(v)).name.removeprefix("tensorpost."): v for v in values}
