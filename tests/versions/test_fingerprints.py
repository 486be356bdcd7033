import numpy as np
import pytest
import torch

from tensorpost.arrays.fingerprints import fingerprints, on_device
from tensorpost.arrays.torch_backend import TensorLeaf
from tensorpost.buffers.access import MemoryReader
from tensorpost.engine.reading.chains.copies import copy_all
from tests.gpu.versions import counted_bus

DTYPES = [
    torch.bool,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float32,
    torch.int64,
    torch.cdouble,
]


def with_gaps(tensor):
    """The same elements in memory that the host must stage, as it would a GPU's."""
    wide = torch.zeros(*tensor.shape, 2, dtype=tensor.dtype)
    return wide[..., 0].copy_(tensor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3,), (7, 293), (2, 300, 701)])
def test_a_device_and_the_host_agree(dtype, shape):
    dense = torch.randn(shape).relu().to(dtype)
    leaves = TensorLeaf(dense), TensorLeaf(with_gaps(dense))
    assert on_device(leaves[0], None) is None and on_device(leaves[1], None) is not None
    assert len(set(fingerprints([*leaves, MemoryReader(leaves[0].view(0, dense.nbytes))]))) == 1


def test_a_copy_stays_on_its_device():
    source, target = with_gaps(torch.randn(5, 7)), with_gaps(torch.zeros(5, 7))
    with counted_bus() as sizes:
        copy_all([(TensorLeaf(source), TensorLeaf(target), None)])
    assert torch.equal(source, target) and not sizes


def test_changes_that_a_plain_sum_would_miss_are_seen():
    base = np.random.default_rng(0).standard_normal((64, 1024))
    changed = [base, -base, base[::-1], base[:, ::-1], ~base.view("i8"), np.roll(base, 1)]
    assert len(set(fingerprints([MemoryReader(array.tobytes()) for array in changed]))) == 6


@pytest.mark.parametrize(("dtype", "count"), [("u1", 5), ("i2", 400_001), ("i8", 3)])
def test_steps_are_added_on_the_device(dtype, count):
    rng = np.random.default_rng(0)
    expected = rng.integers(0, 100, (700, 600)).astype(dtype)
    tensor = with_gaps(torch.from_numpy(expected))
    positions = np.sort(rng.choice(expected.size - 16, count, replace=False))
    steps = rng.integers(0, 1 << 62, count).astype(dtype)
    array = on_device(TensorLeaf(tensor), None)
    array.add(16 * expected.itemsize, positions, steps)
    array.finish()
    expected.reshape(-1)[positions + 16] += steps
    assert np.array_equal(tensor.numpy(), expected)
