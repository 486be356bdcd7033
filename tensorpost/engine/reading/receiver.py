"""New arrays for a message's entries, of the kind and on the device that the receiver wants."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any, Final

from tensorpost.arrays.backend import ArrayBackend
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.libraries import backend_for
from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.body import Body
from tensorpost.buffers.buffer import buffer_of
from tensorpost.buffers.cursor import new_bytes
from tensorpost.buffers.memory import HUGE_PAGE, Bytes, address_of, unfilled
from tensorpost.engine.options import DecodeConfig
from tensorpost.engine.pairing import LiveArray
from tensorpost.engine.reading.blocks import Base
from tensorpost.engine.reading.direct import AtAddress, Read
from tensorpost.engine.reading.plan import (
    ReadPlan,
    Spares,
    origin_of,
    reads_into,
    run,
    where_is,
)
from tensorpost.engine.reading.tiling import cover
from tensorpost.engine.reading.views import parted
from tensorpost.errors import (
    DecodeError,
    LimitError,
    TensorpostError,
    restate,
    show_error,
)
from tensorpost.transfer.download import QUIET, Controls
from tensorpost.wire.boxes import Box, show_box, size_of
from tensorpost.wire.encodings import word_width
from tensorpost.wire.message import Message
from tensorpost.wire.nodes import ArrayNode
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec, make_spec
from tensorpost.wire.table import BodyInfo, Entry

_BUILT_IN: dict[str, ArrayBackend[Any]] = {}  # these two are the same in every registry


class Receiver:
    """What kind of array each entry becomes under a config, and on which device."""

    __slots__ = (
        "arrays",
        "config",
        "controls",
        "copies",
        "registry",
        "wants_all_as_sent",
    )

    def __init__(self, config: DecodeConfig) -> None:
        self.config: Final = config
        self.registry: Final = config.registry
        self.arrays: Final = config.arrays
        self.controls: Final = config.controls
        self.copies: Final = config.copy
        self.wants_all_as_sent: Final = not config.lazy and (
            config.into is config.select is config.rename is None
        )

    def spec(self, sent: ArraySpec) -> ArraySpec:
        """Return an entry's spec once `arrays=` is applied."""
        if self.arrays is None or self.arrays == sent.kind or not sent.is_array:
            return sent
        return make_spec(self.arrays, sent.dtype, sent.shape, sent.order)

    def backend(self, spec: ArraySpec) -> ArrayBackend[Any]:
        backend = _BUILT_IN.get(spec.kind)
        if backend is None:
            backend = backend_for(spec.kind, self.registry)
            if spec.kind in ("numpy", "torch"):
                _BUILT_IN[spec.kind] = backend
        return backend

    def device(self, kind: str) -> object:
        return self.config.device if kind == (self.arrays or "torch") else None


class _Discard(ByteWriter):
    """The destination of bytes that are viewed where they lie, and so need only be verified."""

    __slots__ = ()

    def write(self, offset: int, data: Bytes) -> None:
        pass

    def takes_any_bytes(self) -> bool:
        return True


