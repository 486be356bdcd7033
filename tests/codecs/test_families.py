"""Every sample of every family, each way that it can travel, and how a built-in codec yields."""

import array
import collections

import numpy as np
import pytest
import torch

import tensorpost as tp
from tests.codecs.values import FAMILIES, assert_alike, need, values_of
from tests.support.processes import python

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_value_comes_back_the_same(family):
    for value in values_of(family):
        message = tp.encode(value)
        assert_alike(family, value, tp.decode(message))
        assert tp.encode(value) == message


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_survives_the_other_ways(family, tmp_path):
    values, provider, path = values_of(family), tp.MemoryProvider(), tmp_path / "v.safetensors"
    referenced = tp.encode(values, provider=provider, inline_limit=0, chunk_size=1024, receivers=2)
    tp.save(values, path)
    for got in (
        tp.decode(referenced, source=provider),
        tp.fetch(tp.decode(referenced, source=provider, lazy=True)),
        tp.load(path, mmap=True),
        tp.decode(tp.encode(values, base=values, compress=True), base=values),
    ):
        for sent, back in zip(values, got, strict=True):
            assert_alike(family, sent, back)


def test_values_of_numpy_arrays_are_rebuilt_from_tensors():
    pd, sparse = need("pandas"), need("scipy.sparse")
    frame = pd.DataFrame({7: [1.5], 3: pd.array([1], "Int8")}, pd.to_datetime(["2024"]))
    matrix, mapped = sparse.csr_array(np.eye(2)), values_of("numpy")[0]
    got = tp.decode(tp.encode([frame, matrix, mapped]), arrays="torch")
    assert_alike("pandas", frame, got[0])
    assert_alike("scipy", matrix, got[1])
    assert torch.equal(got[2], torch.tensor(mapped))


def test_values_of_tensors_take_numpy_arrays_or_say_that_they_cannot():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(1), torch.ones(2)], enforce_sorted=False)
    got = tp.decode(tp.encode([packed, torch.ones(2).sort()]), arrays="numpy")
    assert got[0].batch_sizes.tolist() == [2, 1] and type(got[1].indices) is np.ndarray
    with pytest.raises(tp.DecodeError, match="leave out arrays="):
        tp.decode(tp.encode(torch.ones(2).untyped_storage()), arrays="numpy")


def test_large_parts_stay_out_of_a_message_with_a_provider():
    pd, pa, pl, numbers = need("pandas"), need("pyarrow"), need("polars"), np.arange(100_000)
    with pd.option_context("future.infer_string", True):  # which is the default of pandas 3
        frame = pd.DataFrame({"n": numbers, "text": numbers.astype(str)})
    values = [
        frame,
        *(pa.table({"n": numbers}), pl.DataFrame({"n": numbers})),
        *(array.array("q", numbers), memoryview(numbers), memoryview(numbers.tobytes())),
        need("scipy.sparse").coo_array(numbers[None]),
        need("PIL.Image").new("RGB", (500, 500)),
    ]
    assert len(tp.encode(values, provider=tp.MemoryProvider())) < 10_000


def test_a_users_decomposer_wins_and_the_built_in_messages_stay_readable(registry):
    value = collections.UserList([1])

    @registry.register
    class Own(tp.Decomposer[collections.UserList]):
        def decompose(self, value):
            return value.data

        def recompose(self, data):
            return collections.UserList([*data, "own"])

    assert tp.decode(tp.encode(value, registry=registry), registry=registry) == [1, "own"]
    assert tp.decode(tp.encode(value), registry=registry) == [1]


def test_a_users_decomposer_for_a_base_class_wins(registry):
    @registry.register(subclasses=True)
    class Errors(tp.Decomposer[Exception]):
        def decompose(self, error):
            return repr(error)

        def recompose(self, text):
            return RuntimeError(text)

    got = tp.decode(tp.encode(KeyError(1), registry=registry), registry=registry)
    assert repr(got) == "RuntimeError('KeyError(1)')"


def test_registering_loads_no_library():
    loaded = python("""
        import dataclasses, sys, tensorpost as tp
        for module in ("pandas.mine", "scipy.sparse", "pyarrow", "polars", "jax", "PIL", "transformers"):
            cls = dataclasses.make_dataclass("Mine", ["x"])
            cls.__module__ = module
            tp.register(cls)
            assert tp.decode(tp.encode([cls(1), KeyError()]))[0] == cls(1)
        print(*sys.modules)
    """).split()
    assert {
        "pandas",
        "scipy",
        "pyarrow",
        "polars",
        "jax",
        "PIL",
        "transformers",
        "torch",
    }.isdisjoint(loaded)


def test_a_missing_library_is_named():
    message = tp.encode(need("polars").Series([1]))
    said = python(f"""
        import sys; sys.modules["polars"] = None
        import tensorpost as tp
        try:
            tp.decode({message!r})
        except tp.UnknownTypeError as error:
            print(error)
    """)
    assert "tensorpost.polars.Series" in said and "missing" in said
