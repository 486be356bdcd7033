"""Pairing the arrays of a message with those of a live value, as `into=` and `base=` need.

The two outlines are followed side by side, a step at a time, so no path is ever spelled out unless
an error needs it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorpost.arrays.lazy import Lazy
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.libraries import is_module
from tensorpost.arrays.shards import as_shard
from tensorpost.errors import Path, TensorpostError, UsageError, show_error
from tensorpost.registry.binding import Binding
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import Walk, parts_of
from tensorpost.wire.boxes import Box, box_at, contains, whole, within
from tensorpost.wire.outline import ArrayNode, LiveNode, TypedNode
from tensorpost.wire.paths import NODES, steps, unwrapped
from tensorpost.wire.specs import Shape

# Arrays of these types are typed nodes only if they are not dense.
NOT_DENSE = ("torch.Tensor", "torch.nn.Parameter", "numpy.ndarray")
EXTRA_STATE = "_extra_state"  # the end of the key of what get_extra_state gives
COMPILED = re.compile(r"(?<![^.])_orig_mod\.")  # what torch.compile adds to the keys of a module


@dataclass(frozen=True, slots=True, eq=False)
class LiveArray:
    """The `box` of an array of this `shape` is in `leaf`. The user knows it as `value`."""

    value: Any
    leaf: Leaf
    shape: Shape
    box: Box

    def part(self, box: Box) -> Leaf | None:
        """None unless all of `box` is here."""
        if box == self.box:
            return self.leaf
        return self.leaf.box(within(box, self.box)) if contains(self.box, box) else None


@dataclass(frozen=True, slots=True, eq=False)
class Pair:
    """What lies at one path. `own` is a LiveArray, `...`, a node that is not dense, or None."""

    trail: Any  # None, or the trail to the parent and the last step
    sent: Any
    own: Any

    @property
    def path(self) -> Path:
        return path_of(self.trail)


def path_of(trail: Any) -> Path:
    path = []
    while trail is not None:
        trail, step = trail
        path.append(step)
    return tuple(reversed(path))


def state_of(module: Any, sent: Any, trail: Any) -> dict[Any, Any]:
    """A module's state dict, under the keys that the message has for it."""
    state = module.state_dict()
    return {key: state[name] for name, key in keys_in(steps(sent), state).items()}


def keys_in(sent: Mapping[Any, Any], names: Iterable[str]) -> dict[str, str]:
    """The message's key for each of a module's. A compiled one also takes its inner module's."""
    keys = {name: name for name in names}
    if compiled := [name for name in keys if name not in sent and COMPILED.search(str(name))]:
        theirs = {COMPILED.sub("", key): key for key in sent if type(key) is str}
        for name in compiled:
            inner = COMPILED.sub("", name)
            keys[name] = theirs.get(inner, inner)
    return keys


class _ArrayWalk(Walk):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self._modules: dict[int, TypedNode] = {}

    def whole_module(self, module: Any, binding: Binding) -> TypedNode:
        """The node of a module that was sent as an object, and not as a state dict."""
        if id(module) not in self._modules:
            self._modules[id(module)] = self.typed(
                object(), *parts_of(binding, binding.decomposer.decompose(module))
            )
        return self._modules[id(module)]

    def other(self, value: Any) -> Any:
        if isinstance(value, Lazy):
            raise UsageError("it holds Lazy values; call tensorpost.fetch on it first")
        if value is ... or is_module(value):  # how a module is opened depends on the message
            return LiveNode(value)
        node = super().other(value)
        if type(node) is not LiveNode:
            return node
        if node.leaf is not None:
            shape = node.leaf.spec.shape
            node.leaf = LiveArray(value, node.leaf, shape, whole(shape))
        elif (shard := as_shard(value)) is not None:
            local = self.outline(shard.local)
            if type(local) is not LiveNode or local.leaf is None:
                return local
            box = box_at(shard.offset, local.leaf.shape)
            node.leaf = LiveArray(value, local.leaf.leaf, shard.shape, box)
        return node


def pair_arrays(
    root: Any,
    value: Any,
    registry: Registry,
    argument: str,
    open_module: Callable[[Any, Any, Any], Any] = state_of,
) -> list[Pair]:
    """A pair for each path at which the outline `root` or `value` has an array."""
    try:
        return list(_pairs(root, value, _ArrayWalk(registry), open_module, argument == "base"))
    except Exception as error:
        ours = isinstance(error, TensorpostError)
        why = "it nests too deeply" if isinstance(error, RecursionError) else show_error(error)
        raise UsageError(f"{argument}= cannot be used: {why}") from None if ours else error


def _pairs(
    root: Any,
    value: Any,
    walk: _ArrayWalk,
    open_module: Callable[[Any, Any, Any], Any],
    is_base: bool,
) -> Iterator[Pair]:
    """The parts of a sparse or quantized tensor can be the base of a delta, but not a target."""
    pending: list[tuple[Any, Any, Any]] = [(None, root, walk.outline(value))]
    seen: dict[tuple[int, int], Any] = {}
    while pending:
        trail, sent, own = pending.pop()
        own = _opened(own, sent, trail, walk, open_module)
        array = own.leaf if type(own) is LiveNode else None
        sent = unwrapped(sent)
        if type(own) is LiveNode and own.value is ...:
            yield Pair(trail, sent, ...)
            continue
        is_array = type(sent) is ArrayNode and sent.spec.is_array
        if type(own) is TypedNode and own.name in NOT_DENSE and own.children and not is_base:
            yield Pair(trail, sent if is_array else None, own)
            continue
        if is_array or array is not None:
            yield Pair(trail, sent if is_array else None, array)
        if (id(sent), id(own)) not in seen:
            seen[id(sent), id(own)] = own
            theirs, ours = steps(sent), steps(own)
            for step in reversed({**theirs, **ours}):
                first, second = theirs.get(step), ours.get(step)
                if type(first) in NODES or type(second) in NODES:
                    pending.append(((trail, step), first, second))


def _opened(own: Any, sent: Any, trail: Any, walk: _ArrayWalk, open_module: Any) -> Any:
    """The node that a path goes on in."""
    passed = set()
    while id(own) not in passed:
        passed.add(id(own))
        if type(own) is LiveNode and is_module(own.value):
            binding = walk.registry._for_type(type(own.value))
            if binding is not None and type(sent) is TypedNode and sent.name == binding.name:
                own = walk.whole_module(own.value, binding)
            else:
                own = walk.outline(open_module(own.value, sent, trail))
        elif type(own) is TypedNode and own.name.startswith("tensorpost.") and sent is None:
            return None  # a frame or an exception that merely stands in the target
        elif type(own) is TypedNode and len(own.children) == 1 and own.name not in NOT_DENSE:
            own = own.children[0]
    return own
