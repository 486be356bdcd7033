"""Whether one value is a faithful copy of another.

This uses none of the codecs, so that it can find their faults.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime as dt
import enum
import struct
from collections import deque
from collections.abc import Iterator
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensorpost.codecs.libraries import is_tensor
from tensorpost.errors import Aside, Attribute, Path, printable, show_path, show_type

_SPARSE_PARTS = {
    "coo": ("_indices", "_values", "is_coalesced"),
    **dict.fromkeys(("csr", "bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("csc", "bsc"), ("ccol_indices", "row_indices", "values")),
}
_PER_CHANNEL = "q_per_channel_scales", "q_per_channel_zero_points", "q_per_channel_axis"
_ATOMS = (type(None), bool, int, str, bytes, bytearray, type, enum.Enum)


def differences(sent: Any, got: Any, path: Path = ()) -> Iterator[str]:
    if type(sent) is not type(got):
        yield f"{show_path(path)}: a {show_type(type(sent))} became a {show_type(type(got))}"
        return
    if isinstance(sent, (set, frozenset)):
        lost = [a for a in sent if all(any(differences(a, b)) for b in got)]
        if lost or len(sent) != len(got):
            yield _changed(path, sent, got)
        return
    ours, theirs = _facts(sent), _facts(got)
    if ours is None or theirs is None:
        if not _equal(sent, got):
            yield from _by_state(sent, got, path)
            return
        for name, item in getattr(sent, "__dict__", {}).items():  # `==` overlooks their dtypes
            if (is_tensor(item) or isinstance(item, np.ndarray)) and name in vars(got):
                yield from differences(item, vars(got)[name], (*path, Attribute(name)))
    else:
        for (step, a), (_, b) in zip(ours, theirs, strict=False):
            yield from differences(a, b, (*path, step))


def _changed(path: Path, sent: Any, got: Any) -> str:
    return f"{show_path(path)}: {printable(repr(sent), 80)} became {printable(repr(got), 80)}"


def _equal(sent: Any, got: Any) -> bool:
    try:
        return bool(sent.equals(got) if hasattr(type(sent), "equals") else sent == got)
    except Exception:  # as `==` on what holds arrays often does
        return False


def _by_state(sent: Any, got: Any, path: Path) -> Iterator[str]:
    """For what has no usable `==`: compare what pickle would save."""
    try:
        if isinstance(sent, _ATOMS):
            raise TypeError
        states = [
            [list(p) if isinstance(p, Iterator) else p for p in v.__reduce_ex__(4)[1:]]
            for v in (sent, got)
        ]
    except Exception:
        yield _changed(path, sent, got)
    else:
        yield from differences(states[0], states[1], (*path, Aside("state")))


def _named(**facts: Any) -> list[tuple[Any, Any]]:
    return [(Aside(name), fact) for name, fact in facts.items()]


def _facts(value: Any) -> list[tuple[Any, Any]] | None:
    """What must be the same, with the step to each. A length comes before what it counts."""
    if is_tensor(value):
        return _tensor_facts(value)
    if isinstance(value, np.ma.MaskedArray):
        fill = None if value is np.ma.masked else np.asarray(value.view().fill_value)
        return _named(data=value.data, mask=np.ma.getmaskarray(value), fill=fill)
    if isinstance(value, (np.ndarray, np.generic)):
        return _array_facts(np.asarray(value))
    if isinstance(value, (float, complex)):
        return _named(value=repr(value), bits=struct.pack("<dd", value.real, value.imag))
    if isinstance(value, (np.dtype, Decimal, range, dt.datetime, dt.time, dt.tzinfo)):
        return _named(value=repr(value))
    if isinstance(value, dict):
        factory, attributes = (
            getattr(value, "default_factory", None),
            getattr(value, "__dict__", None),
        )
        return [
            *_named(keys=list(value), factory=factory, attributes=attributes or None),
            *value.items(),
        ]
    if isinstance(value, (list, tuple, deque)):
        return [
            *_named(length=len(value), maxlen=getattr(value, "maxlen", None)),
            *enumerate(value),
        ]
    if isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return _named(attributes=vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(Attribute(f.name), getattr(value, f.name, ...)) for f in dataclasses.fields(value)]
    return None


def _array_facts(array: np.ndarray[Any, Any]) -> list[tuple[Any, Any]]:
    facts = _named(dtype=array.dtype, shape=array.shape)
    if array.dtype.names is not None:
        return facts + [(name, array[name]) for name in array.dtype.names]
    if array.dtype.hasobject:
        return facts + _named(items=list(array.flat))
    if array.dtype.type in (np.longdouble, np.clongdouble):  # their padding does not count
        return facts + _named(items=[repr(item) for item in array.flat])
    return facts + _named(bits=array.tobytes())


def _tensor_facts(tensor: Any) -> list[tuple[Any, Any]]:
    import torch

    facts = _named(dtype=tensor.dtype, shape=tensor.shape, layout=tensor.layout)
    facts += _named(requires_grad=tensor.requires_grad, meta=tensor.is_meta)
    tensor = tensor.detach()
    if tensor.is_meta or (tensor.layout is torch.strided and not tensor.numel()):
        return facts
    if tensor.is_quantized:
        per_tensor = tensor.qscheme() is torch.per_tensor_affine
        parts = ("int_repr", *(("q_scale", "q_zero_point") if per_tensor else _PER_CHANNEL))
    elif tensor.layout is not torch.strided:
        parts = _SPARSE_PARTS[str(tensor.layout)[-3:]]
    else:
        words = tensor.cpu().resolve_conj().resolve_neg().unsqueeze(-1)
        raw = words.as_strided(words.shape, (*words.stride()[:-1], 1)).view(torch.uint8)
        return facts + _named(
            bits=raw.clone(memory_format=torch.contiguous_format).numpy().tobytes()
        )
    return facts + _named(**{name: getattr(tensor, name)() for name in parts})
