"""`into=`: a plan that fills arrays which already exist. All is checked before any is written."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorpost.arrays.casting import why_no_cast
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.matching import LiveArray, Pair, pair_arrays
from tensorpost.errors import DecodeError, MismatchWarning, Path, printable, show_path
from tensorpost.reading.modules import ModuleTargets
from tensorpost.reading.overlaps import find_overlaps
from tensorpost.reading.plan import ReadPlan, cover, reads_into
from tensorpost.reading.receiver import Receiver
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.walk import Builder
from tensorpost.wire.boxes import show_box
from tensorpost.wire.dtypes import show_dtype
from tensorpost.wire.outline import ArrayNode, TypedNode
from tensorpost.wire.paths import holders, nodes

_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Placement:
    """How a target is filled. `values` has what then stands for a node, by the node's id."""

    plan: ReadPlan = field(default_factory=list)
    values: dict[int, Any] = field(default_factory=dict)
    modules: ModuleTargets | None = None

    def finish(self, builder: Builder) -> None:
        """Call this once the plan has run."""
        if self.modules is not None:
            self.modules.finish(builder, {id(value) for value in self.values.values()})


def place(root: Any, target: Any, receiver: Receiver) -> Placement:
    """Match an outline with a target. What `strict=False` leaves unread is taken out of it."""
    modules = ModuleTargets(receiver.device("torch"))
    pairs, again = (
        pair_arrays(root, target, receiver.registry, "into", modules.open) for _ in "12"
    )
    match = _Match(receiver.options["cast"], receiver.options["strict"])
    for pair, repeated in zip(pairs, again, strict=False):
        match.add(pair, repeated)
    match.conclude(root)
    missing = match.missing + modules.missing
    unexpected = [(pair.path, pair.sent) for pair in match.unexpected]
    lines = list(match.problems)
    found_nothing = not (match.values or match.as_new) and (missing or unexpected)
    if receiver.options["strict"] or found_nothing:
        lines += [
            f"{show_path(path)}: unexpected key: the target has no array here"
            for path, _ in unexpected
        ]
        lines += [
            f"{show_path(path)}: missing key: the message lacks {what}" for path, what in missing
        ]
    if lines:
        more = [f"and {len(lines) - _SHOWN:,} more"] if len(lines) > _SHOWN else []
        raise DecodeError(
            "into= does not match the message, and nothing was written. Pass select= or rename= "
            "for other keys, strict=False to fill what matches, or cast=True for other dtypes; "
            "or put ... in it where arrays are to come as new ones:\n  "
            + "\n  ".join(lines[:_SHOWN] + more)
        )
    if missing or unexpected:
        _warn([path for path, _ in missing], [path for path, _ in unexpected])
        _leave_out(root, [node for _, node in unexpected], match.values)
    return Placement(match.plan, match.values, modules)


