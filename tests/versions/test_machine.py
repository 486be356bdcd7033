"""Every pull that returns equals a version that one run published, and every topic heals.

`TENSORPOST_SEEDS=100` tries more histories.
"""

import collections
import os

import pytest

import tensorpost as tp
from tests.support.services import s3_server
from tests.versions.machine import Machine

SEEDS = int(os.environ.get("TENSORPOST_SEEDS", 0))


def drive(open_place, seeds, steps):
    counts = collections.Counter()
    for seed in range(SEEDS or seeds):
        key = bytes(16) if seed % 4 == 2 else None
        counts += Machine(seed, open_place, named=seed % 2 == 0, key=key).run(steps)
    print(dict(counts))
    assert min(counts[name] for name in ("pulls", "publishes", "races", "harms")) >= 5, counts
    assert counts["Killed"] and counts["failed pulls"], counts


def test_on_a_folder(tmp_path):
    drive(lambda: tp.Store(tmp_path), 3, 75)


def test_on_our_server(server):
    drive(lambda: tp.connect(server.url), 2, 50)


@pytest.mark.slow
def test_on_s3(tmp_path):
    with s3_server(tmp_path) as options:
        drive(lambda: tp.Store("s3://bucket/run", storage_options=options), 2, 50)
