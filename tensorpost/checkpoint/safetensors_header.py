"""The header of a safetensors file.

The safetensors library gives no offsets, reads no bucket, and writes only from whole tensors in
memory, so the header is read and written here.

Our headers are sealed with a digest of their canonical JSON, which is what `json.dumps` gives with
sorted keys. They are also written in that form. So a reader can check the seal on the bytes as they
are, and need not parse the list of tensors, which the message in the metadata describes too.
"""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from json.encoder import encode_basestring_ascii
from typing import NamedTuple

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
RANK = "tensorpost.rank"
MAX_HEADER_SIZE = 100_000_000

_METADATA_KEY = f'"{METADATA}": '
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


def seal_of(document: Mapping[str, object], key: str, metadata: Mapping[str, object]) -> str:
    """Return the digest of a JSON document that has this metadata under `key`, but for its seal."""
    unsealed = {name: value for name, value in metadata.items() if name != SEAL}
    return digest(json.dumps({**document, key: unsealed}, sort_keys=True).encode()).hex()


def sealed(document: dict[str, dict[str, object]], key: str) -> dict[str, dict[str, object]]:
    """Return the document with its seal in the metadata that it has under `key`."""
    return {**document, key: {**document[key], SEAL: seal_of(document, key, document[key])}}


def check_seal(
    document: Mapping[str, object], key: str, metadata: Mapping[str, object], name: str
) -> None:
    """The seal makes damage to names and shapes show too. Other tools' files have none."""
    is_ours = any(found.startswith(MESSAGE) for found in metadata)
    if is_ours and seal_of(document, key, metadata) != metadata.get(SEAL):
        raise CorruptError(
            f"{name} is damaged, or another tool has rewritten it and kept tensorpost's metadata; "
            "get it again, or read its tensors with the safetensors library"
        )


class HeaderWriter:
    """Packs the header of tensors that lie in the given order, with any metadata."""

    order: list[int]
    """The positions of the tensors, as the header lists them."""

    def __init__(self, names: Sequence[str], specs: Sequence[ArraySpec]) -> None:
        offsets = list(accumulate([spec.nbytes for spec in specs], initial=0))
        endings = {spec: _ending(spec) for spec in set(specs)}
        self.order = sorted(range(len(names)), key=names.__getitem__)
        items = [
            f'{encode_basestring_ascii(names[i])}: {{"data_offsets": '
            f"[{offsets[i]}, {offsets[i + 1]}], {endings[specs[i]]}"
            for i in self.order
        ]
        at = sum([name < METADATA for name in names])
        self._before = ("{" + ", ".join([*items[:at], _METADATA_KEY])).encode()
        self._after = (", ".join(["", *items[at:]]) + "}").encode()

    def pack(self, metadata: dict[str, str]) -> bytes:
        def text(metadata: dict[str, str]) -> bytes:
            return self._before + json.dumps(metadata, sort_keys=True).encode() + self._after

        sealed = text({**metadata, SEAL: digest(text(metadata)).hex()})
        padding = b" " * (-len(sealed) % _LENGTH)
        if len(sealed) + len(padding) > MAX_HEADER_SIZE:
            raise EncodeError(
                "a safetensors header holds 100 MB, and this value has more beside its arrays; "
                "turn long lists into arrays, or use tensorpost.write"
            )
        return (len(sealed) + len(padding)).to_bytes(_LENGTH, "little") + sealed + padding


def _ending(spec: ArraySpec) -> str:
    dtype, shape = _describe(spec)
    return f'"dtype": "{dtype}", "shape": {shape}}}'


def _describe(spec: ArraySpec) -> tuple[str, list[int]]:
    """A dtype that safetensors lacks is stored as bytes."""
    dtype = _WRITTEN.get(spec.dtype) if isinstance(spec.dtype, str) else None
    if dtype == "F4" and spec.shape:  # torch counts pairs, and safetensors elements
        return dtype, [*spec.shape[:-1], 2 * spec.shape[-1]]
    return ("U8", [spec.nbytes]) if dtype in (None, "F4") else (str(dtype), list(spec.shape))


