"""The walk's loop, and the part of it that writes typed values and arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Set
from itertools import islice
from typing import Any

from numpy import ndarray

from tensorpost.arrays.attributes import WAY_OUT
from tensorpost.arrays.deferred import Deferred, DeferredLeaf
from tensorpost.arrays.lazy import PendingArray, PendingValue
from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.arrays.shards import Shard, as_shard
from tensorpost.buffers.buffer import Buffer
from tensorpost.buffers.collector import MANY, pause, resume
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.forwarding import LazyLeaf
from tensorpost.engine.writing.refusals import Refusal
from tensorpost.engine.writing.tiles import Conversion
from tensorpost.engine.writing.tree.containers import ContainerWriter
from tensorpost.engine.writing.tree.entries import Entries
from tensorpost.engine.writing.tree.equality import Equality, is_large
from tensorpost.engine.writing.tree.kinds import Kind, Substitution
from tensorpost.engine.writing.tree.sets import SetOrders
from tensorpost.engine.writing.tree.stack import Open
from tensorpost.engine.writing.tree.states import (
    BUILT,
    COLUMNS,
    DATA,
    DONE,
    IN_EXACT,
    IN_PICKLE,
    ITEMS,
    KEYS_AND_VALUES,
    MAP,
    MEMBERS,
    READY,
    REPEATED,
    TENSOR,
    UNNUMBERED,
    UNREADY,
)
from tensorpost.errors import Aside, EncodeError, LimitError, Path, show_error
from tensorpost.registry.binding import Binding
from tensorpost.registry.builtin import CORE_TYPES
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.walk import Walk
from tensorpost.wire.budget import Budget
from tensorpost.wire.limits import MAX_CHAIN, MAX_DEPTH
from tensorpost.wire.node_type import SET_TYPES
from tensorpost.wire.nodes import TypedNode
from tensorpost.wire.paths import step_of
from tensorpost.wire.table import PICKLE, PICKLED_ITEM, SHARD, TENSORS
from tensorpost.wire.tree import (
    ATTRIBUTES,
    CLASS,
    CONSTRUCTED,
    FROZENSET,
    SET,
    TYPED,
    are_plain_keys,
    check_keys,
)

_LONG_BYTES = 4096  # from this size on, `bytes` go to the table
_SHARD_DEPTH = 4
# A member of a set may lead to all of a graph, so only the start of its tree decides its place.
_SKETCH_BYTES, _SKETCH_DEPTH, _SKETCH_ITEMS = 1024, 16, 256


class Walker(ContainerWriter):
    """One pass over a value.

    Attributes:
        substitution: What replaces the values of some classes.
        names_leaves: Record the first path of each leaf.
        for_digest: Leave out tensors' attributes, and keep the identity of tuples, as the
            definition of `digest` does.
        unknown: If it is a list, the values to pickle are only collected in it.
        joint: By id, what stands for each object that one pickle holds with others.
        budget: The account of the work that a reader will have, once there is any.
        links: A count of the values that may be links of a chain. See `wire.chains`.
    """

    __slots__ = (
        "_config",
        "_equality",
        "_has_paused",
        "_is_sketch",
        "_kinds",
        "_last_class",
        "_last_kind",
        "_not_dense",
        "_set_orders",
        "budget",
        "conversion",
        "entries",
        "for_digest",
        "joint",
        "links",
        "names_leaves",
        "substitution",
        "types",
        "unknown",
    )

    def __init__(
        self,
        config: EncodeConfig,
        uses_runs: bool,
        substitution: Substitution | None,
        names_leaves: bool,
        for_digest: bool,
    ) -> None:
        self._config, self.uses_runs, self.substitution = config, uses_runs, substitution
        self.names_leaves, self.for_digest, self._is_sketch = names_leaves, for_digest, False
        self.links, self.copies_values, self._has_paused = 0, False, False
        self._last_class: type | None = None  # values of one type tend to come in a row
        self._last_kind: Kind | None = None
        # Each of these is made when it is first needed, since a small value needs none.
        self.types: dict[tuple[str, int], Kind] | None = None
        self.entries: Entries | None = None
        self.budget: Budget | None = None
        self.conversion: Conversion | None = None
        self.unknown: list[object] | None = None
        self.joint: dict[int, tuple[object, int]] | None = None
        self._kinds: dict[object, Kind | None] | None = None  # by class, or by binding
        self._equality: Equality | None = None
        self._set_orders: SetOrders | None = None
        self._not_dense: set[int] | None = None  # the ids of arrays that are typed nodes

    def fresh(self, uses_runs: bool) -> Walker:
        """Another walker with the same task."""
        walker = Walker(
            self._config, uses_runs, self.substitution, self.names_leaves, self.for_digest
        )
        walker.copies_values = self.copies_values
        return walker

    def run(self, value: object) -> None:
        """Write the value. Raises Refusal, with the way to the culprit, or else NeedsRows."""
        config = self._config
        if config.dtype is not None or config.split is not None:
            self.conversion = Conversion(config.dtype, config.split)
        self.begin(value, config.shared, 0)
        try:
            self._loop()
        except Refusal as refusal:
            self.locate(refusal)
            for node in self.opened[: self.level]:
                if node.role == TENSOR:
                    refusal.way_out = WAY_OUT
            raise
        finally:
            if self.budget is not None:
                self.budget.leave()
            if self._has_paused:
                resume(True)

    def _loop(self) -> None:
        while self.level:
            level = self.level
            node = self.opened[level - 1]
            while node.next < node.count and self.level == level:
                position = node.next
                node.next += 1
                if node.keys is not None:
                    self.text(node.keys[position])
                elif position >= len(node.items):
                    raise RuntimeError("a list changed its size")
                elif position == 1 and node.role == BUILT:  # a reader has created it by now
                    self.set_state(node.number, READY)
                child = node.items[position]
                if not self.atom(child):
                    self._node(child, node)
                if self._is_sketch and self.tell() > _SKETCH_BYTES:
                    return
            if self.level == level:
                self._close(node)

    def _close(self, node: Open) -> None:
        self.pop(node)
        role, holder = node.role, node.holder
        if role == MAP or (role == ITEMS and type(holder) is list):
            if len(holder) != node.count:
                raise RuntimeError("a container changed its size")
        elif role == KEYS_AND_VALUES:
            if 2 * len(holder) != node.count:
                raise RuntimeError("a container changed its size")
            self._check_keys(node.items[::2])
        elif role == MEMBERS:
            self._check_keys(node.items)
        elif role == COLUMNS and type(holder) in (dict, set, frozenset):
            self._check_keys(node.items[0])
        elif node.repeats >= 0:
            if node.repeats != self.repeats:
                self.links += len(holder) if role == COLUMNS else 1
            if node.depth > MAX_CHAIN // 4:
                self.links += MAX_CHAIN

    def _check_keys(self, keys: list[object]) -> None:
        if are_plain_keys(keys) or self._is_sketch:
            return
        budget = self._budget()
        budget.shares = self.repeats > 0  # as a reader has it at this point
        try:
            check_keys(keys)
        except LimitError as error:
            raise Refusal(str(error)) from None
        finally:
            budget.shares = True

    def _budget(self) -> Budget:
        if self.budget is None:
            self.budget = Budget()
            self.budget.enter()
        return self.budget

    def _node(self, value: Any, parent: Open) -> None:
        """Write anything but an atom."""
        cls, depth = type(value), parent.depth + 1
        if parent.role == COLUMNS:
            self.write_column(value, parent, depth)
        elif self.joint is not None and id(value) in self.joint and parent.next > parent.own:
            self._joint_item(self.joint[id(value)], parent)
        elif cls is dict or cls is list or cls is set:
            number = UNNUMBERED if parent.next <= parent.own else self.meet(value, READY, parent)
            if number == REPEATED:
                pass
            elif self._is_sketch and len(value) > _SKETCH_ITEMS:
                self._node(_start_of(value), parent)
            elif cls is dict:
                self.write_dict(value, number, parent, depth)
            elif cls is list:
                self.write_list(value, number, parent, depth)
            else:
                self.write_set(value, number, parent, depth)
        elif cls is tuple or cls is frozenset:
            number = UNNUMBERED
            if self.for_digest and value:
                number = self.meet(value, UNREADY, parent)
            elif is_large(value):
                number = self.meet(self.equality().written_as(value), UNREADY, parent)
            if number == REPEATED:
                pass
            elif cls is tuple:
                self.write_tuple(value, number, parent, depth)
            else:
                self.write_set(value, number, parent, depth)
        elif cls is str or cls is bytes or cls is bytearray:
            self._long_text(value, parent)
        else:
            kind = self.kind_of(cls)
            if kind is None:
                self._other(value, parent)
            else:
                self._typed(kind, value, parent)

    def _long_text(self, value: Any, parent: Open) -> None:
        cls = type(value)
        if self.shared:
            first = value if cls is bytearray else self.equality().representative(value)
            if self.meet(first, DONE, parent) == REPEATED:
                return
        if cls is str:
            self.text(value)
        elif cls is bytes and len(value) < _LONG_BYTES:
            self.binary(value)
        else:
            self._entry(BytesLeaf(value), value, parent)

    # What `ContainerWriter` needs.

    def kind_of(self, cls: type) -> Kind | None:
        if cls is not self._last_class:
            if self._kinds is None:
                self._kinds = {}
            if cls not in self._kinds:
                is_replaced = self.substitution is not None and self.substitution.takes(cls)
                is_plain = is_replaced or cls in CORE_TYPES
                binding = None if is_plain else self._config.registry._for_type(cls)
                self._kinds[cls] = None if binding is None else self._new_kind(cls, binding)
            self._last_class, self._last_kind = cls, self._kinds[cls]
        return self._last_kind

    def _new_kind(self, cls: type, binding: Binding) -> Kind:
        kind = Kind(binding.name, binding.version, binding)
        # An exact array is never a view, but the data of a matrix or a masked array may be one.
        is_lossless = self.conversion is None and self._config.quantize is None
        if is_lossless and binding.built_in and issubclass(cls, ndarray):
            kind.is_exact = False
        return kind

    def type_index(self, kind: Kind) -> int:
        if kind.index < 0:
            if self.types is None:
                self.types = {}
            count = len(self.types)
            first = self.types.setdefault((kind.name, kind.version), kind)
            kind.index = count if first is kind else first.index
        return kind.index

    def open_typed(self, node: Open, kind: Kind, start: int, is_data: bool) -> None:
        self._budget()
        if kind.frees_recursively:
            node.repeats = self.repeats
        if kind.is_exact if is_data else kind.has_exact_items:
            node.inside |= IN_EXACT
        if is_data and kind.is_sealed:
            node.sealed = start

    def equality(self) -> Equality:
        if self._equality is None:
            self._equality = Equality(self._config.registry)
        return self._equality

    def sorted_members(self, value: Set[object], depth: int) -> list[object]:
        if self._set_orders is None:
            self._set_orders = SetOrders()
        depth = depth if self._is_sketch else MAX_DEPTH - _SKETCH_DEPTH
        return self._set_orders.sorted(value, depth, self.sketch, not self._is_sketch)

    def sketch(self, member: object, depth: int) -> tuple[bytes, list[tuple[str, int]], list[Leaf]]:
        """The start of a member's own tree, with its types and leaves."""
        walker = self.fresh(False)
        walker._is_sketch, walker._set_orders, walker.budget = (
            True,
            self._set_orders,
            self._budget(),
        )
        walker.names_leaves, walker.unknown = False, []
        walker.begin(member, True, depth)
        with contextlib.suppress(Refusal):  # it is too deep, or the walk itself will say what fails
            walker._loop()
        leaves = [] if walker.entries is None else walker.entries.leaves
        return walker.since(0), list(walker.types or ()), leaves

    # Typed values.

    def _typed(self, kind: Kind, value: object, parent: Open) -> None:
        """Write a value that has a decomposer. That of a dense array or tensor gives a `Leaf`."""
        data = None
        if kind.is_array and (self._not_dense is None or id(value) not in self._not_dense):
            data = kind.decompose(value)
            if isinstance(data, Leaf):
                self._array(data, value, parent)
                return
            if self._not_dense is None:
                self._not_dense = set()
            self._not_dense.add(id(value))
        number = UNNUMBERED if kind.by_value else self.meet(value, UNREADY, parent)
        if number == REPEATED:
            return
        self._budget()
        if data is None:
            data = kind.decompose(value)
        if isinstance(data, Leaf):
            self._array(data, value, parent)
            self.set_state(number, DONE)
            return
        if self.for_digest and kind.name in TENSORS and type(data) is dict:
            data.pop("attributes", None)
        self._write_typed(kind, value, number, kind.children(data), parent)

    def _write_typed(
        self, kind: Kind, value: object, number: int, children: list[object], parent: Open
    ) -> None:
        self.check_depth(parent.depth + 1)
        start, count = self.tell(), len(children)
        self.list_head(1 + count)
        self.indexed(CONSTRUCTED if count == 3 else TYPED, self.type_index(kind))
        node = self.push(DATA + count - 1, value, number, children, parent, parent.depth + 1)
        node.own = count - 1  # the arguments and the items are copied into the value
        self.open_typed(node, kind, start, count == 1)
        if kind.two_phase and count < 3:
            self.set_state(number, READY)
        if kind.is_pickle:
            node.inside |= IN_PICKLE

    def _bound_kind(self, binding: Binding) -> Kind:
        if self._kinds is None:
            self._kinds = {}
        kind = self._kinds.get(binding)
        if kind is None:
            kind = self._kinds[binding] = Kind(binding.name, binding.version, binding)
        return kind

    def _other(self, value: object, parent: Open) -> None:
        """A value whose class has no decomposer."""
        if self.substitution is not None and self.substitution.takes(type(value)):
            replaced = self.substitution.replaced(value)
            if not self.atom(replaced):
                self._node(replaced, parent)
        elif isinstance(value, (Leaf, PendingArray, Deferred)):
            self._stand_in(value, parent)
        elif isinstance(value, (TypedNode, PendingValue)):
            self._given(value, value if isinstance(value, TypedNode) else value.node, parent)
        elif not self._shard_or_buffer(value, parent):
            registry = self._config.registry
            name = registry._name_of(value)
            binding = None if name is not None else registry._for_value(value)
            if name is not None:
                self.indexed(CLASS, self.type_index(Kind(name, 0, None)))
            elif binding is not None:
                self._typed(self._bound_kind(binding), value, parent)
            elif self._config.allow_pickle:
                self._pickled(value, parent)
            else:
                raise Refusal(None).at(None, value)

    def _given(self, value: object, node: TypedNode, parent: Open) -> None:
        """A typed node that is passed on as it is, with no need to know its type."""
        given = node.kind
        kind = Kind(
            given.name, given.version, given.binding if isinstance(given, BoundType) else None
        )
        if not given.version:
            self.indexed(CLASS, self.type_index(kind))
            return
        if given.name in (PICKLE, PICKLED_ITEM) and not self._config.allow_pickle:
            raise Refusal("it is a pickle; pass allow_pickle=True to pass it on")
        is_set = given.name == SET_TYPES[0].name
        number = self.meet(value, READY if is_set else UNREADY, parent)
        if number == REPEATED:
            return
        if is_set or given.name == SET_TYPES[1].name:
            members: Any = node.children[0]
            self.check_depth(parent.depth + 1)
            self.list_head(len(members) + 1)
            self.marker(SET if is_set else FROZENSET)
            self.push(MEMBERS, value, number, list(members), parent, parent.depth + 1)
            return
        if kind.binding is None:
            kind.two_phase = given.two_phase or len(node.children) == 2
        children: list[object] = [list(node.arguments)] if node.arguments else []
        children += node.children
        self._write_typed(kind, value, number, children, parent)

    def _pickled(self, value: object, parent: Open) -> None:
        from tensorpost.codecs.pickled import BINDING, is_pickled_by_name

        if self.unknown is None or is_pickled_by_name(value):
            self._typed(self._bound_kind(BINDING), value, parent)
        elif self.meet(value, DONE, parent) != REPEATED:
            self.unknown.append(value)
            self.constant(None)

    def _joint_item(self, data: tuple[object, int], parent: Open) -> None:
        from tensorpost.codecs.pickled import ITEM_BINDING

        number = self.meet(data, UNREADY, parent)
        if number != REPEATED:
            self._write_typed(self._bound_kind(ITEM_BINDING), data, number, [list(data)], parent)

    # Arrays.

    def _stand_in(self, value: Leaf | PendingArray | Deferred, parent: Open) -> None:
        leaf = self._leaf_of(value)
        if leaf.spec.is_array:
            self._array(leaf, value.value if isinstance(value, Leaf) else value, parent)
        elif self.meet(value, DONE, parent) != REPEATED:
            self._entry(leaf, value, parent)

    def _shard_or_buffer(self, value: object, parent: Open) -> bool:
        """Write the value and return True if it is one of those."""
        try:
            shard = as_shard(value)
            if shard is None and not isinstance(value, Buffer):
                return False
            leaf = BytesLeaf(value) if shard is None else self._leaf_of(shard.local)  # type: ignore[arg-type]
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(show_error(error)) from error
        if self.meet(value, DONE, parent) == REPEATED:
            pass
        elif shard is None:
            self._entry(leaf, value, parent)
        else:
            self._write_converted(leaf, shard.local if shard is value else value, shard, parent)
        return True

    def _leaf_of(self, array: object) -> Leaf:
        if isinstance(array, PendingArray):
            return LazyLeaf(array)
        if isinstance(array, Deferred):
            return DeferredLeaf(array)
        kind = self.kind_of(type(array))
        leaf = array if kind is None else kind.decompose(array)
        if not isinstance(leaf, Leaf):
            raise EncodeError("a shard must hold a dense array, and not on the meta device")
        return leaf

    def _array(self, leaf: Leaf, owner: object, parent: Open) -> None:
        """Write a mention of an array. Its attributes follow the first."""
        attributes = None
        if not (self.for_digest or parent.inside & IN_PICKLE):  # a pickle holds them itself
            try:
                attributes = leaf.attributes()
            except EncodeError as error:
                raise Refusal(str(error)) from None
        if attributes is None or self.memo.meet(owner, DONE) >= 0:
            self._write_converted(leaf, owner, None, parent)
            return
        self.check_depth(parent.depth + 1 + _SHARD_DEPTH)
        self.list_head(3)
        self.marker(ATTRIBUTES)
        self._write_converted(leaf, owner, None, parent)
        node = self.push(TENSOR, owner, UNNUMBERED, [attributes], parent, parent.depth + 1)
        node.own = 1
        node.inside &= ~IN_EXACT

    def _write_converted(
        self, leaf: Leaf, owner: object, shard: Shard | None, parent: Open
    ) -> None:
        """Apply `dtype=` and `split=`, and write the array or its tiles."""
        conversion = None if parent.inside & IN_EXACT else self.conversion
        if conversion is None and shard is None:
            self._entry(leaf, owner, parent)
            return
        data = (conversion or Conversion(None, None)).convert(
            leaf, shard, () if conversion is None else self._path()
        )
        if isinstance(data, Leaf):
            self._entry(data, owner, parent)
            return
        self.check_depth(parent.depth + _SHARD_DEPTH)
        self.list_head(2)
        self.indexed(TYPED, self.type_index(Kind(SHARD, 1, None)))
        tiles: Any = data.pop("tiles")
        self.map_head(len(data) + 1)
        for key, item in data.items():
            self.text(key)
            self.plain(item)
        self.text("tiles")
        self.list_head(len(tiles))
        for tile in tiles:
            index = self._entry(tile, owner, parent)
            assert self.entries is not None
            self.entries.add_tile(index)

    def _entry(self, leaf: Leaf, owner: object, parent: Open) -> int:
        """Give the leaf an entry in the table, unless it has one, and write a mention of that."""
        if self.entries is None:
            self.entries = Entries()
        entries = self.entries
        index = entries.index_of(leaf, owner, parent.inside & IN_EXACT != 0)
        if index == MANY and not (self._has_paused or self._is_sketch):
            self._has_paused = pause()  # until the end of the walk
        if self.names_leaves and index == len(entries.paths):
            entries.paths.append(self._path())
        self.mention(index, leaf.flags, entries.alias_of(index, owner))
        return index

    def _path(self) -> Path:
        steps = self.path()
        for position in range(len(steps)):
            step = steps[position]
            if type(step) is not str and type(step) is not int and type(step) is not Aside:
                steps[position] = step_of(Walk(self._config.registry).outline(step))
        return tuple(steps)


def _start_of(container: Any) -> list[object]:
    """What stands for a long container in a sketch. Many members may hold the same one."""
    items = container.items() if type(container) is dict else container
    return [len(container), *(() if type(container) is set else islice(items, _SKETCH_ITEMS - 1))]
