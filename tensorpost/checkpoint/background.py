"""The saves that are running in the background, and the memory of their snapshots.

Each has a thread, which first waits for the earlier saves to the same checkpoint.
"""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401 - see the end of this file
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from tensorpost.buffers.memory import scratch
from tensorpost.checkpoint.naming import DEFAULT_NAME
from tensorpost.errors import show_error
from tensorpost.storage.folders import Location, absolute, is_url, show_location
from tensorpost.transfer.log import log

_SNAPSHOTS = 2  # one is being written while the next is taken
_SMALL_SNAPSHOTS, _SMALL_TOTAL = 64, 256 << 20  # more may wait, if they are this small in all


@dataclass(eq=False)
class _Pending:
    """A save that has been asked for, and has not ended."""

    checkpoint: str
    memory: memoryview
    future: Future[None] = field(default_factory=Future)
    thread: threading.Thread = field(default_factory=threading.current_thread)  # that works on it


class BackgroundSaves:
    """Runs saves on threads, in order for each checkpoint, in a bounded amount of memory."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads, so it must not wait for them."""
        self._changed = threading.Condition()
        self._pending: list[_Pending] = []
        self._free: list[memoryview] = []

    def start(
        self,
        path: Location,
        size: int,
        snapshot: Callable[[memoryview], None],
        write: Callable[[], None],
        *,
        on_thread: bool = True,
    ) -> Future[None]:
        """Call `snapshot` now, with at least `size` bytes, and `write` after the earlier saves.

        Without `on_thread`, `write` has ended by the time that this returns.
        """
        checkpoint = _checkpoint_of(path)
        with self._changed:
            self._changed.wait_for(lambda: self._has_room(size))
            earlier = self._futures(checkpoint)
            save = _Pending(checkpoint, self._take_memory(size))
            save.future.set_running_or_notify_cancel()  # later saves count on it, so no cancelling
            self._pending.append(save)

        def run() -> None:
            try:
                wait(earlier)
                write()
            except BaseException as error:
                # Logged too, since nobody may ever ask the future.
                shown = show_location(path), show_error(error)
                log().error("the background save to %s failed: %s", *shown)
                self._end(save, error)
            else:
                self._end(save, None)

        thread = threading.Thread(target=run, name="tensorpost-save", daemon=False)
        try:
            snapshot(save.memory)
        except BaseException as error:
            self._end(save, error)
            raise
        try:
            # At exit, nothing would wait for a new thread.
            if on_thread and threading.main_thread().is_alive():
                thread.start()
                save.thread = thread
                return save.future
        except RuntimeError:  # no thread can be started
            pass
        run()
        if not isinstance(failure := save.future.exception(), Exception | None):
            raise failure  # Ctrl-C was meant for this thread
        return save.future

    def wait_for(self, path: Location) -> None:
        """Return when the saves to this checkpoint that have begun are over."""
        if self._pending:
            wait(self._futures(_checkpoint_of(path)))

    def wait_for_all(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending)

    def _futures(self, checkpoint: str) -> list[Future[None]]:
        """A signal handler may save during a snapshot, and must not wait for its own thread."""
        with self._changed:
            others = (s for s in self._pending if s.thread is not threading.current_thread())
            return [save.future for save in others if save.checkpoint == checkpoint]

    def _has_room(self, size: int) -> bool:
        count, total = len(self._pending), size + sum(len(save.memory) for save in self._pending)
        return count < _SNAPSHOTS or (count < _SMALL_SNAPSHOTS and total <= _SMALL_TOTAL)

    def _take_memory(self, size: int) -> memoryview:
        """Memory that has been used before costs no page faults, which take longer than a copy."""
        for position, memory in enumerate(self._free):
            if size <= len(memory) <= 4 * size:
                return self._free.pop(position)
        return scratch(size + size // 64)  # room for a state that grows a little

    def _end(self, save: _Pending, error: BaseException | None) -> None:
        with self._changed:
            self._pending.remove(save)
            self._free = sorted([save.memory, *self._free], key=len)[-_SNAPSHOTS:]
            self._changed.notify_all()
        if error is None:
            save.future.set_result(None)
        else:
            save.future.set_exception(error)


def _checkpoint_of(path: Location) -> str:
    """Return the same text for every way to name one checkpoint."""
    text = absolute(path)
    text = text if is_url(text) else os.path.realpath(text).replace(os.sep, "/")
    return text.rstrip("/").removesuffix(f"/{DEFAULT_NAME}")


saves = BackgroundSaves()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=saves.reset)

# The interpreter waits for threads only after it has shut down the thread pools, on which remote
# file systems look up hosts. The pools use this hook too, and the last to register runs first.
with contextlib.suppress(RuntimeError):  # it is exiting already
    threading._register_atexit(saves.wait_for_all)  # type: ignore[attr-defined]
