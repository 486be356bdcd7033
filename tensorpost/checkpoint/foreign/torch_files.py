"""The two kinds of file that `torch.save` writes.

Since torch 1.6 it is a zip archive with one pickle, `data.pkl`, and one record for each storage.
Before that it was five pickles and then the storages, each after the count of its elements. In
both, the pickle names a storage by a persistent ID, and a tensor is a view of a storage.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorpost.checkpoint.foreign.archives import Archive
from tensorpost.checkpoint.foreign.files import Cursor, as_stream, whole
from tensorpost.checkpoint.foreign.records import (
    Call,
    Name,
    Storage,
    extent_of,
    fields,
    sequence,
    spend,
    text,
)
from tensorpost.checkpoint.foreign.unpickling import record
from tensorpost.errors import CorruptError, DecodeError, printable
from tensorpost.wire.dtypes import SIZES

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C  # the value of a legacy file's first pickle

# The integers in which each quantized dtype is stored.
QUANTIZED = {"qint8": "int8", "qint32": "int32"}
QUANTIZED |= dict.fromkeys(("quint8", "quint4x2", "quint2x4"), "uint8")
_STORAGE_DTYPES = {
    "Untyped": "uint8",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "Bool": "bool",
    "BFloat16": "bfloat16",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QInt32": "qint32",
    "QUInt8": "quint8",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
}


def _item_size(storage: Storage) -> int:
    return SIZES[QUANTIZED.get(storage.dtype, storage.dtype)]


def _big_endian() -> DecodeError:
    return DecodeError("a big-endian machine wrote it; load it there, and call tensorpost.save")


class _Storages(dict[str, Storage]):
    """The storages that a pickle has named, by their keys."""

    def find(self, persistent_id: object) -> object:
        match persistent_id:
            case ("module", Name() as cls, *_):  # a legacy file keeps the class's source beside it
                return cls
            case ("storage", Name() as cls, str(key), _, int(count), *view) if not any(view):
                kind = cls.text.rpartition(".")[2].removeprefix("_").removesuffix("Storage")
                if kind in _STORAGE_DTYPES and count >= 0:
                    return self.setdefault(key, Storage(_STORAGE_DTYPES[kind], count))
        raise DecodeError(
            "its pickle refers to a storage in a way that is not known; if you trust it, "
            "load it with torch and call tensorpost.save"
        )


def read_archive(archive: Archive, names: dict[str, Name], count: Callable[[int], None]) -> object:
    """The record of a zip archive's value. `count` is told the size of its pickle's opcodes."""
    folder = archive.names[0].partition("/")[0] if archive.names else ""
    if f"{folder}/constants.pkl" in archive:
        raise DecodeError(
            "it is a TorchScript archive, which holds code; if you trust it, load it with "
            "torch.jit.load and pass its state_dict() to tensorpost.save"
        )
    if f"{folder}/data.pkl" not in archive:
        raise DecodeError(f"it is {archive.describe()}")
    order = f"{folder}/byteorder"
    if order in archive and archive.record(order).read(0, 6) != b"little":
        raise _big_endian()
    storages, pickled = _Storages(), whole(archive.record(f"{folder}/data.pkl", verified=True))
    value = record(Cursor(as_stream(pickled), pickled, count), names, storages.find)
    for key, storage in storages.items():
        name = f"{folder}/data/{key}"
        storage.extent = whole(archive.record(name)) if name in archive else None
        if storage.extent is None or storage.extent.size < storage.size * _item_size(storage):
            raise CorruptError(f"its record {printable(name)} is missing or short; get it again")
    return value


def read_legacy(cursor: Cursor, names: dict[str, Name]) -> object:
    """The record of a legacy file's value. The cursor is after the first pickle."""
    storages = _Storages()
    _, system = record(cursor, names), record(cursor, names)
    value = record(cursor, names, storages.find)
    keys = record(cursor, names)
    try:
        if fields(system)["little_endian"] is not True:
            raise _big_endian()
        for key in sequence(keys):
            storage = storages[text(key)]
            if int.from_bytes(cursor.read(8), "little") != storage.size:
                raise ValueError
            storage.extent = cursor.skip(storage.size * _item_size(storage))
        if any(storage.extent is None for storage in storages.values()):
            raise ValueError
    except (ValueError, KeyError):
        raise CorruptError("its storages do not match its pickle; get it again") from None
    return value


def embedded_storage(part: object) -> Storage:
    """A storage. Plain pickle keeps one as the bytes of a legacy file."""
    match part:
        case Storage():
            return part
        case Call("torch.storage._load_from_bytes", (Storage() as storage,)):
            return storage
        case Call("torch.storage._load_from_bytes", (data,)):
            extent = extent_of(data)
            cursor = Cursor(as_stream(extent), extent, spend)
            is_legacy = record(cursor, {}) == LEGACY_MAGIC
            if is_legacy and type(found := read_legacy(cursor, {})) is Storage:
                part.arguments = (found,)  # so that all its tensors get the same one
                return found
    raise ValueError("a part of it is no storage")
