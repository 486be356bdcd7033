import contextlib
import os
import sys

import pytest

from tests.support.processes import command, eventually, free_port, run, running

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


def test_a_gloo_rank_of_the_first_release_works_with_ours(released, tmp_path):
    code = """
        import sys, torch, torch.distributed as dist
        from tensorpost.integrations.distributed import broadcast
        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        for source in range(2):
            assert (broadcast(torch.full((99_999,), rank), source) == source).all()
        dist.destroy_process_group()
    """
    old = {**released, "env": {**released["env"], "GLOO_SOCKET_IFNAME": "lo"}}
    with running(command(code, 0, tmp_path / "store"), **old) as other:
        run(command(code, 1, tmp_path / "store"), env=LOOPBACK)
        assert other.wait(60) == 0
