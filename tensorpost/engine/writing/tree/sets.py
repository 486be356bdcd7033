"""The order of a set's members. Their hashes differ between processes, so they are sorted."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tensorpost.arrays.deferred import ProducedLeaf
from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.body import CHUNK_SIZE, JoinedBody, chunk_digests
from tensorpost.buffers.cursor import fits_word, packed_numbers
from tensorpost.buffers.digests import XXH3
from tensorpost.engine.writing.tree.equality import is_large
from tensorpost.wire.tree_writer import TreeWriter

_FEW, _MANY = 8, 256

# The start of a member's tree, its type names and its leaves, given the member and its depth.
Sketcher = Callable[[object, int], tuple[bytes, list[tuple[str, int]], list[Leaf]]]


def add_sorted(members: list[Any], value: Any) -> bool:
    """Append a set's members in their order, if all are text or all are small ints.

    Return False otherwise, in which case the list is of no more use.
    """
    start = len(members)
    if type(value) is set:
        mutable = value
        for member in mutable:  # compiled, this needs no iterator
            members.append(member)
    else:
        members += value
    stop = len(members)
    are_texts = stop > start and type(members[start]) is str
    for position in range(start, stop):
        member = members[position]
        if not (type(member) is str if are_texts else type(member) is int and fits_word(member)):
            return False
        # A few members are sorted as they are checked, by insertion.
        at = position
        while stop - start <= _FEW and at > start and member < members[at - 1]:
            members[at], members[at - 1] = members[at - 1], member
            at -= 1
    if stop - start > _FEW:
        members[start:] = _sorted(members[start:], are_texts)
    return True


def _sorted(members: list[Any], are_texts: bool) -> list[object]:
    if len(members) < _MANY:
        return sorted(members)
    if are_texts:
        return _by_hashes(members, [text.encode("utf-8", "surrogatepass") for text in members])
    packed = packed_numbers(members)
    assert packed is not None
    in_order: list[object] = np.sort(np.frombuffer(packed, chr(packed[0]), offset=1)).tolist()
    return in_order


def _by_hashes(members: list[object], keys: list[bytes]) -> list[object]:
    """Sorting many members by a stable hash of their keys is far quicker than comparing those."""
    hashes = np.array([xxh3_64_intdigest(key) for key in keys], np.uint64)
    if (np.diff(np.sort(hashes)) == 0).any():
        return _by_keys(members, keys)
    return [members[at] for at in hashes.argsort().tolist()]


def _by_keys(members: list[object], keys: Sequence[Any]) -> list[object]:
    return [members[at] for at in sorted(range(len(members)), key=keys.__getitem__)]


class SetOrders:
    """Sorts other members by their encodings. One object serves a walk and all that it starts."""

    def __init__(self) -> None:
        self._orders: dict[int, tuple[object, list[object]]] = {}
        self._contents: dict[Hashable, tuple[Leaf, bytes]] = {}

    def sorted(
        self, value: Iterable[object], depth: int, sketch: Sketcher, again: bool
    ) -> list[object]:
        """The members. An order that is known, or is being worked out, is used unless `again`."""
        if id(value) in self._orders and not again:
            return self._orders[id(value)][1]
        members = list(value)
        self._orders[id(value)] = value, members
        if len(members) > 1:
            writer = TreeWriter()
            keys = [self._key(member, depth, sketch, writer) for member in members]
            trees = [key[0] for key in keys if len(key) == 1]
            is_hashed = len(trees) == len(keys) >= _MANY
            members = _by_hashes(members, trees) if is_hashed else _by_keys(members, keys)
            self._orders[id(value)] = value, members
        return members

    def _key(
        self, member: object, depth: int, sketch: Sketcher, writer: TreeWriter
    ) -> tuple[bytes] | tuple[bytes, object, object]:
        writer.truncate(0)
        is_small = type(member) is not tuple or not is_large(member)
        if is_small and writer.plain(member):
            return (writer.since(0),)
        tree, types, leaves = sketch(member, depth)
        return tree, types, [(leaf.spec.packed, self._content(leaf)) for leaf in leaves]

    def _content(self, leaf: Leaf) -> bytes:
        if isinstance(leaf, ProducedLeaf):  # reading it would download or compute it
            return b""
        key = id(leaf.value) if leaf.key is None else leaf.key
        if key not in self._contents:
            self._contents[key] = leaf, chunk_digests(JoinedBody([leaf]), CHUNK_SIZE, XXH3)
        return self._contents[key][1]
