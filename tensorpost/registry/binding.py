"""A registered decomposer, with the settings that it was registered under."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorpost.errors import UsageError, check_count, show_type
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.derived import Derived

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


def label_of(cls: type) -> str:
    # multiprocessing's spawn runs the main script under another name.
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def bind(
    decomposer: Decomposer[Any],
    name: str | None = None,
    aliases: Any = None,
    version: int | None = None,
    subclasses: bool | None = None,
    upgrade: Upgrade | None = None,
) -> Binding:
    """Arguments that are given win over the decomposer's attributes."""
    cls = decomposer.supported_type()
    if not isinstance(cls, type):
        raise UsageError(f"{show_type(type(decomposer))}.supported_type() must return a class")
    name = decomposer.name if name is None else name
    name = label_of(cls) if name is None else name
    aliases = decomposer.aliases if aliases is None else aliases
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    if not all(type(text) is str and text for text in (name, *aliases)):
        raise UsageError(f"the name and aliases of {show_type(cls)} must be non-empty strings")
    version = decomposer.version if version is None else version
    check_count("version", version, 1, 2**32)
    subclasses = decomposer.subclasses if subclasses is None else subclasses
    if subclasses and isinstance(decomposer, Derived):
        raise UsageError(
            f"subclasses=True would flatten the subclasses of {show_type(cls)}: "
            "register each, or write a Decomposer that tells them apart"
        )
    if upgrade is None and type(decomposer).upgrade is not Decomposer.upgrade:
        upgrade = decomposer.upgrade
    elif upgrade is not None and decomposer.container:
        upgrade = _on_items(upgrade)
    return Binding(decomposer, cls, name, aliases, version, subclasses, upgrade)


def _on_items(upgrade: Upgrade) -> Upgrade:
    return lambda data, version: (upgrade(data[0], version), data[1])
