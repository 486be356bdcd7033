"""A program that decodes many nodes of each codec, all made of the same parts, under a cap.

It runs in a process of its own, so that the cap and the peak of its memory are its alone.
"""

import array
import collections
import contextlib
import datetime as dt
import decimal
import fractions
import gc
import io
import pathlib
import re
import resource
import time
import warnings

import numpy as np
import torch

import tensorpost as tp
from tensorpost.arrays.leaves import Leaf
from tensorpost.codecs.torch_nested import Nested
from tests.codecs.forging import Forger, data_of
from tests.codecs.values import need, samples_by_type

LIMITS = tp.Limits(max_bytes=32 << 20)
FREE, PER_TREE_BYTE, PER_ARRAY_BYTE = 64 << 20, 2048, 64  # the allowance, from docs/security.md
SECONDS_PER_UNIT = 10e-9  # a unit is one byte read, so this leaves room for a slow machine
MOST_MEMORY, CAP = 3 * LIMITS.max_bytes, 1 << 30


def large_parts():
    """Values whose parts are large, or are small and describe something large."""
    pd, pa, pl, sparse = map(need, ("pandas", "pyarrow", "polars", "scipy.sparse"))
    text, numbers, image = "ab/" * 20_000, np.arange(50_000), need("PIL.Image")
    holidays = np.busdaycalendar(holidays=numbers[:5000].astype("M8[D]"))
    long_text = pa.array(["é" * 100_000], pa.string_view())
    tagged = collections.UserList()
    vars(tagged).update({f"a{n}": n for n in range(5000)})
    return [
        *(decimal.Decimal("7" * 60_000), fractions.Fraction(3**41_000, 5**28_000), tagged),
        *(pathlib.PurePosixPath(text), io.StringIO(text), array.array("q", numbers), np.str_(text)),
        *(re.compile("[\0-\uffff]" * 3, re.I), re.compile("a|" * 3000), torch.Size(numbers[:9000])),
        *(numbers.astype(object), np.array([text] * 9, "T"), np.dtype("i4," * 3000), holidays),
        *(np.random.SeedSequence(1 << 30_000, pool_size=256), np.ma.array([text], fill_value=text)),
        *(image.new("L", (0, 1 << 20)), image.new("1", (1, 50_000))),
        *(sparse.eye_array(50_000, format=name) for name in ("csr", "coo", "lil")),
        *(sparse.lil_array((50_000, 1)), sparse.eye_array(5000, format="dok")),
        *(pd.CategoricalDtype(pd.RangeIndex(1 << 20)), pd.CategoricalDtype(numbers)),
        *(pd.Categorical(numbers), pd.arrays.SparseArray(numbers), pd.DataFrame(numbers[None])),
        pd.array(numbers.astype(str), "string[python]"),
        pd.MultiIndex([[1]] * 300, [[0]] * 300),
        pd.offsets.CustomBusinessDay(calendar=holidays),
        *(pa.array(numbers.astype(str)), pa.schema([(str(n), pa.int8()) for n in range(2000)])),
        pa.Array.from_buffers(
            long_text.type,
            500,
            [None, pa.py_buffer(long_text.buffers()[1].to_pybytes() * 500), long_text.buffers()[2]],
        ),
        pa.ListArray.from_arrays([0, 1], pa.DictionaryArray.from_arrays([0], numbers.astype(str))),
        *(pl.Series([None]).new_from_index(0, 1 << 22), pl.Series(numbers)),
        *(torch.ones(50_000).to_sparse(), torch.ones(1, 50_000).to_sparse_csr()),
        Nested(torch.nested.as_nested_tensor(torch.ones(5000, 1))),
        need("tensordict").TensorDict({str(n): torch.ones(()) for n in range(300)}),
        dt.timezone(dt.timedelta(), text),
    ]


def status(field):
    """A size in bytes, from the kernel's account of this process."""
    return (
        int(re.search(rf"{field}:\s+(\d+)", pathlib.Path("/proc/self/status").read_text())[1]) << 10
    )


def excess(value, count):
    """Say how decoding `count` nodes with the data of `value` passed the allowance, if it did."""
    binding, data = data_of(value)
    if isinstance(data, Leaf):
        return None
    datas = [(data[0].copy(), data[1]) if binding.container else data for _ in range(count)]
    # Hashing a dtype is what reads its categories.
    is_key = type(value).__name__ == "CategoricalDtype"
    message = Forger(binding).message(datas, (lambda node: {node}) if is_key else lambda node: node)
    array_bytes = tp.inspect(message)["nbytes"]
    allowance = FREE + PER_TREE_BYTE * (len(message) - array_bytes) + PER_ARRAY_BYTE * array_bytes
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    memory, start = status("VmRSS"), time.process_time()
    with contextlib.suppress(tp.LimitError):
        assert len(tp.decode(message, limits=LIMITS)) == count
    memory, seconds = status("VmHWM") - memory, time.process_time() - start
    if memory > MOST_MEMORY or seconds > allowance * SECONDS_PER_UNIT:
        return f"{binding.name}: {len(message)} bytes took {memory >> 20} MB and {seconds:.1f} s"
    return None


def main():
    warnings.simplefilter("ignore")
    cases = [(value, 100) for value in samples_by_type().values()]
    cases += [(value, 2000) for value in large_parts()]
    gc.freeze()  # or each collection would walk all of the libraries
    resource.setrlimit(resource.RLIMIT_DATA, (status("VmData") + CAP,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 200,) * 2)
    found = [problem for case in cases if (problem := excess(*case))]
    print("\n".join(found) or "all within the budget")
