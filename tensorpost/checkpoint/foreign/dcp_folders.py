"""A folder that torch.distributed.checkpoint's own writer saved.

Its `.metadata` is a pickle that lists each tensor's chunks, and where in the `.distcp` files each
chunk and each other value lies. Every one of those ranges is a whole torch file of its own. The
chunks of a tensor become the tiles of one array.
"""

from __future__ import annotations

from collections.abc import Callable

from tensorpost.checkpoint.foreign.files import Extent, cut_off
from tensorpost.checkpoint.foreign.nodes import FileArray, typed
from tensorpost.checkpoint.foreign.pickle_files import PickleReader
from tensorpost.checkpoint.foreign.records import (
    Call,
    exactly,
    fields,
    pairs_of,
    sequence,
    shape_of,
    spend,
    text,
)
from tensorpost.checkpoint.foreign.reductions.torch_tensors import tensor_node
from tensorpost.errors import CorruptError, DecodeError
from tensorpost.wire.foreign import is_safetensors
from tensorpost.wire.specs import Shape
from tensorpost.wire.table import SHARD

METADATA = ".metadata"

_Places = dict[
    tuple[str, Shape | None], dict[str, object]
]  # by a value's name and a chunk's offset


def _attributes(part: object) -> dict[str, object]:
    return fields(exactly(Call, part).state)


def read_folder(
    metadata: Extent, open_file: Callable[[str], Extent], reader: PickleReader
) -> object:
    """Return the record of the whole state dict, nested as it was saved."""
    described = reader.read(metadata)
    reader.names.clear()  # those of the metadata are not the checkpoint's
    reader.has_checksums = True
    try:
        return _Folder(_attributes(described), open_file, reader).state_dict()
    except (ValueError, LookupError, TypeError) as error:
        raise CorruptError(
            f"its {METADATA} does not describe its files; get all the files again"
        ) from error


class _Folder:
    """The metadata of one folder, and the files that it names."""

    def __init__(
        self, metadata: dict[str, object], open_file: Callable[[str], Extent], reader: PickleReader
    ) -> None:
        self._metadata, self._open_file, self._reader = metadata, open_file, reader
        self._places: _Places = {}
        halves = pairs_of(metadata["storage_data"])
        for index, place in zip(map(_attributes, halves[::2]), halves[1::2], strict=True):
            offset = None if index.get("offset") is None else shape_of(index["offset"])
            self._places[text(index["fqn"]), offset] = _attributes(place)
        self._unread: dict[str, int] = {}  # by file: ranges that overlap would be read many times

    def state_dict(self) -> object:
        root: dict[object, object] = {}
        paths = fields(self._metadata.get("planner_data"))
        for name, described in fields(self._metadata["state_dict_metadata"]).items():
            is_tensor = str(exactly(Call, described).key).endswith(".TensorStorageMetadata")
            value = self._tensor(name, _attributes(described)) if is_tensor else self._read(name)
            _put(root, list(sequence(paths.get(name, (name,)))), value)
        return root

    def _read(self, name: str, offset: Shape | None = None) -> object:
        place = self._places.pop((name, offset))
        if any(not text(kind).startswith("stream.zstd/") for kind in _transforms(place)):
            raise DecodeError("it was saved with an extension of its own; load it with torch")
        path, start, size = text(place["relative_path"]), place["offset"], place["length"]
        file = self._open_file(path)
        if exactly(int, start) + exactly(int, size) > file.size:
            raise cut_off()
        self._unread[path] = self._unread.get(path, file.size) - exactly(int, size)
        if self._unread[path] < 0:
            raise ValueError("its ranges overlap")
        if is_safetensors(bytes(file.read(0, 16))):
            raise DecodeError("its .distcp files are in safetensors' format; load it with torch")
        return self._reader.read(file.part(exactly(int, start), exactly(int, size)))

    def _tensor(self, name: str, described: dict[str, object]) -> object:
        shape, tiles, starts = shape_of(described["size"]), [], []
        for chunk in map(_attributes, sequence(described["chunks"])):
            start, size = shape_of(chunk["offsets"]), shape_of(chunk["sizes"])
            if (name, start) not in self._places and 0 in size:  # several ranks can have none
                continue
            found = self._read(name, start)
            if size == shape:
                return found
            if 0 not in size:
                tile = exactly(FileArray, tensor_node(found))
                if tile.shape != size:
                    raise ValueError("a chunk has another shape")
                tiles.append(tile)
                starts.append(list(start))
        return typed(SHARD, {"shape": list(shape), "box": None, "starts": starts, "tiles": tiles})


def _transforms(place: dict[str, object]) -> list[object]:
    return list(sequence(place.get("transform_descriptors") or ()))


def _put(root: dict[object, object], path: list[object], value: object) -> None:
    """Store a value at its path. As in torch, a number is a position in a list."""
    holder: object = root
    for step, following in zip(path, [*path[1:], None], strict=True):
        new = value if following is None else [] if type(following) is int else {}
        if type(holder) is list and exactly(int, step) >= 0:
            position = exactly(int, step)
            spend(max(0, position - len(holder)))
            holder += [None] * (position + 1 - len(holder))
            if holder[position] is None:
                holder[position] = new
            holder = holder[position]
        else:
            holder = exactly(dict, holder).setdefault(text(step), new)
    if holder is not value:
        raise ValueError("two values have one path")
