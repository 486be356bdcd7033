"""The header of a safetensors file.

The safetensors library gives no offsets, reads no bucket, and writes only from whole tensors in
memory, so the header is read and written here.
"""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

from tensorpost.buffers.digests import digest
from tensorpost.errors import CorruptError, DecodeError, EncodeError, printable
from tensorpost.storage.folders import Reader
from tensorpost.wire.foreign import recognise
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.specs import ArraySpec, is_shape, make_spec

METADATA = "__metadata__"
MESSAGE = "tensorpost"
SEAL = "tensorpost.seal"
TENSOR_DIGESTS = "tensorpost.tensors"
SHARDS = "tensorpost.shards"
MAX_HEADER_SIZE = 100_000_000

_LENGTH = 8
_WRITTEN = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float4_e2m1fn_x2": "F4",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_READ = {theirs: ours for ours, theirs in _WRITTEN.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


@dataclass
class Header:
    """A checked header: its tensors fill the rest of the file exactly."""

    size: int  # where the data starts
    metadata: dict[str, str]
    tensors: dict[str, tuple[ArraySpec, int]]  # with their offsets in the data
    as_bytes: list[str]  # the tensors whose packed elements no array can hold


def sealed(document: dict[str, Any], metadata_key: str) -> dict[str, Any]:
    """With a digest of itself, so that damage to names and shapes is noticed too."""
    metadata = {key: value for key, value in document[metadata_key].items() if key != SEAL}
    canonical = json.dumps({**document, metadata_key: metadata}, sort_keys=True)
    return {**document, metadata_key: {**metadata, SEAL: digest(canonical.encode()).hex()}}


def check_seal(document: dict[str, Any], metadata_key: str, name: str) -> None:
    is_ours = any(key.startswith(MESSAGE) for key in document.get(metadata_key) or ())
    if is_ours and sealed(document, metadata_key)[metadata_key][SEAL] != document[metadata_key].get(
        SEAL
    ):
        raise CorruptError(
            f"{name} is damaged, or another tool has rewritten it and kept tensorpost's metadata; "
            "get it again, or read its tensors with the safetensors library"
        )


def pack_header(tensors: dict[str, ArraySpec], metadata: dict[str, str]) -> bytes:
    """The tensors lie in this order. A dtype that safetensors lacks is stored as bytes."""
    document: dict[str, Any] = {METADATA: metadata}
    offset = 0
    for name, spec in tensors.items():
        dtype, shape = _describe(spec)
        document[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [offset, offset + spec.nbytes],
        }
        offset += spec.nbytes
    text = json.dumps(sealed(document, METADATA), separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH)
    if len(text) > MAX_HEADER_SIZE:
        raise EncodeError(
            "a safetensors header holds 100 MB, and this value has more beside its arrays; "
            "turn long lists into arrays, or use tensorpost.write"
        )
    return len(text).to_bytes(_LENGTH, "little") + text


def _describe(spec: ArraySpec) -> tuple[str, list[int]]:
    dtype = _WRITTEN.get(spec.dtype) if isinstance(spec.dtype, str) else None
    if dtype == "F4" and spec.shape:  # torch counts pairs, and safetensors elements
        return dtype, [*spec.shape[:-1], 2 * spec.shape[-1]]
    return ("U8", [spec.nbytes]) if dtype in (None, "F4") else (str(dtype), list(spec.shape))


def parse_json(data: bytes | bytearray, name: str) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise _damaged(name, "the names in its JSON are not unique")
        return found

    try:
        document = json.loads(data, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise _damaged(name, f"its JSON is not valid ({error})") from None
    except (ValueError, RecursionError):
        raise _damaged(name, "its JSON is not UTF-8, or is too long or deep somewhere") from None
    if not isinstance(document, dict):
        raise _damaged(name, "its JSON is not an object")
    return document


def read_header(reader: Reader, name: str, limits: Limits) -> Header:
    """Read and check a file's header. `name` is for errors."""
    start = bytes(reader.read(0, 32))
    length = int.from_bytes(start[:_LENGTH], "little")
    if start[_LENGTH : _LENGTH + 1] != b"{" or length > MAX_HEADER_SIZE:
        if len(start) <= _LENGTH:
            raise _cut_off(name, reader.size, _LENGTH + 2)
        found = recognise(start) if start[_LENGTH : _LENGTH + 1] != b"{" else None
        raise CorruptError(
            f"{name} is not a safetensors file: it is {found or 'damaged, or of an unknown format'}"
        )
    if length > limits.max_tree_bytes:
        raise exceeded(limits, "max_tree_bytes", length)
    if reader.size < _LENGTH + length:
        raise _cut_off(name, reader.size, _LENGTH + length)
    document = parse_json(reader.read(_LENGTH, length), name)
    metadata = document.get(METADATA) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise _damaged(name, "its metadata is not text")
    tensors = {key: _tensor(value, key, name) for key, value in document.items() if key != METADATA}
    check_seal(document, METADATA, name)
    end = 0
    for offset, nbytes in sorted((offset, spec.nbytes) for spec, offset in tensors.values()):
        if offset != end:
            raise _damaged(name, "its tensors overlap or leave holes")
        end += nbytes
    if reader.size < _LENGTH + length + end:
        raise _cut_off(name, reader.size, _LENGTH + length + end)
    if reader.size > _LENGTH + length + end:
        raise _damaged(name, "bytes follow its last tensor")
    as_bytes = [
        key
        for key, (spec, _) in tensors.items()
        if spec.dtype == "uint8" and document[key]["dtype"] != "U8"
    ]
    return Header(_LENGTH + length, metadata, tensors, as_bytes)


def _tensor(description: Any, key: str, name: str) -> tuple[ArraySpec, int]:
    match description:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if (
            is_shape(shape)
        ):
            if dtype not in _READ and dtype not in _PACKED_BITS:
                raise DecodeError(
                    f"the tensor {printable(repr(key))} in {name} has the unknown dtype "
                    f"{printable(dtype, 20)}; upgrade tensorpost"
                )
            spec = _spec(dtype, shape)
            if spec is not None and stop - start == spec.nbytes:
                return spec, int(start)
    raise _damaged(name, f"the description of the tensor {printable(repr(key))} is not valid")


def _spec(dtype: str, shape: list[int]) -> ArraySpec | None:
    """Elements under 8 bits wide are counted by the byte, in rows if each row is whole bytes."""
    bits = _PACKED_BITS.get(dtype)
    if bits is None:
        return make_spec("torch", _READ[dtype], tuple(shape))
    if shape and shape[-1] * bits % 8 == 0:
        return make_spec("torch", _READ.get(dtype, "uint8"), (*shape[:-1], shape[-1] * bits // 8))
    nbytes, spare_bits = divmod(math.prod(shape) * bits, 8)
    return None if spare_bits else make_spec("torch", "uint8", (nbytes,))


def _damaged(name: str, detail: str) -> CorruptError:
    return CorruptError(f"{name} is damaged: {detail}; get it again")


def _cut_off(name: str, have: int, need: int) -> CorruptError:
    return CorruptError(
        f"{name} is truncated: it has {have:,} bytes and needs at least {need:,}; "
        "its download or copy was cut off, so get it again"
    )
