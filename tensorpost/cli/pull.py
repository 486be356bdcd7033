"""`tensorpost pull`: keep a safetensors checkpoint in a folder at a topic's newest version.

The checkpoint that is there is loaded first. The subscriber tells from its arrays' sums which
version it holds, so even a new process downloads only deltas. Each version is saved as one file,
which takes the place of the one before in one step.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import time

import safetensors

import tensorpost as tp
from tensorpost.cli.output import OK, complain, emit, wants_bar
from tensorpost.storage.folders import is_url, show_location

_FILE = "model.safetensors"
_PAUSE_AFTER_FAULT = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("place", help="the server's URL, the folder or the bucket with the topic")
    parser.add_argument("topic", help="the publisher's topic")
    parser.add_argument("folder", help=f"where to keep {_FILE}; other files are left alone")
    parser.add_argument("--follow", action="store_true", help="keep going until interrupted")
    parser.add_argument("--select", metavar="KEY", help="take only this part, such as `model`")
    parser.add_argument(
        "--timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="how long to wait for a first version, or for data (default: %(default)g)",
    )
    parser.add_argument(
        "--token", help="the server's token; set TENSORPOST_TOKEN instead to keep it out of `ps`"
    )
    parser.add_argument("--key-file", metavar="FILE", help="holds the key of a signed topic")


def run(arguments: argparse.Namespace) -> int:
    folder = os.path.expanduser(arguments.folder)
    if is_url(folder) or os.path.isfile(folder):
        raise tp.UsageError(f"{show_location(folder)} is not a folder on this machine; name one")
    mirror = _Mirror(_subscriber(arguments), folder, arguments)
    if not arguments.follow:
        mirror.update()
        return OK
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        mirror.follow()
    return OK


def _subscriber(arguments: argparse.Namespace) -> tp.Subscriber:
    key, token = None, arguments.token
    if arguments.key_file is not None:
        with open(os.path.expanduser(arguments.key_file), "rb") as file:
            key = file.read()
    if token is None and arguments.place.lower().startswith(("http://", "https://")):
        token = os.environ.get("TENSORPOST_TOKEN") or None
    return tp.Subscriber(
        arguments.place,
        arguments.topic,
        token=token,
        timeout=arguments.timeout,
        key=key,
        select=arguments.select,
        progress=wants_bar(),
    )


class _Mirror:
    """A folder's checkpoint, with one copy of it in memory."""

    def __init__(self, subscriber: tp.Subscriber, folder: str, arguments: argparse.Namespace):
        self._subscriber, self._folder, self._arguments = subscriber, folder, arguments
        self._path = os.path.join(folder, _FILE)
        self._is_behind = True  # whether the file may lack what the subscriber has

    def follow(self) -> None:
        """A trainer that is slow or restarting, or a version that is damaged, is waited out."""
        said = None
        while True:
            try:
                if not self._is_behind:
                    self._subscriber.wait()
                self.update()
                said = None
            except (tp.TransferError, tp.CorruptError) as error:
                is_idle = isinstance(error, tp.TransferTimeoutError) and not self._is_behind
                if not is_idle and str(error) != said:
                    complain(f"{(said := str(error))}; trying again")
                time.sleep(_PAUSE_AFTER_FAULT)

    def update(self) -> None:
        subscriber, self._is_behind = self._subscriber, True
        is_first = subscriber.version is None
        try:
            subscriber.pull(into=self._stored() if is_first else subscriber.value)
        except (tp.DecodeError, tp.UsageError):  # the version has other keys, shapes or dtypes
            subscriber.pull()
        metadata = {"topic": self._arguments.topic, "version": str(subscriber.version)}
        if subscriber.changed or not self._is_saved(metadata):
            tp.save(subscriber.value, self._path, metadata=metadata)
        self._is_behind = False
        count, shown = len(subscriber.changed), show_location(self._path)
        result = {"version": subscriber.version, "path": self._path, "changed": subscriber.changed}
        line = f"{shown} is at version {subscriber.version}; arrays changed: {count:,}"
        emit(self._arguments, result, [line])

    def _stored(self) -> object:
        """A checkpoint that is missing or damaged only costs a full copy."""
        with contextlib.suppress(tp.TensorpostError):
            return tp.load(self._folder)
        return None

    def _is_saved(self, metadata: dict[str, str]) -> bool:
        """A file that needs no change is left alone, so that no engine reloads it for nothing."""
        with contextlib.suppress(tp.TensorpostError, OSError, safetensors.SafetensorError):
            with safetensors.safe_open(self._path, "numpy") as file:
                found = file.metadata() or {}
            if metadata.items() <= found.items():
                stored = tp.load(self._path, mmap=True)
                return tp.digest(stored) == tp.digest(self._subscriber.value)
        return False
