"""Copies between the host and a device, through a small ring of pinned buffers.

On CUDA they run on a side stream, so they overlap the network and the caller's kernels.
Any other device, and the CPU, takes the same path without streams.
"""

from __future__ import annotations

import contextlib
import os
import queue
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from tensorpost.buffers.memory import Bytes, copy_into, scratch, view_at

SLOT_SIZE = 2 << 20
_SLOTS = 4


class Timeline:
    """The order of work on a device. Here every copy has finished when its call returns."""

    pinned = False

    def mark(self) -> Any:
        """A point after all the work queued so far on the current stream."""

    def side_stream(
        self, after: Any, tensor: torch.Tensor
    ) -> contextlib.AbstractContextManager[Any]:
        """Run the work on `tensor` inside this context aside, once `after` is reached."""
        return contextlib.nullcontext()

    def wait(self, mark: Any) -> None:
        """Block until `mark` is reached."""


class CudaTimeline(Timeline):  # pragma: no cover - needs a GPU
    pinned = True

    def __init__(self, device: torch.device) -> None:
        self._cuda: Any = torch.cuda
        self._device = device
        self._side = self._cuda.Stream(device)

    def mark(self) -> Any:
        return self._cuda.current_stream(self._device).record_event()

    def side_stream(
        self, after: Any, tensor: torch.Tensor
    ) -> contextlib.AbstractContextManager[Any]:
        self._side.wait_event(after)
        tensor.record_stream(self._side)
        context: contextlib.AbstractContextManager[Any] = self._cuda.stream(self._side)
        return context

    def wait(self, mark: Any) -> None:
        if mark is not None:
            mark.synchronize()


@dataclass
class _Slot:
    tensor: torch.Tensor
    memory: memoryview
    busy_until: Any = None


class Ring:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._slots: queue.SimpleQueue[_Slot] = queue.SimpleQueue()
        for _ in range(_SLOTS):
            tensor = torch.empty(
                SLOT_SIZE, dtype=torch.uint8, device="cpu", pin_memory=timeline.pinned
            )
            self._slots.put(_Slot(tensor, view_at(tensor.data_ptr(), SLOT_SIZE, tensor)))

    @contextlib.contextmanager
    def _slot(self) -> Iterator[_Slot]:
        slot = self._slots.get()
        try:
            self.timeline.wait(slot.busy_until)
            yield slot
        finally:
            self._slots.put(slot)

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
                with self.timeline.side_stream(after, tensor):
                    gather(offset, slot.tensor[:n])
                    slot.busy_until = self.timeline.mark()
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
        for offset in range(0, len(data), SLOT_SIZE):
            piece = memoryview(data)[offset : offset + SLOT_SIZE]
            with self._slot() as slot:
                copy_into(slot.memory, 0, piece)
                with self.timeline.side_stream(after, tensor):
                    scatter(offset, slot.tensor[: len(piece)])
                    slot.busy_until = self.timeline.mark()
                marks.append(slot.busy_until)
        return marks


@cache
def ring_for(device: torch.device) -> Ring:
    return Ring(CudaTimeline(device) if device.type == "cuda" else Timeline())


if hasattr(os, "register_at_fork"):  # slots that the parent's threads hold would never come back
    os.register_at_fork(after_in_child=ring_for.cache_clear)
