"""The engine: one way out, `write`, and one way in, `read`.

Every feature is three steps. It checks its options into a frozen config (`options.py`), supplies a
container that says where the value's tree and bytes lie (`containers.py`), and calls the engine:

    write(value, EncodeConfig.of(options), container)
    read(container, DecodeConfig.of(options))

The engine does all the rest, for every container alike. On the way out (`writer.py`, with its
stages in `writing/`) it flattens the value into a tree and leaves, picks each leaf's encoding, and
lays the leaves out in bodies. On the way in (`reader.py`, with its stages in `reading/`) it parses
the tree into an outline, edits that, plans where each array's bytes go, runs the plan as one
download, and builds the value.

A *tree* is a value without its arrays, and a *leaf* is an array that is on its way out or is to be
filled. A *body* is a run of arrays' bytes, and an *entry* is the row of the *table* that says where
one array lies in a body. The table and the tree are a message's *head*. An *outline* is a parsed
tree, with nodes in place of arrays and objects.

Features import only the names below, and nothing of `reading/` or `writing/`.
"""

from tensorpost.engine.containers import Bodies, Plan, ReadContainer, WriteContainer
from tensorpost.engine.opaque import BoxReader, read_flat
from tensorpost.engine.options import (
    DEFAULT_DECODE,
    DEFAULT_ENCODE,
    DecodeConfig,
    DecodeOptions,
    EncodeConfig,
    EncodeOptions,
    Option,
    PathlessOptions,
    ProgressOptions,
    PublishOptions,
    PullOptions,
    ReceiveOptions,
    SendOptions,
    ServeOptions,
    TrustOptions,
    ValueOptions,
    lists_options,
)
from tensorpost.engine.reader import (
    Messages,
    Ranks,
    outline_of,
    plan_read,
    read,
    refused,
)
from tensorpost.engine.reading.chains.container import Chains
from tensorpost.engine.reading.chains.copies import Copy, checksums_of
from tensorpost.engine.reading.chains.follower import Follower
from tensorpost.engine.reading.chains.routes import NO_BASE, SUM_SIZE, File, Link
from tensorpost.engine.reading.chains.stored import head_algorithm
from tensorpost.engine.reading.items import set_items
from tensorpost.engine.reading.joining import joined, merged
from tensorpost.engine.reading.plan import damaged_paths
from tensorpost.engine.reading.tiling import cover
from tensorpost.engine.writer import write
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.engine.writing.hashing import digest, flatten_state, hash_blocks
from tensorpost.engine.writing.layout import Layout, located, new_ref
from tensorpost.engine.writing.shrink import KnownBases

__all__ = [
    "DEFAULT_DECODE",
    "DEFAULT_ENCODE",
    "NO_BASE",
    "SUM_SIZE",
    "Bodies",
    "BoxReader",
    "Chains",
    "Copy",
    "DecodeConfig",
    "DecodeOptions",
    "EncodeConfig",
    "EncodeOptions",
    "File",
    "Flattened",
    "Follower",
    "KnownBases",
    "Layout",
    "Link",
    "Messages",
    "Option",
    "PathlessOptions",
    "Plan",
    "ProgressOptions",
    "PublishOptions",
    "PullOptions",
    "Ranks",
    "ReadContainer",
    "ReceiveOptions",
    "SendOptions",
    "ServeOptions",
    "TrustOptions",
    "ValueOptions",
    "WriteContainer",
    "checksums_of",
    "cover",
    "damaged_paths",
    "digest",
    "flatten",
    "flatten_state",
    "hash_blocks",
    "head_algorithm",
    "joined",
    "lists_options",
    "located",
    "merged",
    "new_ref",
    "outline_of",
    "plan_read",
    "read",
    "read_flat",
    "refused",
    "set_items",
    "write",
]
