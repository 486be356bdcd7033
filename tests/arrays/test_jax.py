"""JAX's arrays. They run in this process, on the CPU."""

import ast
import struct

import ml_dtypes
import msgpack
import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_backend, assert_roundtrip, assert_same
from tests.support.forge import forge, form
from tests.support.frameworks import only_in_ci
from tests.support.network import Shelf
from tests.support.processes import ROOT, python

only_in_ci("JAX")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402

from tensorpost.arrays.jax_backend import JaxBackend  # noqa: E402


def grid(dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(0).normal(size=(400, 256)), dtype)


def test_it_keeps_the_contract_with_public_names_only():
    assert_backend(JaxBackend())
    tree = ast.parse((ROOT / "tensorpost/arrays/jax_backend.py").read_text("utf-8"))
    imports = [n for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and "tensor" in n.module]
    assert {alias.name for node in imports for alias in node.names} <= set(tp.__all__)
    assert [name for name in vars(JaxBackend) if name[0] == "_" != name[1]] == ["_abc_impl"]


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float8_e4m3fn", "int4", "uint32", "bool", "complex64"]
)
def test_its_dtypes_and_ties_come_back(dtype):
    array = jnp.asarray(np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, dtype, dtype)))
    assert_roundtrip({"a": array, "b": [array, array[0, 0], array[:0]]}, ties=True)
    first, second = tp.decode(tp.encode([array, array]))
    assert first is second and isinstance(first, jax.Array) and first.dtype == array.dtype


def test_the_comparison_tells_its_arrays_apart():
    for other in (jnp.array([1.0, 3.0]), jnp.array([1, 2]), np.array([1, 2], "f4")):
        with pytest.raises(AssertionError):
            assert_same(jnp.array([1.0, 2.0]), other)


@pytest.mark.parametrize("array", [jnp.asarray(2.5), jnp.asarray(3), jnp.full((2, 2), 1.5) * 2])
def test_a_weak_type_stays_weak(array):
    got = tp.decode(tp.encode(array))
    assert got.weak_type and np.array_equal(got, array)
    assert (got * jnp.ones((), jnp.bfloat16)).dtype == jnp.bfloat16


def test_it_is_lazy_sliced_and_chunked():
    array, shelf = grid(), Shelf()
    message = tp.encode({"w": array}, provider=shelf, chunk_size=4096)
    lazy = tp.decode(message, source=shelf, lazy=True)["w"]
    assert (lazy.shape, lazy.dtype, shelf.moved) == (array.shape, jnp.bfloat16, 0)
    assert_same(array[8:16, 3:9], lazy[8:16, 3:9])
    assert len(message) < 2000 and shelf.moved <= 2 * 4096
    assert_same(array, lazy.fetch())


def test_it_is_delta_encoded_and_saved(tmp_path):
    state, held, encoder = {"w": grid()}, None, tp.DeltaEncoder()
    for step in range(3):
        state = {"w": state["w"].at[step].add(1)}
        message = encoder.encode(state)
        held = tp.decode(message, base=held)
        assert_same(state, held)
    assert len(message) < 2000
    tp.save(state, tmp_path)
    for options in ({}, {"mmap": True}, {"copy": False}):
        assert_same(state, tp.load(tmp_path, **options))


def test_arrays_converts_in_both_directions():
    tensor = torch.randn(3, 4).bfloat16()
    got = tp.decode(tp.encode([torch.nn.Parameter(tensor.t()), np.ones(2, "i4")]), arrays="jax")
    assert all(isinstance(array, jax.Array) for array in got) and got[0].dtype == jnp.bfloat16
    assert_same(tensor.t().contiguous(), tp.decode(tp.encode(got[0]), arrays="torch").contiguous())
    assert tp.decode(tp.encode(got[0]), into=torch.zeros(4, 3), cast=True).equal(tensor.t().float())


def test_an_array_is_independent_of_its_message():
    message = bytearray(tp.encode(grid()))
    got = tp.decode(message)
    message[:] = bytes(len(message))
    assert_same(grid(), got)


def test_what_jax_cannot_hold_is_refused():
    message = tp.encode({"n": np.arange(3) << 40})
    with pytest.raises(tp.DecodeError, match=r'\["n"\].*jax_enable_x64'):
        tp.decode(message, arrays="jax")
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64():
        assert tp.decode(message, arrays="jax")["n"][2] == 2 << 40
    with pytest.raises(tp.DecodeError, match=r'\["s"\]'):
        tp.decode(tp.encode({"s": np.array(["a"])}), arrays="jax")


def test_an_immutable_target_is_refused_with_a_way_out():
    message, other = tp.encode({"w": grid(), "n": np.ones(2)}), np.zeros(2)
    for options in ({}, {"strict": False, "cast": True}):
        with pytest.raises(tp.DecodeError, match=r'\["w"\].*immutable jax array; put \.\.\.'):
            tp.decode(message, into={"w": grid() * 0, "n": other}, **options)
    assert not other.any()
    assert_same(grid(), tp.decode(message, into={"w": ..., "n": other})["w"])


def test_what_has_no_elements_to_read_is_refused():
    donated = grid()
    donated.delete()
    with pytest.raises(tp.EncodeError, match="deleted"):
        tp.encode(donated)
    with pytest.raises(tp.EncodeError, match="Tracer"):
        jax.jit(tp.encode)(grid())


def test_a_receiver_without_jax_or_torch_reads_numpy():
    code = """
        import sys; sys.modules["jax"] = sys.modules["jaxlib"] = None
        import tensorpost as tp
        message = sys.stdin.buffer.read()
        got = tp.decode(message, arrays="numpy")
        print(got[0].dtype, got[0].shape, got[0] is got[1], got[2])
        for options in ({}, {"arrays": "jax"}):
            try:
                tp.decode(message, **options)
            except tp.TensorpostError as error:
                print(error)
    """
    array = grid()
    said = python(code, input=tp.encode([array, array, jnp.asarray(1.5)]), torch=False).splitlines()
    assert said[0] == "bfloat16 (400, 256) True 1.5"
    assert len(said) == 3 and all('pip install jax, or pass arrays="numpy"' in s for s in said[1:])


def test_devices_and_shardings():
    python("""
        import jax, numpy as np, tensorpost as tp
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ["x"])
        rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        cells = np.arange(8, dtype="f4").reshape(4, 2)
        message = tp.encode([jax.device_put(cells, rows), jax.numpy.full((2,), 1.0)])
        for got in tp.decode(message, arrays="jax", device=rows):
            assert got.sharding.is_equivalent_to(rows, got.ndim)
        assert np.array_equal(tp.decode(message)[0], cells)
        for device in ("cpu:1", jax.devices()[1]):
            for got in tp.decode(message, arrays="jax", device=device):
                assert got.devices() == {jax.devices()[1]}
    """)


def test_a_message_cannot_have_one_array_copied_for_many_aliases():
    def mention(alias):
        return msgpack.ExtType(2, struct.pack("<II", 0, alias))

    forms = [form("float32", [1], "jax")]
    assert tp.decode(forge(mention(0), forms=forms, body=bytes(4), version=3)).weak_type
    with pytest.raises(tp.CorruptError):
        tp.decode(forge(mention(1), forms=forms, body=bytes(4), version=3))
