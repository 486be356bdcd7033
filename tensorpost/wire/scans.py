"""Keeps the work on a value linear when its tree names one part many times.

Naming a part again costs a message a few bytes. That is harmless until something reads the part
for each name, as a codec's check, a copy or a hash does. So such work is announced first:

- `once` remembers its result, and `charge` counts a reading of an array;
- `copied` counts a copy of a container;
- `follow` and `follow_keys` count all that a container holds, as often as it holds it.

Each distinct part adds to a budget, and each reading takes from it. The budget lasts for one
`one_call` block, during which no array changes. Outside of one, nothing is remembered or counted.
"""

from __future__ import annotations

import sys
from collections import Counter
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
_HASHED_BYTES = 8  # and hashing one, this many
_SMALL = 1024
_MAX_HEIGHT = 1000  # Python hashes a tuple with no check of its stack
_SCALARS = frozenset({type(None), bool, float})
_CONTAINERS = (list, tuple, dict, set, frozenset)


class one_call:  # noqa: N801 - used like a function, as `contextlib.suppress` is
    """A `with` block around one walk over a value, or one building of a value.

    Without `shares`, the value is known to share nothing but arrays.
    """

    __slots__ = ("_token", "at_exit", "budget", "results", "seen", "shares")

    def __init__(self, shares: bool = True) -> None:
        self.shares = shares
        self.budget: float = _FREE_BYTES
        self.seen: dict[Hashable, object] = {}  # held, so that no address is used again
        self.results: dict[Hashable, Any] = {}
        self.at_exit: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.seen.clear()
        self.results.clear()
        while self.at_exit:
            self.at_exit.pop()()

    def read(self, key: Hashable, part: object, size: int) -> None:
        if key not in self.seen:
            self.seen[key] = part
            self.budget += _MAX_READS * size
        self.spend(size)

    def spend(self, size: float) -> None:
        self.budget -= size
        if self.budget < 0:
            raise LimitError(
                f"the same data is a part of more than {_MAX_READS} different values or keys, "
                "and reading it for each would take too long; give some of them a copy"
            )


_current: ContextVar[one_call | None] = ContextVar("tensorpost_call", default=None)
current_call = _current.get


def once(question: Hashable, parts: Iterable[Any], work: Callable[[], T]) -> T:
    """The result of `work`, which may depend only on `question` and on the content of `parts`."""
    call = current_call()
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
    call = current_call()
    if call is not None:
        for part in parts:
            key, size = _measure(part)
            call.read(key, part, size)


def copied(*parts: Any) -> None:
    """`charge` for those parts that are large containers, texts or numbers. Others are ignored."""
    for part in parts:
        if isinstance(part, (*_CONTAINERS, str, bytes, bytearray, int)) and is_large(part):
            charge(part)


def is_large(part: Any) -> bool:
    return sys.getsizeof(part) > _SMALL


def _measure(part: Any) -> tuple[Hashable, int]:
    """What tells the data apart from other data, and its size."""
    if isinstance(part, _CONTAINERS):
        return id(part), (1 + len(part)) * _OBJECT_BYTES
    if isinstance(part, np.ndarray):
        size = part.size * _OBJECT_BYTES if part.dtype.hasobject else part.nbytes
        return (part.ctypes.data, part.shape, part.strides, part.dtype), size
    if hasattr(type(part), "data_ptr"):
        return (part.data_ptr(), part.shape, part.stride(), part.dtype, part.device), part.nbytes
    if isinstance(part, int):
        return id(part), part.bit_length() // 8
    return id(part), part.size if isinstance(part, Buffer) else len(part)


def follow(parts: Iterable[Any]) -> None:
    """Count all that a library would read to convert, compare or print these parts."""
    call = current_call()
    if call is not None and call.shares:
        _Following(call, "__eq__").count(parts)


def follow_keys(keys: list[Any]) -> None:
    """Count what it takes to put these keys in a dict or a set."""
    call = current_call()
    if call is None or not call.shares:
        return
    keys = [key for key in keys if type(key) is not str]
    if _Following(call, "__hash__").count(keys):
        hashes = [hash(key) for key in keys]
        counts = Counter(hashes)
        if len(counts) < len(keys):  # only keys with one hash are compared
            follow(key for key, found in zip(keys, hashes, strict=True) if counts[found] > 1)


class _Following:
    """Works out how much a `method` would read, and visits each object only once for that."""

    __slots__ = ("_call", "_known", "_method")

    def __init__(self, call: one_call, method: str) -> None:
        self._call, self._method = call, method
        self._known: dict[int, tuple[float, int]] = {}  # by id: the size and the height

    def count(self, parts: Iterable[Any]) -> int:
        """Spend their size, and return how deeply they nest."""
        try:
            size, height = self._total(parts)
        except RecursionError:
            size, height = 0, _MAX_HEIGHT
        if height >= _MAX_HEIGHT:
            raise LimitError("a key or a built-in type's data nests too deeply; send a flatter one")
        self._call.spend(size)
        return height

    def _total(self, parts: Iterable[Any]) -> tuple[float, int]:
        total, highest = 0.0, 0
        for part in parts:
            total += _HASHED_BYTES
            cls = type(part)
            if cls is str or cls is int or cls is bytes:
                if is_large(part):
                    size = _measure(part)[1]
                    self._call.read(id(part), part, size)
                    total += size
            elif cls not in _SCALARS:
                found = self._known.get(id(part)) or self._weigh(part)
                total, highest = total + found[0], max(highest, found[1])
        return total, highest

    def _weigh(self, value: Any) -> tuple[float, int]:
        self._known[id(value)] = 0.0, 0  # on a cycle, Python gives up at once
        parts, is_remembered = self._parts(value)
        is_new = id(value) not in self._call.seen
        if is_remembered and not is_new:
            parts = ()
        if parts or is_remembered:
            self._call.read(id(value), value, (1 + len(parts)) * _OBJECT_BYTES)
        size, height = self._total(parts)
        if is_remembered:
            self._call.spend(size)
        self._known[id(value)] = 0.0 if is_remembered else size, height + 1
        return self._known[id(value)]

    def _parts(self, value: Any) -> tuple[Any, bool]:
        """What the method reads of `value`, and whether it does so only the first time."""
        cls, hashes = type(value), self._method == "__hash__"
        for base in (tuple,) if hashes else _CONTAINERS:  # a frozenset keeps its members' hashes
            if isinstance(value, base):
                values = dict.values(value) if isinstance(value, dict) else ()
                return [*base.__iter__(value), *values], False  # type: ignore[arg-type]
        if isinstance(value, np.ndarray):
            return np.asarray(value).ravel().tolist() if value.dtype == object else (), False
        # A method that is written in Python lists the attributes that it reads.
        code = getattr(getattr(cls, self._method), "__code__", None)
        names = getattr(cls, "__struct_fields__", ()) if code is None else code.co_names
        if cls is slice:
            names = "start", "stop", "step"
        stored = getattr(value, "__dict__", {}) if names else {}
        parts = list(stored.values()) if "__dict__" in names else []
        for name in names:
            if name in stored or type(getattr(cls, name, None)) is type(slice.start):
                parts.append(getattr(value, name, None))
        keeps_hash = any("hash" in name and name not in ("hash", "__hash__") for name in names)
        return parts, hashes and keeps_hash
