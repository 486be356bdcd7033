"""From a value and the options of `encode` to a layout: which leaves go in which body, and how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.buffers.buffer import Buffer
from tensorpost.engine.writing.flatten import Flattened, flatten, registry_of
from tensorpost.engine.writing.forwarding import Forward, LazyLeaf, settle_lazies
from tensorpost.engine.writing.layout import (
    ALIGNED_FROM,
    Layout,
    lay_out,
    located,
    new_ref,
    referenced_body,
)
from tensorpost.engine.writing.shrink import Stored, find_bases, shrink
from tensorpost.errors import UsageError, show_type
from tensorpost.options import EncodeOptions
from tensorpost.transfer.provider import Provider, TensorBody
from tensorpost.transfer.source import Source
from tensorpost.wire.encodings import word_width
from tensorpost.wire.table import ALIGNMENT, EMPTY_TABLE, ON_DEVICE, BodyInfo, Table


def prepare(value: Any, options: EncodeOptions) -> tuple[Layout, dict[str, Buffer]]:
    """The layout, and the bodies to offer to the provider once the message is complete."""
    return prepare_flat(flatten(value, options), options)


def prepare_flat(flat: Flattened, options: EncodeOptions) -> tuple[Layout, dict[str, Buffer]]:
    provider = _provider_of(options)
    if not flat.leaves and options["base"] is None:
        table = Table(flat.types, [], []) if flat.types else EMPTY_TABLE
        return Layout(flat, table, [], options["key"]), {}
    device = None if provider is None else provider.tensor_device
    shrinks = options["compress"] or options["base"] is not None or options["quantize"]
    local: Sequence[int] = range(len(flat.leaves))
    forwards: list[Forward] = []
    if LazyLeaf in map(type, flat.leaves):
        fetches = options["snapshot"] or shrinks or device is not None
        forwarder = None if fetches else provider
        leaves, forwards = settle_lazies(flat.leaves, forwarder, options["key"] is not None)
        flat = flat.with_leaves(leaves)
        local = [index for index in local if type(leaves[index]) is not LazyLeaf]
    stored = _shrunk(flat, options) if shrinks else {}
    groups: list[tuple[str | None, Sequence[int]]] = [(None, local)]
    tensors: dict[int, Any] = {}
    if provider is not None:
        if device is not None and options["key"] is None:
            tensors = _on_device(flat, stored, device, options["snapshot"])
            local = [index for index in local if index not in tensors]
        inline = _smallest(flat, stored, local, options["inline_limit"])
        groups = [(None, sorted(inline)), (new_ref(), [i for i in local if i not in inline])]
    viewed = provider is None or getattr(type(provider), "view", Source.view) is not Source.view
    groups = [(ref, _ordered(flat, stored, at, ref is None or viewed)) for ref, at in groups if at]
    if tensors:
        groups.append((new_ref(), list(tensors)))
    layout = lay_out(flat, groups, stored, options["chunk_size"], options["key"], forwards)
    offers: dict[str, Buffer] = {}
    if provider is not None:
        for position, info in enumerate(layout.table.bodies):
            if position >= len(groups):
                offers[str(info.ref)] = forwards[position - len(groups)].body
            elif tensors and position == len(groups) - 1:
                layout.table.bodies[position] = BodyInfo(
                    info.ref, info.size, info.chunk_size, ON_DEVICE, b""
                )
                offers[str(info.ref)] = TensorBody(list(tensors.values()))
            elif info.ref is not None:
                offers[info.ref] = referenced_body(layout, position, options["snapshot"])
    return layout, offers


def _provider_of(options: EncodeOptions) -> Provider | None:
    provider = options["provider"]
    if provider is None:
        if options["receivers"] is not None:
            raise UsageError("receivers= counts downloads from a provider; pass provider= too")
    elif not isinstance(provider, Provider):
        raise UsageError(f"provider must be a Provider, not a {show_type(type(provider))}")
    return provider


def _shrunk(flat: Flattened, options: EncodeOptions) -> dict[int, Stored]:
    base = options["base"]
    bases = {} if base is None else find_bases(flat, base, registry_of(options))
    try:
        return shrink(
            dict(enumerate(flat.leaves)),
            bases,
            options["compress"],
            options["quantize"],
            flat.exact,
        )
    except UnreadableError as error:
        raise located(flat, error) from error.__cause__


def _on_device(
    flat: Flattened, stored: Mapping[int, Stored], device: Any, snapshot: bool
) -> dict[int, Any]:
    """By index, the bytes of the leaves that can leave `device` as they are."""
    from tensorpost.arrays.device_memory import leaf_bytes  # it needs torch

    found = ((i, leaf_bytes(leaf, device)) for i, leaf in enumerate(flat.leaves) if i not in stored)
    return {i: data.clone() if snapshot else data for i, data in found if data is not None}


def _stored_size(flat: Flattened, stored: Mapping[int, Stored], index: int) -> int:
    part = stored[index][0] if index in stored else flat.leaves[index]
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
    """The leaves as the tree met them, unless that parts like tiles or misaligns a large array."""
    if flat.tile_order:
        return _sorted_by(indices, [flat.tile_order.get(flat.leaves[i].key, ()) for i in indices])
    offset = 0
    for index in indices if aligned else ():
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


def _sorted_by(indices: Sequence[int], keys: list[Any]) -> list[int]:
    return [index for _, index in sorted(zip(keys, indices, strict=True))]
