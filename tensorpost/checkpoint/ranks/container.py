"""A folder of ranks as a container of the engine: its tree is the join of the ranks' trees."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from tensorpost.checkpoint.container import Checkpoint
from tensorpost.checkpoint.naming import DCP_INDEX
from tensorpost.checkpoint.ranks.flat import arranged
from tensorpost.checkpoint.ranks.index import RankFile, RankIndex
from tensorpost.checkpoint.safetensors_files import open_safetensors, open_shard
from tensorpost.checkpoint.safetensors_header import MESSAGE
from tensorpost.engine import DEFAULT_DECODE, merged, read
from tensorpost.errors import CorruptError, printable
from tensorpost.registry.registry import Registry
from tensorpost.storage.folders import Folder
from tensorpost.wire.boxes import whole
from tensorpost.wire.budget import Budget
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message, open_message
from tensorpost.wire.nodes import Node
from tensorpost.wire.paths import arrays
from tensorpost.wire.table import SHARD

# torch's own index is a pickle of this name, and torchtitan deletes a step's folder that lacks it.
# torch's reader shows our first line in its error, since unpickling takes that for a module's name.
MARKER = b"c(tensorpost wrote this checkpoint: load it with the Reader of its dcp integration)\n-\n"


@dataclass(kw_only=True)
class JoinedRanks(Checkpoint):
    """An open folder of ranks. What it inherits describes its index, and `ranks` its files."""

    index: RankIndex
    values: dict[str | None, Message]  # of a flattened state; under None is its layout
    rank: int = 0  # whose value is taken where the ranks have saved different ones

    def messages(self) -> Sequence[Message]:
        return [*(rank.readable() for rank in self.ranks), *self.values.values()]

    def join(self, outlines: list[Node]) -> Node:
        files, values = outlines[: len(self.ranks)], outlines[len(self.ranks) :]
        if self.index.flat is not None:
            return arranged(self.index, files, dict(zip(self.values, values, strict=True)))
        if len(files) == 1 and not self._has_only_whole_shards(files[0]):
            return files[0]  # a lone process gets its value back as `load` would give it
        return merged(files, prefer=self.rank if self.rank < len(files) else 0)

    def _has_only_whole_shards(self, root: Node) -> bool:
        """Whether a lone file has shards, all of them whole arrays, like a lone rank's DTensors."""
        has_shards = any(name == SHARD for name, _ in self.ranks[0].message.table.types)
        return has_shards and all(node.box == whole(node.shape) for _, node in arrays(root))


def open_ranks(
    folder: Folder, index_file: Checkpoint, limits: Limits, key: bytes | None
) -> JoinedRanks:
    """Open the files that an index names. Its signature was checked when it was opened."""
    index = read_index(folder, index_file, limits)
    stored: dict[str | None, bytes] = {}
    if index.flat is not None:
        stored.update(index.flat.values.items())
        if index.flat.layout is not None:
            stored[None] = index.flat.layout
    values = {name: open_message(message, limits) for name, message in stored.items()}
    ranks = JoinedRanks(**vars(index_file), index=index, values=values)
    ranks.ranks, tree_bytes = [], 0
    for file in index.files:
        ranks.ranks.append(open_rank(folder, file, limits, key))
        # The limit is for all files together, since many names may be links to one file.
        tree_bytes += ranks.ranks[-1].message.head_size
        if tree_bytes > limits.max_tree_bytes:
            raise exceeded(
                limits, "max_tree_bytes", tree_bytes * len(index.files) // len(ranks.ranks)
            )
    return ranks


def read_index(folder: Folder, index_file: Checkpoint, limits: Limits) -> RankIndex:
    """Read and check an index, whether it is signed or not."""
    message = index_file.readable()
    unsigned = Message(message.table, message.tree, message.version, source=message.source)
    value = read(unsigned, DEFAULT_DECODE.replace(limits=limits, registry=Registry()))
    with Budget(limits, sum(reader.size for reader, _ in index_file.spans)):
        index = RankIndex.unpacked(value, limits)
    # Version 1 wrote no marker, and may lie beside the checkpoint from which it was converted.
    if index.files[0].digest and folder.read_index(DCP_INDEX, 256) not in (None, MARKER):
        raise CorruptError(
            f"{DCP_INDEX} is damaged, or torch's own writer has saved to this folder too; "
            f"remove {DCP_INDEX} to load tensorpost's checkpoint, or ranks.index to load torch's"
        )
    return index


def open_rank(folder: Folder, file: RankFile, limits: Limits, key: bytes | None) -> Checkpoint:
    """Open a rank's file, and check that it is the one that the index names."""
    rank = open_safetensors(folder, file.name, open_shard(folder, file.name), limits, key)
    if not rank.has_digests or rank.is_followed:
        raise CorruptError(f"{printable(file.name)} is no rank's file; get all files again")
    if file.digest not in (None, digest_of(rank)):
        raise file.of_another_save()
    return rank


def digest_of(rank: Checkpoint) -> bytes:
    """The hash is a secure one, so that the signature of an index covers its files too."""
    (header,) = rank.headers.values()
    return hashlib.sha256(header.metadata.get(MESSAGE, "").encode()).digest()
