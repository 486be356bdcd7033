"""Run a command on each value of a file that holds several, as `write` and `save` can make."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable

from tensorpost.checkpoint.container import Checkpoint
from tensorpost.checkpoint.opening import values_in_file
from tensorpost.cli.output import BAD_DATA, OK, emit, show_size
from tensorpost.errors import DecodeError
from tensorpost.wire.limits import DEFAULT_LIMITS

Report = tuple[dict[str, object], Iterable[str]]  # for --json, and for people


def report_on(
    arguments: argparse.Namespace, first: Checkpoint, examine: Callable[[Checkpoint], Report]
) -> int:
    """Print what `examine` finds in the file's values, and return the exit code."""
    result, lines = examine_all(first, examine)
    emit(arguments, result, lines)
    return OK if result.get("ok", True) else BAD_DATA


def examine_all(first: Checkpoint, examine: Callable[[Checkpoint], Report]) -> Report:
    """Join the reports on `first` and on the values after it, and say where a torn one starts."""
    if not first.is_followed:
        return examine(first)
    results: list[dict[str, object]] = []
    lines: list[str] = []
    size, end, torn = first.spans[0][0].size, 0, None
    try:
        for number, checkpoint in enumerate(values_in_file(first, DEFAULT_LIMITS), 1):
            result, text = examine(checkpoint)
            start, stop = checkpoint.extent or (0, size)
            lines += [f"message {number:,}, at byte {start:,}:", *(f"  {line}" for line in text)]
            results.append({**result, "offset": start, "size": stop - start})
            end = stop
    except DecodeError as error:
        torn = {"offset": end, "size": size - end, "reason": str(error)}
    count = f"{len(results):,} message{'' if len(results) == 1 else 's'}"
    if torn is None:
        lines.append(f"{count}, {show_size(size)}")
    else:
        lines += [
            f"message {len(results) + 1:,}, at byte {end:,}: {torn['reason']}",
            f"torn: the complete part, {count}, ends at byte {end:,}, and the file at {size:,}",
        ]
    is_ok = torn is None and all(result.get("ok", True) for result in results)
    return {"ok": is_ok, "size": size, "messages": results, "torn": torn}, lines
