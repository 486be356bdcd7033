"""Keeps the codecs' work linear when a tree names one array many times.

Naming an array again costs a message a few bytes, so a codec that reads or copies the array for
each name could be made to take quadratic time. A codec therefore does such work in `once`, which
remembers the result, or announces it with `charge`. Both count the bytes, and a call that reads
the same data too often is refused.

The memory lasts for one `one_call` block, during which no array changes. Outside of one, nothing
is remembered or counted.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from tensorpost.buffers.buffer import Buffer
from tensorpost.errors import LimitError

T = TypeVar("T")

_MAX_READS = 64  # of the average byte
_FREE_BYTES = 64 << 20
_OBJECT_BYTES = 256  # handling a Python object takes as long as reading about this many bytes


class one_call:  # noqa: N801 - used like a function, as `contextlib.suppress` is
    """A `with` block around one walk over a value, or one building of a value."""

    __slots__ = ("_token", "budget", "results", "seen")

    def __enter__(self) -> None:
        self.budget = _FREE_BYTES
        self.seen: dict[Hashable, object] = {}  # held, so that no address is used again
        self.results: dict[Hashable, Any] = {}
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


_current: ContextVar[one_call | None] = ContextVar("tensorpost_call", default=None)


def once(question: Hashable, parts: Iterable[Any], work: Callable[[], T]) -> T:
    """The result of `work`, which may depend only on `question` and on the content of `parts`."""
    call = _current.get()
    if call is None:
        return work()
    parts = list(parts)
    key = question, *(_measure(part)[0] for part in parts)
    if key not in call.results:
        charge(*parts)
        call.results[key] = work()
    result: T = call.results[key]
    return result


def charge(*parts: Any) -> None:
    """Count one reading of each array, tensor or sized object. Raises LimitError past the limit."""
    call = _current.get()
    if call is None:
        return
    for part in parts:
        key, size = _measure(part)
        if key not in call.seen:
            call.seen[key] = part
            call.budget += _MAX_READS * size
        call.budget -= size
    if call.budget < 0:
        raise LimitError(f"the same data is a part of more than {_MAX_READS} different values")


def _measure(part: Any) -> tuple[Hashable, int]:
    """What tells the data apart from other data, and its size."""
    if isinstance(part, np.ndarray):
        size = part.size * _OBJECT_BYTES if part.dtype.hasobject else part.nbytes
        return (part.ctypes.data, part.shape, part.strides, part.dtype), size
    if hasattr(part, "data_ptr"):
        return (part.data_ptr(), part.shape, part.stride(), part.dtype, part.device), part.nbytes
    if isinstance(part, (list, tuple, dict)):
        return id(part), (1 + len(part)) * _OBJECT_BYTES
    return id(part), part.size if isinstance(part, Buffer) else len(part)
