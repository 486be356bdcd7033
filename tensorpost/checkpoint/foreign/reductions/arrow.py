"""pyarrow's pickled arrays and tables. pandas keeps its text in these.

The codec's data is an Arrow stream, which only pyarrow can write. So these objects are made here,
from their buffers, by pyarrow's public constructors. An array is validated in full before anything
reads it.
"""

from __future__ import annotations

import importlib
from decimal import Decimal
from types import ModuleType
from typing import Any

from tensorpost.checkpoint.foreign.nodes import Reduction
from tensorpost.checkpoint.foreign.records import (
    Call,
    content,
    exactly,
    integers,
    pairs_of,
    sequence,
    spend,
    text,
)
from tensorpost.checkpoint.foreign.reductions import pandas_values
from tensorpost.checkpoint.foreign.reductions.cells import cell

# The functions that make a type or a field from other types, fields and plain values.
_TYPE_MAKERS = (
    *("type_for_alias", "timestamp", "time32", "time64", "duration", "binary", "decimal128"),
    *("decimal256", "list_", "large_list", "map_", "struct", "dictionary", "field", "schema"),
    *("union", "run_end_encoded", "fixed_shape_tensor", "list_view", "large_list_view"),
    *("decimal32", "decimal64", "bool8", "json_", "opaque", "uuid"),
)
_PANDAS_TYPES = {
    f"pandas.{name}.__arrow_ext_deserialize__": name
    for name in ("ArrowPeriodType", "ArrowIntervalType")
}
_TIMES = {
    key: pandas_values.REDUCTIONS[key]
    for key in ("pandas._unpickle_timestamp", "pandas._timedelta_unpickle")
}
_SLOTS_IN_A_STEP = 64


