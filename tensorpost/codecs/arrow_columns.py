"""Columns in Arrow's memory format, and how to cut one down to the bytes of its value.

A column's buffers may hold much that it does not show. A slice keeps all of its parent's buffers.
A cell that is set to null keeps its old contents, and so do the children of a null list or struct.
`compact` drops what no row refers to and zeroes what a null hides. A buffer that needs neither is
not copied. The codecs of pyarrow and polars both use it, so it depends on numpy alone.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorpost.arrays.numpy_memory import Array
from tensorpost.wire.budget import spend

(
    NULL,
    BITS,
    FIXED,
    BINARY,
    BINARY_VIEW,
    LIST,
    LIST_VIEW,
    FIXED_LIST,
    STRUCT,
    SPARSE_UNION,
    DENSE_UNION,
    RUN_ENDS,
) = range(12)
# By layout: how many buffers a column has after its validity bitmap. Views may have more.
BUFFER_COUNTS = (0, 1, 1, 2, 1, 1, 2, 0, 0, 1, 2, 0)
WITHOUT_VALIDITY = frozenset({NULL, SPARSE_UNION, DENSE_UNION, RUN_ENDS})

_INTEGERS = {width: np.dtype(f"i{width}") for width in (1, 2, 4, 8)}
_ZEROS = np.zeros(8, np.uint8)
_VIEW_SIZE, _LONGEST_INLINE = 16, 12


class Column:
    """One array of a column, with its children. Each buffer is a vector of uint8.

    `width` is the size of an element or an offset in bytes, or the length of a fixed list. The
    column's first row lies at `offset` in its own buffers. The children of a struct or a sparse
    union line up with its rows, and those of a fixed list with its buffers.
    """

    __slots__ = (
        "buffers",
        "children",
        "codes",
        "dictionary",
        "layout",
        "length",
        "offset",
        "validity",
        "width",
    )

    def __init__(
        self,
        layout: int,
        width: int,
        length: int,
        validity: Array | None,
        buffers: list[Array],
        children: list[Column],
    ) -> None:
        self.layout, self.width, self.length, self.offset = layout, width, length, 0
        self.validity, self.buffers, self.children = validity, buffers, children
        self.codes: Sequence[int] = ()  # a union's code for each child
        self.dictionary: object = None  # what its elements are indices into, for the caller

    def valid(self) -> Array | None:
        """Return whether each row is valid, or None if all are."""
        if self.validity is None:
            return None
        return _bits(self.validity, self.offset, Rows(0, self.length))


class Rows:
    """Some rows of a column: those from `start` to `stop`, or of these only the `kept` ones."""

    __slots__ = ("kept", "start", "stop")

    def __init__(self, start: int, stop: int, kept: Array | None = None) -> None:
        self.start, self.stop, self.kept = start, stop, kept

    def size(self) -> int:
        """Return how many they are."""
        return self.stop - self.start if self.kept is None else int(np.count_nonzero(self.kept))

    def of(self, values: Array) -> Array:
        """Return the kept ones of these values, which stand for the rows from `start` on."""
        return values if self.kept is None else values[self.kept]


def compact(column: Column, rows: Rows | None = None, shown: Array | None = None) -> Column:
    """Return some rows of a column, by default all, in buffers that hold nothing else.

    `shown` says for each of those rows whether it is visible, and so not under a parent's null.
    """
    rows = Rows(0, column.length) if rows is None else rows
    layout = column.layout
    result = Column(layout, column.width, rows.size(), None, [], [])
    result.codes, result.dictionary = column.codes, column.dictionary
    if not result.length:  # its buffers may be absent
        rows, shown = Rows(0, 0), None
        column = Column(layout, column.width, 0, None, [_ZEROS, _ZEROS], column.children)
        column.codes = result.codes
    if column.validity is not None:
        valid = _bits(column.validity, column.offset, rows)
        if np.count_nonzero(valid) < len(valid):
            shown = valid if shown is None else valid & shown
            result.validity = np.packbits(shown, bitorder="little")
    _COMPACTORS[layout](column, rows, shown, result)
    return result


def charge_views(views: Array) -> None:
    """Pay for validating text views, any number of which may refer to one long text."""
    lengths = views[: len(views) - len(views) % _VIEW_SIZE].view(np.uint32)[::4]
    spend(int(lengths.sum(dtype=np.uint64)) // 4)


def _bits(buffer: Array, offset: int, rows: Rows) -> Array:
    start, stop = offset + rows.start, offset + rows.stop
    bits = np.unpackbits(buffer[start // 8 : -(-stop // 8)], bitorder="little")
    return rows.of(bits[start % 8 : start % 8 + stop - start].view(bool))


def _span(column: Column, index: int, width: int, rows: Rows, extra: int = 0) -> Array:
    """Return one buffer's bytes for the rows from `start` to `stop`, and `extra` more rows."""
    start, stop = column.offset + rows.start, column.offset + rows.stop + extra
    return column.buffers[index][start * width : stop * width]


