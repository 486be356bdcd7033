"""Compare two stored values key by key, in bounded memory.

It works on outlines, so it needs neither the values' types nor torch. As for `digest`, an array
counts by its dtype, shape and bits, and not by its library, layout, ties or `requires_grad`. The
order of a dict's keys does not count, and a state dict counts as a plain dict.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorpost.engine import DEFAULT_DECODE, BoxReader
from tensorpost.errors import Aside, DecodeError, Path, brief
from tensorpost.wire.boxes import Box, runs, show_box, size_of
from tensorpost.wire.dtypes import WireDtype, show_dtype, to_numpy
from tensorpost.wire.nodes import NODES, ArrayNode, TypedNode
from tensorpost.wire.paths import ARGUMENTS, EXTRA, keyed_steps

_AT_ONCE = 1 << 20  # elements, or fewer of a wide dtype
_MOST_BYTES = 8 << 20
_ABSENT = object()

Elements = NDArray[np.generic]


@dataclass
class Change:
    """How the two values of one key differ. A count is None where elements cannot be paired."""

    first: str
    second: str
    elements: int | None = None
    changed: int | None = None
    largest: float | None = None  # of the differences that are finite numbers
    not_finite: int = 0  # how many changed elements differ by infinity or NaN

    def add(self, differences: Elements) -> None:
        finite = differences[np.isfinite(differences)]
        self.not_finite += differences.size - finite.size
        if finite.size:
            self.largest = max(self.largest or 0, finite.max().item())


@dataclass
class Differences:
    """The keys that only the first value has, that only the second has, and that have changed."""

    missing: list[Path] = field(default_factory=list)
    new: list[Path] = field(default_factory=list)
    changed: list[tuple[Path, Change]] = field(default_factory=list)


def compare(first: object, second: object) -> Differences:
    """Compare two outlines. A container that lies at several paths is compared at the first."""
    found, arrays = Differences(), _Arrays()
    pending: list[tuple[Path, object, object]] = [((), first, second)]
    seen: set[tuple[int, int]] = set()
    while pending:
        path, a, b = pending.pop()
        a, b = _without_bookkeeping(a), _without_bookkeeping(b)
        pairs = _pairs(a, b)
        if pairs is not None and (id(a), id(b)) not in seen:
            seen.add((id(a), id(b)))
            pending += reversed([((*path, *step), x, y) for step, x, y in pairs])
        elif a is _ABSENT or b is _ABSENT:
            (found.new if a is _ABSENT else found.missing).append(path)
        elif pairs is None:
            both_arrays = type(a) is ArrayNode and type(b) is ArrayNode
            if change := arrays.change(a, b) if both_arrays else _change(a, b):  # type: ignore[arg-type]
                found.changed.append((path, change))
    return found


def _without_bookkeeping(node: object) -> object:
    """A state dict's `_metadata` holds only the versions of its layers' classes."""
    if type(node) is TypedNode and node.name == "collections.OrderedDict":
        match node.children:
            case [dict(items), None]:
                return items
            case [dict(items), dict(extra)] if list(extra) == ["_metadata"]:
                return items
    return node


def _is_flat(node: object) -> bool:
    """A list of plain values, such as token IDs, counts as one key."""
    return isinstance(node, (list, tuple)) and NODES.isdisjoint(map(type, node))


def _parts(node: object) -> dict[Path, object]:
    """Map the steps below a node to its parts. A typed node's data adds no step."""
    if type(node) is TypedNode:
        parts: dict[Path, object] = dict(zip([(), (EXTRA,)], node.children, strict=False))
        return {**parts, (ARGUMENTS,): node.arguments} if node.arguments else parts
    if type(node) is dict:
        parts = {}
        for step, key, value in keyed_steps(node):
            if type(step) is Aside and step.text.startswith("value "):  # it goes by its position
                parts[(Aside(f"key of {step}"),)] = key
            parts[(step,)] = value
        return parts
    return {(i,): item for i, item in enumerate(node)} if isinstance(node, (list, tuple)) else {}


def _pairs(a: object, b: object) -> list[tuple[Path, object, object]] | None:
    """Pair the parts of two nodes, or return None if the nodes are to be compared as wholes."""
    if a is _ABSENT or b is _ABSENT:
        node = b if a is _ABSENT else a
        if not node or type(node) not in (dict, list, tuple) or _is_flat(node):
            return None
    elif type(a) is TypedNode and type(b) is TypedNode:
        if (a.name, a.kind.version) != (b.name, b.kind.version):
            return None
    elif (
        type(a) is not type(b)
        or type(a) not in (dict, list, tuple)
        or (_is_flat(a) and _is_flat(b))
    ):
        return None
    ours, theirs = _parts(a), _parts(b)
    return [(step, ours.get(step, _ABSENT), theirs.get(step, _ABSENT)) for step in ours | theirs]


