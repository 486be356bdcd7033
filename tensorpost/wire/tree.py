"""The tree: one msgpack document, in which a list that starts with a marker is a node.

This file has its extension codes, and the rule for keys that writer and reader share.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import Any

from tensorpost.errors import DecodeError, LimitError
from tensorpost.wire.scans import current_call, follow_keys

# A mention of an entry of the table has the code ENTRY + flags. Its backend says what they mean.
ENTRY, MAX_FLAGS = 1, 3
BIG_INT, CLASS, REPEAT = 5, 6, 7
# Markers
TUPLE, SET, FROZENSET, PAIRS, TYPED, ANCHOR, CONSTRUCTED = 16, 17, 18, 19, 20, 21, 22

_HASH_MODULUS = 2**61 - 1
_LEAST = -_HASH_MODULUS


def hashes_collide(keys: Collection[Any]) -> bool:
    """Whether a dict or set of these keys would take quadratic time to build."""
    if len(keys) < 64:
        return False
    for key in keys:
        if type(key) is not str and not (type(key) is int and _LEAST < key < _HASH_MODULUS):
            hashes = [hash(key) for key in keys]
            if len(set(hashes)) == len(hashes):
                return False
            return sum([n * n for n in Counter(hashes).values()]) > 64 * len(keys)
    return False


def add_keys(container: Any, keys: list[Any], values: list[Any] | None = None) -> Any:
    """Fill an empty set with `keys`, or a dict with them and `values`, and return it."""
    try:
        if current_call() is not None:
            follow_keys(keys)
        collide = hashes_collide(keys)
        if collide:
            pass
        elif values is None:
            container.update(keys)
        else:
            for index, key in enumerate(keys):
                container[key] = values[index]
    except LimitError:
        raise
    except Exception as error:
        raise DecodeError(
            f"a dict key or set member cannot be hashed here ({type(error).__name__}); "
            "if it holds an array, leave out arrays= and lazy=, and if its hash needs attributes, "
            "keep it out of cycles"
        ) from error
    if collide:
        raise LimitError("a dict or set in the message has too many keys with one hash")
    if len(container) < len(keys):
        raise DecodeError("two keys of a dict or set arrived equal; send a list of pairs instead")
    return container
