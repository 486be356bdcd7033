"""What a receiver will accept."""

from __future__ import annotations

from dataclasses import dataclass

from tensorpost.errors import LimitError, check_count

MAX_DEPTH = 10_000  # pickle reaches about 1,000 levels, and 10,000 from Python 3.13 on
MAX_CHAIN = 2_000  # of values that are freed recursively: see `wire.chains`


@dataclass(frozen=True, kw_only=True, slots=True)
class Limits:
    """Bounds that are checked before anything is allocated or downloaded.

    Example: `decode(message, limits=Limits(max_bytes=10**9))`

    Attributes:
        max_bytes: The size of the tree and of all arrays together, once they are decoded. It also
            bounds the memory of values that a message only describes, from 32 MiB on.
        max_arrays: The number of arrays.
        max_depth: How deeply containers may nest. It can only be lowered.
        max_tree_bytes: The size of all that is not an array.
    """

    max_bytes: int = 4 << 40
    max_arrays: int = 4_000_000
    max_depth: int = MAX_DEPTH
    max_tree_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        check_count("max_bytes", self.max_bytes, 0)
        check_count("max_arrays", self.max_arrays, 0)
        check_count("max_depth", self.max_depth, 1, MAX_DEPTH)
        check_count("max_tree_bytes", self.max_tree_bytes, 0)


DEFAULT_LIMITS = Limits()


def exceeded(limits: Limits, name: str, needed: int) -> LimitError:
    return LimitError(
        f"the message needs {name}={needed:,}, and the limit is {getattr(limits, name):,}; "
        f"if you trust the sender, pass limits=Limits({name}={needed})"
    )
