"""`Subscriber`: picks a version of a topic, and has the engine read it."""

from __future__ import annotations

import threading
import time
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, SupportsIndex

from tensorpost.engine import (
    Chains,
    DecodeConfig,
    Follower,
    PullOptions,
    plan_read,
    read,
    set_items,
)
from tensorpost.errors import (
    CorruptError,
    DecodeError,
    TensorpostError,
    TransferCancelledError,
    TransferError,
    UsageError,
    check_count,
    check_seconds,
    restate,
)
from tensorpost.mailbox.arguments import check_wait
from tensorpost.options import DEFAULT_TIMEOUT, Flag, Unpack
from tensorpost.transfer.log import log
from tensorpost.versions.index import version_number
from tensorpost.versions.places import Location, Topic, open_place
from tensorpost.versions.releases import Release
from tensorpost.versions.watching import Watcher

_LEAST_TRIES = 4


class _Prefetched(NamedTuple):
    """A version that `apply` can reach without the network, and the `version=` that was given."""

    release: Release
    wanted_version: int | None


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
    """The version that was last applied. It is None before the first, and after a call that failed
    when it had begun to write `into`."""

    value: Any
    """That version's value, as `decode` would return it."""

    changed: list[str]
    """The dotted names of the arrays that the last `pull` or `apply` changed, sorted. An array of
    `into` counts if it had to be written, and a new array or name if it differs from the version
    before."""

    def __init__(
        self,
        place: Location,
        topic: str,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        poll_interval: float = 0.2,
        **options: Unpack[PullOptions],
    ) -> None:
        check_wait("timeout", timeout)
        check_seconds("poll_interval", poll_interval)
        self._config = config = DecodeConfig.of(options, PullOptions, "Subscriber")
        self._timeout, self._lock = timeout, threading.Lock()
        self._topic = Topic(open_place(place, token), topic, config.key, config.limits)
        self._watcher = Watcher(self._topic, poll_interval)
        self._follower = Follower(self._topic.place, config.key, config.limits)
        self._prefetched: _Prefetched | None = None
        self._identity: object = None  # of the release that `value` holds
        self._made_value = False  # whether `value` has none of the caller's arrays
        self._contents: dict[str, Hashable] = {}  # what each array of `value` holds, by its name
        self._written: set[str] = set()  # the arrays that were written since the last success
        self.version, self.value, self.changed = None, None, []

    def pull(
        self,
        *,
        version: SupportsIndex | None = None,
        timeout: float | None = None,
        **options: Unpack[PullOptions],
    ) -> int:
        """Bring `into` to the newest version, by deltas unless they are larger than a full copy.

        Its arrays are filled in place, and checked against the version's sums. Unless
        `strict=False`, its other items and its objects' attributes follow the version too. Without
        `into`, the result is a new `value`, and the earlier one stays as it was.

        Args:
            version: Take the version with this number instead, and wait for it if need be.
            timeout: In place of the subscriber's. With 0, a version is not waited for.
            **options: Those of `decode`, in place of the subscriber's, such as `into`.

        Returns:
            The version's number.

        Raises:
            TransferTimeoutError: Nothing has been published, or `version` has not.
            ExpiredError: The topic has passed `version`, and no longer has it.
            TransferError: The version could not be downloaded. The next `pull` completes it.
            DecodeError: `into` does not match; or, with `key`, the version is older than one that
                was seen before, or is not signed for this topic.
        """
        with self._lock:
            return self._follow(version_number(version), timeout, options, None, applies=True)

    def prefetch(
        self,
        *,
        version: SupportsIndex | None = None,
        timeout: float | None = None,
        **options: Unpack[PullOptions],
    ) -> int:
        """Download what `pull` would, for `apply`. `into` is only read, so it may go on serving.

        The arguments, the result and the errors are those of `pull`.
        """
        with self._lock:
            return self._follow(version_number(version), timeout, options, None, applies=False)

    def apply(
        self,
        *,
        version: SupportsIndex | None = None,
        timeout: float | None = None,
        **options: Unpack[PullOptions],
    ) -> int:
        """Bring `into` to the version that `prefetch` got, without the network.

        If `into` has changed since, or nothing or another `version` was prefetched, it downloads as
        `pull` does, whose arguments, result and errors it has.
        """
        with self._lock:
            wanted_version, release = version_number(version), None
            if (found := self._prefetched) and wanted_version in (
                None,
                found.release.position.version,
            ):
                wanted_version, release = (
                    found.wanted_version if wanted_version is None else wanted_version,
                    found.release,
                )
            return self._follow(wanted_version, timeout, options, release, applies=True)

    def wait(
        self,
        newer_than: int | None = None,
        *,
        timeout: float | None = None,
        cancel: Flag | None = None,
    ) -> int:
        """Wait for a newer version, and return its number. Nothing of it is downloaded.

        After a rewind, the version that follows the subscriber's own may have a lower number.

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
        timeout, config = self._configured(timeout, {} if cancel is None else {"cancel": cancel})
        held, identity = self.version, self._identity
        after = held if newer_than is None else newer_than

        def is_newer(release: Release) -> bool:
            if after is None or after == held:
                return held is None or release.identity != identity
            return release.position.version > after

        what = "no version" if after is None or after < 0 else f"no version after {after}"
        return self._watcher.newest(timeout, config.controls, is_newer, what, True).position.version

    def _configured(
        self, timeout: float | None, options: Mapping[str, object]
    ) -> tuple[float, DecodeConfig]:
        timeout = self._timeout if timeout is None else timeout
        check_wait("timeout", timeout)
        config = self._config.updated(options, PullOptions, "Subscriber")
        if (config.key, config.limits) != (self._topic.key, self._topic.limits):
            raise UsageError("key= and limits= hold for a whole topic; give them to Subscriber()")
        return timeout, config.replace(timeout=timeout or DEFAULT_TIMEOUT)

    def _follow(
        self,
        wanted_version: int | None,
        timeout: float | None,
        options: Mapping[str, object],
        release: Release | None,
        *,
        applies: bool,
    ) -> int:
        """Reach a version, and try again for as long as another try can end differently.

        Retention may take a file at any time, and the index then has a newer way. A file that is
        damaged can often be passed by a full copy.
        """
        (timeout, config), self._prefetched = self._configured(timeout, options), None
        failed = self._follower.files.failed
        # This is true if `into` is absent, or is a value that this subscriber made itself.
        fills_own_value = config.into is None or (config.into is self.value and self._made_value)

        def find() -> Release:
            if wanted_version is None:
                return self._watcher.newest(timeout, config.controls)
            return self._watcher.pinned(wanted_version, timeout, config.controls)

        if release is None:  # else `apply` goes around the same files as `prefetch` did
            failed.clear()
            release = find()
        began, tries = time.monotonic(), 0
        while True:
            known, tries = len(failed), tries + 1
            try:
                self._reach(release, config, applies, fills_own_value)
                break
            except TransferCancelledError:
                raise
            except (TransferError, CorruptError) as error:
                self._watcher.forget()
                before, release = release, find()
                has_moved = release.identity != before.identity
                is_late = time.monotonic() - began > config.timeout and tries >= _LEAST_TRIES
                has_news = has_moved or len(failed) > known or tries == 1
                if is_late or not has_news:
                    advice = "if it is retired faster than it comes, raise the publisher's keep="
                    text = f"cannot get version {before.position.version} of {self._topic}: {error}"
                    restate(error, f"{text}; {advice}" if has_moved else text)
                    raise
                log().info("%s: trying again: %s", self._topic, error)
        self._prefetched = None if applies else _Prefetched(release, wanted_version)
        return release.position.version

    def _reach(
        self, release: Release, config: DecodeConfig, applies: bool, fills_own_value: bool
    ) -> None:
        """Make one attempt to read this release."""
        container = Chains(self._follower, release.chains(), config.controls)
        try:
            self._read(container, config, applies)
        except DecodeError as error:
            # Only a plain DecodeError means that `into` does not fit. Its subclasses mean more.
            if type(error) is not DecodeError or config.into is None:
                raise
            if container.has_begun or not fills_own_value:
                raise
            # The subscriber's own value is no model that a version must fit, so it gives way.
            self._read(container, config.replace(into=None), applies)
            if applies:
                self.version = None  # in case `into` cannot follow
                set_items(config.into, self.value, config.registry, ())
        if applies:
            self.version, self._identity = release.position.version, release.identity
            self._made_value = fills_own_value

    def _read(self, container: Chains, config: DecodeConfig, applies: bool) -> None:
        if not applies:
            container.prefetch(plan_read(container, config), config.controls)
            return
        try:
            value = read(container, config)
        except BaseException as error:
            self._written.update(container.written())
            if config.into is not None and container.has_begun:
                self.version = self.value = None
                if isinstance(error, TensorpostError):
                    restate(error, f"{error}. into= may be partly written, until a pull succeeds")
            raise
        (contents, new), before = container.contents(), self._contents
        written = self._written.union(container.written())
        if before:  # a new name for an array that `into` has already needs no write
            new |= contents.keys() - before.keys()
        self.changed = sorted(
            name
            for name, content in contents.items()
            if name in written or (name in new and content != before.get(name))
        )
        self.value, self._contents, self._written = value, contents, set()
