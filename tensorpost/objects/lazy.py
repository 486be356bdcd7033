"""`Lazy`: an array, or a value made of arrays, that has not been downloaded yet."""

from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NoReturn

from tensorpost.arrays.leaves import Leaf
from tensorpost.codecs.libraries import library
from tensorpost.errors import Aside, DecodeError, Path, UsageError, restate
from tensorpost.objects.arrival import Arrival
from tensorpost.objects.build import Builder, Values, recompose, with_role
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.registry import default_registry
from tensorpost.transfer.download import Controls
from tensorpost.transfer.lease import Hold, Lease
from tensorpost.wire.outline import EXTRA
from tensorpost.wire.specs import ARRAY_KINDS
from tensorpost.wire.tree import PLAIN, keyed

_SPARE_CHUNKS = 2  # so that small neighbours, fetched one by one, move their chunk once

# Containers from other registries that were given Lazys, so that `fetch` can open them.
_containers: dict[type, Decomposer[Any]] = {}


class Lazy:
    """`shape` and `dtype` are None unless the value is a plain array."""

    __slots__ = ("__weakref__",)
    __iter__ = None

    @property
    def shape(self) -> tuple[int, ...] | None:
        return None

    @property
    def dtype(self) -> Any:
        return None

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in {e.identity: e for e in self._entries()}.values())

    def fetch(self) -> Any:
        """Download the value. Each call gives a new one."""
        return resolve([self], None)[0]

    def __getitem__(self, rows: slice) -> Any:
        """Download some rows of an array."""
        raise UsageError("only a Lazy array has rows; call fetch() on this one")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Or numpy would wrap it in an array of objects, in silence."""
        raise UsageError("a Lazy holds no data; call its fetch() first")

    def close(self) -> None:
        """Tell the provider that this value is not needed."""
        for entry in self._entries():
            entry.release()

    def _entries(self) -> list[EntryLazy]:
        raise NotImplementedError

    def _build(self, values: dict[int, Values]) -> Any:
        raise NotImplementedError


class EntryLazy(Lazy):
    __slots__ = ("arrival", "controls", "hold", "index", "lease", "role")

    def __init__(
        self, arrival: Arrival, index: int, role: int, controls: Controls, lease: Lease | None
    ) -> None:
        self.arrival, self.index, self.role, self.controls = arrival, index, role, controls
        self.lease = lease
        is_referenced = arrival.message.table.bodies[arrival.entries[index].body].ref is not None
        self.hold = Hold(lease) if lease and is_referenced else None

    @property
    def identity(self) -> tuple[int, int]:
        return id(self.arrival), self.index

    @property
    def shape(self) -> tuple[int, ...] | None:
        spec = self.arrival.entries[self.index].spec
        return spec.shape if spec.kind in ARRAY_KINDS else None

    @property
    def dtype(self) -> Any:
        spec = self.arrival.spec(self.index)
        return library(spec.kind).dtype_of(spec) if spec.kind in ARRAY_KINDS else None

    @property
    def nbytes(self) -> int:
        return self.arrival.entries[self.index].spec.nbytes

    def __repr__(self) -> str:
        spec = self.arrival.spec(self.index)
        return f"<Lazy {spec.kind} {spec}>"

    def __getitem__(self, rows: slice) -> Any:
        if not self.shape:
            return super().__getitem__(rows)
        if (
            not isinstance(rows, slice)
            or rows.step not in (None, 1)
            or not all(
                bound is None or hasattr(bound, "__index__") for bound in (rows.start, rows.stop)
            )
        ):
            raise UsageError("a Lazy takes a range of rows, as in lazy[a:b]; fetch() it for more")
        first, last, _ = rows.indices(self.shape[0])
        value = self.arrival.fetch_rows(self.index, first, max(first, last), self.controls)
        return with_role(self.arrival, self.index, value, self.role)

    def release(self) -> None:
        if self.hold is not None:
            self.hold.release()

    def _entries(self) -> list[EntryLazy]:
        return [self]

    def _build(self, values: dict[int, Values]) -> Any:
        return values[id(self.arrival)].get(self.index, self.role)


class TypedLazy(Lazy):
    """A value that cannot be recomposed until the arrays in its data have come."""

    __slots__ = ("_inside", "_recompose", "children", "wire_type")

    def __init__(
        self,
        wire_type: tuple[str, int],
        children: list[Any],
        inside: list[EntryLazy],
        recompose: Callable[[list[Any]], Any],
    ) -> None:
        self.wire_type, self.children = wire_type, children
        self._inside, self._recompose = inside, recompose

    def __repr__(self) -> str:
        return f"<Lazy {self.wire_type[0]} of {self.nbytes:,} bytes>"

    def _entries(self) -> list[EntryLazy]:
        return self._inside

    def _build(self, values: dict[int, Values]) -> Any:
        return self._recompose(
            replace_lazies(_fresh(self.children), lambda _, lazy: lazy._build(values))
        )


def _fresh(node: Any) -> Any:
    """New lists and dicts, so that two fetches of one value do not share them."""
    if type(node) is dict:
        return {key: _fresh(item) for key, item in node.items()}
    return type(node)(map(_fresh, node)) if type(node) in (list, tuple, set) else node


class LazyLeaf(Leaf):
    """A `Lazy` met while encoding. It has no bytes: the encoder forwards or fetches it."""

    __slots__ = ()
    value: list[EntryLazy]  # every mention of one entry

    def __init__(self, lazy: EntryLazy) -> None:
        self.spec = lazy.arrival.spec(lazy.index)
        self.size = self.spec.nbytes
        self.key = ("lazy", *lazy.identity) if self.spec.kind in ARRAY_KINDS else None
        self.role = lazy.role if self.spec.kind == "torch" else PLAIN
        self.value = [lazy]


class LazyBuilder(Builder):
    __slots__ = ("_controls", "_lease", "_made", "_ordinals")

    def __init__(
        self, arrival: Arrival, types: list[Any], controls: Controls, lease: Lease | None
    ) -> None:
        super().__init__(arrival, types)
        self._controls, self._lease = controls, lease
        self._made: list[EntryLazy] = []
        self._ordinals: list[int] = []
        arrival.spares = [deque(maxlen=_SPARE_CHUNKS) for _ in arrival.message.table.bodies]

    def leaf(self, index: int, role: int) -> Any:
        lazy = EntryLazy(self.arrival, index, role, self._controls, self._lease)
        if self.arrival.arrays is not None:
            try:
                _ = lazy.dtype
            except DecodeError as error:
                raise restate(
                    error, f"cannot decode {self.arrival.where(index)}: {error}"
                ) from None
        self._made.append(lazy)
        self._ordinals.append(self.count)
        return lazy

    def typed(self, index: int, children: list[Any], ordinal: int) -> Any:
        arrival, binding = self.arrival, self.binding(index)
        wire_type = arrival.message.table.types[index]
        inside = self._made[bisect_right(self._ordinals, ordinal) :]
        # An upgrade is user code, which expects arrays.
        holds_lazies = binding.decomposer.container and wire_type[1] == binding.version
        if inside and not holds_lazies:
            later = partial(recompose, arrival, binding, index, ordinal)
            return TypedLazy(wire_type, children, inside, later)
        value = recompose(arrival, binding, index, ordinal, children)
        if inside and default_registry._for_type(type(value)) is not binding:
            _containers[type(value)] = binding.decomposer
        return value


def fetch_entries(entries: Iterable[EntryLazy], controls: Controls | None) -> dict[int, Values]:
    """By the id of each arrival. Each message's entries come in one download."""
    groups: dict[int, list[EntryLazy]] = {}
    for entry in entries:
        groups.setdefault(id(entry.arrival), []).append(entry)
    values = {}
    for key, group in groups.items():
        arrival, indices = group[0].arrival, sorted({entry.index for entry in group})
        values[key] = Values(arrival, arrival.fetch(indices, controls or group[0].controls))
    return values


