"""Stored FOBS bytes, read without NVFlare. A type name in them is only a key into a table."""

from __future__ import annotations

import argparse
import enum
import io
import struct
import uuid
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from datetime import datetime
from types import SimpleNamespace
from typing import Any, Literal

import ml_dtypes
import msgpack
import numpy as np
import safetensors

import tensorpost as tp

__all__ = ["read_fobs"]

# A marker, a handler and a size. Before NVFlare 2.7 there is no handler.
_SECTION, _OLD_SECTION = struct.Struct(">B1sQ"), struct.Struct(">B0sQ")
_MAIN, _TEXT, _BLOB = 100, 101, 102
_ID_SIZE = 16
_NPY = b"\x93NUMPY"
_MAX_COLLISIONS = 64
_PART_TYPES = {"data": dict, "dict": dict, "list": list}
_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    **{f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IUF" for size in (1, 2, 4, 8)},
}
_NVFLARE_DICTS = (
    "nvflare.apis.shareable.Shareable",
    "nvflare.app_common.abstract.learnable.Learnable",
    "nvflare.app_common.abstract.model.ModelLearnable",
)


def read_fobs(
    data: bytes, *, types: Iterable[Any] = (), arrays: Literal["numpy", "torch"] | None = None
) -> Any:
    """Read what `fobs.dumps` or `fobs.dump_to_file` wrote.

    `types` are the enums, plain classes and FOBS decomposers of your own that it may hold.
    """
    tp.decode(tp.encode(None), arrays=arrays)  # refuses a wrong arrays= in the usual words
    reader = _Reader(arrays)
    for cls in (SimpleNamespace, argparse.Namespace, Counter, *types):
        reader.accept(cls)
    try:
        return reader.read(memoryview(data).cast("B"))
    except tp.TensorpostError:
        raise
    except Exception as error:
        raise tp.CorruptError(
            f"these are not whole FOBS bytes ({type(error).__name__}); pass what fobs.dumps gave"
        ) from error


def _exactly(cls: type, data: Any) -> Any:
    if type(data) is not cls:
        raise TypeError
    return data


def _spread(keys: list[Any]) -> list[Any]:
    """Refuse keys that share a hash, as a dict or a set of them takes quadratic time to build."""
    if sum(n * n for n in Counter(map(hash, keys)).values()) > _MAX_COLLISIONS * len(keys):
        raise tp.LimitError("a dict or set in the FOBS bytes has too many keys with one hash")
    return keys


def _mapping(cls: Any, pairs: list[Any]) -> Any:
    _spread([key for key, _ in pairs])
    return cls(pairs)


def _parts(data: dict[str, Any]) -> dict[str, Any]:
    """NVFlare 2.5 stores an instance's attributes bare, and later releases under "data"."""
    is_wrapped = all(type(part) is _PART_TYPES.get(name) for name, part in data.items())
    return data if is_wrapped else {"data": data}


def _instance(cls: Any, data: dict[str, Any]) -> Any:
    """Restore an instance as FOBS does for a class that has no decomposer."""
    value, data = cls.__new__(cls), _parts(data)
    vars(value).update(data.get("data", {}))
    if isinstance(value, dict):
        dict.update(value, data.get("dict", {}))
    if isinstance(value, list):
        value.extend(data.get("list", []))
    return value


def _number(cls: Any) -> Callable[[Any], Any]:
    return lambda data: cls(_exactly(float if issubclass(cls, np.floating) else int, data))


def _sections(data: memoryview, header: struct.Struct) -> list[tuple[int, bytes, memoryview]]:
    """Split the data into sections, the main one first. Return none if this header does not fit."""
    sections: list[tuple[int, bytes, memoryview]] = []
    while len(data) >= header.size:
        marker, handler, size = header.unpack_from(data)
        section, data = data[header.size :][:size], data[header.size + size :]
        if len(section) < size or (marker == _MAIN) == bool(sections):
            return []
        sections.append((marker, handler, section))
    return [] if len(data) else sections


