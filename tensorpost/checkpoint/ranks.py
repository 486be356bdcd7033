"""The index of a folder with one file for each rank, as `integrations.dcp` writes it."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any

from tensorpost.checkpoint.container import Checkpoint
from tensorpost.checkpoint.naming import RANK_INDEX
from tensorpost.checkpoint.safetensors_files import open_safetensors, open_shard
from tensorpost.engine.reading.editing import joined
from tensorpost.errors import CorruptError, DecodeError, printable
from tensorpost.message.decoder import decode
from tensorpost.storage.folders import Folder, is_plain_name
from tensorpost.wire.limits import Limits
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.outline import ArrayNode
from tensorpost.wire.paths import nodes

_OWN_NAME = "__file__"


@dataclass(frozen=True, slots=True)
class RankIndex:
    """A checked index. Its `tree` is dicts and lists of names, each of a tensor or of a value."""

    files: list[str]
    tree: Any
    values: dict[str, Message]

    def join(self, roots: list[Any]) -> Any:
        """The outline of the whole state, from those of the files and then of the values."""
        parts: dict[Any, list[Any]] = {}
        for file, root in zip(self.files, roots, strict=False):
            if type(root) is not dict or root.pop(_OWN_NAME, None) != file:
                raise CorruptError(
                    f"{printable(file)} is of another rank or save; get all files again"
                )
            for key, node in root.items():  # a rank's further boxes have their offset in the key
                name = key[0] if type(key) is tuple and key else key
                parts.setdefault(name, []).append(node)
        found = dict(zip(self.values, roots[len(self.files) :], strict=True))
        for name, group in parts.items():
            is_split = all(type(node) is ArrayNode for node in group) and group[0].is_shard
            found[name] = joined(group, (name,)) if is_split else group[0]
        tree = copy.deepcopy(self.tree)
        for holder in [node for _, node in nodes(tree)]:
            for step, name in _items(holder):
                if type(name) is str:
                    if name not in found:
                        raise _invalid()
                    holder[step] = found[name]
        return tree


def read_rank_index(message: Message, limits: Limits) -> RankIndex:
    """`message` is the index's, with its body. Its signature is checked already, or never."""
    unsigned = Message(message.table, message.tree, message.version, source=message.source)
    match decode(unsigned, limits=limits):
        case {"version": 1, "files": [*files], "tree": dict(tree), "values": dict(values)}:
            pass
        case {"version": int(version)} if version > 1:
            raise DecodeError("this checkpoint is of a newer version; upgrade tensorpost")
        case _:
            raise _invalid()
    if not files or not all(map(is_plain_name, files)) or len(set(files)) < len(files):
        raise CorruptError(f"{RANK_INDEX} names a file that is no rank's; it is not followed")
    for _, holder in nodes(tree):  # which enters only dicts and lists, as others are refused
        for step, item in _items(holder):
            if type(step) not in (str, int) or type(item) not in (str, dict, list):
                raise _invalid()
    return RankIndex(files, tree, {n: open_message(data, limits) for n, data in values.items()})


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if type(holder) is dict else enumerate(holder))


def _invalid() -> CorruptError:
    return CorruptError(f"{RANK_INDEX} does not describe its folder; get all files again")


@dataclass(kw_only=True)
class _Ranks(Checkpoint):
    """An index of ranks, whose value is joined from those of the ranks' files."""

    rank_index: RankIndex

    def messages(self) -> list[Message]:
        return [*(rank.readable() for rank in self.ranks), *self.rank_index.values.values()]

    def join(self, outlines: list[object]) -> object:
        return self.rank_index.join(outlines)


def open_ranks(folder: Folder, index: Checkpoint, limits: Limits, key: bytes | None) -> Checkpoint:
    """Open the files that an index names."""
    ranks = _Ranks(**vars(index), rank_index=read_rank_index(index.readable(), limits))
    for file in ranks.rank_index.files:
        rank = open_safetensors(folder, file, open_shard(folder, file), limits, key)
        if not rank.has_digests:
            raise CorruptError(f"{printable(file)} is no rank's file; get all files again")
        ranks.ranks.append(rank)
    return ranks
