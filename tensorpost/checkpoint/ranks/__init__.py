"""The folder of ranks: a checkpoint that several processes write together.

Each rank saves an ordinary checkpoint file, under a random name that no save has had before. When
all have finished, one of them replaces the index, which names those files by their digests. That
replacement is the commit, and follows the protocol in `storage.commit`: of two saves that overlap,
one wins whole and the other is told.

The state is the join of the files' values. `Checkpoints` saves each rank's state as it is.
torch.distributed.checkpoint flattens it first, so there the index also holds the tree into which
the flat items belong, the values that are no tensors, and the boxes that each rank has saved.

`index` is the format of the index, `container` and `flat` present a folder to the engine, and
`folder` has the steps of a save. docs/format-ranks.md describes the files.
"""

from tensorpost.arrays.state_dicts import refuse_meta
from tensorpost.checkpoint.ranks.container import JoinedRanks, open_ranks
from tensorpost.checkpoint.ranks.folder import RankCommit, RankFolder
from tensorpost.checkpoint.ranks.index import (
    FlatState,
    RankFile,
    RankIndex,
    StoredTensor,
    Tree,
    checked_tree,
    paths_in,
)

__all__ = [
    "FlatState",
    "JoinedRanks",
    "RankCommit",
    "RankFile",
    "RankFolder",
    "RankIndex",
    "StoredTensor",
    "Tree",
    "checked_tree",
    "open_ranks",
    "paths_in",
    "refuse_meta",
]
