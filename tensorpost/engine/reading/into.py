"""`into=`: a plan that fills arrays which already exist. All is checked before any is written."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tensorpost.arrays.casting import why_no_cast
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.matching import EXTRA_STATE, NOT_DENSE, LiveArray, Pair, pair_arrays, path_of
from tensorpost.engine.reading.overlaps import find_overlaps
from tensorpost.engine.reading.plan import ReadPlan, reads_into
from tensorpost.engine.reading.receiver import Receiver
from tensorpost.engine.reading.sums import Comparison, have_same_bytes
from tensorpost.engine.reading.tiling import cover
from tensorpost.errors import DecodeError, MismatchWarning, Path, printable, show_path, warn
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.walk import Builder
from tensorpost.wire.boxes import show_box
from tensorpost.wire.dtypes import show_dtype
from tensorpost.wire.outline import ArrayNode, TypedNode
from tensorpost.wire.paths import holders, nodes

if TYPE_CHECKING:  # they import torch
    from tensorpost.engine.reading.meta import Successors
    from tensorpost.engine.reading.modules import ModuleTarget

_SHOWN = 3  # of each kind of mismatch
_PREFIX_STEPS = 8
_UNFILLABLE = (
    "the target is sparse, quantized, meta, or an array of objects; "
    "pass its module and not a state dict, or for DTensors call to_empty() first"
)


@dataclass(frozen=True, slots=True)
class Placement:
    """How a target is filled. `values` has what then stands for a node, by the node's id."""

    plan: ReadPlan = field(default_factory=list)
    values: dict[int, Any] = field(default_factory=dict)
    modules: Sequence[ModuleTarget] = ()
    filled: set[int] = field(default_factory=set)  # the ids of the target's arrays in the plan

    def finish(self, builder: Builder) -> None:
        """Call this once the plan has run."""
        for module in self.modules:
            module.finish(builder, self.filled)


def place(
    root: Any, target: Any, receiver: Receiver, are_equal: Comparison = have_same_bytes
) -> Placement:
    """Match an outline with a target. What `strict=False` leaves unread is taken out of it."""
    match = _Match(receiver, are_equal)
    # Twice, since an array that is made anew each time is not the target's own.
    pairs = pair_arrays(root, target, receiver.registry, "into", match.open_module)
    again = pair_arrays(root, target, receiver.registry, "into", match.open_module)
    for pair, repeated in zip(pairs, again, strict=False):
        match.add(pair, repeated)
    match.conclude()
    missing, unexpected = match.missing, _keys_of(match.unexpected, root)
    modules = [module for _, module in match.modules.values()]
    has_match = match.filled or any(m.defers for m in modules) or (match.as_new and not missing)
    is_strict = receiver.config.strict or not has_match
    if match.problems or (is_strict and (missing or unexpected)):
        raise _mismatch(match.problems, *((unexpected, missing) if is_strict else ([], [])))
    if missing or unexpected:
        warn(_warning(missing, unexpected))
        _leave_out(root, [pair.sent for pair in match.unexpected], match.values)
    return Placement(match.plan, match.values, modules, match.filled)


