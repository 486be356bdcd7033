"""`digest`: a hash of what a value holds, whatever its layout in memory.

It is a tree of SHA-256 hashes over the value's outline. Each node hashes a tag and its parts, each
part with its length, so that two different values never feed the hash the same bytes.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.arrays.state_dicts import as_state_dict
from tensorpost.buffers.access import ByteReader
from tensorpost.buffers.memory import Bytes
from tensorpost.buffers.threads import map_threads
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.engine.writing.forwarding import settle_lazies
from tensorpost.engine.writing.layout import located
from tensorpost.registry.registry import Registry
from tensorpost.wire.boxes import whole
from tensorpost.wire.encodings import BLOCK_SIZE, blocks_of
from tensorpost.wire.outline import ArrayNode, TypedNode
from tensorpost.wire.packing import pack
from tensorpost.wire.paths import NODES

T = TypeVar("T")
_Asking = Generator[Any, Any, T]  # it yields nodes, and is sent their hashes


def digest(
    obj: Any, *, dtype: Any = None, registry: Registry | None = None, allow_pickle: bool = False
) -> str:
    """A collision-resistant digest of a value or a module, as 64 hexadecimal digits.

    An array counts by its dtype, shape and bits. Its library, layout, device, ties and
    `requires_grad` do not count, nor does the order of a dict's keys. A module counts as its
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
    options = {"dtype": dtype, "registry": registry, "allow_pickle": allow_pickle, "shared": True}
    flat = flatten_state(obj, EncodeConfig.of(options), for_digest=True)
    try:
        readers = [leaf.in_order(None) for leaf in flat.leaves]
        contents = hash_blocks(readers, lambda data: hashlib.sha256(data).digest())
    except UnreadableError as error:
        raise located(flat, error) from error.__cause__
    return _Hasher(contents).hash(flat.outline()).hex()


def flatten_state(value: object, config: EncodeConfig, for_digest: bool = False) -> Flattened:
    """`flatten`, with modules as their state dicts and with `Lazy` values fetched."""
    flat = flatten(value, config, as_state_dict, for_digest=for_digest)
    return flat.with_leaves(settle_lazies(flat.leaves, None, False)[0])


def hash_blocks(readers: Sequence[ByteReader], hasher: Callable[[Bytes], bytes]) -> list[bytes]:
    """For each reader, the hash of the joined hashes of its blocks, which threads can share."""
    blocks = [(i, *block) for i, r in enumerate(readers) for block in blocks_of(r.size, BLOCK_SIZE)]
    nbytes = sum(reader.size for reader in readers)
    found = map_threads(lambda b: hasher(readers[b[0]].view(b[1], b[2])), blocks, nbytes)
    parts: list[list[bytes]] = [[] for _ in readers]
    for block, part in zip(blocks, found, strict=True):
        parts[block[0]].append(part)
    return [hasher(b"".join(part)) for part in parts]


def _joined(tag: str, *parts: bytes) -> bytes:
    framed = [len(part).to_bytes(8, "little") + part for part in (tag.encode(), *parts)]
    return hashlib.sha256(b"".join(framed)).digest()


class _Hasher:
    """Hashes each node once. One that a cycle leads back to is given a label, which both name."""

    def __init__(self, contents: list[bytes]) -> None:
        self._contents = contents
        self._hashes: dict[int, bytes | None] = {}  # None while a node is being hashed
        self._labels: dict[int, bytes] = {}

    def hash(self, root: Any) -> bytes:
        """With a stack of its own: shared nodes can form a chain of any length."""
        stack = [self._visit(root)]
        found: bytes | None = None
        while stack:
            try:
                stack.append(self._visit(stack[-1].send(found)))
                found = None
            except StopIteration as stop:
                stack.pop()
                found = stop.value
        assert found is not None
        return found

    def _visit(self, node: Any) -> _Asking[bytes]:
        if type(node) not in NODES:
            return _joined(type(node).__name__, _atom(node))
        if id(node) in self._hashes:
            return self._hashes[id(node)] or _joined(
                "cycle", self._labels.setdefault(id(node), b"%d" % len(self._labels))
            )
        self._hashes[id(node)] = None
        tag, parts = yield from self._parts(node)
        found = _joined(tag, *parts)
        if id(node) in self._labels:
            found = _joined("label", self._labels[id(node)], found)
        self._hashes[id(node)] = found
        return found

    def _parts(self, node: Any) -> _Asking[tuple[str, list[bytes]]]:
        if type(node) is ArrayNode:
            box = None if node.box == whole(node.shape) else node.box
            spec = pack((node.spec.dtype, node.shape, box))
            tag = "array" if node.spec.is_array else node.spec.kind + " entry"
            return tag, [spec, *(self._contents[piece.index] for piece in node.pieces)]
        if type(node) is TypedNode:
            match node.name, node.children:
                case "collections.OrderedDict", [dict(items), extra] if _is_bookkeeping(extra):
                    return (yield from self._parts(items))
                case "builtins.set" | "builtins.frozenset", [members]:
                    return node.name, sorted((yield from _hashes_of(members)))
                case "numpy.ndarray", [{"fortran": True} as data]:
                    _put_in_c_order(data)
            head = pack((node.name, node.kind.version, len(node.arguments)))
            return "typed", [head, *(yield from _hashes_of((*node.arguments, *node.children)))]
        if type(node) is dict:
            # Values are visited in the order of their keys' hashes, so labels are too.
            keys = yield from _hashes_of(node)
            pairs = sorted(zip(keys, node.values(), strict=True), key=lambda pair: pair[0])
            values = yield from _hashes_of(value for _, value in pairs)
            return "dict", sorted(pair[0] + item for pair, item in zip(pairs, values, strict=True))
        return type(node).__name__, (yield from _hashes_of(node))


def _hashes_of(nodes: Iterable[Any]) -> _Asking[list[bytes]]:
    hashes = []
    for node in nodes:
        hashes.append((yield node))
    return hashes


def _put_in_c_order(data: dict[str, Any]) -> None:
    """An array of objects or strings lists its items as they lie. One of records lists fields."""
    if type(data["dtype"].children[0]) is not tuple:
        flat = data["flat"]
        positions = np.arange(len(flat)).reshape(data["shape"], order="F")
        data.update(fortran=False, flat=[flat[at] for at in positions.flat])


def _is_bookkeeping(extra: Any) -> bool:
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
