"""Timing in turns, peak memory, and tables. Memory figures need Linux."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorpost as tp

US = "tensorpost"
Times = dict[str, list[float]]
_SHORTEST_TIMING = 0.003


def race(
    runners: dict[str, Callable[[], object]],
    rounds: int = 9,
    repeat: int = 1,
    between: Callable[[], object] = lambda: None,
    warm: bool = True,
) -> Times:
    """Each runner once a round. Results are freed off the clock.

    A `warm` run follows an untimed one of the same runner. Any other may pay for its
    predecessor: a virtual machine hands memory that lies free back to its host.
    """
    times: Times = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            for _ in range(1 + warm):
                between()
                gc.collect()
                began = time.perf_counter()
                for _ in range(repeat):
                    result = run()
                took = time.perf_counter() - began
                del result
            times[name].append(took / repeat)
    return times


def show_time(seconds: float) -> str:
    number, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{number:,.{number < 100:d}f} {unit}"


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def standings(title: str, times: Times) -> str:
    medians = {name: statistics.median(runs) for name, runs in times.items()}
    ours = next(median for name, median in medians.items() if name.startswith(US))
    rows = [
        (
            name,
            show_time(median),
            f"{show_time(min(times[name]))} to {show_time(max(times[name]))}",
            f"{median / ours:.2f}",
        )
        for name, median in sorted(medians.items(), key=lambda pair: pair[1])
    ]
    return table([title, "median", "spread", "÷ ours"], rows)


def _status(field: str) -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024


def extra_memory(run: Callable[[], object], mapped: bool = True) -> float:
    """How many MB above its starting point this process peaks while `run` runs.

    Without `mapped`, the pages of the files that the result maps are left out.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused unseen
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before, files = _status("VmRSS"), _status("RssFile") + _status("RssShmem")
    result = run()
    peak = _status("VmHWM")
    if not mapped:
        peak -= _status("RssFile") + _status("RssShmem") - files
    del result
    return (peak - before) / 1e6


def hub_folder(name: str) -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "merges.txt"])


def gpt2() -> dict[str, Any]:
    return tp.load(hub_folder("openai-community/gpt2"))


def size_of(weights: dict[str, Any]) -> int:
    return sum(tensor.nbytes for tensor in weights.values())


def _obey(pipe: Any, cls: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    worker = cls(*arguments)
    pipe.send(None)
    while order := pipe.recv():
        pipe.send(getattr(worker, order[0])(*order[1:]))


class Remote:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe

    def start(self, method: str, *arguments: Any) -> None:
        self._pipe.send((method, *arguments))

    def result(self) -> Any:
        return self._pipe.recv()

    def __call__(self, method: str, *arguments: Any) -> Any:
        self.start(method, *arguments)
        return self.result()


@contextlib.contextmanager
def other_process(cls: Callable[..., Any], *arguments: Any, wait: bool = True) -> Iterator[Remote]:
    """An instance of `cls` in a new process. Without `wait`, the first result says it is ready."""
    spawn = multiprocessing.get_context("spawn")
    pipe, far_end = spawn.Pipe()
    process = spawn.Process(target=_obey, args=(far_end, cls, arguments), daemon=True)
    process.start()
    far_end.close()
    try:
        if wait:
            pipe.recv()
        yield Remote(pipe)
    finally:
        process.kill()
        process.join()


def in_turns(runners: dict[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """The median time of each runner. A quick one is repeated until it can be timed well."""
    timers = {name: timeit.Timer(run, gc.enable) for name, run in runners.items()}
    repeats = {}
    for name, timer in timers.items():
        timer.timeit(1)  # which loads what it needs
        repeats[name] = 1 + int(_SHORTEST_TIMING / timer.timeit(1))
    times: Times = {name: [] for name in runners}
    for _ in range(rounds):
        for name, timer in timers.items():
            times[name].append(timer.timeit(repeats[name]) / repeats[name])
    return {name: statistics.median(runs) for name, runs in times.items()}