class _Reader:
    """Reads one FOBS document, with a table of the types that it accepts."""

    def __init__(self, arrays: Literal["numpy", "torch"] | None) -> None:
        self._arrays = arrays
        self._datums: dict[str, Any] = {}
        scalars = np.float32, np.float64, np.int32, np.int64
        self._recomposers: dict[str, Callable[[Any], Any]] = {
            "tuple": lambda data: tuple(_exactly(list, data)),
            "set": lambda data: set(_spread(_exactly(list, data))),
            "collections.OrderedDict": lambda data: _mapping(OrderedDict, _exactly(list, data)),
            "datetime.datetime": datetime.fromisoformat,
            "numpy.ndarray": self._array,
            "torch.Tensor": self._tensor,
            "nvflare.fuel.utils.fobs.datum.DatumRef": self._datum,
            "nvflare.apis.dxo.DXO": lambda data: dict(
                zip(("kind", "meta", "data"), data, strict=True)
            ),
            **{f"numpy.{cls.__name__}": _number(cls) for cls in scalars},
            **dict.fromkeys(_NVFLARE_DICTS, lambda data: _exactly(dict, data)),
        }

    def accept(self, kind: Any) -> None:
        recompose: Callable[[Any], Any]
        if hasattr(kind, "supported_type"):
            decomposer = kind() if isinstance(kind, type) else kind
            cls, recompose = (
                decomposer.supported_type(),
                lambda data: decomposer.recompose(data, None),
            )
        elif issubclass(kind, enum.Enum):
            cls, recompose = kind, lambda name: kind[name]
        else:
            cls, recompose = kind, lambda data: _instance(kind, data)
        self._recomposers[f"{cls.__module__}.{cls.__qualname__}"] = recompose

    def read(self, data: memoryview) -> Any:
        (_, _, main), *datums = _sections(data, _SECTION) or _sections(data, _OLD_SECTION)
        for marker, handler, section in datums:
            if any(handler) or marker not in (_TEXT, _BLOB):
                raise _not_self_contained()
            content = bytes(section[_ID_SIZE:])
            key = str(uuid.UUID(bytes=bytes(section[:_ID_SIZE])))
            self._datums[key] = content.decode() if marker == _TEXT else content
        # msgpack allocates each list at its declared length, so the lengths are checked first.
        walker = msgpack.Unpacker(max_buffer_size=len(main) + 1)
        walker.feed(main)
        walker.skip()
        return msgpack.unpackb(
            main, strict_map_key=False, object_pairs_hook=self._node, max_ext_len=0
        )

    def _node(self, pairs: list[Any]) -> Any:
        node = _mapping(dict, pairs)
        if "__fobs_type__" not in node:
            return node
        name = _exactly(str, node["__fobs_type__"]).removeprefix("builtins.")
        if name not in self._recomposers:
            raise tp.UnknownTypeError(
                f"the FOBS bytes hold a {name[:200]!a}; pass its class or its decomposer in types="
            )
        return self._recomposers[name](node["__fobs_data__"])

    def _datum(self, data: Any) -> Any:
        name = _parts(data)["data"]["datum_id"]
        return self._datums.pop(name)  # each is named once, and may be copied

    def _array(self, data: Any) -> Any:
        array = _npy(_content(data))
        return _converted(array, "torch") if self._arrays == "torch" else array

    def _tensor(self, data: Any) -> Any:
        if type(data) is dict and data.get("dtype") == "torch.bfloat16":
            raise tp.DecodeError(
                "NVFlare 2.6 stored this bfloat16 tensor as TorchScript, which can run code; "
                "if you trust it, load it with that NVFlare and call tensorpost.save"
            )
        content = _content(data)
        if content.startswith(_NPY):  # before NVFlare 2.7
            return _converted(_npy(content), self._arrays or "torch")
        try:
            ((_, tensor),) = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
        except safetensors.SafetensorError as error:  # an older release knows fewer dtypes
            raise tp.CorruptError(
                "a tensor in the FOBS bytes cannot be read; pass what fobs.dumps gave, "
                "or upgrade safetensors"
            ) from error
        array = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        return _converted(array, self._arrays or "torch")


def _content(data: Any) -> bytes:
    if type(data) is dict:
        if data.get("type", "native") != "native":
            raise _not_self_contained()
        data = data["data" if "type" in data else "buffer"]
    content: bytes = _exactly(bytes, data)
    return content


def _npy(content: bytes) -> Any:
    if not content.startswith(_NPY):  # numpy would also open a zip
        raise ValueError
    return np.load(io.BytesIO(content), allow_pickle=False)


def _converted(array: Any, library: Literal["numpy", "torch"]) -> Any:
    return tp.decode(tp.encode_frames(array), arrays=library)


def _not_self_contained() -> tp.DecodeError:
    return tp.DecodeError(
        "these FOBS bytes refer to a download or a file; load them with NVFlare and dump them again"
    )
