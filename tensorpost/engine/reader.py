"""`read`: the one way from a container to a value.

Its steps are: parse each message's tree into an outline, join the outlines, apply `select=` and
`rename=`, check the types, give each array a destination, download, and build the value. No code of
a registered class runs before the last step, and nothing is written before the download.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorpost.buffers.collector import pause, resume
from tensorpost.engine.containers import Plan, ReadContainer
from tensorpost.engine.options import DEFAULT_DECODE, DecodeConfig
from tensorpost.engine.reading.bases import match_base, set_aside
from tensorpost.engine.reading.blocks import Base
from tensorpost.engine.reading.editing import edited
from tensorpost.engine.reading.into import Placement, place
from tensorpost.engine.reading.items import set_items
from tensorpost.engine.reading.joining import Merger
from tensorpost.engine.reading.lazy import read_lazily
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.engine.reading.replicas import check_replicas
from tensorpost.engine.reading.types import UnusableType, check_types, resolve_types
from tensorpost.engine.reading.values import (
    NEEDS_OUTLINE,
    PARTLY_WRITTEN,
    ValueBuilder,
    check_source,
    has_delta,
    read_whole,
)
from tensorpost.errors import DecodeError, TensorpostError, restate
from tensorpost.transfer.download import Controls
from tensorpost.transfer.lease import Hold, Lease
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message, budget_for
from tensorpost.wire.nodes import Node
from tensorpost.wire.outline import TypedNode, read_outline
from tensorpost.wire.packing import out_of_stack
from tensorpost.wire.paths import array_nodes
from tensorpost.wire.table import Entry

_DEFAULT_RECEIVER = Receiver(DEFAULT_DECODE)


class Messages(ReadContainer):
    """Messages that are already open: one, or one for each rank."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages

    def messages(self) -> Sequence[Message]:
        return self._messages


_ONE_MESSAGE = Messages(())  # stands for the container of a message that is read alone


class Ranks(Messages):
    """The messages of a job's ranks, which must agree on every array that several of them hold."""

    def join(self, outlines: list[Node]) -> Node:
        """Even a single rank's shards become whole arrays."""
        self._merger = Merger()
        return self._merger.merge(outlines)

    def check_wanted(self, root: Node, controls: Controls) -> None:
        check_replicas(root, self._merger.rivals, controls)


def read(container: ReadContainer | Message, config: DecodeConfig) -> object:
    """Return the container's value, as the config asks for it. One message is a container too.

    Raises:
        DecodeError: The value is damaged, breaks a limit, or does not match `into=` or `base=`.
        TransferError: Its arrays could not be downloaded.
    """
    receiver = _DEFAULT_RECEIVER if config is DEFAULT_DECODE else Receiver(config)
    if not isinstance(container, Message):
        return _read_container(container, receiver)
    message = container
    if message.signed or message.table.has_refs():
        return _read_container(Messages([message]), receiver)
    value = read_whole(message, receiver)
    if value is NEEDS_OUTLINE:
        return _Reading(_ONE_MESSAGE, [message], receiver).value(None)
    return value


def plan_read(container: ReadContainer, config: DecodeConfig) -> Plan:
    """Return the plan that `read` would carry out. It writes nothing, not even to `into=`."""
    try:
        return _Reading(container, _opened(container, config), Receiver(config)).plan()
    except RecursionError:
        raise out_of_stack() from None


def outline_of(container: ReadContainer) -> Node:
    """Return the container's joined outline. It needs no registry, and reads no array."""
    return container.join([read_outline(message) for message in container.messages()])


def refused(error: DecodeError) -> TypedNode:
    """Return a node for `join` to put in an outline. It raises `error` only if it is read."""
    return TypedNode(UnusableType("refused", 1, error), [None])


def _opened(container: ReadContainer, config: DecodeConfig) -> list[Message]:
    messages = list(container.messages())
    if config.key is None and any(message.signed for message in messages):
        raise DecodeError("the message is signed; pass the sender's key= to check and read it")
    return messages


def _read_container(container: ReadContainer, receiver: Receiver) -> object:
    """Read a container. Its referenced bodies are leased meanwhile.

    They are released only on success, so that the caller can try again.
    """
    config = receiver.config
    messages = _opened(container, config)
    leases: list[Lease] = []
    holds = []
    try:
        for position, message in enumerate(messages):
            source = config.source if message.source is None else message.source
            if source is not None and (refs := message.table.refs()):
                leases.append(Lease(source, refs, config.timeout))
                holds.append(Hold(leases[-1]))
                messages[position] = message.with_bodies(message.attached, leases[-1].source)
        is_single = len(messages) == 1
        value = (
            read_whole(messages[0], receiver)
            if is_single and needs_no_outline(container)
            else NEEDS_OUTLINE
        )
        if value is NEEDS_OUTLINE:
            lease = leases[0] if leases and is_single else None
            value = _Reading(container, messages, receiver).value(lease)
    except BaseException:
        for lease in leases:
            lease.abandon()
        raise
    for hold in holds:
        hold.release()
    return value