def _imported(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        library = module.partition(".")[0]
        raise ValueError(f"it needs {library}: pip install {library}") from None


def _pyarrow() -> ModuleType:
    return _imported("pyarrow")


def _setting(part: object) -> object:
    """A type, a field, a schema, or an argument of one."""
    spend(1)
    match part:
        case None | bool() | int() | bytes():
            return part
        case str():
            return text(part)
        case list() | tuple():
            return [_setting(item) for item in part]
        case Call("builtins.dict"):
            halves = [content(half) for half in pairs_of(part)]
            return dict(zip(halves[::2], halves[1::2], strict=True))
        case Call(str(key), arguments) if key.removeprefix("pyarrow.") in _TYPE_MAKERS:
            maker = getattr(_pyarrow(), key.removeprefix("pyarrow."))
            return maker(*map(_setting, arguments))
        case Call(str(key), (storage, settings)) if key in _PANDAS_TYPES:
            cls = getattr(_imported("pandas.core.arrays.arrow.extension_types"), _PANDAS_TYPES[key])
            return cls.__arrow_ext_deserialize__(_setting(storage), content(settings))
    raise ValueError("its type is of a kind that is not known")


def _from_buffers(data: object) -> object:
    pa = _pyarrow()
    kind, *counts, buffers, children, dictionary = sequence(data)
    (length, _, offset), datatype = integers(counts), _setting(kind)
    spend((length + offset) // _SLOTS_IN_A_STEP)  # nulls can be far more than their bytes
    if isinstance(datatype, pa.BaseExtensionType):
        storage = _checked(datatype.storage_type, length, offset, buffers, children, dictionary)
        return pa.ExtensionArray.from_storage(datatype, storage)
    return _checked(datatype, length, offset, buffers, children, dictionary)


def _checked(
    datatype: object,
    length: int,
    offset: int,
    buffers: object,
    children: object,
    dictionary: object,
) -> object:
    pa = _pyarrow()
    memory = [None if part is None else pa.py_buffer(content(part)) for part in sequence(buffers)]
    if dictionary is None:
        inner = [_from_buffers(child) for child in sequence(children)] or None
        array = pa.Array.from_buffers(datatype, length, memory, -1, offset, inner)
    else:
        values = _from_buffers(dictionary)
        array = pa.DictionaryArray.from_buffers(datatype, length, memory, values, -1, offset)
    array.validate(full=True)
    return array


def chunked(part: object) -> object:
    """An array or a chunked array, as a chunked array."""
    if exactly(Call, part).key == "pyarrow._restore_array":
        return _pyarrow().chunked_array([_array(part)])
    chunks, kind = exactly(Call, part).arguments
    return _pyarrow().chunked_array([_array(chunk) for chunk in sequence(chunks)], _setting(kind))


def chunked_text(part: object) -> object:
    """pandas once kept text with 32-bit offsets."""
    return _pyarrow().ChunkedArray.cast(chunked(part), "large_string")


def _array(part: object) -> object:
    return _from_buffers(*exactly(Call, part).arguments)


def _table(call: Call) -> object:
    columns, schema = call.arguments
    return _pyarrow().Table.from_arrays([*map(chunked, sequence(columns))], schema=_setting(schema))


def _batch(call: Call) -> object:
    columns, schema = call.arguments
    arrays = [_array(column) for column in sequence(columns)]
    return _pyarrow().RecordBatch.from_arrays(arrays, schema=_setting(schema))


def _width(kind: Any) -> int:
    """About how many bytes one null of this type takes."""
    kind = getattr(kind, "storage_type", kind)
    spend(1)
    if _pyarrow().types.is_dictionary(kind):
        return _width(kind.value_type)
    inner = sum(_width(kind.field(place).type) for place in range(kind.num_fields))
    is_fixed = _pyarrow().types.is_fixed_size_binary(kind)
    return 8 + (kind.byte_width if is_fixed else abs(getattr(kind, "list_size", 1)) * inner)


def _check_cell(value: Any, kind: Any) -> None:
    """pyarrow fills a null to its type's width, and rescaling a decimal too far crashes it."""
    types, kind = _pyarrow().types, getattr(kind, "storage_type", kind)
    spend(1)
    if value is None:
        spend(_width(kind) // _SLOTS_IN_A_STEP)
    elif types.is_decimal(kind):
        if exactly(Decimal, value).as_tuple().exponent != -kind.scale:
            raise ValueError("its decimal has another scale than its type")
    elif types.is_struct(kind):
        for field in kind:
            _check_cell(exactly(dict, value).get(field.name), field.type)
    elif types.is_map(kind):
        for key, item in value:
            _check_cell(key, kind.key_type)
            _check_cell(item, kind.item_type)
    elif types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        _check_cell(value, kind.value_type)
    elif kind.num_fields:
        for item in value:
            _check_cell(item, kind.value_type)


def _scalar(call: Call) -> object:
    """pyarrow pickles a scalar as a Python value and the type to convert it to."""
    value, kind = cell(call.arguments[0], _TIMES), _setting(call.arguments[1])
    _check_cell(value, kind)
    return _pyarrow().scalar(value, kind)


def _dictionary_scalar(call: Call) -> object:
    kind, is_valid, index, values = call.arguments
    pa = _pyarrow()
    indices = pa.repeat(_scalar(exactly(Call, index)), 1)
    array = pa.DictionaryArray.from_arrays(
        indices if is_valid else pa.nulls(1, indices.type), _array(values)
    )
    return array.cast(_setting(kind))[0]


REDUCTIONS: dict[str, Reduction] = {
    "pyarrow._restore_array": _array,
    "pyarrow.scalar": _scalar,
    "pyarrow.DictionaryScalar._reconstruct": _dictionary_scalar,
    **dict.fromkeys(_PANDAS_TYPES, _setting),
    "pyarrow.chunked_array": chunked,
    "pyarrow._reconstruct_table": _table,
    "pyarrow._reconstruct_record_batch": _batch,
    "pyarrow.py_buffer": lambda call: _pyarrow().py_buffer(content(call)),
    **{f"pyarrow.{name}": _setting for name in _TYPE_MAKERS},
}
