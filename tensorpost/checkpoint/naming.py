"""The names in a checkpoint: of its files, its bodies and its tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from tensorpost.arrays.casting import dotted as dotted
from tensorpost.checkpoint.safetensors_header import METADATA
from tensorpost.engine import Flattened
from tensorpost.errors import Path
from tensorpost.storage.folders import is_plain_name, short_hash
from tensorpost.wire.paths import first_paths

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".index.json"
DEFAULT_NAME = "model" + SUFFIX
RANK_INDEX = "ranks.index"
DCP_INDEX = ".metadata"  # of torch.distributed.checkpoint


def shard_names(name: str, count: int, tag: str = "") -> list[str]:
    """Name the shards of the checkpoint `name` as transformers does, with `tag` at the end."""
    ending = f"-of-{count:05}{tag and '-' + tag}{SUFFIX}"
    return [f"{_shard_stem(name)}-{number:05}{ending}" for number in range(1, count + 1)]


def shard_pattern(name: str) -> re.Pattern[str]:
    """Return a pattern that matches the shards of every save to `name`."""
    stems = (re.escape(stem) for stem in (name.removesuffix(SUFFIX), _shard_stem(name)))
    start = "|".join(stems) if name.endswith(SUFFIX) else "(?!)"
    return re.compile(rf"(?:{start})-\d{{5,}}-of-\d{{5,}}(?:-[0-9a-f]{{8}})?\.safetensors")


def is_shard_of(shard: str, first_file: str) -> bool:
    """Tell whether a save to the checkpoint that starts at `first_file` could write `shard`."""
    return shard_pattern(first_file.removesuffix(INDEX_SUFFIX)).fullmatch(shard) is not None


def _shard_stem(name: str) -> str:
    """An index may name only files that every system can have, so a colon is replaced."""
    stem = name.removesuffix(SUFFIX)
    if is_plain_name(name):
        return stem
    return "".join(c if is_plain_name(f"_{c}") else "_" for c in stem) + f"-{short_hash(stem)}"


def body_ref(shard: int) -> str:
    """The reference under which the message knows this shard's data."""
    return f"{shard:032x}"


def tensor_names(flat: Flattened) -> list[str]:
    """Name each leaf. Of two paths that read the same, the shorter keeps the name."""
    paths = flat.paths
    if len(paths) < len(flat.leaves):  # it was not flattened by `save`, as in a conversion
        first = first_paths(flat.outline())
        paths = [first.get(index, ()) for index in range(len(flat.leaves))]
    return unique_names([dotted(path) for path in paths], paths, reserved=[METADATA])


def unique_names(wanted: list[str], paths: Sequence[Path], reserved: list[str]) -> list[str]:
    """Return the wanted names, with `#2`, `#3` and so on after any that is reserved or repeats."""
    names, taken, uses = list(wanted), {*reserved, *wanted}, Counter(reserved)
    if len(taken) == len(reserved) + len(wanted):
        return names
    for index in sorted(range(len(wanted)), key=lambda i: len(paths[i])):
        uses[wanted[index]] += 1
        if uses[wanted[index]] > 1:
            while (name := f"{wanted[index]}#{uses[wanted[index]]}") in taken:
                uses[wanted[index]] += 1
            names[index] = name
            taken.add(name)
    return names
