"""To `bytes` and back, in one process."""

from __future__ import annotations

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.harness import (
    US,
    Times,
    gpt2,
    other_process,
    race,
    show_time,
    size_of,
    standings,
    table,
)
from benchmarks.peers import as_numpy, runners, two_copies

_PR_SET_THP_DISABLE = 41
_TENSOR_PEERS = "pickle 5", "safetensors", "torch.save", "FOBS"
_SMALL_PAGES = f"{US}, with no huge pages"
_IDLE = 3  # seconds, in which a virtual machine hands its free memory back to the host


def without_huge_pages(run: Callable[[], object]) -> object:
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        return run()
    finally:
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def round_trips() -> dict[str, Callable[[], object]]:
    weights = gpt2()
    everyone = runners(weights, US, *_TENSOR_PEERS, "tensorizer")
    everyone[_SMALL_PAGES] = partial(without_huge_pages, everyone[US])
    return everyone | runners(as_numpy(weights), "pickle 5, out of band", note=" (numpy)")


class NewProcess:
    def first_run(self, name: str) -> float:
        run = round_trips()[name]
        ctypes.CDLL(None).malloc_trim(0)
        time.sleep(_IDLE)
        return race({name: run}, 1, warm=False)[name][0]


def model() -> Iterator[str]:
    everyone = round_trips()
    floor = {"two plain copies": partial(two_copies, np.ones(size_of(gpt2()), np.uint8))}
    yield standings("GPT-2 to `bytes` and back, repeated", race(everyone | floor, 5))
    names = [name for name in everyone if name not in ("FOBS", "tensorizer", "pickle 5")]
    in_turns = {name: everyone[name] for name in names if name != _SMALL_PAGES}
    yield standings("in turns, with no warm-up", race(in_turns, 9, warm=False))
    del everyone, floor, in_turns
    times: Times = {name: [] for name in names}
    for name in 5 * names:
        with other_process(NewProcess) as process:
            times[name].append(process("first_run", name))
    yield standings("the first run of a new process, with no warm-up", times)


def imports() -> Iterator[str]:
    code = (
        "from time import perf_counter as now; a = now(); import numpy; b = now(); "
        "import tensorpost as tp; c = now(); tp.decode(tp.encode(1)); "
        "print(b - a, c - b, now() - c)"
    )
    with tempfile.TemporaryDirectory() as cache:  # both with bytecode, as after an install
        settings = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", code]
        runs = [subprocess.check_output(command, env=settings).split() for _ in range(22)][1:]
    medians = [
        show_time(statistics.median(map(float, column))) for column in zip(*runs, strict=True)
    ]
    header = ["`import numpy`", "`import tensorpost`, after it", "the first round trip"]
    yield table(header, [medians])
