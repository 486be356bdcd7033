"""Choosing each array's encoding: the smallest of those that the options allow."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorpost.arrays.casting import CastLeaf, is_float
from tensorpost.arrays.deferred import ProducedLeaf
from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteReader, MemoryReader
from tensorpost.buffers.collector import BRIEF, pause, resume
from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.buffers.threads import map_threads
from tensorpost.encodings import ENCODINGS
from tensorpost.encodings.blockwise import Block, Blockwise, Candidate
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.pairing import LiveArray, pair_arrays
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.registry.registry import Registry
from tensorpost.transfer.log import log
from tensorpost.wire.encodings import BLOCK_SIZE, Encoding, block_size_for, blocks_of
from tensorpost.wire.packing import pack

Stored = tuple[ByteReader, Encoding]

_BATCH = 64 << 20
_SMALL_BATCH = 128  # arrays
_NOTHING = MemoryReader(b"")


class KnownBases(dict[int, ByteReader]):
    """As `base=`, the bases of the leaves by their indices, from a caller that has paired them."""


def is_brief(flat: Flattened) -> bool:
    """Whether the leaves are all at hand, and so small that reading them is soon over."""
    size = 0
    for leaf in flat.leaves:
        if isinstance(leaf, ProducedLeaf) or leaf.spec.kind == "buffer":
            return False
        size += leaf.size
    return size < BRIEF


def shrink(flat: Flattened, indices: Sequence[int], config: EncodeConfig) -> dict[int, Stored]:
    """Return the bytes and the encoding of each of these leaves that gains from one."""
    is_paused = is_brief(flat) and pause(len(indices))
    try:
        return _shrunk(flat, indices, config)
    finally:
        resume(is_paused)


def _shrunk(flat: Flattened, indices: Sequence[int], config: EncodeConfig) -> dict[int, Stored]:
    encodings = [encoding for encoding in ENCODINGS if encoding.is_asked_for(config)]
    bases = {} if config.base is None else _find_bases(flat, config.base, config.registry)
    arrays = {}
    for index in indices:
        leaf = flat.leaves[index]
        if leaf.size and leaf.spec.itemsize <= BLOCK_SIZE:
            arrays[index] = Candidate(leaf.spec, leaf, bases.get(index), index in flat.exact)
    for batch in _batches(list(arrays.values())):
        for encoding in encodings:
            _try(encoding, batch, config)
    return {index: array.stored for index, array in arrays.items() if array.stored is not None}


def _find_bases(flat: Flattened, base: object, registry: Registry) -> Mapping[int, ByteReader]:
    """Return, by the index of each leaf, the array or the tile that `base` has at its path."""
    if isinstance(base, KnownBases):
        return base
    readers: dict[int, ByteReader] = {}
    tried, any_found = set(), False
    for pair in pair_arrays(flat.outline(), base, registry, "base"):
        sent, own = pair.sent, pair.own
        if sent is None:
            continue
        any_found |= type(own) is LiveArray
        is_whole = sent.entry is not None
        for index, box in (
            [(sent.index, sent.box)] if is_whole else [(p.index, p.box) for p in sent.pieces]
        ):
            if index in tried:  # a tied array goes by the first of its paths
                continue
            tried.add(index)
            if type(own) is LiveArray and own.shape == sent.shape:
                reader = _as_base(own.part(box), flat.leaves[index])
                if reader is not None:
                    readers[index] = reader
    if tried and not any_found:
        log().warning("base= has no array at any path of the value, so all are sent whole")
    return readers


def _as_base(old: Leaf | None, new: Leaf) -> ByteReader | None:
    if old is None:
        return None
    if old.spec.dtype != new.spec.dtype:
        if not (isinstance(new, CastLeaf) and is_float(old.spec.dtype)):
            return None
        old = CastLeaf(old, new.spec.dtype)  # the receiver has it as `dtype=` made it
    return old if old.spec.order == new.spec.order else old.in_order(new.spec.order)


def _batches(arrays: list[Candidate]) -> Iterator[list[Candidate]]:
    """A batch is enough to keep threads busy, and small enough to bound the work in progress."""
    start = size = 0
    for position, array in enumerate(arrays, 1):
        size += array.spec.nbytes
        if size >= _BATCH or position == len(arrays):
            yield arrays[start:position]
            start, size = position, 0


def _try(encoding: type[Blockwise], arrays: list[Candidate], config: EncodeConfig) -> None:
    """Encode the arrays that the encoding takes, and keep each result that is the smallest yet."""
    small: list[Candidate] = []
    large: list[Candidate] = []
    for array in arrays:
        if encoding.takes(array):
            (small if array.spec.nbytes < SMALL else large).append(array)
    # For small arrays, threads would only wait for each other's turn at the interpreter.
    for start in range(0, len(small), _SMALL_BATCH):
        batch = small[start : start + _SMALL_BATCH]
        for array, block in zip(batch, encoding.encode_small(batch, config), strict=True):
            _keep(encoding, array, [block], config)
    if large:
        _try_on_threads(encoding, large, config)


def _try_on_threads(
    encoding: type[Blockwise], arrays: list[Candidate], config: EncodeConfig
) -> None:
    spans = [blocks_of(array.spec.nbytes, block_size_for(array.spec)) for array in arrays]
    work = [(array, *span) for array, own in zip(arrays, spans, strict=True) for span in own]
    # Coding is several times the work of copying, so threads pay off sooner.
    effort = 4 * sum(array.spec.nbytes for array in arrays)
    blocks = iter(map_threads(lambda item: encoding.encode_block(*item, config), work, effort))
    for array, own in zip(arrays, spans, strict=True):
        _keep(encoding, array, [next(blocks) for _ in own], config)


def _keep(
    encoding: type[Blockwise], array: Candidate, blocks: list[Block], config: EncodeConfig
) -> None:
    spec, digests = array.spec, []
    sizes: list[int] = []
    step = block_size_for(spec)
    for stored, block_digests in blocks:
        sizes.append(min(step, spec.nbytes - step * len(sizes)) if stored is None else len(stored))
        digests.append(block_digests)
    size = sum(sizes)
    if size >= array.cost:
        return
    described = encoding.describe(spec, tuple(sizes), b"".join(digests), config)
    cost = size + len(pack(described.to_wire()))
    if cost < array.cost:
        pieces: list[Bytes] = []
        for number, (stored, _) in enumerate(blocks):
            pieces.append(
                array.data.view(number * step, sizes[number]) if stored is None else stored
            )
        array.stored = MemoryReader(b"".join(pieces)) if size else _NOTHING, described
        array.cost = cost
