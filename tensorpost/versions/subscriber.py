"""`Subscriber`: brings a worker to the newest version of a topic."""

from __future__ import annotations

import dataclasses
import itertools
import random
import threading
import time
from collections.abc import Mapping, MutableMapping
from functools import cache, partial
from typing import Any

from tensorpost.arrays.state_dicts import with_state_dicts
from tensorpost.engine.reading.build import build_outlined, plan_outlined
from tensorpost.engine.reading.editing import edited, merged
from tensorpost.engine.reading.plan import ReadPlan
from tensorpost.engine.reading.receiver import Receiver
from tensorpost.engine.reading.types import check_types, resolve_types
from tensorpost.errors import (
    BaseMismatchError,
    CorruptError,
    DecodeError,
    TensorpostError,
    TransferCancelledError,
    TransferError,
    TransferTimeoutError,
    UsageError,
    check_count,
    check_seconds,
    restate,
)
from tensorpost.mailbox.arguments import check_wait
from tensorpost.message.decoder import check_joined_size
from tensorpost.options import (
    DEFAULT_TIMEOUT,
    Flag,
    ReceiveOptions,
    UnknownOptionError,
    Unpack,
    decode_options,
)
from tensorpost.registry.registry import Registry
from tensorpost.transfer.download import QUIET, Controls
from tensorpost.transfer.log import log
from tensorpost.versions.catching_up import Follower, Release
from tensorpost.versions.index import appeared
from tensorpost.versions.places import Location, Topic, open_place
from tensorpost.wire.limits import DEFAULT_LIMITS
from tensorpost.wire.message import Message
from tensorpost.wire.outline import ArrayNode, read_outline
from tensorpost.wire.table import Entry

_LEAST_TRIES = 3
_jitter = random.SystemRandom()  # it leaves the program's seeded generator alone


