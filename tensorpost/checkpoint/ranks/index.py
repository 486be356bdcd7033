"""The index of a folder of ranks, as plain data, and the checks that one must pass when read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from tensorpost.checkpoint.naming import RANK_INDEX
from tensorpost.errors import CorruptError, DecodeError, LimitError
from tensorpost.wire.budget import OBJECT_COST, spend
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.specs import is_shape

Tree: TypeAlias = "str | dict[object, Tree] | list[Tree]"  # containers, with a name at each leaf

RANK_FILE = re.compile(r"rank-[0-9]{5,}-of-[0-9]{5,}-[0-9a-f]{16}\.safetensors")
OWN_NAME = "__file__"  # the key under which a rank's file of version 1 has its name

_VERSION = 2
_MAX_DEPTH = 200  # of a flattened state. torch walks it by recursion, and so does its adapter


class RankFile(NamedTuple):
    """A rank's file. Version 1 recorded only its name."""

    name: str
    size: int | None = None
    digest: bytes | None = None  # of its message, which in turn has the digests of its data

    def check_own_name(self, found: object) -> None:
        """In version 1, a file is tied to its index by holding its own name."""
        if self.digest is None and found != self.name:
            raise self.of_another_save()

    def of_another_save(self) -> CorruptError:
        return CorruptError(f"{self.name} is of another rank or save; get all files again")


class StoredBox(NamedTuple):
    """A box of a tensor, and the rank that saved it."""

    rank: int
    offset: tuple[int, ...]
    size: tuple[int, ...]


class StoredTensor(NamedTuple):
    """A tensor of a flattened state. Its boxes stay packed until they are asked for."""

    dtype: str
    shape: tuple[int, ...]
    rows: bytes  # for each box, its rank, offset and size, as 64-bit integers

    @classmethod
    def of(cls, dtype: str, shape: Sequence[int], rows: Sequence[Sequence[int]]) -> StoredTensor:
        return cls(dtype, tuple(shape), np.array(rows, "<i8").tobytes())

    def boxes(self) -> list[StoredBox]:
        axes = len(self.shape)
        rows = np.frombuffer(self.rows, "<i8").reshape(-1, 1 + 2 * axes).tolist()
        return [StoredBox(row[0], tuple(row[1 : 1 + axes]), tuple(row[1 + axes :])) for row in rows]


@dataclass(frozen=True)
class FlatState:
    """How to rebuild a state that was flattened into named items."""

    tree: dict[object, Tree]  # with its keys as text, so that it can be read with no registry
    layout: bytes | None  # a message of the same tree with the real keys and containers
    tensors: Mapping[str, StoredTensor]
    values: Mapping[str, bytes]  # a message for each item that is in no rank's file


@dataclass(frozen=True)
class RankIndex:
    """The content of `ranks.index`."""

    files: list[RankFile]  # by rank
    flat: FlatState | None = None
    notes: Mapping[str, object] = field(default_factory=dict)  # plain values, for its writer

    def packed(self) -> dict[str, object]:
        """Return the value to store. `unpacked` reads it."""
        value: dict[str, object] = {
            "version": _VERSION,
            "files": [file.name for file in self.files],
            "sizes": [file.size for file in self.files],
            "digests": [file.digest for file in self.files],
            "notes": dict(self.notes),
        }
        if (flat := self.flat) is not None:
            tensors = {name: [t.dtype, list(t.shape), t.rows] for name, t in flat.tensors.items()}
            value |= {"tree": checked_tree(flat.tree), "layout": flat.layout}
            value |= {"tensors": tensors, "values": dict(flat.values)}
        return value

    @classmethod
    def unpacked(cls, value: object, limits: Limits) -> RankIndex:
        """Check a stored value of any version. The work is charged to the current budget."""
        if not isinstance(value, dict):
            raise invalid_index()
        match value:
            case {"version": 1, "files": list(names)}:
                files = _files(names, [None] * len(names), [None] * len(names))
                return cls(files, _flat_state(value, len(files), limits))
            case {
                "version": 2,
                "files": list(names),
                "sizes": list(sizes),
                "digests": list(digests),
                "notes": dict(notes),
            } if all(type(n) is int for n in sizes) and all(type(d) is bytes for d in digests):
                files = _files(names, sizes, digests)
                flat = _flat_state(value, len(files), limits) if "tree" in value else None
                return cls(files, flat, notes)
            case {"version": int(version)} if version > _VERSION:
                raise DecodeError("this checkpoint is of a newer version; upgrade tensorpost")
        raise invalid_index()


