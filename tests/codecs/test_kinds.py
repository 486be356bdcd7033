import datetime as dt
import io
import random
from collections import OrderedDict
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_roundtrip, assert_same
from tests.support import samples

VALUES = samples.all_values()


@pytest.mark.parametrize("name", VALUES)
def test_every_kind_comes_back_the_same(name):
    assert_roundtrip(VALUES[name])


@pytest.mark.parametrize("name", VALUES)
def test_every_kind_survives_the_other_ways(name, tmp_path):
    value = VALUES[name]
    tp.save(value, tmp_path / "v.safetensors")
    assert_same(value, tp.load(tmp_path / "v.safetensors"))
    assert_same(value, tp.load(tmp_path / "v.safetensors", mmap=True))
    assert_same(value, tp.fetch(tp.decode(tp.encode(value), lazy=True)))
    assert_same(value, tp.decode(tp.encode(value, base=value, compress=True), base=value))


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand(3, generator=generator).tolist()
    return [generator.random() for _ in range(3)]


@pytest.mark.parametrize("generator", samples.generators(), ids=lambda g: type(g).__name__)
def test_generators_go_on_from_where_they_were(generator):
    for _ in range(2):
        twin = tp.decode(tp.encode(generator), arrays="torch")
        assert type(twin) is type(generator)
        assert draw(twin) == draw(generator)


def test_a_generator_spawns_the_same_children():
    generator = np.random.default_rng(8)
    assert tp.decode(tp.encode(generator)).spawn(1)[0].random() == generator.spawn(1)[0].random()


def test_every_dense_torch_dtype_keeps_its_bits():
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype)}
    for dtype in (d for d in dtypes if "qint" not in str(d) and "quint" not in str(d)):
        raw = torch.arange(256, dtype=torch.uint8) % (2 if dtype is torch.bool else 255)
        tensor = raw.view(dtype).reshape(4, -1)
        assert_roundtrip([tensor, tensor[:, ::2]])


def test_every_ml_dtype_keeps_its_bits():
    classes = [
        c for c in vars(ml_dtypes).values() if isinstance(c, type) and issubclass(c, np.generic)
    ]
    assert len(classes) > 5
    for cls in classes:
        array = np.arange(8, dtype=np.uint8).view(cls)
        assert_roundtrip([array, array[1], array.dtype])


def test_training_state_resumes():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2])
    model(torch.rand(4, 3)).sum().backward()
    optimizer.step()
    states = [part.state_dict() for part in (model, optimizer, scheduler)]
    assert_roundtrip(states)
    assert tp.decode(tp.encode(states))[0]._metadata == states[0]._metadata


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="the product needs MKL")
def test_a_sparse_product_has_unsorted_indices_and_still_travels():
    torch.manual_seed(0)
    matrix = (torch.rand(30, 30) * (torch.rand(30, 30) < 0.2)).to_sparse_csr()
    batched = torch.eye(6).expand(2, 6, 6).to_sparse_bsr((3, 2))
    assert_roundtrip([matrix @ matrix, batched, torch.tensor(2.0).to_sparse()])


@pytest.mark.filterwarnings("ignore")
def test_tied_quantized_tensors_stay_tied():
    tensor = torch.quantize_per_tensor(torch.rand(10, 100), 0.1, 0, torch.qint8)
    first, again, _ = tp.decode(tp.encode([tensor, tensor, tensor[2:, ::3]]))
    assert first.data_ptr() == again.data_ptr()
    assert_roundtrip([tensor[2:, ::3], tensor.t()])


def test_padding_is_zeroed_so_that_memory_cannot_leak():
    gappy = np.dtype([("a", "u1"), ("b", "f8"), ("c", np.longdouble, (2,))], align=True)
    messages = set()
    for filler in (0x00, 0xAB):
        array = np.full(3 * gappy.itemsize, filler, np.uint8).view(gappy)
        array["a"], array["b"], array["c"] = 1, 2, 3
        messages.add(tp.encode([array, array[0], array["c"], array["c"][0, 0]]))
    assert len(messages) == 1
    assert b"\xab\xab\xab" not in messages.pop()


def test_encoding_leaves_a_masked_array_alone():
    masked = np.ma.array([1, 2], mask=[0, 1])
    tp.encode(masked)
    assert masked._fill_value is None


def shadowed():
    value = OrderedDict()
    value.keys = list
    return value


def zone_from_a_file():
    from zoneinfo import ZoneInfo

    utc = b"TZif" + bytes(16) + bytes(16) + (1).to_bytes(4, "big") + (4).to_bytes(4, "big")
    return dt.time(tzinfo=ZoneInfo.from_file(io.BytesIO(utc + bytes(6) + b"UTC\0")))


def freed():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(0)
    return tensor


REFUSED = {
    "metadata": lambda: np.zeros(1, np.dtype("f4", metadata={"unit": "m"})),
    "title": lambda: np.zeros(1, [((1, "a"), "f4")]),
    "gaps": lambda: np.zeros(1, {"names": ["o"], "formats": ["O"], "itemsize": 4096}),
    "freed": freed,
    "hides a method": shadowed,
    "time zone database": zone_from_a_file,
    "send them as ints": lambda: Fraction(1 << 70_000, 3),
    "range's bounds": lambda: range(1 << 5000),
    "seed is too large": lambda: np.random.SeedSequence(1, pool_size=999),
    "class .* is not registered": lambda: random.SystemRandom,
    "not valid for its shape": lambda: torch.sparse_coo_tensor([[5]], [1.0], (2,)),
    "one hash": lambda: {n * (2**61 - 1) for n in range(500)},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("advice", REFUSED)
def test_what_cannot_be_faithful_is_refused_with_its_path_and_a_way_out(advice):
    with pytest.raises(tp.EncodeError, match=rf'obj\["opt"\]\[1\].*{advice}'):
        tp.encode({"opt": [0, REFUSED[advice]()]})