class Subscriber:
    """Follows a topic that a `Publisher` writes. It only reads, so any number may join at any time.

    Args:
        place: A server's URL, a `Connection`, a `Store`, a folder or a bucket's URL.
        topic: The publisher's topic.
        token: The server's token, if `place` is a URL.
        timeout: The seconds that a call waits for a version, and then for each sign of progress.
        poll_interval: While it waits, it asks at least once in this many seconds.
        **options: Those of `decode`, without `source`, `base`, `lazy` and `copy`, for every call.

    Example:
        ```python
        subscriber = tp.Subscriber(url, "policy")
        version = subscriber.pull(into=model)
        ```
    """

    version: int | None
    """The version that was last applied. None before the first, and after a call that failed
    halfway."""

    value: Any
    """That version's value, as `decode` would return it."""

    def __init__(
        self,
        place: Location,
        topic: str,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        poll_interval: float = 0.2,
        **options: Unpack[ReceiveOptions],
    ) -> None:
        check_wait("timeout", timeout)
        check_seconds("poll_interval", poll_interval)
        self._options, self._timeout, self._poll_interval = dict(options), timeout, poll_interval
        self._topic = Topic(
            open_place(place, token), topic, options.get("key"), options.get("limits")
        )
        self._receiver(None, {})
        self._follower, self._lock = Follower(self._topic), threading.Lock()
        self._prefetched: tuple[Release, bool] | None = None
        self._highest, self._series = -1, ""
        self.version = self.value = None

    def pull(self, *, timeout: float | None = None, **options: Unpack[ReceiveOptions]) -> int:
        """Bring `into` to the newest version, by whichever way moves the fewest bytes.

        Its arrays are filled in place, and the other items of its dicts, lists and dataclasses are
        set, unless `strict=False`. Without `into`, the result is in `value` alone.

        Args:
            timeout: In place of the subscriber's. With 0, a first version is not waited for.
            **options: Those of `decode`, in place of the subscriber's, such as `into`.

        Returns:
            The version's number.

        Raises:
            TransferTimeoutError: Nothing has been published.
            TransferError: The version could not be downloaded. The next `pull` completes it.
            DecodeError: `into` does not match; or, with `key`, the version is older than one that
                was seen before, or is not signed for this topic.
        """
        with self._lock:
            return self._follow(timeout, options, None, applies=True)

    def prefetch(self, *, timeout: float | None = None, **options: Unpack[ReceiveOptions]) -> int:
        """Download what `pull` would, for `apply`. `into` is only read, so it may go on serving.

        The arguments, the result and the errors are those of `pull`.
        """
        with self._lock:
            return self._follow(timeout, options, None, applies=False)

    def apply(self, *, timeout: float | None = None, **options: Unpack[ReceiveOptions]) -> int:
        """Bring `into` to the version that `prefetch` got, without the network.

        If `into` has changed since, or nothing was prefetched, it downloads as `pull` does, whose
        arguments, result and errors it has.
        """
        with self._lock:
            return self._follow(timeout, options, self._prefetched, applies=True)

    def wait(
        self,
        newer_than: int | None = None,
        *,
        timeout: float | None = None,
        cancel: Flag | None = None,
    ) -> int:
        """Wait for a newer version, and return its number. Nothing of it is downloaded.

        Args:
            newer_than: A version's number. By default, `version`.
            timeout: The seconds to wait, in place of the subscriber's. 0 only looks.
            cancel: A `threading.Event` that ends the wait when it is set.

        Raises:
            TransferTimeoutError: None came.
            TransferCancelledError: `cancel` was set.
        """
        if newer_than is not None:
            check_count("newer_than", newer_than, -1)
        after = self.version if newer_than is None else newer_than
        series = self._series if newer_than is None and self._topic.key is None else None
        controls = self._receiver(timeout, {} if cancel is None else {"cancel": cancel}).controls
        return self._newest(-1 if after is None else after, timeout, controls, series).version

    def _receiver(self, timeout: float | None, options: Mapping[str, Any]) -> Receiver:
        timeout = self._timeout if timeout is None else timeout
        check_wait("timeout", timeout)
        options = {**self._options, **options}
        for name in options.keys() & {"source", "base", "lazy", "copy"}:
            raise UnknownOptionError(f"a Subscriber has no option {name}=; leave it out")
        checked = decode_options({**options, "timeout": timeout or DEFAULT_TIMEOUT})
        if (checked["key"], checked["limits"]) != (self._topic.key, self._topic.limits):
            raise UsageError("key= and limits= hold for a whole topic; give them to Subscriber()")
        return Receiver(checked)

    def _newest(
        self, after: int, timeout: float | None, controls: Controls, series: str | None = None
    ) -> Release:
        """With `series`, any version of a topic that has been started again counts as newer."""
        timeout = self._timeout if timeout is None else timeout
        deadline, pause = time.monotonic() + timeout, self._poll_interval / 8
        while True:
            controls.check_cancel()
            highest = self._highest  # as it was before the read, whatever other threads see since
            index_of = cache(lambda rank: self._topic.read(rank, controls.timeout))
            is_new = series is not None and (first := index_of(0)) and first.series != series
            record = next(appeared(index_of, -1 if is_new else after), None)
            if record is not None:
                if self._topic.key is not None and record.version < highest:
                    raise DecodeError(
                        f"{self._topic} offers version {record.version}, which is older than "
                        f"{highest}: it is replayed or cached. If the topic was really "
                        "started again, make a new Subscriber"
                    )
                self._highest = max(self._highest, record.version)
                indexes = filter(None, map(index_of, range(record.ranks)))
                return Release(record.version, list(indexes))
            left = deadline - time.monotonic()
            if left <= 0:
                what = "no version" if after < 0 else f"no version after {after}"
                raise TransferTimeoutError(
                    f"timed out: {self._topic} got {what} in {timeout:g} s; check the place "
                    f"({self._topic.place}), the topic and that all ranks publish, or raise "
                    "timeout="
                )
            time.sleep(min(left, pause * _jitter.uniform(0.5, 1)))
            pause = min(2 * pause, self._poll_interval)

    def _follow(
        self,
        timeout: float | None,
        options: Mapping[str, Any],
        prefetched: tuple[Release, bool] | None,
        *,
        applies: bool,
    ) -> int:
        """Retention may take a file at any time. The index then has a newer way, so try again."""
        receiver, began = self._receiver(timeout, options), time.monotonic()
        controls, self._prefetched = receiver.controls, None
        release, prefer_full = prefetched or (self._newest(-1, timeout, controls), False)
        for tries in itertools.count(1):
            try:
                self._reach(release, receiver, prefer_full, applies)
                break
            except TransferCancelledError:
                raise
            except (TransferError, CorruptError, BaseMismatchError) as error:
                is_late = time.monotonic() - began > controls.timeout
                failed, release = release, self._newest(-1, timeout, controls)
                has_moved = release != failed
                if (prefer_full and not has_moved) or (is_late and tries >= _LEAST_TRIES):
                    advice = "if it is retired faster than it comes, raise the publisher's keep="
                    text = f"cannot get version {failed.version} of {self._topic}: {error}"
                    restate(error, f"{text}; {advice}" if has_moved else text)
                    raise
                log().info("version %d of %s: trying again: %s", failed.version, self._topic, error)
                prefer_full = not has_moved  # a full copy may get around a damaged delta
        self._prefetched = None if applies else (release, prefer_full)
        return release.version

    def _reach(
        self, release: Release, receiver: Receiver, prefer_full: bool, applies: bool
    ) -> None:
        follower, controls, options = self._follower, receiver.controls, receiver.options
        heads = follower.heads(release, controls, prefer_full)
        roots = [read_outline(head, resolve_types(head, receiver)) for head in heads]
        root = merged(roots) if len(roots) > 1 else roots[0]
        check_joined_size(root, self._topic.limits or DEFAULT_LIMITS)
        root = edited(root, options, receiver.registry)
        check_types(root)
        placement, arrays = plan_outlined(root, receiver, partial(_are_equal, release, heads))
        reads: dict[Entry, ReadPlan] = {}
        for read in arrays.plan:
            reads.setdefault(read.entry, []).append(read)
        routes = follower.plan(release, heads, reads, set(placement.plan), controls, prefer_full)
        if not applies:
            return follower.download(routes, controls)
        try:
            follower.carry_out(routes, controls)
            arrays.plan = []
            arrays.run(QUIET)
            value = build_outlined(root, placement, arrays)
        except BaseException as error:
            if follower.has_written and options["into"] is not None:
                self.version = self.value = None
                if isinstance(error, TensorpostError):
                    restate(error, f"{error}. into= may be partly written, until a pull succeeds")
            raise
        if options["into"] is not None and options["strict"]:
            _set_items(options["into"], value, receiver.registry, {})
        self.version, self.value, self._series = release.version, value, release.indexes[0].series


