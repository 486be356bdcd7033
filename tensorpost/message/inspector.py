"""`inspect`: what a message holds, without decoding it."""

from __future__ import annotations

import math
from typing import Any

from tensorpost.errors import printable, show_path
from tensorpost.wire.boxes import show_box
from tensorpost.wire.dtypes import show_dtype
from tensorpost.wire.encodings import QUANTIZED
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.outline import ArrayNode, Piece, TypedNode, read_outline
from tensorpost.wire.paths import NODES, nodes, pieces
from tensorpost.wire.table import PICKLE

_LONG_TEXT = 256
_MAX_DEPTH = 128  # the json module cannot write much more


def inspect(data: Any, *, limits: Limits | None = None) -> dict[str, Any]:
    """Describe a message in JSON's types. It needs no torch, source, key or registered type.

    The result has the `format`, the `size`, the arrays' `nbytes`, whether it is `signed`, is
    `lossy` or holds a `pickle`, and its `types`, `references`, `arrays` and `tree`.

    Raises:
        CorruptError: the message is damaged.
    """
    message = data if type(data) is Message else open_message(data, limits or DEFAULT_LIMITS)
    return summarize([message], read_outline(message))


def summarize(messages: list[Message], root: Any) -> dict[str, Any]:
    """`root` is the outline of these messages together."""
    tables = [message.table for message in messages]
    types = {name for table in tables for name, _ in table.types}
    bodies = [body for table in tables for body in table.bodies]
    version = max(message.version for message in messages)
    return {
        "format": version,
        "size": sum(m.head_size + m.table.attached_size() for m in messages),
        "nbytes": sum(entry.spec.nbytes for table in tables for entry in table.entries),
        "signed": any(message.signed for message in messages),
        "lossy": any(
            e.encoding and e.encoding.name == QUANTIZED for t in tables for e in t.entries
        ),
        "pickle": PICKLE in types,
        "types": sorted(types),
        "references": [{"id": b.ref, "size": b.size} for b in bodies if b.ref is not None],
        "arrays": [{"path": show_path(path), **_entry(piece)} for path, piece in pieces(root)],
        "tree": _Summary(root, version > 1).plain(root),
    }


def _entry(piece: Piece) -> dict[str, Any]:
    entry = piece.entry
    return {
        "index": piece.index,
        "kind": entry.spec.kind,
        "dtype": show_dtype(entry.spec.dtype),
        "shape": list(entry.spec.shape),
        "nbytes": entry.spec.nbytes,
        "stored": entry.size,
        "encoding": entry.encoding and entry.encoding.name,
        "reference": piece.message.table.bodies[entry.body].ref,
    }


class _Summary:
    """What JSON lacks becomes a text in angle brackets, or a dict with one such key."""

    def __init__(self, root: Any, is_graph: bool) -> None:
        self._root, self._is_graph = root, is_graph
        self._depth = 0
        self._shown: set[int] = set()
        self._paths: dict[int, str] | None = None

    def plain(self, node: Any) -> Any:
        if self._depth >= _MAX_DEPTH and type(node) in NODES:
            return "<nested too deeply to show>"
        self._depth += 1
        shown = self._plain(node)
        self._depth -= 1
        return shown

    def _plain(self, node: Any) -> Any:
        can_be_large = (type(node) in NODES and node != ()) or (
            type(node) is str and len(node) >= _LONG_TEXT
        )
        if self._is_graph and can_be_large:
            if id(node) in self._shown:
                return f"<same as {self._path_of(node)}>"
            self._shown.add(id(node))
        if isinstance(node, (list, tuple)):
            return [self.plain(item) for item in node]
        if isinstance(node, dict):
            return {self._key(key): self.plain(item) for key, item in node.items()}
        if isinstance(node, ArrayNode):
            place = f" at {show_box(node.box)} of {list(node.shape)}" if node.is_shard else ""
            return f"<{node.spec.kind} {node.spec}{place}>"
        if isinstance(node, TypedNode):
            if not node.children:
                return f"<class {node.name}>"
            data = node.children[0] if node.children[1:] in ([], [None]) else node.children
            return {f"<{node.name}>": self._parts(node, data)}
        if isinstance(node, bytes):
            return f"<{len(node)} bytes>"
        if isinstance(node, float) and not math.isfinite(node):
            return f"<{node}>"
        if isinstance(node, int) and node.bit_length() > 4096:
            return f"<int of {node.bit_length()} bits>"
        return node

    def _parts(self, node: TypedNode, data: Any) -> Any:
        return (
            [self.plain(node.arguments), self.plain(data)] if node.arguments else self.plain(data)
        )

    def _key(self, key: Any) -> str:
        if isinstance(key, str):
            return key
        return f"<{printable(repr(key if isinstance(key, bytes) else self.plain(key)))}>"

    def _path_of(self, node: Any) -> str:
        if self._paths is None:
            self._paths = {id(found): show_path(path) for path, found in nodes(self._root)}
        return self._paths.get(id(node), "above")
