"""Holding off the garbage collector while we plan for thousands of arrays.

Each array takes a few short-lived objects. Thousands of them set off a full collection, which finds
nothing and, once torch is loaded, takes longer than the whole call. So the collector is paused for
those steps, which only compute. It is never paused while a call waits or downloads.
"""

from __future__ import annotations

import gc
import os

_MANY = 1000  # arrays

_pauses: list[None] = []  # one item while it is we who have paused it


def pause(count: int) -> bool:
    """Pause the collector if there are many arrays. Pass the result to `resume` in a `finally`."""
    if count < _MANY or not gc.isenabled():
        return False
    _pauses.append(None)
    gc.disable()
    return True


def resume(is_paused: bool) -> None:
    """Undo what `pause` did."""
    if is_paused and _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):  # the thread that would resume it does not exist in a child
    os.register_at_fork(after_in_child=lambda: resume(True))
