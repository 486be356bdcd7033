import contextlib
import os
import sys

import pytest

from tests.support.processes import eventually, free_port, run, running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}


def test_four_gloo_ranks(tmp_path):
    program = [sys.executable, "-m", "tests.integrations.distributed_ranks"]
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(running([*program, str(rank), tmp_path / "store"], env=LOOPBACK))
            for rank in range(4)
        ]
        eventually(lambda: any(r.poll() for r in ranks) or all(r.poll() == 0 for r in ranks), 280)
        assert [rank.poll() for rank in ranks] == [0] * 4


@pytest.mark.slow
def test_the_torchrun_example():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    place = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--local-addr=127.0.0.1"]
    output = run([*torchrun, *place, "examples/torchrun_weight_sync.py"], env=LOOPBACK)
    assert "step 2: 2 workers are identical" in output
