"""Holding off the garbage collector while a call makes many objects.

Each array takes a few short-lived objects, and each decoded value is one more. Many of them set off
a full collection, which finds nothing and, once torch is loaded, takes longer than the whole call.
So the collector is paused for the steps that only compute. If a whole call only computes and is
brief, one pause spans it. It is not paused while arrays are downloaded or stored.
"""

from __future__ import annotations

import gc
import os

BRIEF = 512 << 20  # a call on fewer bytes than this, all in memory, takes a fraction of a second
MANY = 200  # arrays

_pauses: list[None] = []  # one item while it is we who have paused it


def pause(count: int = MANY) -> bool:
    """Pause the collector if there are many arrays. Pass the result to `resume` in a `finally`."""
    if count < MANY or not gc.isenabled():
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
