"""Arrays that share memory inside other types, and parts of records."""

import numpy as np
import pandas as pd
import pytest

import tensorpost as tp


class Holder:
    def __init__(self, *items):
        self.items = items


class Frame(pd.DataFrame):
    pass


def assert_apart(first, second):
    first.iloc[0, 0] = 9
    assert (first.iloc[0, 0], second.iloc[0, 0]) == (9, 1)


def test_pickled_frames_that_shared_memory_until_a_write_stay_apart():
    frame = pd.DataFrame({"a": [1, 2]})
    message = tp.encode(Holder(frame, frame.copy(deep=False)), allow_pickle=True)
    assert_apart(*tp.decode(message, allow_pickle=True).items)


def test_registered_frames_that_shared_memory_until_a_write_stay_apart():
    frame, registry = pd.DataFrame({"a": [1, 2]}), tp.Registry()
    value = [Frame(frame), Frame(frame)]
    with pytest.raises(tp.EncodeError) as caught:
        tp.encode(value, registry=registry)
    registry.register(caught.value.missing)
    assert_apart(*tp.decode(tp.encode(value, registry=registry), registry=registry))


def test_an_array_in_a_pickle_keeps_the_metadata_of_its_dtype():
    dtype = np.dtype("f4", metadata={"unit": "m"})
    message = tp.encode(Holder(np.ones(2, dtype), np.ones(2, [("x", dtype)])), allow_pickle=True)
    plain, records = tp.decode(message, allow_pickle=True).items
    assert plain.dtype.metadata == records.dtype["x"].metadata == {"unit": "m"}


def test_the_plain_fields_of_records_with_objects_are_read():
    records = np.array([(1, "secret", 2.5)], "i8,O,f8")[["f0", "f2"]]
    message = tp.encode([records, records[0]])
    array, record = tp.decode(message)
    assert array.tolist() == [(1, 2.5)] == [record.item()] and b"secret" not in message


def test_some_fields_of_masked_records_travel():
    value = np.ma.array([(1, 2, 3)], dtype="i8,i8,i8", mask=[(0, 0, 1)])[["f0", "f2"]]
    assert tp.decode(tp.encode(value)).tolist() == [(1, None)]


WRAPPERS = [
    lambda array: array.view(np.matrix),
    lambda array: array.view(np.recarray),
    lambda array: np.ma.array(array, mask=array == 0),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_slice_of_one_of_numpys_subclasses_stays_a_view(wrap, tmp_path):
    whole = wrap(np.arange(12.0).reshape(4, 3))
    value = {"rows": whole[1:3], "whole": whole}
    tp.save(value, path := tmp_path / "a.safetensors")
    for got in tp.decode(tp.encode(value)), tp.load(path):
        got["rows"][0, 0] = -1
        assert type(got["rows"]) is type(value["rows"]) and got["whole"][1, 0] == -1
    assert tp.load(path, select="rows").tolist() == value["rows"].tolist()
    assert tp.fetch(tp.load(path, lazy=True)["rows"]).tolist() == value["rows"].tolist()


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("option", [{"dtype": np.float16}, {"quantize": 4}])
def test_no_option_rounds_such_a_view(wrap, option):
    array = np.random.default_rng(0).random((300, 300), "f4")
    got = tp.decode(tp.encode([array, wrap(array[1:])], **option))
    assert np.array_equal(np.asarray(got[1]), array[1:])
