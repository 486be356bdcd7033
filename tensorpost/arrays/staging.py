"""Copies between the host and a device, through a small ring of pinned buffers.

On CUDA they run on a side stream, so they overlap the network and the caller's kernels.
Any other device, and the CPU, takes the same path without streams. Any thread may use a ring.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tensorpost.buffers.memory import Bytes, copy_into, scratch, view_at

SLOT_SIZE = 2 << 20
_SLOTS = 4
_SLOT_PATIENCE = 1.0


class Timeline:
    """The order of work on a device. Here every copy has finished when its call returns."""

    def allocate(self, size: int) -> torch.Tensor:
        """Return host memory that the device can copy to and from."""
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def mark(self) -> Any:
        """Return a point after all the work queued so far on the current stream."""

    def side_stream(
        self, after: Any, tensor: torch.Tensor
    ) -> contextlib.AbstractContextManager[Any]:
        """Run the work on `tensor` inside this context aside, once `after` is reached."""
        return contextlib.nullcontext()

    def wait(self, mark: Any) -> None:
        """Block until `mark` is reached."""


class SerialTimeline(Timeline):
    """A device that one thread at a time may drive. On MPS, all threads share one command queue."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def side_stream(
        self, after: Any, tensor: torch.Tensor
    ) -> contextlib.AbstractContextManager[Any]:
        return self._lock


class CudaTimeline(Timeline):
    """Every call selects the device first.

    A new thread's current device is GPU 0, and CUDA opens a context there, of hundreds of MB, at
    the thread's first call. So does `torch.cuda.stream` on its way out, when it restores the
    stream of the device that was current. `torch.cuda.device` does not.
    """

    def __init__(self, device: torch.device) -> None:
        self._cuda: Any = torch.cuda
        self._device = device
        with self._cuda.device(device):
            self._side = self._cuda.Stream(device)

    def allocate(self, size: int) -> torch.Tensor:
        with self._cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def mark(self) -> Any:
        with self._cuda.device(self._device):
            return self._cuda.current_stream(self._device).record_event()

    @contextlib.contextmanager
    def side_stream(self, after: Any, tensor: torch.Tensor) -> Iterator[None]:
        with self._cuda.device(self._device), self._cuda.stream(self._side):
            self._side.wait_event(after)
            tensor.record_stream(self._side)
            yield

    def wait(self, mark: Any) -> None:
        if mark is not None:
            with self._cuda.device(self._device):
                mark.synchronize()


@dataclass
class _Slot:
    tensor: torch.Tensor
    memory: memoryview
    busy_until: Any = None


class Ring:
    """The host buffers of one device. A buffer is reused only when its last copy has run."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(_SLOTS):
            self._slots.put(self._new_slot())

    def _new_slot(self) -> _Slot:
        tensor = self.timeline.allocate(SLOT_SIZE)
        return _Slot(tensor, view_at(tensor.data_ptr(), SLOT_SIZE, tensor))

    @contextlib.contextmanager
    def _slot(self) -> Iterator[_Slot]:
        try:
            slot = self._slots.get(timeout=_SLOT_PATIENCE)
        except queue.Empty:  # Ctrl-C can strike between taking a slot and the `try` below
            slot = self._new_slot()
        try:
            self.timeline.wait(slot.busy_until)
            yield slot
        finally:
            if self._slots.qsize() < _SLOTS:
                self._slots.put(slot)

    def _queue(
        self, slot: _Slot, tensor: torch.Tensor, after: Any, copy: Callable[[], None]
    ) -> None:
        with self.timeline.side_stream(after, tensor):
            try:
                copy()
            except BaseException:
                # Part of it may be queued, and nobody will get a mark to wait for.
                self.timeline.wait(self.timeline.mark())
                raise
            slot.busy_until = self.timeline.mark()

    def read(
        self,
        size: int,
        tensor: torch.Tensor,
        after: Any,
        gather: Callable[[int, torch.Tensor], None],
    ) -> memoryview:
        """`gather(offset, staged)` queues the copy of some of `tensor` into `staged`."""
        result = scratch(size)
        for offset in range(0, size, SLOT_SIZE):
            n = min(SLOT_SIZE, size - offset)
            with self._slot() as slot:
                self._queue(slot, tensor, after, partial(gather, offset, slot.tensor[:n]))
                self.timeline.wait(slot.busy_until)
                copy_into(result, offset, slot.memory[:n])
        return result

    def write(
        self,
        data: Bytes,
        tensor: torch.Tensor,
        after: Any,
        scatter: Callable[[int, torch.Tensor], None],
    ) -> list[Any]:
        """Queue the copies and return their marks, without waiting for them."""
        marks = []
        try:
            for offset in range(0, len(data), SLOT_SIZE):
                piece = memoryview(data)[offset : offset + SLOT_SIZE]
                with self._slot() as slot:
                    copy_into(slot.memory, 0, piece)
                    staged = slot.tensor[: len(piece)]
                    self._queue(slot, tensor, after, partial(scatter, offset, staged))
                    marks.append(slot.busy_until)
        except BaseException:
            with self.timeline.side_stream(after, tensor):  # no copy may outlive a failed call
                self.timeline.wait(self.timeline.mark())
            raise
        return marks


_rings: dict[torch.device, Ring] = {}


def ring_for(device: torch.device) -> Ring:
    """Return the same ring for every thread, so that a serial device has one lock."""
    return _rings.get(device) or _rings.setdefault(device, Ring(_timeline_for(device)))


def _timeline_for(device: torch.device) -> Timeline:
    if device.type == "cuda":
        return CudaTimeline(device)
    return Timeline() if device.type == "cpu" else SerialTimeline()


def _leak_rings() -> None:
    """A forked child needs new rings: slots that the parent's threads hold would never come back.

    The old ones must never be freed, not even at exit. torch records a CUDA event when it frees
    pinned memory, CUDA fails in a forked child, and a failure in a destructor aborts the process.
    """
    for ring in _rings.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(ring))
    _rings.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_rings)