class _Match:
    """Sorts pairs into reads, problems, and keys that only one side has."""

    def __init__(self, cast: bool, strict: bool) -> None:
        self._cast, self._strict = cast, strict
        self.plan: ReadPlan = []
        self.values: dict[int, Any] = {}
        self.problems: list[str] = []
        self.unexpected: list[Pair] = []
        self.missing: list[tuple[Path, str]] = []
        self.as_new: list[Any] = []  # the nodes for which the target has `...`
        self._unsent: list[Pair] = []
        self._fillers: dict[Hashable, Pair] = {}  # by the key of a target's leaf
        self._first_values: dict[Hashable, Any] = {}  # by the key of a message's array

    def add(self, pair: Pair, repeated: Pair) -> None:
        own = pair.own
        if own is ...:
            self.as_new += [] if pair.sent is None else [pair.sent]
        elif own is None:
            self.unexpected.append(pair)
        elif not isinstance(own, LiveArray):
            self._refuse(pair, "the target is sparse, quantized, meta, or an array of objects")
        elif pair.sent is None:
            self._unsent.append(pair)
        elif not isinstance(repeated.own, LiveArray) or repeated.own.leaf.key != own.leaf.key:
            self._refuse(pair, "the target gives a copy here, not its own array")
        elif reason := self._why_not(pair.sent, own):
            self._refuse(pair, reason)
        else:
            self._fill(pair, pair.sent, own)

    def conclude(self, root: Any) -> None:
        # A file may leave out the second name of a tied weight.
        unsent = (pair for pair in self._unsent if pair.own.leaf.key not in self._fillers)
        self.missing = [(pair.path, f"this {pair.own.leaf.spec}") for pair in unsent]
        new = {id(node): node for _, node in nodes(self.as_new) if type(node) is ArrayNode}
        # In a graph, one node may lie at several paths.
        self.unexpected = [
            pair
            for pair in self.unexpected
            if id(pair.sent) not in new and id(pair.sent) not in self.values
        ]
        for node in (*new.values(), *(pair.sent for pair in self.unexpected)):
            if node.key in self._first_values:
                self.values.setdefault(id(node), self._first_values[node.key])
        leaves: list[tuple[Any, Leaf]] = [(pair, pair.own.leaf) for pair in self._fillers.values()]
        for pair, other in find_overlaps(leaves):
            if other is pair:
                self._refuse(pair, "the target overlaps itself, as an expanded array does")
            else:
                self._refuse(pair, f"overlaps {show_path(other.path)} in the target")

    def _refuse(self, pair: Pair, reason: str) -> None:
        self.problems.append(f"{show_path(pair.path)}: {reason}")

    def _why_not(self, sent: ArrayNode, own: LiveArray) -> str | None:
        theirs, ours = sent.spec.dtype, own.leaf.spec.dtype
        if sent.shape != own.shape or (theirs != ours and not self._cast):
            return (
                f"the message has {show_dtype(theirs)}{list(sent.shape)}, "
                f"and the target {show_dtype(ours)}{list(own.shape)}"
            )
        if theirs != ours and (reason := why_no_cast(theirs, ours)):
            return (
                f"the message has {show_dtype(theirs)}, the target {show_dtype(ours)}, and {reason}"
            )
        reason = own.leaf.why_unfillable()
        return reason and f"the target {reason}"

    def _fill(self, pair: Pair, sent: ArrayNode, own: LiveArray) -> None:
        first = pair if own.leaf.key is None else self._fillers.setdefault(own.leaf.key, pair)
        if first is pair:
            parts, gaps = cover(sent, own.box)
            if gaps:
                self._refuse(
                    pair, f"no shard that was given holds its elements {show_box(gaps[0])}"
                )
            self.plan += reads_into(parts, own)
        elif (first.sent.key, first.own.box) != (sent.key, own.box):
            if self._strict:
                self._refuse(pair, f"tied to {show_path(first.path)} in the target only")
            else:
                self.unexpected.append(pair)
            return
        self.values.setdefault(id(sent), own.value)
        self._first_values.setdefault(sent.key, own.value)


def _warn(missing: list[Path], unexpected: list[Path]) -> None:
    keys = [[".".join(map(str, path)) for path in paths] for paths in (missing, unexpected)]
    parts = [
        f"{len(names):,} {what} ({printable(', '.join(names), 300)})"
        for what, names in zip(("missing keys", "unexpected keys"), keys, strict=True)
        if names
    ]
    text = f"into= and the message differ: {' and '.join(parts)}"
    warnings.warn(MismatchWarning(text, *keys), stacklevel=7)


def _leave_out(root: Any, unread: list[ArrayNode], values: dict[int, Any]) -> None:
    """Drop unread arrays, and what cannot be made without them, from dicts. Elsewhere put None."""
    unread = [node for node in unread if id(node) not in values]
    affected, dropped = holders(root, unread), {id(node) for node in unread}
    everything = [node for _, node in nodes(root)]
    fields = set()  # the dicts that hold the attributes of objects
    for node in everything:
        if type(node) is TypedNode and id(node) in affected and isinstance(node.kind, BoundType):
            if not node.kind.binding.holds_lazies:
                dropped.add(id(node))
                node.children, node.arguments = [], []
            elif not issubclass(node.kind.binding.cls, Mapping):
                fields.add(id(node.children[0]))
    for node in everything:
        if type(node) is dict and id(node) not in fields:
            for key in [key for key, item in node.items() if dropped & {id(key), id(item)}]:
                del node[key]
    values.update(dict.fromkeys(dropped))
