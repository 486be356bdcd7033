"""`tensorpost inspect`. It reads headers only."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

from tensorpost.checkpoint.opening import Checkpoint, open_checkpoint
from tensorpost.cli.output import show_size
from tensorpost.cli.several import Report, report_on
from tensorpost.errors import printable
from tensorpost.message.inspector import summarize
from tensorpost.wire.boxes import show_box
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.outline import ArrayNode, TypedNode
from tensorpost.wire.paths import NODES, step_of

_SHOWN_ITEMS = 8  # of a list with no array in it


def run(arguments: argparse.Namespace) -> int:
    return report_on(arguments, open_checkpoint(arguments.path, DEFAULT_LIMITS), _describe)


def _describe(checkpoint: Checkpoint) -> Report:
    headers, root, parts = checkpoint.headers, checkpoint.outline(), [checkpoint, *checkpoint.ranks]
    messages = checkpoint.joined_messages() if checkpoint.rank_index else [checkpoint.message]
    count = sum(len(message.table.entries) for message in messages)
    summary = summarize(messages, root)
    summary["size"] = sum(reader.size for part in parts for reader, _ in part.spans)
    summary["has_digests"] = checkpoint.has_digests
    if headers:
        summary["references"] = []
        for array in summary["arrays"]:
            array["reference"] = None
        summary["metadata"] = checkpoint.metadata

    def lines() -> Iterator[str]:
        yield from _lines("obj", root, set(), "")
        yield f"{count:,} arrays, {show_size(summary['nbytes'])}"
        for reference in summary["references"]:
            yield f"reference {reference['id']}, {show_size(reference['size'])}"
        if summary["lossy"]:
            yield "lossy: its floats are quantized"
        if summary["pickle"]:
            yield "holds a pickle, which can run code"
        if summary["signed"]:
            yield "signed"

    return summary, lines()


def _lines(label: str, node: Any, shown: set[int], indent: str) -> Iterator[str]:
    start, name = f"{indent}{printable(label)}: ", None
    while type(node) in NODES and node != ():
        if id(node) in shown:
            yield f"{start}the same object as above"
            return
        shown.add(id(node))
        if not (isinstance(node, TypedNode) and node.children):
            break
        name, node = name or node.name, node.children[0]
    if isinstance(node, ArrayNode):
        spec, entries = node.spec, [piece.entry for piece in node.pieces]
        text = f"{spec.kind} {spec}" if name is None else f"{name} of {spec.kind} {spec}"
        text += f" at {show_box(node.box)} of {list(node.shape)}" if node.is_shard else ""
        text += f", {show_size(spec.nbytes)}" + f", in {len(entries)} tiles" * (len(entries) > 1)
        if encoding := next((entry.encoding for entry in entries if entry.encoding), None):
            text += f", as {encoding.name} in {show_size(sum(entry.size for entry in entries))}"
        yield start + text
    elif isinstance(node, (dict, list, tuple)):
        yield f"{start}{name or type(node).__name__} of {len(node):,}"
        children = list(node.items() if isinstance(node, dict) else enumerate(node))
        is_plain = not isinstance(node, dict) and all(
            isinstance(i, (int, float, str)) for i in node
        )
        for key, child in children[:_SHOWN_ITEMS] if is_plain else children:
            yield from _lines(
                key if isinstance(key, str) else _short(key), child, shown, indent + "  "
            )
        if is_plain and len(children) > _SHOWN_ITEMS:
            yield f"{indent}  ..."
    else:
        yield f"{start}{name + ' ' if name else ''}{_short(node)}"


def _short(value: Any) -> str:
    if type(value) in NODES:  # a step's size is bounded, whatever the node shares
        value = step_of(value)
        if type(value) is not tuple:
            return printable(str(value), 80)
    value = value[:80] if isinstance(value, str) else value
    try:
        return f"{len(value):,} bytes" if isinstance(value, bytes) else printable(repr(value), 80)
    except (ValueError, RecursionError):  # such as an int with too many digits to print
        return type(value).__name__
