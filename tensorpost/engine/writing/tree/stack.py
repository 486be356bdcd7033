"""The state of a walk: the nodes that are open, and the memo of the objects that it has met."""

from __future__ import annotations

from typing import Any

from tensorpost.buffers.cursor import Memo
from tensorpost.engine.writing.refusals import Refusal
from tensorpost.engine.writing.tree.states import (
    BUILT,
    DATA,
    DONE,
    IN_COLUMNS,
    IN_COPY,
    IN_RUN,
    KEYS_AND_VALUES,
    MEMBERS,
    REPEATED,
    ROOT,
    TENSOR,
    UNNUMBERED,
    UNREADY,
)
from tensorpost.errors import Aside, LimitError
from tensorpost.wire.limits import MAX_DEPTH
from tensorpost.wire.paths import ARGUMENTS, ATTRIBUTES, EXTRA
from tensorpost.wire.tree import REPEAT
from tensorpost.wire.tree_writer import TreeWriter

_VALUES = (str, bytes, tuple, frozenset)
_NO_RUN = 1 << 60
_FREE_COPIES, _COPIES_PER_MENTION, _MAX_COPIED_BYTES = 50_000, 1000, 1 << 30


class NeedsRows(Exception):  # noqa: N818 - `flatten` catches it
    """The value must be written without runs: one holds a cycle, or hides a path that is needed."""


class Open:
    """A node whose children are being written. One object serves all the nodes at one level."""

    __slots__ = (
        "count",
        "depth",
        "first",
        "holder",
        "inside",
        "items",
        "keys",
        "next",
        "number",
        "own",
        "repeats",
        "role",
        "run_start",
        "sealed",
        "stacked",
        "stop",
    )
    role: int
    holder: Any  # the live object
    number: int  # its number in the memo
    items: list[Any]  # the children
    keys: list[str] | None  # those of a map
    count: int
    next: int  # the position after the child that is being written
    own: int  # this many of the first children are the node's own, and are not looked up
    first: int  # the numbers of a run's members start here,
    stop: int  # and end before this
    stacked: int  # how many runs end with it that are columns of each other
    repeats: int  # the count when it was opened, or -1 if it cannot be a link of a chain
    # The children inherit the rest.
    depth: int
    inside: int
    sealed: int  # no cycle may lead back to an object at or before this offset
    run_start: int  # nor to one at or after this offset, unless runs are given up


