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

from benchmarks.harness import US, gpt2, race, show_time, size_of, standings, table
from benchmarks.peers import as_numpy, runners, two_copies

_PR_SET_THP_DISABLE = 41
_TENSOR_PEERS = "pickle 5", "safetensors", "torch.save", "FOBS"
_IDLE = 8  # seconds, in which a virtual machine hands its free memory back to the host


def without_huge_pages(run: Callable[[], object]) -> object:
    ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        return run()
    finally:
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 0, 0, 0, 0)


def idle() -> None:
    ctypes.CDLL(None).malloc_trim(0)
    time.sleep(_IDLE)


def model() -> Iterator[str]:
    weights = gpt2()
    arrays = runners(as_numpy(weights), "pickle 5, out of band", note=" (numpy)")
    everyone = runners(weights, US, *_TENSOR_PEERS, "tensorizer") | arrays
    yield standings("GPT-2 to `bytes` and back, with no warm-up", race(everyone, 7, warm=False))
    fastest = runners(weights, US, "torch.save") | arrays
    fastest[f"{US}, with no huge pages"] = partial(without_huge_pages, fastest[US])
    floor = {"two plain copies": partial(two_copies, np.ones(size_of(weights), np.uint8))}
    yield standings("each run right after another", race(fastest | floor, 7))
    first_runs = race(fastest, 5, between=idle, warm=False)
    yield standings(f"with no warm-up, after {_IDLE} idle seconds", first_runs)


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
