"""`Checkpoints`: save a run's steps in the background, and resume from the newest whole one."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, SupportsFloat

from tensorpost.checkpoint.options import SaveConfig, StorageOptions
from tensorpost.checkpoint.ranks import RankCommit, RankFile, RankIndex, refuse_meta
from tensorpost.checkpoint.runs.group import Call
from tensorpost.checkpoint.runs.replicas import KeyPath, digests_of_arrays, without_replicas
from tensorpost.checkpoint.runs.resuming import resume
from tensorpost.checkpoint.runs.steps import Mode, Notes, Run, best_of, whole_steps
from tensorpost.checkpoint.saving import Write, in_background
from tensorpost.engine import DecodeConfig, ReceiveOptions, TrustOptions, ValueOptions
from tensorpost.errors import UsageError, brief, check_count, warn
from tensorpost.options import Unpack, check_switch
from tensorpost.storage.folders import Location, absolute


class _Saving(Future[None]):
    """A future that knows whether its failure has been raised to the user."""

    was_raised = False

    def result(self, timeout: float | None = None) -> None:
        self.was_raised = self.exception(timeout) is not None
        return super().result()

    def follow(self, save: Future[None]) -> None:
        if (error := save.exception()) is None:
            self.set_result(None)
        else:
            self.set_exception(error)


class Checkpoints:
    """The checkpoints of a training run, in one folder for each step.

    Under torch.distributed, every rank makes the same calls of `save` and `load`. Each writes its
    own shards, all load the same step, and the number of ranks may change in between.

    Args:
        place: A folder or an fsspec URL, which all ranks share.
        keep: How many of the newest steps to keep. By default, all of them.
        best: The name of a metric. The step with its best value is kept too. By default, the
            metric that the run was last given.
        mode: `"max"` if a higher value of that metric is better.
        distributed: False to save and load in this process alone, though it is one of many ranks.
        storage_options: Options for fsspec's file system, such as credentials.
        **options: `registry`, `key` and `allow_pickle`, for every save and load.

    Example:
        ```python
        run = tp.Checkpoints("runs/a", keep=3, best="loss")
        state = run.load(into={"model": model})
        run.save({"model": model.state_dict(), "step": 100}, step=100, metrics={"loss": 0.4})
        ```
    """

    def __init__(
        self,
        place: Location,
        *,
        keep: int | None = None,
        best: str | None = None,
        mode: Mode = "min",
        distributed: bool = True,
        storage_options: StorageOptions = None,
        **options: Unpack[TrustOptions],
    ) -> None:
        if keep is not None:
            check_count("keep", keep, 1)
        if not isinstance(best, str | None) or best == "":
            raise UsageError(f'best must be the name of a metric, like "loss", not {brief(best)}')
        if mode not in ("min", "max"):
            raise UsageError(f'mode must be "min" or "max", not {brief(mode)}')
        check_switch("distributed", distributed)
        self._keep, self._best, self._mode, self._distributed = keep, best, mode, distributed
        self._reading = DecodeConfig.of(options, TrustOptions, "Checkpoints")
        self._writing = SaveConfig.of({**options, "storage_options": storage_options})
        self._run = Run(absolute(place), self._writing.storage_options, self._writing.key)
        self._current: str | None = None  # the folder that was last saved or loaded
        self._saving: _Saving | None = None

    def __repr__(self) -> str:
        return f"<Checkpoints in {self._run.shown}>"

    @property
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in rising order. This waits for a running save."""
        self._wait()
        return sorted(step.number for step in whole_steps(self._run.listing()))

    @property
    def best_step(self) -> int | None:
        """The step with the best metric, or None if none has it. This waits for a running save."""
        self._wait()
        step = best_of(list(whole_steps(self._run.listing())), self._best, self._mode)
        return None if step is None else step.number

    def save(
        self,
        state: object,
        step: int,
        metrics: Mapping[str, SupportsFloat] | None = None,
        **options: Unpack[ValueOptions],
    ) -> Future[None]:
        """Copy the state, and save the copy in the background. The state may change at once.

        It first waits for the previous save, and raises what that raised. Old checkpoints are
        removed only when the new one is whole. If the run has later steps than this one, they are
        set aside: they no longer count, and are never removed.

        Args:
            state: Any value that `tensorpost.save` takes.
            step: Its number, from 0 on.
            metrics: Numbers by name, for `best`. Of several ranks, those of the first count.
            **options: `dtype`, and the others that `tensorpost.save` has for a value.

        Returns:
            A future, whose `result()` waits for the save and raises what it raised. The interpreter
            waits for the save at exit.

        Raises:
            EncodeError: A part of the state cannot be saved.
            TransferError: The previous save failed, or a rank was lost.
            ValueError: An argument is wrong.
        """
        self._wait()
        config = self._writing.updated(options, ValueOptions, "Checkpoints.save")
        if config.key != self._writing.key:
            raise UsageError("a run has one key for all of its steps; pass key= to Checkpoints")
        call = self._call()
        number, notes, own = self._prepared(call, state, step, metrics, config)
        try:
            job = partial(self._write, call, number, notes)
            started = in_background(own, config, self._run.place, job)
        except Exception as error:
            call.give_up(error)  # the other ranks are waiting for this one in `_write`
            raise
        self._saving = saving = _Saving()
        saving.set_running_or_notify_cancel()
        started.add_done_callback(saving.follow)
        return saving

    def load(self, step: int | None = None, **options: Unpack[ReceiveOptions]) -> Any:
        """Return the state of the newest whole checkpoint, or None if the run never had one.

        It passes over a damaged checkpoint with a warning. `into=` then holds nothing of that one.

        Args:
            step: Load this step and no other.
            **options: Those of `decode`. If `into=` is a dict, the state's other keys come as new
                values, so `into={"model": model}` fills the model and returns the rest.

        Raises:
            CorruptError: Every checkpoint is damaged, or the one of `step` is.
            FileNotFoundError: The run has no such `step`.
            TransferError: The disk or the bucket failed, or a rank was lost.
            DecodeError: The state does not match `into=`, or holds a type that is not registered.
        """
        self._wait()
        config = self._reading.updated(options, ReceiveOptions, "Checkpoints.load")
        if type(config.into) is dict:
            config = config.replace(into={**config.into, ...: ...})
        number = None if step is None else _step_number(step)
        name, state = resume(self._run, number, config, self._call())
        self._current = name
        return state

    def _call(self) -> Call:
        return Call.of_job() if self._distributed else Call()

    def _wait(self) -> None:
        saving = self._saving
        if saving is not None:
            saving.exception()  # Ctrl-C in this wait must not make the save be forgotten
            self._saving = None
            if not saving.was_raised:
                saving.result()

    def _prepared(
        self,
        call: Call,
        state: object,
        step: int,
        metrics: Mapping[str, SupportsFloat] | None,
        config: SaveConfig,
    ) -> tuple[int, Notes, object]:
        """Check the arguments on all ranks, and return what this one saves of the state."""
        own: dict[KeyPath, str] = {}

        def offer() -> int:
            _floats(metrics)
            if call.size > 1:
                refuse_meta(state, config.registry)  # without its replicas, it might pass
                own.update(digests_of_arrays(state))
            return _step_number(step)

        def decide(numbers: list[int]) -> dict[KeyPath, str]:
            if len(set(numbers)) > 1:
                raise UsageError(f"the ranks save the steps {brief(numbers)}; give all the same")
            return own

        first = call.agree(offer, decide)
        notes = Notes(_floats(metrics), self._best, self._mode)
        if self._best and notes.metrics and self._best not in notes.metrics:
            text = f"step {step} cannot be the best, as its metrics lack {self._best!r}"
            warn(UserWarning(f"{text}; they have {brief(list(notes.metrics))}"))
        if call.size > 1:
            state = without_replicas(state, own if call.rank else {}, first)
        return _step_number(step), notes, state

    def _write(self, call: Call, number: int, notes: Notes, write: Write) -> None:
        """Take one rank through a save. Rank 0 begins the commit, finishes it, and tidies up."""
        commits: list[RankCommit] = []
        own: list[RankFile] = []
        files: list[RankFile] = []

        def begin(_: object) -> str:
            name = self._run.folder_for(number, self._current)
            commits.append(self._run.ranks(name).begin())
            return name

        def write_own() -> tuple[object, ...]:
            own.append(ranks.write_with(call.rank, call.size, write))
            return tuple(own[0])

        def finish(_: object) -> list[str]:
            commits[0].finish(RankIndex(files, notes=notes.packed()))
            self._run.damaged.discard(name)
            return self._run.tidy(name, self._keep, notes)

        name = call.agree(lambda: None, begin)
        ranks = self._run.ranks(name)
        try:
            call.agree(write_own, lambda offers: files.extend(map(RankFile._make, offers)))
        except Exception:
            # No commit follows a failure here, and the files may be what has filled the disk.
            for file in own:
                with contextlib.suppress(Exception):
                    ranks.folder.remove(file.name)
            raise
        aside = call.agree(lambda: None, finish)
        self._current = name
        if aside and not call.rank:
            warn(
                UserWarning(
                    f"the run in {self._run.shown} has gone back to step {number}. It has set "
                    f"aside {', '.join(aside)}, which no longer count; delete them when you like"
                )
            )


def _step_number(step: int) -> int:
    """Take numpy's and torch's integers too."""
    with contextlib.suppress(TypeError):
        step = step if isinstance(step, bool) else operator.index(step)
    check_count("step", step, 0, 10**18)
    return step


def _floats(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise UsageError(f'metrics must be like {{"loss": 0.4}}, not {brief(metrics)}')
    numbers = {}
    for name, value in (metrics or {}).items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
            if isinstance(name, str) and not isinstance(value, str):
                # float() warns of a loss that requires grad.
                numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
                continue
        raise UsageError(
            f"metrics maps names to single numbers, not {brief(name)} to {brief(value)}; "
            "put other values in the state"
        )
    return numbers
