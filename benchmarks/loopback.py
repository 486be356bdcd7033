"""By reference, between two processes. The clock runs from before `encode` until all has come."""

from __future__ import annotations

import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import tensorpost as tp
from benchmarks.harness import (
    US,
    Remote,
    extra_memory,
    gpt2,
    other_process,
    race,
    size_of,
    standings,
    table,
)


class Receiver:
    def __init__(self) -> None:
        self.model = gpt2()
        self.flat = np.ones(size_of(self.model), np.uint8)
        self.kept: Any = None

    def drop(self) -> None:
        self.kept = None

    def decode(self, message: bytes, url: str, in_place: bool) -> None:
        self.kept = tp.decode(message, source=url, into=self.model if in_place else None)

    def measure(self, *arguments: Any) -> float:
        return extra_memory(partial(self.decode, *arguments))

    def read(self, address: tuple[str, int], sizes: list[int], in_place: bool) -> None:
        self.kept = self.flat if in_place else np.empty(sum(sizes), np.uint8)
        views = np.split(self.kept[: sum(sizes)], np.cumsum(sizes)[:-1])
        sockets = [socket.create_connection(address) for _ in sizes]
        with ThreadPoolExecutor(len(sizes)) as pool:
            list(pool.map(_fill, sockets, views))

    def one_tensor(self, message: bytes, url: str, name: str) -> int:
        source, moved = tp.connect(url), []
        open_range = source.open
        source.open = lambda ref, start, stop: (
            moved.append(stop - start) or open_range(ref, start, stop)
        )
        tp.decode(message, source=source, lazy=True)[name].fetch()
        return sum(moved)

    def upload(self, url: str, examples: int) -> None:
        tp.connect(url).send({"weights": self.model, "examples": examples}, task_id="update")


def _fill(sock: socket.socket, array: np.ndarray) -> None:
    with sock:
        view = array.data
        while len(view):
            view = view[sock.recv_into(view, 0, socket.MSG_WAITALL) :]


def by_reference(
    server: tp.Server, receiver: Remote, weights: Any, in_place: bool, how: str = "decode"
) -> Any:
    return receiver(how, tp.encode(weights, provider=server, receivers=1), server.url, in_place)


def bare_sockets(host: str, receiver: Remote, data: np.ndarray, in_place: bool, count: int) -> None:
    """One flat buffer, with no framing and no checks."""
    shares = np.array_split(data, count)
    with socket.create_server((host, 0)) as listener:
        receiver.start("read", listener.getsockname(), [len(share) for share in shares], in_place)
        sockets = [listener.accept()[0] for _ in shares]
        threads = [
            threading.Thread(target=s.sendall, args=(p,))
            for s, p in zip(sockets, shares, strict=True)
        ]
        for thread in threads:
            thread.start()
        receiver.result()
    for thread, sock in zip(threads, sockets, strict=True):
        thread.join()
        sock.close()


def average(server: tp.Server, count: int) -> dict[str, Any]:
    updates = [server.receive("update", lazy=True, timeout=300) for _ in range(count)]
    total, mean = sum(update["examples"] for update in updates), {}
    for update in updates:
        for batch in tp.iter_fetch(update["weights"]):
            for (name,), tensor in batch.items():
                tensor *= update["examples"] / total
                mean[name] = mean[name].add_(tensor) if name in mean else tensor
            del batch, tensor
    return mean


def loopback() -> Iterator[str]:
    weights = gpt2()
    flat, size = np.ones(size_of(weights), np.uint8), size_of(weights) / 1e6
    with tp.serve(uploads=True) as server, other_process(Receiver) as receiver:
        ours, drop = partial(by_reference, server, receiver, weights), partial(receiver, "drop")
        memory = []
        for in_place, title in [
            (False, "GPT-2 into fresh memory"),
            (True, "GPT-2 `into=` a model"),
        ]:
            bare = partial(bare_sockets, "127.0.0.1", receiver, flat, in_place)
            runners = {
                US: partial(ours, in_place),
                "a bare socket": partial(bare, 1),
                "two bare sockets": partial(bare, 2),
            }
            yield standings(title, race(runners, 15, between=drop))
            drop()
            memory.append((f"{title}: receiver", ours(in_place, "measure")))
        memory.append(("sender", extra_memory(partial(ours, False))))

        def gather_and_average() -> Any:
            for examples in range(1, 9):
                receiver("upload", server.url, examples)
            return average(server, 8)

        memory.append(
            ("a server that takes 8 uploads and averages them", extra_memory(gather_and_average))
        )
        yield table(
            [f"peak memory, for a model of {size:.0f} MB", "extra"],
            [(n, f"{mb:,.0f} MB") for n, mb in memory],
        )
        message = tp.encode(weights, provider=server)
        moved = receiver("one_tensor", message, server.url, "h.5.mlp.c_fc.bias")
        yield table(
            ["message", "moved to fetch one bias of 12 kB"],
            [(f"{len(message) / 1e3:.1f} kB", f"{moved / 2**20:.1f} MiB")],
        )
