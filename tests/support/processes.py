"""Other processes, and waiting for things."""

import contextlib
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


def command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(arguments, **options):
    """The process's output. It must succeed."""
    options = {"cwd": ROOT, "timeout": 280, **options}
    done = subprocess.run(arguments, capture_output=True, **options)
    assert done.returncode == 0, (done.stdout[-2000:] + done.stderr[-5000:]).decode()
    return done.stdout.decode().strip()


def python(code, *arguments, torch=True, **options):
    code = ("" if torch else WITHOUT_TORCH) + textwrap.dedent(code)
    return run(command(code, *arguments), **options)


@contextlib.contextmanager
def running(arguments, **options):
    options = {"stdout": subprocess.PIPE, "stdin": subprocess.PIPE, "cwd": ROOT, **options}
    with subprocess.Popen(arguments, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
