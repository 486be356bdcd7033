"""Resolving all the `Lazy`s of a tree: at once, or in batches."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Generator, Hashable, Iterator, MappingView
from itertools import accumulate
from typing import Any

from tensorpost.arrays.lazy import Lazy
from tensorpost.arrays.libraries import on_callers_stream
from tensorpost.engine.reading.lazy import arrays_in, find_lazies, given, resolve
from tensorpost.errors import Path, UsageError, check_count
from tensorpost.transfer.download import QUIET, AnyFlag, Controls, Flag, Progress, reporter

Batch = list[tuple[Path, Lazy]]


def _find(tree: object) -> Batch:
    if isinstance(tree, (Iterator, MappingView)) and not isinstance(tree, io.IOBase):
        raise UsageError("a tree is a container, not an iterator or a view; pass list(tree)")
    return find_lazies(tree)


def _controls(found: Batch, progress: Progress, cancel: Flag | None) -> Controls:
    """What is not given here stays as it was given to `decode`."""
    decoded = arrays_in(found[0][1])[0].origin.controls
    progress = decoded.progress if progress is None else progress
    return Controls(progress, decoded.cancel if cancel is None else cancel, decoded.timeout)


def fetch(
    tree: object,
    *,
    progress: Progress = None,
    cancel: Flag | None = None,
    into: object = None,
    strict: bool = True,
    cast: bool = False,
) -> Any:
    """Return `tree` with its `Lazy`s downloaded. `tree` itself is not changed.

    Example: `encoder = fetch(decode(message, source=url, lazy=True)["encoder"])`

    Args:
        tree: What `decode(lazy=True)` gave, a part of it, or any container of `Lazy`s.
        progress: As for `decode`. By default, what `decode` was given.
        cancel: Likewise.
        into: A module or a value like `tree`, whose arrays are filled in place.
        strict: As for `decode`, with `into`. It is enough to give it to either call.
        cast: Likewise.

    Raises:
        DecodeError: `into` does not match, or an array is damaged.
        TransferError: The arrays could not be downloaded.
    """
    options = given(progress=progress, cancel=cancel, into=into, strict=strict, cast=cast)
    found = _find(tree)
    if found:
        return resolve(tree, _controls(found, progress, cancel), options)
    if into is not None:
        raise UsageError("the tree has no Lazy to fill into= with; decode it with lazy=True")
    return tree


def iter_fetch(
    tree: object,
    *,
    batch_bytes: int = 32 << 20,
    progress: Progress = None,
    cancel: Flag | None = None,
) -> Generator[dict[Path, Any], None, None]:
    """Yield the `Lazy`s of `tree` as `{path: value}` batches, while the next one downloads.

    A batch has about `batch_bytes`, and tied arrays share one. The other options are `fetch`'s.
    """
    check_count("batch_bytes", batch_bytes, 1)
    given(progress=progress, cancel=cancel)
    found = _find(tree)
    return _download(
        _batches(found, batch_bytes), _controls(found, progress, cancel) if found else QUIET
    )


def _batches(found: Batch, batch_bytes: int) -> list[Batch]:
    """Tied arrays share a batch, so that they come once and stay tied."""
    batches: list[Batch] = []
    homes: dict[Hashable, Batch] = {}
    room = 0
    for path, lazy in found:
        identities = [entry.identity for entry in arrays_in(lazy)]
        home = next((homes[identity] for identity in identities if identity in homes), None)
        if home is None:
            if lazy.nbytes > room or not batches:
                batches.append([])
                room = batch_bytes
            home = batches[-1]
            room -= lazy.nbytes
        home.append((path, lazy))
        homes.update(dict.fromkeys(identities, home))
    return batches


def _size(batch: Batch) -> int:
    entries = {entry.identity: entry for _, lazy in batch for entry in arrays_in(lazy)}
    return sum(entry.nbytes for entry in entries.values())


def _download(batches: list[Batch], controls: Controls) -> Generator[dict[Path, Any], None, None]:
    if not batches:
        return
    starts = list(accumulate(map(_size, batches), initial=0))
    abandoned = threading.Event()
    with reporter(controls.progress, starts[-1]) as report:

        def download(position: int) -> dict[Path, object]:
            def progress(done: int, total: int) -> None:
                start, stop = starts[position : position + 2]
                report(start + (stop - start) * done // (total or 1))

            paths, lazies = zip(*batches[position], strict=True)
            each = Controls(progress, AnyFlag(controls.cancel, abandoned), controls.timeout)
            values = resolve(list(lazies), each, {})
            assert isinstance(values, list)
            return dict(zip(paths, values, strict=True))

        ahead = _Ahead(download, 0)
        try:
            for position in range(1, len(batches) + 1):
                current = ahead
                current.wait()
                if position < len(batches) and current.succeeded():
                    ahead = _Ahead(download, position)
                yield current.take()
        finally:
            abandoned.set()
            ahead.wait()


class _Ahead:
    """One batch, downloading on a thread. Once taken, it is the caller's alone."""

    def __init__(self, download: Callable[[int], dict[Path, object]], position: int) -> None:
        self._outcome: list[Any] = []

        def run() -> None:
            try:
                self._outcome.append(download(position))
            except BaseException as error:
                self._outcome.append(error)

        # No daemon: one that is inside torch when the interpreter ends would abort the process.
        self._thread = threading.Thread(
            target=on_callers_stream(run), name="tensorpost-prefetch", daemon=False
        )
        self._thread.start()

    def wait(self) -> None:
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(0.2)  # on Windows, Ctrl-C does not break an endless join

    def succeeded(self) -> bool:
        return not isinstance(self._outcome[0], BaseException)

    def take(self) -> dict[Path, object]:
        if not self.succeeded():
            raise self._outcome.pop()
        batch: dict[Path, object] = self._outcome.pop()
        return batch
