import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu
from tests.gpu.checks import ROOT, SkippedError
from tests.gpu.every_check import CHECKS

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)])
@pytest.mark.parametrize("check", CHECKS)
def test_the_check_holds(check, device):
    try:
        check(device)
    except SkippedError as why:
        pytest.skip(str(why))


def test_the_benchmark_has_its_peers():
    for table in gpu.tables(gpu.model("cpu", layers=1, width=32), rounds=1):
        assert all(name in table for name in ("tensorpost", "safetensors", "bare copy"))


@pytest.mark.parametrize("form", [["--offline"], []])
def test_without_a_gpu_the_job_says_so_and_installs_nothing(form):
    settings = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PATH": "", "PIP_NO_INDEX": "1"}
    done = subprocess.run(
        [sys.executable, "run.py", "gpu", *form], cwd=ROOT, env=settings, capture_output=True
    )
    assert done.returncode == 1 and done.stderr.startswith(b"no GPU") and not done.stdout
