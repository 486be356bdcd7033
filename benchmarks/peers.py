"""Each serializer's round trip through `bytes`, by its own fastest ordinary calls."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch

import tensorpost as tp
from benchmarks.harness import US


def as_numpy(weights: dict[str, Any]) -> dict[str, Any]:
    return tp.decode(tp.encode(weights), arrays="numpy")


def torch_save(value: Any) -> Any:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def out_of_band(value: Any) -> Any:
    """The buffers are joined to one message, and the arrays that come back are views of it."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, 5, buffer_callback=buffers.append)
    rest, views = memoryview(bytearray().join(buffer.raw() for buffer in buffers)), []
    for buffer in buffers:
        views.append(rest[: len(buffer.raw())])
        rest = rest[len(buffer.raw()) :]
    return pickle.loads(head, buffers=views)


@cache
def fobs() -> Any:
    from nvflare.app_common.decomposers.numpy_decomposers import NumpyArrayDecomposer
    from nvflare.app_opt.pt.decomposers import TensorDecomposer
    from nvflare.fuel.utils import fobs

    fobs.register(TensorDecomposer)
    fobs.register(NumpyArrayDecomposer)
    return fobs


def tensorizer(weights: dict[str, Any]) -> Any:
    from tensorizer import TensorDeserializer, TensorSerializer

    file = io.BytesIO()
    TensorSerializer(file).write_state_dict(weights)
    file.seek(0)
    return TensorDeserializer(file, device="cpu", num_readers=1)


def two_copies(data: np.ndarray) -> Any:
    return data.copy().copy()


def fory(*classes: type) -> Callable[[Any], Any]:
    import pyfory

    serializer = pyfory.Fory(xlang=False, ref=True, strict=True)
    for cls in classes:
        serializer.register(cls)
    return lambda value: serializer.loads(serializer.dumps(value))


def typed_msgspec(schema: Any) -> Callable[[Any], Any]:
    """msgspec is told the value's type. It keeps no sharing."""
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(schema).decode
    return lambda value: decode(encode(value))


ROUND_TRIPS: dict[str, Callable[[Any], Any]] = {
    US: lambda value: tp.decode(tp.encode(value)),
    "pickle 5": lambda value: pickle.loads(pickle.dumps(value, 5)),
    "pickle 5, out of band": out_of_band,
    "safetensors": lambda value: safetensors.torch.load(safetensors.torch.save(value)),
    "torch.save": torch_save,
    "FOBS": lambda value: fobs().loads(fobs().dumps(value)),
    "tensorizer": tensorizer,
}


def runners(value: Any, *names: str, note: str = "") -> dict[str, Callable[[], Any]]:
    return {name + note: partial(ROUND_TRIPS[name], value) for name in names}
