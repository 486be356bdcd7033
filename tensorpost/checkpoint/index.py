"""The index of a sharded checkpoint: a JSON file that says which shard holds each tensor."""

from __future__ import annotations

import json
from dataclasses import dataclass

from tensorpost.checkpoint.naming import INDEX_SUFFIX, shard_pattern
from tensorpost.checkpoint.safetensors_header import MESSAGE, SHARDS, check_seal, parse_json, sealed
from tensorpost.errors import CorruptError, EncodeError, printable
from tensorpost.storage.folders import Reader, is_plain_name
from tensorpost.wire.foreign import is_safetensors
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits, exceeded


@dataclass(frozen=True)
class Index:
    """A checked index. Its files all lie in its own folder, or below it."""

    metadata: dict[str, object]
    weight_map: dict[str, str]
    files: list[str]


def is_index(start: bytes, name: str) -> bool:
    """Tell an index by its first bytes. The name only decides the error for an unknown file."""
    # Byte order marks, white space, and the zeros of UTF-16 may come before the JSON.
    is_json = start.translate(None, b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b'{"')
    return not is_safetensors(start) and (is_json or name.lower().endswith(".json"))


def pack_index(weight_map: dict[str, str], files: list[str], size: int, message: str) -> bytes:
    metadata: dict[str, object] = {"total_size": size, MESSAGE: message, SHARDS: files}
    index = sealed({"metadata": metadata, "weight_map": dict(weight_map)}, "metadata")
    text = json.dumps(index, indent=2).encode() + b"\n"
    if len(text) > DEFAULT_LIMITS.max_tree_bytes:
        raise EncodeError(
            "the index would be too large for load; turn the value's long lists into arrays"
        )
    return text


def read_index(reader: Reader, name: str, limits: Limits) -> Index:
    if reader.size > limits.max_tree_bytes:
        raise exceeded(limits, "max_tree_bytes", reader.size)
    return parse_index(reader.read(0, reader.size), name)


def parse_index(text: bytes | bytearray, name: str) -> Index:
    shown = printable(name)
    index = parse_json(text, shown)
    metadata, weight_map = index.get("metadata") or {}, index.get("weight_map")
    if not isinstance(metadata, dict) or not isinstance(weight_map, dict):
        raise CorruptError(
            f"{shown} is not an index of shards: it has no weight_map; name its folder"
        )
    if any(
        isinstance(value, dict) and MESSAGE in value
        for value in index.values()
        if value is not metadata and value is not weight_map
    ):
        raise CorruptError(f"{shown} is damaged: its metadata is misplaced; get it again")
    check_seal(index, "metadata", metadata, shown)
    files = metadata.get(SHARDS, list(weight_map.values()))
    own = shard_pattern(name.removesuffix(INDEX_SUFFIX))  # the first release kept a name's colons
    if not isinstance(files, list) or not all(
        isinstance(file, str) and (_stays_inside(file) or own.fullmatch(file)) for file in files
    ):
        raise CorruptError(
            f"{shown} names a shard outside its own folder, or with a colon or a backslash; "
            "such an index is not followed"
        )
    return Index(metadata, weight_map, list(dict.fromkeys(files)))


def _stays_inside(file: str) -> bool:
    return all(map(is_plain_name, file.removeprefix("./").split("/")))
