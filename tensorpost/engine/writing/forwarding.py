"""`Lazy`s in a value that is being encoded: passed on by reference, or else fetched."""

from __future__ import annotations

from dataclasses import dataclass

from tensorpost.arrays.deferred import ProducedLeaf
from tensorpost.arrays.lazy import Origin, PendingArray
from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.buffers.digests import BLAKE3, DIGEST_SIZES
from tensorpost.transfer.lease import Hold
from tensorpost.transfer.provider import Provider
from tensorpost.transfer.relay import ForwardedBody
from tensorpost.wire.table import BodyInfo, Entry


class LazyLeaf(ProducedLeaf):
    """A lazy array in the value. Unless it is passed on by reference, its first read fetches it."""

    __slots__ = ()
    value: list[PendingArray]  # every mention of one entry

    def __init__(self, lazy: PendingArray) -> None:
        super().__init__(lazy.spec)
        self.value = [lazy]
        self.key = ("lazy", lazy.identity) if lazy.spec.is_array else None
        self.flags = lazy.node.flags if lazy.spec.kind == lazy.node.spec.kind else 0

    def _produce(self) -> Leaf:
        return _fetched([self])[0]

    def attributes(self) -> dict[str, object] | None:
        return self.value[0].attributes

    def close(self) -> None:
        for lazy in self.value:
            lazy.close()


def _fetched(leaves: list[LazyLeaf]) -> list[Leaf]:
    """Download lazy arrays of one origin together, and return the leaves of the real arrays."""
    nodes = [leaf.value[0].node for leaf in leaves]
    received = leaves[0].value[0].origin.receive(nodes)
    return [received.leaf(n) if n.spec.is_array else BytesLeaf(received.value(n)) for n in nodes]


@dataclass(frozen=True, slots=True)
class Forward:
    """Someone else's body, and its entries by their indices in the new message."""

    info: BodyInfo
    body: ForwardedBody
    entries: dict[int, Entry]


def settle_lazies(
    leaves: list[Leaf], provider: Provider | None, signed: bool
) -> tuple[list[Leaf], list[Forward]]:
    """Fetch the lazy arrays that `provider` cannot forward.

    Return `leaves` with real arrays in their places, and the bodies to forward for the rest.
    """
    forwarded: dict[BodyInfo, dict[int, LazyLeaf]] = {}
    fetched: dict[Origin, dict[int, LazyLeaf]] = {}
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, LazyLeaf):
            origin, piece = leaf.value[0].origin, leaf.value[0].node.pieces[0]
            info = piece.message.table.bodies[piece.entry.body]
            is_checked = info.algorithm in ((BLAKE3,) if signed else DIGEST_SIZES)
            if (
                provider is None
                or info.ref is None
                or leaf.value[0].node.only_piece() is None
                or piece.entry.view is not None
                or origin.lease is None
                or piece.entry in origin.bases
                or not is_checked
            ):
                fetched.setdefault(origin, {})[index] = leaf
            else:
                forwarded.setdefault(info, {})[index] = leaf
    settled = list(leaves)
    for group in fetched.values():
        for index, real in zip(group, _fetched(list(group.values())), strict=True):
            settled[index] = real
    forwards = [_forward(*pair, provider) for pair in forwarded.items() if provider is not None]
    for group in fetched.values():
        for leaf in group.values():
            leaf.close()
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
