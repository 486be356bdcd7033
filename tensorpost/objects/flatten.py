"""The one walk over a value: it yields the tree, the type names and the leaves.

Plain containers are handed to msgpack uncopied. A path is built only as an error unwinds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.buffers.body import JoinedBody, chunk_digests
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import XXH3
from tensorpost.errors import (
    Aside,
    Attribute,
    EncodeError,
    show_error,
    show_path,
    show_type,
)
from tensorpost.objects.lazy import EntryLazy, Lazy, LazyLeaf, TypedLazy
from tensorpost.objects.refusals import advice_for
from tensorpost.registry.binding import Binding
from tensorpost.registry.builtin import CORE_TYPES
from tensorpost.registry.registry import Registry
from tensorpost.wire import tree
from tensorpost.wire.limits import MAX_DEPTH
from tensorpost.wire.outline import EXTRA, Outline
from tensorpost.wire.packing import pack
from tensorpost.wire.table import PICKLE
from tensorpost.wire.tree import MARKERS, PLAIN, hashes_collide, indexed

LONG_BYTES = 4096

_ATOMS = frozenset({type(None), bool, int, float, str})
_TUPLE, _PAIRS = MARKERS[tree.TUPLE], MARKERS[tree.PAIRS]
# Values are watched for cycles from this depth on, so that ordinary ones pay nothing.
_WATCHED_DEPTH = 12
_MAX_REPEATS = 1_000_000


class _Refusal(Exception):  # noqa: N818 - never leaves this file
    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.steps: list[tuple[Any, Any]] = []  # each step and its container, innermost first


class Flattener:
    __slots__ = (
        "_deep",
        "_indices",
        "_repeats",
        "_set_orders",
        "allow_pickle",
        "leaves",
        "registry",
        "tree",
        "types",
    )

    def __init__(self, registry: Registry, allow_pickle: bool = False) -> None:
        self.registry = registry
        self.allow_pickle = allow_pickle
        self.types: dict[tuple[str, int], int] = {}
        self.leaves: list[Leaf] = []
        self._indices: dict[Hashable, int] = {}
        self._deep: dict[int, tuple[Any, bool]] = {}  # by id: the value, and whether it is open
        self._set_orders: dict[int, tuple[Any, list[Any]]] = {}
        self._repeats = 0

    def run(self, value: Any) -> None:
        try:
            self.tree = pack(self._node(value, 0))
        except _Refusal as refusal:
            raise EncodeError(_explain(refusal)) from refusal.__cause__
        except RecursionError:
            raise EncodeError(
                "cannot encode obj: it nests too deeply; send a flatter value"
            ) from None
        except ValueError as error:  # msgpack's own ceiling
            raise EncodeError(
                f"cannot encode obj: {show_error(error)}; send a text or an int of 4 GiB as bytes"
            ) from error
        except RuntimeError as error:
            raise EncodeError(
                f"cannot encode obj, which may be changing: {show_error(error)}"
            ) from error

    def outline(self) -> Outline:
        return Outline(self.tree, list(self.types), len(self.leaves))

    def unknown(self, value: Any, depth: int) -> Any:
        """The node for a value that has no decomposer."""
        if not self.allow_pickle:
            raise _Refusal(advice_for(value, self.registry))
        from tensorpost.codecs.pickled import BINDING

        return self._typed(BINDING, value, depth)

    def _node(self, value: Any, depth: int) -> Any:
        """The loops over lists and dicts repeat these lines, to spare a call for each item."""
        find, otherwise = _SHALLOW if depth < _WATCHED_DEPTH else _DEEP
        return find(type(value), otherwise)(self, value, depth + 1)

    def _watched(self, value: Any, depth: int) -> Any:
        _, is_open = self._deep.get(id(value), (None, None))
        if is_open:
            raise _Refusal("it contains itself; break the cycle")
        if is_open is not None and type(value) in (list, tuple, dict) and len(value) > 1:
            self._repeats += 1
            if self._repeats > _MAX_REPEATS:
                raise _Refusal(
                    "shared containers travel as copies, and it has too many; flatten it"
                )
        self._deep[id(value)] = value, True
        node = _CORE.get(type(value), Flattener._other)(self, value, depth)
        self._deep[id(value)] = value, False
        return node

    def _list(self, value: Any, depth: int, marker: Any = None) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep()
        items = value if marker is None else [marker, *value]
        for item in value:
            if type(item) not in _ATOMS:
                break
        else:
            return items
        shift = marker is not None
        find, otherwise = _SHALLOW if depth < _WATCHED_DEPTH else _DEEP
        for index, item in enumerate(value):
            if type(item) not in _ATOMS:
                try:
                    node = find(type(item), otherwise)(self, item, depth + 1)
                except _Refusal as refusal:
                    refusal.steps.append((index, value))
                    raise
                if node is not item:
                    if items is value:
                        items = value.copy()
                    items[index + shift] = node
        return items

    def _tuple(self, value: Any, depth: int) -> Any:
        return self._list(value, depth, _TUPLE)

    def _dict(self, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep()
        for key in value:
            if type(key) is not str:
                return self._pairs(value, depth)
        items = value
        find, otherwise = _SHALLOW if depth < _WATCHED_DEPTH else _DEEP
        for key, item in value.items():
            if type(item) not in _ATOMS:
                try:
                    node = find(type(item), otherwise)(self, item, depth + 1)
                except _Refusal as refusal:
                    refusal.steps.append((key, value))
                    raise
                if node is not item:
                    if items is value:
                        items = value.copy()
                    items[key] = node
        return items

    def _pairs(self, value: Any, depth: int) -> Any:
        _check_hashes(value)
        try:
            node = self._list([part for pair in value.items() for part in pair], depth, _PAIRS)
        except _Refusal as refusal:
            position, is_value = divmod(refusal.steps[-1][0], 2)
            step = list(value)[position] if is_value else Aside(f"key {position}")
            refusal.steps[-1] = step, value
            raise
        _check_untied(node[1::2])
        return node

    def _set(self, value: Any, depth: int) -> Any:
        _check_hashes(value)
        if id(value) not in self._set_orders:
            try:
                members = list(value)
                if len(members) > 1:
                    members.sort(key=lambda member: self._sort_key(member, depth))
            except _Refusal as refusal:
                refusal.steps.append((Aside("member"), value))
                raise
            self._set_orders[id(value)] = value, members
        code = tree.SET if type(value) is set else tree.FROZENSET
        node = self._list(self._set_orders[id(value)][1], depth, MARKERS[code])
        _check_untied(node[1:])
        return node

    def _sort_key(self, member: Any, depth: int) -> tuple[Any, ...]:
        """The member's own encoding: unlike its hash, that is the same in every process."""
        if type(member) in _ATOMS:
            return (pack(member),)
        alone = type(self)(self.registry, self.allow_pickle)
        alone._set_orders, alone._deep = self._set_orders, self._deep
        node = pack(alone._node(member, depth))
        leaves = [leaf for leaf in alone.leaves if not isinstance(leaf, LazyLeaf)]
        content = chunk_digests(JoinedBody(leaves), 2 << 20, XXH3)
        return node, list(alone.types), [leaf.spec.packed for leaf in leaves], content

    def _bytes(self, value: Any, depth: int) -> Any:
        if len(value) < LONG_BYTES and type(value) is bytes:
            return value
        return self._leaf(BytesLeaf(value, PLAIN))

    def _leaf(self, leaf: Leaf) -> Any:
        index = count = len(self.leaves)
        if leaf.key is not None:
            index = self._indices.setdefault(leaf.key, count)
        if index == count:
            self.leaves.append(leaf)
        elif isinstance(leaf, LazyLeaf):
            self.leaves[index].value += leaf.value
        return indexed(leaf.role, index)

    def _other(self, value: Any, depth: int) -> Any:
        binding = self.registry._for_type(type(value))
        if binding is not None:
            return self._typed(binding, value, depth)
        if isinstance(value, Lazy):
            return self._lazy(value, depth)
        if isinstance(value, Buffer):
            try:
                return self._leaf(BytesLeaf(value, PLAIN))
            except Exception as error:
                raise _Refusal(show_error(error)) from error
        if isinstance(value, type):
            if value in CORE_TYPES:
                return self._type_node(tree.CLASS, f"builtins.{value.__name__}", 0)
            binding = self.registry._for_type(value)
            if binding is not None and binding.cls is value:
                return self._type_node(tree.CLASS, binding.name, 0)
        return self.unknown(value, depth)

    def _type_node(self, code: int, name: str, version: int) -> Any:
        return indexed(code, self.types.setdefault((name, version), len(self.types)))

    def _typed(self, binding: Binding, value: Any, depth: int) -> Any:
        decomposer = binding.decomposer
        try:
            data = decomposer.decompose(value)
        except EncodeError as error:
            raise _Refusal(str(error)) from error.__cause__
        except Exception as error:
            reason = f"decomposing a {show_type(type(value))} raised {show_error(error)}"
            raise _Refusal(reason) from error
        if isinstance(data, Leaf):
            return self._leaf(data)
        marker = self._type_node(tree.TYPED, binding.name, binding.version)
        if decomposer.container and not (
            type(data) is tuple and len(data) == 2 and type(data[0]) in (list, dict)
        ):
            raise _Refusal("a container's decompose must return (list or dict, extra)")
        return self._children(marker, data if decomposer.container else (data,), value, depth)

    def _children(self, marker: Any, children: Any, value: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep()
        node = [marker]
        try:
            for child in children:
                node.append(self._node(child, depth))
        except _Refusal as refusal:
            _add_typed_step(refusal, value, len(children) == 2, len(node) == 2)
            raise
        return node

    def _lazy(self, lazy: Lazy, depth: int) -> Any:
        if isinstance(lazy, EntryLazy):
            return self._leaf(LazyLeaf(lazy))
        assert isinstance(lazy, TypedLazy)
        name, version = lazy.wire_type
        if name == PICKLE and not self.allow_pickle:
            raise _Refusal("it is a pickle; pass allow_pickle=True to pass it on")
        return self._children(
            self._type_node(tree.TYPED, name, version), lazy.children, lazy, depth
        )


def _as_is(flattener: Flattener, value: Any, depth: int) -> Any:
    return value


_CORE: dict[type, Callable[[Flattener, Any, int], Any]] = {
    **dict.fromkeys(_ATOMS, _as_is),
    list: Flattener._list,
    tuple: Flattener._tuple,
    dict: Flattener._dict,
    set: Flattener._set,
    frozenset: Flattener._set,
    bytes: Flattener._bytes,
    bytearray: Flattener._bytes,
}
_SHALLOW: Any = _CORE.get, Flattener._other
_DEEP: Any = {}.get, Flattener._watched


def _too_deep() -> _Refusal:
    return _Refusal(f"it nests deeper than {MAX_DEPTH} levels; send a flatter value")


def _check_hashes(keys: Any) -> None:
    if hashes_collide(keys):
        raise _Refusal("too many of its keys have one hash; send a list of them")


def _check_untied(keys: list[Any]) -> None:
    """Tensors hash by identity, and tied ones come back as one object."""
    named = [key for key in keys if type(key) is type(_TUPLE)]
    if len(set(named)) < len(named):
        raise _Refusal("two of its keys are tied tensors, which would merge; send a list of them")


def _add_typed_step(refusal: _Refusal, value: Any, is_container: bool, in_extra: bool) -> None:
    if in_extra:
        refusal.steps.append((EXTRA, value))
    elif not is_container:
        refusal.steps.append((Aside(type(value).__name__), value))
    elif refusal.steps:
        step = refusal.steps[-1][0]
        is_attribute = type(step) is str and not isinstance(value, Mapping)
        refusal.steps[-1] = Attribute(step) if is_attribute else step, value


def _explain(refusal: _Refusal) -> str:
    steps = refusal.steps[::-1]
    first_seen: dict[int, int] = {}
    for position, (_, container) in enumerate(steps):
        first = first_seen.setdefault(id(container), position)
        if first != position:
            outer, inner = (show_path(step for step, _ in steps[:end]) for end in (first, position))
            return f"cannot encode {inner}: it is {outer} again; break the cycle"
    return f"cannot encode {show_path(step for step, _ in steps)}: {refusal.reason}"
