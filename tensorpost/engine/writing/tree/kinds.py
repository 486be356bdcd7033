"""What a walk knows about each class that it meets, and how it asks that class's decomposer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorpost.arrays.leaves import Leaf
from tensorpost.engine.writing.refusals import Refusal
from tensorpost.errors import DecodeError, EncodeError, show_error, show_type
from tensorpost.registry.binding import Binding
from tensorpost.registry.node_types import container_parts, frees_recursively
from tensorpost.wire.columns import Column
from tensorpost.wire.table import PICKLE


class Kind:
    """A type, as the writer needs it. A node that is passed on may have no binding.

    Attributes:
        index: Its position in the table, or -1 until a node of it has been written.
        is_exact: Nothing may round or cut the arrays in its data.
        has_exact_items: The same for a container.
        is_sealed: Its `recompose` is the user's, and must not get lists that are not filled yet.
    """

    __slots__ = (
        "binding",
        "by_value",
        "frees_recursively",
        "has_exact_items",
        "index",
        "is_array",
        "is_exact",
        "is_pickle",
        "is_sealed",
        "name",
        "two_phase",
        "version",
    )

    def __init__(self, name: str, version: int, binding: Binding | None) -> None:
        self.name, self.version, self.binding, self.index = name, version, binding, -1
        self.is_pickle, self.has_exact_items = name == PICKLE, False
        if binding is None:
            self.by_value = self.is_array = self.is_sealed = self.frees_recursively = False
            self.two_phase, self.is_exact = False, True
            return
        decomposer = binding.decomposer
        self.by_value, self.is_array = decomposer._by_value, decomposer._is_array
        self.two_phase, self.is_exact = binding.two_phase, decomposer.exact
        self.is_sealed = not (binding.built_in or binding.two_phase or self.is_pickle)
        self.has_exact_items = binding.container and decomposer._exact_items
        self.frees_recursively = frees_recursively(binding.cls)

    def decompose(self, value: object) -> object:
        """What the decomposer gives: a leaf, or the data that `children` takes."""
        assert self.binding is not None
        try:
            return self.binding.decomposer.decompose(value)
        except EncodeError as error:
            raise Refusal(str(error)) from error.__cause__
        except Exception as error:
            reason = f"decomposing a {show_type(type(value))} raised {show_error(error)}"
            raise Refusal(reason) from error

    def children(self, data: object) -> list[object]:
        """The data; or a container's items and extra, after its arguments if it has any.

        What the reader's check of the shape would refuse is refused here.
        """
        assert self.binding is not None
        decomposer = self.binding.decomposer
        shape = decomposer._shape
        try:
            if not self.binding.container:
                if shape is not None:
                    shape.check(data)
                return [data]
            arguments, items, extra = container_parts(data)
            if shape is not None:
                shape.check((items, extra))
            if not arguments:
                return [items, extra]
            if decomposer._arguments_shape is not None:
                decomposer._arguments_shape.check(list(arguments))
            return [list(arguments), items, extra]
        except EncodeError as error:
            raise Refusal(str(error)) from None
        except DecodeError as error:
            raise Refusal(f"no receiver would take this {self.name}, since {error}") from None

    def columns(self, values: list[object]) -> list[Column] | None:
        """The children of many values, as one column for each child. None if one is an array."""
        assert self.binding is not None
        try:
            given: list[Column] | None = self.binding.decomposer._decompose_many(values)
        except Exception:  # it is raised again below, for the value at fault
            given = None
        if given is not None:
            return given
        arguments: list[object] = []
        firsts: list[object] = []
        extras: list[object] = []
        has_arguments = False
        for value in values:
            data = self.decompose(value)
            if isinstance(data, Leaf):
                return None
            children = self.children(data)
            has_arguments = has_arguments or len(children) == 3
            arguments.append(children[0] if len(children) == 3 else None)
            firsts.append(children[1] if len(children) == 3 else children[0])
            extras.append(children[-1])
        if not self.binding.container:
            return [firsts]
        return [arguments, firsts, extras] if has_arguments else [firsts, extras]


Replace = Callable[[Any], object]


class Substitution:
    """Gives the walk other values in place of those of some classes, such as modules.

    An object is replaced once, so what was one object is still one.
    """

    def __init__(self, replacer_of: Callable[[type], Replace | None]) -> None:
        self._replacer_of = replacer_of
        self._replacers: dict[type, Replace | None] = {}
        self._replaced: dict[int, tuple[object, object]] = {}

    def takes(self, cls: type) -> bool:
        if cls not in self._replacers:
            self._replacers[cls] = self._replacer_of(cls)
        return self._replacers[cls] is not None

    def replaced(self, value: object) -> object:
        """What stands for a value whose class it takes."""
        if id(value) not in self._replaced:
            replace = self._replacers[type(value)]
            assert replace is not None
            self._replaced[id(value)] = value, replace(value)
        return self._replaced[id(value)][1]
