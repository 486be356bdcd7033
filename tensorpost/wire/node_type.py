"""`NodeType`: what the reader asks to turn a typed node into a value or an outline's node."""

from __future__ import annotations

from typing import Any

from tensorpost.wire.columns import Column, rows_of
from tensorpost.wire.tree import add_keys

_ROW_SHIFT = 32


class NodeType:
    """How the nodes of one type of the table become values.

    A `position` locates a node in its tree, so that an error can find the node's path.

    Attributes:
        two_phase: It has `create` and `fill`, so its values can be a part of a cycle.
        frees_recursively: Freeing one of its values frees what that holds on the C stack, with no
            limit on the depth. `wire.chains` bounds the chains of such values.
    """

    __slots__ = ("frees_recursively", "name", "two_phase", "version")

    def __init__(self, name: str, version: int) -> None:
        self.name, self.version = name, version
        self.two_phase = self.frees_recursively = False

    def make(self, children: list[Any], position: int) -> object:
        """The value of a node, given its data, or a container's items and extra."""
        raise NotImplementedError

    def create(self, arguments: list[object], position: int) -> object:
        """An empty value, for `fill`."""
        raise NotImplementedError

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        """Complete what `create` gave."""
        raise NotImplementedError

    def itself(self) -> object:
        """The class or function that a type of version 0 names."""
        raise NotImplementedError

    def make_many(self, columns: list[Column], position: int) -> list[object]:
        """The values of a run. With three columns, the first has the arguments for `create`."""
        fields = [rows_of(column) for column in columns]
        arguments = fields.pop(0) if len(fields) == 3 else None
        values = []
        for row in range(len(fields[0])):
            children = [field[row] for field in fields]
            place = position + (row << _ROW_SHIFT)
            if arguments is None or arguments[row] is None:
                values.append(self.make(children, place))
            else:
                values.append(self.create(arguments[row], place))
                self.fill(values[row], children, place)
        return values


class SetType(NodeType):
    """Sets and frozen sets. Their one child is the list of their members."""

    __slots__ = ("_frozen",)

    def __init__(self, frozen: bool) -> None:
        super().__init__("builtins.frozenset" if frozen else "builtins.set", 1)
        self._frozen, self.two_phase = frozen, not frozen

    def make(self, children: list[Any], position: int) -> object:
        members = add_keys(set(), children[0])
        return frozenset(members) if self._frozen else members

    def create(self, arguments: list[object], position: int) -> object:
        return set()

    def fill(self, value: Any, children: list[Any], position: int) -> None:
        add_keys(value, children[0])


SET_TYPES: list[NodeType] = [SetType(False), SetType(True)]
