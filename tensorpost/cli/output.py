"""What the commands share: their result, and their progress bar."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from tensorpost.errors import printable

OK, BAD_DATA, USAGE, UNREACHABLE, INTERRUPTED = 0, 1, 2, 3, 130


def emit(arguments: argparse.Namespace, result: dict[str, Any], lines: Iterable[str]) -> None:
    """Print the result. A closed pipe, as in `| head`, must not change the exit code."""
    try:
        if arguments.json:
            print(json.dumps(result))
        else:
            for line in lines:
                print(printable(line, 2000))
        sys.stdout.flush()
    except BrokenPipeError:
        _discard(sys.stdout)


def complain(text: object) -> None:
    """Print one line about an error or a warning."""
    try:
        print(f"tensorpost: {printable(str(text), 4000)}", file=sys.stderr, flush=True)
    except BrokenPipeError:
        _discard(sys.stderr)


def _discard(stream: TextIO) -> None:
    """Python flushes the stream at exit, and a failure there would become the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def wants_bar() -> bool:
    return sys.stderr.isatty() and importlib.util.find_spec("tqdm") is not None


def show_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
