"""The part of the walk that writes lists, tuples, dicts and sets, item by item or as runs."""

from __future__ import annotations

from collections.abc import Set
from typing import Any, TypeVar

from tensorpost.buffers.cursor import first_mentions
from tensorpost.engine.writing.tree.equality import Equality
from tensorpost.engine.writing.tree.kinds import Kind
from tensorpost.engine.writing.tree.runs import grouped, has_large, repeats_in, transposed
from tensorpost.engine.writing.tree.sets import add_sorted
from tensorpost.engine.writing.tree.stack import NeedsRows, Open, Stack
from tensorpost.engine.writing.tree.states import (
    COLUMNS,
    DONE,
    IN_RUN,
    ITEMS,
    KEYS_AND_VALUES,
    MAP,
    MEMBERS,
    UNNUMBERED,
)
from tensorpost.wire.columns import Column, Columns, all_are, rows_of
from tensorpost.wire.tree import (
    FROZENSET,
    GROUPS,
    KINDS,
    MANY,
    MAX_STACKED_RUNS,
    PAIRS,
    PICKED,
    ROWS,
    SET,
    TUPLE,
    WHOLE,
    are_plain_keys,
)

K = TypeVar("K")

_MIN_RUN = 8  # a shorter list is written item by item
_MIN_WHOLE_MAP = 32
_RUN_HEAD = 6  # the size of a run's marker


