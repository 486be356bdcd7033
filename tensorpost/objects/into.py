"""`into=`: filling arrays that already exist."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tensorpost.arrays.leaves import Leaf
from tensorpost.codecs.libraries import copy_array, library
from tensorpost.errors import DecodeError, Path, show_path
from tensorpost.objects.arrival import Arrival, stored_order
from tensorpost.objects.build import TENSOR_NAMES
from tensorpost.objects.paths import survey
from tensorpost.registry.registry import Registry
from tensorpost.transfer.download import Controls
from tensorpost.wire.outline import TypedNode
from tensorpost.wire.specs import ARRAY_KINDS

_NOT_DENSE = (*TENSOR_NAMES, "numpy.ndarray")
_OVERLAP_WORK: Any = 100_000


class Destination:
    """A target that has been checked against a message."""

    def __init__(self, arrival: Arrival, target: Any, registry: Registry) -> None:
        self._arrival = arrival
        self._leaves: dict[int, dict[Any, Leaf]] = {}  # by entry, then by tie
        self.placed: dict[int, Any] = {}  # by ordinal
        leaves, outline = survey(target, registry, "into")
        again = survey(target, registry, "into")[0]
        typed = [(tuple(path), node) for path, node in outline.nodes() if type(node) is TypedNode]
        problems = [
            f"{show_path(path)}: the target is sparse, quantized, meta, or an array of objects"
            for path, node in typed
            if node.name in _NOT_DENSE and node.children
        ]
        problems += [
            f"{show_path(path)}: the target gives a copy here, not its own array"
            for path, leaf in leaves.items()
            if path not in again or again[path].key != leaf.key
        ]
        unwanted = {path for path, node in typed if node.name == "builtins.ellipsis"}
        problems += self._match(leaves, unwanted)
        if problems:
            raise DecodeError(
                "into= does not match the message, and nothing was written; make the target match, "
                "or put ... in it where arrays are to come as new ones:\n  " + "\n  ".join(problems)
            )

    def _match(self, leaves: dict[Path, Leaf], unwanted: set[Path]) -> Iterator[str]:
        entries = self._arrival.entries
        fillers: dict[Any, tuple[int, Path, Leaf]] = {}
        sent, skipped = set(), []
        for path, node in self._arrival.outline().entries():
            spec, leaf = entries[node.index].spec, leaves.get(path)
            if spec.kind not in ARRAY_KINDS:
                continue
            if unwanted and any(path[:n] in unwanted for n in range(len(path) + 1)):
                skipped.append(node)
                continue
            sent.add(path)
            if leaf is None or (leaf.spec.dtype, leaf.spec.shape) != (spec.dtype, spec.shape):
                has = leaf.spec if leaf else "no array"
                yield f"{show_path(path)}: the message has {spec}, and the target {has}"
                continue
            self.placed[node.ordinal] = leaf.value
            self._leaves.setdefault(node.index, {})[leaf.key] = leaf
            if reason := library(leaf.spec.kind).why_unfillable(leaf.value):
                yield f"{show_path(path)}: the target {reason}"
            if leaf.key is not None:
                index, first, _ = fillers.setdefault(leaf.key, (node.index, path, leaf))
                if index != node.index:
                    yield f"{show_path(path)}: tied to {show_path(first)} in the target only"
        for node in skipped:
            if ties := self._leaves.get(node.index):
                self.placed[node.ordinal] = next(iter(ties.values())).value
        for path, leaf in leaves.items():
            # A file may leave out the second name of a tied weight.
            if path not in sent and leaf.key not in fillers:
                yield f"{show_path(path)}: the target has {leaf.spec}, and the message no array"
        yield from _overlaps([(path, leaf) for _, path, leaf in fillers.values()])

    def fill(self, controls: Controls) -> dict[int, Any]:
        """Return new values for the entries that have no place in the target."""
        arrival = self._arrival
        others = [index for index in range(len(arrival.entries)) if index not in self._leaves]
        windows = {index: arrival.allocate(index, arrival.spec(index)) for index in others}
        for index, ties in self._leaves.items():
            leaf = next(iter(ties.values()))
            windows[index] = library(leaf.spec.kind).window(
                leaf.value, stored_order(arrival.entries[index])
            )
            if index in arrival.bases:
                arrival.bases[index].in_place = arrival.bases[index].key == leaf.key
        arrival.fill(windows, controls)
        for first, *rest in (ties.values() for ties in self._leaves.values()):
            for leaf in rest:
                copy_array(first, leaf)
        return {index: windows[index].value for index in others}


def _overlaps(arrays: list[tuple[Path, Leaf]]) -> Iterator[str]:
    spans = []
    for path, leaf in arrays:
        device, memory = library(leaf.spec.kind).footprint_of(leaf.value)
        steps = sorted(
            (abs(s), n) for s, n in zip(memory.strides, memory.shape, strict=True) if n > 1
        )
        reach = memory.itemsize
        for stride, size in steps:
            if stride < reach:
                yield f"{show_path(path)}: the target overlaps itself, as an expanded array does"
                break
            reach += stride * (size - 1)
        below = sum(min(0, s) * (n - 1) for s, n in zip(memory.strides, memory.shape, strict=True))
        start = memory.ctypes.data + below
        spans.append((device, start, start + reach, path, memory))
    spans.sort(key=lambda span: span[:2])
    for position, (device, _, stop, path, memory) in enumerate(spans):
        for later in range(position + 1, len(spans)):
            other_device, start, _, other_path, other = spans[later]
            if other_device != device or start >= stop:
                break
            if np.may_share_memory(memory, other, _OVERLAP_WORK):
                yield f"{show_path(other_path)}: overlaps {show_path(path)} in the target"
