"""A pyarrow array as two flat lists, and back: the lengths and the buffers of it and its children.

Both lists are in the order of a walk over the array's type, parents first. A column of text views
adds the number of its text buffers to the lengths, and one of indices adds its dictionary, as an
array, to the buffers. The reader follows its own copy of the type, so a message cannot pair an
array with children of another type, which Arrow would answer by aborting the process.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tensorpost.codecs import arrow_columns as columns
from tensorpost.codecs.arrow_columns import Column
from tensorpost.codecs.codec import check
from tensorpost.codecs.parts import Blob, blob_of, content_of
from tensorpost.errors import DecodeError
from tensorpost.wire.budget import spend

Parts = list[Blob | pa.Array | None]
Dictionaries = dict[tuple[object, ...], pa.Array]

_INVALID = "its Arrow data is not valid"
_ARRAY_COST = 2048
_EMPTY = np.empty(0, np.uint8)
_NAMED_LAYOUTS = {
    "NA": (columns.NULL, 0),
    "BOOL": (columns.BITS, 0),
    "STRUCT": (columns.STRUCT, 0),
    "FIXED_SIZE_LIST": (columns.FIXED_LIST, 0),
    "SPARSE_UNION": (columns.SPARSE_UNION, 0),
    "DENSE_UNION": (columns.DENSE_UNION, 0),
    "RUN_END_ENCODED": (columns.RUN_ENDS, 0),
    **dict.fromkeys(("STRING", "BINARY"), (columns.BINARY, 4)),
    **dict.fromkeys(("LARGE_STRING", "LARGE_BINARY"), (columns.BINARY, 8)),
    **dict.fromkeys(("STRING_VIEW", "BINARY_VIEW"), (columns.BINARY_VIEW, 0)),
    **dict.fromkeys(("LIST", "MAP"), (columns.LIST, 4)),
    "LARGE_LIST": (columns.LIST, 8),
    "LIST_VIEW": (columns.LIST_VIEW, 4),
    "LARGE_LIST_VIEW": (columns.LIST_VIEW, 8),
}
# By a type's id: its layout and the width of its offsets. All others have a fixed width.
_LAYOUTS = {getattr(pa.lib, f"Type_{name}", None): pair for name, pair in _NAMED_LAYOUTS.items()}
_BINARY_OF_TEXT = {pa.string().id: pa.binary(), pa.large_string().id: pa.large_binary()}
_MANY_TEXTS = 2048
_FIXED = columns.FIXED, 0


def _column(array: pa.Array) -> Column:
    """Describe an array's memory, without copying any of it."""
    if isinstance(array, pa.ExtensionArray):
        return _column(array.storage)
    kind, own = array.type, array.buffers()
    layout, width = _LAYOUTS.get(kind.id, _FIXED)
    children = []
    if layout == columns.FIXED:
        width = kind.bit_width // 8
    elif layout == columns.RUN_ENDS:
        children = [array.run_ends, array.values]
    elif layout in (columns.LIST, columns.LIST_VIEW, columns.FIXED_LIST):
        children, width = [array.values], width or kind.list_size
    elif layout >= columns.STRUCT:
        children = [array.field(index) for index in range(kind.num_fields)]
    stop = len(own) if layout == columns.BINARY_VIEW else 1 + columns.BUFFER_COUNTS[layout]
    buffers = [_EMPTY if part is None else np.frombuffer(part, np.uint8) for part in own[1:stop]]
    validity = None if own[0] is None or not array.null_count else np.frombuffer(own[0], np.uint8)
    column = Column(layout, width, len(array), validity, buffers, list(map(_column, children)))
    column.offset = array.offset
    if layout in (columns.SPARSE_UNION, columns.DENSE_UNION):
        column.codes = kind.type_codes
    elif isinstance(array, pa.DictionaryArray):
        column.dictionary = array.dictionary
    return column


def array_data(array: pa.Array, dictionaries: Dictionaries) -> list[object]:
    """Return the lengths and the buffers of an array, with only its value in them.

    The chunks of a column share `dictionaries`, so that one which they all use travels once.
    """
    lengths: list[int] = []
    parts: Parts = []
    _flatten(columns.compact(_column(array)), lengths, parts, dictionaries)
    # The reader's checks run on the array that it will see, whose hidden parts are gone.
    array_from(array.type, lengths, parts)
    return [lengths, parts]