def _show(node: object) -> str:
    if type(node) is ArrayNode:
        place = f" at {show_box(node.box)}" if size_of(node.box) != node.shape else ""
        kind = show_dtype(node.spec.dtype) if node.spec.is_array else node.spec.kind
        return f"{kind}{list(node.shape)}{place}"
    if type(node) is TypedNode:
        return node.name + (f" of version {node.kind.version}" if node.kind.version > 1 else "")
    if isinstance(node, (dict, list, tuple)):
        return f"{type(node).__name__} of {len(node):,}"
    return brief(node)


def _are_same(a: object, b: object) -> bool:
    """Floats count by their bits, so NaN equals itself."""
    if type(a) is float and type(b) is float:
        return struct.pack("d", a) == struct.pack("d", b)
    return type(a) is type(b) and type(a) not in NODES and a == b


def _change(a: object, b: object) -> Change | None:
    """Compare plain values, or lists of them."""
    change, pairs = Change(_show(a), _show(b)), [(a, b)]
    if isinstance(a, (list, tuple)) and isinstance(b, type(a)) and len(a) == len(b):
        pairs = list(zip(a, b, strict=True))
        change.elements = len(a)
    unequal = [pair for pair in pairs if not _are_same(*pair)]
    change.changed = None if change.elements is None else len(unequal)
    distances = (_distance(x, y) for x, y in unequal)
    change.add(np.array([distance for distance in distances if distance is not None]))
    return change if unequal else None


def _distance(a: object, b: object) -> float | None:
    if not (isinstance(a, (int, float)) and isinstance(b, (int, float))):
        return None
    try:
        return float(abs(a - b))
    except OverflowError:
        return math.inf


class _Arrays:
    """Compares arrays a box at a time. Tied arrays are read once."""

    def __init__(self) -> None:
        self._readers = BoxReader(DEFAULT_DECODE), BoxReader(DEFAULT_DECODE)
        self._known: dict[Hashable, Change | None] = {}

    def change(self, a: ArrayNode, b: ArrayNode) -> Change | None:
        key = a.key, b.key, a.shape, b.shape, a.box, b.box
        if key not in self._known:
            self._known[key] = self._compared(a, b)
        return self._known[key]

    def _compared(self, a: ArrayNode, b: ArrayNode) -> Change | None:
        change = Change(_show(a), _show(b))
        types = _numbers(a.spec.dtype), _numbers(b.spec.dtype)
        is_alike = change.first == change.second and a.spec.dtype == b.spec.dtype
        if (a.shape, a.box) != (b.shape, b.box) or not (
            is_alike or all(t is not None for t in types)
        ):
            return change
        change.elements, change.changed = math.prod(size_of(a.box)), 0
        for box in _boxes(a.box, max(a.spec.itemsize, b.spec.itemsize)):
            x, y = (np.ravel(r.read(n, box)) for r, n in zip(self._readers, (a, b), strict=True))
            if is_alike:
                differs = _bits(x) != _bits(y)
                x, y = x[differs], y[differs]
            if types[0] is None or types[1] is None:
                change.changed += x.size
                continue
            distances = _distances(x.view(types[0]), y.view(types[1]), is_alike)
            change.changed += distances.size
            change.add(distances)
        return change if change.changed or not is_alike else None


def _boxes(box: Box, itemsize: int) -> Iterator[Box]:
    size, step = size_of(box), max(1, min(_AT_ONCE, _MOST_BYTES // (itemsize or 1)))
    count = math.prod(size) if itemsize else 0
    for first in range(0, count, step):
        for run in runs(size, first, min(first + step, count)):
            yield tuple(
                (at + start, at + stop) for (start, stop), (at, _) in zip(run, box, strict=True)
            )


def _bits(elements: Elements) -> Elements:
    """Integers compare many times faster than opaque elements."""
    width = elements.itemsize
    return elements.view(f"u{width}") if width in (1, 2, 4, 8) else elements


def _numbers(wire: WireDtype) -> np.dtype[np.generic] | None:
    """Return the numpy dtype, if it is one of numbers."""
    try:
        dtype = to_numpy(wire)
    except DecodeError:  # only torch has it
        return None
    return dtype if dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes" else None


def _distances(x: Elements, y: Elements, all_differ: bool) -> Elements:
    """Return the distances of the elements that differ."""
    if all_differ and x.dtype.kind in "iu":  # a float64 would round those above 2**53
        distances: Elements = np.maximum(x, y).astype(np.uint64) - np.minimum(x, y).astype(
            np.uint64
        )
        return distances
    is_complex = "complex" in x.dtype.name or "complex" in y.dtype.name
    with np.errstate(all="ignore"):
        x, y = (elements.astype(np.complex128 if is_complex else np.float64) for elements in (x, y))
        distances = np.abs(np.subtract(x, y))
    return distances if all_differ else distances[(x != y) & ~(np.isnan(x) & np.isnan(y))]