class NewArrays:
    """Makes arrays and the plan that fills them. After `run`, it gives their values.

    One array with one set of flags and one alias is one object, however often it is named. Reads
    for other destinations may be added to `plan`, so that one download serves all.
    """

    __slots__ = (
        "_backend",
        "_gathering",
        "_last_spec",
        "_made",
        "_mapped",
        "_mentions",
        "_receiver",
        "_values",
        "_views",
        "plan",
    )

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self.plan: ReadPlan = []
        self._values: dict[Hashable, object] = {}
        self._last_spec: ArraySpec | None = None  # like arrays tend to come in a row
        self._backend: ArrayBackend[Any] | None = None  # for `_last_spec`, if it is for the host
        # Few values need these, so each is made when it is first used.
        self._made: list[tuple[Hashable, Message, Entry, ArraySpec, object]] | None = None
        self._views: dict[Entry, Message] | None = None
        self._gathering: ReadPlan | None = None
        self._mentions: dict[tuple[Hashable, int, int], object] | None = None
        self._mapped: dict[BodyInfo, memoryview | None] | None = None

    def add_all(self, message: Message) -> None:
        """Add every entry of a message."""
        for entry in message.table.entries:
            self.add_entry(message, entry)

    def add_entry(self, message: Message, entry: Entry) -> None:
        """Add one whole entry."""
        if entry.view is not None:
            self._views = self._views or {}
            self._views[entry] = message  # it waits, since its parent may still be added
            return
        spec = self._receiver.spec(entry.spec)
        array = None if self._receiver.copies else self._view(message, entry, spec)
        if array is None:
            self._add_new(message, entry, spec)
        else:
            self._remember(entry, message, entry, spec, array)

    def _add_new(self, message: Message, entry: Entry, spec: ArraySpec) -> None:
        writer = self._on_host(spec) if entry.encoding is None else None
        if writer is None:
            writer = self._allocate(message, entry, spec)
        destination: Leaf | ByteWriter = writer
        if spec.order is not None and entry.stored_order() is None:
            destination = self._receiver.backend(spec)._holder(writer.value)
        self.plan.append(Read(message, entry, None, destination))
        self._remember(entry, message, entry, spec, writer.value)

    def _on_host(self, spec: ArraySpec) -> ByteWriter | None:
        """Make an array that is filled by its address, if it can be. That is the cheapest way."""
        if spec.kind == "bytes" and 0 < spec.nbytes < HUGE_PAGE:
            array, address = new_bytes(spec.nbytes)
            return AtAddress(array, address)
        try:
            if spec is not self._last_spec:
                self._last_spec, self._backend = spec, None
                is_plain = spec.is_array and 0 < spec.nbytes < HUGE_PAGE
                if is_plain and self._receiver.device(spec.kind) is None:
                    self._backend = self._receiver.backend(spec)
            if self._backend is None:
                return None
            array, address = self._backend._empty(spec)
        except Exception:
            return None  # `_allocate` fails too, and says where
        return AtAddress(array, address) if address else None

    def add(self, node: ArrayNode, box: Box | None = None) -> None:
        """Add all of an array, or only this box of it."""
        if node.key in self._values:
            return
        if box is None and node.entry is not None:
            self.add_entry(node.message, node.entry)
            return
        first = node.pieces[0]
        if box is None and node.key is first.entry:
            self.add_entry(first.message, first.entry)
            return
        box = node.box if box is None else box
        parts, gaps = cover(node, box)
        if gaps:
            raise DecodeError(
                f"cannot decode {where_is(first.message, first.entry)}: no shard holds its "
                f"elements {show_box(gaps[0])}; pass the messages of all ranks"
            )
        spec = self._receiver.spec(node.spec)
        spec = make_spec(spec.kind, spec.dtype, size_of(box), spec.order)
        array = self._allocate(first.message, first.entry, spec).value
        target = LiveArray(array, self._receiver.backend(spec)._holder(array), node.shape, box)
        self.plan += reads_into(parts, target)
        self._remember(node.key, first.message, first.entry, spec, array)

    def settle(self) -> None:
        """Complete the plan, once all is added. It then reads no view, only their parents."""
        if self._views is not None:
            self._add_views(self._views)
            self._views = None
        for read in self.plan:
            if read.entry.view is not None:
                self._part_views()
                break

    def _add_views(self, views: dict[Entry, Message]) -> None:
        for entry, message in views.items():
            assert entry.view is not None
            spec, array = self._receiver.spec(entry.spec), None
            parent = self._values.get(message.table.entries[entry.view.parent])
            if parent is not None:
                with contextlib.suppress(DecodeError):  # `_allocate` fails too, and says where
                    array = self._receiver.backend(spec)._view(parent, spec, entry.view)
            if array is None:
                self._add_new(message, entry, spec)
            else:
                self._remember(entry, message, entry, spec, array)

    def _part_views(self) -> None:
        parents, self._gathering = parted([r for r in self.plan if r.entry.view is not None])
        self.plan = [r for r in self.plan if r.entry.view is None] + parents

    def run(
        self,
        controls: Controls,
        bases: Mapping[Entry, Base] | None = None,
        spares: Spares | None = None,
    ) -> None:
        """Carry out the plan, and finish the arrays."""
        self.settle()  # a caller that needs the final reads has done so already
        run(self.plan, controls, bases, spares, self._mapped)
        self.finish()

    def finish(self) -> None:
        """Make the arrays ready for use, once the plan's reads have been carried out."""
        self.plan = []
        if self._gathering is not None:
            run(self._gathering, QUIET)
            self._gathering = None
        while self._made:  # a backend may copy, so each array is let go before the next
            key, message, entry, spec, array = self._made.pop()
            try:
                backend = self._receiver.backend(spec)
                self._values[key] = backend._finish(array, self._receiver.device(spec.kind))
            except Exception as error:
                raise DecodeError(
                    f"cannot decode {where_is(message, entry)}: {show_error(error)}"
                ) from error

    def get(self, key: Hashable, sent: ArraySpec, flags: int, alias: int = 0) -> object:
        """Return the object for one mention of an array."""
        if flags and sent.is_array and self._receiver.arrays not in (None, sent.kind):
            flags = 0
        if not (flags or alias):
            return self._values[key]
        if self._mentions is None:
            self._mentions = {}
        if (key, flags, alias) not in self._mentions:
            try:
                backend = self._receiver.backend(self._receiver.spec(sent))
                mention = backend._mentioned(self._values[key], flags, alias)
            except Exception:
                raise malformed("an array has flags that its kind or its dtype lacks") from None
            self._mentions[key, flags, alias] = mention
        return self._mentions[key, flags, alias]

    def value(self, node: ArrayNode) -> object:
        return self.get(node.key, node.spec, node.flags, node.alias)

    def leaf(self, node: ArrayNode) -> Leaf:
        """Return the array again, to be sent on."""
        return self._receiver.backend(self._receiver.spec(node.spec))._leaf(self._values[node.key])

    def leaf_of(self, read: Read) -> Leaf | None:
        """Return the array that a read fills, or None if it fills a run of bytes."""
        destination, spec = read.destination, self._receiver.spec(read.entry.spec)
        if isinstance(destination, Leaf):
            return destination
        return self._receiver.backend(spec)._holder(destination.value) if spec.is_array else None

    def _remember(
        self, key: Hashable, message: Message, entry: Entry, spec: ArraySpec, array: object
    ) -> None:
        self._values[key] = array
        if spec.is_array and spec.kind != "numpy" and spec.kind != "torch":  # those are complete
            self._made = self._made or []
            self._made.append((key, message, entry, spec, array))

    def _allocate(self, message: Message, entry: Entry, spec: ArraySpec) -> ByteWriter:
        try:
            if spec.is_array:
                return self._receiver.backend(spec)._allocate(
                    spec, self._receiver.device(spec.kind)
                )
            if spec.kind == "bytearray":
                return ByteWriter(*unfilled(bytearray, spec.nbytes))
            value, memory = unfilled(bytes, spec.nbytes)
            return ByteWriter(buffer_of(value) if spec.kind == "buffer" else value, memory)
        except DecodeError as error:
            text = f"cannot decode {where_is(message, entry)}: {error}"
            raise restate(error, text) from error.__cause__
        except (MemoryError, RuntimeError, ValueError, OverflowError) as error:
            raise LimitError(
                f"cannot allocate {where_is(message, entry)}, a {spec} of {spec.nbytes:,} bytes "
                f"({show_error(error)}); receive it in parts with lazy=True, or with into="
            ) from error

    def _view(self, message: Message, entry: Entry, spec: ArraySpec) -> object:
        """Return None unless the entry's bytes can serve as the array where they lie."""
        if entry.encoding is not None or not entry.size or not spec.is_array:
            return None
        memory = self._memory_of(message, entry)
        if memory is None or address_of(memory) % word_width(spec):
            return None
        try:
            array = self._receiver.backend(spec)._adopt(
                spec, memory, self._receiver.device(spec.kind)
            )
        except TensorpostError:
            return None  # allocating it fails too, and says where
        origin = origin_of(message, message.table.bodies[entry.body])
        if array is not None and not getattr(origin, "_skips_digests_of_views", False):
            self.plan.append(Read(message, entry, None, _Discard(None, None)))
        return array

    def _memory_of(self, message: Message, entry: Entry) -> memoryview | None:
        body, start, stop = (
            message.table.bodies[entry.body],
            entry.offset,
            entry.offset + entry.size,
        )
        if body.ref is None and isinstance(message.attached, Body):
            return message.attached.uncopied(start, stop)
        if self._mapped is None:
            self._mapped = {}
        if body not in self._mapped:
            origin = origin_of(message, body)
            view = getattr(origin, "view", lambda ref: None)
            memory = origin if isinstance(origin, memoryview) else view(body.ref or "")
            is_short = memory is None or len(memory) < body.size
            self._mapped[body] = None if memory is None or is_short else memory[: body.size]
        whole: memoryview | None = self._mapped[body]
        return None if whole is None else whole[start:stop]
