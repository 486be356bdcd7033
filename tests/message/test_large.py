"""Past 4 GiB, where 32-bit lengths end."""

import numpy as np
import psutil
import pytest

import tensorpost as tp

SIZE = (4 << 30) + 4099

pytestmark = pytest.mark.skipif(
    psutil.virtual_memory().total < 20e9, reason="needs 20 GB of memory"
)


@pytest.mark.slow
def test_one_array_attached():
    array = np.zeros(SIZE, np.uint8)
    array[[0, 2**31, 2**32, -1]] = 1, 2, 3, 4
    got = tp.decode(tp.encode({"first": array, "after": np.arange(3)}))
    assert np.count_nonzero(got["first"]) == 4 and got["after"].tolist() == [0, 1, 2]
    assert got["first"][[0, 2**31, 2**32, -1]].tolist() == [1, 2, 3, 4]


@pytest.mark.slow
def test_bytes_by_reference(server):
    blob = b"end".rjust(SIZE, b".")
    assert bool(tp.decode(tp.encode(blob, provider=server), source=server.url) == blob)
