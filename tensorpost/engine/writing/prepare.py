"""From a flattened value to a layout: which leaves go in which body, and how they are stored.

`prepare_flat` chooses the bodies of a message. `prepare_bodies` takes those of a container.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorpost.arrays.leaves import Leaf, UnreadableError
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.digests import digest
from tensorpost.buffers.memory import SMALL
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.engine.writing.forwarding import Forward, LazyLeaf, settle_lazies
from tensorpost.engine.writing.hashing import hash_blocks
from tensorpost.engine.writing.layout import (
    ALIGNED_FROM,
    Layout,
    lay_out,
    located,
    new_ref,
    referenced_body,
)
from tensorpost.engine.writing.shrink import Stored, shrink
from tensorpost.errors import UsageError
from tensorpost.transfer.provider import Provider, TensorBody
from tensorpost.transfer.source import Source
from tensorpost.wire.encodings import COrder, word_width
from tensorpost.wire.table import ALIGNMENT, EMPTY_TABLE, ON_DEVICE, SHARD, BodyInfo, Table

if TYPE_CHECKING:
    from torch import Tensor

_ALWAYS_SUMMED = 64 << 20


def prepare_bodies(
    flat: Flattened, bodies: Sequence[tuple[str | None, Sequence[int]]], config: EncodeConfig
) -> Layout:
    """Lay out the leaves in the bodies that a container chose, unencoded and in C order."""
    stored = {
        index: (leaf.in_order(None), COrder())
        for index, leaf in enumerate(flat.leaves)
        if leaf.spec.order is not None
    }
    return lay_out(flat, bodies, stored, config.chunk_size, config.key)


def prepare_flat(flat: Flattened, config: EncodeConfig) -> Layout:
    """Lay out the leaves in the attached body and in those of the config's provider."""
    provider = config.provider
    if provider is None and config.receivers is not None:
        raise UsageError("receivers= counts downloads from a provider; pass provider= too")
    if not flat.leaves and config.base is None:
        table = Table(flat.types, [], []) if flat.types else EMPTY_TABLE
        return Layout(flat, table, [], config.key)
    device = None if provider is None else provider.tensor_device
    shrinks = config.shrinks
    local = list(range(len(flat.leaves)))
    forwards: list[Forward] = []
    if _has_lazies(flat.leaves):
        fetches = config.snapshot or shrinks or device is not None
        forwarder = None if fetches else provider
        leaves, forwards = settle_lazies(flat.leaves, forwarder, config.key is not None)
        flat = flat.with_leaves(leaves)
        local = [index for index in local if type(leaves[index]) is not LazyLeaf]
    if flat.views and config.quantize is None:  # rounding a parent would move a view's error bound
        local = [index for index in local if index not in flat.views]
    stored = _shrunk(flat, local, config) if shrinks else {}
    if provider is None:
        groups = [(None, _ordered(flat, stored, local, True))] if local else []
        return lay_out(flat, groups, stored, config.chunk_size, config.key)
    return _with_provider(flat, local, stored, forwards, config, provider)


def _with_provider(
    flat: Flattened,
    local: list[int],
    stored: Mapping[int, Stored],
    forwards: list[Forward],
    config: EncodeConfig,
    provider: Provider,
) -> Layout:
    """The bodies are, in order: the attached one, the host's, the device's, and forwarded ones."""
    on_host, tensors = local, {}
    if provider.tensor_device is not None and config.key is None:
        plain = [index for index in local if index not in stored]
        tensors = _on_device(flat, plain, provider.tensor_device, config.snapshot)
        on_host = [index for index in local if index not in tensors]
    inline = _smallest(flat, stored, on_host, config.inline_limit)
    groups: list[tuple[str | None, Sequence[int]]] = []
    if inline:
        groups.append((None, _ordered(flat, stored, sorted(inline), True)))
    if referenced := [index for index in on_host if index not in inline]:
        is_viewed = getattr(type(provider), "view", Source.view) is not Source.view
        groups.append((provider.new_ref(), _ordered(flat, stored, referenced, is_viewed)))
    if tensors:
        groups.append((new_ref(), list(tensors)))
    layout = lay_out(flat, groups, stored, config.chunk_size, config.key, forwards)
    offers: dict[str, Buffer] = {}
    for position, info in enumerate(layout.table.bodies):
        if position >= len(groups):
            offers[str(info.ref)] = forwards[position - len(groups)].body
        elif tensors and position == len(groups) - 1:
            on_device = BodyInfo(info.ref, info.size, info.chunk_size, ON_DEVICE, b"")
            layout.table.bodies[position] = on_device
            offers[str(info.ref)] = TensorBody(list(tensors.values()))
        elif info.ref is not None:
            offers[info.ref] = referenced_body(layout, position, config.snapshot)
    if offers and (
        summed := local if (SHARD, 1) in flat.types else _cheap_to_sum(flat, referenced)
    ):
        layout.table.sums = _sums(layout, summed)
    layout.offers = offers or None
    return layout


