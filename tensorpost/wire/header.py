"""The header, and the checksum and MAC that it holds over the table and the tree."""

from __future__ import annotations

import struct

from xxhash import xxh3_64_intdigest

from tensorpost.buffers.digests import MAC_SIZE, mac, mac_matches
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import CorruptError, DecodeError, UsageError
from tensorpost.wire.foreign import recognise
from tensorpost.wire.limits import Limits, exceeded

MAGIC = b"\x89TPOST"
VERSIONS = (1, 2)
SIGNED = 1

_START = struct.Struct("<6sHQ")  # magic, version, checksum of all that follows in the head
_SIZES = struct.Struct("<IIQ")  # flags, table size, tree size
_HEADER = struct.Struct("<6sHQIIQ")
HEADER_SIZE = _HEADER.size
_CHECKED_FROM = _START.size
_MAC_CONTEXT = 8  # the magic and the version


class SignatureError(CorruptError):
    """The message may be whole, and the key wrong."""


def pack_head(table: bytes, tree: bytes, key: bytes | None, version: int = 1) -> bytes:
    sizes = _SIZES.pack(0 if key is None else SIGNED, len(table), len(tree))
    signature = b""
    if key is not None:
        signature = mac(key, _START.pack(MAGIC, version, 0)[:_MAC_CONTEXT], sizes, table, tree)
    checked = b"".join((sizes, table, tree, signature))
    return _START.pack(MAGIC, version, xxh3_64_intdigest(checked, version)) + checked


def truncated(have: int, need: int) -> CorruptError:
    return CorruptError(
        f"the message is truncated or damaged: it has {have:,} bytes and needs {need:,}; "
        "get all of it again"
    )


def head_size(start: Bytes, limits: Limits, available: int | None) -> int:
    """The length of header, table, tree and MAC, from a message's first bytes."""
    if type(limits) is not Limits:
        raise UsageError("limits must be a Limits, such as Limits(max_bytes=10**9)")
    if len(start) < HEADER_SIZE:
        if MAGIC.startswith(bytes(start[: len(MAGIC)])):
            raise truncated(len(start), HEADER_SIZE)
        raise _foreign(start)
    magic, version, checksum, flags, table_size, tree_size = _HEADER.unpack_from(start)
    if magic != MAGIC:
        raise _foreign(start)
    size: int = HEADER_SIZE + table_size + tree_size + (MAC_SIZE if flags & SIGNED else 0)
    if version not in VERSIONS:
        damaged = checksum in [xxh3_64_intdigest(start[_CHECKED_FROM:size], v) for v in VERSIONS]
        raise (CorruptError if damaged else DecodeError)(
            f"the message has format version {version}, and this tensorpost reads up to "
            f"{VERSIONS[-1]}: it is newer, so upgrade tensorpost, or else it is damaged"
        )
    if available is not None and size > available:
        raise truncated(available, size)
    if table_size + tree_size > limits.max_tree_bytes:
        raise exceeded(limits, "max_tree_bytes", table_size + tree_size)
    return size


def _foreign(start: Bytes) -> CorruptError:
    found = recognise(bytes(start[:HEADER_SIZE]))
    detail = f"it is {found}" if found else "pass exactly what encode() returned"
    return CorruptError(f"this is not a tensorpost message: {detail}")


def split_head(head: memoryview, key: bytes | None) -> tuple[memoryview, memoryview, int, bool]:
    """Check a head. Return its table, tree and format version, and whether it is signed."""
    _, version, checksum, flags, table_size, tree_size = _HEADER.unpack_from(head)
    if xxh3_64_intdigest(head[_CHECKED_FROM:], version) != checksum:
        raise CorruptError("the message is damaged: its checksum does not match; get it again")
    if flags & ~SIGNED:
        raise DecodeError(f"the message has unknown flags {flags:#x}; upgrade tensorpost")
    tree_start = HEADER_SIZE + table_size
    end = tree_start + tree_size
    if key is not None:
        if not flags & SIGNED:
            raise DecodeError("key= was given and the message is unsigned; encode it with key=")
        if not mac_matches(head[end:], key, head[:_MAC_CONTEXT], head[_CHECKED_FROM:end]):
            raise SignatureError(
                "the message's signature does not match: it was signed with another key, or altered"
            )
    return head[HEADER_SIZE:tree_start], head[tree_start:end], version, bool(flags & SIGNED)
