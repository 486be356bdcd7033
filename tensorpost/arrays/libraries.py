"""Finding backends, and telling torch's types without importing torch."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from tensorpost.arrays.backend import ArrayBackend
from tensorpost.errors import DecodeError, printable
from tensorpost.registry.registry import Registry

_BUILT_IN = {
    "numpy": "",
    "torch": 'tensors need torch: pip install "tensorpost[torch]", or pass arrays="numpy"',
    "jax": 'JAX\'s arrays need jax: pip install jax, or pass arrays="numpy"',
}


def backend_for(kind: str, registry: Registry) -> ArrayBackend[Any]:
    """The backend of this name. Raises DecodeError if there is none."""
    if kind in _BUILT_IN:
        return _built_in(kind)
    backend: ArrayBackend[Any] | None = registry._backend(kind)
    if backend is None:
        raise DecodeError(
            f"the array kind {printable(kind, 40)!r} is not registered here; register its "
            'ArrayBackend, or pass arrays="numpy", or else upgrade tensorpost'
        )
    return backend


@cache
def _built_in(kind: str) -> ArrayBackend[Any]:
    try:
        module = importlib.import_module(f"tensorpost.arrays.{kind}_backend")
    except ImportError as error:
        raise DecodeError(_BUILT_IN[kind]) from error
    backend: ArrayBackend[Any] = module.BACKEND
    return backend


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