def _are_equal(
    release: Release, heads: list[Message], first: ArrayNode, second: ArrayNode, _: Controls
) -> bool:
    """For a module that ties two weights. Their checksums tell, with nothing downloaded."""

    def content(node: ArrayNode) -> list[Any]:
        records = (
            release.indexes[heads.index(p.message)].records[release.version] for p in node.pieces
        )
        pairs = zip(node.pieces, records, strict=True)
        return [(p.box, p.entry.spec.packed, record.sum(p.index)) for p, record in pairs]

    return content(first) == content(second)


def _set_items(own: Any, new: Any, registry: Registry, seen: dict[int, Any]) -> Any:
    """Give the containers of a target the new items that are no arrays. Return what is to stay."""
    if own is new or own is ...:
        return own
    if seen.get(id(own)) is new is not None:
        return own
    seen[id(own)] = new
    if isinstance(own, MutableMapping) and isinstance(new, Mapping):
        for key, item in new.items():
            settled = _set_items(own.get(key), item, registry, seen)
            if key not in own or own[key] is not settled:
                own[key] = settled
    elif type(own) is list and type(new) is list:
        pairs = zip(itertools.chain(own, itertools.repeat(None)), new, strict=False)
        own[:] = [_set_items(old, item, registry, seen) for old, item in pairs]
    elif type(own) is type(new) and _is_mutable_dataclass(own):
        for name in (field.name for field in dataclasses.fields(own) if hasattr(new, field.name)):
            setattr(
                own, name, _set_items(getattr(own, name, None), getattr(new, name), registry, seen)
            )
    else:
        del seen[id(own)]
        if with_state_dicts(own, registry) is own:  # a module must not give way to its state dict
            return new
    return own


def _is_mutable_dataclass(value: Any) -> bool:
    settings = getattr(type(value), "__dataclass_params__", None)
    return settings is not None and not settings.frozen
