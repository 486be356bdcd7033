"""A pickled checkpoint as a container of the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import IO

from tensorpost.buffers.collector import pause, resume
from tensorpost.buffers.digests import UNCHECKED
from tensorpost.checkpoint.foreign.dcp_folders import METADATA, read_folder
from tensorpost.checkpoint.foreign.files import STEP, Extent, File, whole
from tensorpost.checkpoint.foreign.leaves import LeafSource
from tensorpost.checkpoint.foreign.nodes import UNREADABLE
from tensorpost.checkpoint.foreign.pickle_files import PickleReader
from tensorpost.checkpoint.foreign.records import fields
from tensorpost.checkpoint.foreign.reductions.table import is_translated
from tensorpost.checkpoint.foreign.translation import translate
from tensorpost.engine import DEFAULT_ENCODE, Flattened, ReadContainer, flatten
from tensorpost.errors import (
    CorruptError,
    DecodeError,
    EncodeError,
    MissingFileError,
    printable,
    restate,
    show_path,
)
from tensorpost.registry.methods import METHOD
from tensorpost.registry.reduced import REDUCTION
from tensorpost.storage.folders import Folder, is_plain_name
from tensorpost.transfer.download import Controls
from tensorpost.wire.budget import Budget
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message
from tensorpost.wire.outline import TypedNode
from tensorpost.wire.packing import out_of_stack
from tensorpost.wire.paths import nodes
from tensorpost.wire.table import BodyInfo, Entry, Table

_BODY = "0" * 32  # the reference of the one body


class Pickled(ReadContainer):
    """A pickled checkpoint that has been translated. None of its arrays has been read.

    Attributes:
        names: Every class, function and constant that its pickles ask for.
        has_checksums: Whether its files have checksums for all that they hold.
        size: The size of its files.
    """

    def __init__(self, message: Message, reader: PickleReader) -> None:
        self._message = message
        self.names, self.has_checksums = sorted(reader.names), reader.has_checksums
        self.size = reader.size
        self._foreign = {name.text for name in reader.names.values() if not is_translated(name)}

    def messages(self) -> Sequence[Message]:
        return [self._message]

    def needs_registry(self, flat: Flattened) -> bool:
        """Whether this part of the value has classes or functions that are not built in."""
        return any(name in (REDUCTION, METHOD) or name in self._foreign for name, _ in flat.types)

    def check_wanted(self, root: object, controls: Controls) -> None:
        if (UNREADABLE, 1) in self._message.table.types:
            for path, node in nodes(root):
                if type(node) is TypedNode and node.name == UNREADABLE:
                    raise DecodeError(
                        f"at {show_path(path)}, {node.children[0]!s}; pass select= for another "
                        "part, or if you trust the file, load it with its own library and save it "
                        "again"
                    )


def open_pickle(file: File, name: str, folder: Folder | None, limits: Limits) -> Pickled:
    """Open a pickle, a joblib file or a torch file. `name` is for errors."""
    return _translated(lambda reader: reader.read(whole(file)), name, folder, limits)


def read_pickle(stream: IO[bytes], start: bytes, limits: Limits) -> Pickled:
    """Take the next value from an open file, of which `start` has been read already.

    After a plain pickle or a legacy torch file, the file is left where the next value starts.
    """
    return _translated(lambda reader: reader.read_next(stream, start), "the file", None, limits)


def open_pickle_shards(
    files: Mapping[str, File], listed: Mapping[str, str], name: str, folder: Folder, limits: Limits
) -> Pickled:
    """Open the torch files that an index lists, as one state dict.

    Args:
        files: Each shard, by the name that the index has for it.
        listed: The index's weight map.
        name: The index's name, for errors.
        folder: Where the files are.
        limits: What the checkpoint may ask for.
    """

    def read(reader: PickleReader) -> object:
        try:
            shards = {key: fields(reader.read(whole(file))) for key, file in files.items()}
            # transformers also loads the tensors that a shard has and the index leaves out.
            held = {key: value for shard in shards.values() for key, value in shard.items()}
            return held | {key: shards[file][key] for key, file in listed.items()}
        except (ValueError, KeyError, TypeError):
            raise CorruptError(
                "its shards lack tensors that it lists; get all the files again"
            ) from None

    return _translated(read, name, folder, limits)


def open_dcp_folder(folder: Folder, name: str, limits: Limits) -> Pickled:
    """Open a folder that has torch.distributed.checkpoint's `.metadata`."""

    @cache
    def open_file(file: str) -> Extent:
        if not is_plain_name(file):
            raise CorruptError(f"its {METADATA} names a file outside it, and is not followed")
        try:
            reader = folder.reader(folder.quoted(file))
        except FileNotFoundError:
            raise MissingFileError(f"{printable(file)} is missing; get all the files") from None
        reader.spare_descriptor()
        reader.watch(has_digests=False)
        return whole(reader)

    def read(reader: PickleReader) -> object:
        return read_folder(open_file(METADATA), open_file, reader)

    return _translated(read, name, folder, limits)


def _translated(
    read: Callable[[PickleReader], object], name: str, folder: Folder | None, limits: Limits
) -> Pickled:
    # A record has several objects for each array, and all of them live until the tree is written.
    is_paused = pause()
    try:
        with Budget(limits, tree_bytes=0) as budget:
            reader = PickleReader(limits, budget)
            value = translate(read(reader))
        message = _message(flatten(value, DEFAULT_ENCODE), folder, limits)
    except RecursionError:
        raise out_of_stack() from None
    except DecodeError as error:
        raise restate(error, f"cannot read {name}: {error}") from error.__cause__
    except EncodeError as error:
        raise DecodeError(f"cannot read {name}: {error}") from error
    finally:
        resume(is_paused)
    return Pickled(message, reader)


def _message(flat: Flattened, folder: Folder | None, limits: Limits) -> Message:
    """The tree, with one body that holds the leaves in order. A view has no bytes of its own."""
    stored = [leaf for index, leaf in enumerate(flat.leaves) if index not in flat.views]
    source = LeafSource(stored, folder)
    offsets = iter(source.offsets)
    entries = [
        Entry(leaf.spec, 0, 0, 0, None, flat.views[index])
        if index in flat.views
        else Entry(leaf.spec, 0, next(offsets), leaf.size, None)
        for index, leaf in enumerate(flat.leaves)
    ]
    size = len(flat.tree) + sum(leaf.size for leaf in flat.leaves)
    for limit, needed in (("max_arrays", len(entries)), ("max_bytes", size)):
        if needed > getattr(limits, limit):
            raise exceeded(limits, limit, needed)
    body = BodyInfo(_BODY, source.offsets[-1], STEP, UNCHECKED, b"")
    table = Table(flat.types, [body] if entries else [], entries)
    return Message(table, flat.tree, flat.version, max_depth=limits.max_depth, source=source)
