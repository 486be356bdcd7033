"""`Lazy`s in a value that is being encoded: passed on by reference, or else fetched."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorpost.arrays.lazy import PendingArray
from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.buffers.digests import BLAKE3, DIGEST_SIZES
from tensorpost.transfer.lease import Hold
from tensorpost.transfer.provider import Provider
from tensorpost.transfer.relay import ForwardedBody
from tensorpost.wire.table import BodyInfo, Entry


class LazyLeaf(Leaf):
    """A lazy array that the encoder has met. It has no bytes."""

    __slots__ = ()
    value: list[PendingArray]  # every mention of one entry

    def __init__(self, lazy: PendingArray) -> None:
        self.spec, self.size, self.value = lazy.spec, lazy.spec.nbytes, [lazy]
        self.key = ("lazy", lazy.identity) if lazy.spec.is_array else None
        self.flags = lazy.node.flags if lazy.spec.kind == lazy.node.spec.kind else 0


@dataclass(frozen=True, slots=True)
class Forward:
    """Someone else's body, and its entries by their indices in the new message."""

    info: BodyInfo
    body: ForwardedBody
    entries: dict[int, Entry]


def settle_lazies(
    leaves: list[Leaf], provider: Provider | None, signed: bool
) -> tuple[list[Leaf], list[Forward]]:
    """What `provider` can forward, and `leaves` with real arrays in place of the other lazies."""
    forwarded: dict[BodyInfo, dict[int, LazyLeaf]] = {}
    fetched: dict[Any, dict[int, LazyLeaf]] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, LazyLeaf):
            origin, piece = leaf.value[0].origin, leaf.value[0].node.pieces[0]
            info = piece.message.table.bodies[piece.entry.body]
            is_checked = info.algorithm in ((BLAKE3,) if signed else DIGEST_SIZES)
            if (
                provider is None
                or info.ref is None
                or origin.lease is None
                or piece.entry in origin.bases
                or not is_checked
            ):
                fetched.setdefault(origin, {})[index] = leaf
            else:
                forwarded.setdefault(info, {})[index] = leaf
    settled = list(leaves)
    for origin, group in fetched.items():
        received = origin.receive([leaf.value[0].node for leaf in group.values()])
        for index, leaf in group.items():
            node = leaf.value[0].node
            settled[index] = (
                received.leaf(node) if node.spec.is_array else BytesLeaf(received.value(node))
            )
    forwards = [_forward(*pair, provider) for pair in forwarded.items() if provider is not None]
    for group in fetched.values():
        for lazy in (lazy for leaf in group.values() for lazy in leaf.value):
            lazy.close()
    return settled, forwards


def _forward(info: BodyInfo, group: dict[int, LazyLeaf], provider: Provider) -> Forward:
    lazies = [lazy for leaf in group.values() for lazy in leaf.value]
    lease, timeout = lazies[0].origin.lease, lazies[0].origin.controls.timeout
    entries = {}
    for index, leaf in group.items():
        sent = leaf.value[0].node.pieces[0].entry
        entries[index] = Entry(leaf.spec, sent.body, sent.offset, sent.size, sent.encoding)
    # A hold of its own keeps the reference alive upstream even if the caller closes the Lazys.
    holds = [*(lazy.hold for lazy in lazies if lazy.hold), Hold(lease)]
    spill = provider.spill_policy
    body = ForwardedBody(info, entries.values(), lease.source, holds, spill, timeout)
    return Forward(info, body, entries)
