"""The first release runs beside this one, and each reads what the other writes."""

import os
import sys
from pathlib import Path

import pytest

from tests.support import either_release
from tests.support.processes import ROOT, run


@pytest.mark.filterwarnings("ignore")
def test_each_release_reads_what_the_other_writes(released, tmp_path):
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ours.mkdir()
    theirs.mkdir()
    either_release.write(ours)
    settings = {**released["env"], "PYTHONPATH": f"{released['cwd']}{os.pathsep}{ROOT}"}
    program = [sys.executable, "-m", either_release.__name__, ours, theirs]
    home, *read = run(program, cwd=released["cwd"], env=settings).splitlines()
    assert Path(home).samefile(released["cwd"])
    assert read == [*either_release.ways(ours), "stream"]
    either_release.read(theirs)
