"""Flower has an environment of its own, so all of it runs in other processes."""

import contextlib

import pytest
import torch

import tensorpost as tp
from tests.support.frameworks import FLOWER, flower_settings, running_family
from tests.support.processes import ROOT, accepts, eventually, free_port, run

HERE = ROOT / "tests/integrations"
VALUES = 256 * 257


@pytest.mark.slow
def test_a_superlink_and_two_supernodes_average_a_bfloat16_model(tmp_path):
    port, log = free_port(), tmp_path / "log"

    def settings(name, **more):
        return flower_settings(tmp_path / name) | {"RESULTS": str(tmp_path), **more}

    def start(name, program, port, *arguments, **more):
        command = [FLOWER / program, "--insecure", "--host=127.0.0.1", f"--port={port}", *arguments]
        stack.enter_context(running_family(command, log, env=settings(name, **more), cwd=tmp_path))

    with contextlib.ExitStack() as stack:
        start("link", "flower-superlink", port)
        eventually(lambda: accepts(port), 90)
        for site, bits in ((1, "0"), (2, "8")):
            node = [f"--superlink=127.0.0.1:{port}", f"--node-config=site={site}"]
            start(f"node-{site}", "flower-supernode", free_port(), *node, BITS=bits)
        (tmp_path / "user").mkdir()
        (tmp_path / "user/config.toml").write_text(
            f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        )
        command = [FLOWER / "flwr", "run", HERE / "flower_app", "here", "--stream"]
        said = run(command, env=settings("user"))
    assert (tmp_path / "server").exists(), said + log.read_text()

    server = tp.load(tmp_path / "server")
    assert len(server["losses"]) == 2 and server["losses"][1] < server["losses"][0]
    averages = [tp.load(tmp_path / "site-2-1")["received"], server["model"]]
    for number, average in enumerate(averages, 1):
        sent = [tp.load(tmp_path / f"site-{number}-{site}")["sent"] for site in (1, 2)]
        for name, tensor in average.items():
            exact = (sent[0][name].float() + sent[1][name].float()) / 2
            torch.testing.assert_close(tensor, exact, rtol=0, atol=exact.abs().max() / 100)
        down, up = tp.load(tmp_path / f"sizes-{number}-1")
        _, quantized = tp.load(tmp_path / f"sizes-{number}-2")
        assert round(down / VALUES) == round(up / VALUES) == 2 and round(quantized / VALUES) == 1


def test_the_mod_and_the_wrapper_in_one_process(tmp_path):
    command = [FLOWER / "python", "-m", "pytest", "-pno:cacheprovider", HERE / "flower_cases.py"]
    assert "passed" in run(command, env=flower_settings(tmp_path))
