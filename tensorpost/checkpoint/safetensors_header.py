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
from bisect import bisect_left
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from tensorpost.buffers.digests import digest
from tensorpost.checkpoint.tensor_list import (
    Tensors,
    damaged,
    filled_size,
    json_members,
    read_tensors,
)
from tensorpost.errors import CorruptError, EncodeError
from tensorpost.storage.folders import Reader
from tensorpost.wire.foreign import recognise
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.specs import ArraySpec

METADATA = "__metadata__"
MESSAGE = "tensorpost"
SEAL = "tensorpost.seal"
TENSOR_DIGESTS = "tensorpost.tensors"
SHARDS = "tensorpost.shards"
RANK = "tensorpost.rank"
MAX_HEADER_SIZE = 100_000_000

_METADATA_KEY = f'"{METADATA}": '
_LENGTH = 8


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

    def __init__(self, names: list[str], specs: list[ArraySpec]) -> None:
        self.order = sorted(range(len(names)), key=names.__getitem__)
        items = json_members(names, specs, self.order)
        at = bisect_left(self.order, METADATA, key=names.__getitem__)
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


def parse_json(data: bytes | bytearray, name: str) -> dict[str, object]:
    """Parse a JSON object, in any Unicode encoding. `name` is for errors."""

    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(found := dict(pairs)) < len(pairs):
            raise damaged(name, "the names in its JSON are not unique")
        return found

    try:
        document = json.loads(data)
        # Each member has a colon. If all colons are accounted for, no member has hidden another.
        objects = [document, *document.values()] if type(document) is dict else []
        if data.count(b":") != sum([len(item) for item in objects if type(item) is dict]):
            json.loads(data, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise damaged(name, f"its JSON is not valid ({error})") from None
    except (ValueError, RecursionError):
        raise damaged(name, "its JSON is not UTF-8, or is too long or deep somewhere") from None
    if not isinstance(document, dict):
        raise damaged(name, "its JSON is not an object")
    return document


class _Listing(NamedTuple):
    metadata: dict[str, str]
    tensors: Tensors
    as_bytes: list[str]
    data_size: int


class Header:
    """A checked header. `name` is its file's, for errors."""

    def __init__(self, text: bytes | bytearray, name: str) -> None:
        self._text, self._name = text, name
        self.size = _LENGTH + len(text)  # where the data starts
        self.metadata = _metadata_if_sealed(text) or self._listing.metadata

    @property
    def tensors(self) -> Tensors:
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
            raise damaged(self._name, "bytes follow its last tensor")

    @cached_property
    def _listing(self) -> _Listing:
        document = parse_json(self._text, self._name)
        metadata = document.pop(METADATA, None) or {}
        if not isinstance(metadata, dict) or not _is_text(metadata):
            raise damaged(self._name, "its metadata is not text")
        check_seal(document, METADATA, metadata, self._name)  # first, or damage may seem new
        tensors, as_bytes = read_tensors(document, self._name)
        return _Listing(metadata, tensors, as_bytes, filled_size(tensors, self._name))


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


def _cut_off(name: str, have: int, need: int) -> CorruptError:
    return CorruptError(
        f"{name} is truncated: it has {have:,} bytes and needs at least {need:,}; "
        "its download or copy was cut off, so get it again"
    )
