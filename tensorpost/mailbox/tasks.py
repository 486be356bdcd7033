"""Task IDs, and which tasks are closed.

IDs are compared as text, so `7` and `"7"` are one task. Only `receive_next` needs to give an ID
back, and for it the ID's type travels too.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from uuid import UUID

from tensorpost.errors import ExpiredError, UsageError, printable, show_type

TaskId = str | int | UUID

MAX_TASK_ID = 1024
_REMEMBERED = 65536
_TYPES: dict[str, Callable[[str], TaskId]] = {"int": int, "UUID": UUID}


def task_text(task_id: TaskId) -> str:
    """Check a task's ID, and return the text by which it is compared."""
    if not isinstance(task_id, (str, int, UUID)):
        raise UsageError(
            f"task_id must be a str, an int or a UUID, not a {show_type(type(task_id))}"
        )
    text = str(task_id)
    if len(text) > MAX_TASK_ID:
        raise UsageError(f"task_id may have {MAX_TASK_ID} characters at most")
    return text


def task_type(task_id: TaskId) -> str:
    """Return the name of the ID's type, for `restore_task_id`."""
    return type(task_id).__name__ if type(task_id) in (int, UUID) else "str"


def restore_task_id(text: str, type_name: str) -> TaskId:
    """Turn the text back into an ID of the named type, or raise `ValueError`."""
    return _TYPES.get(type_name, str)(text)


def show_task(task: str) -> str:
    return f"the task {printable(repr(task))}"


class RecentSet:
    """A set that forgets its oldest members, so that a long-running server stays small."""

    def __init__(self) -> None:
        self._members: OrderedDict[Hashable, None] = OrderedDict()

    def __contains__(self, member: Hashable) -> bool:
        return member in self._members

    def add(self, member: Hashable) -> None:
        self._members[member] = None
        if len(self._members) > _REMEMBERED:
            self._members.popitem(last=False)

    def discard(self, member: Hashable) -> None:
        self._members.pop(member, None)


def closed_task(task: str) -> ExpiredError:
    return ExpiredError(f"the server has closed {show_task(task)}; go on to the next one")
