"""Sharing and cycles on the way out: which objects repeat, and which repeats keep their identity.

With `shared=True` all do. Otherwise only the *held* objects do: those of a type that has identity,
and all that these hold. Which they are is known only at the end, so the first pass keeps all
sharing, and a second is made only if that turns out to be too much.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorpost.errors import EncodeError

_MAX_COPIED_BYTES = 1 << 30
_MAX_COPIES, _MAX_COPIES_EACH = 2_000_000, 1000
OPEN = -1


class Seen:
    """An object that has been written, at least in part, from the offset `start` on."""

    __slots__ = ("anchor", "end", "identity", "parent", "ready", "start", "value")

    def __init__(self, value: Any, start: int, parent: Seen | None) -> None:
        self.value, self.start, self.parent = value, start, parent
        self.end = OPEN
        self.anchor = -1
        self.ready = False  # whether a reader has the object by now, so that it can be repeated
        self.identity = False


class Graph:
    """The objects of one pass. Given `held` ids, it follows only those, and what is inside them."""

    __slots__ = ("anchors", "current", "cyclic", "held", "repeats", "seen")

    def __init__(self, held: set[int] | None = None, cyclic: Iterable[int] = ()) -> None:
        self.held = held
        self.cyclic = set(cyclic)  # followed only to say where they contain themselves
        self.seen: dict[int, Seen] = {}
        self.current: Seen | None = None
        self.repeats: list[tuple[Seen | None, Seen, bool]] = []  # holder, object, is it open
        self.anchors: list[tuple[int, int]] = []  # offset in the tree, number

    def repeat(self, seen: Seen) -> int:
        """Note that an object is met again, and return its anchor's number."""
        self.repeats.append((self.current, seen, seen.end == OPEN))
        if seen.anchor < 0:
            seen.anchor = len(self.anchors)
            self.anchors.append((seen.start, seen.anchor))
        return seen.anchor

    def narrowed(self, redo: bool) -> Graph | None:
        """The graph for a second pass, or None if only held objects repeat and `redo` is false."""
        if not (self.repeats or redo):
            return None
        inside: dict[Seen | None, list[Seen]] = {}
        for seen in self.seen.values():
            inside.setdefault(seen.parent, []).append(seen)
        for holder, seen, _ in self.repeats:
            inside.setdefault(holder, []).append(seen)
        held: set[Seen] = set()
        pending = [seen for seen in self.seen.values() if seen.identity]
        while pending:
            if (seen := pending.pop()) not in held:
                held.add(seen)
                pending += inside.get(seen, ())
        copied = [(seen, is_open) for _, seen, is_open in self.repeats if seen not in held]
        if not (copied or redo):
            return None
        self._check_copies(inside, held)
        cyclic = [id(seen.value) for seen, is_open in copied if is_open]
        return Graph({id(seen.value) for seen in held}, cyclic)

    def _check_copies(self, inside: dict[Seen | None, list[Seen]], held: set[Seen]) -> None:
        """Work out what the copies would add, without making them."""
        sizes: dict[Seen, tuple[float, float]] = {}  # bytes and objects, with all copies in them
        added_bytes: dict[Seen | None, float] = {}
        repeated: dict[Seen | None, list[Seen]] = {}
        for holder, seen, is_open in self.repeats:
            if not is_open and seen not in held:
                repeated.setdefault(holder, []).append(seen)
        ordered: list[Any] = sorted(self.seen.values(), key=lambda seen: (seen.end, -seen.start))
        count = 0.0
        for holder in [*ordered, None]:
            copies = [sizes.get(seen, (0.0, 0.0)) for seen in repeated.get(holder, ())]
            own = {seen for seen in inside.get(holder, ()) if seen.parent is holder}
            added = sum(size for size, _ in copies) + sum(added_bytes.get(seen, 0) for seen in own)
            count = 1 + sum(n for _, n in copies) + sum(sizes.get(s, (0, 0))[1] for s in own)
            added_bytes[holder] = added
            if holder is not None:
                sizes[holder] = holder.end - holder.start + added, float(count)
        most = _MAX_COPIES + _MAX_COPIES_EACH * (len(self.seen) + len(self.repeats))
        if added_bytes[None] > _MAX_COPIED_BYTES or count > most:
            raise EncodeError(
                "cannot encode obj: shared containers travel as copies, and it has too many; "
                "pass shared=True to keep them shared"
            )
