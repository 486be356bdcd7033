"""The one parser of trees. Subclasses say what arrays become, and `NodeType`s the rest.

The parser keeps a stack of the nodes that are open, and does not recurse. So the depth of a value
depends neither on Python's recursion limit nor on the size of the C stack.

An *anchor* numbers a node, and a *repeat* stands for the same object again. A mutable node is
created before its children are read, so they may repeat it. An immutable one cannot be: in a cycle
it is written once more inside itself, and the first copy to be complete counts for both.

A *run* is a list that is stored as columns, each of which is a list again. Its members exist only
once all columns are read, so a writer never puts a cycle among them.

Repeats let a short tree stand for a vast value. That is harmless until something follows them, as a
hash does. From the first repeat on, `wire.budget` counts such work.
"""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.cursor import pause_collector, picked, resume_collector
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import DecodeError, TensorpostError, printable
from tensorpost.wire.budget import Budget, current_budget, is_large
from tensorpost.wire.columns import Columns, all_are, common_length, rows_of
from tensorpost.wire.limits import DEFAULT_LIMITS, MAX_CHAIN
from tensorpost.wire.node_type import SET_TYPES, NodeType
from tensorpost.wire.packing import Unpacker, malformed, too_deep
from tensorpost.wire.tree import (
    ANCHOR,
    ATTRIBUTES,
    BIG_INT,
    CLASS,
    CONSTRUCTED,
    ENTRY,
    FROZENSET,
    GROUPS,
    KINDS,
    MANY,
    MAX_FLAGS,
    MAX_STACKED_RUNS,
    NUMBERS,
    PAIRS,
    PICKED,
    REPEAT,
    SET,
    TUPLE,
    TYPED,
    WHOLE,
    add_keys,
    add_range,
    are_plain_keys,
)

_LIST, _MAP = 0, 1  # in place of a marker, for the two nodes that have none
_UNANCHORED = -1


class _Open:
    """A node whose children are being read. One object serves all the nodes at one level."""

    __slots__ = (
        "anchor",
        "children",
        "code",
        "depth",
        "index",
        "key",
        "kind",
        "left",
        "own",
        "position",
        "repeats",
        "stacked",
        "value",
    )
    code: int  # its marker
    index: int  # its marker's data
    left: int  # how many children are still to come
    own: int  # if not 0, its children are its own: neither anchors nor repeats. An extra may be
    children: list[Any]
    key: str  # in a map, that of the child which is being read
    value: Any  # what it becomes, if that has to exist before its children do
    kind: NodeType
    anchor: int
    depth: int
    position: int
    repeats: int  # the reader's count when it was opened
    stacked: int  # how many runs end with it that are columns of each other


