"""What installed packages offer in the entry-point group `tensorpost.decomposers`.

The whole group is loaded the first time that a registry misses. What was missed plays no part, so
a message cannot choose what is imported.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tensorpost.errors import printable, show_error, warn

GROUP = "tensorpost.decomposers"

R = TypeVar("R")


class EntryPoints(Generic[R]):
    """Call it for a registry that holds all that the entry points offer."""

    def __init__(self, new_registry: Callable[[], R], register: Callable[[R, Any], Any]) -> None:
        self._new_registry, self._register = new_registry, register
        # By thread while it loads, and under None when done. A lock held across imports could
        # deadlock, so two threads may both load; the first to finish wins.
        self._registries: dict[int | None, R] = {}

    def __call__(self) -> R:
        thread = threading.get_ident()
        for key in (None, thread):  # a package may encode something as it is imported
            if key in self._registries:
                return self._registries[key]
        registry = self._registries[thread] = self._new_registry()
        try:
            failures = self._load(registry)
            registry = self._registries.setdefault(None, registry)
        finally:
            del self._registries[thread]
        for failure in failures:
            warn(RuntimeWarning(failure))
        return registry

    def _load(self, registry: R) -> list[str]:
        from importlib.metadata import entry_points

        failures = []
        for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
            try:
                self._register(registry, entry.load())
            except Exception as error:  # one broken package must not hide the others
                failures.append(
                    f"the entry point {printable(entry.name)} = {printable(entry.value)} of "
                    f"{GROUP} was skipped ({show_error(error)}); repair or uninstall its package"
                )
        return failures
