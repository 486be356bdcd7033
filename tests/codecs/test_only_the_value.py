"""Whatever encodes also decodes, and a marker that lies outside a value is never in its message.

Each generator plants the marker where a library keeps data that a value does not show: in the rest
of a slice's parent, under nulls, and in what no offset refers to.
"""

import decimal
import os
import random
import uuid

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.codecs.codec import version_of
from tests.codecs.forging import Forger, data_of
from tests.codecs.values import need

pytestmark = pytest.mark.filterwarnings("ignore")

MARKER = b"SECRET!?"
TEXT = MARKER.decode()
NUMBER = int.from_bytes(MARKER, "little")
SEEDS = range(4 * int(os.environ.get("TENSORPOST_EXAMPLES", "50")))


def trip(value, seed=None):
    message = tp.encode(value)
    assert MARKER not in message, seed
    got = tp.decode(message)
    assert type(got) is type(value), seed
    return got


class Arrays:
    """Makes random Arrow arrays. `secret` says which rows the caller will hide."""

    def __init__(self, seed, for_polars=False):
        self.pa, self.chance = need("pyarrow"), random.Random(seed)
        self.leaves = ["int64", "string", "large_binary", "bool_"]
        self.nests = [self.lists, self.fixed_lists, self.structs]
        if not for_polars:
            self.leaves += ["fixed_binary", "decimal", "null", "dictionary", "uuid"]
            self.nests += [self.maps, self.sparse_unions, self.dense_unions, self.runs]
            if hasattr(self.pa, "uuid"):
                self.leaves.append("string_view")
                self.nests.append(self.list_views)

    def flags(self, count, share):
        return [self.chance.random() < share for _ in range(count)]

    def array(self, secret, depth, nulls=True):
        """A slice of a longer array, with some rows nulled."""
        before, after = (self.chance.choice([0, 0, 1, 9]) for _ in range(2))
        secret = [True] * before + list(secret) + [True] * after
        null = self.flags(len(secret), nulls * self.chance.choice([0, 0.3, 1]))
        make = self.chance.choice([self.leaf, *self.nests]) if depth else self.leaf
        return make(secret, null, depth - 1)[before : len(secret) - after]

    def assemble(self, kind, null, buffers, children=None):
        valid = self.pa.py_buffer(np.packbits(~np.array(null, bool), bitorder="little"))
        buffers = [b if isinstance(b, self.pa.Buffer) else self.pa.py_buffer(b) for b in buffers]
        return self.pa.Array.from_buffers(kind, len(null), [valid, *buffers], children=children)

    def leaf(self, secret, null, depth):
        pa, name = self.pa, self.chance.choice(self.leaves)
        hidden = np.logical_or(secret, null).tolist()
        numbers = [NUMBER if h else self.chance.randrange(99) for h in hidden]
        texts = [(TEXT if h else "a") * self.chance.choice([0, 1, 2, 20]) for h in hidden]
        if name == "null":
            return pa.nulls(len(null))
        if name == "dictionary":  # its entries are part of the value, as categories are
            codes = self.assemble(pa.int8(), null, [np.array(numbers, "i8").astype("i1") % 2])
            return pa.DictionaryArray.from_arrays(codes, ["a", "b"])
        if name in ("fixed_binary", "uuid"):
            full = pa.array([n.to_bytes(16, "little") for n in numbers], pa.binary(16))
        elif name == "decimal":
            full = pa.array(map(decimal.Decimal, numbers), pa.decimal128(30))
        else:
            rows = {"int64": numbers, "bool_": self.flags(len(null), 0.5)}.get(name, texts)
            full = pa.array(rows, getattr(pa, name)())
        array = self.assemble(full.type, null, [b or b"" for b in full.buffers()[1:]])
        is_extension = name == "uuid" and hasattr(pa, "uuid")
        return pa.ExtensionArray.from_storage(pa.uuid(), array) if is_extension else array

    def spans(self, secret, null):
        """Offsets that skip some items at each end, and which items are hidden."""
        sizes = [self.chance.choice([0, 1, 3]) for _ in null]
        inner = np.repeat(np.logical_or(secret, null), np.array(sizes, int)).tolist()
        return np.cumsum([2, *sizes]).astype("i4"), [True, True, *inner, True]

    def lists(self, secret, null, depth):
        offsets, inner = self.spans(secret, null)
        items = self.array(inner, depth)
        return self.assemble(self.pa.list_(items.type), null, [offsets], [items])

    def list_views(self, secret, null, depth):
        offsets, inner = self.spans(secret, null)
        items, starts, sizes = self.array(inner, depth), offsets[:-1].copy(), np.diff(offsets)
        shown = np.flatnonzero(~np.logical_or(secret, null))
        if len(shown):  # out of order, and overlapping
            others = [self.chance.choice(shown) for _ in shown]
            starts[shown], sizes[shown] = starts[others], sizes[others]
        return self.assemble(self.pa.list_view(items.type), null, [starts, sizes], [items])

    def maps(self, secret, null, depth):
        pa, (offsets, inner) = self.pa, self.spans(secret, null)
        keys, items = pa.array([TEXT if h else "k" for h in inner]), self.array(inner, depth)
        kind = pa.map_(keys.type, items.type)
        pairs = pa.StructArray.from_arrays([keys, items], fields=[kind.key_field, kind.item_field])
        return self.assemble(kind, null, [offsets], [pairs])

    def fixed_lists(self, secret, null, depth):
        items = self.array(np.repeat(np.logical_or(secret, null), 2).tolist(), depth)
        return self.assemble(self.pa.list_(items.type, 2), null, [], [items])

    def structs(self, secret, null, depth):
        fields = {name: self.array(np.logical_or(secret, null).tolist(), depth) for name in "ab"}
        kind = self.pa.struct({name: field.type for name, field in fields.items()})
        return self.assemble(kind, null, [], list(fields.values()))

    def sparse_unions(self, secret, null, depth):
        codes = np.array(self.flags(len(null), 0.5), "i1")
        fields = [self.array(np.logical_or(secret, codes != k).tolist(), depth) for k in (0, 1)]
        return self.pa.UnionArray.from_sparse(self.pa.array(codes * 5), fields, type_codes=[0, 5])

    def dense_unions(self, secret, null, depth):
        codes = np.array(self.flags(len(null), 0.5), "i1")
        fields = [self.array(np.logical_or(secret, codes != k).tolist(), depth) for k in (0, 1)]
        offsets = self.pa.array(range(len(null)), self.pa.int32())
        return self.pa.UnionArray.from_dense(self.pa.array(codes), offsets, fields)

    def runs(self, secret, null, depth):
        ends = [n + 1 for n in range(len(null)) if n + 1 == len(null) or self.chance.random() < 0.5]
        hidden = [all(secret[start:stop]) for start, stop in zip([0, *ends], ends, strict=False)]
        ends = self.pa.array(ends, self.pa.int32())
        return self.pa.RunEndEncodedArray.from_arrays(ends, self.array(hidden, 0))

    def any(self):
        array = self.array([False] * self.chance.choice([0, 1, 5, 20]), self.chance.randrange(4))
        array.validate(full=True)
        return array


