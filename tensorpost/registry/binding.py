"""A registered decomposer, with the settings that it was registered under."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Final

from tensorpost.errors import UsageError, check_count, show_type
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.derived import Derived
from tensorpost.registry.names import label_of

Upgrade = Callable[[Any, int], Any]


class Binding:
    """A decomposer and its settings. `built_in` is for tensorpost's own codecs."""

    def __init__(
        self,
        decomposer: Decomposer[Any],
        cls: type,
        name: str,
        aliases: tuple[str, ...],
        version: int,
        subclasses: bool,
        upgrade: Upgrade | None,
        built_in: bool,
    ) -> None:
        self.decomposer: Final = decomposer
        self.cls: Final = cls
        self.name: Final = name
        self.aliases: Final = aliases
        self.version: Final = version
        self.subclasses: Final = subclasses
        self.upgrade: Final = upgrade
        self.built_in: Final = built_in
        self.container: Final = bool(decomposer.container)
        # With `create` and `fill`, its values can be part of a cycle.
        kind = type(decomposer)
        self.two_phase: Final = (
            kind.create is not Decomposer.create and kind.fill is not Decomposer.fill
        )
        # A `Lazy` may stand among the items, unless filling runs code on them, as a `__setstate__`
        # does. Then the items still give paths, but the value waits for its arrays.
        self.holds_lazies: Final = self.container and not decomposer.reads_items

    def known_as(self) -> list[type | str]:
        """List the class and the names under which a registry holds this binding."""
        return [self.cls, self.name, *self.aliases]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Binding, (self.decomposer, self.cls, *self._settings(), self.upgrade, self.built_in)

    def repeats(self, other: Binding) -> bool:
        """Whether it is the same registration, or the same definition run again in a notebook."""
        ours, theirs = self.decomposer, other.decomposer
        if self.cls is not other.cls or type(ours) is not type(theirs):
            return label_of(self.cls) == label_of(other.cls) and (
                label_of(type(ours)) == label_of(type(theirs))
            )
        return self._settings() == other._settings() and (ours is theirs or _alike(ours, theirs))

    def _settings(self) -> tuple[object, ...]:
        return self.name, self.aliases, self.version, self.subclasses


def _alike(ours: object, theirs: object) -> bool:
    try:
        return bool(ours == theirs or vars(ours) == vars(theirs))
    except Exception:  # state that cannot be compared, such as arrays
        return False


def checked_names(
    target: object, name: str | None, aliases: Iterable[str]
) -> tuple[str, tuple[str, ...]]:
    """Return the name, by default the target's own, and the aliases. Raises UsageError."""
    name = label_of(target) if name is None else name
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    if not all(type(text) is str and text for text in (name, *aliases)):
        raise UsageError(f"the name and aliases of {label_of(target)} must be non-empty strings")
    return name, aliases


def bind(
    decomposer: Decomposer[Any],
    name: str | None = None,
    aliases: Iterable[str] | None = None,
    version: int | None = None,
    subclasses: bool | None = None,
    upgrade: Upgrade | None = None,
    *,
    built_in: bool = False,
) -> Binding:
    """Bind a decomposer to its settings. Those given here win over the decomposer's attributes."""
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
    if subclasses and isinstance(decomposer, Derived):
        raise UsageError(
            f"subclasses=True would flatten the subclasses of {show_type(cls)}: "
            "register each, or write a Decomposer that tells them apart"
        )
    if upgrade is None and type(decomposer).upgrade is not Decomposer.upgrade:
        upgrade = decomposer.upgrade
    elif upgrade is not None and decomposer.container:
        upgrade = partial(_on_items, upgrade)
    return Binding(decomposer, cls, name, aliases, version, subclasses, upgrade, built_in)


def _on_items(upgrade: Upgrade, data: tuple[object, object], version: int) -> object:
    return upgrade(data[0], version), data[1]
