"""The tree: one msgpack document, in which a list that starts with a marker is a typed node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from typing import Any

import msgpack

from tensorpost.buffers.memory import Bytes
from tensorpost.errors import DecodeError, LimitError, TensorpostError
from tensorpost.wire.packing import BIG_INT, extension, malformed

# An entry of the table, in one of four roles. The last three are for tensors.
PLAIN, REQUIRES_GRAD, PARAMETER, FROZEN_PARAMETER = 1, 2, 3, 4
CLASS = 6
# Markers
TUPLE, SET, FROZENSET, PAIRS, TYPED = 16, 17, 18, 19, 20

MARKERS = {code: extension(code, b"") for code in (TUPLE, SET, FROZENSET, PAIRS)}


@lru_cache(1024)
def indexed(code: int, index: int) -> Any:
    return extension(code, index.to_bytes(4, "little"))


def hashes_collide(keys: Collection[Any]) -> bool:
    """Whether a dict or set of these keys would take quadratic time to build."""
    if len(keys) < 64:
        return False
    return sum(n * n for n in Counter(map(hash, keys)).values()) > 64 * len(keys)


class _Marker:
    __slots__ = ("code", "index", "ordinal")

    def __init__(self, code: int, index: int, ordinal: int) -> None:
        self.code = code
        self.index = index
        self.ordinal = ordinal


class TreeReader:
    """Builds a tree in one pass. Subclasses say what its entries and typed nodes become.

    Entries and markers are numbered in the order of the document: that is their `ordinal`.
    """

    __slots__ = ("_open", "count")

    def read(self, tree: Bytes) -> Any:
        """`tree` must have passed `check_structure`."""
        self._open: list[_Marker] = []
        self.count = 0
        try:
            value = msgpack.unpackb(
                tree,
                ext_hook=self._extension,
                list_hook=self._list,
                unicode_errors="surrogatepass",
                timestamp=2,  # msgpack never shows this extension to a hook; it reads as an int
            )
        except TensorpostError:
            raise
        except (ValueError, TypeError, IndexError, OverflowError, msgpack.UnpackException):
            raise malformed("its tree holds a node that is not valid") from None
        if self._open:
            raise malformed("its tree holds a marker that starts no list")
        return value

    def entry(self, index: int, role: int) -> Any:
        raise NotImplementedError

    def named_class(self, index: int) -> Any:
        raise NotImplementedError

    def typed(self, index: int, children: list[Any], ordinal: int) -> Any:
        raise NotImplementedError

    def members(self, code: int, items: list[Any]) -> Any:
        return keyed(set if code == SET else frozenset, items)

    def _extension(self, code: int, data: bytes) -> Any:
        if code == BIG_INT:
            return int.from_bytes(data, "little", signed=True)
        if len(data) != (0 if TUPLE <= code <= PAIRS else 4):
            raise ValueError
        index = int.from_bytes(data, "little")
        self.count += 1
        if PLAIN <= code <= FROZEN_PARAMETER:
            return self.entry(index, code)
        if code == CLASS:
            return self.named_class(index)
        if not TUPLE <= code <= TYPED:
            raise ValueError
        marker = _Marker(code, index, self.count)
        self._open.append(marker)
        return marker

    def _list(self, items: list[Any]) -> Any:
        if not items or type(items[0]) is not _Marker:
            return items
        marker = items.pop(0)
        if marker is not self._open.pop():
            raise ValueError
        code = marker.code
        if code == TUPLE:
            return tuple(items)
        if code == TYPED:
            if not 1 <= len(items) <= 2:
                raise ValueError
            return self.typed(marker.index, items, marker.ordinal)
        if code == PAIRS:
            if len(items) % 2:
                raise ValueError
            return keyed(dict, items[::2], items[1::2])
        return self.members(code, items)


def keyed(cls: Any, keys: list[Any], values: list[Any] | None = None) -> Any:
    """A set of `keys`, or a dict of them and `values`."""
    try:
        collide = hashes_collide(keys)
        built = None if collide else cls(keys if values is None else zip(keys, values, strict=True))
    except Exception as error:
        raise DecodeError(
            f"a dict key or set member cannot be hashed here ({type(error).__name__}); "
            "if it holds an array, leave out arrays= and lazy="
        ) from error
    if built is None:
        raise LimitError("a dict or set in the message has too many keys with one hash")
    if len(built) < len(keys):
        raise DecodeError("two keys of a dict or set arrived equal; send a list of pairs instead")
    return built
