"""One or more values of every kind that has a built-in decomposer."""

import argparse
import datetime as dt
import pathlib
import random
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import ml_dtypes
import numpy as np
import torch


def python_values():
    versioned = OrderedDict(z=1, y=2)
    versioned._metadata = OrderedDict({"": {"version": 2}})
    return {
        "atoms": [None, False, 7, -0.0, float("nan"), "tëxt", b"\0raw", "\ud800"],
        "big ints": [2**64, -(2**63) - 1, -(2**71), 2**71, 10**300],
        "containers": [(), (1, [2]), {3, "a", (4,)}, frozenset({frozenset({1, 2}), 5})],
        "keys": {1: "int", (2, "b"): "tuple", None: "none", 2.5: "float", b"k": "bytes"},
        "byte runs": [bytearray(), bytearray(b"ab"), bytes(range(256)) * 17],
        "numbers": [3 - 4j, Decimal("2.500"), Decimal("-sNaN7"), Decimal("1e30"), Fraction(-2, 6)],
        "slicing": [range(9, -3, -4), slice(None, 4), ...],
        "uuid": UUID("12345678-1234-5678-1234-567812345678"),
        "times": [
            dt.date(1999, 12, 31),
            dt.timedelta(-3, 5, 7),
            dt.time(1, 2, 3, 4, dt.timezone(dt.timedelta(hours=-3), "west"), fold=1),
            dt.datetime(2024, 10, 27, 2, 30, tzinfo=ZoneInfo("Europe/Paris"), fold=1),
            dt.datetime(2001, 2, 3, tzinfo=dt.timezone.utc),
        ],
        "paths": [
            pathlib.PurePosixPath("/a/b"),
            pathlib.PureWindowsPath("C:/x"),
            pathlib.Path("p"),
        ],
        "collections": [versioned, Counter("tensor"), deque("abc", 5), defaultdict(int, a=1)],
        "factories": [defaultdict(None), defaultdict(OrderedDict), defaultdict(np.float32)],
        "namespaces": [SimpleNamespace(a=1), argparse.Namespace(b=[2])],
        "classes": [int, bytes, complex, Decimal],
    }


def numpy_values():
    grid = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    point = np.dtype([("tag", "u1"), (("the position", "xy"), ">f4", (2,))], align=True)
    mixed = np.array([(1, "one", [None, 2]), (2, (2,), [3, "x"])], "i2,O,(2,)O")
    values = {
        "layouts": [grid, grid.T, grid.transpose(1, 0, 2), grid[::-1, 1:, ::3], grid[:, :0]],
        "broadcast and 0-d": [np.broadcast_to(grid[0, 0], (3, 4)), np.array(7, ">u8")],
        "dtypes": [grid.astype(d) for d in ("?", "f2", ">c8", "m8[10s]", "M8[D]", "S4", ">U2")],
        "small floats": [grid.astype(d) for d in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2)],
        "records": [np.ones(3, point), np.ones(2, point).view(np.recarray), np.ones(1, point)[0]],
        "objects": [np.array([[1, "a"], [None, (2,)]], object).T, np.array(None), mixed, mixed[0]],
        "subclasses": [np.asmatrix(grid[0]), np.ma.masked],
        "masked": [
            np.ma.masked_less(grid, 5),
            np.ma.array(grid.astype("i1"), fill_value=3, hard_mask=True),
            np.ma.array(["a", "bcd"], mask=[0, 1], fill_value="z"),
            np.ma.array([1, None], dtype=object, mask=[0, 1], fill_value="?"),
            np.ma.array([(1, 2.0)], dtype="i4,f8", mask=[(0, 1)]),
        ],
        "scalars": [np.dtype(code).type(1) for code in "?bhilqBHILQefdFD"],
        "odd scalars": [np.str_("é\0"), np.bytes_(b"a\0"), np.void(b"xy"), ml_dtypes.int4(-3)],
        "time scalars": [np.datetime64("NaT", "s"), np.timedelta64(3, "W"), np.datetime64(5, "ns")],
        "dtype objects": [
            point,
            np.dtype("O"),
            np.dtype(("i4", (2, 3))),
            np.dtype(ml_dtypes.bfloat16),
        ],
        "scalar classes": [np.float16, np.ndarray, ml_dtypes.bfloat16],
    }
    return values


def machine_values():
    """These depend on the machine's long double, or on the version of numpy."""
    thirds = np.arange(4, dtype=np.longdouble) / 3
    values = {"long": [thirds, thirds[1], thirds * 1j, thirds.astype(thirds.dtype.newbyteorder())]}
    if hasattr(np.dtypes, "StringDType"):
        missing = np.dtypes.StringDType(na_object=None)
        values["strings"] = [np.array([["a", "b" * 99]], "T"), np.array(["x", None], missing)]
    return values


def torch_values():
    grid = torch.arange(24.0).reshape(2, 3, 4)
    sparse = torch.tensor([[0.0, 2, 0, 0], [3, 0, 0, 4]])
    repeated = torch.sparse_coo_tensor([[1, 1]], [5.0, 6.0], (3,), check_invariants=True)
    scales, zeros = torch.tensor([0.5, 0.25], dtype=torch.float64), torch.tensor([1, 2])
    waves = torch.complex(grid, -grid)
    return {
        "tensor layouts": [grid, grid.permute(2, 0, 1), grid[:, 1:, ::2], grid[:0], grid[0, 0, 0]],
        "views": [grid[:1].expand(3, 3, 4), waves.conj(), waves.conj().imag, grid.flatten()[::99]],
        "channels last": grid[None].contiguous(memory_format=torch.channels_last),
        "tensor dtypes": [
            grid.to(dtype)
            for dtype in (
                torch.bool,
                torch.uint16,
                torch.bfloat16,
                torch.float8_e4m3fn,
                torch.cdouble,
            )
        ],
        "autograd": [grid.clone().requires_grad_() * 2, torch.nn.Parameter(grid, False)],
        "parameters": [torch.nn.Parameter(grid + 1), torch.nn.Parameter(sparse.to_sparse())],
        "sparse": [
            repeated,
            sparse.to_sparse_csr(),
            sparse.to_sparse_csc(),
            torch.zeros(2).to_sparse(),
        ],
        "block sparse": [sparse.to_sparse_bsr((1, 2)), sparse.to_sparse_bsc((2, 2))],
        "quantized": [
            torch.quantize_per_tensor(grid, 0.5, 3, torch.qint8),
            torch.quantize_per_tensor(grid, 2.0, 0, torch.quint4x2),
            torch.quantize_per_channel(sparse, scales, zeros, 0, torch.quint8),
        ],
        "meta": [grid.to("meta").permute(1, 0, 2), torch.nn.Parameter(grid.to("meta"))],
        "torch values": [grid.shape, torch.int8, torch.device("cuda", 3), torch.channels_last],
    }


def generators():
    bits = np.random.MT19937, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64
    return [
        random.Random(1),
        np.random.RandomState(2),
        np.random.default_rng(3),
        *(np.random.Generator(cls([4, 5])) for cls in bits),
        torch.Generator().manual_seed(6),
    ]


def portable_values():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return python_values() | numpy_values() | torch_values()


def all_values():
    return portable_values() | machine_values()
