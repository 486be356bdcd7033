"""Task IDs."""

from __future__ import annotations

from uuid import UUID

from tensorpost.errors import UsageError, show_type

TaskId = str | int | UUID

MAX_TASK_ID = 1024


def task_text(task_id: TaskId) -> str:
    if not isinstance(task_id, (str, int, UUID)):
        raise UsageError(
            f"task_id must be a str, an int or a UUID, not a {show_type(type(task_id))}"
        )
    text = str(task_id)
    if len(text) > MAX_TASK_ID:
        raise UsageError(f"task_id may have {MAX_TASK_ID} characters at most")
    return text
