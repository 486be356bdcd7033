"""A page's Python blocks run as one program, and then its shell blocks, in an empty folder."""

import contextlib
import os
import re
import shlex
import shutil
import sys

import pytest

from tests.support.frameworks import FLOWER, flower_settings, needs_recent_torch
from tests.support.processes import ROOT, accepts, eventually, free_port, run, running
from tests.support.services import s3_server

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]}
RUN_THE_PAGES_TESTS = "\nfor name in [n for n in dir() if n.startswith('test_')]: globals()[name]()"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", PAGES[page].read_text("utf-8"), re.M | re.S)


def code(page, language):
    return "\n".join(text for kind, text in blocks(page) if kind == language)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code(page, "python")])
def test_the_examples_run(page, tmp_path, tmp_path_factory, certs):
    program, settings = code(page, "python"), {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    (tmp_path / "page.py").write_text(program + RUN_THE_PAGES_TESTS, "utf-8")
    for name in ("server", "ca"):
        shutil.copy(certs[name], tmp_path / f"{name}.pem")
    launcher = [sys.executable]
    if "fully_shard" in program:
        needs_recent_torch("FSDP2 on the CPU")
    if page == "flower.md":
        launcher, settings = [FLOWER / "python"], flower_settings(tmp_path)
    if "init_process_group" in program:
        launcher += ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with contextlib.ExitStack() as stack:
        if "s3://" in program:
            s3 = stack.enter_context(s3_server(tmp_path_factory.mktemp("s3")))
            settings |= {
                "S3_ENDPOINT": s3["endpoint_url"],
                "AWS_ACCESS_KEY_ID": s3["key"],
                "AWS_SECRET_ACCESS_KEY": s3["secret"],
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
        run([*launcher, "page.py"], cwd=tmp_path, env=settings)
        port = free_port()
        for line in filter(None, code(page, "sh").replace("8470", str(port)).splitlines()):
            command = [sys.executable, "-m", *shlex.split(line)]
            if line.startswith("tensorpost serve"):
                stack.enter_context(running(command, cwd=tmp_path))
                eventually(lambda: accepts(port))
            else:
                run(command, cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES)
def test_only_set_up_commands_go_unrun(page):
    assert {kind for kind, _ in blocks(page)} <= {"python", "sh", "console"}
    for line in filter(None, code(page, "console").splitlines()):
        assert line.startswith(("pip install ", "python run.py ", "python -m tests.fuzz "))


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    text = PAGES[page].read_text("utf-8")
    named = [ROOT / name for name in re.findall(r"`((?:examples|tests|benchmarks)/[\w./]+)`", text)]
    linked = [PAGES[page].parent / name for name in re.findall(r"\]\(([\w./-]+)[#)]", text)]
    assert [path for path in named + linked if not path.exists()] == []
