"""`tensorpost inspect`. It reads headers only."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from tensorpost.cli.output import show_size
from tensorpost.cli.several import Report, report_on
from tensorpost.errors import printable
from tensorpost.files.opening import Checkpoint, open_checkpoint
from tensorpost.inspector import inspect
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.outline import EntryNode, Outline, TypedNode
from tensorpost.wire.table import Table

_SHOWN_ITEMS = 8  # of a list with no array in it


def run(arguments: argparse.Namespace) -> int:
    return report_on(arguments, open_checkpoint(arguments.path, DEFAULT_LIMITS), _describe)


def _describe(checkpoint: Checkpoint) -> Report:
    table, headers = checkpoint.message.table, checkpoint.headers
    summary = inspect(checkpoint.message)
    summary["size"] = sum(reader.size for reader, _ in checkpoint.spans)
    summary["has_digests"] = checkpoint.has_digests
    if headers:
        summary["references"] = []
        for array in summary["arrays"]:
            array["reference"] = None
        summary["metadata"] = checkpoint.metadata

    def lines() -> Iterator[str]:
        root = Outline(checkpoint.message.tree, table.types, len(table.entries)).root
        yield from _lines("obj", root, table, "")
        yield f"{len(table.entries):,} arrays, {show_size(summary['nbytes'])}"
        for reference in summary["references"]:
            yield f"reference {reference['id']}, {show_size(reference['size'])}"
        if summary["pickle"]:
            yield "holds a pickle, which can run code"
        if summary["signed"]:
            yield "signed"

    return summary, lines()


def _lines(label: str, node: Any, table: Table, indent: str) -> Iterator[str]:
    start, name = f"{indent}{printable(label)}: ", None
    while isinstance(node, TypedNode) and node.children:
        name, node = name or node.name, node.children[0]
    if isinstance(node, EntryNode):
        entry = table.entries[node.index]
        encoded = f", as {entry.encoding.name} in {show_size(entry.size)}" if entry.encoding else ""
        kind = entry.spec.kind if name is None else f"{name} of {entry.spec.kind}"
        yield f"{start}{kind} {entry.spec}, {show_size(entry.spec.nbytes)}{encoded}"
    elif isinstance(node, (dict, list, tuple)):
        yield f"{start}{name or type(node).__name__} of {len(node):,}"
        children = list(node.items() if isinstance(node, dict) else enumerate(node))
        is_plain = not isinstance(node, dict) and all(
            isinstance(i, (int, float, str)) for i in node
        )
        for key, child in children[:_SHOWN_ITEMS] if is_plain else children:
            yield from _lines(
                key if isinstance(key, str) else _short(key), child, table, indent + "  "
            )
        if is_plain and len(children) > _SHOWN_ITEMS:
            yield f"{indent}  ..."
    else:
        yield f"{start}{name + ' ' if name else ''}{_short(node)}"


def _short(value: Any) -> str:
    try:
        return f"{len(value):,} bytes" if isinstance(value, bytes) else printable(repr(value), 80)
    except (ValueError, RecursionError):  # such as an int with too many digits to print
        return type(value).__name__