class _Match:
    """Sorts pairs into reads, problems, and keys that only one side has."""

    def __init__(self, receiver: Receiver, are_equal: Comparison) -> None:
        self._receiver, self._are_equal = receiver, are_equal
        self.plan: ReadPlan = []
        self.values: dict[int, Any] = {}
        self.filled: set[int] = set()
        self.modules: dict[tuple[int, int], tuple[Any, ModuleTarget]] = {}  # each with its trail
        self.problems: list[str] = []
        self.unexpected: list[Pair] = []
        self.missing: list[Path] = []
        self.as_new: list[Any] = []  # the nodes for which the target has `...`
        self._unsent: list[Pair] = []
        self._sent_for: set[Hashable] = set()  # the keys of the target's leaves, filled or refused
        self._doubles: list[tuple[Pair, Pair]] = []  # two arrays of the message for one place
        self._fillers: dict[Hashable, Pair] = {}  # by the key of a target's leaf
        self._first_values: dict[Hashable, Any] = {}  # by the key of a message's array
        self._successors: Successors | None = None

    def open_module(self, module: Any, sent: Any, trail: Any) -> dict[Any, Any]:
        """What stands for `module` when it is paired with the node `sent`."""
        from tensorpost.engine.reading.meta import Successors
        from tensorpost.engine.reading.modules import ModuleTarget

        key = id(module), id(sent)
        if key not in self.modules:
            self._successors = self._successors or Successors(self._receiver.device("torch"))
            self.modules[key] = trail, ModuleTarget(module, sent, self._successors)
        return self.modules[key][1].state

    def add(self, pair: Pair, repeated: Pair) -> None:
        own = pair.own
        if isinstance(own, LiveArray) and pair.sent is not None and own.leaf.key is not None:
            self._sent_for.add(own.leaf.key)
        if own is ...:
            self.as_new += [] if pair.sent is None else [pair.sent]
        elif own is None:
            self.unexpected.append(pair)
        elif not isinstance(own, LiveArray):
            self._refuse(pair, _UNFILLABLE)
        elif pair.sent is None:
            self._unsent.append(pair)
        elif not isinstance(repeated.own, LiveArray) or repeated.own.leaf.key != own.leaf.key:
            self._refuse(pair, "the target gives a copy here, not its own array")
        elif reason := self._why_not(pair.sent, own):
            self._refuse(pair, reason)
        else:
            self._fill(pair, pair.sent, own)

    def conclude(self) -> None:
        self._settle_doubles()
        # A file may leave out the second name of a tied weight.
        self.missing = [p.path for p in self._unsent if p.own.leaf.key not in self._sent_for]
        new = {id(node): node for _, node in nodes(self.as_new) if type(node) is ArrayNode}
        # In a graph, one node may lie at several paths.
        self.unexpected = [
            pair
            for pair in self.unexpected
            if id(pair.sent) not in new and id(pair.sent) not in self.values
        ]
        for trail, module in self.modules.values():
            self.missing += [path_of((trail, key)) for key in module.missing]
            self.unexpected += [Pair((trail, key), None, None) for key in module.unexpected]
        for node in (*new.values(), *(pair.sent for pair in self.unexpected if pair.sent)):
            if node.key in self._first_values:
                self.values.setdefault(id(node), self._first_values[node.key])
        leaves: list[tuple[Any, Leaf]] = [(pair, pair.own.leaf) for pair in self._fillers.values()]
        for pair, other in find_overlaps(leaves):
            if other is pair:
                self._refuse(pair, "the target overlaps itself, as an expanded array does")
            else:
                self._refuse(pair, f"overlaps {show_path(other.path)} in the target")

    def _settle_doubles(self) -> None:
        """Many checkpoints hold a tied weight twice. A module takes it if the two are equal."""
        in_modules = {id(v) for _, module in self.modules.values() for v in module.state.values()}
        for first, pair in self._doubles:
            may_be_taken = id(pair.own.value) in in_modules and not self.problems
            if may_be_taken and self._are_equal(first.sent, pair.sent, self._receiver.controls):
                self.values.setdefault(id(pair.sent), pair.own.value)
            elif self._receiver.config.strict:
                self._refuse(pair, f"tied to {show_path(first.path)} in the target only")
            else:
                self.unexpected.append(pair)

    def _refuse(self, pair: Pair, reason: str) -> None:
        self.problems.append(f"{show_path(pair.path)}: {reason}")

    def _why_not(self, sent: ArrayNode, own: LiveArray) -> str | None:
        theirs, ours = sent.spec.dtype, own.leaf.spec.dtype
        if sent.shape != own.shape or (theirs != ours and not self._receiver.config.cast):
            return (
                f"the message has {show_dtype(theirs)}{list(sent.shape)}, "
                f"and the target {show_dtype(ours)}{list(own.shape)}"
            )
        if theirs != ours and (reason := why_no_cast(sent.spec, own.leaf.spec)):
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
            self._doubles.append((first, pair))
            return
        self.filled.add(id(own.value))
        self.values.setdefault(id(sent), own.value)
        self._first_values.setdefault(sent.key, own.value)


