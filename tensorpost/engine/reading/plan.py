"""A `ReadPlan` is a list of "this box of that entry goes there". Running it is one download.

Eager, lazy, sliced, in-place and resharded reads differ only in how their plan is made.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from tensorpost.arrays.casting import CastWriter
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.libraries import backend_for
from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.body import Body
from tensorpost.buffers.collector import pause, resume
from tensorpost.buffers.threads import map_threads, thread_count
from tensorpost.engine.pairing import LiveArray
from tensorpost.engine.reading.blocks import Base, Sink, Task, targets_for
from tensorpost.engine.reading.direct import Read, copy_at_once, targets_of
from tensorpost.errors import CorruptError, DecodeError, EncodeError, show_path
from tensorpost.registry.registry import default_registry
from tensorpost.transfer.chunks import DamagedChunkError, Job, Spare
from tensorpost.transfer.download import QUIET, Controls, download
from tensorpost.transfer.source import FrameSource, LocalSource, Source
from tensorpost.wire.boxes import Box, within
from tensorpost.wire.message import Message
from tensorpost.wire.nodes import Piece
from tensorpost.wire.outline import read_outline
from tensorpost.wire.paths import pieces
from tensorpost.wire.table import ON_DEVICE, BodyInfo, Entry

__all__ = [
    "Read",
    "ReadPlan",
    "Spares",
    "damaged_paths",
    "origin_of",
    "reads_into",
    "run",
    "where_is",
]

_SHOWN = 8
_SPARE_CHUNKS, _SPARE_BODIES = 2, 4


ReadPlan = list[Read]


def reads_into(parts: Iterable[tuple[Piece, Box]], target: LiveArray) -> Iterator[Read]:
    for piece, box in parts:
        destination = target.part(box)
        assert destination is not None
        inside = None if box == piece.box else within(box, piece.box)
        yield Read(piece.message, piece.entry, inside, destination)


class Spares:
    """The last few chunks that were read only in part, for the reads of their neighbours."""

    def __init__(self) -> None:
        self._recent: dict[BodyInfo, Spare] = {}

    def of(self, body: BodyInfo) -> Spare:
        """Return those of one body. The chunks of all but the latest bodies are dropped."""
        spare = self._recent.pop(body, None)
        recent = dict(list(self._recent.items())[1 - _SPARE_BODIES :])
        recent[body] = deque(maxlen=_SPARE_CHUNKS) if spare is None else spare
        self._recent = recent
        return recent[body]


def run(
    plan: ReadPlan,
    controls: Controls,
    bases: Mapping[Entry, Base] | None = None,
    spares: Spares | None = None,
    mapped: Mapping[BodyInfo, memoryview | None] | None = None,
) -> None:
    """Carry out every read, in one download. A body that is `mapped` is read from that memory."""
    have_addresses, tensors = True, []
    for read in plan:
        if not read.find_address():
            have_addresses = False
        elif isinstance(read.destination, Leaf):
            leaf = read.destination
            if leaf.spec.kind == "torch":
                tensors.append(leaf.value)
    if tensors:  # first, so that autograd also notices a read that fails halfway
        backend_for("torch", default_registry)._written(tensors)
    if not (have_addresses and controls is QUIET and _copied_at_once(plan)):
        _download(plan, controls, bases, spares, mapped)


def _copied_at_once(plan: ReadPlan) -> bool:
    """A message in memory needs no download, unless it is large: setting one up costs more."""
    if not plan:
        return True
    read = plan[0]
    message = read.message
    if type(message.attached) is not memoryview or len(message.table.bodies) != 1:
        return False
    for read in plan:
        if read.message is not message:
            return False
    body = message.table.bodies[0]
    return body.ref is None and copy_at_once(plan, body, message.attached)


def _repeated_entries(plan: ReadPlan) -> set[Entry]:
    seen, repeated = set(), set()
    for read in plan:
        if read.entry in seen:
            repeated.add(read.entry)
        seen.add(read.entry)
    return repeated


def _sort_out(
    plan: ReadPlan,
    jobs: dict[BodyInfo, Job],
    sinks: dict[Entry, tuple[Job, list[Sink]]],
    bases: Mapping[Entry, Base] | None,
    spares: Spares | None,
    mapped: Mapping[BodyInfo, memoryview | None] | None,
) -> None:
    """Give each read a target in its body's job if its bytes go straight there, or else a sink.

    A sink takes bytes that must be decoded, cast or scattered before they reach the destination.
    """
    by_address: dict[BodyInfo, ReadPlan] = {}
    repeated = _repeated_entries(plan)  # a job's targets must not overlap, so these share theirs
    for read in plan:
        entry = read.entry
        body = read.message.table.bodies[entry.body]
        job = jobs.get(body)
        if job is None:
            origin = (mapped and mapped.get(body)) or origin_of(read.message, body)
            job = jobs[body] = Job(body, origin, [], spares.of(body) if spares else None)
            by_address[body] = []
        is_plain = entry.encoding is None and body.algorithm != ON_DEVICE and entry not in repeated
        if is_plain and read.address:
            by_address[body].append(read)
        elif entry.spec.nbytes:
            base = bases.get(entry) if bases else None
            sinks.setdefault(entry, (job, []))[1].append(_sink(read, base))
    for body, reads in by_address.items():
        jobs[body].targets += targets_of(reads)


def _connect(
    sinks: dict[Entry, tuple[Job, list[Sink]]],
    bases: Mapping[Entry, Base] | None,
    tasks: list[Task],
) -> dict[Job, dict[Entry, list[Sink]]]:
    """Give the jobs the targets that feed these sinks, and add the work that follows to `tasks`.

    Return the sinks of the bodies that travel in device memory, which take no targets.
    """
    later = tasks if bases and _is_worth_postponing([e for e in sinks if e in bases]) else None
    on_device: dict[Job, dict[Entry, list[Sink]]] = {}
    for entry, (job, wanted) in sinks.items():
        if job.body.algorithm == ON_DEVICE:
            on_device.setdefault(job, {})[entry] = wanted
            continue
        targets, more = targets_for(
            entry, bases.get(entry) if bases else None, wanted, later, job.body.chunk_size
        )
        job.targets += targets
        tasks += more
    return on_device


def _download(
    plan: ReadPlan,
    controls: Controls,
    bases: Mapping[Entry, Base] | None,
    spares: Spares | None,
    mapped: Mapping[BodyInfo, memoryview | None] | None,
) -> None:
    jobs: dict[BodyInfo, Job] = {}
    sinks: dict[Entry, tuple[Job, list[Sink]]] = {}
    tasks: list[Task] = []
    is_paused = pause(len(plan))
    try:
        _sort_out(plan, jobs, sinks, bases, spares, mapped)
        on_device = _connect(sinks, bases, tasks)
    finally:
        resume(is_paused)
    try:
        on_host = [job for job in jobs.values() if job.targets]
        if on_device:
            from tensorpost.engine.reading.on_device import download_with_tensors  # it needs torch

            download_with_tensors(on_host, on_device, controls)
        else:
            download(on_host, controls)
        if tasks:
            nbytes = sum(entry.spec.nbytes for entry in sinks if entry.encoding)
            map_threads(partial(_unless_cancelled, controls), tasks, nbytes)
    except DamagedChunkError as error:
        raise CorruptError(_damage_report(plan, error)) from None
    except EncodeError as error:
        raise DecodeError(f"base= can no longer be read: {error}") from error
    finally:
        for _, wanted in sinks.values():
            for sink in wanted:
                sink.writer.finish()


def _is_worth_postponing(deltas: list[Entry]) -> bool:
    """A download gets threads by its own size, too few for a small delta of a large value.

    So such a delta is collected first, and then applied by as many threads as the value calls for.
    """
    stored, patched = sum(e.size for e in deltas), sum(e.spec.nbytes for e in deltas)
    return thread_count(stored) < thread_count(patched)


def _unless_cancelled(controls: Controls, task: Task) -> None:
    controls.check_cancel()
    task()


def origin_of(message: Message, body: BodyInfo) -> memoryview | Source:
    if body.ref is None:
        attached = message.attached
        return FrameSource(attached) if isinstance(attached, Body) else attached
    if message.source is None:
        raise no_source()
    if body.algorithm == ON_DEVICE and getattr(message.source, "tensor_device", None) is None:
        raise DecodeError(
            "the message's tensors were left in device memory; receive it through the transport "
            "that sent it, or encode it with another provider"
        )
    source: Source = message.source
    return source


def no_source() -> DecodeError:
    return DecodeError(
        "the message refers to arrays that were left with a provider; "
        "pass source=, such as the server's URL or the provider itself"
    )


def _sink(read: Read, base: Base | None) -> Sink:
    entry, destination = read.entry, read.destination
    if isinstance(destination, ByteWriter):
        return Sink(entry, read.box, destination, False)
    writer = destination.writer(entry.stored_order())
    if destination.spec.dtype not in (entry.spec.dtype, f"|V{entry.spec.itemsize}"):  # not opaque
        writer = CastWriter(entry.spec, destination.spec, writer)
    return Sink(entry, read.box, writer, base is not None and base.key == destination.key)


def where_is(message: Message, entry: Entry) -> str:
    found = (path for path, piece in pieces(read_outline(message)) if piece.entry is entry)
    return show_path(next(found, ()))


def damaged_paths(message: Message, damage: Iterable[DamagedChunkError]) -> list[str]:
    """Return the arrays that have bytes in these chunks."""
    chunks = {(error.body, error.start // error.body.chunk_size) for error in damage}

    def is_hit(entry: Entry) -> bool:
        body = message.table.bodies[entry.body]
        last = (entry.offset + entry.size - 1) // body.chunk_size
        spanned = range(entry.offset // body.chunk_size, last + 1) if entry.size else ()
        return any((body, chunk) in chunks for chunk in spanned)

    hit = set(filter(is_hit, message.table.entries))
    return [show_path(path) for path, piece in pieces(read_outline(message)) if piece.entry in hit]


def _damage_report(plan: ReadPlan, error: DamagedChunkError) -> str:
    message = next(read.message for read in plan if error.body in read.message.table.bodies)
    paths = damaged_paths(message, [error])
    more = f" or one of {len(paths) - _SHOWN} more" if len(paths) > _SHOWN else ""
    where = f"the data of {' or '.join(paths[:_SHOWN]) or 'an array'}{more}"
    usual = Source if error.body.ref else LocalSource
    advice = getattr(origin_of(message, error.body), "damage_advice", usual.damage_advice)
    return f"{where} does not match its digest: {advice}"
