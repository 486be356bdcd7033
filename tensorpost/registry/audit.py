"""The audit hook's filter. It is compiled, as Python calls it for every event of the process."""

from __future__ import annotations

from collections.abc import Callable, Mapping

Judge = Callable[[str, tuple[object, ...]], None]


def filtered(events: Mapping[str, str], judge: Judge) -> Judge:
    """Return a hook that passes these events to `judge`, and ignores the others."""
    wanted = frozenset(events)

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if event in wanted:
            judge(event, arguments)

    return hook
