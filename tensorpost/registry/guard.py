"""Fails a decode if a registered class's own code evaluates text or reaches the system.

Python raises an audit event before each such action. Our hook looks up the stack of the thread that
raised it. If it comes to a frame of `guarded` before it comes to an import, it refuses the action,
and it records the attempt so that catching the error does not help. This module must stay plain
Python, since compiled functions leave no frames.

A hook cannot be removed, and it slows the whole process a little. So it is installed only when a
class's own code first runs. It is a second line of defence: compiled code raises no events.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import starmap
from threading import get_ident
from types import CodeType, FrameType
from typing import TypeVar

from tensorpost.errors import DecodeError, printable
from tensorpost.registry.audit import filtered
from tensorpost.registry.names import label_of
from tensorpost.wire.budget import Budget, current_budget, once

T = TypeVar("T")

_EVENTS = {
    "evaluate text as code": "exec compile code.__new__",
    "unpickle": "pickle.find_class marshal.load marshal.loads",
    "start or signal a process": (
        "subprocess.Popen os.system os.exec os.spawn os.posix_spawn os.fork os.forkpty pty.spawn "
        "os.startfile os.kill os.killpg _winapi.CreateProcess _posixsubprocess.fork_exec"
    ),
    "use the network": (
        "socket.__new__ socket.bind socket.connect socket.sendto socket.sendmsg "
        "socket.getaddrinfo socket.gethostbyname socket.gethostbyaddr socket.getnameinfo"
    ),
    "write, move or remove a file": (
        "open os.remove os.rename os.mkdir os.rmdir os.link os.symlink os.truncate os.chmod "
        "os.chown os.utime os.setxattr os.removexattr shutil.rmtree sqlite3.connect"
    ),
}
_ACTIONS = {event: action for action, events in _EVENTS.items() for event in events.split()}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# By module and function, the frames whose work is not that of the guarded code: an import, a
# finalizer that the garbage collector happens to run, and two helpers that run no given text.
_EXEMPT = {
    ("importlib._bootstrap", "_find_and_load"),
    ("_frozen_importlib", "_find_and_load"),
    ("importlib.util", "__getattribute__"),
    ("weakref", "__call__"),
    ("collections", "namedtuple"),
    ("ast", "parse"),
}

_installed: list[None] = []
_attempts: dict[int, DecodeError] = {}  # by thread: the attempt that will fail its decode
_watched: dict[tuple[int, CodeType], type] = {}  # by thread and method: its class


def guarded(owner: object, function: Callable[..., T], *arguments: object) -> T:
    """Call code of `owner`, which is a registered class or constructor, under the guard."""
    if not _installed:
        _install()
    try:
        return function(*arguments)
    finally:
        if _attempts:
            _raise_attempt()


def guarded_each(
    owner: object, function: Callable[..., T], rows: Iterable[Iterable[object]]
) -> list[T]:
    """Call code of `owner` with each row of arguments, under one guard.

    The reader tries a run again if it fails. An attempt must fail the decode all the same.
    """
    try:
        return guarded(owner, list, starmap(function, rows))
    except _AttemptError as attempt:
        check_at_end(partial(_fail, str(attempt)))
        raise


def _fail(text: str) -> None:
    raise DecodeError(text)


class _AttemptError(DecodeError):
    """The guard has stopped an action."""


def watch(cls: type, methods: tuple[CodeType, ...]) -> None:
    """Guard methods that Python calls by itself, such as `__hash__`, until this decode ends."""
    budget = current_budget()
    keys = {key for method in methods if (key := (get_ident(), method)) not in _watched}
    if budget is not None and keys:
        _install()
        _watched.update(dict.fromkeys(keys, cls))
        _ending_of(budget).watched += keys


def check_at_end(check: Callable[[], None]) -> None:
    """Run a check once all values of this decode are built, so that none can change after it."""
    budget = current_budget()
    if budget is None:
        check()
    else:
        _ending_of(budget).checks.append(check)


class _Ending:
    """The last work of a decode. It may raise, so it comes after all the other such work."""

    def __init__(self, budget: Budget) -> None:
        self.watched: list[tuple[int, CodeType]] = []
        self.checks: list[Callable[[], None]] = []
        budget.at_exit.insert(0, partial(self._run, budget))

    def _run(self, budget: Budget) -> None:
        for key in self.watched:
            del _watched[key]
        if get_ident() in _attempts:
            _fail(str(_attempts.pop(get_ident())))
        with budget:
            for check in self.checks:
                check()


def _ending_of(budget: Budget) -> _Ending:
    return once(_Ending, (), partial(_Ending, budget))


def _install() -> None:
    if not _installed:  # two threads may both add the hook, which does no harm
        sys.addaudithook(filtered(_ACTIONS, _judge))
        _installed.append(None)


def _raise_attempt() -> None:
    attempt = _attempts.pop(get_ident(), None)
    if attempt is not None:
        raise attempt from None


def _judge(event: str, arguments: tuple[object, ...]) -> None:
    if _is_harmless(event, arguments):
        return
    owner = _guarded_owner(sys._getframe().f_back)
    if owner is not None:
        text = (
            f"the code of {printable(label_of(owner))} tried to {_ACTIONS[event]} ({event}) while "
            "it was restoring a value; if you trust the sender, register it with trusted=True"
        )
        _attempts.setdefault(get_ident(), _AttemptError(text))
        raise DecodeError(text)


def _is_harmless(event: str, arguments: tuple[object, ...]) -> bool:
    if event == "open":
        path, _, flags = arguments
        is_null = type(path) is str and path == os.devnull
        return is_null or not (isinstance(flags, int) and flags & _WRITING)
    return event == "sqlite3.connect" and type(arguments[0]) is str and arguments[0] == ":memory:"


def _guarded_owner(frame: FrameType | None) -> object:
    thread = get_ident()
    while frame is not None:
        code = frame.f_code
        if code is guarded.__code__:
            return frame.f_locals["owner"]
        if _watched and (cls := _watched.get((thread, code))) is not None:
            return cls
        if code.co_name == "__del__" or (frame.f_globals.get("__name__"), code.co_name) in _EXEMPT:
            return None
        frame = frame.f_back
    return None
