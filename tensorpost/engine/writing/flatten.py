"""`flatten`: from a value to its tree, its type names and its leaves. `tree/` has the walk.

One walk is usually enough. A value is walked again in three rare cases:

- A run turns out to hold a cycle, or to hide a path that is needed. The next walk makes no runs.
- There are values to pickle. The first walk only collects them, so that those which share objects
  can share a pickle.
- Repeats of equal text or tuples make the message so short that a reader's budget would not cover
  the work of restoring it. The next walk writes copies of those.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Final

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.collector import pause, resume
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.refusals import Refusal, explain
from tensorpost.engine.writing.tree.kinds import Replace, Substitution
from tensorpost.engine.writing.tree.stack import NeedsRows
from tensorpost.engine.writing.tree.walker import Walker
from tensorpost.errors import EncodeError, LimitError, Path, show_error
from tensorpost.wire.boxes import Box
from tensorpost.wire.budget import OverBudgetError
from tensorpost.wire.limits import DEFAULT_LIMITS, MAX_CHAIN
from tensorpost.wire.node_type import NodeType
from tensorpost.wire.nodes import Node
from tensorpost.wire.outline import outline_of_tree
from tensorpost.wire.specs import Shape
from tensorpost.wire.tree import VERSION
from tensorpost.wire.views import View

_NO_VIEWS: Mapping[int, View] = {}
_MAX_ARRAYS, _MAX_BYTES = DEFAULT_LIMITS.max_arrays, DEFAULT_LIMITS.max_bytes


class Flattened:
    """A value taken apart. The tree names `types` and `leaves` by their positions.

    Attributes:
        version: The format of the tree.
        exact: The indices of the leaves inside built-in types, which nothing may round.
        tile_order: By a leaf's key, a sort key that puts like tiles side by side.
        views: By a leaf's index, where it lies in another leaf. It has its own bytes all the same,
            so a container that stores no views can treat it as an ordinary array.
        paths: The first path of each leaf, if `flatten` was asked for them.
    """

    __slots__ = ("exact", "leaves", "paths", "tile_order", "tree", "types", "version", "views")

    def __init__(
        self,
        tree: bytes,
        version: int,
        types: tuple[tuple[str, int], ...],
        leaves: list[Leaf],
        exact: Collection[int] = (),
        tile_order: Mapping[Hashable, tuple[Shape, Box]] | None = None,
        views: Mapping[int, View] = _NO_VIEWS,
        paths: Sequence[Path] = (),
    ) -> None:
        self.tree: Final = tree
        self.version: Final = version
        self.types: Final = types
        self.leaves: Final = leaves
        self.exact: Final = exact
        self.tile_order: Final = tile_order
        self.views: Final = views
        self.paths: Final = paths

    def outline(self) -> Node:
        """The tree's outline. The index of each of its pieces is that of a leaf."""
        return _outline(self, [NodeType(*row) for row in self.types])

    def with_leaves(self, leaves: list[Leaf]) -> Flattened:
        """The same value, with other leaves that have the same elements."""
        rest = self.exact, self.tile_order, self.views, self.paths
        return Flattened(self.tree, self.version, self.types, leaves, *rest)


def _outline(flat: Flattened, types: list[NodeType]) -> Node:
    return outline_of_tree(flat.tree, flat.version, types, [leaf.spec for leaf in flat.leaves])


