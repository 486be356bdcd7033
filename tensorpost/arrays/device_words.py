"""Integer arithmetic on a tensor where it lies: the sums of its fingerprint, and a delta's changes.

Only the sums and the changes pass through the staging ring. A CPU tensor with gaps between its
elements takes the same path, which is how the tests run it without a GPU.
"""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from tensorpost.arrays.device_memory import finished
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.staging import SLOT_SIZE, ring_for
from tensorpost.arrays.torch_backend import TensorLeaf
from tensorpost.buffers.memory import Bytes
from tensorpost.wire.boxes import index_of, runs
from tensorpost.wire.specs import Order

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUM_SIZE = 8
_POSITION_SIZE = 4
_AT_ONCE = 16 << 20  # bytes that a GPU adds up in one step, which takes three times as many
_AT_ONCE_ON_CPU = 1 << 20

_weights_on: dict[torch.device, torch.Tensor] = {}


class DeviceArray:
    """A tensor seen as integers of its element's width, with its axes in a given order."""

    def __init__(self, leaf: Leaf, order: Order) -> None:
        TensorLeaf(leaf.value)  # raises if the storage has been freed, as FSDP does between uses
        self._size = leaf.size
        tensor = leaf.value.detach()
        tensor = tensor.permute(order) if order else tensor
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        self.width: int = tensor.element_size()
        self._words: torch.Tensor = tensor.view(_WORDS[self.width])
        self._ring = ring_for(tensor.device)
        self._ready = self._ring.timeline.mark()
        self._marks: list[object] = []

    def row_sums(self, weights: NDArray[np.int64]) -> Bytes:
        """Multiply each row of int32 words by `weights`, and return the rows' sums."""
        words, row_size = self._words, 4 * len(weights)
        step = (_AT_ONCE_ON_CPU if words.is_cpu else _AT_ONCE) // row_size

        def gather(done: int, staged: torch.Tensor) -> None:
            if words.device not in _weights_on:
                _weights_on[words.device] = torch.tensor(weights, device=words.device)
            for at, sums in enumerate(torch.split(staged.view(torch.int64), step)):
                rows = self._padded(
                    (done // _SUM_SIZE + at * step) * row_size, len(sums) * row_size
                )
                wide = rows.view(torch.int32).view(len(sums), -1).long()
                found = wide.mul_(_weights_on[words.device]).sum(1)
                sums.copy_(found, non_blocking=words.is_cuda)

        size = -(-self._size // row_size) * _SUM_SIZE
        with torch.inference_mode():
            return self._ring.read(size, words, self._ready, gather)

    def _padded(self, offset: int, size: int) -> torch.Tensor:
        """Copy `size` bytes within the device, with zeros for those past the array's end."""
        words, first = self._words, offset // self.width
        rest = copy = words.new_zeros(size // self.width)
        for box in runs(tuple(words.shape), first, min(first + len(copy), words.numel())):
            piece = words[index_of(box)]
            rest[: piece.numel()].view(piece.shape).copy_(piece)
            rest = rest[piece.numel() :]
        return copy

    def add(self, offset: int, positions: NDArray[np.integer], steps: NDArray[np.integer]) -> None:
        """Queue the addition of `steps` to the words at `positions`, counted from byte `offset`."""
        words, width = self._words, self.width

        def scatter(_: int, staged: torch.Tensor) -> None:
            moved = staged.to(words.device, non_blocking=words.is_cuda)
            count = (len(moved) - _SUM_SIZE) // (width + _POSITION_SIZE)
            at = moved[: count * _POSITION_SIZE].view(torch.int32).long() + offset // width
            start = count * _POSITION_SIZE
            start += -start % _SUM_SIZE
            change = moved[start : start + count * width].view(words.dtype)
            if words.is_contiguous():
                words.view(-1)[at] += change
            else:
                words[torch.unravel_index(at, words.shape)] += change

        most = (SLOT_SIZE - _SUM_SIZE) // (width + _POSITION_SIZE)
        for first in range(0, len(positions), most):
            # The steps start at a multiple of 8, and the padding at both ends adds up to 8 bytes.
            head = positions[first : first + most].astype("<i4").tobytes()
            gap = -len(head) % _SUM_SIZE
            data = (
                head + bytes(gap) + steps[first : first + most].tobytes() + bytes(_SUM_SIZE - gap)
            )
            with torch.inference_mode():  # the one mode in which every tensor may be written
                self._marks += self._ring.write(data, words, self._ready, scatter)

    def copy_from(self, source: DeviceArray) -> bool:
        """Copy an array of the same shape and dtype, if it lies on the same device."""
        if (source._words.device, source._words.shape) != (self._words.device, self._words.shape):
            return False
        with torch.inference_mode(), finished(self._words.device):
            self._words.copy_(source._words)
        return True

    def finish(self) -> None:
        """Wait until all that `add` has queued has run."""
        while self._marks:
            self._ring.timeline.wait(self._marks.pop())


def device_array(leaf: Leaf, order: Order) -> DeviceArray | None:
    """Return None for a leaf that is no tensor, or whose rows the host can copy as they lie."""
    if type(leaf) is not TensorLeaf or not leaf.size or leaf.why_unfillable():
        return None
    tensor = leaf.value
    if tensor.is_cpu:
        steps = [
            tensor.stride(axis) for axis in order or range(tensor.ndim) if tensor.size(axis) > 1
        ]
        if not steps or steps[-1] == 1:
            return None
    return DeviceArray(leaf, order)
