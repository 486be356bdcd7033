"""`Lazy`s in a value that is being encoded: passed on by reference, or else fetched."""

from __future__ import annotations

from dataclasses import replace

from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.buffers.digests import BLAKE3, DIGEST_SIZES
from tensorpost.codecs.libraries import library
from tensorpost.objects.lazy import EntryLazy, LazyLeaf, fetch_entries
from tensorpost.transfer.lease import Hold
from tensorpost.transfer.provider import Provider
from tensorpost.transfer.relay import ForwardedBody
from tensorpost.wire.specs import ARRAY_KINDS
from tensorpost.wire.table import BodyInfo, Entry
from tensorpost.wire.tree import PLAIN

Forward = tuple[BodyInfo, ForwardedBody, dict[int, Entry]]  # the entries by their new indices


def settle_lazies(leaves: list[Leaf], provider: Provider | None, signed: bool) -> list[Forward]:
    """Return what `provider` can forward. Other `Lazy`s in `leaves` give way to their values."""
    forwarded: dict[int, dict[int, LazyLeaf]] = {}
    fetched: dict[int, LazyLeaf] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, LazyLeaf):
            lazy = leaf.value[0]
            info = _body_of(lazy)
            if (
                provider is None
                or info.ref is None
                or lazy.index in lazy.arrival.bases
                or info.algorithm not in ((BLAKE3,) if signed else DIGEST_SIZES)
            ):
                fetched[position] = leaf
            else:
                forwarded.setdefault(id(info), {})[position] = leaf
    values = fetch_entries((leaf.value[0] for leaf in fetched.values()), None)
    for position, leaf in fetched.items():
        lazy = leaf.value[0]
        value = values[id(lazy.arrival)].get(lazy.index, PLAIN)
        is_array = leaf.spec.kind in ARRAY_KINDS
        leaves[position] = (
            library(leaf.spec.kind).leaf(value) if is_array else BytesLeaf(value, PLAIN)
        )
    forwards = [_forward(group, provider) for group in forwarded.values() if provider is not None]
    for leaf in fetched.values():
        for lazy in leaf.value:
            lazy.close()
    return forwards


def _body_of(lazy: EntryLazy) -> BodyInfo:
    return lazy.arrival.message.table.bodies[lazy.arrival.entries[lazy.index].body]


def _forward(group: dict[int, LazyLeaf], provider: Provider) -> Forward:
    lazies = [lazy for leaf in group.values() for lazy in leaf.value]
    arrival, lease, info = lazies[0].arrival, lazies[0].lease, _body_of(lazies[0])
    assert lease is not None
    entries = {
        p: replace(arrival.entries[leaf.value[0].index], spec=leaf.spec)
        for p, leaf in group.items()
    }
    # A hold of its own keeps the reference alive upstream even if the caller closes the Lazys.
    holds = [*(lazy.hold for lazy in lazies if lazy.hold), Hold(lease)]
    timeout = lazies[0].controls.timeout
    body = ForwardedBody(
        info, entries.values(), lease.source, holds, provider.spill_policy, timeout
    )
    return replace(info), body, entries
