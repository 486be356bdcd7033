"""`inspect`: what a message holds, without decoding it."""

from __future__ import annotations

import math
from typing import Any

from tensorpost.errors import printable, show_path
from tensorpost.wire.dtypes import show_dtype
from tensorpost.wire.header import VERSION
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.outline import EntryNode, Outline, TypedNode
from tensorpost.wire.table import PICKLE, Table


def inspect(data: Any, *, limits: Limits | None = None) -> dict[str, Any]:
    """A description made of JSON's types. It needs no torch, source, key or registered type."""
    message = data if type(data) is Message else open_message(data, limits or DEFAULT_LIMITS)
    table = message.table
    outline = Outline(message.tree, table.types, len(table.entries))
    return {
        "format": VERSION,
        "size": message.head_size + table.attached_size(),
        "nbytes": sum(entry.spec.nbytes for entry in table.entries),
        "signed": message.signed,
        "pickle": any(name == PICKLE for name, _ in table.types),
        "types": sorted({name for name, _ in table.types}),
        "references": [{"id": b.ref, "size": b.size} for b in table.bodies if b.ref is not None],
        "arrays": [
            {"path": show_path(path), **_entry(table, node)} for path, node in outline.entries()
        ],
        "tree": _plain(outline.root, table),
    }


def _entry(table: Table, node: EntryNode) -> dict[str, Any]:
    entry = table.entries[node.index]
    return {
        "index": node.index,
        "kind": entry.spec.kind,
        "dtype": show_dtype(entry.spec.dtype),
        "shape": list(entry.spec.shape),
        "nbytes": entry.spec.nbytes,
        "stored": entry.size,
        "encoding": entry.encoding and entry.encoding.name,
        "reference": table.bodies[entry.body].ref,
    }


def _plain(node: Any, table: Table) -> Any:
    """What JSON lacks becomes a text in angle brackets, or a dict with one such key."""
    if isinstance(node, (list, tuple)):
        return [_plain(item, table) for item in node]
    if isinstance(node, dict):
        return {_key(key, table): _plain(item, table) for key, item in node.items()}
    if isinstance(node, EntryNode):
        spec = table.entries[node.index].spec
        return f"<{spec.kind} {spec}>"
    if isinstance(node, TypedNode):
        if not node.children:
            return f"<class {node.name}>"
        data = node.children[0] if node.children[1:] in ([], [None]) else node.children
        return {f"<{node.name}>": _plain(data, table)}
    if isinstance(node, bytes):
        return f"<{len(node)} bytes>"
    if isinstance(node, float) and not math.isfinite(node):
        return f"<{node}>"
    if isinstance(node, int) and node.bit_length() > 4096:
        return f"<int of {node.bit_length()} bits>"
    return node


def _key(key: Any, table: Table) -> str:
    if isinstance(key, str):
        return key
    return f"<{printable(repr(key if isinstance(key, bytes) else _plain(key, table)))}>"
