"""`tensorpost diff`: name the keys that differ between two checkpoints."""

from __future__ import annotations

import argparse
from collections import Counter

from tensorpost.checkpoint.comparing import Change, compare
from tensorpost.checkpoint.container import READ_ADVICE, Checkpoint
from tensorpost.checkpoint.naming import dotted
from tensorpost.checkpoint.opening import open_checkpoint
from tensorpost.cli.output import BAD_DATA, OK, emit
from tensorpost.engine import DEFAULT_DECODE, outline_of
from tensorpost.errors import Path, show_path
from tensorpost.storage.folders import file_errors
from tensorpost.wire.limits import DEFAULT_LIMITS


def run(arguments: argparse.Namespace) -> int:
    first, second = _outline(arguments.first), _outline(arguments.second)
    with file_errors("read the files", READ_ADVICE):
        found = compare(first, second)
    uses = Counter(map(dotted, [*found.missing, *found.new, *(path for path, _ in found.changed)]))

    def name(path: Path) -> str:
        """The keys 1 and "1" have one dotted name, as do a nested dict and its flattened twin."""
        return dotted(path) if uses[dotted(path)] == 1 else show_path(path)

    missing, new = [name(path) for path in found.missing], [name(path) for path in found.new]
    lines = [f"missing: {key}" for key in missing] + [f"new: {key}" for key in new]
    lines += [f"changed: {name(path)}: {_in_words(change)}" for path, change in found.changed]
    changed = [{"key": name(path), **_as_json(change)} for path, change in found.changed]
    total = f"{len(missing):,} missing, {len(new):,} new, {len(changed):,} changed"
    result = {"equal": not lines, "missing": missing, "new": new, "changed": changed}
    emit(arguments, result, [*lines, total] if lines else ["equal"])
    return BAD_DATA if lines else OK


def _outline(path: str) -> object:
    checkpoint = open_checkpoint(path, DEFAULT_LIMITS)
    if isinstance(checkpoint, Checkpoint):
        checkpoint.refuse_part()
    root = outline_of(checkpoint)
    checkpoint.check_wanted(root, DEFAULT_DECODE.controls)
    return root


def _share(change: Change) -> float | None:
    return (
        None if change.changed is None or not change.elements else change.changed / change.elements
    )


def _as_json(change: Change) -> dict[str, object]:
    return {
        "first": change.first,
        "second": change.second,
        "elements": change.elements,
        "changed_elements": change.changed,
        "share": _share(change),
        "largest_difference": change.largest,
        "not_finite": change.not_finite,
    }


def _in_words(change: Change) -> str:
    share = _share(change)
    parts = (
        [] if change.first == change.second and share else [f"{change.first} -> {change.second}"]
    )
    if share is not None:
        parts.append(f"{change.changed:,} of {change.elements:,} elements ({100 * share:.3g} %)")
        if change.largest is not None:
            parts.append(f"largest difference {change.largest:.6g}")
        if change.not_finite:
            parts.append(f"{change.not_finite:,} by infinity or NaN")
    return ", ".join(parts)
