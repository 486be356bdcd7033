"""One message on its way in: from its entries to arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.body import Body
from tensorpost.buffers.buffer import buffer_of
from tensorpost.buffers.memory import address_of, unfilled
from tensorpost.buffers.threads import map_threads
from tensorpost.codecs.libraries import copy_array, library
from tensorpost.errors import (
    CorruptError,
    DecodeError,
    EncodeError,
    LimitError,
    restate,
    show_error,
    show_path,
)
from tensorpost.objects.targets import Base, Task, plan
from tensorpost.registry.binding import Binding
from tensorpost.transfer.chunks import DamagedChunkError, Job, Spare, Target
from tensorpost.transfer.download import Controls, download
from tensorpost.transfer.source import FrameSource, LocalSource, Source
from tensorpost.wire.encodings import BLOCK_SIZE, C_ORDER, word_width
from tensorpost.wire.message import Message
from tensorpost.wire.outline import EntryNode, Outline
from tensorpost.wire.specs import ARRAY_KINDS, ArraySpec, Order, make_spec
from tensorpost.wire.table import Entry

_SHOWN = 8


def stored_order(entry: Entry) -> Order:
    return None if entry.encoding and entry.encoding.name == C_ORDER else entry.spec.order


class Arrival:
    __slots__ = (
        "_outline",
        "arrays",
        "attached",
        "bases",
        "device",
        "entries",
        "message",
        "resolved",
        "source",
        "spares",
    )

    def __init__(self, message: Message, arrays: str | None = None, device: Any = None) -> None:
        self.message = message
        self.entries = message.table.entries
        self.resolved: Sequence[Any] = ()  # what `resolve_types` found, once it has run
        self.arrays, self.device = arrays, device
        attached = message.attached
        self.attached: Any = FrameSource(attached) if isinstance(attached, Body) else attached
        self.source: Any = None  # set if the message has references
        self.bases: dict[int, Base] = {}
        self.spares: list[Spare] | None = None
        self._outline: Outline | None = None

    def outline(self) -> Outline:
        if self._outline is None:
            # A key's type is part of a path, and into= and base= know it by its name here.
            types = [
                (found.name, wire[1]) if type(found) is Binding else wire
                for wire, found in zip_longest(self.message.table.types, self.resolved)
            ]
            self._outline = Outline(self.message.tree, types, len(self.entries))
        return self._outline

    def where(self, index: int) -> str:
        return self.outline().where(lambda node: type(node) is EntryNode and node.index == index)

    def spec(self, index: int) -> ArraySpec:
        """The entry's spec once `arrays=` is applied."""
        spec = self.entries[index].spec
        if self.arrays in (None, spec.kind) or spec.kind not in ARRAY_KINDS:
            return spec
        return make_spec(self.arrays or spec.kind, spec.dtype, spec.shape, spec.order)

    def fetch(self, indices: Sequence[int], controls: Controls) -> dict[int, Any]:
        """New values for these entries."""
        values: dict[int, Any] = {}
        if self.message.mapped is not None:
            values = {i: array for i in indices if (array := self._mapped(i)) is not None}
            indices = [index for index in indices if index not in values]
        if self.arrays is None:
            entries = self.entries
            windows = {index: self.allocate(index, entries[index].spec) for index in indices}
        else:
            windows = {index: self.allocate(index, self.spec(index)) for index in indices}
        self.fill(windows, controls)
        for index, window in windows.items():
            values[index] = window.value
        return values

    def _mapped(self, index: int) -> Any:
        """None unless the entry's bytes are the array as it should lie in memory."""
        entry, spec = self.entries[index], self.spec(index)
        if entry.encoding or spec.order or not entry.size or spec.kind not in ARRAY_KINDS:
            return None
        assert self.message.mapped is not None
        memory = self.message.mapped[entry.body][entry.offset : entry.offset + entry.size]
        if address_of(memory) % word_width(spec):
            return None
        try:
            return library(spec.kind).adopt(spec, memory)
        except DecodeError:
            return None  # allocating it fails too, and says where

    def fetch_rows(self, index: int, first: int, last: int, controls: Controls) -> Any:
        spec, order = self.spec(index), stored_order(self.entries[index])
        rows = make_spec(spec.kind, spec.dtype, (last - first, *spec.shape[1:]), spec.order)
        if order is None or order[0] == 0 or first == last:
            window = self.allocate(index, rows)
            row = spec.nbytes // spec.shape[0] if spec.nbytes else 0
            self.fill({index: window}, controls, (first * row, last * row))
            return window.value
        # Every chunk holds a bit of every row.
        whole, result = self.fetch([index], controls)[index], self.allocate(index, rows).value
        copy_array(library(spec.kind).leaf(whole[first:last]), library(spec.kind).leaf(result))
        return result

    def allocate(self, index: int, spec: ArraySpec) -> ByteWriter:
        try:
            if spec.kind not in ARRAY_KINDS:
                value, memory = unfilled(
                    bytearray if spec.kind == "bytearray" else bytes, spec.nbytes
                )
                return ByteWriter(buffer_of(value) if spec.kind == "buffer" else value, memory)
            window = library(spec.kind).allocate(spec, self.device)
            if spec.order is not None and stored_order(self.entries[index]) is None:
                return library(spec.kind).window(window.value, None)
            return window
        except DecodeError as error:
            raise restate(error, f"cannot decode {self.where(index)}: {error}") from error.__cause__
        except (MemoryError, RuntimeError, ValueError, OverflowError) as error:
            raise LimitError(
                f"cannot allocate {self.where(index)}, a {spec} of {spec.nbytes:,} bytes "
                f"({show_error(error)}); receive it in parts with lazy=True, or with into="
            ) from error

    def fill(
        self,
        windows: Mapping[int, ByteWriter],
        controls: Controls,
        span: tuple[int, int] | None = None,
    ) -> None:
        """Download each entry, or the `span` of its bytes, into its window."""
        entries = self.entries
        bodies = self.message.table.bodies
        targets: dict[int, list[Target]] = defaultdict(list)
        chores: list[Task] = []
        staged = []
        for index, window in windows.items():
            entry = entries[index]
            if entry.encoding is None and window.memory is not None and span is None:
                if entry.size:
                    targets[entry.body].append((entry.offset, entry.offset + entry.size, window))
            else:
                start, stop = span or (0, entry.spec.nbytes)
                more_targets, more_chores = plan(entry, self.bases.get(index), window, start, stop)
                targets[entry.body] += more_targets
                chores += more_chores
                staged.append(window)
        jobs = []
        for position, wanted in targets.items():
            if wanted:
                body, spare = bodies[position], self.spares[position] if self.spares else None
                origin = self.attached if body.ref is None else self.source
                jobs.append(Job(body, origin, wanted, spare))
        try:
            download(jobs, controls)
            if chores:
                map_threads(lambda chore: chore(), chores, len(chores) * BLOCK_SIZE)
        except DamagedChunkError as error:
            raise CorruptError(self._damage_report(error)) from None
        except EncodeError as error:
            raise DecodeError(f"base= can no longer be read: {error}") from error
        finally:
            for window in staged:
                window.finish()

    def damaged_paths(self, damage: Iterable[DamagedChunkError]) -> list[str]:
        """The arrays that have bytes in these chunks."""
        bodies = self.message.table.bodies
        chunks = {(id(error.body), error.start // error.body.chunk_size) for error in damage}

        def is_hit(entry: Entry) -> bool:
            body = bodies[entry.body]
            last = (entry.offset + entry.size - 1) // body.chunk_size
            spanned = range(entry.offset // body.chunk_size, last + 1) if entry.size else ()
            return any((id(body), chunk) in chunks for chunk in spanned)

        hit = {index for index, entry in enumerate(self.entries) if is_hit(entry)}
        return [show_path(path) for path, node in self.outline().entries() if node.index in hit]

    def _damage_report(self, error: DamagedChunkError) -> str:
        paths = self.damaged_paths([error])
        more = f" or one of {len(paths) - _SHOWN} more" if len(paths) > _SHOWN else ""
        where = f"the data of {' or '.join(paths[:_SHOWN]) or 'an array'}{more}"
        origin, usual = (self.source, Source) if error.body.ref else (self.attached, LocalSource)
        advice = getattr(origin, "damage_advice", usual.damage_advice)
        return f"{where} does not match its digest: {advice}"