class ContainerWriter(Stack):
    """Each method writes a node's head, and opens the node if it has children that are no atoms.

    The `number` of a container is that in the memo, and its `depth` counts the container itself.
    """

    __slots__ = ("uses_runs",)
    uses_runs: bool

    def kind_of(self, cls: type) -> Kind | None:
        """How to write the values of a class, if it has a decomposer."""
        raise NotImplementedError

    def type_index(self, kind: Kind) -> int:
        raise NotImplementedError

    def open_typed(self, node: Open, kind: Kind, start: int, is_data: bool) -> None:
        """Set what the children of a typed node, or of a run of them, inherit from its type."""
        raise NotImplementedError

    def equality(self) -> Equality:
        raise NotImplementedError

    def sorted_members(self, value: Set[object], depth: int) -> list[object]:
        """The members of a set that `add_sorted` does not take."""
        raise NotImplementedError

    def write_list(self, items: list[object], number: int, parent: Open, depth: int) -> None:
        self.check_depth(depth)
        has_own_rows = parent.role == COLUMNS and parent.next <= parent.own
        if len(items) >= _MIN_RUN:
            if self.numbers(items):
                self.set_state(number, DONE)
                return
            if self.uses_runs and self._write_run(items, number, parent, depth, has_own_rows):
                return
        self.list_head(len(items))
        node = self._write_items(ITEMS, items, items, number, parent, depth)
        if has_own_rows and node is not None:
            node.own = node.count

    def write_tuple(self, value: tuple[object, ...], number: int, parent: Open, depth: int) -> None:
        self.check_depth(depth)
        items = list(value)
        if self._suits_a_column(items):
            self._write_whole(value, [items], number, parent, depth)
        else:
            self.list_head(len(items) + 1)
            self.marker(TUPLE)
            self._write_items(ITEMS, value, items, number, parent, depth)

    def write_set(self, value: Set[object], number: int, parent: Open, depth: int) -> None:
        self.check_depth(depth)
        members: list[object] = []
        is_plain = add_sorted(members, value)
        if not is_plain:
            members = self.sorted_members(value, depth)
        if self._suits_a_column(members):
            self._write_whole(value, [members], number, parent, depth)
            return
        self.list_head(len(members) + 1)
        self.marker(SET if type(value) is set else FROZENSET)
        if is_plain:
            self._write_items(MEMBERS, value, members, number, parent, depth)
        else:  # its keys are checked when it is closed
            self.push(MEMBERS, value, number, members, parent, depth)

    def write_dict(self, value: dict[Any, object], number: int, parent: Open, depth: int) -> None:
        self.check_depth(depth)
        count, is_map = len(value), True
        for key in value:
            if type(key) is not str:
                is_map = False
                break
        if self.uses_runs and count >= (_MIN_WHOLE_MAP if is_map else _MIN_RUN):
            items = _values_of(value)
            if self._suits_a_column(items):
                self._write_whole(value, [_keys_of(value), items], number, parent, depth)
                return
        if not is_map:
            pairs = []
            for key, item in value.items():
                pairs.append(key)
                pairs.append(item)
            self.list_head(len(pairs) + 1)
            self.marker(PAIRS)
            self.push(KEYS_AND_VALUES, value, number, pairs, parent, depth)
            return
        self.map_head(count)
        done = 0
        for key, item in value.items():
            start = self.tell()
            self.text(key)
            if not self.atom(item):
                self.truncate(start)
                node = self.push(MAP, value, number, _values_of(value), parent, depth)
                node.keys, node.next = _keys_of(value), done
                if not len(node.keys) == node.count == count:
                    raise RuntimeError("a dict changed its keys")
                return
            done += 1
        if done != count:
            raise RuntimeError("a dict changed its keys")
        self.set_state(number, DONE)

    def write_column(self, column: Column, parent: Open, depth: int) -> None:
        """A child of a run. It belongs to the run, so it is not looked up in the memo."""
        if not isinstance(column, Columns):
            self.write_list(column, UNNUMBERED, parent, depth)
        elif parent.stacked < MAX_STACKED_RUNS:
            self.check_depth(depth)
            self._write_rows(column, None, UNNUMBERED, parent, depth)
        else:
            self.write_list(rows_of(column), UNNUMBERED, parent, depth)

    def _write_items(
        self, role: int, holder: object, items: list[object], number: int, parent: Open, depth: int
    ) -> Open | None:
        """Most containers hold only atoms, and are never opened."""
        count = len(items)
        for position in range(count):
            if not self.atom(items[position]):
                node = self.push(role, holder, number, items, parent, depth)
                node.next, node.count = position, count
                return node
        self.set_state(number, DONE)
        return None

    def _suits_a_column(self, items: list[object]) -> bool:
        """Whether the items are many and alike. Arrays gain nothing, and keep their paths."""
        if not self.uses_runs or len(items) < _MIN_RUN:
            return False
        cls = type(items[0])
        if not all_are(items, cls):
            return False
        kind = self.kind_of(cls)
        return kind is None or not kind.is_array

    def _open_run(
        self, columns: list[Any], holder: object, number: int, parent: Open, depth: int
    ) -> Open:
        node = self.push(COLUMNS, holder, number, columns, parent, depth)
        node.inside |= IN_RUN
        return node

    def _write_whole(
        self, value: object, columns: list[Any], number: int, parent: Open, depth: int
    ) -> None:
        self.list_head(1 + len(columns))
        self.indexed(WHOLE, KINDS.index(type(value)))
        node = self._open_run(columns, value, number, parent, depth - 1)
        if type(value) is tuple or are_plain_keys(columns[0]):
            node.holder = None  # there are no keys to check when it is closed
        elif len(columns) > 1:
            node.run_start = min(node.run_start, self.tell())

    def _write_run(
        self, items: list[object], number: int, parent: Open, depth: int, has_own_rows: bool
    ) -> bool:
        """Write a long list as a run and return True, or else write nothing."""
        cls = type(items[0])
        is_alike = all_are(items, cls)
        kind = self.kind_of(cls) if is_alike and cls not in KINDS else None
        if kind is not None and not kind.is_array:
            has_identity = not kind.by_value
        elif is_alike and (cls is list or cls is dict or cls is set):
            has_identity = not has_own_rows
        else:
            may_pick = not has_own_rows and (self.shared or (is_alike and cls is str))
            may_pick = may_pick and not self.copies_values
            found = repeats_in(items, self.equality()) if may_pick else None
            if self._write_picked(found, number, parent, depth):
                return True
            if not (is_alike and (cls is tuple or cls is frozenset)) or has_large(items):
                return False
            has_identity = False
        if not has_identity:
            return self._write_columns(items, kind, None, number, parent, depth)
        # A list that repeats its objects usually starts to do so at once. Look before the work.
        is_new = first_mentions(items[:_MIN_RUN], _MIN_RUN - 1) is None
        if is_new and self._write_columns(items, kind, items, number, parent, depth):
            return True
        found = first_mentions(items, len(items) // 2) if self.shared else None
        return self._write_picked(found, number, parent, depth)

    def _write_columns(
        self,
        items: list[object],
        kind: Kind | None,
        members: list[object] | None,
        number: int,
        parent: Open,
        depth: int,
    ) -> bool:
        """The items are of one class. If they have identity, they are also given as `members`."""
        can_stack = parent.stacked < MAX_STACKED_RUNS
        if kind is not None:
            return can_stack and self._write_many(kind, items, members, number, parent, depth)
        cls = type(items[0])
        table = transposed(items, cls) if can_stack else None
        if table is not None:
            return self._write_rows(table, members, number, parent, depth)
        return self._write_groups(grouped(items, cls), cls, members, number, parent, depth)

    def _write_picked(
        self, found: tuple[list[object], bytes] | None, number: int, parent: Open, depth: int
    ) -> bool:
        if found is None:
            return False
        self.repeats += 1
        self.list_head(3)
        self.marker(PICKED)
        self.binary(found[1])
        self._open_run([found[0]], None, number, parent, depth - 1)
        return True

    def _write_head(self, code: int, index: int, count: int, members: list[object] | None) -> int:
        """Write a run's head and a place for its members' anchors, and return that offset.

        If a member has been met before, write nothing and return -1.
        """
        start = self.tell()
        self.list_head(2 + count)
        offset = self.tell() + _RUN_HEAD
        if members is not None and not self.meet_members(members, offset):
            self.truncate(start)
            return -1
        self.indexed(code, index)
        self.constant(None)
        return offset

    def _open_members(self, node: Open, offset: int, first: int, count: int) -> None:
        node.run_start = min(node.run_start, offset)
        if count:
            node.first, node.stop = first, first + count

    def _write_rows(
        self, table: Columns, members: list[object] | None, number: int, parent: Open, depth: int
    ) -> bool:
        first, count = self.memo.count, len(table.columns) + (table.keys is not None)
        offset = self._write_head(ROWS, KINDS.index(table.kind), count, members)
        if offset < 0:
            return False
        if table.keys is not None:
            self.list_head(len(table.keys))
            for key in table.keys:
                self.text(key)
        node = self._open_run(table.columns, None, number, parent, depth)
        node.stacked = parent.stacked + 1
        self._open_members(node, offset, first, self.memo.count - first)
        return True

    def _write_groups(
        self,
        columns: list[Any] | None,
        cls: type,
        members: list[object] | None,
        number: int,
        parent: Open,
        depth: int,
    ) -> bool:
        if columns is None:
            return False
        first = self.memo.count
        offset = self._write_head(GROUPS, KINDS.index(cls), len(columns), members)
        if offset < 0:
            return False
        node = self._open_run(columns, None, number, parent, depth)
        self._open_members(node, offset, first, self.memo.count - first)
        return True

    def _write_many(
        self,
        kind: Kind,
        values: list[object],
        members: list[object] | None,
        number: int,
        parent: Open,
        depth: int,
    ) -> bool:
        # The members are numbered first, so that none is taken apart in vain. The head is written
        # again once the number of columns is known, which does not change its size.
        start, first = self.tell(), self.memo.count
        offset = self._write_head(MANY, 0, 1, members)
        if offset < 0:
            return False
        count, index = self.memo.count - first, self.type_index(kind)
        node = self._open_run([], None, number, parent, depth)
        self.open_typed(node, kind, offset - 1, kind.binding is None or not kind.binding.container)
        columns = kind.columns(list(values))
        if columns is None:
            raise NeedsRows
        self.truncate(start)
        self._write_head(MANY, index, len(columns), None)
        node.items, node.count, node.own = columns, len(columns), len(columns) - 1
        node.holder, node.stacked = values, parent.stacked + 1
        self._open_members(node, offset, first, count)
        return True


# Compiled, these two loops are quicker than `list()`, which makes a view and an iterator.


def _keys_of(mapping: dict[K, object]) -> list[K]:
    return [key for key in mapping]  # noqa: C416


def _values_of(mapping: dict[object, object]) -> list[object]:
    return [item for item in mapping.values()]  # noqa: C416