def invalid_index() -> CorruptError:
    return CorruptError(f"{RANK_INDEX} does not describe its folder; get all files again")


def checked_tree(root: object, *, has_real_keys: bool = False) -> dict[object, Tree]:
    """Return a tree of dicts, lists and names, in which no container and no name occurs twice.

    So every walk of it takes time in proportion to its size. Only a layout has real keys, which
    may be of any type.
    """
    pending: list[tuple[object, int]] = [(root, 1)]
    seen: set[int | str] = set()
    while pending:
        node, depth = pending.pop()
        identity = node if type(node) is str else id(node)
        if identity in seen or not isinstance(node, dict if depth == 1 else (str, dict, list)):
            raise invalid_index()
        seen.add(identity)
        if depth > _MAX_DEPTH:
            raise LimitError(f"a flattened state may nest only {_MAX_DEPTH} deep; flatten it more")
        spend(OBJECT_COST // 8 * depth)  # for its path
        if isinstance(node, dict) and not (has_real_keys or set(map(type, node)) <= {str, int}):
            raise invalid_index()
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            pending += ((child, depth + 1) for child in children)
    return cast("dict[object, Tree]", root)


def paths_in(node: Tree, path: tuple[object, ...] = ()) -> Iterator[tuple[str, tuple[object, ...]]]:
    """Yield each name in a checked tree, with the keys and positions that lead to it."""
    if isinstance(node, str):
        yield node, path
        return
    for step, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from paths_in(child, (*path, step))


def _files(
    names: list[object], sizes: Sequence[int | None], digests: Sequence[bytes | None]
) -> list[RankFile]:
    plain = [name for name in names if type(name) is str and len(name) < 256]
    if not 0 < len(names) == len(set(filter(RANK_FILE.fullmatch, plain))):
        raise CorruptError(f"{RANK_INDEX} names a file that is no rank's; it is not followed")
    if not len(names) == len(sizes) == len(digests):
        raise invalid_index()
    return list(map(RankFile, plain, sizes, digests))


def _flat_state(index: Mapping[object, object], rank_count: int, limits: Limits) -> FlatState:
    match index.get("tree"), index.get("layout"), index.get("tensors"), index.get("values"):
        case tree, bytes() | None as layout, dict(described), dict(values):
            pass
        case _:
            raise invalid_index()
    if any(type(message) is not bytes for message in values.values()):
        raise invalid_index()
    # A message can name one long run of bytes many times, and each mention is parsed.
    spend(sum(map(len, values.values())) * OBJECT_COST)
    tensors = {name: _tensor(found, rank_count) for name, found in described.items()}
    if (elements := sum(math.prod(t.shape) for t in tensors.values())) > limits.max_bytes:
        raise exceeded(limits, "max_bytes", elements)
    root = checked_tree(tree)
    if not all(name in tensors or name in values for name, _ in paths_in(root)):
        raise invalid_index()
    return FlatState(root, layout, tensors, values)


def _tensor(described: object, rank_count: int) -> StoredTensor:
    match described:
        case [str(dtype), list(shape), bytes(rows)] if is_shape(shape):
            axes = len(shape)
        case _:
            raise invalid_index()
    spend(len(rows) * OBJECT_COST // 8)
    if len(rows) % (8 + 16 * axes):
        raise invalid_index()
    table = np.frombuffer(rows, "<i8").reshape(-1, 1 + 2 * axes)
    ranks, offsets, sizes = table[:, 0], table[:, 1 : 1 + axes], table[:, 1 + axes :]
    # An empty box may start past the end, as the shards of the last ranks do.
    is_outside = (sizes > np.array(shape, "<i8") - offsets).any(1) & sizes.all(1)
    if (table < 0).any() or (ranks >= rank_count).any() or is_outside.any():
        raise invalid_index()
    return StoredTensor(dtype, tuple(shape), rows)
