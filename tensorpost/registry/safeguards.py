"""What the presets know about other libraries: which classes are safe, and what to check in them.

The knowledge itself is in `tensorpost.codecs.presets`, which announces it here. A safeguard applies
to its class and to the subclasses, however they were registered, and on both sides.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple


class Safeguard(NamedTuple):
    """The steps for one class. A check raises DecodeError, and `trusted=True` skips it."""

    check_arguments: Callable[[tuple[object, ...]], None] | None = None
    """Runs before the class or its `__new__` is called."""

    check_state: Callable[[Any, Any], None] | None = None
    """Gets the value and its state, which may be None, before `__setstate__` does."""

    check_value: Callable[[Any], object] | None = None
    """Runs once all values are built, so it may look at other objects."""

    get_state: Callable[[Any, Any], object] | None = None
    """Turns the value and the state that it gave into the state to send."""

    set_state: Callable[[Any, Any], None] | None = None
    """Takes the place of `__setstate__`, and runs without the guard."""


class Library(NamedTuple):
    """A library that has a preset of its own name. Each function may import it."""

    modules: tuple[str, ...]
    """The modules in or below which the preset's members are defined."""

    names: Callable[[], Collection[str]]
    """The default names of the preset's members."""

    safeguards: Callable[[], Mapping[str, Safeguard]]
    """By the `__name__` of the class, which stays the same when it moves within its library."""


class Preset(list[object]):
    """Classes and functions for `register`. It skips those that are registered already."""


LIBRARIES: dict[str, Library] = {}


def _check_unicode_error(error: UnicodeDecodeError) -> None:
    """Python prints a Unicode error by indexing its object, and checks neither."""
    holds = bytes if isinstance(error, UnicodeDecodeError) else str
    if type(error.object) not in (holds, type(None)) or min(error.start, error.end) < 0:
        raise ValueError("its object, start or end is out of place")


def _check_no_file(arguments: tuple[object, ...]) -> None:
    """dateutil restores a time zone from its state, and would open a file that it is given."""
    if arguments[0] is not None:
        raise ValueError("it names a file")


# These classes belong to no preset.
_BY_NAME = {
    "builtins.UnicodeDecodeError": Safeguard(check_value=_check_unicode_error),
    "builtins.UnicodeEncodeError": Safeguard(check_value=_check_unicode_error),
    "builtins.UnicodeTranslateError": Safeguard(check_value=_check_unicode_error),
    "dateutil.tz.tz.tzfile": Safeguard(check_arguments=_check_no_file),
}


def safeguard_of(cls: type) -> Safeguard | None:
    """Return the safeguard of the nearest base that has one."""
    for base in cls.__mro__:
        if (found := _BY_NAME.get(f"{base.__module__}.{base.__name__}")) is not None:
            return found
        library = LIBRARIES.get(str(base.__module__).partition(".")[0])
        if library is not None and (found := library.safeguards().get(base.__name__)):
            return found
    return None
