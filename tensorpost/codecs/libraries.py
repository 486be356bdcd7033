"""What the encoder and the decoder need from an array library."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numpy as np

from tensorpost.arrays.leaves import Leaf
from tensorpost.buffers.access import ByteWriter
from tensorpost.errors import DecodeError
from tensorpost.wire.encodings import block_size_for, blocks_of
from tensorpost.wire.specs import ArraySpec, Order


class Library(Protocol):
    def leaf(self, array: Any) -> Leaf:
        """The array, to be read in the order in which its memory lies."""

    def dtype_of(self, spec: ArraySpec) -> Any:
        """Raises DecodeError if the library has no such dtype."""

    def allocate(self, spec: ArraySpec, device: Any) -> ByteWriter: ...

    def adopt(self, spec: ArraySpec, memory: memoryview) -> Any:
        """An array in C order over `memory` itself."""

    def window(self, array: Any, order: Order) -> ByteWriter: ...

    def with_role(self, array: Any, role: int) -> Any: ...

    def why_unfillable(self, array: Any) -> str | None: ...

    def footprint_of(self, array: Any) -> tuple[str, np.ndarray[Any, Any]]:
        """Its device, and the addresses that it takes there."""


@cache
def library(kind: str) -> Library:
    try:
        module: Any = importlib.import_module(f"tensorpost.codecs.{kind}_memory")
    except ImportError as error:
        raise DecodeError(
            'tensors need torch: pip install "tensorpost[torch]", or pass arrays="numpy"'
        ) from error
    found: Library = module
    return found


def copy_array(source: Leaf, target: Leaf) -> None:
    reader = source.in_order(target.spec.order)
    window = library(target.spec.kind).window(target.value, target.spec.order)
    for offset, n in blocks_of(reader.size, block_size_for(source.spec)):
        window.write(offset, reader.view(offset, n))
    window.finish()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_module(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def on_callers_stream(work: Callable[..., Any]) -> Callable[..., Any]:
    """For another thread to run: each has its own current CUDA device and stream."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return work
    stream = torch.cuda.current_stream()

    def run(*arguments: Any, **options: Any) -> Any:
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            return work(*arguments, **options)

    return run
