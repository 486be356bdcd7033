"""`into=`: a plan that fills arrays which already exist. All is checked before any is written.

`engine/pairing.py` pairs the message's arrays with the target's. Each pair then becomes a read, a
problem, or a key that only one side has. A module is paired through a `ModuleTarget`, which shows
either its own tensor or a new one for each key, and hands the new ones to `load_state_dict` last.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

from tensorpost.arrays.casting import why_no_cast
from tensorpost.engine.pairing import NOT_DENSE, LiveArray, Pair, Pairing, Trail, Unopened
from tensorpost.engine.reading.direct import Read
from tensorpost.engine.reading.plan import ReadPlan, reads_into
from tensorpost.engine.reading.receiver import Receiver
from tensorpost.engine.reading.sums import Comparison
from tensorpost.engine.reading.targets.mismatches import Mismatches, dtype_advice
from tensorpost.engine.reading.targets.overlaps import find_overlaps
from tensorpost.engine.reading.targets.wholes import can_take, take
from tensorpost.engine.reading.tiling import cover
from tensorpost.engine.reading.views import origin_of_view
from tensorpost.errors import Path, show_path, show_type, warn
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.walk import Builder
from tensorpost.wire.boxes import show_box
from tensorpost.wire.dtypes import show_dtype
from tensorpost.wire.nodes import ArrayNode, Node, TypedNode
from tensorpost.wire.paths import array_nodes, holders, nodes

if TYPE_CHECKING:  # they import torch
    from tensorpost.engine.reading.targets.meta import Successors
    from tensorpost.engine.reading.targets.modules import ModuleTarget

_UNFILLABLE = (
    "the target is sparse, quantized, meta, or an array of objects; "
    "pass its module and not a state dict, or for DTensors call to_empty() first"
)


class Placement:
    """How a target is filled. Making one writes nothing.

    A *filler* is the one pair through which an array of the target is written. A *whole* is a part
    of the target that takes a finished value, because it cannot be filled in place. `as_new` lists
    the nodes that come back as new values, and `unsent` the target's arrays that the message lacks.

    Attributes:
        plan: The reads that fill it.
        values: What then stands for a node in the result, by the node's id.
        is_restored: Set if `build` has failed, and has put everything back as it was.
    """

    __slots__ = (
        "_are_equal",
        "_comparisons",
        "_doubles",
        "_fillers",
        "_matched",
        "_modules",
        "_problems",
        "_receiver",
        "_refused",
        "_successors",
        "_wholes",
        "is_restored",
        "plan",
        "values",
    )

    def __init__(self, receiver: Receiver, are_equal: Comparison) -> None:
        self._receiver, self._are_equal = receiver, are_equal
        self.plan: ReadPlan = []
        self.values: dict[int, object] = {}
        self.is_restored = False
        self._problems: list[str] = []
        self._matched: list[Pair] = []
        self._fillers: dict[Hashable, Pair] = {}  # the first pair for each leaf of the target
        self._refused: set[Hashable] = set()  # the keys of the leaves that did not match
        self._doubles: list[tuple[Pair, Pair]] = []  # two arrays of the message for one place
        self._comparisons: dict[tuple[Hashable, Hashable], bool | None] = {}
        self._wholes: list[Unopened] = []
        self._modules: dict[tuple[int, int], ModuleTarget] = {}
        self._successors: Successors | None = None

    def match(self, root: Node, target: object, sets_items: bool) -> None:
        """Pair the outline with the target. What `strict=False` leaves unread is taken out."""
        registry = self._receiver.registry
        pairing = again = Pairing(root, target, registry, "into", self._open_module)
        if pairing.may_copy:  # an array that is made anew each time is not the target's own
            again = Pairing(root, target, registry, "into", self._open_module)
        unexpected, unsent, as_new = [], [], pairing.as_new
        for position in range(len(pairing.pairs)):
            pair = pairing.pairs[position]
            own = pair.own
            if own is None:
                unexpected.append(pair)
            elif type(own) is Unopened:
                self._add_whole(pair, own, as_new, sets_items)
            elif pair.sent is None:
                unsent.append(pair)
            elif again is not pairing and _is_copy(pair, again.pairs[position : position + 1]):
                self._refuse(pair, "the target gives a copy here, not its own array")
            else:
                self._add(pair, pair.sent, own)  # type: ignore[arg-type]
        if self._doubles:
            unexpected += self._settle_doubles()
        self._plan_reads()
        if unexpected or unsent or as_new or self._problems or self._modules:
            self._conclude(root, unexpected, unsent, as_new)

    def in_place(self) -> ReadPlan:
        """Return the reads that write the caller's own arrays, and not new ones for a module."""
        staged = self._staged()
        if not staged:
            return self.plan
        fillers = [pair for pair in self._fillers.values() if id(_live(pair).value) not in staged]
        own = {piece.entry for pair in fillers for piece in _sent(pair).pieces}
        return [read for read in self.plan if read.entry in own]

    def _staged(self) -> set[int]:
        return {id(tensor) for module in self._modules.values() for tensor in module.staged()}

    @property
    def filled(self) -> set[int]:
        """The ids of the target's parts that the plan fills, or that take their value whole."""
        wholes = {id(whole.value) for whole in self._wholes}
        return {id(_live(pair).value) for pair in self._matched} | wholes

    def build(self, builder: Builder, root: Node) -> object:
        """Return the result, once the plan has run, and hand the targets what is not in place."""
        for whole in self._wholes:
            take(whole.value, builder.build(whole.sent), self._receiver.config.cast)
            builder.values[id(whole.sent)] = whole.value
        value = builder.build(root)
        if self._modules:
            self._finish_modules(builder)
        return value

    def _finish_modules(self, builder: Builder) -> None:
        is_alone = len(self._modules) == 1 and not (self._wholes or self.in_place())
        filled = self.filled
        for module in self._modules.values():
            try:
                module.finish(builder, filled, is_alone)
            finally:
                self.is_restored = is_alone and module.is_restored

    def _open_module(self, module: Any, sent: Node, trail: Trail) -> dict[str, object]:
        """Return what stands for `module` when it is paired with the node `sent`."""
        from tensorpost.engine.reading.targets.meta import Successors
        from tensorpost.engine.reading.targets.modules import ModuleTarget

        key, config = (id(module), id(sent)), self._receiver.config
        if key not in self._modules:
            self._successors = self._successors or Successors(self._receiver.device("torch"))
            self._modules[key] = ModuleTarget(
                module, sent, trail, config, self._successors, self._compare
            )
        return self._modules[key].state

    def _compare(self, first: ArrayNode, second: ArrayNode) -> bool | None:
        key = first.key, second.key
        if key not in self._comparisons:
            self._comparisons[key] = self._are_equal(first, second, self._receiver.controls)
        return self._comparisons[key]

    def _refuse(self, pair: Pair, reason: str) -> None:
        self._problems.append(f"{show_path(pair.path)}: {reason}")
        if type(pair.own) is LiveArray:
            self._refused.add(pair.own.leaf.key)

    def _add(self, pair: Pair, sent: ArrayNode, own: LiveArray) -> None:
        leaf = own.leaf
        if sent.spec.dtype != leaf.spec.dtype or sent.shape != own.shape:
            reason = _why_different(sent, own, self._receiver.config.cast)
            if reason is not None:
                self._refuse(pair, reason)
                return
        own.address = leaf.address()
        if not own.address and (reason := leaf.why_unfillable()):
            self._refuse(pair, f"the target {reason}")
            return
        first = pair if leaf.key is None else self._fillers.setdefault(leaf.key, pair)
        if first is not pair and (_sent(first).key, _live(first).box) != (sent.key, own.box):
            self._doubles.append((first, pair))
            return
        self._matched.append(pair)
        self.values.setdefault(id(sent), own.value)

    def _add_whole(self, pair: Pair, own: Unopened, as_new: list[Node], sets_items: bool) -> None:
        sent, cls = own.sent, type(own.value)
        if own.is_array:
            if sets_items and type(sent) is TypedNode and sent.name in NOT_DENSE:
                as_new.append(sent)  # it is set as any other item is
            else:
                self._refuse(pair, _UNFILLABLE)
            return
        is_tensor = hasattr(cls, "__tensor_flatten__")
        is_alike = (
            type(sent) is TypedNode
            and isinstance(sent.kind, BoundType)
            and issubclass(cls, sent.kind.binding.cls)
        )
        has_arrays = _has_arrays(sent)
        if can_take(own.value) and (is_alike or (is_tensor and has_arrays)):
            self._wholes.append(own)
        elif is_tensor:
            self._refuse(pair, _UNFILLABLE if has_arrays else "missing key: the message lacks it")
        elif has_arrays and not sets_items:
            self._refuse(
                pair,
                f"a {show_type(cls)} cannot take this value, and may share its arrays with other "
                "values; put ... in its place to get a new one",
            )
        as_new.append(sent)

    def _settle_doubles(self) -> list[Pair]:
        """Many checkpoints hold a tied weight twice. A module takes it if the two are equal."""
        in_modules = {id(v) for module in self._modules.values() for v in module.state.values()}
        left_out = []
        for first, pair in self._doubles:
            value = _live(pair).value
            may_be_taken = id(value) in in_modules and not self._problems
            if may_be_taken and self._compare(_sent(first), _sent(pair)):
                self.values.setdefault(id(pair.sent), value)
            elif self._receiver.config.strict:
                self._refuse(pair, f"tied to {show_path(first.path)} in the target only")
            else:
                left_out.append(pair)
        return left_out

    def _plan_reads(self) -> None:
        fillers = list(self._fillers.values())
        if not _are_apart(fillers):
            fillers = _without_covered_views(fillers)
            for pair, other in find_overlaps([(pair, _live(pair).leaf) for pair in fillers]):
                if other is pair:
                    self._refuse(pair, "the target overlaps itself, as an expanded array does")
                else:
                    self._refuse(pair, f"overlaps {show_path(other.path)} in the target")
        for pair in fillers:
            sent, own = _sent(pair), _live(pair)
            if sent.entry is not None and own.box == sent.box:
                self.plan.append(Read(sent.message, sent.entry, None, own.leaf))
                continue
            parts, gaps = cover(sent, own.box)
            if gaps:
                self._refuse(
                    pair, f"no shard that was given holds its elements {show_box(gaps[0])}"
                )
            self.plan += reads_into(parts, own)

    def _conclude(
        self, root: Node, unexpected: list[Pair], unsent: list[Pair], as_new: list[Node]
    ) -> None:
        """Raise or warn for the keys that only one side has."""
        new = array_nodes(as_new)
        # In a graph, one node may lie at several paths.
        placed = {*map(id, new), *self.values}
        unexpected = [pair for pair in unexpected if id(pair.sent) not in placed]
        self._keep_ties([*new, *map(_sent, unexpected)])
        # A file may leave out the second name of a tied weight.
        known = {*self._fillers, *self._refused} - {None}
        missing = [pair.path for pair in unsent if _live(pair).leaf.key not in known]
        found = Mismatches(self._problems, _keys_of(unexpected, root), missing)
        has_match = bool(self._matched or self._wholes or (as_new and not missing))
        for module in self._modules.values():
            found.problems += module.mismatches.problems
            found.missing += module.mismatches.missing
            found.unexpected += module.mismatches.unexpected
            has_match |= module.hands_over
        is_strict = self._receiver.config.strict or not has_match
        if found.problems or (is_strict and (found.missing or found.unexpected)):
            found = found if is_strict else Mismatches(found.problems)
            raise found.error(has_match, self._receiver.config.strict)
        if found.missing or found.unexpected:
            warn(found.warning())
            _leave_out(root, [_sent(pair) for pair in unexpected], self.values)

    def _keep_ties(self, others: list[ArrayNode]) -> None:
        """An array that has no place of its own, but is tied to one that has, stays tied to it."""
        staged = self._staged()  # a module's loader may change these
        own_pairs = (p for p in reversed(self._matched) if id(_live(p).value) not in staged)
        first = {_sent(pair).key: pair for pair in own_pairs} if others else {}
        objects: dict[Hashable, object] = {}
        for node in others:
            if (pair := first.get(node.key)) is not None:
                own = _live(pair)
                if node.alias != _sent(pair).alias and own.value is own.leaf.value:
                    another = self._receiver.backend(own.leaf.spec)._mentioned(own.value, 0, 1)
                    self.values.setdefault(
                        id(node), objects.setdefault((node.key, node.alias), another)
                    )
                self.values.setdefault(id(node), own.value)