def _has_lazies(leaves: list[Leaf]) -> bool:
    for leaf in leaves:  # noqa: SIM110 - a generator is several times slower once compiled
        if type(leaf) is LazyLeaf:
            return True
    return False


def _cheap_to_sum(flat: Flattened, indices: list[int]) -> list[int]:
    """A message with no shard may be a rank's too, but that is not worth much of a second pass."""
    arrays = [i for i in indices if flat.leaves[i].size >= SMALL and flat.leaves[i].address()]
    return arrays if sum([flat.leaves[index].size for index in arrays]) <= _ALWAYS_SUMMED else []


def _sums(layout: Layout, indices: Sequence[int]) -> bytes:
    """Return a checksum for each leaf, by which a receiver compares replicas with no download."""
    leaves = layout.flat.leaves
    try:
        found = dict(zip(indices, hash_blocks([leaves[i] for i in indices], digest), strict=True))
    except UnreadableError as error:
        raise layout.located(error) from error.__cause__
    return b"".join([found.get(index, bytes(8)) for index in range(len(leaves))])


def _shrunk(flat: Flattened, indices: Sequence[int], config: EncodeConfig) -> dict[int, Stored]:
    try:
        return shrink(flat, indices, config)
    except UnreadableError as error:
        raise located(flat, error) from error.__cause__


def _on_device(
    flat: Flattened, indices: Sequence[int], device: object, snapshot: bool
) -> dict[int, Tensor]:
    """Return, by index, the bytes of the leaves that can leave `device` as they are."""
    from tensorpost.arrays.device_memory import leaf_bytes  # it needs torch

    found = ((index, leaf_bytes(flat.leaves[index], device)) for index in indices)
    return {i: data.clone() if snapshot else data for i, data in found if data is not None}


def _stored_size(flat: Flattened, stored: Mapping[int, Stored], index: int) -> int:
    part = stored[index][0] if stored and index in stored else flat.leaves[index]
    return part.size


def _smallest(
    flat: Flattened, stored: Mapping[int, Stored], indices: Sequence[int], room: int
) -> set[int]:
    chosen = set()
    for size, index in sorted((_stored_size(flat, stored, index), index) for index in indices):
        room -= size
        if room < 0:
            break
        chosen.add(index)
    return chosen


def _ordered(
    flat: Flattened, stored: Mapping[int, Stored], indices: Sequence[int], aligned: bool
) -> Sequence[int]:
    """Return the leaves as the tree met them, unless that parts like tiles or misaligns a large
    array.
    """
    if flat.tile_order:
        return _sorted_by(indices, [flat.tile_order.get(flat.leaves[i].key, ()) for i in indices])
    if not aligned:
        return indices
    offset = 0
    for index in indices:
        size = _stored_size(flat, stored, index)
        if (
            size >= ALIGNED_FROM
            and index not in stored
            and offset % word_width(flat.leaves[index].spec)
        ):
            sizes = [_stored_size(flat, stored, i) for i in indices]
            return _sorted_by(indices, [-min(ALIGNMENT, n & -n) for n in sizes])
        offset += size
    return indices


def _sorted_by(indices: Sequence[int], keys: Sequence[Any]) -> list[int]:
    return [index for _, index in sorted(zip(keys, indices, strict=True))]