def flatten(
    value: object,
    config: EncodeConfig,
    substitute: Callable[[type], Replace | None] | None = None,
    named: bool = False,
    for_digest: bool = False,
) -> Flattened:
    """Take a value apart. No array is read.

    Args:
        value: Any value. It may also hold leaves, and the typed nodes of an outline.
        config: The checked options.
        substitute: It is asked once for each class, and may return a function that gives what to
            write in place of each of its values.
        named: Record the path of each leaf.
        for_digest: Write the tree by which `digest` is defined.

    Raises:
        EncodeError: A part of the value cannot travel. The error gives its path.
    """
    substitution = None if substitute is None else Substitution(substitute)
    try:
        walker = Walker(config, not for_digest, substitution, named, for_digest)
        try:
            return _flattened(walker, value, config)
        except OverBudgetError:
            walker = walker.fresh(True)
            walker.copies_values = True
        return _flattened(walker, value, config)
    except Refusal as refusal:
        raise explain(refusal, value, config.registry, config.shared) from refusal.__cause__
    except LimitError as error:
        raise EncodeError(f"cannot encode obj, since no receiver would take it: {error}") from None
    except RecursionError:
        raise EncodeError(
            "cannot encode obj: Python's recursion limit was reached; "
            "send a flatter value, or raise that with sys.setrecursionlimit"
        ) from None
    except OverflowError as overflow:
        raise EncodeError(f"cannot encode obj: {overflow}; send it as bytes") from None
    except RuntimeError as change:
        text = f"cannot encode obj, which may be changing: {show_error(change)}"
        raise EncodeError(text) from change


def _flattened(walker: Walker, value: object, config: EncodeConfig) -> Flattened:
    if config.allow_pickle:
        walker.unknown = []
    walker = _walked(walker, value)
    if walker.unknown:
        walker = _walked(_with_pickles(walker, config), value)
    is_paused = walker.entries is not None and pause(len(walker.entries.leaves))
    try:
        return _finished(walker)
    finally:
        resume(is_paused)


def _walked(walker: Walker, value: object) -> Walker:
    try:
        walker.run(value)
        return walker
    except NeedsRows:
        pass
    again = walker.fresh(False)
    again.unknown = None if walker.unknown is None else []
    again.run(value)
    return again


def _with_pickles(survey: Walker, config: EncodeConfig) -> Walker:
    """The walker that writes the pickles which `survey` has only collected."""
    from tensorpost.codecs.pickled import joint_items

    joint = None
    if config.shared and survey.unknown:
        met = [survey.memo.value(number) for number in range(survey.memo.count)]
        joint = joint_items(survey.unknown, met, config.registry)
    walker = survey.fresh(survey.uses_runs and joint is None)
    walker.joint = joint
    return walker


def _finished(walker: Walker) -> Flattened:
    tree, types = walker.tree(), () if walker.types is None else tuple(walker.types)
    entries = walker.entries
    if entries is None:
        flat = Flattened(tree, VERSION, types, [])
    else:
        order = None if walker.conversion is None else walker.conversion.order
        views = _NO_VIEWS if walker.for_digest else entries.views()
        exact = entries.exact or ()
        flat = Flattened(tree, VERSION, types, entries.leaves, exact, order, views, entries.paths)
    if not walker.for_digest and (entries is not None or walker.budget is not None):
        _check_as_a_reader(walker, flat)
    return flat


def _check_as_a_reader(walker: Walker, flat: Flattened) -> None:
    """Raise LimitError if a reader with default limits would."""
    array_bytes = 0
    for leaf in flat.leaves:
        array_bytes += leaf.size
    if len(flat.leaves) > _MAX_ARRAYS:
        raise LimitError(
            f"it has over {_MAX_ARRAYS:,} arrays; stack small ones, or send it in parts"
        )
    if array_bytes + len(flat.tree) > _MAX_BYTES:
        raise LimitError(f"it has over {_MAX_BYTES >> 40} TiB; send it in parts")
    if walker.budget is not None:
        for index in flat.views:
            array_bytes -= flat.leaves[index].size
        walker.budget.settle(len(flat.tree), array_bytes)
    if walker.types is not None and walker.links > MAX_CHAIN // 2:
        types = [NodeType(*row) for row in walker.types]
        for node_type, kind in zip(types, walker.types.values(), strict=True):
            node_type.frees_recursively = kind.frees_recursively
        _outline(flat, types)  # reading it measures the chains
