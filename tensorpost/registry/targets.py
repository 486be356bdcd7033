"""Turns what `register` was given into bindings and named functions."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from tensorpost.errors import UsageError, show_error, show_type
from tensorpost.registry import builtin
from tensorpost.registry.automatic import derive, record_decomposer
from tensorpost.registry.binding import Binding, Upgrade, bind
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.functions import NamedFunction, is_function, named_function
from tensorpost.registry.names import CALLED, LOCAL, label_of, owner_class, resolve
from tensorpost.registry.safeguards import Preset

# Importing these runs a program, or needs pytest.
_NOT_LIBRARY_CODE = re.compile(r"__main__|conftest|setup|_?tests?|test_\w*|\w*_tests?|_?testing")


@dataclass(frozen=True)
class Settings:
    """The keywords of one call of `register`."""

    name: str | None = None
    aliases: Sequence[str] | None = None
    version: int | None = None
    subclasses: bool | None = None
    upgrade: Upgrade | None = None
    constructor: bool = False
    trusted: bool = False

    def has_names(self) -> bool:
        """Whether there are settings that can suit only one target."""
        return (self.name, self.aliases) != (None, None) or self.has_versions()

    def has_versions(self) -> bool:
        """Whether there are settings that only a type takes."""
        return (self.version, self.subclasses, self.upgrade) != (None, None, None)


@dataclass
class Additions:
    """What one call of `register` adds."""

    bindings: list[Binding] = field(default_factory=list)
    functions: list[NamedFunction] = field(default_factory=list)
    constructors: list[NamedFunction] = field(default_factory=list)
    spellings: dict[str, object] = field(default_factory=dict)
    """What each dotted name stood for. A message may use that name too."""
    optional: set[int] = field(default_factory=set)
    """The ids of the entries that yield to an earlier registration of their class or function."""

    def add(self, target: object, settings: Settings) -> None:
        """Raises UsageError for a target that cannot be registered with these settings."""
        if isinstance(target, Preset) or type(target) in (list, tuple, set, frozenset):
            if settings.has_names():
                raise UsageError("settings belong to one target; register it apart from the list")
            items: Any = target
            for item in items:
                (self._add_optional if isinstance(target, Preset) else self.add)(item, settings)
        elif isinstance(target, str):
            self._add_name(target, settings)
        elif isinstance(target, ModuleType):
            if settings != Settings():
                raise UsageError("a module's decomposers take their settings from their classes")
            self.bindings += [bind(_decomposer_for(cls, False)) for cls in _decomposers_in(target)]
        elif settings.constructor or is_function(target):
            self._add_function(target, settings)
        elif settings.has_names() or not _travels_already(target):
            decomposer = _decomposer_for(target, settings.trusted)
            names = settings.name, settings.aliases, settings.version, settings.subclasses
            self.bindings.append(bind(decomposer, *names, settings.upgrade))

    def _add_optional(self, target: object, settings: Settings) -> None:
        counts = len(self.bindings), len(self.functions)
        self.add(target, settings)
        if not settings.trusted:
            self.optional.update(map(id, self.bindings[counts[0] :] + self.functions[counts[1] :]))

    def _add_function(self, function: object, settings: Settings) -> None:
        if settings.has_versions():
            raise UsageError("a function takes only name=, aliases=, constructor= and trusted=")
        if not (is_function(function) or isinstance(function, type)):
            raise UsageError(f"a constructor is a function or a class, not a {_kind(function)}")
        entry = named_function(function, settings.name, settings.aliases, settings.trusted)
        if settings.constructor:
            self.constructors.append(entry)
        if not isinstance(function, type):
            self.functions.append(entry)

    def _add_name(self, text: str, settings: Settings) -> None:
        name = text.removesuffix(CALLED)
        target = resolve(name)
        is_class = isinstance(target, type)
        if name != text and not is_class:  # a class is called only if its own hooks say so
            settings = replace(settings, constructor=True)
        method = getattr(target, "__func__", None)
        if method and owner_class(target) and label_of(method) == name and not settings.constructor:
            self._add_optional(method, Settings())  # subclasses bind the same function
            target = method
        if isinstance(target, ModuleType) or settings.has_names():
            self.add(target, settings)
            return
        is_object = not (is_class or is_function(target) or _offers_decomposer(target))
        if is_object and type(target) in builtin.CORE_TYPES:
            self.add(target, settings)  # such as a list of decomposers
        elif is_object and not settings.constructor:
            self.functions.append(NamedFunction(target, (name,)))  # such as a sentinel
        elif LOCAL not in name and (LOCAL in label_of(target) or "<lambda>" in label_of(target)):
            self._add_optional(target, replace(settings, name=name))
        else:
            self._add_optional(target, settings)
        self.spellings[name] = target


def _kind(target: object) -> str:
    return show_type(type(target))


def _travels_already(target: object) -> bool:
    """A built-in type's codec knows it better than a derived decomposer would."""
    if not isinstance(target, type) or record_decomposer(target) is not None:
        return False
    return target in builtin.CORE_TYPES or builtin.find_if_installed(target) is not None


def _offers_decomposer(target: object) -> bool:
    """An array backend offers one by its method `_decomposer`."""
    cls = target if isinstance(target, type) else type(target)
    return issubclass(cls, Decomposer) or callable(getattr(cls, "_decomposer", None))


def _decomposer_for(target: Any, trusted: bool) -> Decomposer[Any]:
    if isinstance(target, Decomposer):
        return target
    if not _offers_decomposer(target):
        if isinstance(target, type):
            return derive(target, trusted)
        raise UsageError(
            "register takes a class, a function, a dotted name, a Decomposer, a module or a list "
            f"of them, not a {_kind(target)}"
        )
    if not isinstance(target, type):
        return _decomposer_for(target._decomposer(), trusted)
    try:
        instance = target()
    except TypeError as error:
        is_backend = not issubclass(target, Decomposer)
        methods = "its abstract methods" if is_backend else "decompose and recompose"
        raise UsageError(
            f"cannot make a {show_type(target)} ({show_error(error)}); "
            f"define {methods}, and register an instance if it takes arguments"
        ) from error
    return _decomposer_for(instance, trusted)


def _decomposers_in(package: ModuleType) -> list[type]:
    found = {
        cls: None
        for module in _modules_in(package)
        for cls in list(vars(module).values())
        if isinstance(cls, type)
        and cls.__module__ == module.__name__
        and issubclass(cls, Decomposer)
        and not cls.__abstractmethods__
        and not getattr(cls, "__parameters__", ())
    }
    if not found:
        name = package.__name__.partition(".")[0]
        preset = (
            f', or tensorpost.preset("{name}")' if name in ("sklearn", "scipy", "torch") else ""
        )
        raise UsageError(
            f"{package.__name__} defines no Decomposer; pass a list of its classes{preset}"
        )
    return list(found)


def _modules_in(package: ModuleType) -> Iterator[ModuleType]:
    import pkgutil

    yield package
    for child in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if not _NOT_LIBRARY_CODE.fullmatch(child.name):
            name = f"{package.__name__}.{child.name}"
            try:
                module = importlib.import_module(name)
            except ImportError as error:
                raise UsageError(
                    f"cannot look for decomposers in {name} ({show_error(error)}); "
                    "register the module that has them, or a list of classes"
                ) from error
            yield from _modules_in(module)
