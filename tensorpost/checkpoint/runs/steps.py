"""The folders of a run's steps: finding them, and deciding which to keep, remove or set aside.

A step's folder is in one of these states:

- *unfinished*: a save is running there, or was killed before its commit;
- *whole*: its index is valid, and its files are there with the right sizes;
- *damaged*: it was committed, and is no longer whole, or a load found wrong bytes in it;
- *set aside*: the run went back to an earlier step. It no longer counts, and is never removed.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tensorpost.checkpoint.options import StorageOptions
from tensorpost.checkpoint.ranks import RankFolder, RankIndex
from tensorpost.errors import ConflictError, CorruptError, MissingFileError
from tensorpost.storage.folders import file_errors, show_location
from tensorpost.storage.opening import open_folder

Mode = Literal["min", "max"]

_NAME = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})(?:-([2-9]|[1-9][0-9]+))?")
_SET_ASIDE = "set-aside.txt"
_SET_ASIDE_TEXT = (
    b"The run went back to an earlier step after it saved this one. This no longer counts as\n"
    b"one of the run's steps, and is never removed. Delete this file to make it count again.\n"
)
_ADVICE = "check the place and your access to it"


@dataclass(frozen=True)
class Notes:
    """What a step records about itself in its index."""

    metrics: Mapping[str, float]
    best: str | None  # the metric by which the run chose its best step at that time
    mode: Mode

    def packed(self) -> dict[str, object]:
        return {"metrics": dict(self.metrics), "best": self.best, "mode": self.mode}

    @classmethod
    def of(cls, index: RankIndex) -> Notes | None:
        """Return None for a folder of ranks that something else saved under a step's name."""
        match index.notes:
            case {"metrics": dict(metrics), "best": str() | None as best, "mode": "min" | "max"}:
                if all(type(value) is float for value in metrics.values()):
                    return cls(metrics, best, "max" if index.notes["mode"] == "max" else "min")
        return None


@dataclass
class Step:
    """One folder of a run. It remembers what it has read, so each call makes it anew."""

    number: int
    attempt: int  # 1, or more if the run has reached this number before
    run: Run

    @property
    def name(self) -> str:
        return f"step-{self.number:08}" + (f"-{self.attempt}" if self.attempt > 1 else "")

    @cached_property
    def ranks(self) -> RankFolder:
        return self.run.ranks(self.name)

    @cached_property
    def sizes(self) -> dict[str, int]:
        with self.run.errors():
            return {file.name: file.size for file in self.ranks.folder.files()}

    @property
    def is_set_aside(self) -> bool:
        return _SET_ASIDE in self.sizes

    @property
    def was_committed(self) -> bool:
        return RankFolder.shows_commit(self.sizes)

    @cached_property
    def index(self) -> RankIndex | None:
        """The index of a whole step, or else None."""
        if not self.was_committed or self.name in self.run.damaged:
            return None
        try:
            index = self.ranks.peek_index()
        except (CorruptError, MissingFileError):
            return None
        is_whole = all(file.size in (None, self.sizes.get(file.name, -1)) for file in index.files)
        return index if is_whole else None

    @property
    def notes(self) -> Notes | None:
        return None if self.index is None else Notes.of(self.index)


class Run:
    """The folder of a run."""

    def __init__(self, place: str, storage_options: StorageOptions, key: bytes | None) -> None:
        self.place, self.shown = place, show_location(place)
        self._folder = open_folder(place, storage_options)
        self._storage_options, self._key = storage_options, key
        self.damaged: set[str] = set()  # the folders in which a load has found wrong bytes

    def errors(self) -> AbstractContextManager[None]:
        return file_errors(f"use {self.shown}", _ADVICE)

    def ranks(self, name: str) -> RankFolder:
        return RankFolder(f"{self.place.rstrip('/')}/{name}", self._storage_options, self._key)

    def listing(self) -> list[Step]:
        """Return all steps' folders, the newest first."""
        with self.errors():
            names = filter(None, map(_NAME.fullmatch, self._folder.folders()))
        steps = [Step(int(name[1]), int(name[2] or 1), self) for name in names]
        return sorted(steps, key=lambda step: (step.number, step.attempt), reverse=True)

    def folder_for(self, number: int, current: str | None) -> str:
        """Name the folder in which to save a step. `current` is the one last saved or loaded.

        A whole checkpoint is replaced only by the run that is standing on it.
        """
        last = next((step for step in self.listing() if step.number == number), None)
        if last is None:
            return Step(number, 1, self).name
        must_stay = last.is_set_aside or RankFolder.shows_torchs_files(last.sizes)
        is_free = not must_stay and (last.name == current or last.index is None)
        return Step(number, last.attempt + (not is_free), self).name

    def tidy(self, name: str, keep: int | None, notes: Notes) -> list[str]:
        """Follow up the commit of this folder, and return the names of those that are set aside."""
        listing = self.listing()
        saved = next((step for step in listing if step.name == name), None)
        if saved is None:
            raise ConflictError(f"another job has removed {name}; give each run its own place")
        later = [step for step in listing if step.number >= saved.number and step is not saved]
        # The newest goes last, so that a crash in between leaves the run where it was.
        aside = [step for step in reversed(later) if not step.is_set_aside and step.index]
        with self.errors():
            for step in aside:
                step.ranks.folder.write(_SET_ASIDE, [_SET_ASIDE_TEXT], len(_SET_ASIDE_TEXT))
            earlier = [step for step in listing if step.number < saved.number]
            for step in _unwanted(saved, earlier, keep, notes):
                step.ranks.remove()
                self.damaged.discard(step.name)
        return [step.name for step in aside]


def whole_steps(listing: list[Step]) -> Iterator[Step]:
    """Yield the steps that count, the newest first, and each number once."""
    last = None
    for step in listing:
        if step.number != last and not step.is_set_aside and step.index:
            last = step.number
            yield step


def best_of(steps: list[Step], best: str | None, mode: Mode) -> Step | None:
    """Return the step with the best metric, or the earliest of several. NaN is never the best.

    Without `best`, the metric is the one that the run was last given. The newest step is first.
    """
    noted = [(step, notes) for step in steps if (notes := step.notes)]
    if best is None:
        best, mode = next(((n.best, n.mode) for _, n in noted if n.best), (None, mode))
    sign = 1 if mode == "min" else -1
    scores = [(sign * notes.metrics.get(best or "", math.nan), step) for step, notes in noted]
    valid = [pair for pair in scores if not math.isnan(pair[0])]
    return min(valid, key=lambda pair: (pair[0], pair[1].number))[1] if valid else None


def _unwanted(saved: Step, earlier: list[Step], keep: int | None, notes: Notes) -> Iterator[Step]:
    """Yield what to remove: the remains of killed saves, and what is too old and not the best."""
    if keep is None:  # earlier saves have cleaned up behind the last commit
        for step in earlier:
            if step.was_committed:
                return
            yield step
        return
    whole = [saved, *whole_steps(earlier)]
    best = best_of(whole, notes.best, notes.mode)
    oldest = whole[keep - 1].number if len(whole) >= keep else -1
    for step in earlier:
        is_foreign = step.index is not None and step.notes is None
        is_wanted = step.was_committed and (step.number >= oldest or step is best)
        if not (is_wanted or is_foreign or step.is_set_aside):
            yield step