def _flatten(column: Column, lengths: list[int], parts: Parts, dictionaries: Dictionaries) -> None:
    lengths.append(column.length)
    if column.layout == columns.BINARY_VIEW:
        lengths.append(len(column.buffers) - 1)
    if column.layout not in columns.WITHOUT_VALIDITY:
        parts.append(None if column.validity is None else blob_of(column.validity.data))
    for buffer in column.buffers:
        parts.append(blob_of(buffer.data))
    if isinstance(entries := column.dictionary, pa.Array):
        addresses = [None if part is None else part.address for part in entries.buffers()]
        key = entries.type, entries.offset, len(entries), *addresses
        parts.append(dictionaries.setdefault(key, entries))
    for child in column.children:
        _flatten(child, lengths, parts, dictionaries)


def array_from(kind: pa.DataType, lengths: list[int], parts: Parts) -> pa.Array:
    """Return the array of this type over these buffers. Raises DecodeError unless it is valid."""
    remaining = iter(lengths), iter(parts)
    try:
        array = _built(kind, *remaining)
        # Any bytes are safe as elements of a fixed width. The indices of a dictionary have been
        # checked, and its entries were when they arrived.
        if kind.id in _LAYOUTS or isinstance(kind, pa.BaseExtensionType):
            _as_validated(array).validate(full=True)
    except (StopIteration, pa.ArrowException):
        raise DecodeError(_INVALID) from None
    check(next(remaining[0], ...) is ... and next(remaining[1], ...) is ..., _INVALID)
    return array


def _as_validated(array: pa.Array) -> pa.Array:
    """Arrow checks each text for UTF-8 on its own, which is slow, and needless for ASCII."""
    binary = _BINARY_OF_TEXT.get(array.type.id) if len(array) > _MANY_TEXTS else None
    if binary is None or np.frombuffer(array.buffers()[2], np.uint8).max(initial=0) > 127:
        return array
    return array.view(binary)


def _buffer(part: Blob | pa.Array | None) -> pa.Buffer:
    if part is None or isinstance(part, pa.Array):
        raise DecodeError(_INVALID)
    return pa.py_buffer(content_of(part))


def _built(
    kind: pa.DataType,
    lengths: Iterator[int],
    parts: Iterator[Blob | pa.Array | None],
    depth: int = 0,
) -> pa.Array:
    """`from_buffers` checks the sizes of an array's buffers, though not what is in them."""
    if isinstance(kind, pa.BaseExtensionType):
        storage = _built(kind.storage_type, lengths, parts, depth + 1)
        return pa.ExtensionArray.from_storage(kind, storage)
    if isinstance(kind, pa.DictionaryType):
        indices, entries = _built(kind.index_type, lengths, parts, depth), next(parts)
        if not isinstance(entries, pa.Array) or entries.type != kind.value_type:
            raise DecodeError(_INVALID)
        if depth:  # it will be validated again with its parent
            spend(entries.get_total_buffer_size() // 4)
        return pa.DictionaryArray.from_arrays(indices, entries, ordered=kind.ordered, safe=True)
    spend(_ARRAY_COST)
    layout, length = _LAYOUTS.get(kind.id, _FIXED)[0], next(lengths)
    count = columns.BUFFER_COUNTS[layout] + (next(lengths) if layout == columns.BINARY_VIEW else 0)
    validity = None if layout in columns.WITHOUT_VALIDITY else next(parts)
    buffers: list[pa.Buffer] = [None if validity is None else _buffer(validity)]
    for _ in range(count):
        buffers.append(_buffer(next(parts)))
    if layout == columns.BINARY_VIEW:
        is_supported = count == 1 or hasattr(kind, "has_variadic_buffers")
        check(is_supported, "views of long texts need pyarrow 19")
        columns.charge_views(np.frombuffer(buffers[1], np.uint8))
    children = []
    for index in range(kind.num_fields):
        children.append(_built(kind.field(index).type, lengths, parts, depth + 1))
    if isinstance(kind, pa.MapType):  # Arrow aborts on these
        check(not children[0].null_count and not children[0].field(0).null_count, _INVALID)
    return pa.Array.from_buffers(kind, length, buffers, -1, 0, children)
