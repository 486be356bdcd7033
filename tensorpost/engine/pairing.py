"""Pairing the arrays of a message with those of a live value, as `into=` and `base=` need.

The message's outline and the value are followed side by side, and the value is opened one level at
a time. No path is spelled out unless an error needs it, and no level uses Python's stack.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Final, TypeAlias

from tensorpost.arrays.lazy import Lazy
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.libraries import is_module
from tensorpost.arrays.matching import keys_in
from tensorpost.arrays.shards import as_shard
from tensorpost.errors import Aside, Path, TensorpostError, UsageError, show_error
from tensorpost.registry.binding import Binding
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import ATOMS, Walk, parts_of
from tensorpost.wire.boxes import Box, box_at, contains, within
from tensorpost.wire.limits import MAX_DEPTH
from tensorpost.wire.nodes import NODES, ArrayNode, Node, TypedNode
from tensorpost.wire.paths import ARGUMENTS, EXTRA, keyed_steps, steps, unwrapped
from tensorpost.wire.specs import Shape

# Arrays of these types are typed nodes only if they are not dense.
NOT_DENSE = ("torch.Tensor", "torch.nn.Parameter", "numpy.ndarray")

Trail: TypeAlias = "tuple[Trail, object] | None"  # the trail to the parent, and the last step
Steps: TypeAlias = dict[object, object]
OpenModule: TypeAlias = Callable[[Any, Node, Trail], Mapping[Any, object]]

_NO_STEPS: Steps = {}
_ROOT = object()  # the step to the root, which no path shows


class LiveArray:
    """The `box` of an array of this `shape` is in `leaf`. The user knows it as `value`."""

    __slots__ = ("address", "box", "leaf", "shape", "value")

    def __init__(self, value: object, leaf: Leaf, shape: Shape, box: Box) -> None:
        self.value: Final = value
        self.leaf: Final = leaf
        self.shape: Final = shape
        self.box: Final = box
        self.address = 0  # the leaf's, once it is known to be a target

    def part(self, box: Box) -> Leaf | None:
        """Return a view of this box of the array, or None unless all of it is here."""
        if box == self.box:
            return self.leaf
        return self.leaf.box(within(box, self.box)) if contains(self.box, box) else None


class Unopened:
    """A part of a target whose arrays must not be written in place, and the node that was sent."""

    __slots__ = ("is_array", "sent", "value")

    def __init__(self, value: object, sent: Node, is_array: bool) -> None:
        self.value: Final = value
        self.sent: Final = sent
        self.is_array: Final = is_array  # one that is not dense, such as a sparse or meta tensor


class Pair:
    """What lies at one path: the message's array or None, and the live value's part.

    That part is a `LiveArray`, an `Unopened`, or None if it has no array there.
    """

    __slots__ = ("own", "parent", "sent", "step")

    def __init__(
        self, parent: Trail, step: object, sent: ArrayNode | None, own: LiveArray | Unopened | None
    ) -> None:
        self.parent: Final = parent
        self.step: Final = step
        self.sent: Final = sent
        self.own: Final = own

    @property
    def path(self) -> Path:
        return path_of((self.parent, self.step))


def path_of(trail: Trail) -> Path:
    path = []
    while trail is not None:
        trail, step = trail
        if step is not _ROOT:
            path.append(step)
    return tuple(reversed(path))


def state_of(module: Any, sent: Node, trail: Trail) -> dict[str, object]:
    """Return a module's state dict, under the keys that the message has for it."""
    state = module.state_dict()
    return {key: state[name] for name, key in keys_in(steps(sent), state).items()}


@lru_cache(256)
def _is_taken_whole(cls: type) -> bool:
    """Whether writing the arrays of such a value would change other values, or not all of it.

    pandas and scipy share arrays between values that count as copies. A tensor that wraps others
    has state beside them.
    """
    homes = (f"{base.__module__}." for base in cls.__mro__)
    is_shared = any(home.startswith(("pandas.", "scipy.sparse.")) for home in homes)
    return is_shared or hasattr(cls, "__tensor_flatten__")


