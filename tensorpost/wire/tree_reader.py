"""The one parser of trees. What a typed node or an entry becomes is up to its caller.

In format 2 an *anchor* numbers a node, and a *repeat* stands for the same object again. A mutable
node is created before its children are read, so they may repeat it. An immutable one cannot be:
in a cycle it is written once more inside itself, and the first one to be complete counts.

Repeats let a short tree stand for a vast value. That is harmless until something follows them,
as a hash does. `wire.scans` counts such work, so a tree of format 2 is read inside its `one_call`.
"""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.cursor import Input
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import DecodeError, TensorpostError, printable
from tensorpost.wire.packing import malformed, out_of_stack, too_deep
from tensorpost.wire.tree import (
    ANCHOR,
    BIG_INT,
    CLASS,
    CONSTRUCTED,
    ENTRY,
    FROZENSET,
    MAX_FLAGS,
    PAIRS,
    REPEAT,
    SET,
    TUPLE,
    TYPED,
    add_keys,
)

_UNANCHORED = -1


class NodeType:
    """How the nodes of one type of the table become values. `position` locates a node."""

    __slots__ = ("name", "two_phase", "version")

    def __init__(self, name: str, version: int) -> None:
        self.name, self.version = name, version
        self.two_phase = False  # whether it has `create` and `fill`

    def make(self, children: list[Any], position: int) -> Any:
        raise NotImplementedError

    def create(self, arguments: list[Any], position: int) -> Any:
        raise NotImplementedError

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        raise NotImplementedError

    def itself(self) -> Any:
        """The class or function that a type of version 0 names."""
        raise NotImplementedError


class SetType(NodeType):
    """Sets and frozen sets. Their one child is the list of their members."""

    __slots__ = ("_frozen",)

    def __init__(self, frozen: bool) -> None:
        super().__init__("builtins.frozenset" if frozen else "builtins.set", 1)
        self._frozen, self.two_phase = frozen, not frozen

    def make(self, children: list[Any], position: int) -> Any:
        members = add_keys(set(), children[0])
        return frozenset(members) if self._frozen else members

    def create(self, arguments: list[Any], position: int) -> Any:
        return set()

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        add_keys(value, children[0])


SET_TYPES: list[NodeType] = [SetType(False), SetType(True)]


