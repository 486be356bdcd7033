"""The tree: one msgpack document, in which a list that starts with a marker is a node.

This file has the tree's extension codes, and the rules for keys that writer and reader share.
`docs/format.md` describes each node.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from tensorpost.buffers.cursor import fits_word
from tensorpost.errors import DecodeError, LimitError
from tensorpost.wire.budget import follow_keys

VERSION = 3  # the format that a writer uses

# A mention of an entry of the table has the code ENTRY + flags. Its backend says what they mean.
ENTRY, MAX_FLAGS = 1, 3
BIG_INT, CLASS, REPEAT, NUMBERS = 5, 6, 7, 8
# The markers of format 1, of format 2 and of format 3.
TUPLE, SET, FROZENSET, PAIRS, TYPED = 16, 17, 18, 19, 20
ANCHOR, CONSTRUCTED = 21, 22
ATTRIBUTES, PICKED, WHOLE, ROWS, GROUPS, MANY = 23, 24, 25, 26, 27, 28

# WHOLE, ROWS and GROUPS name a kind of container by its position here.
KINDS = (list, tuple, dict, set, frozenset)

# ROWS and MANY make an object for each item of a column, and add no byte to the message for it.
# So only this many of them may be columns of each other.
MAX_STACKED_RUNS = 6

_FEW_KEYS = 64


def are_plain_keys(keys: list[object]) -> bool:
    """Whether all are text or small ints, which are quick to hash and cannot be made to collide."""
    for key in keys:
        if type(key) is not str and not (type(key) is int and fits_word(key)):
            return False
    return True


def check_keys(keys: list[object]) -> None:
    """Raise LimitError if a dict or set of these keys would take too long to build."""
    follow_keys(keys)
    if len(keys) >= _FEW_KEYS:
        hashes = [hash(key) for key in keys]
        if len(set(hashes)) < len(hashes):
            comparisons = sum([n * n for n in Counter(hashes).values()])
            if comparisons > _FEW_KEYS * len(keys):
                raise LimitError("a dict or set has too many keys with one hash; send a list")


def add_keys(container: Any, keys: list[object], values: list[object] | None = None) -> Any:
    """Fill an empty set with `keys`, or a dict with them and `values`, and return it."""
    return add_range(container, keys, values, 0, len(keys), are_plain_keys(keys))


def add_range(
    container: Any,
    keys: list[object],
    values: list[object] | None,
    start: int,
    stop: int,
    plain: bool,
) -> Any:
    """`add_keys` for a part of the lists. `plain` is the answer of `are_plain_keys`."""
    try:
        if not plain:
            check_keys(keys[start:stop])
        if values is None:
            members = container
            for index in range(start, stop):
                members.add(keys[index])
        else:
            mapping = container
            for index in range(start, stop):
                mapping[keys[index]] = values[index]
    except LimitError:
        raise
    except Exception as error:
        raise DecodeError(
            f"a dict key or set member cannot be hashed here ({type(error).__name__}); "
            "if it holds an array, leave out arrays= and lazy=, and if its hash needs attributes, "
            "keep it out of cycles"
        ) from error
    if len(container) < stop - start:
        raise DecodeError("two keys of a dict or set arrived equal; send a list of pairs instead")
    return container
