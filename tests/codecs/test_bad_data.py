"""What the codecs refuse to send, and what they refuse to rebuild."""

import array
import collections
import datetime as dt
import io
import random
import re

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.registry import builtin
from tests.codecs.forging import Forger
from tests.codecs.values import FAMILIES, need, values_of
from tests.fuzz.codec_target import Codecs
from tests.fuzz.trees import mutated

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_unicode_error_that_python_would_print_out_of_bounds_is_refused():
    fields = {"object": 5, "start": 0, "end": 1}
    with pytest.raises(tp.DecodeError, match="out of place"):
        decode_changed(UnicodeEncodeError("ascii", "é", 0, 1, "bad"), {"fields": fields})


def decode_changed(value, changes):
    """Decode `value` with some parts of its data changed. `...` stands for the whole."""
    binding = builtin.find(type(value))
    data = binding.decomposer.decompose(value)
    if ... in changes:
        data = changes[...]
    else:
        parts = data[1] if binding.decomposer.container else data
        for key, part in changes.items():
            parts[key] = part
    return tp.decode(Forger(binding).message([data]))[0]


def ints(*items):
    return np.array(items, "i4")


def sparse(layout):
    return getattr(need("scipy.sparse"), f"{layout}_array")(np.eye(2))


def jagged():
    return torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)


def nested():
    from tensorpost.codecs.torch_nested import Nested

    return Nested(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))


def packed():
    return torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)


def pandas(code):
    return lambda: eval(code, {"pd": need("pandas")})


def arrow(code):
    return lambda: eval(code, {"pa": need("pyarrow")})


def stream(table=None, **options):
    pa, file = need("pyarrow"), io.BytesIO()
    table = pa.table({"a": ["text"]}) if table is None else table
    with pa.ipc.new_stream(file, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table)
    return file.getvalue()


def extension(name):
    pa = need("pyarrow")
    field = pa.field("a", pa.int8(), metadata={"ARROW:extension:name": name})
    return pa.schema([pa.field("outer", pa.list_(field))]).empty_table()


def shared_dictionary():
    pa = need("pyarrow")
    words = pa.array(["a" * 1_000_000]).dictionary_encode()
    return pa.table({"a": pa.chunked_array([words] * 600)})


