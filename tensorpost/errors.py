"""The exceptions, and the helpers that put values, paths and types into their messages."""

from __future__ import annotations

import enum
import importlib
import re
import reprlib
import sys
import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

Path = tuple[Any, ...]  # the keys, positions and attributes that lead from a root to a value
_SEQUENCES = list, tuple, set, frozenset


class TensorpostError(Exception):
    """The base of every error that tensorpost raises."""


class EncodeError(TensorpostError):
    """A value cannot travel faithfully."""

    def __init__(self, *args: object, missing: Iterable[str] = ()) -> None:
        super().__init__(*args)
        if missing := list(missing):
            self.missing = missing

    @cached_property
    def missing(self) -> list[str]:
        """The names that `register` takes for what is not registered."""
        return []


class DecodeError(TensorpostError):
    """A message cannot be turned back into its value."""


class CorruptError(DecodeError):
    """The bytes are damaged, cut short, or not a message at all."""


class LimitError(DecodeError):
    """The message asks for more than the receiver's `Limits` allow."""


class UnknownTypeError(DecodeError):
    """The message holds a type that the receiver has not registered."""

    def __init__(self, *args: object, missing: Iterable[str] = ()) -> None:
        super().__init__(*args)
        if missing := list(missing):
            self.missing = missing

    @cached_property
    def missing(self) -> list[str]:
        """The names that are not registered. The sender chose them, so read them before you
        pass them to `register`, which imports them."""
        return []


class BaseMismatchError(DecodeError):
    """A delta was made against another base than the one given."""


class TransferError(TensorpostError):
    """Referenced data could not be moved."""


class ExpiredError(TransferError):
    """The provider no longer has the reference."""


class TransferCancelledError(TransferError):
    """The caller cancelled the transfer."""


class TransferTimeoutError(TransferError):
    """Nothing came within the `timeout`."""


class MismatchWarning(UserWarning):
    """With `strict=False`, the message and `into=` did not have the same arrays."""

    missing: list[str]
    """The target's keys that the message lacks, with their steps joined by dots."""

    unexpected: list[str]
    """The message's keys that the target lacks."""

    def __init__(self, text: str, missing: Iterable[str] = (), unexpected: Iterable[str] = ()):
        super().__init__(text)
        self.missing, self.unexpected = list(missing), list(unexpected)


class UsageError(TensorpostError, ValueError):
    """An argument is wrong."""


class MissingExtraError(TensorpostError, ImportError):
    """An optional dependency is not installed."""


class FileError(TransferError, OSError):
    """A file, a bucket or a stream failed."""


class MissingFileError(FileError, FileNotFoundError):
    """There is no such file."""


class ForbiddenError(FileError, PermissionError):
    """A server or a file system refused access, so it is not known whether the file exists."""


class ConflictError(FileError):
    """Another writer changed the same checkpoint or topic first, so this write was not stored."""


class Attribute(str):
    """A path step that is an attribute's name."""


@dataclass(frozen=True)
class Aside:
    """A path step that Python has no syntax for, such as a dict's key."""

    text: str

    def __str__(self) -> str:
        return self.text


def printable(text: str, limit: int = 200) -> str:
    """Make foreign text safe for a log or a terminal, and mask the secret in a server's URL."""
    if "/secret-" in text:
        text = re.sub(r"(?<=/secret-)[0-9a-f]{16,}", "...", text)
    if len(text) > limit:
        text = text[:limit] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class _Brief(reprlib.Repr):
    """Calls an object's own `repr` only if it holds no containers, which may be vast if shared."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxtuple, self.maxstring, self.maxlong, self.maxother = 4, 8, *[400] * 3

    def repr_instance(self, x: object, level: int) -> str:
        attributes = [*getattr(x, "__dict__", {}).values()] if not isinstance(x, type) else []
        slots = [getattr(x, name, None) for name in getattr(type(x), "__slots__", ())]
        parts = [*x, *x.values()] if isinstance(x, dict) else x if isinstance(x, _SEQUENCES) else ()
        if isinstance(x, enum.Enum) or all(map(_is_flat, chain(attributes, slots, parts))):
            return super().repr_instance(x, level)
        return f"<{type(x).__name__}>"


def _is_flat(value: object) -> bool:
    return isinstance(value, (str, bytes, int, float, type(None), type, enum.Enum))


def brief(value: object) -> str:
    """Return a short `repr` that is safe for a terminal, and quick for a value of any shape."""
    try:
        return printable(_Brief().repr(value))
    except Exception:  # such as an int with too many digits to print
        return f"<{type(value).__name__}>"


def show_path(path: Iterable[object]) -> str:
    """Spell a path as Python would, such as `obj["model"].weight`."""
    steps = [_show_step(step) for step in path]
    if len(steps) > 24:
        steps[12:-12] = ["..."]
    return "obj" + "".join(steps)


def _show_step(step: object) -> str:
    if isinstance(step, Attribute):
        return "." + printable(step)
    if isinstance(step, Aside):
        return f"<{printable(step.text)}>"
    if isinstance(step, str):
        return '["' + printable(step.replace("\\", "\\\\").replace('"', '\\"')) + '"]'
    return f"[{step}]" if type(step) is int and abs(step) < 1 << 64 else f"[{brief(step)}]"


def show_type(cls: type) -> str:
    return printable(f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins."))


def show_error(error: BaseException) -> str:
    """Describe an exception in one short line that is safe for a terminal."""
    if isinstance(error, TensorpostError):
        return str(error)
    # Its text is made of its arguments, which a decomposer may have taken from a message.
    is_flat = all(_is_flat(item) or isinstance(item, BaseException) for item in error.args)
    text = error if is_flat else ", ".join(map(brief, error.args[:4]))
    return printable(f"{type(error).__name__}: {text}".removesuffix(": "), 400)


def restate(error: TensorpostError, text: str) -> TensorpostError:
    """Return `error` with new words, keeping its class, cause and traceback."""
    error.args = (text,)
    return error


Caller = tuple[str, int, dict[str, Any]]  # a file, a line, and the globals there
# A worker thread has no frame of the user's, so the call that starts it sets this.
CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)
_NOT_CALLERS = ("tensorpost", "contextlib")  # a context manager that decorates adds a frame


def find_caller() -> Caller:
    """Find the user's line. A `stacklevel` cannot, since compiled code has no frames to count."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).split(".")[0] in _NOT_CALLERS:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals


def warn(warning: Warning) -> None:
    """Give a warning that points at the user's line."""
    file, line, scope = CALLER.get() or find_caller()
    shown = scope.setdefault("__warningregistry__", {})
    warnings.warn_explicit(warning, type(warning), file, line, scope.get("__name__", file), shown)


def require(module: str, extra: str, purpose: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'{purpose} needs the {module} package: pip install "tensorpost[{extra}]"'
        ) from error


def check_count(name: str, value: object, least: int, most: int | None = None) -> None:
    if type(value) is not int or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UsageError(f"{name} must be an int {bounds}, not {printable(repr(value))}")


def check_seconds(name: str, value: object) -> None:
    # Sockets and locks overflow on longer waits.
    if not isinstance(value, (int, float)) or not 0 < value <= 2_000_000:
        raise UsageError(
            f"{name} must be a number of seconds above 0 and at most 2,000,000, "
            f"not {printable(repr(value))}"
        )