def place(
    root: Node, target: object, receiver: Receiver, are_equal: Comparison, sets_items: bool
) -> Placement:
    """Return how to fill the target, or raise DecodeError if it does not match the outline."""
    placement = Placement(receiver, are_equal)
    placement.match(root, target, sets_items)
    return placement


def _sent(pair: Pair) -> ArrayNode:
    assert pair.sent is not None
    return pair.sent


def _live(pair: Pair) -> LiveArray:
    assert type(pair.own) is LiveArray
    return pair.own


def _are_apart(fillers: list[Pair]) -> bool:
    """Whether addresses alone show that no two targets overlap, as they do for dense ones."""
    ends = {}
    for pair in fillers:
        own = _live(pair)
        address = own.address
        if not address or address in ends:
            return False
        ends[address] = address + own.leaf.size
    reached = 0
    for address in sorted(ends):
        if address < reached:
            return False
        reached = ends[address]
    return True


def _has_arrays(node: Node) -> bool:
    return any(array.spec.is_array for array in array_nodes(node))


def _is_copy(pair: Pair, repeated: list[Pair]) -> bool:
    other = repeated[0].own if repeated else None
    return type(other) is not LiveArray or other.leaf.key != _live(pair).leaf.key


def _why_different(sent: ArrayNode, own: LiveArray, may_cast: bool) -> str | None:
    theirs, ours = sent.spec.dtype, own.leaf.spec.dtype
    reason = why_no_cast(sent.spec, own.leaf.spec)
    if may_cast and reason is None and sent.shape == own.shape:
        return None
    both = (
        f"the message has {show_dtype(theirs)}{list(sent.shape)}, "
        f"and the target {show_dtype(ours)}{list(own.shape)}"
    )
    if sent.shape != own.shape:
        return both
    return f"{both}, but {reason}" if reason else f"{both}; {dtype_advice(theirs, ours)}"


def _without_covered_views(fillers: list[Pair]) -> list[Pair]:
    """A view needs no read if its target lies in its parent's target as it lay when it was sent."""
    if all(_sent(pair).entry is None or _sent(pair).entry.view is None for pair in fillers):  # type: ignore[union-attr]
        return fillers
    origins = [(pair, *origin_of_view(_sent(pair), _live(pair).leaf)) for pair in fillers]
    parents = {origin for _, origin, is_view in origins if not is_view} - {None}
    return [pair for pair, origin, is_view in origins if not (is_view and origin in parents)]


def _keys_of(pairs: list[Pair], root: Node) -> list[Path]:
    """A sparse or quantized tensor is one key, though it is made of several arrays."""
    found = nodes(root) if pairs else ()
    tensors = {tuple(at) for at, n in found if type(n) is TypedNode and n.name in NOT_DENSE}
    paths = (pair.path for pair in pairs)
    return list(dict.fromkeys(path[:-1] if path[:-1] in tensors else path for path in paths))


def _leave_out(root: Node, unread: list[ArrayNode], values: dict[int, object]) -> None:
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