def test_arrow_values():
    pa, pd, planted = need("pyarrow"), need("pandas"), 0
    for seed in SEEDS:
        array = Arrays(seed).any()
        planted += any(MARKER in buffer.to_pybytes() for buffer in array.buffers() if buffer)
        got = trip(array, seed)
        assert got.type == array.type and got.to_pylist() == array.to_pylist(), seed
        table = pa.table({"a": pa.chunked_array([array, array[1:3]])})
        assert trip(table, seed).to_pylist() == table.to_pylist(), seed
        trip(pd.arrays.ArrowExtensionArray(array), seed)
    assert planted > len(SEEDS) / 3


def damaged(lengths, parts, chance):
    """The data of an Arrow array with one length, buffer or byte changed."""
    lengths, parts, at = list(lengths), list(parts), chance.randrange(len(parts) or 1)
    if not parts or chance.random() < 0.25:
        at = chance.randrange(len(lengths))
        lengths[at] = chance.choice([0, 1, lengths[at] + 1, lengths[at] * 9, 1 << 31, 1 << 62])
    elif type(parts[at]) is bytes and parts[at] and chance.random() < 0.7:
        changed = bytearray(parts[at])
        changed[chance.randrange(len(changed))] = chance.choice([0, 1, 5, 13, 127, 128, 255])
        parts[at] = bytes(changed)
    else:
        parts[at] = chance.choice([None, b"", b"\0", bytes(64), b"\xff" * 64, *parts])
    return lengths, parts