def _integers(column: Column, index: int, width: int, rows: Rows) -> Array:
    return rows.of(_span(column, index, width, rows).view(_INTEGERS[width]))


def _as_bytes(values: Array, width: int) -> Array:
    return values.astype(_INTEGERS[width], copy=False).view(np.uint8)


def _covering(starts: Array, sizes: Array) -> tuple[Rows, Array]:
    """Return the rows that some spans cover, and where each span starts among just those rows.

    The spans may overlap, and may come in any order.
    """
    moved = np.zeros(len(starts), np.int64)
    used = np.flatnonzero(sizes)
    if not len(used):
        return Rows(0, 0), moved
    used = used[np.argsort(starts[used], kind="stable")]
    begins = starts[used].astype(np.int64)
    reach = np.maximum.accumulate(begins + sizes[used])
    gaps = np.maximum(begins[1:] - reach[:-1], 0)
    moved[used] = begins - np.cumsum(np.concatenate([begins[:1], gaps]))
    breaks = np.flatnonzero(gaps)
    if not len(breaks):
        return Rows(begins.item(0), reach.item(-1)), moved
    inner = np.stack([reach[breaks], begins[breaks + 1]], axis=1).ravel()
    runs = np.diff(np.concatenate([begins[:1], inner, reach[-1:]]))
    kept = np.repeat(np.arange(len(runs)) % 2 == 0, runs)
    return Rows(begins.item(0), reach.item(-1), kept), moved


