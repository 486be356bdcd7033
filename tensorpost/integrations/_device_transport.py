"""A provider and a source that carry device memory over a channel, as NCCL can.

The tensors follow their message once and in order, so each of these serves one message.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NoReturn

import torch

import tensorpost as tp
from tensorpost.integrations._channel import BUCKET_SIZE, SMALL, Inflow

_LARGEST_BUCKET = 64 << 20


class DeviceProvider(tp.Provider):
    """Holds the tensors until their message is written."""

    def __init__(self, device: torch.device) -> None:
        self.tensor_device = device
        self._tensors: Sequence[torch.Tensor] = ()

    def offer_tensors(
        self, ref: str, tensors: Sequence[torch.Tensor], receivers: int | None
    ) -> None:
        self._tensors = tensors

    def offer(self, ref: str, body: tp.Buffer, receivers: int | None) -> None:
        raise tp.EncodeError("a process group takes only tensors by reference")

    def withdraw(self, ref: str) -> None:
        self._tensors = ()

    def buckets(self) -> Iterator[torch.Tensor]:
        """Small neighbours share a bucket. A large tensor is not copied."""
        small: list[torch.Tensor] = []
        size = 0
        for tensor in self._tensors:
            if small and (len(tensor) >= SMALL or size >= BUCKET_SIZE):
                yield torch.cat(small)
                small, size = [], 0
            if len(tensor) >= SMALL:
                starts = range(0, len(tensor), _LARGEST_BUCKET)
                yield from (tensor[start : start + _LARGEST_BUCKET] for start in starts)
            else:
                small.append(tensor)
                size += len(tensor)
        if small:
            yield torch.cat(small)


class DeviceSource(tp.Source):
    """Takes buckets as they are asked for, and keeps the last one."""

    def __init__(self, inflow: Inflow, device: torch.device) -> None:
        self.tensor_device, self._inflow = device, inflow
        self._bucket = torch.empty(0, dtype=torch.uint8)
        self._end = 0  # of that bucket in the body

    def open(self, ref: str, start: int, stop: int) -> NoReturn:
        raise tp.DecodeError("the sender left its arrays with a provider; pass source=")

    def read_tensor(self, ref: str, start: int, tensor: torch.Tensor) -> None:
        while len(tensor):
            while self._end <= start:
                self._bucket = self._inflow.read_tensor(
                    tensor if self._end == start else tensor[:0]
                )
                self._end += len(self._bucket)
            piece = self._bucket[start - self._end :][: len(tensor)]
            if piece.data_ptr() != tensor.data_ptr():
                tensor[: len(piece)].copy_(piece)
            start, tensor = start + len(piece), tensor[len(piece) :]