def needs_no_outline(container: ReadContainer) -> bool:
    """Whether it has no use for an outline, so that its tree can be parsed into the value."""
    cls, base = type(container), ReadContainer
    return (
        container.holds_entries and cls.join is base.join and cls.check_wanted is base.check_wanted
    )


class _Reading:
    """One read that goes through an outline."""

    __slots__ = ("_config", "_container", "_count", "_has_unusable_types", "_messages", "_receiver")

    def __init__(
        self, container: ReadContainer, messages: list[Message], receiver: Receiver
    ) -> None:
        self._container, self._messages = container, messages
        self._receiver, self._config = receiver, receiver.config
        self._has_unusable_types, self._count = False, 0
        for message in messages:
            self._count += len(message.table.entries)

    def value(self, lease: Lease | None) -> object:
        try:
            with budget_for(self._messages, self._config.limits):
                return self._lazy_value(lease) if self._config.lazy else self._eager_value()
        except RecursionError:
            raise out_of_stack() from None

    def plan(self) -> Plan:
        with budget_for(self._messages, self._config.limits):
            root = self._wanted()
            return self._as_plan(root, *self._destinations(root))

    def _destinations(self, root: Node) -> tuple[Placement | None, NewArrays]:
        """Give each array a destination: its place in `into=`, or else a new array."""
        config, container, placement = self._config, self._container, None
        is_paused = pause(self._count)
        try:
            arrays = NewArrays(self._receiver)
            placed: dict[int, object] = {}
            if config.into is not None:
                placement = place(
                    root, config.into, self._receiver, container.are_equal, container.sets_items
                )
                arrays.plan += placement.plan
                placed = placement.values
            for node in array_nodes(root):
                if id(node) not in placed:
                    arrays.add(node)
            arrays.settle()
        finally:
            resume(is_paused)
        return placement, arrays

    def _as_plan(self, root: Node, placement: Placement | None, arrays: NewArrays) -> Plan:
        in_place = [] if placement is None else placement.in_place()
        return Plan(root, arrays.plan, in_place, arrays.leaf_of)

    def _bases(
        self, root: Node, placement: Placement | None, arrays: NewArrays
    ) -> dict[Entry, Base] | None:
        """Find and check the base of each delta, before anything is written."""
        for message in self._messages:
            if has_delta(message.table):
                break
        else:
            return None
        entries = [read.entry for read in arrays.plan]
        bases = match_base(
            self._base_roots(root), entries, self._config.base, self._config.registry
        )
        set_aside(bases, [] if placement is None else placement.plan)
        return bases

    def _eager_value(self) -> object:
        config, container, root = self._config, self._container, self._wanted()
        placement, arrays = self._destinations(root)
        bases = self._bases(root, placement, arrays) if container.holds_entries else None
        try:
            if container.holds_entries:
                arrays.run(config.controls, bases)  # one download for new arrays and for into=
            else:
                container.deliver(self._as_plan(root, placement, arrays), config.controls)
                arrays.finish()
            if placement is None:
                return ValueBuilder({}, arrays).build(root)
            value = placement.build(ValueBuilder(placement.values, arrays), root)
            if container.sets_items and config.strict:
                set_items(config.into, value, config.registry, placement.filled)
            return value
        except TensorpostError as error:
            if placement is not None and container.holds_entries and not placement.is_restored:
                restate(error, f"{error}. {PARTLY_WRITTEN}")
            raise

    def _lazy_value(self, lease: Lease | None) -> object:
        root = self._wanted()
        for message in self._messages:
            check_source(message)
        is_paused = pause(self._count)
        try:
            return read_lazily(root, self._base_roots(root), self._messages, self._receiver, lease)
        finally:
            resume(is_paused)

    def _as_sent(self) -> Node:
        outlines = []
        for message in self._messages:
            types = resolve_types(message, self._receiver) if message.table.types else []
            self._has_unusable_types |= UnusableType in map(type, types)
            is_paused = pause(len(message.table.entries))
            try:
                outlines.append(read_outline(message, types))
            finally:
                resume(is_paused)
        return self._container.join(outlines)

    def _wanted(self) -> Node:
        """Return the outline of the result. Only its types need to be known here."""
        root = self._as_sent()
        if len(self._messages) > 1:
            check_joined_size(root, self._config.limits)
        if self._config.select is not None or self._config.rename is not None:
            root = edited(root, self._config, self._config.registry)
        self._container.check_wanted(root, self._config.controls)
        if self._has_unusable_types or len(self._messages) > 1:  # `join` may refuse a part
            check_types(root, self._config.registry)
        return root

    def _base_roots(self, root: Node) -> Iterator[Node]:
        """`base=` may have the shape of the result, or of the value that was sent."""
        yield root
        if self._config.select is not None or self._config.rename is not None:
            yield self._as_sent()


def check_joined_size(root: Node, limits: Limits) -> None:
    """Each message was within the limit. What is joined from them must be too."""
    sizes = {node.key: node.spec.nbytes for node in array_nodes(root)}
    if (size := sum(sizes.values())) > limits.max_bytes:
        raise exceeded(limits, "max_bytes", size)
