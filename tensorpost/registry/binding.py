"""A registered decomposer, with the settings that it was registered under."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Any

from tensorpost.errors import UsageError, check_count, show_type
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.derived import Derived
from tensorpost.registry.exceptions import ExceptionDecomposer

Upgrade = Callable[[Any, int], Any]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Binding:
    """A decomposer and its settings."""

    decomposer: Decomposer[Any]
    cls: type
    name: str
    aliases: tuple[str, ...]
    version: int
    subclasses: bool
    upgrade: Upgrade | None

    two_phase: bool = False
    """The decomposer has `create` and `fill`, so its values can be part of a cycle."""

    identity: bool = False
    """The sharing of these values, and of all that they hold, is kept without `shared=True`."""

    holds_lazies: bool = False
    """A `Lazy` may stand among the items. False for a container whose items give paths, but
    which runs code on them when it is filled, such as a `__setstate__`: that waits for its arrays.
    """

    built_in: bool = False
    """It is one of tensorpost's own codecs."""

    def repeats(self, other: Binding) -> bool:
        """The same registration, or the same definition run again, as in a notebook."""
        ours, theirs = self.decomposer, other.decomposer
        if self.cls is not other.cls or type(ours) is not type(theirs):
            return label_of(self.cls) == label_of(other.cls) and (
                label_of(type(ours)) == label_of(type(theirs))
            )
        return self._settings() == other._settings() and (ours is theirs or _alike(ours, theirs))

    def _settings(self) -> tuple[Any, ...]:
        return self.name, self.aliases, self.version, self.subclasses


def _alike(ours: object, theirs: object) -> bool:
    try:
        return bool(ours == theirs or vars(ours) == vars(theirs))
    except Exception:  # state that cannot be compared, such as arrays
        return False


def label_of(target: Any) -> str:
    """The default name of a class or a function."""
    # A ufunc may have no module, and torch's functions are qualified by a private class.
    module = getattr(target, "__module__", None) or type(target).__module__
    is_builtin = isinstance(target, BuiltinFunctionType)
    name = target.__name__ if is_builtin else getattr(target, "__qualname__", target.__name__)
    # multiprocessing's spawn runs the main script under another name.
    return f"{'__main__' if module == '__mp_main__' else module}.{name}"


def checked_names(target: Any, name: Any, aliases: Any) -> tuple[str, tuple[str, ...]]:
    name = label_of(target) if name is None else name
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    if not all(type(text) is str and text for text in (name, *aliases)):
        raise UsageError(f"the name and aliases of {label_of(target)} must be non-empty strings")
    return name, aliases


def bind(
    decomposer: Decomposer[Any],
    name: str | None = None,
    aliases: Any = None,
    version: int | None = None,
    subclasses: bool | None = None,
    upgrade: Upgrade | None = None,
    *,
    built_in: bool = False,
) -> Binding:
    """Arguments that are given win over the decomposer's attributes."""
    cls = decomposer.supported_type()
    if not isinstance(cls, type):
        raise UsageError(f"{show_type(type(decomposer))}.supported_type() must return a class")
    name, aliases = checked_names(
        cls,
        decomposer.name if name is None else name,
        decomposer.aliases if aliases is None else aliases,
    )
    version = decomposer.version if version is None else version
    check_count("version", version, 1, 2**32)
    subclasses = decomposer.subclasses if subclasses is None else subclasses
    if subclasses and isinstance(decomposer, (Derived, ExceptionDecomposer)):
        raise UsageError(
            f"subclasses=True would flatten the subclasses of {show_type(cls)}: "
            "register each, or write a Decomposer that tells them apart"
        )
    if upgrade is None and type(decomposer).upgrade is not Decomposer.upgrade:
        upgrade = decomposer.upgrade
    elif upgrade is not None and decomposer.container:
        upgrade = _on_items(upgrade)
    kind = type(decomposer)
    return Binding(
        *(decomposer, cls, name, aliases, version, subclasses, upgrade),
        two_phase=kind.create is not Decomposer.create and kind.fill is not Decomposer.fill,
        identity=bool(decomposer.identity),
        holds_lazies=bool(decomposer.container) and not getattr(decomposer, "reads_items", False),
        built_in=built_in,
    )


def _on_items(upgrade: Upgrade) -> Upgrade:
    return lambda data, version: (upgrade(data[0], version), data[1])