def resolve(lazies: list[Lazy], controls: Controls | None) -> list[Any]:
    values = fetch_entries((entry for lazy in lazies for entry in lazy._entries()), controls)
    results = [lazy._build(values) for lazy in lazies]
    for lazy in lazies:
        lazy.close()
    return results


def replace_lazies(node: Any, replace: Callable[[Path, Lazy], Any], path: Path = ()) -> Any:
    """`node` with each `Lazy` replaced. Containers in which nothing changes are not rebuilt."""
    if isinstance(node, Lazy):
        return replace(path, node)
    cls = type(node)
    if cls in _LEAVES:
        return node
    if cls is dict:
        keys = [
            replace_lazies(key, replace, (*path, Aside(f"key {i}"))) for i, key in enumerate(node)
        ]
        items = [replace_lazies(item, replace, (*path, key)) for key, item in node.items()]
        unchanged = _same(keys, node) and _same(items, node.values())
        return node if unchanged else keyed(dict, keys, items)
    if cls in (list, tuple, set, frozenset):
        items = [replace_lazies(item, replace, (*path, i)) for i, item in enumerate(node)]
        if _same(items, node):
            return node
        return cls(items) if cls in (list, tuple) else keyed(cls, items)
    binding = default_registry._for_type(cls)
    decomposer = _containers.get(cls) or (binding.decomposer if binding else None)
    if decomposer is None or not decomposer.container:
        return node
    data = decomposer.decompose(node)
    parts = replace_lazies(data[0], replace, path), replace_lazies(data[1], replace, (*path, EXTRA))
    return node if _same(parts, data) else decomposer.recompose(parts)


_LEAVES = frozenset({type(None), bool, int, float, str, bytes})


def _same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
