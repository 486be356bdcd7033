"""Running a command on each message of a file that holds several, as `write` makes."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from tensorpost.checkpoint.opening import Checkpoint
from tensorpost.cli.output import BAD_DATA, OK, emit, show_size
from tensorpost.errors import DecodeError
from tensorpost.wire.limits import DEFAULT_LIMITS

Report = tuple[dict[str, Any], Iterable[str]]  # for --json, and for people


def report_on(
    arguments: argparse.Namespace, first: Checkpoint, examine: Callable[[Checkpoint], Report]
) -> int:
    """Print what `examine` finds in the file's messages, and return the exit code."""
    if not first.is_followed:
        result, text = examine(first)
        emit(arguments, result, text)
        return OK if result.get("ok", True) else BAD_DATA
    results: list[dict[str, Any]] = []
    lines: list[str] = []
    size, end, torn = first.spans[0][0].size, 0, None
    try:
        for number, checkpoint in enumerate(first.messages(DEFAULT_LIMITS), 1):
            result, text = examine(checkpoint)
            start, stop = checkpoint.extent
            if not arguments.json:
                lines += [f"message {number:,}, at byte {start:,}:", *(f"  {t}" for t in text)]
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
    emit(arguments, {"ok": is_ok, "size": size, "messages": results, "torn": torn}, lines)
    return OK if is_ok else BAD_DATA
