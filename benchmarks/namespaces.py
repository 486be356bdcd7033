"""Rows that run in network namespaces of their own. They need Linux and root."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tensorpost as tp
from benchmarks.harness import US, gpt2, other_process, race, size_of, standings
from benchmarks.loopback import Receiver, bare_sockets, by_reference

_CLONE_NEWNET = 0x40000000
_NEAR, _FAR = "10.99.0.1", "10.99.0.2"


def _shell(command: str) -> None:
    subprocess.run(command, shell=True, check=True)


def _isolate() -> None:
    """Move this thread, and all that it starts, to a new namespace that has only loopback."""
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        raise PermissionError("a network namespace needs root")
    _shell("ip link set lo up")


class _Isolated:
    def __init__(self, rows: Callable[[Any], Iterator[str]]) -> None:
        multiprocessing.current_process().daemon = False  # it starts a receiver of its own
        weights = gpt2()
        os.environ["HF_HUB_OFFLINE"] = "1"  # for the receiver
        _isolate()
        self.rows = lambda: list(rows(weights))


def _isolated(rows: Callable[[Any], Iterator[str]]) -> Iterator[str]:
    with other_process(_Isolated, rows) as process:
        yield from process("rows")


class _FarReceiver(Receiver):
    def __init__(self) -> None:
        super().__init__()
        _isolate()

    def pid(self) -> int:
        return os.getpid()

    def plug_in(self) -> float:
        _shell(f"ip addr add {_FAR}/24 dev far && ip link set far up")
        times = []
        for _ in range(5):
            with socket.socket() as probe:
                began = time.perf_counter()
                probe.connect_ex((_NEAR, 1))
                times.append(time.perf_counter() - began)
        return statistics.median(times)


@contextlib.contextmanager
def _daemon(*command: str) -> Iterator[None]:
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        time.sleep(1)
        try:
            yield
        finally:
            process.kill()


def _distant_rows(weights: dict[str, Any]) -> Iterator[str]:
    weights = {name: tensor for name, tensor in weights.items() if ".mlp." in name}
    flat = np.ones(size_of(weights), np.uint8)
    with (
        tempfile.TemporaryDirectory() as folder,
        other_process(_FarReceiver) as receiver,
        _daemon("vde_switch", "--hub", "--tap", "near", "--sock", f"{folder}/hub"),
        _daemon("wirefilter", "-v", f"{folder}/hub:tap://far", "-d", "25"),
    ):
        _shell(f"ip addr add {_NEAR}/24 dev near && ip link set near up")
        _shell(f"ip link set far netns {receiver('pid')}")
        round_trip = receiver("plug_in")
        with tp.serve(_NEAR, insecure=True) as server:
            bare = partial(bare_sockets, _NEAR, receiver, flat, False)
            runners = {US: partial(by_reference, server, receiver, weights, False)}
            runners |= {"a bare socket": partial(bare, 1), "8 bare sockets": partial(bare, 8)}
            title = f"{len(flat) / 1e6:.0f} MB at a round trip of {round_trip * 1e3:.0f} ms"
            yield standings(title, race(runners, 5, between=partial(receiver, "drop")))


def _cell(name: str) -> Any:
    from nvflare.fuel.f3.cellnet.cell import Cell

    cell = Cell(name, "tcp://localhost:8002", secure=False, credentials={})
    cell.start()
    return cell


class _NvflareReceiver(Receiver):
    def join(self) -> None:
        self.cell = _cell("site")
        while not self.cell.is_cell_connected("server"):
            time.sleep(0.1)

    def download(self, ref: str) -> None:
        from nvflare.app_opt.pt.tensor_downloader import download_tensors

        error, self.kept = download_tensors("server", ref, 60.0, self.cell)
        assert not error and self.kept.keys() == self.model.keys(), error


def _nvflare_rows(weights: dict[str, Any]) -> Iterator[str]:
    from nvflare.app_opt.pt.tensor_downloader import add_tensors
    from nvflare.fuel.f3.streaming.obj_downloader import ObjectDownloader

    cell = _cell("server")
    with tp.serve() as server, other_process(_NvflareReceiver) as receiver:
        receiver("join")
        runners = {
            US: partial(by_reference, server, receiver, weights, False),
            "NVFlare's download": lambda: receiver(
                "download", add_tensors(ObjectDownloader(cell, 60.0, 1), weights)
            ),
        }
        yield standings("GPT-2 on loopback", race(runners, 5, between=partial(receiver, "drop")))


def distance() -> Iterator[str]:
    """Needs Debian's vde-switch and vde-wirefilter."""
    return _isolated(_distant_rows)


def nvflare() -> Iterator[str]:
    """NVFlare listens on every interface, so it gets a namespace that has none."""
    return _isolated(_nvflare_rows)
