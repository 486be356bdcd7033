"""`digest`: a hash of what a value holds, whatever its layout in memory.

It is a tree of SHA-256 hashes over the value's outline. Each node hashes a tag and its parts, each
part with its length, so that two different values never feed the hash the same bytes.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.arrays.state_dicts import as_state_dict
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.cursor import Output
from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.buffers.threads import map_threads
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.engine.writing.forwarding import settle_lazies
from tensorpost.engine.writing.layout import located
from tensorpost.registry.registry import Registry
from tensorpost.wire.boxes import whole
from tensorpost.wire.encodings import BLOCK_SIZE, blocks_of
from tensorpost.wire.nodes import NODES, ArrayNode, Node, TypedNode
from tensorpost.wire.packing import pack
from tensorpost.wire.specs import ArraySpec

T = TypeVar("T")
_Asking = Generator[Node, Any, T]  # it yields nodes, and is sent their hashes
_new_sha256 = hashlib.sha256


def digest(
    obj: object,
    *,
    dtype: object = None,
    registry: Registry | None = None,
    allow_pickle: bool = False,
) -> str:
    """A collision-resistant digest of a value or a module, as 64 hexadecimal digits.

    An array counts by its dtype, shape and bits. Its library, layout, device, ties, attributes
    and `requires_grad` do not count, nor does the order of a dict's keys. A module counts as its
    state dict, and an `OrderedDict` as a dict.

    Example: `assert digest(worker) == digest(trainer)`

    Args:
        obj: A torch module, or any value that `encode` takes. It may hold modules.
        dtype: Take arrays of floats as they would be in this dtype, as `encode` does.
        registry: The `Registry` of the types that it may hold. By default, the global one.
        allow_pickle: Take what is not registered by its pickle, which may vary between runs.

    Raises:
        EncodeError: a part of `obj` cannot be encoded. The error gives its path.
    """
    options = {"dtype": dtype, "registry": registry, "allow_pickle": allow_pickle}
    flat = flatten_state(obj, EncodeConfig.of(options), for_digest=True)
    try:
        readers = [leaf.in_order(None) for leaf in flat.leaves]
        contents = hash_blocks(readers, _sha256)
    except UnreadableError as error:
        raise located(flat, error) from error.__cause__
    return _Hasher(contents).hash(flat.outline()).hex()


def flatten_state(value: object, config: EncodeConfig, for_digest: bool = False) -> Flattened:
    """`flatten`, with modules as their state dicts and with `Lazy` values fetched."""
    flat = flatten(value, config, as_state_dict, for_digest=for_digest)
    return flat.with_leaves(settle_lazies(flat.leaves, None, False)[0])


def hash_blocks(readers: Sequence[ByteReader], hasher: Callable[[Bytes], bytes]) -> list[bytes]:
    """For each reader, the hash of the joined hashes of its blocks, which threads can share."""
    parts: list[list[bytes]] = []
    blocks, nbytes = [], 0
    for reader in readers:
        if 0 < reader.size < SMALL:  # a hash of so few bytes keeps the GIL, so no thread can help
            parts.append([hasher(reader.view(0, reader.size))])
        else:
            blocks += [(reader, len(parts), *at) for at in blocks_of(reader.size, BLOCK_SIZE)]
            nbytes += reader.size
            parts.append([])
    found = map_threads(partial(_hash_block, hasher), blocks, nbytes)
    for block, part in zip(blocks, found, strict=True):
        parts[block[1]].append(part)
    return [hasher(b"".join(hashes)) for hashes in parts]


def _hash_block(hasher: Callable[[Bytes], bytes], block: tuple[ByteReader, int, int, int]) -> bytes:
    return hasher(block[0].view(block[2], block[3]))


def _sha256(data: Bytes) -> bytes:
    return _new_sha256(data).digest()


class _Hasher(Output):
    """Hashes each node once. One that a cycle leads back to is given a label, which both name."""

    __slots__ = ("_contents", "_forms", "_hashes", "_labels")

    def __init__(self, contents: list[bytes]) -> None:
        self._contents = contents
        self._forms: dict[ArraySpec, bytes] = {}
        self._hashes: dict[int, bytes | None] = {}  # None while a node is being hashed
        self._labels: dict[int, bytes] = {}

    def hash(self, root: Node) -> bytes:
        """With a stack of its own: nodes can nest to any depth."""
        stack: list[_Asking[Any]] = [self._hashes_of([root])]
        found = None
        while True:
            try:
                stack.append(self._visit(stack[-1].send(found)))
                found = None
            except StopIteration as stop:
                stack.pop()
                found = stop.value
                if not stack:
                    only: bytes = found[0]
                    return only

    def _joined(self, tag: str, parts: list[bytes]) -> bytes:
        self.truncate(0)
        self.put_little(self.text_size(tag), 8)
        self.put_text(tag)
        for part in parts:
            self.put_little(len(part), 8)
            self.put_bytes(part)
        return _sha256(self.since(0))

    def _hashes_of(self, nodes: list[Node]) -> _Asking[list[bytes]]:
        hashes = []
        for node in nodes:
            if type(node) is ArrayNode:
                hashes.append(self._array(node))
            elif type(node) in NODES:
                hashes.append((yield node))
            else:
                hashes.append(self._joined(type(node).__name__, [_atom(node)]))
        return hashes

    def _array(self, node: ArrayNode) -> bytes:
        spec = node.spec
        tag = "array" if spec.is_array else spec.kind + " entry"
        if node.entry is None:
            box = None if node.box == whole(node.shape) else node.box
            contents = [self._contents[piece.index] for piece in node.pieces]
            return self._joined(tag, [pack((spec.dtype, node.shape, box)), *contents])
        if spec not in self._forms:
            self._forms[spec] = pack((spec.dtype, spec.shape, None))
        return self._joined(tag, [self._forms[spec], self._contents[node.index]])

    def _visit(self, node: Node) -> _Asking[bytes]:
        key = id(node)
        if key in self._hashes:
            return self._hashes[key] or self._joined(
                "cycle", [self._labels.setdefault(key, b"%d" % len(self._labels))]
            )
        self._hashes[key] = None
        tag, parts = yield from self._parts(node)
        found = self._joined(tag, parts)
        if key in self._labels:
            found = self._joined("label", [self._labels[key], found])
        self._hashes[key] = found
        return found

    def _parts(self, node: Any) -> _Asking[tuple[str, list[bytes]]]:
        if type(node) is TypedNode:
            name, children = node.name, node.children
            first: Any = children[0] if children else None
            if name == "collections.OrderedDict" and children and _is_bookkeeping(children[1]):
                return (yield from self._parts(first))
            if name in ("builtins.set", "builtins.frozenset") and children:
                return name, sorted((yield from self._hashes_of(first)))
            if name == "numpy.ndarray" and children and first["fortran"]:
                _put_in_c_order(first)
            head = pack((name, node.kind.version, len(node.arguments)))
            return "typed", [head, *(yield from self._hashes_of([*node.arguments, *children]))]
        if type(node) is not dict:
            return type(node).__name__, (yield from self._hashes_of(list(node)))
        # Values are visited in the order of their keys' hashes, so labels are too.
        keys, items = (yield from self._hashes_of(list(node))), list(node.values())
        order = sorted(range(len(keys)), key=keys.__getitem__)
        values = yield from self._hashes_of([items[at] for at in order])
        return "dict", sorted([keys[at] + item for at, item in zip(order, values, strict=True)])


def _put_in_c_order(data: dict[str, Any]) -> None:
    """An array of objects or strings lists its items as they lie. One of records lists fields."""
    if type(data["dtype"].children[0]) is not tuple:
        flat = data["flat"]
        positions = np.arange(len(flat)).reshape(data["shape"], order="F")
        data.update(fortran=False, flat=[flat[at] for at in positions.flat])


def _is_bookkeeping(extra: Node) -> bool:
    """A state dict's `_metadata` holds the versions of its layers' classes."""
    return extra is None or (type(extra) is dict and list(extra) == ["_metadata"])


def _atom(value: Any) -> bytes:
    if type(value) is float:
        return struct.pack("<d", value)
    if type(value) is str:
        return value.encode(errors="surrogatepass")
    if type(value) is bytes:
        return value
    return b"" if value is None else b"%x" % value