BAD_PARTS = [
    (lambda: sparse("csr"), {"indices": ints(0, 2)}, "indices are not valid"),
    (lambda: sparse("csc"), {"indices": ints(0, -1)}, "indices are not valid"),
    (lambda: sparse("csr"), {"indptr": ints(0, 9, 0)}, "indices are not valid"),
    (lambda: sparse("csr"), {"shape": [2, 1 << 40]}, "indices are not valid"),
    (lambda: sparse("csr"), {"data": np.ones(2, "f2")}, "does not support its dtype"),
    (lambda: sparse("bsr"), {"data": np.ones((2, 0, 1))}, "indices are not valid"),
    (lambda: sparse("coo"), {"coords": [ints(0, 1), ints(0, 2)]}, "indices are not valid"),
    (lambda: sparse("dia"), {"offsets": ints(2**31 - 1)}, "indices are not valid"),
    (lambda: sparse("lil"), {"shape": [1 << 30, 2]}, "indices are not valid"),
    (lambda: sparse("dok"), {"keys": {(0, 0): None, (0, 2): None}}, "indices are not valid"),
    (jagged, {"offsets": torch.tensor([0, 1, 4])}, "offsets are not valid"),
    (jagged, {"offsets": torch.tensor([0, 9, 3])}, "offsets are not valid"),
    (jagged, {"lengths": torch.tensor([1, 3])}, "offsets are not valid"),
    (jagged, {"jagged_dim": 2}, "out of range"),
    (nested, {"sizes": torch.tensor([[2], [2]])}, "do not fit"),
    (nested, {"sizes": torch.empty(1 << 40, 0, dtype=torch.int64)}, "sizes are not valid"),
    (packed, {"batch_sizes": torch.tensor([1, 2])}, "batch sizes are not valid"),
    (packed, {"sorted_indices": torch.tensor([0, 2])}, "not a permutation"),
    (pandas("pd.Categorical(['a'])"), {"codes": ints(1)}, "code is out of range"),
    (pandas("pd.CategoricalDtype(['a'])"), {0: ["a"]}, "cannot be of the type list"),
    (pandas("pd.MultiIndex.from_arrays([[1]])"), {"codes": [ints(-2)]}, "code is out of range"),
    (pandas("pd.arrays.SparseArray([0, 1])"), {"starts": ints(2)}, "positions are not valid"),
    (pandas("pd.Series([1])"), {"values": np.ones(2)}, "does not fit its axes"),
    (pandas("pd.DataFrame([[1, 2]])"), {"positions": [[0, 0]]}, "each column once"),
    (pandas("pd.DataFrame([[1, 2]])"), {"blocks": [np.ones((2, 5))]}, "does not fit its axes"),
    (pandas("pd.Timestamp(0)"), {2: ["dateutil", "/etc/passwd"]}, "is unknown"),
    (pandas("pd.Timestamp(0)"), {2: "dateutil//etc/passwd"}, "cannot be of the type str"),
    (lambda: need("PIL.Image").new("L", (1, 1)), {"size": [1 << 15] * 2}, "do not fill"),
    (lambda: need("PIL.Image").new("L", (0, 1)), {"size": [0, 1 << 30]}, "too long"),
    (
        lambda: need("tensordict").TensorDict(),
        {"items": {"a": range(1 << 40)}},
        "cannot be of the type range",
    ),
    (arrow("pa.array([1, 2])"), {1: [3]}, "not valid"),
    (arrow("pa.array([1, 2])"), {1: [2, 2]}, "not valid"),
    (arrow("pa.array([1, 2])"), {2: [None, None]}, "not valid"),
    (arrow("pa.array([1, 2])"), {0: "uint64"}, "holds something else"),
    (arrow("pa.array(['a', 'b'])"), {2: [None, ints(0, 9, 2).tobytes(), b"ab"]}, "not valid"),
    (arrow("pa.array([''] * 3000)"), {2: [None, ints(0, 9, *[0] * 2999).tobytes(), b""]}, "valid"),
    (arrow("pa.array([[1]])"), {1: [1, 0]}, "not valid"),
    (arrow("pa.array(['a']).dictionary_encode()"), {2: [None, b"\1\0\0\0", b""]}, "not valid"),
    (
        arrow("pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8()))"),
        {2: [None, ints(0, 1).tobytes(), None, b"\0", b"\1", None, b"\2"]},  # its key is null
        "not valid",
    ),
    (arrow("pa.table({'a': [1]})"), {1: 2}, "different lengths"),
    (pandas("pd.arrays.IntervalArray.from_breaks([0, 1])"), {"left": np.array([2])}, "ends before"),
    (pandas("pd.Index([1])"), {"values": np.zeros(1, "M8[s]")}, "another kind of index"),
    (lambda: sparse("csr"), {"attributes": {"_format": "csc"}}, "hides one of scipy's"),
    (lambda: sparse("csr"), {"attributes": {"indptr": 1}}, "hides one of scipy's"),
    (lambda: sparse("csc"), {"shape": [2]}, "shape is impossible"),
    (lambda: re.compile("a"), {1: int(re.DEBUG)}, "debugging"),
    (lambda: array.array("l"), {1: 2}, "another size"),
    (lambda: memoryview(b"ab"), {"shape": [3]}, "do not fill"),
    (io.BytesIO, {2: {"read": list}}, "hide a method"),
    (KeyError, {"args": range(1 << 40)}, "must be list"),
    (KeyError, {"cause": 1}, ""),
]


@pytest.mark.parametrize(("build", "changes", "problem"), BAD_PARTS)
def test_parts_that_do_not_fit_together_are_refused(build, changes, problem):
    assert decode_changed(build(), {}) is not None
    with pytest.raises(tp.DecodeError, match=rf"obj\[0\].*{problem}"):
        decode_changed(build(), changes)