def test_damaged_arrow_buffers_are_refused_or_are_safe_to_read():
    refused = 0
    for seed in SEEDS:
        chance, (binding, (kind, *data)) = random.Random(seed), data_of(Arrays(seed).any())
        for _ in range(10):
            try:
                (got,) = tp.decode(Forger(binding).message([[kind, *damaged(*data, chance)]]))
            except tp.DecodeError:
                refused += 1
                continue
            if got.type.num_fields or not hasattr(got.type, "precision"):
                got.validate(full=True)
            assert len(got[:50].to_pylist()) == min(len(got), 50), seed
    assert refused > len(SEEDS)


def test_arrow_scalars_and_long_buffers():
    pa = need("pyarrow")
    rows = ["public " * 1000, TEXT * 1000] * 2
    for array in (
        pa.array(rows),
        pa.array([[row] for row in rows]),
        pa.array([{"a": r} for r in rows]),
    ):
        assert trip(array[2]).as_py() == array[2].as_py() and trip(array[2:3]).equals(array[2:3])


def test_polars_values():
    pl = need("polars")
    for seed in SEEDS:
        chance = random.Random(seed)
        array = Arrays(seed, for_polars=True).any()
        try:
            parent = pl.Series("a", array)
        except pl.exceptions.ComputeError:  # an older polars cannot import some of these slices
            assert version_of(pl, (0, 20)) < (2, 2)
            continue
        if seed % 4 == 0:
            kind = chance.choice([pl.Categorical, pl.Utf8, pl.Binary])
            parent = pl.Series("a", [TEXT, "a", None, "b" * 20, TEXT * 3]).cast(kind)
            parent = chance.choice([parent, parent.to_frame().to_struct(), parent.reshape((5, 1))])
            is_shown = pl.Series([False, True, True, True, False])
            nulled = pl.select(pl.when(is_shown).then(parent).alias("a")).to_series()
            parent = chance.choice([parent[1:4], parent.filter(is_shown), nulled])
        series = chance.choice([parent, parent[1:], parent.implode(), pl.concat([parent, parent])])
        got = trip(series, seed)
        assert got.dtype == series.dtype and got.to_list() == series.to_list(), seed
        assert trip(series.to_frame(), seed).rows() == series.to_frame().rows(), seed


def pandas_parent(pd, chance, secret):
    """A frame whose `secret` rows have the marker in their cells and in their labels."""
    numbers = np.where(secret, NUMBER, np.arange(len(secret)))
    texts = [f"{TEXT if is_secret else 'public'}-{n}" for n, is_secret in enumerate(secret)]
    columns = [
        *(numbers, numbers.view("f8"), numbers.view("M8[ns]"), np.array(texts, object)),
        *(pd.array(numbers, "Int64"), pd.array(numbers.view("f8"), "Float64")),
        *(pd.array(texts, f"string[{storage}]") for storage in ("python", "pyarrow")),
        *(pd.array(numbers, "int64[pyarrow]"), pd.arrays.SparseArray(numbers.view("f8"))),
        pd.Categorical.from_codes(np.arange(len(secret)) % 2, ["a", "b"]),
    ]
    labels = [pd.Index(texts), pd.Index(numbers), pd.MultiIndex.from_arrays([texts, numbers])]
    frame = pd.DataFrame(dict(enumerate(chance.sample(columns, 4))))
    frame.columns = chance.choice([list("abcd"), list("aabb")])
    return frame.set_axis(chance.choice(labels))


def test_pandas_values():
    pd = need("pandas")
    need("pyarrow")  # which holds some of the columns
    for seed in SEEDS:
        chance = random.Random(seed)
        start, stop = sorted(chance.choices(range(13), k=2))
        shown = np.array([start <= n < stop for n in range(12)])
        parent = pandas_parent(pd, chance, ~shown)
        nulled = parent.reset_index(drop=True).iloc[:, 0].mask(~shown)
        frame = chance.choice(
            [parent.iloc[start:stop], parent[shown], parent.iloc[start:stop][::-2]]
        )
        frame = chance.choice([frame, frame.copy(), pd.concat([frame, frame]), frame.T])
        got = trip(frame, seed)
        assert got.equals(frame) and repr(got) == repr(frame), seed
        pd.testing.assert_series_equal(trip(nulled, seed), nulled, check_exact=True)


