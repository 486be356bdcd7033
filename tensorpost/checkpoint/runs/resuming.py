"""Finding the newest checkpoint of a run that every rank can read, and reading it."""

from __future__ import annotations

from functools import partial

from tensorpost.checkpoint.runs.group import Call
from tensorpost.checkpoint.runs.steps import Run, whole_steps
from tensorpost.checkpoint.verifying import check_digests
from tensorpost.engine import DecodeConfig, read
from tensorpost.errors import CorruptError, MissingFileError, brief, warn
from tensorpost.storage.folders import ReplacedError


def resume(
    run: Run, number: int | None, config: DecodeConfig, call: Call
) -> tuple[str | None, object]:
    """Return the folder that was loaded and its state, or two Nones if the run never had one."""
    damage: dict[str, str] = {}  # by folder
    states: list[object] = []

    def attempt(name: str) -> str | None:
        """Read a step, and return what is wrong with its files, if anything is."""
        states.clear()
        try:
            states.append(_read(run, name, config, call.rank))
        except (CorruptError, MissingFileError, ReplacedError) as error:
            return str(error)
        return None

    def first_problem(problems: list[str | None]) -> str | None:
        return next(filter(None, problems), None)

    while name := call.agree(lambda: None, lambda _: _next_to_try(run, number, damage)):
        problem = call.agree(partial(attempt, name), first_problem)
        if problem is None:
            run.damaged.update(damage)
            run.damaged.discard(name)
            for skipped, why in damage.items():
                text = f"{skipped} in {run.shown} is damaged, so {name} was loaded instead: {why}"
                warn(UserWarning(text))
            return name, states[0]
        damage[name] = problem
    return None, None


def _next_to_try(run: Run, number: int | None, damage: dict[str, str]) -> str | None:
    """The folders are listed each time, since a job that is still running may have moved on."""
    listing = run.listing()
    committed = (step for step in listing if number in (None, step.number) and step.was_committed)
    aside = []
    for step in committed:
        if step.is_set_aside:
            aside.append(step.name)
        elif step.name not in damage:
            return step.name
    if damage:
        name, why = next(iter(damage.items()))
        what = f"every checkpoint in {run.shown}" if number is None else f"step {number}"
        raise CorruptError(f"{what} is damaged; get its files again. In {name}: {why}")
    if aside and number is not None:
        return aside[0]
    if number is not None:
        found = sorted(step.number for step in whole_steps(listing))
        raise MissingFileError(f"{run.shown} has no step {number}; it has {brief(found)}")
    if aside:
        raise MissingFileError(
            f"{run.shown} has only checkpoints that were set aside, such as {aside[0]}; "
            "load one with step=, or remove them to start again"
        )
    return None


def _read(run: Run, name: str, config: DecodeConfig, rank: int) -> object:
    ranks = run.ranks(name).open(config)
    ranks.rank = rank
    # With strict=True, the next attempt overwrites all that this one wrote. Without it, an earlier
    # step may lack some keys, so nothing is written until the files are known to be whole.
    if config.into is not None and not config.strict:
        check_digests(ranks)
    return read(ranks, config)
