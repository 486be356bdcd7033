"""The first release, taken from git's history, to run in another process beside today's code."""

import io
import os
import subprocess
import tarfile

import pytest

from tests.support.processes import ROOT

COMMIT = "ce58731"


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Options for `python`, `run` or `running`, under which `import tensorpost` is the release."""
    try:
        archive = subprocess.run(
            ["git", "archive", COMMIT, "tensorpost"], cwd=ROOT, capture_output=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and the commit {COMMIT} in this checkout's history")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    # Its package has the same name as ours, so coverage would count it.
    settings = {k: v for k, v in os.environ.items() if not k.startswith("COVERAGE_")}
    return {"cwd": folder, "env": {**settings, "PYTHONPATH": str(folder)}}