def _keys_of(pairs: list[Pair], root: Any) -> list[Path]:
    """A sparse or quantized tensor is one key, though it is made of several arrays."""
    found = nodes(root) if pairs else ()
    tensors = {tuple(at) for at, n in found if type(n) is TypedNode and n.name in NOT_DENSE}
    paths = (pair.path for pair in pairs)
    return list(dict.fromkeys(path[:-1] if path[:-1] in tensors else path for path in paths))


def _mismatch(problems: list[str], unexpected: list[Path], missing: list[Path]) -> DecodeError:
    """A few of each kind, so that a wrong prefix shows on both sides."""
    groups = {
        "mismatches": problems,
        "unexpected keys": [
            f"{show_path(path)}: unexpected key: the target has no array here"
            for path in unexpected
        ],
        "missing keys": [
            f"{show_path(path)}: missing key: the message lacks "
            + ("this extra state" if path and str(path[-1]).endswith(EXTRA_STATE) else "it")
            for path in missing
        ],
    }
    is_long = sum(map(len, groups.values())) > 3 * _SHOWN
    lines = []
    for what, found in groups.items():
        if is_long and len(found) > _SHOWN:
            found = [*found[:_SHOWN], f"and {len(found) - _SHOWN:,} more {what}"]
        lines += found
    if prefix := _prefix(unexpected, missing):
        lines.append(f'the message has the missing keys under "{prefix}": select= takes that off')
    elif prefix := _prefix([path for path in missing if len(path) == 1], unexpected):
        lines.append(f'the target has the unexpected keys under "{prefix}": rename= can add that')
    return DecodeError(
        "into= does not match the message, and nothing was written. Pass select= or rename= "
        "for other keys, strict=False to fill what matches, or cast=True for other dtypes; "
        "or put ... in it where arrays are to come as new ones:\n  " + "\n  ".join(lines)
    )


def _prefix(longer: list[Path], shorter: list[Path]) -> str | None:
    """What stands before at least half of the `shorter` keys, in the `longer` ones."""
    keys = {path[0] for path in shorter if len(path) == 1 and type(path[0]) is str}
    counts: Counter[str] = Counter()
    for path in longer if keys else ():
        if path and type(path[-1]) is str:
            parts = path[-1].split(".", _PREFIX_STEPS)
            ends = (n for n in range(len(parts)) if ".".join(parts[n:]) in keys)
            counts.update(".".join(map(str, (*path[:-1], *parts[:n]))) for n in ends)
    best = counts.most_common(2)
    if not best or 2 * best[0][1] < len(shorter) or (best[1:] and best[1][1] == best[0][1]):
        return None
    return printable(best[0][0], 80)


def _warning(missing: list[Path], unexpected: list[Path]) -> MismatchWarning:
    keys = [[".".join(map(str, path)) for path in paths] for paths in (missing, unexpected)]
    parts = [
        f"{len(names):,} {what} key{'s' * (len(names) > 1)} ({printable(', '.join(names), 300)})"
        for what, names in zip(("missing", "unexpected"), keys, strict=True)
        if names
    ]
    return MismatchWarning(f"into= and the message differ: {' and '.join(parts)}", *keys)


def _leave_out(root: Any, unread: list[ArrayNode], values: dict[int, Any]) -> None:
    """Drop unread arrays, and what cannot be made without them, from dicts. Elsewhere put None."""
    unread = [node for node in unread if node and id(node) not in values]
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
