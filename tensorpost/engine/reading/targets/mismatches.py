"""The error and the warning for a target that does not match the message."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tensorpost.arrays.casting import is_float
from tensorpost.arrays.matching import EXTRA_STATE
from tensorpost.errors import DecodeError, MismatchWarning, Path, printable, show_path
from tensorpost.wire.dtypes import NUMPY_SIZES, WireDtype

_SHOWN = 3  # of each kind of mismatch
_PREFIX_STEPS = 8


def dtype_advice(sent: WireDtype, own: WireDtype) -> str:
    """A cast is offered only if it keeps the values, apart from the rounding of floats."""
    are_plain = sent in NUMPY_SIZES and own in NUMPY_SIZES
    is_exact = are_plain and np.can_cast(str(sent), str(own)) and sent not in ("int64", "uint64")
    if is_exact or (is_float(sent) and is_float(own)):
        return "pass cast=True to convert it"
    return "a cast could change its values, so give the target that dtype"


@dataclass(slots=True)
class Mismatches:
    """All that differs: `problems` are lines of text, and the others are paths of keys."""

    problems: list[str] = field(default_factory=list)
    unexpected: list[Path] = field(default_factory=list)
    missing: list[Path] = field(default_factory=list)

    def error(self, has_match: bool, is_strict: bool, is_untouched: bool = True) -> DecodeError:
        """A few of each kind are listed, so that a wrong prefix shows on both sides."""
        groups = {
            "mismatches": self.problems,
            "unexpected keys": [
                f"{show_path(path)}: unexpected key: the target has no array here"
                for path in self.unexpected
            ],
            "missing keys": [
                f"{show_path(path)}: missing key: the message lacks "
                + ("this extra state" if path and str(path[-1]).endswith(EXTRA_STATE) else "it")
                for path in self.missing
            ],
        }
        is_long = sum(map(len, groups.values())) > 3 * _SHOWN
        lines = []
        for what, found in groups.items():
            if is_long and len(found) > _SHOWN:
                found = [*found[:_SHOWN], f"and {len(found) - _SHOWN:,} more {what}"]
            lines += found
        written = ", and nothing was written" if is_untouched else ""
        head = f"into= does not match the message{written}{self._ways_out(has_match, is_strict)}:"
        return DecodeError("\n  ".join([head, *lines, *self._prefix_hint()]))

    def _ways_out(self, has_match: bool, is_strict: bool) -> str:
        if not (self.unexpected or self.missing):
            return ""
        ways = ". Pass select= or rename= for other keys"
        if is_strict and not (has_match or self.problems):
            ways = f". No key matches, so neither strict=False nor cast=True would help{ways}"
        if has_match and not self.problems:
            ways += ", or strict=False to fill what matches"
        if self.unexpected:
            ways += "; or put ... in it where arrays are to come as new ones"
        return ways

    def _prefix_hint(self) -> list[str]:
        if prefix := _prefix(self.unexpected, self.missing):
            return [f'the message has the missing keys under "{prefix}": select= takes that off']
        if prefix := _prefix([path for path in self.missing if len(path) == 1], self.unexpected):
            return [f'the target has the unexpected keys under "{prefix}": rename= can add that']
        return []

    def warning(self) -> MismatchWarning:
        both = self.missing, self.unexpected
        keys = [[".".join(map(str, path)) for path in paths] for paths in both]
        parts = [
            f"{len(names):,} {what} key{'s' * (len(names) > 1)} "
            f"({printable(', '.join(names), 300)})"
            for what, names in zip(("missing", "unexpected"), keys, strict=True)
            if names
        ]
        return MismatchWarning(f"into= and the message differ: {' and '.join(parts)}", *keys)


def _prefix(longer: list[Path], shorter: list[Path]) -> str | None:
    """Return what stands before at least half of the `shorter` keys, in the `longer` ones."""
    keys = {path[0] for path in shorter if len(path) == 1 and type(path[0]) is str}
    counts: Counter[str] = Counter()
    for path in longer if keys else ():
        if path and type(path[-1]) is str:
            parts = path[-1].split(".", _PREFIX_STEPS)
            ends = (n for n in range(len(parts)) if ".".join(parts[n:]) in keys)
            counts.update(".".join(map(str, (*path[:-1], *parts[:n]))) for n in ends)
    best = counts.most_common(2)
    if not best or 2 * best[0][1] < len(shorter) or (best[1:] and best[1][1] == best[0][1]):
        return None
    return printable(best[0][0], 80)