class Stack(TreeWriter):
    """Writes repeats and anchors, and knows where in the value the walk is."""

    __slots__ = (
        "_anchors",
        "_copies",
        "_first_members",
        "_is_copy",
        "_marks",
        "_member_anchors",
        "_reentries",
        "copies_values",
        "level",
        "memo",
        "opened",
        "repeats",
        "shared",
    )
    copies_values: bool  # write equal text and tuples again, however large they are

    def begin(self, value: object, shared: bool, depth: int) -> None:
        """Open a root that holds `value`, as if it lay at this depth."""
        self.shared, self.memo, self._is_copy = shared, Memo(), False
        self.repeats = self._copies = 0
        root = Open()
        root.role, root.holder, root.items, root.keys = ROOT, None, [value], None
        root.count, root.number, root.repeats = 1, UNNUMBERED, -1
        root.next = root.own = root.first = root.stop = root.stacked = root.inside = 0
        root.depth, root.sealed, root.run_start = depth, -1, _NO_RUN
        self.opened, self.level = [root], 1
        # Most values need none of these.
        self._anchors: dict[int, int] | None = None  # by an object's number in the memo
        self._marks: list[tuple[int, int]] | None = None  # the offset and number of each anchor
        self._first_members: dict[int, int] | None = None  # by a run's offset
        self._member_anchors: dict[int, list[int]] | None = None  # the same
        self._reentries: dict[int, tuple[int, list[int]]] | None = None

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise Refusal(f"it nests deeper than {MAX_DEPTH:,} levels; send a flatter value")

    def push(
        self, role: int, holder: object, number: int, items: list[Any], parent: Open, depth: int
    ) -> Open:
        """Open a node whose head has been written."""
        if self.level == len(self.opened):
            self.opened.append(Open())
        node = self.opened[self.level]
        self.level += 1
        node.role, node.holder, node.number, node.depth = role, holder, number, depth
        node.items, node.count, node.keys, node.repeats = items, len(items), None, -1
        node.next = node.own = node.first = node.stop = node.stacked = 0
        node.inside = parent.inside | IN_COPY if self._is_copy else parent.inside
        node.sealed, node.run_start = parent.sealed, parent.run_start
        return node

    def pop(self, node: Open) -> None:
        """Close the innermost node."""
        self.level -= 1
        self.set_state(node.number, DONE)
        if node.stop:
            self.memo.set_marks(node.first, node.stop, self.memo.mark(node.first) | DONE)

    def set_state(self, number: int, state: int) -> None:
        if number >= 0:
            self.memo.set_marks(number, number + 1, self.memo.mark(number) & ~3 | state)

    def meet(self, value: object, state: int, parent: Open) -> int:
        """The number under which to write an object now, or REPEATED if a repeat was written."""
        self._is_copy = False
        number = self.memo.meet(value, self.tell() << 3 | state)
        return self.memo.count - 1 if number < 0 else self._again(number, state, parent)

    def meet_members(self, members: list[Any], offset: int) -> bool:
        """Number the members of a run, if all are new. Their anchors will go at this offset."""
        first = self.memo.count
        if not self.memo.meet_all(members, offset << 3 | IN_COLUMNS | UNREADY):
            return False
        if self._first_members is None:
            self._first_members = {}
        self._first_members[offset] = first
        return True

    def _again(self, number: int, new_state: int, parent: Open) -> int:
        mark = self.memo.mark(number)
        start, state = mark >> 3, mark & 3
        if state != DONE:
            # Columns change the order in which objects are met, and a cycle could tell.
            if start >= parent.run_start:
                raise NeedsRows
            if start <= parent.sealed or not self.shared:
                raise Refusal("it contains itself").at(None, self.memo.value(number))
        is_value = self.copies_values and state == DONE and type(self.memo.value(number)) in _VALUES
        if is_value or not self.shared:
            self._count_copy(parent)
            self.memo.set_marks(number, number + 1, self.tell() << 3 | new_state)
            return number
        self.repeats += 1
        anchor = self._anchor(number, start, mark & IN_COLUMNS)
        if state != UNREADY:
            self.indexed(REPEAT, anchor)
            return REPEATED
        # A reader does not have it yet, so it is written again. See `wire.tree_reader`.
        self._check_progress(number)
        assert self._marks is not None
        self._marks.append((self.tell(), anchor))
        return number

    def _anchor(self, number: int, start: int, is_member: int) -> int:
        if self._anchors is None or self._marks is None or self._member_anchors is None:
            self._anchors, self._marks, self._member_anchors = {}, [], {}
        anchor = self._anchors.get(number)
        if anchor is None:
            anchor = self._anchors[number] = len(self._anchors)
            if is_member:
                assert self._first_members is not None
                position = number - self._first_members[start]
                self._member_anchors.setdefault(start, []).extend((position, anchor))
            else:
                self._marks.append((start, anchor))
        return anchor

    def _check_progress(self, number: int) -> None:
        """A cycle that takes the same way twice has no object that a repeat could end it at."""
        if self._reentries is None:
            self._reentries = {}
        level, before = self._reentries.get(number, (0, []))
        way = [node.next for node in self.opened[level : self.level]] if level else []
        if level and way == before:
            raise Refusal("it contains itself").at(None, self.memo.value(number))
        self._reentries[number] = self.level, way

    def _count_copy(self, parent: Open) -> None:
        """Copies inside copies multiply, so a small value could stand for a tree with no end."""
        self._is_copy = True
        self._copies += 1 if parent.inside & IN_COPY else -_COPIES_PER_MENTION
        if self._copies > _FREE_COPIES or self.tell() > _MAX_COPIED_BYTES:
            if self.shared:
                raise LimitError("many of its values share large parts; send it in parts")
            raise Refusal(
                "with shared=False, shared containers travel as copies, and it has too many; "
                "pass shared=True to keep them shared"
            )

    def tree(self) -> bytes:
        """All that has been written, with its anchors."""
        if self._marks is not None and self._member_anchors is not None:
            self.insert_anchors(self._marks, self._member_anchors)
        return self.finish()

    def path(self) -> list[object]:
        """The steps to the node that is being written, as `wire.paths` has them, with live keys."""
        steps = []
        for level in range(1, self.level):
            node = self.opened[level]
            if node.inside & IN_RUN:
                raise NeedsRows
            step = _step(node)
            if step is not _NO_STEP:
                steps.append(step)
        return steps

    def locate(self, refusal: Refusal) -> None:
        """Add the way from the root to a refusal."""
        for level in range(self.level - 1, 0, -1):
            node = self.opened[level]
            if node.inside & IN_RUN:
                raise NeedsRows
            step = _step(node)
            if DATA <= node.role <= BUILT:
                refusal.inside(node.holder, None if step is _NO_STEP else step, node.role != DATA)
            else:
                refusal.at(Aside("member") if node.role == MEMBERS else step, node.holder)


_NO_STEP = object()


def _step(node: Open) -> object:
    position = node.next - 1
    if node.keys is not None:
        return node.keys[position]
    if node.role == KEYS_AND_VALUES:
        return node.items[position - 1] if position % 2 else Aside(f"key {position // 2}")
    if node.role == TENSOR:
        return ATTRIBUTES
    if node.role < DATA:
        return position
    if node.role == BUILT and not position:
        return ARGUMENTS
    return EXTRA if node.role != DATA and node.next == node.count else _NO_STEP
