"""Ten times the usual work: time and memory should grow no faster than it."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

import tensorpost as tp
from benchmarks.harness import extra_memory, other_process, race, show_time, table


class Crowd:
    def __init__(self) -> None:
        tp.decode(tp.encode(torch.ones(1)))

    def decode(self, message: bytes, url: str, count: int) -> float:
        def all_at_once() -> Any:
            with ThreadPoolExecutor(count) as pool:
                return list(pool.map(lambda _: tp.decode(message, source=url), range(count)))

        return extra_memory(all_at_once)


def _row(title: str, run: Callable[[], Any], other_side: bool = True) -> list[str]:
    seconds, answers = statistics.median(race({"": run}, 3)[""]), []
    ours = extra_memory(lambda: answers.append(run()))
    return [
        title,
        show_time(seconds),
        f"{ours:,.0f} MB",
        f"{answers[0]:,.0f} MB" if other_side else "",
    ]


def scale() -> Iterator[str]:
    rows = []
    with tp.serve() as server, other_process(Crowd) as crowd:

        def send(value: Any, count: int = 1) -> Any:
            return crowd(
                "decode", tp.encode(value, provider=server, receivers=count), server.url, count
            )

        for count in (50, 500):
            value = [torch.ones(2_500_000) for _ in range(count)]
            rows.append(_row(f"{count / 100} GB by reference", partial(send, value)))
        for count in (8, 64):
            rows.append(
                _row(f"100 MB to {count} receivers at once", partial(send, value[:10], count))
            )
        del value
    for count in (10_000, 100_000):
        many = {f"layer.{n}": torch.rand(16, 16) for n in range(count)}
        rows.append(
            _row(
                f"{count:,} tensors to `bytes` and back",
                lambda m=many: tp.decode(tp.encode(m)),
                False,
            )
        )
    yield table(["work", "time", "sender's extra memory", "receivers'"], rows)
