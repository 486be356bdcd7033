"""Space for bodies that pass through: memory within a budget, and temporary files past it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator

from tensorpost.buffers.body import CHUNK_SIZE, Body
from tensorpost.buffers.memory import Bytes, copy_into, scratch
from tensorpost.errors import TransferError, UsageError, check_count, printable, show_error

DEFAULT_MEMORY_BUDGET = 256 << 20


class Budget:
    """A number of bytes, each lent until its borrower is collected."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = size
        self._lock = threading.RLock()  # a finalizer may run while it is held

    def has_room(self, size: int) -> bool:
        return size <= self._free

    def lend(self, size: int, borrower: object) -> bool:
        """Take `size` bytes for as long as `borrower` lives. False if there are too few."""
        with self._lock:
            if size > self._free:
                return False
            self._free -= size
        weakref.finalize(borrower, self._take_back, size).atexit = False
        return True

    def _take_back(self, size: int) -> None:
        with self._lock:
            self._free += size


class SpillPolicy:
    """Where a provider keeps bodies that pass through it. See `Provider.spill_policy`.

    Args:
        memory_budget: The bytes that may be in memory at once.
        spill_dir: The folder for the rest. By default, the system's temporary folder.

    Raises:
        ValueError: The budget is no number of bytes, or the folder does not exist.
    """

    def __init__(
        self,
        memory_budget: int = DEFAULT_MEMORY_BUDGET,
        spill_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        check_count("memory_budget", memory_budget, 0)
        if spill_dir is not None and not os.path.isdir(spill_dir):
            shown = printable(repr(spill_dir))
            raise UsageError(f"spill_dir={shown} is not a folder; create it first")
        self._budget, self._folder = Budget(memory_budget), spill_dir


class Spool(Body):
    """A body that is written here, in any order. Only what was written may be read."""

    def __init__(self, size: int, spill: SpillPolicy) -> None:
        self.size = size
        self._memory = scratch(size) if spill._budget.lend(size, self) else None
        if self._memory is None:
            import tempfile

            try:
                self._file = tempfile.TemporaryFile(dir=spill._folder)  # noqa: SIM115 - closed with us
            except OSError as error:
                raise _no_room(error) from error
            self._seeking = threading.Lock()
            weakref.finalize(self, self._file.close)

    def write(self, offset: int, data: Bytes) -> None:
        if self._memory is not None:
            copy_into(self._memory, offset, data)
            return
        try:
            with self._seeking:
                self._file.seek(offset)
                self._file.write(data)
                self._file.flush()
        except OSError as error:
            raise _no_room(error) from error

    def views(self, start: int, stop: int) -> Iterator[Bytes]:
        for offset in range(start, stop, CHUNK_SIZE):
            n = min(CHUNK_SIZE, stop - offset)
            if self._memory is not None:
                yield self._memory[offset : offset + n]
                continue
            with self._seeking:
                self._file.seek(offset)
                data = self._file.read(n)
            yield data


def _no_room(error: OSError) -> TransferError:
    return TransferError(
        f"cannot spill to disk ({show_error(error)}); free some space, or choose another spill_dir="
    )