def _nulls(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    """A column of the null type has no buffers."""


def _booleans(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    values = _bits(column.buffers[0], column.offset, rows)
    result.buffers = [np.packbits(values if shown is None else values & shown, bitorder="little")]


def _elements(column: Column, width: int, rows: Rows, shown: Array | None) -> Array:
    data = _span(column, 0, width, rows)
    if not width or (rows.kept is None and shown is None):
        return data
    values = rows.of(data.view(f"V{width}"))
    if shown is not None:
        hidden = np.flatnonzero(~shown)
        if np.count_nonzero(values[hidden].view(np.uint8)):
            values = values.copy()
            values[hidden] = np.zeros((), values.dtype)
    return values.view(np.uint8)


def _fixed(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    result.buffers = [_elements(column, column.width, rows, shown)]


def _offsets(column: Column, rows: Rows, shown: Array | None) -> tuple[Array, Rows]:
    """Return the new offsets of texts or lists, and the bytes or items that they refer to."""
    data = _span(column, 0, column.width, rows, 1)
    offsets = data.view(_INTEGERS[column.width])
    if rows.kept is None:
        hidden = None if shown is None else np.flatnonzero(~shown)
        if hidden is None or not np.count_nonzero(offsets[hidden + 1] - offsets[hidden]):
            first = offsets.item(0)
            return (offsets - first).view(np.uint8) if first else data, Rows(
                first, offsets.item(-1)
            )
    sizes = rows.of(np.diff(offsets))
    if shown is not None:
        sizes = sizes * shown
    inner, _ = _covering(rows.of(offsets[:-1]), sizes)
    return _as_bytes(np.concatenate([[0], np.cumsum(sizes)]), column.width), inner


def _binary(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    offsets, inner = _offsets(column, rows, shown)
    result.buffers = [offsets, inner.of(column.buffers[1][inner.start : inner.stop])]


def _binary_views(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    """A view is a length and either a short text, or a prefix, a buffer's index and an offset."""
    views = _elements(column, _VIEW_SIZE, rows, shown).view(np.int32).reshape(-1, 4)
    long = np.flatnonzero(views[:, 0] > _LONGEST_INLINE)
    texts = column.buffers[1:]
    bases = np.cumsum([0, *map(len, texts)])  # as if the buffers were one
    inner, moved = _covering(bases[views[long, 2]] + views[long, 3], views[long, 0])
    if inner.size() < bases[-1]:
        kept = np.zeros(bases[-1], bool)
        kept[inner.start : inner.stop] = True if inner.kept is None else inner.kept
        texts = [
            text[kept[base : base + len(text)]] for text, base in zip(texts, bases, strict=False)
        ]
        sizes = np.array([len(text) for text in texts])
        sources, views = views[long, 2], views.copy()
        views[long, 2] = np.cumsum(sizes > 0)[sources] - 1
        views[long, 3] = moved - (np.cumsum(sizes) - sizes)[sources]
        texts = [text for text in texts if len(text)]
    result.buffers = [views.reshape(-1).view(np.uint8), *texts]


def _lists(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    offsets, inner = _offsets(column, rows, shown)
    result.buffers, result.children = [offsets], [compact(column.children[0], inner)]


def _list_views(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    width = column.width
    sizes = _integers(column, 1, width, rows)
    if shown is not None:
        sizes = sizes * shown
    inner, starts = _covering(_integers(column, 0, width, rows), sizes)
    result.buffers = [_as_bytes(starts, width), _as_bytes(sizes, width)]
    result.children = [compact(column.children[0], inner)]


def _fixed_lists(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    size = column.width
    kept, shown = (None if mask is None else np.repeat(mask, size) for mask in (rows.kept, shown))
    inner = Rows((column.offset + rows.start) * size, (column.offset + rows.stop) * size, kept)
    result.children = [compact(column.children[0], inner, shown)]


def _structs(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    result.children = [compact(child, rows, shown) for child in column.children]


def _sparse_unions(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    codes = _integers(column, 0, 1, rows)
    result.buffers = [_as_bytes(codes, 1)]
    for code, child in zip(column.codes, column.children, strict=True):
        chosen = codes == code
        result.children.append(compact(child, rows, chosen if shown is None else chosen & shown))


def _dense_unions(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    codes, offsets = _integers(column, 0, 1, rows), _integers(column, 1, 4, rows).copy()
    for code, child in zip(column.codes, column.children, strict=True):
        chosen = np.flatnonzero(codes == code)
        inner, offsets[chosen] = _covering(offsets[chosen], np.ones(len(chosen), np.int64))
        visible = None
        if shown is not None:
            visible = np.zeros(inner.size(), bool)
            visible[offsets[chosen[shown[chosen]]]] = True
        result.children.append(compact(child, inner, visible))
    result.buffers = [_as_bytes(codes, 1), _as_bytes(offsets, 4)]


def _runs(column: Column, rows: Rows, shown: Array | None, result: Column) -> None:
    """The children are the row at which each run ends, and each run's value."""
    run_ends, values = column.children
    ends = _integers(run_ends, 0, run_ends.width, Rows(0, run_ends.length)).astype(np.int64)
    ends = np.clip(ends - (column.offset + rows.start), 0, rows.stop - rows.start)
    if rows.kept is not None:
        ends = np.concatenate([[0], np.cumsum(rows.kept)])[ends]
    sizes = np.diff(ends, prepend=0)
    inner, ends, sizes = Rows(0, len(ends), sizes > 0), ends[sizes > 0], sizes[sizes > 0]
    if shown is not None and len(ends):
        shown = np.logical_or.reduceat(shown, ends - sizes)
    width = run_ends.width
    new_ends = Column(FIXED, width, len(ends), None, [_as_bytes(ends, width)], [])
    result.children = [new_ends, compact(values, inner, shown)]


_COMPACTORS = (
    *(_nulls, _booleans, _fixed, _binary, _binary_views, _lists, _list_views, _fixed_lists),
    *(_structs, _sparse_unions, _dense_unions, _runs),
)