BAD_STREAMS = {
    "compressed": lambda: stream(compression="zstd"),
    "extension type arrow.py_extension_type": lambda: stream(extension("arrow.py_extension_type")),
    "share the same large part": lambda: stream(shared_dictionary()),
    "stream is not valid": lambda: stream()[:-20],
    "is not valid": lambda: stream().replace(b"text", b"\xff\xff\xff\xff"),
}


@pytest.mark.parametrize("problem", BAD_STREAMS)
@pytest.mark.parametrize("library", ["pyarrow.table", "polars.DataFrame"])
def test_an_arrow_stream_is_checked_before_it_is_trusted(library, problem):
    module, name = library.split(".")
    value = getattr(need(module), name)({"a": [1]})
    assert decode_changed(value, {...: stream()}).shape == (1, 1)
    with pytest.raises(tp.DecodeError, match=problem):
        decode_changed(value, {...: BAD_STREAMS[problem]()})


def test_arrow_values_that_were_stored_as_streams_still_open():
    pa = need("pyarrow")
    array = pa.array(["a" * 20, None], pa.string_view())
    table = pa.table({"": array})
    for value in table, table.to_batches()[0], table[0], array, table.field(0):
        assert decode_changed(value, {...: stream(table)}).equals(value)
    assert decode_changed(array[0], {...: stream(table[:1])}) == array[0]
    for value in array.type, table.schema:
        assert decode_changed(value, {...: stream(table[:0])}) == value
    schema = need("polars").Schema({"a": need("polars").String})
    assert decode_changed(schema, {...: stream()}) == schema


def test_many_batches_of_one_dictionary_are_sent_as_one():
    table = shared_dictionary()
    assert tp.decode(tp.encode(table)).equals(table.combine_chunks())


def changed(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def closed():
    with io.BytesIO() as file:
        return file


def animation():
    pil, file = need("PIL.Image"), io.BytesIO()
    pil.new("L", (1, 1)).save(file, "GIF", save_all=True, append_images=[pil.new("L", (1, 1), 9)])
    return pil.open(file)


REFUSED = {
    "it is closed": closed,
    "numpy.asarray": lambda: memoryview(np.ones(1, ">f4")),
    r"its \.pattern": lambda: re.compile(" " * 70_000, re.X),
    "append": lambda: changed(collections.UserList(), append=list),
    "'with_traceback' hides": lambda: changed(KeyError(), with_traceback=list),
    "out of place": lambda: UnicodeDecodeError("utf-8", b"", -9, -8, "bad"),
    "toarray": lambda: changed(sparse("csr"), indices=ints(0, 5)),
    "unbind": lambda: torch.nested.nested_tensor_from_jagged(torch.ones(2), torch.tensor([0, 9])),
    "meta storage": lambda: torch.ones(1, device="meta").untyped_storage(),
    "tz_convert": lambda: need("pandas").Timestamp(0, tz=need("dateutil.tz").tzlocal()),
    "plain Index": pandas("pd.CategoricalDtype(pd.RangeIndex(1 << 40))"),
    "storage type": lambda: extension("my.own"),
    "to_list": lambda: need("polars").Series([dt], dtype=need("polars").Object),
    "cast it to a List": lambda: (pl := need("polars")).Series([[]], dtype=pl.Array(pl.Int8, 0)),
    "Null type": lambda: need("polars").Series([None]).new_from_index(0, 1 << 28),
    r"image.copy\(\)": animation,
}


@pytest.mark.parametrize("advice", REFUSED)
def test_what_cannot_be_faithful_is_refused_with_its_path_and_a_way_out(advice):
    value = REFUSED[advice]()
    with pytest.raises(tp.EncodeError, match=rf'obj\["opt"\]\[1\].*{advice}'):
        tp.encode({"opt": [0, value]})


@pytest.mark.parametrize("family", FAMILIES)
def test_mutated_messages_raise_only_our_errors(family):
    target, chance = Codecs([family]), random.Random(0)
    seeds = target.seeds()
    assert len(seeds) >= len(values_of(family))
    for _ in range(200):
        data = mutated(chance.choice(seeds), chance, reshapes=True)
        target.check(data[0], data[1:])