def parse_json(data: bytes | bytearray, name: str) -> dict[str, object]:
    """Parse a JSON object, in any Unicode encoding. `name` is for errors."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(found := dict(pairs)) < len(pairs):
            raise _damaged(name, "the names in its JSON are not unique")
        return found

    try:
        document = json.loads(data)
        # Each member has a colon. If all colons are accounted for, no member has hidden another.
        objects = [document, *document.values()] if type(document) is dict else []
        if data.count(b":") != sum([len(item) for item in objects if type(item) is dict]):
            json.loads(data, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise _damaged(name, f"its JSON is not valid ({error})") from None
    except (ValueError, RecursionError):
        raise _damaged(name, "its JSON is not UTF-8, or is too long or deep somewhere") from None
    if not isinstance(document, dict):
        raise _damaged(name, "its JSON is not an object")
    return document


class _Listing(NamedTuple):
    metadata: dict[str, str]
    tensors: dict[str, tuple[ArraySpec, int]]
    as_bytes: list[str]
    data_size: int


class Header:
    """A checked header. `name` is its file's, for errors."""

    def __init__(self, text: bytes | bytearray, name: str) -> None:
        self._text, self._name = text, name
        self.size = _LENGTH + len(text)  # where the data starts
        self.metadata = _metadata_if_sealed(text) or self._listing.metadata

    @property
    def tensors(self) -> dict[str, tuple[ArraySpec, int]]:
        """Each tensor's spec and its offset in the data, which they fill with no hole."""
        return self._listing.tensors

    @property
    def as_bytes(self) -> list[str]:
        """The tensors whose packed elements no array can hold."""
        return self._listing.as_bytes

    @property
    def data_size(self) -> int:
        return self._listing.data_size

    def check_file_size(self, size: int) -> None:
        if size < self.size + self.data_size:
            raise _cut_off(self._name, size, self.size + self.data_size)
        if size > self.size + self.data_size:
            raise _damaged(self._name, "bytes follow its last tensor")

    @cached_property
    def _listing(self) -> _Listing:
        document = parse_json(self._text, self._name)
        metadata = document.pop(METADATA, None) or {}
        if not isinstance(metadata, dict) or not _is_text(metadata):
            raise _damaged(self._name, "its metadata is not text")
        check_seal(document, METADATA, metadata, self._name)  # first, or damage may seem new
        tensors, as_bytes = _read_tensors(document, self._name)
        end = 0
        for offset, nbytes in sorted([(offset, spec.nbytes) for spec, offset in tensors.values()]):
            if offset != end:
                raise _damaged(self._name, "its tensors overlap or leave holes")
            end += nbytes
        return _Listing(metadata, tensors, as_bytes, end)


def _is_text(metadata: Mapping[str, object]) -> bool:
    return all(isinstance(value, str) for value in metadata.values())


def _metadata_if_sealed(text: bytes | bytearray) -> dict[str, str] | None:
    """Return the metadata if the header's bytes, less the seal, have the digest that it gives.

    Otherwise the header is another tool's, or is not in the canonical form, or is damaged.
    """
    with contextlib.suppress(ValueError, RecursionError):
        key = f'"{SEAL}": "'.encode()
        start = text.rindex(key)
        stop = text.index(b'", ', start + len(key)) + 3
        seal = text[start + len(key) : stop - 3].decode()
        if digest(bytes(text[:start]) + text[stop:].rstrip(b" ")).hex() == seal:
            at = text.rindex(f"{_METADATA_KEY}{{".encode(), 0, start) + len(_METADATA_KEY)
            metadata: dict[str, str] = json.JSONDecoder().raw_decode(text[at:].decode())[0]
            if metadata.get(SEAL) == seal and _is_text(metadata):
                return metadata
    return None


def read_header(reader: Reader, name: str, limits: Limits, offset: int = 0) -> Header:
    """Read the header that starts at `offset` of a file. `name` is for errors."""
    start = bytes(reader.read(offset, _LENGTH + 1))
    length = int.from_bytes(start[:_LENGTH], "little")
    if len(start) <= _LENGTH:
        raise _cut_off(name, len(start), _LENGTH + 2)
    if start[_LENGTH:] != b"{" or length > MAX_HEADER_SIZE:
        found = recognise(bytes(reader.read(offset, 32))) if start[_LENGTH:] != b"{" else None
        raise CorruptError(
            f"{name} is not a safetensors file: it is {found or 'damaged, or of an unknown format'}"
        )
    if length > limits.max_tree_bytes:
        raise exceeded(limits, "max_tree_bytes", length)
    text = reader.read(offset + _LENGTH, length)
    if len(text) < length:
        raise _cut_off(name, _LENGTH + len(text), _LENGTH + length)
    return Header(text, name)


def _read_tensors(
    document: dict[str, object], name: str
) -> tuple[dict[str, tuple[ArraySpec, int]], list[str]]:
    """Return each tensor's spec and offset, and the names of those that are read as bytes."""
    tensors, as_bytes = {}, []
    specs: dict[tuple[object, ...], ArraySpec] = {}  # most tensors are like another
    for key, description in document.items():
        try:
            if not isinstance(description, dict):
                raise TypeError
            dtype, shape = description["dtype"], description["shape"]
            start, stop = description["data_offsets"]
            spec = specs.get((dtype, *shape))
            if spec is None:
                spec = specs[(dtype, *shape)] = _checked_spec(dtype, shape, key, name)
            if type(start) is not int or stop - start != spec.nbytes:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            detail = f"the description of the tensor {printable(repr(key))} is not valid"
            raise _damaged(name, detail) from None
        tensors[key] = spec, start
        if spec.dtype == "uint8" and dtype != "U8":
            as_bytes.append(key)
    return tensors, as_bytes


def _checked_spec(dtype: object, shape: object, key: str, name: str) -> ArraySpec:
    if not (isinstance(dtype, str) and isinstance(shape, list) and is_shape(shape)):
        raise TypeError
    if dtype not in _READ and dtype not in _PACKED_BITS:
        raise DecodeError(
            f"the tensor {printable(repr(key))} in {name} has the unknown dtype "
            f"{printable(dtype, 20)}; upgrade tensorpost"
        )
    if (spec := _spec(dtype, shape)) is None:
        raise ValueError
    return spec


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
