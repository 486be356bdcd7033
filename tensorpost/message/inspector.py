"""`inspect`: what a message holds, without decoding it."""

from __future__ import annotations

import math
from typing import Any

from tensorpost.buffers.collector import pause, resume
from tensorpost.errors import Path, printable, show_path
from tensorpost.wire.boxes import show_box
from tensorpost.wire.dtypes import show_dtype
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits
from tensorpost.wire.message import Message, budget_for, open_message
from tensorpost.wire.nodes import NODES, ArrayNode, Node, Piece, TypedNode
from tensorpost.wire.outline import read_outline
from tensorpost.wire.paths import arrays, nodes, pieces
from tensorpost.wire.specs import ArraySpec
from tensorpost.wire.table import PICKLE
from tensorpost.wire.views import VIEW

_LONG_TEXT = 256
_MAX_DEPTH = 128  # the json module cannot write much more


def inspect(data: object, *, limits: Limits | None = None) -> dict[str, Any]:
    """Describe a message in JSON's types. It needs no torch, source, key or registered type.

    The result has the `format`, the `size`, the arrays' `nbytes`, whether it is `signed`, is
    `lossy` or holds a `pickle`, and its `types`, `references`, `arrays` and `tree`.

    Example: `inspect(message)["nbytes"]`

    Raises:
        CorruptError: The message is damaged.
    """
    message = data if type(data) is Message else open_message(data, limits or DEFAULT_LIMITS)
    is_paused = pause(len(message.table.entries))
    try:
        with budget_for([message], limits or DEFAULT_LIMITS):
            return summarize([message], read_outline(message))
    finally:
        resume(is_paused)


def summarize(messages: list[Message], root: Node) -> dict[str, Any]:
    """Describe these messages, whose joined outline is `root`."""
    types: set[str] = set()
    references = []
    size, nbytes, is_lossy = 0, 0, False
    for message in messages:
        table = message.table
        types.update([name for name, _ in table.types])
        references += [{"id": b.ref, "size": b.size} for b in table.bodies if b.ref is not None]
        size += message.head_size + table.attached_size()
        for entry in table.entries:
            nbytes += entry.spec.nbytes
            is_lossy |= entry.encoding is not None and entry.encoding.is_lossy
    summary = _Summary(root)
    return {
        "format": max([message.version for message in messages]),
        "size": size,
        "nbytes": nbytes,
        "signed": True in [message.signed for message in messages],
        "lossy": is_lossy,
        "pickle": PICKLE in types,
        "types": sorted(types),
        "references": references,
        "arrays": summary.arrays(),
        "tree": summary.plain(root, 0),
    }


class _Summary:
    """What JSON lacks becomes a text in angle brackets, or a dict with one such key."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._shown: set[int] = set()
        self._paths: dict[int, str] | None = None
        self._texts: dict[ArraySpec, tuple[str, str]] = {}

    def _texts_of(self, spec: ArraySpec) -> tuple[str, str]:
        """Return the dtype and the whole spec as text. Many arrays have the same."""
        if spec not in self._texts:
            self._texts[spec] = show_dtype(spec.dtype), f"<{spec.kind} {spec}>"
        return self._texts[spec]

    def arrays(self) -> list[dict[str, object]]:
        """Return a row for each mention of an entry."""
        rows = []
        for path, node in arrays(self._root):
            if node.entry is not None:
                rows.append(self._row(path, node.message, node.index))
            else:
                rows += [self._row((*path, *at), p.message, p.index) for at, p in _tiles(node)]
        return rows

    def _row(self, path: Path, message: Message, index: int) -> dict[str, object]:
        entry = message.table.entries[index]
        spec = entry.spec
        return {
            "path": show_path(path),
            "index": index,
            "kind": spec.kind,
            "dtype": self._texts_of(spec)[0],
            "shape": list(spec.shape),
            "nbytes": spec.nbytes,
            "stored": entry.size,
            "encoding": VIEW if entry.view else entry.encoding and entry.encoding.name,
            "reference": message.table.bodies[entry.body].ref,
        }

    def plain(self, node: Node, depth: int) -> object:
        """Return a node in JSON's types."""
        if type(node) is ArrayNode:
            array = node
            text = self._texts_of(array.spec)[1]
            if array.is_shard:
                return f"{text[:-1]} at {show_box(array.box)} of {list(array.shape)}>"
            return text
        if (type(node) in NODES and node != ()) or (type(node) is str and len(node) >= _LONG_TEXT):
            if depth >= _MAX_DEPTH:
                return "<nested too deeply to show>"
            if id(node) in self._shown:
                return f"<same as {self._path_of(node)}>"
            self._shown.add(id(node))
        if isinstance(node, (list, tuple)):
            return [self.plain(item, depth + 1) for item in node]
        if isinstance(node, dict):
            return {self._key(k, depth): self.plain(item, depth + 1) for k, item in node.items()}
        return self._typed(node, depth + 1) if isinstance(node, TypedNode) else _atom(node)

    def _typed(self, node: TypedNode, depth: int) -> object:
        if not node.children:
            return f"<class {node.name}>"
        data = node.children[0] if node.children[1:] in ([], [None]) else node.children
        arguments = self.plain(node.arguments, depth) if node.arguments else None
        parts = self.plain(data, depth)
        return {f"<{node.name}>": parts if arguments is None else [arguments, parts]}

    def _key(self, key: Node, depth: int) -> str:
        if isinstance(key, str):
            return key
        shown = key if isinstance(key, bytes) else self.plain(key, depth + 1)
        return f"<{printable(repr(shown))}>"

    def _path_of(self, node: Node) -> str:
        if self._paths is None:
            self._paths = {id(found): show_path(path) for path, found in nodes(self._root)}
        return self._paths.get(id(node), "above")


def _tiles(node: ArrayNode) -> list[tuple[Path, Piece]]:
    """Return the node's own pieces, each with the steps that tell it from the others."""
    return pieces(node.replace(attributes=None))


def _atom(value: object) -> object:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if isinstance(value, float) and not math.isfinite(value):
        return f"<{value}>"
    if isinstance(value, int) and value.bit_length() > 4096:
        return f"<int of {value.bit_length()} bits>"
    return value
