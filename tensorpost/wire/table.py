"""The table: the message's type names, bodies and arrays.

`read_table` returns only tables in which every entry lies inside its body, no two
entries overlap, and the attached body has no byte that belongs to no entry.
"""

from __future__ import annotations

from itertools import pairwise
from typing import Any, Final

from tensorpost.buffers.body import CHUNK_SIZE, MAX_CHUNK_SIZE
from tensorpost.buffers.digests import DIGEST_SIZES
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import DecodeError, printable
from tensorpost.wire.encodings import C_ORDER, Encoding, read_encoding
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.packing import malformed, pack, unpack_plain
from tensorpost.wire.specs import ArraySpec, Order, make_spec, read_spec, remember
from tensorpost.wire.tree_writer import TreeWriter
from tensorpost.wire.views import VIEW
from tensorpost.wire.views import View as View

REF_SIZE, SUM_SIZE = 16, 8
PICKLE, PICKLED_ITEM, SHARD = "tensorpost.pickle", "tensorpost.pickle.item", "tensorpost.shard"
TENSORS = ("torch.Tensor", "torch.nn.Parameter")  # as typed nodes, they are not dense
ALIGNMENT = 16
ON_DEVICE = "device"  # in place of a digest's name: the body travels in device memory, with none
_ROW = 4
_CACHED_SIZE = 512
_EMPTY = pack(((), (), (), ()))
# A form that no entry uses can pad a table, since each of its axes takes one byte.
_PADDINGS = [pack(make_spec("numpy", "bool", (0,) * n).packed) for n in range(ALIGNMENT)]


def is_ref(text: str) -> bool:
    return len(text) == 2 * REF_SIZE and not text.strip("0123456789abcdef")


class BodyInfo:
    """A body, as the table describes it."""

    __slots__ = ("algorithm", "chunk_size", "digests", "ref", "size")

    def __init__(
        self, ref: str | None, size: int, chunk_size: int, algorithm: str, digests: bytes
    ) -> None:
        self.ref: Final = ref  # None for the attached body
        self.size: Final = size
        self.chunk_size: Final = chunk_size
        self.algorithm: Final = algorithm
        self.digests = digests

    def digest(self, chunk: int) -> bytes:
        size = DIGEST_SIZES.get(self.algorithm, 0)
        return self.digests[chunk * size : (chunk + 1) * size]


class Entry:
    """One array, and where its stored bytes lie. A view of another entry stores none."""

    __slots__ = ("body", "encoding", "offset", "size", "spec", "view")

    def __init__(
        self,
        spec: ArraySpec,
        body: int,
        offset: int,
        size: int,
        encoding: Encoding | None,
        view: View | None = None,
    ) -> None:
        self.view: Final = view
        self.spec: Final = spec
        self.body: Final = body
        self.offset: Final = offset
        self.size: Final = size  # as stored
        self.encoding: Final = encoding

    def stored_order(self) -> Order:
        """The order of the axes in the body, which may differ from that in memory."""
        return None if self.encoding and self.encoding.name == C_ORDER else self.spec.order


class Table:
    """All that a message says beside its tree."""

    __slots__ = ("bodies", "entries", "sums", "types")

    def __init__(
        self, types: tuple[tuple[str, int], ...], bodies: list[BodyInfo], entries: list[Entry]
    ) -> None:
        self.types: Final = types  # name and version; version 0 is the class itself
        self.bodies: Final = bodies
        self.entries: Final = entries
        self.sums = b""  # nothing, or a checksum of each entry's decoded bytes

    def attached_size(self) -> int:
        if not self.bodies:
            return 0
        first = self.bodies[0]
        return first.size if first.ref is None else 0

    def has_refs(self) -> bool:
        if not self.bodies:
            return False
        last = self.bodies[-1]
        return last.ref is not None

    def array_bytes(self) -> int:
        """The size of the arrays once they are decoded. A view takes no memory of its own."""
        total = 0
        for entry in self.entries:
            if entry.view is None:
                total += entry.spec.nbytes
        return total

    def refs(self) -> list[str]:
        return [body.ref for body in self.bodies if body.ref is not None]


