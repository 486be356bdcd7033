"""`Registry`, and the global one.

Readers take no lock: a registration builds new tables and swaps them in.
"""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, TypeVar, overload

from tensorpost.errors import UsageError, show_error, show_type
from tensorpost.registry import builtin
from tensorpost.registry.binding import Binding, Upgrade, bind
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.derived import derive

Target = TypeVar("Target")


class Registry:
    """A set of decomposers. A new one holds the built-in ones and nothing else."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._install({})

    def _install(self, bindings: dict[type | str, Binding]) -> None:
        # One attribute, so that a reader never pairs new bindings with an old cache.
        self._state: tuple[dict[type | str, Binding], dict[type, Binding]] = bindings, {}

    def copy(self) -> Registry:
        """An independent registry with the same decomposers."""
        twin = Registry()
        twin._install(self._state[0])
        return twin

    __copy__ = copy

    @overload
    def register(
        self,
        target: None = None,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] | None = None,
        version: int | None = None,
        upgrade: Upgrade | None = None,
        subclasses: bool | None = None,
        replace: bool = False,
    ) -> Callable[[Target], Target]: ...

    @overload
    def register(
        self,
        target: Target,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] | None = None,
        version: int | None = None,
        upgrade: Upgrade | None = None,
        subclasses: bool | None = None,
        replace: bool = False,
    ) -> Target: ...

    def register(
        self,
        target: Any = None,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] | None = None,
        version: int | None = None,
        upgrade: Upgrade | None = None,
        subclasses: bool | None = None,
        replace: bool = False,
    ) -> Any:
        """Register a decomposer (class or instance), a dataclass, an Enum, a NamedTuple, or all
        the decomposers of a module or package. Works as a decorator, and returns `target`."""
        settings = name, aliases, version, subclasses, upgrade

        def apply(target: Any) -> Any:
            if not isinstance(target, ModuleType):
                self._add([bind(_decomposer_for(target), *settings)], replace)
            elif any(setting is not None for setting in settings):
                raise UsageError("a module's decomposers take their settings from their classes")
            else:
                self._add([bind(_decomposer_for(cls)) for cls in _decomposers_in(target)], replace)
            return target

        return apply if target is None else apply(target)

    def _add(self, added: list[Binding], replace: bool) -> None:
        keys: list[tuple[Any, Binding]] = [
            (key, new) for new in added for key in (new.cls, new.name, *new.aliases)
        ]
        built_in = {key: _built_in(key) for key, _ in keys}  # may import, so outside the lock
        with self._lock:
            bindings = dict(self._state[0])
            for key, new in keys:
                if key in builtin.CORE_TYPES or new.name.startswith("tensorpost."):
                    raise UsageError(f"{new.name} belongs to the format and takes no decomposer")
                old = bindings.get(key) or built_in[key]
                if old is not None and old is not new:
                    if not replace and not new.repeats(old):
                        raise _conflict(key, old)
                    # Left in place, it would write values that come back as the new type.
                    if key in (old.cls, old.name):
                        bindings = {k: kept for k, kept in bindings.items() if kept is not old}
                bindings[key] = new
            self._install(bindings)

    def _for_type(self, cls: type) -> Binding | None:
        bindings, cache = self._state
        found = cache.get(cls)
        if found is None:
            for base in cls.__mro__:
                found = bindings.get(base) or builtin.find(base)
                if found is not None and (base is cls or found.subclasses):
                    cache[cls] = found
                    return found
            return builtin.fallback(cls)
        return found

    def _for_name(self, name: str) -> Binding | None:
        return self._state[0].get(name) or builtin.find(name) or builtin.fallback(name)


def _built_in(key: type | str) -> Binding | None:
    try:
        return builtin.find(key)
    except ImportError:
        return None


def _conflict(key: type | str, old: Binding) -> UsageError:
    what = f"the name {key!r}" if isinstance(key, str) else show_type(key)
    return UsageError(
        f"{what} is already registered, with {show_type(type(old.decomposer))} "
        f"for {show_type(old.cls)}; pass replace=True to replace it"
    )


def _decomposer_for(target: Any) -> Decomposer[Any]:
    if isinstance(target, Decomposer):
        return target
    if not isinstance(target, type):
        raise UsageError(
            f"register takes a class, a Decomposer or a module, not a {show_type(type(target))}"
        )
    if not issubclass(target, Decomposer):
        return derive(target)
    try:
        decomposer: Decomposer[Any] = target()
    except TypeError as error:
        raise UsageError(
            f"cannot make a {show_type(target)} ({show_error(error)}); "
            "define decompose and recompose, and register an instance if it takes arguments"
        ) from error
    return decomposer


def _decomposers_in(package: ModuleType) -> list[type]:
    found = {
        cls: None
        for module in _modules_in(package)
        for cls in vars(module).values()
        if isinstance(cls, type)
        and cls.__module__ == module.__name__
        and issubclass(cls, Decomposer)
        and not cls.__abstractmethods__
        and not getattr(cls, "__parameters__", ())
    }
    if not found:
        raise UsageError(f"{package.__name__} defines no Decomposer")
    return list(found)


def _modules_in(package: ModuleType) -> Iterator[ModuleType]:
    import pkgutil

    yield package
    for child in pkgutil.iter_modules(getattr(package, "__path__", [])):
        if child.name != "__main__":
            yield from _modules_in(importlib.import_module(f"{package.__name__}.{child.name}"))


def checked(registry: object) -> Registry:
    if not isinstance(registry, Registry):
        raise UsageError(f"registry must be a Registry, not a {show_type(type(registry))}")
    return registry


default_registry = Registry()
register = default_registry.register