def pandas_results(pd):
    """What pandas' own operations leave, which is less tidy than what its constructors make."""
    frame = pd.DataFrame([[1, 2.0, 3.0, "a"], [1, 4.0, None, None]], columns=["k", "x", "x", "s"])
    sparse = pd.Series(pd.arrays.SparseArray([0, 1, 2], kind="block"))
    mapped = np.arange(4.0).view(np.memmap)
    return [
        *(frame.groupby("k").describe(), frame.set_index(["k", "s"]), frame.dtypes.astype(str)),
        *(sparse > 0, sparse / 2, pd.concat([sparse, sparse]), sparse.astype("Sparse[str]")),
        *(pd.Series(mapped, copy=False), pd.Series(pd.arrays.StringArray(np.array(["a"], object)))),
        pd.cut(pd.Series([1, 5]), 2).value_counts(),
        pd.IntervalIndex.from_breaks(pd.array([1, 2, 3], "Int64")),
        pd.IntervalIndex.from_tuples([(0, 1), None]),
        pd.array([None], pd.ArrowDtype(need("pyarrow").dictionary("int8", "string"))),
        pd.Series([1, 2], pd.MultiIndex([[1, 1], [2]], [[0, 1], [0, -1]], verify_integrity=False)),
        pd.Series([1], dtype="date64[ms][pyarrow]").isna(),
    ]


def test_what_pandas_and_arrow_make_can_be_read():
    pa, pd = need("pyarrow"), need("pandas")
    for value in pandas_results(pd):
        assert repr(trip(value)) == repr(value)
    for array in pa.array([1]).view(pa.date64()), pa.array([-1]).view(pa.time64("us")):
        assert trip(array).equals(array)
    with pytest.raises(tp.EncodeError, match=r"validate\(full=True\)"):
        tp.encode(pa.array([b"\xff"]).view(pa.string()))
    for last in b"a", "é".encode():  # many texts are validated together if they are ASCII
        assert trip(pa.array([b"a"] * 3000 + [last]).view(pa.string()))[-1].as_py() == last.decode()
    with pytest.raises(tp.EncodeError, match="not valid"):
        tp.encode(pa.array([b"a"] * 3000 + [b"\xff"]).view(pa.string()))


def test_scipy_values():
    sparse = need("scipy.sparse")
    for seed in SEEDS:
        chance, rng = random.Random(seed), np.random.default_rng(seed)
        height, width = chance.choice([2, 4]), chance.choice([2, 4, 6])
        dense = np.full((6, 6), NUMBER) * (rng.random((6, 6)) < 0.5)
        dense[:height, :width] = rng.integers(0, 3, (height, width))
        layout = chance.choice(["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
        cls = getattr(sparse, f"{layout}_{chance.choice(['array', 'matrix'])}")
        value = cls(dense, blocksize=(2, 2)) if layout == "bsr" else cls(dense)
        value.resize((height, width))
        if layout in ("csr", "csc"):  # as scipy's kernels leave it before they prune
            value.data = np.append(value.data, NUMBER)
            value.indices = np.append(value.indices, value.indices.dtype.type(99))
        got = trip(value, seed)
        assert got.shape == value.shape and (got.toarray() == dense[:height, :width]).all(), seed


def test_nested_tensors_leave_out_the_rows_between_their_components():
    parent = torch.full((3, 4), NUMBER)
    parent[:, 1:3] = 7
    starts, lengths = torch.tensor([1, 1, 1]), torch.tensor([2, 1, 2])
    narrowed = torch.nested.narrow(parent, 1, starts, lengths, layout=torch.jagged)
    inner = torch.nested.nested_tensor_from_jagged(parent[0], torch.tensor([1, 2, 3]))
    chunk = torch.nested.nested_tensor([torch.ones(2).long(), parent[0]]).narrow(0, 0, 1)
    assert trip(inner).values().tolist() == [0, 7, 7, 0]
    for value in narrowed, chunk:
        assert [r.tolist() for r in trip(value).unbind()] == [r.tolist() for r in value.unbind()]


def test_an_opened_image_has_its_text_but_not_its_path(tmp_path):
    pil, notes = need("PIL.Image"), need("PIL.PngImagePlugin").PngInfo()
    notes.add_text("caption", "grey"), notes.add_itxt("title", "é", "fr")
    path = tmp_path / f"{TEXT[:6]}.png"
    pil.new("L", (4, 4)).save(path, pnginfo=notes)
    with pil.open(path) as image:
        assert MARKER[:6] not in tp.encode(image)
        assert trip(image).text == image.text == {"caption": "grey", "title": "é"}


def test_a_uuid_keeps_what_is_known_of_its_safety():
    for safety in uuid.SafeUUID:
        assert trip(uuid.UUID(int=1, is_safe=safety)).is_safe is safety
