"""`read`: the one way from a container to a value.

Its steps are: parse each message's tree into an outline, join the outlines, apply `select=` and
`rename=`, check the types, give each array a destination, download, and build the value. No code of
a registered class runs before the last step, and nothing is written before the download.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensorpost.arrays.leaves import BytesLeaf, Leaf
from tensorpost.arrays.numpy_memory import ArrayLeaf
from tensorpost.engine.containers import Plan, ReadContainer
from tensorpost.engine.options import DEFAULT_DECODE, DecodeConfig
from tensorpost.engine.reading.bases import match_base, set_aside
from tensorpost.engine.reading.build import NEEDS_OUTLINE, build_outlined, check_source, read_whole
from tensorpost.engine.reading.editing import edited
from tensorpost.engine.reading.into import Placement, place
from tensorpost.engine.reading.items import set_items
from tensorpost.engine.reading.joining import Merger
from tensorpost.engine.reading.lazy import read_lazily
from tensorpost.engine.reading.receiver import NewArrays, Receiver
from tensorpost.engine.reading.replicas import check_replicas
from tensorpost.engine.reading.types import UnusableType, check_types, resolve_types
from tensorpost.engine.writing.flatten import Flattened
from tensorpost.errors import DecodeError, TensorpostError, restate
from tensorpost.transfer.download import QUIET, Controls
from tensorpost.transfer.lease import Hold, Lease
from tensorpost.wire.limits import Limits, exceeded
from tensorpost.wire.message import Message
from tensorpost.wire.outline import ArrayNode, TypedNode, read_outline
from tensorpost.wire.packing import out_of_stack
from tensorpost.wire.paths import nodes
from tensorpost.wire.specs import ArraySpec, make_spec

PARTLY_WRITTEN = "into= may be partly written: discard it, or decode into it again to complete it"

_DEFAULT_RECEIVER = Receiver(DEFAULT_DECODE)


class Messages(ReadContainer):
    """Messages that are already open: one, or one for each rank."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self._messages = messages

    def messages(self) -> Sequence[Message]:
        return self._messages


class Ranks(Messages):
    """The messages of a job's ranks, which must agree on every array that several of them hold."""

    def join(self, outlines: list[object]) -> object:
        """Even a single rank's shards become whole arrays."""
        self._merger = Merger()
        return self._merger.merge(outlines)

    def check_wanted(self, root: object, controls: Controls) -> None:
        check_replicas(root, self._merger.rivals, controls)


def read(container: ReadContainer | Message, config: DecodeConfig) -> object:
    """Return the container's value, as the config asks for it. One message is a container too.

    Raises:
        DecodeError: The value is damaged, breaks a limit, or does not match `into=` or `base=`.
        TransferError: Its arrays could not be downloaded.
    """
    receiver = _DEFAULT_RECEIVER if config is DEFAULT_DECODE else Receiver(config)
    if not isinstance(container, Message):
        return _read_leased(container, receiver)
    if container.signed or container.table.has_refs():
        return _read_leased(Messages([container]), receiver)
    value = read_whole(container, receiver)
    if value is NEEDS_OUTLINE:
        return _Reading(Messages([container]), [container], receiver).value(None)
    return value


def plan_read(container: ReadContainer, config: DecodeConfig) -> Plan:
    """Return the plan that `read` would carry out. It writes nothing, not even to `into=`."""
    try:
        return _Reading(container, _opened(container, config), Receiver(config)).plan()[0]
    except RecursionError:
        raise out_of_stack() from None


def outline_of(container: ReadContainer) -> object:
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


def _read_leased(container: ReadContainer, receiver: Receiver) -> object:
    """A source is told that we are done only if all went well, so that the caller can try again."""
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
            if is_single and _is_plain(container)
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


def _is_plain(container: ReadContainer) -> bool:
    """Whether it has no use for an outline, so that its tree can be parsed into the value."""
    cls, base = type(container), ReadContainer
    return (
        container.holds_entries and cls.join is base.join and cls.check_wanted is base.check_wanted
    )