class _Level:
    """Two containers at one path, and the message's items that are still to be visited."""

    __slots__ = ("items", "otherwise", "ours", "trail")

    def __init__(self, trail: Trail, theirs: Steps, ours: Steps) -> None:
        self.trail, self.ours = trail, ours
        self.otherwise = ours.get(...)  # `...: ...` stands for all other keys
        for step in ours:
            if step not in theirs:
                theirs = {**theirs, **{step: None for step in ours if step not in theirs}}
                break
        self.items: Iterator[tuple[object, Any]] = iter(theirs.items())


class Pairing:
    """One pass over an outline and a live value.

    Attributes:
        pairs: One for each path at which either has an array, in order.
        as_new: The nodes for which the value has `...`.
        may_copy: Whether a decomposer or a backend was asked that may give copies of arrays.
    """

    __slots__ = (
        "_bindings",
        "_is_base",
        "_levels",
        "_open_module",
        "_registry",
        "_seen",
        "as_new",
        "may_copy",
        "pairs",
    )

    def __init__(
        self,
        root: Node,
        value: object,
        registry: Registry,
        argument: str,
        open_module: OpenModule = state_of,
    ) -> None:
        self.pairs: list[Pair] = []
        self.as_new: list[Node] = []
        self.may_copy = False
        self._registry, self._open_module = registry, open_module
        self._is_base = argument == "base"  # which is only read, so all of it can be opened
        self._bindings: dict[type, Binding] = {}  # of the types that have given a leaf
        self._seen: dict[tuple[int, int], object] = {}  # it keeps the values alive
        self._levels: list[_Level] = []
        try:
            self._visit(None, _ROOT, root, value)
            self._run()
        except Exception as error:
            ours = isinstance(error, TensorpostError)
            why = "it nests too deeply" if isinstance(error, RecursionError) else show_error(error)
            raise UsageError(f"{argument}= cannot be used: {why}") from None if ours else error

    def _run(self) -> None:
        levels = self._levels
        while levels:
            level, depth = levels[-1], len(levels)
            for step, sent in level.items:
                self._visit(level.trail, step, sent, level.ours.get(step, level.otherwise))
                if len(levels) > depth:
                    break
            else:
                levels.pop()

    def _visit(self, parent: Trail, step: object, sent: Node, own: object) -> None:
        cls = type(own)
        if cls in ATOMS:
            if type(sent) not in NODES:
                return
            own = None
        first = own
        for _ in range(MAX_DEPTH):  # a value's data may be another value, at the same path
            if own is None or cls is dict or cls is list or cls is tuple:
                self._enter(parent, step, sent, first, self._steps(own))
                return
            binding = self._bindings.get(cls)
            data = None if binding is None else binding.decomposer.decompose(own)
            if isinstance(data, Leaf):
                leaf = data
                own = LiveArray(own, leaf, leaf.spec.shape, leaf.spec.box)
            else:
                own = self._opened(parent, step, sent, own)
            cls = type(own)
            if cls is LiveArray or cls is Unopened or own is ...:
                self._arrive(parent, step, sent, own)
                return
            if cls is _Parts:
                self._enter(parent, step, sent, first, own.steps)  # type: ignore[attr-defined]
                return
        raise RecursionError

    def _arrive(self, parent: Trail, step: object, sent: Node, own: Any) -> None:
        if own is ...:
            if sent is not None:
                self.as_new.append(sent)
            return
        array = _array_in(sent)
        self.pairs.append(Pair(parent, step, array, own))
        if array is None and type(own) is LiveArray:
            self._enter(parent, step, sent, own, _NO_STEPS)

    def _enter(self, parent: Trail, step: object, sent: Node, own: object, ours: Steps) -> None:
        array = _array_in(sent)
        if array is not None:
            self.pairs.append(Pair(parent, step, array, None))
        key = id(sent), id(own)
        if key not in self._seen:
            if len(self._levels) > 10 * MAX_DEPTH:  # a decomposer can make values without end
                raise RecursionError
            self._seen[key] = own
            theirs: Any = sent if type(sent) is dict and _has_text_keys(sent) else steps(sent)
            self._levels.append(_Level((parent, step), theirs, ours))

    def _steps(self, value: Any) -> Steps:
        """Return the items of a live list, tuple or dict, by the steps that an outline has."""
        if value is None:
            return _NO_STEPS
        if type(value) is not dict:
            return dict(enumerate(value))
        if _has_text_keys(value):
            return value
        walk, found = Walk(self._registry), dict[object, object]()
        keys = [key for key in value if key is not ...]
        outlined = {walk.outline(key): value[key] for key in keys}
        for position, (step, node, item) in enumerate(keyed_steps(outlined)):
            if type(node) in NODES:
                found[Aside(f"key {position}")] = keys[position]
            found[step] = item
        if value.get(...) is ...:
            found[...] = ...
        return found

    def _opened(self, parent: Trail, step: object, sent: Node, value: object) -> object:
        """Return what stands for a value that is no plain container, or None if nothing does."""
        cls = type(value)
        if value is ...:
            return value
        if isinstance(value, Lazy):
            raise UsageError("it holds Lazy values; call tensorpost.fetch on it first")
        binding = self._registry._for_type(cls)
        if binding is None or not binding.built_in:
            if is_module(value):
                is_sent_whole = type(sent) is TypedNode and binding and sent.name == binding.name
                if not is_sent_whole:
                    return self._open_module(value, sent, (parent, step))
            elif (shard := as_shard(value)) is not None:
                local = self._opened(parent, step, sent, shard.local)
                if type(local) is not LiveArray:
                    return local
                return LiveArray(value, local.leaf, shard.shape, box_at(shard.offset, local.shape))
        if not self._is_base and _is_taken_whole(cls):  # type: ignore[arg-type]
            return Unopened(value, sent, False)
        if binding is None:
            return None
        data = binding.decomposer.decompose(value)
        if isinstance(data, Leaf):
            self._bindings[cls] = binding
            self.may_copy |= binding.name not in NOT_DENSE
            return LiveArray(value, data, data.spec.shape, data.spec.box)
        if binding.name in NOT_DENSE and not self._is_base:
            return Unopened(value, sent, True)
        if sent is None and binding.name.startswith("tensorpost.") and binding.decomposer.exact:
            return None  # such as an exception or a generator that merely stands in the target
        self.may_copy |= not (binding.built_in and binding.container)
        _, arguments, children = parts_of(binding, data)
        if len(children) == 1:
            return None if type(children[0]) in ATOMS else children[0]
        found: Steps = {ARGUMENTS: list(arguments)} if arguments else {}
        return _Parts({**self._steps(children[0]), **found, EXTRA: children[1]})


class _Parts:
    """The items, arguments and extra of a container that was taken apart."""

    __slots__ = ("steps",)

    def __init__(self, found: Steps) -> None:
        self.steps = found


def _array_in(sent: Node) -> ArrayNode | None:
    if type(sent) is TypedNode:
        sent = unwrapped(sent)
    if type(sent) is not ArrayNode:
        return None
    array = sent
    return array if array.spec.is_array else None


def _has_text_keys(mapping: Mapping[Any, object]) -> bool:
    for key in mapping:  # noqa: SIM110 - a generator is several times slower once compiled
        if type(key) is not str:
            return False
    return True


def pair_arrays(root: Node, value: object, registry: Registry, argument: str) -> list[Pair]:
    """Return a pair for each path at which the outline `root` or `value` has an array."""
    return Pairing(root, value, registry, argument).pairs
