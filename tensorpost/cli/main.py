"""The command line: its arguments, and its errors as one line and an exit code."""

from __future__ import annotations

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from tensorpost import __version__
from tensorpost.buffers.cursor import COMPILED
from tensorpost.cli import convert, describe, diff, move, pull, verify
from tensorpost.cli.output import BAD_DATA, INTERRUPTED, UNREACHABLE, USAGE, complain, emit
from tensorpost.errors import (
    MissingExtraError,
    MissingFileError,
    TensorpostError,
    TransferError,
    UsageError,
)

_EXIT_CODES = (
    "exit codes: 0 done, 1 damaged, unsuitable or different data, 2 wrong usage, "
    "3 network or disk failure"
)
_CHECKPOINT = (
    "a file of messages, a safetensors file, a pickle, a torch file, or a folder of shards; "
    "a path or an fsspec URL"
)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tensorpost",
        description="Look at, check, convert and move checkpoints.",
        epilog=_EXIT_CODES,
    )
    build = "compiled" if COMPILED else "plain Python, not compiled"
    parser.add_argument("--version", action="version", version=f"{__version__} ({build})")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: object, summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, epilog=_EXIT_CODES)
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        added.set_defaults(run=run)
        return added

    command("inspect", describe.run, "show the tree, with dtypes, shapes and sizes").add_argument(
        "path", help=_CHECKPOINT
    )
    command("verify", verify.run, "check every byte, and name the damaged tensors").add_argument(
        "path", help=_CHECKPOINT
    )
    differ = command("diff", diff.run, "name the keys that differ between two checkpoints")
    differ.add_argument("first", help=_CHECKPOINT)
    differ.add_argument("second", help="the one to compare it with")
    converter = command("convert", convert.run, "write a checkpoint in another format")
    converter.add_argument("source", help=_CHECKPOINT + "; or an .npy or .npz file")
    converter.add_argument(
        "target", help="its ending chooses the format: .tp, .safetensors, .npz or .pt"
    )
    converter.add_argument("--max-shard-size", metavar="SIZE", help="write shards, such as of 5GB")
    converter.add_argument(
        "--select",
        action="append",
        metavar="KEY",
        help="convert only what is at this key, such as `model`; repeat it to go deeper",
    )
    converter.add_argument(
        "--preset",
        action="append",
        default=[],
        metavar="LIBRARY",
        help="let a pickle restore the classes of sklearn, scipy or torch; it may be repeated",
    )
    pull.add_arguments(
        command("pull", pull.run, "keep a safetensors checkpoint at a topic's newest version")
    )
    server = command("serve", move.serve_files, "serve a file or a folder until interrupted")
    server.add_argument("path", help="a file, or a folder whose files are all served")
    server.add_argument(
        "--host", default="127.0.0.1", help="where to listen (default: %(default)s)"
    )
    server.add_argument("--port", type=int, default=0, help="default: a free one")
    server.add_argument(
        "--insecure",
        action="store_true",
        help="let in anyone who reaches the address, with no secret in the URL",
    )
    getter = command(
        "get", move.get_files, "download from `tensorpost serve`; run it again to resume"
    )
    getter.add_argument("url", help="what `tensorpost serve` printed")
    getter.add_argument("target", nargs="?", default=".", help="a file or a folder (default: here)")
    for side in (server, getter):
        side.add_argument(
            "--token",
            default=os.environ.get("TENSORPOST_TOKEN") or None,
            help="a shared secret; set TENSORPOST_TOKEN instead to keep it out of `ps`",
        )
        side.add_argument("--certfile", help="this side's TLS certificate")
        side.add_argument("--keyfile", help="its key, if it is not in that file")
        side.add_argument(
            "--cafile", help="the authority that the other side's certificate must be from"
        )
    return parser


def _exit_code(error: Exception) -> int:
    if isinstance(error, (UsageError, MissingExtraError, MissingFileError)):
        return USAGE
    return UNREACHABLE if isinstance(error, (TransferError, OSError)) else BAD_DATA


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            code: int = arguments.run(arguments)
        return code
    except KeyboardInterrupt:
        return INTERRUPTED
    except (TensorpostError, OSError) as error:
        emit(arguments, {"error": type(error).__name__, "message": str(error)}, [])
        complain(error)
        return _exit_code(error)
