"""The sweep: every built-in type, call and option beside its fastest peer, with the worst first.

Nothing here lists the types or the options. The types are those of the codecs' tests, which must
have a sample of each. The options are read from `EncodeOptions` and `DecodeOptions`, and each is
given the first of a few values that it accepts. So a new type or option joins by itself.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import io
import os
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

import tensorpost as tp
from benchmarks.harness import US, extra_memory, in_turns, race, show_time, table
from benchmarks.peers import ROUND_TRIPS
from tests.codecs.values import samples_by_type

Run = Callable[[], object]
State = dict[str, torch.Tensor]

SHOWN = 25  # rows of each table, unless TENSORPOST_ALL_ROWS is set
# By name, how many tensors a state dict has, and how many floats each holds.
SIZES = {
    "2 small tensors": (2, 64),
    "10,000 small tensors": (10_000, 256),
    "4 tensors of 1 MB": (4, 1 << 18),
    "16 tensors of 16 MB": (16, 1 << 22),
}
CANDIDATES = (
    *(True, False, 1 << 20, 8, torch.bfloat16, bytes(32), "numpy", "cpu", str.upper),
    *(threading.Event(), tp.Limits(max_bytes=1 << 40), tp.Registry()),
)


class Row(NamedTuple):
    """What is timed, and the peers against the fastest of which it is held."""

    name: str
    ours: Run
    peers: dict[str, Run]


def state_dict(count: int, length: int) -> State:
    return {f"layers.{n}.weight": torch.rand(length) for n in range(count)}


def _worst_first(title: str, rows: Iterator[Row]) -> Iterator[str]:
    found = []
    for row in rows:
        times = in_turns({US: row.ours, **row.peers}, 5)
        peer = min(row.peers, key=times.__getitem__)
        found.append((times[US] / times[peer], row.name, show_time(times[US]), peer))
    found.sort(reverse=True)
    shown = found if os.environ.get("TENSORPOST_ALL_ROWS") else found[:SHOWN]
    yield table([title, "our time", "against", "ratio"], [[*r, f"{x:.2f}"] for x, *r in shown])
    ratios = [ratio for ratio, *_ in found]
    counts = len(ratios), sum(r < 1 for r in ratios), sum(r > 2 for r in ratios)
    mean = f"{statistics.geometric_mean(ratios):.2f}"
    yield table(["rows", "that we win", "over 2", "geometric mean"], [[*counts, mean]])


def _copies(sample: object, count: int) -> list[object]:
    """Separate objects, since one object that repeats costs next to nothing."""
    message = tp.encode(sample)
    return [tp.decode(message) for _ in range(count)]


def _type_rows() -> Iterator[Row]:
    ours, theirs = ROUND_TRIPS[US], ROUND_TRIPS["pickle 5"]
    for name, sample in samples_by_type().items():
        try:
            theirs(sample)
        except Exception:  # pickle cannot carry it
            continue
        count = max(10, min(1000, 10**6 // len(tp.encode(sample))))
        for label, value in (
            (f"`{name}`", sample),
            (f"{count:,} `{name}`", _copies(sample, count)),
        ):
            yield Row(label, partial(ours, value), {"pickle 5": partial(theirs, value)})


def types() -> Iterator[str]:
    yield from _worst_first("a built-in type, to `bytes` and back", _type_rows())


def _through_a_stream(state: State) -> object:
    stream = io.BytesIO()
    tp.write(state, stream)
    stream.seek(0)
    return tp.read(stream)


async def _async_trip(state: State, repeat: int) -> None:
    for _ in range(repeat):
        await tp.decode_async(await tp.encode_async(state))


async def _blocking_trip(state: State, repeat: int) -> None:
    for _ in range(repeat):
        tp.decode(tp.encode(state))


def _message_rows(state: State, loop: asyncio.AbstractEventLoop) -> Iterator[Row]:
    message, trip = tp.encode(state), partial(ROUND_TRIPS[US], state)
    peers = {name: partial(ROUND_TRIPS[name], state) for name in ("pickle 5", "safetensors")}
    yield Row("`encode` and `decode`", trip, peers)
    yield Row("frames", lambda: tp.decode(tp.encode_frames(state)), {"our round trip": trip})
    yield Row("`write` and `read`", partial(_through_a_stream, state), {"our round trip": trip})
    repeat = 20 if len(message) < 10**4 else 1  # so that starting the loop does not count
    yield Row(
        f"the async calls, {repeat} times" if repeat > 1 else "the async calls",
        lambda: loop.run_until_complete(_async_trip(state, repeat)),
        {"our round trip": lambda: loop.run_until_complete(_blocking_trip(state, repeat))},
    )
    yield Row(
        "`inspect`", partial(tp.inspect, message), {"our `decode`": partial(tp.decode, message)}
    )
    yield Row("`digest`", partial(tp.digest, state), {"our `encode`": partial(tp.encode, state)})


def _file_rows(state: State, folder: Path) -> Iterator[Row]:
    ours, theirs, first = (
        folder / "ours.safetensors",
        folder / "theirs.safetensors",
        next(iter(state)),
    )
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    halves = {name: tensor.bfloat16() for name, tensor in state.items()}

    def their_save() -> None:
        safetensors.torch.save_file(state, theirs)
        with open(theirs, "rb+") as file:
            os.fsync(file.fileno())

    def their_load() -> State:  # the library maps the file, so its bytes must be touched
        return {
            name: mapped.clone() for name, mapped in safetensors.torch.load_file(theirs).items()
        }

    def their_copy(into: State) -> None:
        for name, tensor in safetensors.torch.load_file(theirs).items():
            into[name].copy_(tensor)

    def their_one() -> object:
        with safetensors.safe_open(theirs, "pt") as file:
            return file.get_tensor(first).clone()

    tp.save(state, ours)
    their_save()
    torch.save(state, pickled := folder / "state.pt")
    copying, one = "safetensors and `copy_`", {"`safe_open`": their_one}
    yield Row("`save`", partial(tp.save, state, ours), {"safetensors and fsync": their_save})
    yield Row("`load`", partial(tp.load, ours), {"safetensors and `clone`": their_load})
    yield Row(
        "`load` of their file", partial(tp.load, theirs), {"safetensors and `clone`": their_load}
    )
    yield Row(
        "`load` of a `.pt`",
        partial(tp.load, pickled),
        {"`torch.load`": partial(torch.load, pickled)},
    )
    yield Row(
        "`load(into=)`", partial(tp.load, ours, into=target), {copying: partial(their_copy, target)}
    )
    cast = partial(tp.load, ours, into=halves, cast=True)
    yield Row("`load(into=, cast=True)`", cast, {copying: partial(their_copy, halves)})
    yield Row("`load(select=)` of one tensor", partial(tp.load, ours, select=first), one)
    yield Row("`Lazy.fetch` of one tensor", lambda: tp.load(ours, lazy=True)[first].fetch(), one)


def _accepted(
    call: Callable[..., object], name: str, default: object, given: dict[str, Any]
) -> Run:
    """The call, with the first value that this option takes and that is not its default."""
    for settings in [given[name]] if name in given else ({name: value} for value in CANDIDATES):
        with contextlib.suppress(tp.TensorpostError):
            if settings.get(name) is not default:
                call(**settings)
                return partial(call, **settings)
    raise LookupError(f"the sweep has no value for {name}=; add one to CANDIDATES")


def _option_rows(state: State) -> Iterator[Row]:
    earlier = {name: tensor.clone() for name, tensor in state.items()}
    for tensor in earlier.values():
        tensor[::50] += 1
    provider, key, message = tp.MemoryProvider(), bytes(32), tp.encode(state)
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}

    def encode(**options: Any) -> None:
        sent = tp.encode(state, **options)
        if "provider" in options:
            provider.release(sent)

    def decode(data: bytes = message, **options: Any) -> object:
        return tp.decode(data, **options)

    # The options whose values depend on the input, or that need another option beside them.
    referenced = tp.encode(state, provider=provider, inline_limit=0)
    sending = {
        "base": {"base": earlier},
        "provider": {"provider": provider},
        "receivers": {"provider": provider, "receivers": 2},
    }
    receiving = {
        "base": {"data": tp.encode(state, base=earlier), "base": earlier},
        "key": {"data": tp.encode(state, key=key), "key": key},
        "source": {"data": referenced, "source": provider},
        "into": {"into": target},
        "progress": {"progress": lambda done, total: None},
        "timeout": {"timeout": 60},
        "select": {"select": next(iter(state))},
    }
    for public, call, given in ((tp.encode, encode, sending), (tp.decode, decode, receiving)):
        for name, option in inspect.signature(public).parameters.items():
            if option.kind is option.KEYWORD_ONLY:
                run = _accepted(call, name, option.default, given)
                yield Row(f"`{public.__name__}({name}=)`", run, {f"our `{public.__name__}`": call})


def call_rows(state: State) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(asyncio.new_event_loop()) as loop,
    ):
        yield from _message_rows(state, loop)
        yield from _file_rows(state, Path(folder))
        yield from _option_rows(state)


def calls() -> Iterator[str]:
    rows = (
        row._replace(name=f"{row.name}, {size}")
        for size, shape in SIZES.items()
        for row in call_rows(state_dict(*shape))
    )
    yield from _worst_first("a call or an option", rows)


def growth() -> Iterator[str]:
    """Each call and option at ten times the count of tensors, and at ten times their size."""
    found = []
    for label, few, many in (
        ("count", (1000, 256), (10_000, 256)),
        ("size", (8, 400_000), (8, 4 * 10**6)),
    ):
        small, large = state_dict(*few), state_dict(*many)
        for before, after in zip(call_rows(small), call_rows(large), strict=True):
            # The best runs, since fresh memory or a full collection can slow any one many times.
            runs = race({"before": before.ours, "after": after.ours}, 3)
            times = {name: min(seconds) for name, seconds in runs.items()}
            memory = [f"{extra_memory(row.ours):,.0f} MB" for row in (before, after)]
            found.append((times["after"] / times["before"], after.name, label, *memory))
    found.sort(reverse=True)
    header = ["a call or an option", "ten times the", "memory before", "after", "time grows by"]
    yield table(header, [[*row, f"{ratio:.1f}"] for ratio, *row in found[:8]])
