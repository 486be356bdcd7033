"""`tensorpost inspect`. It reads headers only."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from itertools import chain

from tensorpost.checkpoint.container import Checkpoint
from tensorpost.checkpoint.opening import open_checkpoint
from tensorpost.cli.output import OK, emit, show_size
from tensorpost.cli.several import Report, report_on
from tensorpost.engine import ReadContainer, outline_of
from tensorpost.errors import printable
from tensorpost.message.inspector import summarize
from tensorpost.registry.reduced import REDUCTION
from tensorpost.wire.boxes import show_box
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.nodes import NODES, ArrayNode, TypedNode
from tensorpost.wire.paths import step_of

_SHOWN_ITEMS = 8  # of a list with no array in it
_DEEPEST_INDENT = 40
_WARNINGS = {
    "lossy": "lossy: its floats are quantized",
    "pickle": "holds a pickle, which can run code",
    "signed": "signed",
}


def run(arguments: argparse.Namespace) -> int:
    checkpoint = open_checkpoint(arguments.path, DEFAULT_LIMITS)
    if isinstance(checkpoint, Checkpoint):
        return report_on(arguments, checkpoint, _describe)
    facts = {"size": checkpoint.size, "has_digests": checkpoint.has_checksums, "format": "pickle"}
    summary, lines = _report(checkpoint, {**facts, "names": checkpoint.names}, in_files=True)
    emit(arguments, summary, chain(lines, (f"asks for {name}" for name in checkpoint.names)))
    return OK


def _describe(checkpoint: Checkpoint) -> Report:
    parts = [checkpoint, *checkpoint.ranks]
    facts: dict[str, object] = {
        "size": sum(reader.size for part in parts for reader, _ in part.spans),
        "has_digests": checkpoint.has_digests,
    }
    if checkpoint.headers:
        facts["metadata"] = checkpoint.metadata
    return _report(checkpoint, facts, in_files=bool(checkpoint.headers))


def _report(container: ReadContainer, facts: dict[str, object], in_files: bool) -> Report:
    """With `in_files`, the bodies are ranges of files, and not references to a provider."""
    messages, root = list(container.messages()), outline_of(container)
    summary = summarize(messages, root)
    summary.update(facts)
    if in_files:
        summary["references"] = []
        for array in summary["arrays"]:
            array["reference"] = None

    def lines() -> Iterator[str]:
        yield from _tree_lines(root)
        count = sum(len(message.table.entries) for message in messages)
        yield f"{count:,} arrays, {show_size(summary['nbytes'])}"
        for reference in summary["references"]:
            yield f"reference {reference['id']}, {show_size(reference['size'])}"
        yield from (text for fact, text in _WARNINGS.items() if summary[fact])

    return summary, lines()


def _tree_lines(root: object) -> Iterator[str]:
    """A line for each node, indented by its depth. A shared node is spelled out only once."""
    shown: set[int] = set()
    pending: list[tuple[int, str, object]] = [(0, "obj", root)]
    while pending:
        depth, label, node = pending.pop()
        text, children = _line(node, shown)
        indent = "  " * min(depth, _DEEPEST_INDENT)
        yield f"{indent}..." if node is ... else f"{indent}{printable(label)}: {text}"
        pending += [(depth + 1, *child) for child in reversed(children)]


def _line(node: object, shown: set[int]) -> tuple[str, list[tuple[str, object]]]:
    """What a node is, and its children with their labels."""
    name = ""
    while type(node) in NODES and node != ():
        if id(node) in shown:
            return "the same object as above", []
        shown.add(id(node))
        if not (isinstance(node, TypedNode) and node.children):
            break
        name, node = name or _class_of(node), node.children[0]
    if isinstance(node, ArrayNode):
        return f"{name and name + ' of '}{_array_text(node)}", []
    if not isinstance(node, (dict, list, tuple)):
        return f"{name and name + ' '}{_short(node)}", []
    pairs = list(node.items() if isinstance(node, dict) else enumerate(node))
    is_plain = not isinstance(node, dict) and all(isinstance(i, (int, float, str)) for i in node)
    if is_plain and len(pairs) > _SHOWN_ITEMS:
        pairs[_SHOWN_ITEMS:] = [("", ...)]
    children = [(key if isinstance(key, str) else _short(key), child) for key, child in pairs]
    return f"{name or type(node).__name__} of {len(node):,}", children


def _class_of(node: TypedNode) -> str:
    """A pickled object's class is the first argument of its node."""
    target = node.arguments[0] if node.name == REDUCTION and node.arguments else None
    return target.name if isinstance(target, TypedNode) else node.name


def _array_text(node: ArrayNode) -> str:
    spec, entries = node.spec, [piece.entry for piece in node.pieces]
    text = f"{spec.kind} {spec}"
    text += f" at {show_box(node.box)} of {list(node.shape)}" if node.is_shard else ""
    text += f", {show_size(spec.nbytes)}" + f", in {len(entries)} tiles" * (len(entries) > 1)
    if encoding := next((entry.encoding for entry in entries if entry.encoding), None):
        text += f", as {encoding.name} in {show_size(sum(entry.size for entry in entries))}"
    return text


def _short(value: object) -> str:
    if type(value) in NODES:  # a step's size is bounded, whatever the node shares
        value = step_of(value)
        if type(value) is not tuple:
            return printable(str(value), 80)
    value = value[:80] if isinstance(value, str) else value
    try:
        return f"{len(value):,} bytes" if isinstance(value, bytes) else printable(repr(value), 80)
    except (ValueError, RecursionError):  # such as an int with too many digits to print
        return type(value).__name__