EMPTY_TABLE = Table((), [], [])
# A table with no bodies names only types, so a program meets the same few again and again.
_packed_types: dict[tuple[tuple[str, int], ...], bytes] = {}
_read_types: dict[bytes, Table] = {}


def blank_digests(size: int, chunk_size: int, algorithm: str) -> bytes:
    """Stand-ins, with which a head has its final length before the body is read."""
    return bytes(-(-size // chunk_size) * DIGEST_SIZES[algorithm])


def pack_table(table: Table, aligned_after: int | None = None) -> bytes:
    """With `aligned_after`, the table's size and that many bytes make a multiple of ALIGNMENT."""
    if table.bodies:
        return _packed(table, aligned_after)
    if not table.types:
        return _EMPTY
    found = _packed_types.get(table.types)
    if found is None:
        found = _packed(table, None)
        if len(found) <= _CACHED_SIZE:
            remember(_packed_types, table.types, found)
    return found


def _packed(table: Table, aligned_after: int | None) -> bytes:
    forms: dict[bytes, int] = {}
    rows = TreeWriter()
    rows.list_head(_ROW * len(table.entries))
    for entry in table.entries:
        rows.integer(forms.setdefault(entry.spec.packed, len(forms)))
        rows.integer(entry.body)
        rows.integer(entry.offset)
        if entry.view is not None:
            rows.document((VIEW, *entry.view))
        elif entry.encoding is not None:
            rows.document(entry.encoding.to_wire())
        else:
            rows.constant(None)
    if table.sums:
        rows.binary(table.sums)
    writer = TreeWriter()
    writer.list_head(5 if table.sums else 4)
    writer.document(table.types)
    writer.list_head(len(table.bodies))
    for b in table.bodies:
        ref = b.ref and bytes.fromhex(b.ref)
        writer.document((ref, b.size, b.chunk_size, b.algorithm, b.digests))
    writer.list_head(len(forms) + (aligned_after is not None))
    for packed in forms:
        writer.binary(packed)
    if aligned_after is not None:
        shortest = writer.tell() + len(_PADDINGS[0]) + rows.tell()
        writer.put_bytes(_PADDINGS[-(shortest + aligned_after) % ALIGNMENT])
    writer.put_bytes(rows.finish())
    return writer.finish()


def read_table(data: Bytes, limits: Limits, tree_size: int) -> Table:
    """Check a table against the format and the limits. Raises CorruptError or LimitError."""
    if len(data) > _CACHED_SIZE:
        return _read(data, limits, tree_size)
    key = data if type(data) is bytes else bytes(data)
    table = _read_types.get(key)
    if table is None or tree_size > limits.max_bytes:
        table = _read(key, limits, tree_size)
        if not table.bodies:
            remember(_read_types, key, table)
    return table


def _read(data: Bytes, limits: Limits, tree_size: int) -> Table:
    try:
        types, body_rows, packed_specs, rows, *rest = unpack_plain(data, "table")
        if not tuple is type(types) is type(body_rows) is type(packed_specs) is type(rows):
            raise TypeError
        count, incomplete = divmod(len(rows), _ROW)
        (sums,) = rest or (b"",)
        if incomplete or type(sums) is not bytes or len(sums) not in (0, SUM_SIZE * count):
            raise ValueError
        if count > limits.max_arrays:
            raise exceeded(limits, "max_arrays", count)
        for name, version in types:
            if type(name) is not str or type(version) is not int or version < 0:
                raise TypeError
        bodies = [_read_body(row, limits) for row in body_rows]
        if len(bodies) > 1:
            refs = {body.ref for body in bodies[1:]}
            if len(refs) < len(bodies) - 1 or None in refs or bodies[0].ref in refs:
                raise malformed("its bodies repeat, or the attached one is not the first")
        specs = [read_spec(packed) for packed in packed_specs]
        entries = _read_entries(rows, specs, bodies, limits, tree_size)
    except (TypeError, ValueError, LookupError):
        raise malformed("its table has the wrong fields") from None
    table = Table(types, bodies, entries)
    table.sums = sums
    return table


def _read_body(row: Any, limits: Limits) -> BodyInfo:
    ref, size, chunk_size, algorithm, digests = row
    if algorithm not in DIGEST_SIZES and (algorithm != ON_DEVICE or ref is None):
        raise DecodeError(
            f"the digest {printable(repr(algorithm), 40)} is unknown; upgrade tensorpost"
        )
    if (
        type(size) is not int
        or type(chunk_size) is not int
        or type(digests) is not bytes
        or size < 0
        or not 0 < chunk_size <= MAX_CHUNK_SIZE
        or len(digests) != -(-size // chunk_size) * DIGEST_SIZES.get(algorithm, 0)
    ):
        raise malformed("a body's size, chunks and digests disagree")
    if ref is not None:
        if type(ref) is not bytes or len(ref) != REF_SIZE:
            raise TypeError
        ref = ref.hex()
        if min(size, chunk_size) > max(limits.max_bytes, CHUNK_SIZE):
            raise exceeded(limits, "max_bytes", min(size, chunk_size))
    return BodyInfo(ref, size, chunk_size, algorithm, digests)


def _read_entries(
    rows: tuple[Any, ...],
    specs: list[ArraySpec],
    bodies: list[BodyInfo],
    limits: Limits,
    total: int,
) -> list[Entry]:
    entries = []
    ends = [0] * len(bodies)
    adjacent, has_views = True, False
    for start in range(0, len(rows), _ROW):
        spec_index, body = rows[start], rows[start + 1]
        offset, encoding = rows[start + 2], rows[start + 3]
        if not type(spec_index) is type(body) is type(offset) is int:
            raise ValueError
        if spec_index < 0 or body < 0 or offset < 0:
            raise ValueError
        spec = specs[spec_index]
        size = spec.nbytes
        total += size
        if encoding is not None:
            if encoding[0] == VIEW and not offset and body < len(bodies):
                entries.append(Entry(spec, body, 0, 0, None, View(*encoding[1:])))
                has_views = True
                continue
            if bodies[body].algorithm == ON_DEVICE:
                raise ValueError
            encoding = read_encoding(encoding, spec)
            size = encoding.stored_size(spec)
        if offset != ends[body]:
            adjacent = False
        ends[body] = offset + size
        entries.append(Entry(spec, body, offset, size, encoding))
    if total > limits.max_bytes:
        raise exceeded(limits, "max_bytes", total)
    if not adjacent or ends != [info.size for info in bodies]:
        _check_placement(entries, bodies)
    if has_views:
        _check_views(entries)
    return entries


def _check_views(entries: list[Entry]) -> None:
    for entry in entries:
        if (view := entry.view) is not None:
            parent = entries[view.parent]
            is_stored = view.parent >= 0 and parent.view is None and parent.body == entry.body
            if not (is_stored and view.fits(entry.spec, parent.spec)):
                raise malformed("a view does not lie in its parent, or overlaps itself")


def _check_placement(entries: list[Entry], bodies: list[BodyInfo]) -> None:
    if any(entry.offset + entry.size > bodies[entry.body].size for entry in entries):
        raise malformed("an array lies outside its body")
    spans = sorted((e.body, e.offset, e.offset + e.size) for e in entries if e.size)
    if any(a[0] == b[0] and a[2] > b[1] for a, b in pairwise(spans)):
        raise malformed("two arrays overlap")
    if bodies[0].ref is None and bodies[0].size != sum(e.size for e in entries if e.body == 0):
        raise malformed("its attached body has bytes that belong to no array")