class TreeReader(Unpacker):
    """Builds a tree in one pass."""

    __slots__ = (
        "_anchors",
        "_budget",
        "_last_marker",
        "_level",
        "_links",
        "_max_depth",
        "_named_bytes",
        "_repeats",
        "_set_types",
        "_stack",
        "_types",
    )

    def begin(
        self,
        tree: Bytes,
        version: int,
        max_depth: int,
        types: list[NodeType],
        set_types: list[NodeType],
    ) -> None:
        """Prepare to read a tree of this format version."""
        self.start(tree)
        self._max_depth, self._types, self._set_types = max_depth, types, set_types
        self._last_marker = TYPED if version == 1 else CONSTRUCTED if version == 2 else MANY
        self._level = self._repeats = self._links = 0
        self._stack: list[_Open] = []
        # Most trees need none of these.
        self._anchors: dict[int, object] | None = None
        self._named_bytes: set[int] | None = None
        self._budget: Budget | None = None

    def entry(self, index: int, flags: int, alias: int) -> object:
        """The value of a mention of an entry. Each `alias` is another object over its memory."""
        raise NotImplementedError

    def set_attributes(self, array: object, attributes: dict[str, object]) -> None:
        """Give these to what `entry` returned."""
        raise NotImplementedError

    def check_chains(self) -> None:
        """Called once, if the tree may hold a chain that `wire.chains` would refuse."""
        raise NotImplementedError

    def picked(self, choices: list[object], indices: bytes) -> list[object]:
        """The items of a list that names each of them by its index among the `choices`."""
        return picked(choices, indices)

    def name_bytes(self, index: int) -> None:
        """`entry` calls this for a run of bytes. Decomposers copy those, so each is named once."""
        if self._named_bytes is None:
            self._named_bytes = set()
        if index in self._named_bytes:
            raise ValueError
        self._named_bytes.add(index)

    def read(self) -> Any:
        """The root. Raises CorruptError if the tree does not follow the format."""
        try:
            value = self._root()
        except TensorpostError:
            raise
        except (ValueError, TypeError, IndexError, OverflowError):
            raise malformed("its tree holds a node that is not valid") from None
        finally:
            if self._budget is not None:
                self._budget.leave()
        if self.remaining():
            raise malformed("bytes follow its tree")
        return value

    def _root(self) -> object:
        tag = self.take_byte()
        if not _is_container(tag):
            return self._leaf(tag, None)
        node = self._open(tag, None)
        while True:
            if node.left:
                node.left -= 1
                if node.code == _MAP:
                    node.key = self._key()
                tag = self.take_byte()
                if _is_container(tag):
                    node = self._open(tag, node)
                    continue
                value = self._leaf(tag, node)
            else:
                self._level -= 1
                if not self._level:
                    return self._close(node, None)
                parent = self._stack[self._level - 1]
                value, node = self._close(node, parent), parent
            if node.code == _MAP:
                mapping = node.value
                mapping[node.key] = value
            else:
                node.children.append(value)
                if node.code == CONSTRUCTED and node.left == 2:
                    self._have(node, node.kind.create(node.children.pop(), node.position))

    def _key(self) -> str:
        tag = self.take_byte()
        if 0xA0 <= tag < 0xC0:
            return self.take_key(tag & 0x1F)
        if 0xD9 <= tag < 0xDC:
            return self.take_text(self.take_unsigned(1 << (tag - 0xD9)))
        raise ValueError

    def _leaf(self, tag: int, parent: _Open | None) -> object:
        """A node that has no children."""
        if _is_extension(tag):
            return self._extension(self._extension_size(tag), parent)
        return self.take_atom(tag)

    def _extension_size(self, tag: int) -> int:
        return 1 << (tag - 0xD4) if tag >= 0xD4 else self.take_unsigned(1 << (tag - 0xC7))

    def _extension(self, size: int, parent: _Open | None) -> object:
        code = self.take_byte()
        is_format_3 = self._last_marker == MANY
        if ENTRY <= code <= ENTRY + MAX_FLAGS and (size == 4 or (size == 8 and is_format_3)):
            index = self.take_little(4)
            return self.entry(index, code - ENTRY, self.take_little(size - 4))
        if code == NUMBERS and is_format_3 and size > 1:
            if _depth_below(parent) > self._max_depth:
                raise too_deep("tree", self._max_depth)
            return self.take_numbers(self.take_byte(), size - 1)
        if code == BIG_INT:
            return int.from_bytes(self.take_bytes(size), "little", signed=True)
        if size != 4:
            raise ValueError
        index = self.take_little(4)
        if code == CLASS and not self._types[index].version:
            return self._types[index].itself()
        if code != REPEAT or _must_be_own(parent):
            raise ValueError
        if self._anchors is None or index not in self._anchors:
            raise self._no_anchor(index)
        self._note_sharing()
        return self._anchors[index]

    def _no_anchor(self, number: int) -> Exception:
        for node in self._stack[: self._level]:
            if node.anchor == number and node.code == TYPED:
                return DecodeError(
                    f"a cycle passes through a {printable(node.kind.name)}; "
                    "give its decomposer create() and fill(), as the sender's has"
                )
        return ValueError()

    def _note_sharing(self) -> None:
        if not self._repeats:
            budget = current_budget()
            if budget is None:
                budget = self._budget = Budget(DEFAULT_LIMITS, self.position + self.remaining())
                budget.enter()
            budget.shares = True
        self._repeats += 1

    def _open(self, tag: int, parent: _Open | None) -> _Open:
        """Start on a list or a map, which may be a marked node."""
        if self._level == len(self._stack):
            self._stack.append(_Open())
        node = self._stack[self._level]
        self._level += 1
        node.left = tag & 0x0F if tag < 0xA0 else self.take_unsigned(2 << (tag & 1))
        node.depth, node.own, node.stacked, node.value = _depth_below(parent), 0, 0, None
        node.anchor = parent.index if parent is not None and parent.code == ANCHOR else _UNANCHORED
        if tag < 0x90 or tag >= 0xDE:
            node.code = _MAP
            self._have(node, {})
        else:
            node.code, node.children = self._marker(node), []
            if node.code != _LIST:
                self._open_marked(node, parent)
            else:
                self._have(node, node.children)
                if _has_own_rows(parent):
                    node.own = node.left
        if node.left and node.depth > self._max_depth:
            raise too_deep("tree", self._max_depth)
        return node

    def _marker(self, node: _Open) -> int:
        """Read the marker that a list starts with, if it has one."""
        if not (node.left and _is_extension(self.peek())):
            return _LIST
        start = self.position
        size = self._extension_size(self.take_byte())
        code = self.take_byte()
        if code < TUPLE:
            self.position = start
            return _LIST
        has_data = code > PAIRS and code != ATTRIBUTES and code != PICKED
        if code > self._last_marker or size != (4 if has_data else 0):
            raise ValueError
        node.index = self.take_little(size)
        node.left -= 1
        return code

    def _open_marked(self, node: _Open, parent: _Open | None) -> None:
        code, count = node.code, node.left
        node.position, node.repeats = self.position, self._repeats
        if code in (TYPED, CONSTRUCTED, MANY):
            node.kind = self._types[node.index]
            if not node.kind.version:
                raise ValueError
        if code == TUPLE:
            is_valid = True
        elif code in (TYPED, CONSTRUCTED):
            # A container copies its items, so it may not share them with another.
            node.own = count - 1
            is_valid = 1 <= count <= 2 if code == TYPED else count == 3
            is_valid = is_valid and (parent is None or parent.code < PICKED)  # it is no column
            if code == TYPED:
                self._have_typed(node)
        elif code == ANCHOR:
            node.depth -= 1
            is_valid = count == 1 and node.anchor == _UNANCHORED and not _must_be_own(parent)
        elif code == PAIRS:
            is_valid = not count % 2
            self._have(node, {})
        elif code in (SET, FROZENSET):
            node.kind, is_valid = self._set_types[code - SET], True
            self._have_typed(node)
        elif code == ATTRIBUTES:
            is_valid = count == 2
        else:
            is_valid = self._open_run(node, parent)
        if not is_valid:
            raise ValueError

    def _open_run(self, node: _Open, parent: _Open | None) -> bool:
        """Return whether the node is valid so far."""
        code, count = node.code, node.left
        node.own = count
        kind = None if code in (PICKED, MANY) else KINDS[node.index]
        if kind is set or kind is frozenset:
            node.kind = self._set_types[kind is frozenset]
        columns = 2 if kind is dict else 1
        if code == WHOLE:
            if kind is dict:
                self._have(node, {})
            elif kind is set:
                self._have_typed(node)
            return kind is not list and count == columns
        if node.anchor != _UNANCHORED:
            self._have(node, [])
        if code == PICKED:
            return count == 2 and not _has_own_rows(parent)
        if _has_own_rows(parent) and self.peek() != 0xC0:  # its members have no anchors
            return False
        if code == GROUPS:
            return count == 2 + columns
        node.stacked = 1 if parent is None else parent.stacked + 1
        if node.stacked > MAX_STACKED_RUNS:
            return False
        return 2 <= count <= 4 if code == MANY else node.index <= 2 and count > columns

    def _have(self, node: _Open, value: object) -> None:
        """Note the object that a node becomes, so that its children can repeat it."""
        node.value = value
        if node.anchor != _UNANCHORED:
            self._anchored(node.anchor, value)

    def _have_typed(self, node: _Open) -> None:
        if node.anchor != _UNANCHORED and node.kind.two_phase:
            self._have(node, node.kind.create([], node.position))

    def _anchored(self, number: int, value: object) -> object:
        """The object of this number: the first that it was given."""
        if self._anchors is None:
            self._anchors = {}
        return self._anchors.setdefault(number, value)

    def _close(self, node: _Open, parent: _Open | None) -> object:
        """The value of a node whose children have all been read."""
        code = node.code
        if code <= _MAP:
            return node.value
        children = node.children
        if code == TUPLE:
            return tuple(children)
        if code in (TYPED, CONSTRUCTED):
            self._count_links(node, 1)
            return _made(node, children)
        if code == ANCHOR:
            return self._anchored(node.index, children[0])
        if code in (SET, FROZENSET):
            return _made(node, [children])
        if code == PAIRS:
            return add_keys(node.value, children[0::2], children[1::2])
        if code == ATTRIBUTES:
            if type(children[1]) is not dict:
                raise ValueError
            self.set_attributes(children[0], children[1])
            return children[0]
        if code == WHOLE:
            return _whole(node)
        if code == PICKED:
            items = self._close_picked(children[0], _checked(children[1]))
        else:
            items = self._close_run(node, parent)
        if node.value is None:
            return items
        node.value += items
        return node.value

    def _close_picked(self, indices: object, choices: list[object]) -> list[object]:
        if type(indices) is not bytes:
            raise ValueError
        for choice in choices:
            is_text = type(choice) is str
            if is_large(choice) if is_text else not (choice is None or type(choice) is bool):
                self._note_sharing()
                break
        return self.picked(choices, indices)

    def _close_run(self, node: _Open, parent: _Open | None) -> Any:
        anchors, columns = node.children[0], node.children[1:]
        for column in columns:
            if type(column) is not Columns:
                _checked(column)
        if node.code == MANY:
            self._count_links(node, common_length(columns))
            members = node.kind.make_many(columns, node.position)
        elif node.code == GROUPS:
            members = self._close_groups(node, columns[0], columns[1:])
        else:
            kind = KINDS[node.index]
            keys = _keys(columns.pop(0)) if kind is dict else None
            table = Columns(kind, columns, keys)
            # A decomposer may take the columns as they are.
            if anchors is None and parent is not None and parent.stacked:
                return table
            members = rows_of(table)
        if anchors is not None:
            if not all_are(_checked(anchors), int) or min(anchors, default=0) < 0:
                raise ValueError
            for at in range(0, len(anchors), 2):
                self._anchored(anchors[at + 1], members[anchors[at]])
        return members

    def _close_groups(self, node: _Open, lengths: list[object], columns: list[Any]) -> list[object]:
        plain = node.index < 2 or are_plain_keys(columns[0])
        # Other keys, and the sets of an outline, are made by Python code.
        paused = plain and self._set_types is SET_TYPES and pause_collector()
        try:
            return self._groups(node, lengths, columns, plain)
        finally:
            resume_collector(paused)

    def _groups(
        self, node: _Open, lengths: list[object], columns: list[Any], plain: bool
    ) -> list[object]:
        """Containers that take their members, one after another, from the same columns."""
        kind, total = KINDS[node.index], common_length(columns)
        members, values = columns[0], columns[1] if len(columns) == 2 else None
        makes_sets = self._set_types is SET_TYPES
        groups: list[object] = []
        start = 0
        for length in lengths:
            size = length if type(length) is int else -1
            if not 0 <= size <= total - start:
                raise ValueError
            stop = start + size
            if kind is list:
                groups.append(members[start:stop])
            elif kind is tuple:
                groups.append(tuple(members[start:stop]))
            elif kind is dict:
                groups.append(add_range({}, members, values, start, stop, plain))
            elif kind is set and makes_sets:
                groups.append(add_range(set(), members, None, start, stop, plain))
            else:
                groups.append(node.kind.make([members[start:stop]], node.position))
            start = stop
        if start != total:
            raise ValueError
        return groups

    def _count_links(self, node: _Open, count: int) -> None:
        """A chain is long only if many of its values are deep in the tree, or lead to a repeat."""
        if node.kind.frees_recursively and self._links <= MAX_CHAIN // 2:
            if node.repeats != self._repeats:
                self._links += count
            if node.depth > MAX_CHAIN // 4:
                self._links += MAX_CHAIN
            if self._links > MAX_CHAIN // 2:
                self.check_chains()