class TreeReader(Input):
    """Builds a tree in one pass. A subclass says what an entry becomes."""

    __slots__ = (
        "_anchors",
        "_last_shared",
        "_max_depth",
        "_named_bytes",
        "_set_types",
        "_types",
        "_unmade",
    )

    def begin(
        self, tree: Bytes, version: int, max_depth: int, types: list[Any], set_types: list[Any]
    ) -> None:
        self.start(tree)
        self._max_depth, self._types, self._set_types = max_depth, types, set_types
        self._anchors: Any = {} if version > 1 else None
        self._unmade: Any = {} if version > 1 else None  # by anchor: the types without `create`
        self._last_shared: Any = None
        self._named_bytes: set[int] | None = None

    def entry(self, index: int, flags: int) -> Any:
        raise NotImplementedError

    def name_bytes(self, index: int) -> None:
        """`entry` calls this for a run of bytes. Decomposers copy those, so each is named once."""
        if self._named_bytes is None:
            self._named_bytes = set()
        if index in self._named_bytes:
            raise ValueError
        self._named_bytes.add(index)

    def read(self) -> Any:
        try:
            value = self._node(0)
        except TensorpostError:
            raise
        except (ValueError, TypeError, IndexError, OverflowError):
            raise malformed("its tree holds a node that is not valid") from None
        except RecursionError:
            raise out_of_stack() from None
        if self.remaining():
            raise malformed("bytes follow its tree")
        return value

    def _node(self, depth: int) -> Any:
        tag = self.take_byte()
        if tag < 0x80:
            return tag
        if tag < 0x90:
            return self._map(tag & 0x0F, depth + 1, _UNANCHORED)
        if tag < 0xA0:
            return self._list(tag & 0x0F, depth + 1, _UNANCHORED)
        if tag < 0xC0:
            return self.take_text(tag & 0x1F)
        if tag >= 0xE0:
            return tag - 0x100
        if tag >= 0xDC:
            return self._container(tag, depth, _UNANCHORED)
        if tag >= 0xD9:
            return self.take_text(self.take_unsigned(1 << (tag - 0xD9)))
        if _is_extension(tag):
            return self._extension(self._extension_size(tag))
        if tag >= 0xD0:
            return self.take_signed(1 << (tag - 0xD0))
        if tag >= 0xCC:
            return self.take_unsigned(1 << (tag - 0xCC))
        if tag >= 0xCA:
            return self.take_float(4 << (tag - 0xCA))
        if tag >= 0xC4:
            return self.take_bytes(self.take_unsigned(1 << (tag - 0xC4)))
        if tag == 0xC1:
            raise ValueError
        return None if tag == 0xC0 else tag == 0xC3

    def _container(self, tag: int, depth: int, anchor: int) -> Any:
        count = tag & 0x0F if tag < 0xA0 else self.take_unsigned(2 << (tag & 1))
        if tag < 0x90 or tag >= 0xDE:
            return self._map(count, depth + 1, anchor)
        return self._list(count, depth + 1, anchor)

    def _extension_size(self, tag: int) -> int:
        return 1 << (tag - 0xD4) if tag >= 0xD4 else self.take_unsigned(1 << (tag - 0xC7))

    def _extension(self, size: int) -> Any:
        code = self.take_byte()
        if code == BIG_INT:
            return int.from_bytes(self.take_bytes(size), "little", signed=True)
        if size != 4:
            raise ValueError
        index = self.take_little(4)
        if ENTRY <= code <= ENTRY + MAX_FLAGS:
            return self.entry(index, code - ENTRY)
        if code == CLASS and not self._types[index].version:
            return self._types[index].itself()
        if code != REPEAT or self._anchors is None:
            raise ValueError
        if index not in self._anchors:
            unmade = self._unmade.get(index)
            if unmade is None:
                raise ValueError
            raise DecodeError(
                f"a cycle passes through a {printable(unmade.name)}; "
                "give its decomposer create() and fill(), as the sender's has"
            )
        self._last_shared = self._anchors[index]
        return self._last_shared

    def _map(self, count: int, depth: int, anchor: int) -> Any:
        if count and depth > self._max_depth:
            raise too_deep("tree", self._max_depth)
        result: dict[str, Any] = {}
        if anchor != _UNANCHORED:
            self._anchors.setdefault(anchor, result)
        for _ in range(count):
            tag = self.take_byte()
            if 0xA0 <= tag < 0xC0:
                key = self.take_key(tag & 0x1F)
            elif 0xD9 <= tag < 0xDC:
                key = self.take_text(self.take_unsigned(1 << (tag - 0xD9)))
            else:
                raise ValueError
            result[key] = self._node(depth)
        return result

    def _list(self, count: int, depth: int, anchor: int) -> Any:
        if count and _is_extension(self.peek()):
            start = self.position
            size = self._extension_size(self.take_byte())
            code = self.take_byte()
            if code >= TUPLE:
                if size != (0 if code <= PAIRS else 4):
                    raise ValueError
                return self._marked(code, count - 1, depth, anchor)
            self.position = start
        items: list[Any] = []
        if anchor != _UNANCHORED:
            self._anchors.setdefault(anchor, items)
        return self._items(items, count, depth)

    def _items(self, items: list[Any], count: int, depth: int) -> list[Any]:
        if count and depth > self._max_depth:
            raise too_deep("tree", self._max_depth)
        for _ in range(count):
            items.append(self._node(depth))
        return items

    def _marked(self, code: int, count: int, depth: int, anchor: int) -> Any:
        if code == TUPLE:
            return tuple(self._items([], count, depth))
        if code == TYPED and 1 <= count <= 2:
            return self._typed(self._types[self.take_little(4)], code, count, depth, anchor)
        if code in (SET, FROZENSET):
            return self._typed(self._set_types[code - SET], code, count, depth, anchor)
        if code == PAIRS and not count % 2:
            return self._pairs(count // 2, depth, anchor)
        if self._anchors is not None:
            if code == ANCHOR and count == 1 and anchor == _UNANCHORED:
                return self._anchored(self.take_little(4), depth - 1)
            if code == CONSTRUCTED and count == 3:
                return self._typed(self._types[self.take_little(4)], code, 2, depth, anchor)
        raise ValueError

    def _anchored(self, anchor: int, depth: int) -> Any:
        tag = self.peek()
        if 0x80 <= tag < 0xA0 or 0xDC <= tag < 0xE0:
            value = self._container(self.take_byte(), depth, anchor)
        else:
            value = self._node(depth)
        self._last_shared = self._anchors.setdefault(anchor, value)
        return self._last_shared

    def _pairs(self, count: int, depth: int, anchor: int) -> Any:
        if count and depth > self._max_depth:
            raise too_deep("tree", self._max_depth)
        result: dict[Any, Any] = {}
        if anchor != _UNANCHORED:
            self._anchors.setdefault(anchor, result)
        keys, values = [], []
        for _ in range(count):
            keys.append(self._node(depth))
            values.append(self._node(depth))
        return add_keys(result, keys, values)

    def _typed(self, kind: NodeType, code: int, count: int, depth: int, anchor: int) -> Any:
        if not kind.version:
            raise ValueError
        if depth > self._max_depth:
            raise too_deep("tree", self._max_depth)
        position = self.position
        if anchor != _UNANCHORED and not kind.two_phase:
            self._unmade[anchor] = kind
        in_two_phases = code == CONSTRUCTED or (anchor != _UNANCHORED and kind.two_phase)
        value: Any = None
        if in_two_phases:
            value = kind.create(self._own_items(depth) if code == CONSTRUCTED else [], position)
            if anchor != _UNANCHORED:
                self._anchors.setdefault(anchor, value)
        if code < TYPED:
            children = [self._items([], count, depth)]
        elif count == 1:
            children = [self._node(depth)]
        else:
            children = [self._own_items(depth), self._node(depth)]
        if not in_two_phases:
            return kind.make(children, position)
        kind.fill(value, children, position)
        return value

    def _own_items(self, depth: int) -> Any:
        """A container copies its items, so it may not share them with another."""
        items = self._node(depth)
        if items is self._last_shared and items is not None:
            raise ValueError
        return items


def _is_extension(tag: int) -> bool:
    return 0xD4 <= tag <= 0xD8 or 0xC7 <= tag <= 0xC9
