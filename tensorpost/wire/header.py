"""The header, and the checksum and MAC that it holds over the table and the tree."""

from __future__ import annotations

from xxhash import xxh3_64_intdigest

from tensorpost.buffers.cursor import Input, Output, array_address, copy_to
from tensorpost.buffers.digests import MAC_SIZE, mac, mac_matches
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import CorruptError, DecodeError, EncodeError, UsageError
from tensorpost.wire.foreign import recognise
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits, exceeded

MAGIC = b"\x89TPOST"
VERSIONS = (1, 2, 3)
SIGNED = 1
HEADER_SIZE = 32

# The compiled build gives these private names C types.
_MAGIC, _SIGNED, _HEADER_SIZE, _NEWEST = MAGIC, SIGNED, HEADER_SIZE, VERSIONS[-1]
_checksum = xxh3_64_intdigest
_COPIED = 2048  # a slice of fewer bytes costs less than a view
_CHECKED_FROM = 16  # the checksum covers all that follows it in the head
_ENDLESS = 1 << 62  # no real size comes near it, and sums with it fit a machine word
_DEFAULT, _MAX_TREE_BYTES = DEFAULT_LIMITS, DEFAULT_LIMITS.max_tree_bytes
_MAC_CONTEXT = 8  # the magic and the version


class SignatureError(CorruptError):
    """The message may be whole, and the key wrong."""


def pack_head(table: bytes, tree: bytes, key: bytes | None, version: int = 1) -> bytes:
    """All of a message that comes before its attached body.

    Raises:
        EncodeError: A reader with default limits would refuse a head of this size.
    """
    if len(table) + len(tree) > _MAX_TREE_BYTES:
        raise EncodeError(
            f"cannot encode obj: apart from arrays it has over {_MAX_TREE_BYTES >> 30} GiB, which "
            "no receiver would take; put its bulk in arrays or bytes, or send it in parts"
        )
    output = Output()
    output.put_bytes(_MAGIC)
    output.put_little(version, 2)
    output.put_little(0, 8)  # the checksum, which is written in place at the end
    output.put_little(0 if key is None else _SIGNED, 4)
    output.put_little(len(table), 4)
    output.put_little(len(tree), 8)
    output.put_bytes(table)
    output.put_bytes(tree)
    if key is not None:
        head = output.since(0)
        output.put_bytes(mac(key, head[:_MAC_CONTEXT], memoryview(head)[_CHECKED_FROM:]))
    head = output.finish()
    checked = head[_CHECKED_FROM:] if len(head) < _COPIED else memoryview(head)[_CHECKED_FROM:]
    output.put_little(_checksum(checked, version), 8)
    copy_to(array_address(head) + _MAC_CONTEXT, output.finish(), 0, 8)  # nobody else has it yet
    return head


def truncated(have: int, need: int) -> CorruptError:
    return CorruptError(
        f"the message is truncated or damaged: it has {have:,} bytes and needs {need:,}; "
        "get all of it again"
    )


class Header(Input):
    """A message's first bytes. `size` is that of the head: header, table, tree and MAC."""

    __slots__ = ("checksum", "flags", "size", "tree_end", "tree_start", "version")

    def __init__(self, start: Bytes, limits: Limits, available: int | None) -> None:
        if limits is not _DEFAULT and type(limits) is not Limits:
            raise UsageError("limits must be a Limits, such as Limits(max_bytes=10**9)")
        self.start(start if type(start) is bytes else start[:HEADER_SIZE])
        if self.remaining() < _HEADER_SIZE and MAGIC.startswith(bytes(start[: len(MAGIC)])):
            raise truncated(len(start), HEADER_SIZE)
        if self.remaining() < _HEADER_SIZE or self.take_bytes(len(_MAGIC)) != _MAGIC:
            found = recognise(bytes(start[:HEADER_SIZE]))
            detail = f"it is {found}" if found else "pass exactly what encode() returned"
            raise CorruptError(f"this is not a tensorpost message: {detail}")
        self.version = self.take_little(2)
        self.checksum = self.take_little(8)
        self.flags = self.take_little(4)
        self.tree_start = _HEADER_SIZE + self.take_little(4)
        tree_size = min(self.take_little(8), _ENDLESS)
        self.tree_end = self.tree_start + tree_size
        self.size = self.tree_end + (MAC_SIZE if self.flags & _SIGNED else 0)
        if not 1 <= self.version <= _NEWEST:
            checked = start[_CHECKED_FROM : self.size]
            damaged = self.checksum in [xxh3_64_intdigest(checked, v) for v in VERSIONS]
            raise (CorruptError if damaged else DecodeError)(
                f"the message has format version {self.version}, and this tensorpost reads up to "
                f"{VERSIONS[-1]}: it is newer, so upgrade tensorpost, or else it is damaged"
            )
        if available is not None and self.size > available:
            raise truncated(available, self.size)
        most = _MAX_TREE_BYTES if limits is _DEFAULT else min(limits.max_tree_bytes, _ENDLESS)
        if self.tree_end - _HEADER_SIZE > most:
            raise exceeded(limits, "max_tree_bytes", self.tree_end - HEADER_SIZE)

    def check(self, head: Bytes, key: bytes | None) -> bool:
        """Check the head that starts with this header, and return whether it is signed."""
        if _checksum(head[_CHECKED_FROM : self.size], self.version) != self.checksum:
            raise CorruptError("the message is damaged: its checksum does not match; get it again")
        if self.flags > _SIGNED:
            raise DecodeError(f"the message has unknown flags {self.flags:#x}; upgrade tensorpost")
        if key is not None:
            if self.flags != SIGNED:
                raise DecodeError("key= was given and the message is unsigned; encode it with key=")
            claimed, signed = head[self.tree_end : self.size], head[_CHECKED_FROM : self.tree_end]
            if not mac_matches(claimed, key, head[:_MAC_CONTEXT], signed):
                raise SignatureError(
                    "the message's signature does not match: "
                    "it was signed with another key, or altered"
                )
        return self.flags == _SIGNED


def head_size(start: Bytes, limits: Limits, available: int | None) -> int:
    """The length of a message's head, from its first bytes."""
    return Header(start, limits, available).size
