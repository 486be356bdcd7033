"""The heavy frameworks. Their tests run only in CI, where a missing one is a failure."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.processes import ROOT, accepts, eventually, free_port, running
from tests.support.services import program

FLOWER = Path(os.environ.get("TENSORPOST_FLOWER_ENVIRONMENT", ROOT / ".venv-flower")) / "bin"


def only_in_ci(name):
    """Call it in a test, or at the top of a file, before importing the framework."""
    if not os.environ.get("TENSORPOST_REQUIRE_ALL"):
        pytest.skip(
            f"{name} is heavy: .ci/run tests it, by TENSORPOST_REQUIRE_ALL=1",
            allow_module_level=True,
        )


def needs_recent_torch(feature):
    """For a test of what the oldest torch that we support does not have."""
    if torch.__version__ < "2.8":
        pytest.skip(f"this torch has no {feature}")


def flower_settings(home):
    """The environment for Flower's processes, in which they contact nobody and install nothing."""
    only_in_ci("Flower")
    if sys.version_info < (3, 11):
        pytest.skip("Flower needs Python 3.11")
    return {
        **os.environ,
        "PATH": f"{FLOWER}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    }


@contextlib.contextmanager
def running_family(arguments, log, **options):
    """Like `running`, but it ends the process's descendants too, even those in other sessions."""
    with (
        open(log, "ab") as output,
        running(arguments, stdout=output, stderr=subprocess.STDOUT, **options) as process,
    ):
        parent = psutil.Process(process.pid)
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [parent, *parent.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


@contextlib.contextmanager
def redis_server(folder):
    """Yields its URL."""
    redis, port = program("redis-server", "install redis-server from conda-forge"), free_port()
    arguments = [redis, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(arguments, cwd=folder, stdout=subprocess.DEVNULL):
        eventually(lambda: accepts(port))
        yield f"redis://127.0.0.1:{port}"
