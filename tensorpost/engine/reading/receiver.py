"""New arrays for a message's entries, of the kind and on the device that the receiver wants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Final

from tensorpost.arrays.backend import ArrayBackend
from tensorpost.arrays.leaves import Leaf
from tensorpost.arrays.libraries import backend_for
from tensorpost.arrays.matching import LiveArray
from tensorpost.buffers.access import ByteWriter
from tensorpost.buffers.body import Body
from tensorpost.buffers.buffer import buffer_of
from tensorpost.buffers.digests import memory_digests
from tensorpost.buffers.memory import SMALL, Bytes, address_of, unfilled
from tensorpost.engine.options import DecodeConfig
from tensorpost.engine.reading.blocks import Base
from tensorpost.engine.reading.plan import (
    Read,
    ReadPlan,
    origin_of,
    reads_into,
    run,
    where_is,
)
from tensorpost.engine.reading.tiling import cover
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
from tensorpost.wire.outline import ArrayNode
from tensorpost.wire.packing import malformed
from tensorpost.wire.specs import ArraySpec, make_spec
from tensorpost.wire.table import BodyInfo, Entry


class Receiver:
    """What kind of array each entry becomes under a config, and on which device."""

    __slots__ = ("arrays", "config", "controls", "options", "registry", "wants_all_as_sent")

    def __init__(self, config: DecodeConfig) -> None:
        self.config: Final = config
        self.options: Final[Any] = config
        self.registry: Final = config.registry
        self.arrays: Final = config.arrays
        self.controls: Final = config.controls
        self.wants_all_as_sent: Final = not config.lazy and (
            config.into is config.select is config.rename is None
        )

    def spec(self, sent: ArraySpec) -> ArraySpec:
        """An entry's spec once `arrays=` is applied."""
        if self.arrays is None or self.arrays == sent.kind or not sent.is_array:
            return sent
        return make_spec(self.arrays, sent.dtype, sent.shape, sent.order)

    def backend(self, spec: ArraySpec) -> ArrayBackend[Any]:
        return backend_for(spec.kind, self.registry)

    def device(self, kind: str) -> Any:
        return self.config.device if kind == (self.arrays or "torch") else None


receiver_options = DecodeConfig.of


class _Discard(ByteWriter):
    """The destination of bytes that are viewed where they lie, and so need only be verified."""

    __slots__ = ()

    def write(self, offset: int, data: Bytes) -> None:
        pass

    def takes_any_bytes(self) -> bool:
        return True


