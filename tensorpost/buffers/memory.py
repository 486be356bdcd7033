"""Raw memory: views by address, fresh buffers on huge pages, copies without the GIL."""

from __future__ import annotations

import ctypes
import mmap
import sys
from typing import Any, TypeVar

import numpy as np

Bytes = bytes | memoryview
Filled = TypeVar("Filled", bytes, bytearray)

SMALL = 16 << 10  # below this, a copy costs less than the bookkeeping that avoids it
HUGE_PAGE = 2 << 20
_HOLDS_THE_GIL = 256 << 10  # a smaller copy is over before another thread could wake

# Slicing this is ten times cheaper than making a view for each small tensor.
# A slice keeps nothing alive: whoever takes one also holds the memory's owner.
ADDRESS_SPACE = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")

_ALLOCATOR = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)
_UNFILLED: dict[type, Any] = {
    bytes: _ALLOCATOR(("PyBytes_FromStringAndSize", ctypes.pythonapi)),
    bytearray: _ALLOCATOR(("PyByteArray_FromStringAndSize", ctypes.pythonapi)),
}

_MADV_HUGEPAGE: int | None = getattr(mmap, "MADV_HUGEPAGE", None)
if _MADV_HUGEPAGE is not None:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(address: int, size: int) -> None:
    """Hint that fresh memory is about to be filled: its page faults cost more than the copy."""
    if _MADV_HUGEPAGE is not None and size >= HUGE_PAGE:
        start = address - address % mmap.PAGESIZE
        _madvise(start, address + size - start, _MADV_HUGEPAGE)


class _Span:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = {"version": 3, **interface}
        self.owner = owner


def view_at(address: int, size: int, owner: object) -> memoryview:
    """Return a writable view of memory that keeps `owner` alive."""
    interface = {"data": (address, False), "typestr": "|u1", "shape": (size,)}
    return np.asarray(_Span(interface, owner)).data


def owner_of(data: Bytes) -> object:
    """Return the owner that `view_at` was given for this view, or None if it made no such view."""
    span = getattr(data.obj, "base", None) if isinstance(data, memoryview) else None
    return span.owner if isinstance(span, _Span) else None


def footprint(
    address: int, itemsize: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray[Any, Any]:
    """Return an array over some addresses, for questions of overlap. It must never be read."""
    interface = {"data": (address, True), "typestr": f"|V{itemsize}"}
    return np.asarray(_Span({**interface, "shape": shape, "strides": strides}, None))


def address_of(data: Any) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


def unfilled(kind: type[Filled], size: int) -> tuple[Filled, memoryview]:
    """Return a new `bytes` or `bytearray`, and a view through which to fill it before use.

    The view does not keep the value alive.
    """
    value: Filled = _UNFILLED[kind](None, size)
    if not size:
        return value, memoryview(bytearray())
    address = address_of(value)
    prefer_huge_pages(address, size)
    return value, ADDRESS_SPACE[address : address + size]


def scratch(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def copy_into(target: memoryview, offset: int, data: Bytes) -> None:
    size = len(data)
    if size < _HOLDS_THE_GIL:
        target[offset : offset + size] = data
    else:
        np.frombuffer(target, np.uint8, size, offset)[:] = np.frombuffer(data, np.uint8)


def flat_view(data: Any) -> memoryview:
    """Return any bytes-like object as a one-dimensional view of bytes."""
    view = memoryview(data)
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