class _Reading:
    """One read that goes through an outline."""

    def __init__(
        self, container: ReadContainer, messages: list[Message], receiver: Receiver
    ) -> None:
        self._container, self._messages = container, messages
        self._receiver, self._config = receiver, receiver.config

    def value(self, lease: Lease | None) -> object:
        try:
            return self._lazy_value(lease) if self._config.lazy else self._eager_value()
        except RecursionError:
            raise out_of_stack() from None

    def plan(self) -> tuple[Plan, Placement, NewArrays]:
        """Give each array a destination: its place in `into=`, or else a new array."""
        config, root = self._config, self._wanted()
        placement = Placement()
        if config.into is not None:
            placement = place(root, config.into, self._receiver, self._container.are_equal)
        arrays = NewArrays(self._receiver)
        arrays.plan += placement.plan
        for _, node in nodes(root):
            if type(node) is ArrayNode and id(node) not in placement.values:
                arrays.add(node)
        entries = [read.entry for read in arrays.plan] if self._container.holds_entries else []
        bases = match_base(self._base_roots(root), entries, config.base, config.registry)
        set_aside(bases, placement.plan)
        return Plan(root, arrays.plan, placement.plan, bases, arrays.leaf_of), placement, arrays

    def _eager_value(self) -> object:
        plan, placement, arrays = self.plan()
        try:
            if self._container.holds_entries:
                arrays.run(self._config.controls, plan.bases)
            else:
                self._container.deliver(plan, self._config.controls)
                arrays.plan = []
                arrays.run(QUIET)
            value, config = build_outlined(plan.root, placement, arrays), self._config
            if config.into is not None and config.strict and self._container.sets_items:
                set_items(config.into, value, config.registry, placement.filled)
            return value
        except TensorpostError as error:
            if self._config.into is not None and self._container.holds_entries:
                restate(error, f"{error}. {PARTLY_WRITTEN}")
            raise

    def _lazy_value(self, lease: Lease | None) -> object:
        root = self._wanted()
        for message in self._messages:
            check_source(message)
        return read_lazily(root, self._base_roots(root), self._messages, self._receiver, lease)

    def _as_sent(self) -> object:
        outlines = [read_outline(m, resolve_types(m, self._receiver)) for m in self._messages]
        return self._container.join(outlines)

    def _wanted(self) -> object:
        """Return the outline of the result. Only its types need to be known here."""
        root = self._as_sent()
        if len(self._messages) > 1:
            check_joined_size(root, self._config.limits)
        root = edited(root, self._config, self._config.registry)
        self._container.check_wanted(root, self._config.controls)
        if len(self._messages) > 1 or self._messages[0].table.types:
            check_types(root)
        return root

    def _base_roots(self, root: object) -> Iterator[object]:
        """`base=` may have the shape of the result, or of the value that was sent."""
        yield root
        if self._config.select is not None or self._config.rename is not None:
            yield self._as_sent()


def check_joined_size(root: object, limits: Limits) -> None:
    """Each message was within the limit. What is joined from them must be too."""
    sizes = {node.key: node.spec.nbytes for _, node in nodes(root) if type(node) is ArrayNode}
    if (size := sum(sizes.values())) > limits.max_bytes:
        raise exceeded(limits, "max_bytes", size)


def read_flat(message: Message, config: DecodeConfig) -> Flattened:
    """Return a message's tree and leaves for `write`. It needs neither its types nor torch."""
    read_outline(message)  # a tree that is not valid is not passed on
    arrays = NewArrays(_OpaqueReceiver(config))
    for entry in message.table.entries:
        arrays.add_entry(message, entry)
    arrays.run(config.controls)
    leaves: list[Leaf] = []
    for entry in message.table.entries:
        value, spec = arrays.get(entry, entry.spec, 0), entry.spec
        leaves.append(ArrayLeaf(value) if spec.is_array else BytesLeaf(value))
        leaves[-1].spec = make_spec(spec.kind, spec.dtype, spec.shape, leaves[-1].spec.order)
    return Flattened(bytes(message.tree), message.version, message.table.types, leaves)


class _OpaqueReceiver(Receiver):
    """Takes each element as plain bytes."""

    __slots__ = ()

    def spec(self, sent: ArraySpec) -> ArraySpec:
        if not sent.is_array:
            return sent
        return make_spec("numpy", f"|V{sent.itemsize}", sent.shape, sent.order)