def _made(node: _Open, children: list[Any]) -> object:
    if node.value is None:
        return node.kind.make(children, node.position)
    node.kind.fill(node.value, children, node.position)
    return node.value


def _whole(node: _Open) -> object:
    """One container, whose members are a column."""
    columns: list[Any] = [_checked(column) for column in node.children]
    common_length(columns)
    kind = KINDS[node.index]
    if kind is dict:
        return add_keys(node.value, columns[0], columns[1])
    return tuple(columns[0]) if kind is tuple else _made(node, columns)


def _checked(column: object) -> list[Any]:
    if type(column) is not list:
        raise ValueError
    return column


def _keys(column: Any) -> tuple[str, ...]:
    if not all_are(column, str) or len(set(column)) < len(column):
        raise ValueError
    return tuple(column)


def _depth_below(parent: _Open | None) -> int:
    """The depth of a container in the value. The column of a PICKED or WHOLE adds no level."""
    if parent is None:
        return 1
    return parent.depth if parent.code == PICKED or parent.code == WHOLE else parent.depth + 1


def _must_be_own(parent: _Open | None) -> bool:
    """Whether the child that is being read may be neither an anchor nor a repeat."""
    if parent is None or not parent.own:
        return False
    return parent.left >= 1 or (parent.code != TYPED and parent.code != CONSTRUCTED)


def _has_own_rows(parent: _Open | None) -> bool:
    """Whether the child that is being read is a column of containers' items or arguments."""
    return parent is not None and parent.code == MANY and 1 <= parent.left < parent.own - 1


def _is_container(tag: int) -> bool:
    return 0x80 <= tag < 0xA0 or 0xDC <= tag < 0xE0


def _is_extension(tag: int) -> bool:
    return 0xD4 <= tag <= 0xD8 or 0xC7 <= tag <= 0xC9