class NewArrays:
    """Makes arrays and the plan that fills them. After `run`, it gives their values.

    One array with one set of flags is one object, however often it is named.
    """

    __slots__ = ("_flagged", "_made", "_mapped", "_receiver", "_values", "plan")

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self.plan: ReadPlan = []
        self._made: list[tuple[Hashable, Message, Entry, ArraySpec, Any]] = []
        self._values: dict[Hashable, Any] = {}
        self._flagged: dict[tuple[Hashable, int], Any] = {}
        self._mapped: dict[BodyInfo, Any] = {}

    def add_all(self, message: Message) -> None:
        """Small arrays that are at hand are copied at once: planning them would cost more."""
        at_hand = self._verified_small_body(message)
        sent: Any = None
        spec: Any = None
        backend = None
        for entry in message.table.entries:
            if at_hand is not None and entry.spec is not sent:
                sent, spec = entry.spec, self._receiver.spec(entry.spec)
                backend = self._copying_backend(spec)
            if backend is None or entry.encoding is not None:
                self.add_entry(message, entry)
                continue
            try:
                array = backend._copied(spec, at_hand, entry.offset)
            except Exception:
                self.add_entry(message, entry)  # it fails too, and says where
            else:
                self._remember(entry, message, entry, spec, array)

    def _copying_backend(self, spec: ArraySpec) -> Any:
        if not (spec.is_array and spec.nbytes) or self._receiver.device(spec.kind) is not None:
            return None
        try:
            return self._receiver.backend(spec)
        except DecodeError:
            return None

    def _verified_small_body(self, message: Message) -> memoryview | None:
        table, attached = message.table, message.attached
        if (
            type(attached) is not memoryview
            or len(table.bodies) != 1
            or not 0 < table.attached_size() <= SMALL * len(table.entries)
            or self._receiver.controls is not QUIET
            or not self._receiver.config.copy
        ):
            return None
        body = table.bodies[0]
        # If it is damaged, the plan finds that too, and says where.
        found = memory_digests(attached, body.chunk_size, body.algorithm)
        return attached if found == body.digests and len(attached) == body.size else None

    def add_entry(self, message: Message, entry: Entry) -> None:
        spec = self._receiver.spec(entry.spec)
        array = None if self._receiver.config.copy else self._view(message, entry, spec)
        if array is None:
            writer = self._allocate(message, entry, spec)
            array, destination = writer.value, writer
            if spec.order is not None and entry.stored_order() is None:
                destination = self._receiver.backend(spec)._holder(array)  # type: ignore[assignment]
            self.plan.append(Read(message, entry, None, destination))
        self._remember(entry, message, entry, spec, array)

    def add(self, node: ArrayNode, box: Box | None = None) -> None:
        """All of an array, or only this box of it."""
        if node.key in self._values:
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

    def run(
        self,
        controls: Controls,
        bases: Mapping[Entry, Base] | None = None,
        spares: Mapping[BodyInfo, Any] | None = None,
    ) -> None:
        if self.plan or controls is not QUIET:
            run(self.plan, controls, bases, spares, self._mapped)
        self.plan = []
        self._made.reverse()
        while self._made:  # a backend may copy, so each array is let go before the next
            key, message, entry, spec, array = self._made.pop()
            try:
                backend = self._receiver.backend(spec)
                self._values[key] = backend._finish(array, self._receiver.device(spec.kind))
            except Exception as error:
                raise DecodeError(
                    f"cannot decode {where_is(message, entry)}: {show_error(error)}"
                ) from error

    def get(self, key: Hashable, sent: ArraySpec, flags: int, alias: int = 0) -> Any:
        if flags and sent.is_array and self._receiver.arrays not in (None, sent.kind):
            flags = 0
        if not (flags or alias):
            return self._values[key]
        if (key, flags, alias) not in self._flagged:
            try:
                backend = self._receiver.backend(self._receiver.spec(sent))
                flagged = backend._mentioned(self._values[key], flags, alias)
            except Exception:
                raise malformed("an array has flags that its kind or its dtype lacks") from None
            self._flagged[key, flags, alias] = flagged
        return self._flagged[key, flags, alias]

    def value(self, node: ArrayNode) -> Any:
        return self.get(node.key, node.spec, node.flags, node.alias)

    def leaf(self, node: ArrayNode) -> Leaf:
        """The array again, to be sent on."""
        return self._receiver.backend(self._receiver.spec(node.spec))._leaf(self._values[node.key])

    def leaf_of(self, read: Read) -> Leaf | None:
        """Return the array that a read fills, or None if it fills a run of bytes."""
        destination, spec = read.destination, self._receiver.spec(read.entry.spec)
        if isinstance(destination, Leaf):
            return destination
        return self._receiver.backend(spec)._holder(destination.value) if spec.is_array else None

    def _remember(
        self, key: Hashable, message: Message, entry: Entry, spec: ArraySpec, array: Any
    ) -> None:
        self._values[key] = array
        if spec.is_array and spec.kind != "numpy" and spec.kind != "torch":  # those are complete
            self._made.append((key, message, entry, spec, array))

    def _allocate(self, message: Message, entry: Entry, spec: ArraySpec) -> ByteWriter:
        try:
            if spec.is_array:
                return self._receiver.backend(spec)._allocate(
                    spec, self._receiver.device(spec.kind)
                )
            value, memory = unfilled(bytearray if spec.kind == "bytearray" else bytes, spec.nbytes)
            return ByteWriter(buffer_of(value) if spec.kind == "buffer" else value, memory)
        except DecodeError as error:
            text = f"cannot decode {where_is(message, entry)}: {error}"
            raise restate(error, text) from error.__cause__
        except (MemoryError, RuntimeError, ValueError, OverflowError) as error:
            raise LimitError(
                f"cannot allocate {where_is(message, entry)}, a {spec} of {spec.nbytes:,} bytes "
                f"({show_error(error)}); receive it in parts with lazy=True, or with into="
            ) from error

    def _view(self, message: Message, entry: Entry, spec: ArraySpec) -> Any:
        """None unless the entry's bytes can serve as the array where they lie."""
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
        if body not in self._mapped:
            origin = origin_of(message, body)
            view = getattr(origin, "view", lambda ref: None)
            memory = origin if isinstance(origin, memoryview) else view(body.ref or "")
            is_short = memory is None or len(memory) < body.size
            self._mapped[body] = None if memory is None or is_short else memory[: body.size]
        whole: memoryview | None = self._mapped[body]
        return None if whole is None else whole[start:stop]
