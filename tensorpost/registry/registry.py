"""`Registry`, and the global one.

Readers take no lock: a registration builds new tables and swaps them in.
"""

from __future__ import annotations

import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar, overload

from tensorpost.errors import UsageError, show_error, show_type
from tensorpost.registry import builtin
from tensorpost.registry.automatic import derive
from tensorpost.registry.binding import Binding, Upgrade, bind
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.derived import derive_value_type
from tensorpost.registry.entry_points import EntryPoints
from tensorpost.registry.functions import FunctionTable, NamedFunction, is_function, named_function

Target = TypeVar("Target")

_CORE_CLASSES = {f"builtins.{cls.__name__}": cls for cls in builtin.CORE_TYPES}


class Registry:
    """The types, classes and functions that may travel, and the names that they travel under.

    A message can only choose among what the receiver's registry holds. A new registry holds the
    built-in types, and those that installed packages offer in the entry-point group
    `tensorpost.decomposers`. Calls use `tensorpost.default_registry` unless given `registry=`.
    Any thread may register at any time.

    Example:
        ```python
        registry = tensorpost.default_registry.copy()
        registry.register(Update)
        message = tensorpost.encode(Update(weights), registry=registry)
        ```
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._functions = FunctionTable()
        self._install({})

    def _install(self, bindings: dict[type | str, Binding]) -> None:
        # One attribute, so that a reader never pairs new bindings with an old cache.
        self._state: tuple[dict[type | str, Binding], dict[type, Binding]] = bindings, {}

    def copy(self) -> Registry:
        """An independent registry with the same decomposers."""
        twin = Registry()
        twin._functions = self._functions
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
        """Let a type, a class or a function travel. Call it on both sides.

        It works as a decorator too, with or without arguments. Registering the same thing twice is
        harmless. **Registering a class is trusting it** with a sender's data: its `__setstate__`,
        and its constructor if it defines `__reduce__`, run on what a message holds.

        Args:
            target: One of these, or a list of them:

                - a class: its instances travel, and so does the class itself, as a value;
                - a function: it travels as a name, and decoding never calls it;
                - a `Decomposer`, class or instance, for full control of one type;
                - an `ArrayBackend`, for a new kind of array;
                - a module or package, for every `Decomposer` that it defines.
            name: The name in messages; by default the module and the qualified name.
            aliases: Other names that are accepted, such as the name before a rename.
            version: Raise it when the type's data changes, and give `upgrade`.
            upgrade: `upgrade(data, version)` turns an older version's data into today's.
            subclasses: Let a `Decomposer` take the subclasses of its type too.
            replace: Take the place of what is registered for this type or name.

        Returns:
            `target`, or without one a decorator.

        Raises:
            ValueError: `target` cannot be registered, or the type or a name is taken. Nothing of a
                list is then registered.

        Example:
            ```python
            tensorpost.register([torch.nn.Linear, torch.optim.SGD, torch.nn.functional.relu])

            @tensorpost.register(name="myapp.Update")
            class Update: ...
            ```
        """
        settings = _Settings(name, aliases, version, subclasses, upgrade)

        def apply(target: Any) -> Any:
            entries = list(_entries_for(target, settings))
            bindings = [entry for entry in entries if isinstance(entry, Binding)]
            functions = [entry for entry in entries if isinstance(entry, NamedFunction)]
            self._add(bindings, functions, replace)
            return target

        return apply if target is None else apply(target)

    def _add(self, added: list[Binding], functions: list[NamedFunction], replace: bool) -> None:
        keys: list[tuple[Any, Binding]] = [
            (key, new) for new in added for key in (new.cls, new.name, *new.aliases)
        ]
        built_in = {key: _built_in(key) if isinstance(key, str) else None for key, _ in keys}
        built_in |= {key: _built_in(key) for new in functions for key in new.names}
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
            table = self._functions.extended(functions, replace)
            for key in built_in:
                if key in table.by_name and (bindings.get(key) or built_in[key]):
                    raise UsageError(
                        f"the name {key!r} would stand for both a type and a function; "
                        "pass another name="
                    )
            self._functions = table
            self._install(bindings)

    def _for_type(self, cls: type) -> Binding | None:
        """The binding that takes instances of `cls`."""
        found = self._state[1].get(cls) or self._registered(cls)
        if found is None:
            offered = installed()
            # A package may also have registered its types here as it was imported.
            found = self._registered(cls) or offered._registered(cls)
        return found

    def _registered(self, cls: type) -> Binding | None:
        bindings, cache = self._state
        # A user's decomposer wins over the built-in ones, unless it takes every object.
        bases = cls.__mro__[:-1]
        for find, classes in (bindings.get, bases), (builtin.find, bases), (bindings.get, [object]):
            for base in classes:
                found = find(base)
                if found is not None and (base is cls or found.subclasses):
                    cache[cls] = found
                    return found
        return None

    def _for_name(self, name: str) -> Binding | None:
        """Raises ImportError for a built-in type whose library is missing."""
        found = self._state[0].get(name) or builtin.find(name)
        if found is None:
            offered = installed()
            found = self._state[0].get(name) or offered._state[0].get(name)
        return found

    def _name_of(self, value: Any) -> str | None:
        """The name under which a class or a function travels as a value."""
        if not isinstance(value, type):
            found = self._functions.by_id.get(id(value))
            found = found or installed()._functions.by_id.get(id(value))
            return None if found is None else found.names[0]
        if value in builtin.CORE_TYPES:
            return f"builtins.{value.__name__}"
        binding = self._for_type(value)
        return binding.name if binding is not None and binding.cls is value else None

    def _named(self, name: str) -> Any:
        """The class or function of that name, or None. Raises ImportError as `_for_name` does."""
        if name in _CORE_CLASSES:
            return _CORE_CLASSES[name]
        found = self._functions.by_name.get(name)
        if found is None and (binding := self._for_name(name)) is not None:
            return binding.cls
        found = found or installed()._functions.by_name.get(name)
        return None if found is None else found.function

    def _backend(self, name: str) -> Any:
        """The array backend of that name, or None."""
        binding = self._for_name("array:" + name)
        return None if binding is None else getattr(binding.decomposer, "backend", None)


class _Settings(NamedTuple):
    name: str | None = None
    aliases: Sequence[str] | None = None
    version: int | None = None
    subclasses: bool | None = None
    upgrade: Upgrade | None = None


def _entries_for(target: Any, settings: _Settings) -> Iterator[Binding | NamedFunction]:
    has_settings = settings != _Settings()
    if type(target) in (list, tuple, set, frozenset):
        if has_settings:
            raise UsageError("settings belong to one target; register that one apart from the list")
        for item in target:
            yield from _entries_for(item, settings)
    elif isinstance(target, ModuleType):
        if has_settings:
            raise UsageError("a module's decomposers take their settings from their classes")
        yield from (bind(_decomposer_for(cls)) for cls in _decomposers_in(target))
    elif is_function(target):
        if settings[2:] != _Settings()[2:]:
            raise UsageError("a function takes only name=, aliases= and replace=")
        yield named_function(target, settings.name, settings.aliases)
    elif has_settings or not _travels_already(target):
        yield bind(_decomposer_for(target), *settings)


def _travels_already(target: Any) -> bool:
    """A built-in type's codec knows it better than a derived decomposer would."""
    if not isinstance(target, type) or derive_value_type(target) is not None:
        return False
    return target in builtin.CORE_TYPES or bool(_built_in(target))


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
    offers_one = callable(getattr(target, "_decomposer", None))  # as an array backend does
    if not isinstance(target, type):
        if offers_one:
            return _decomposer_for(target._decomposer())
        raise UsageError(
            "register takes a class, a function, a Decomposer, a module or a list of them, "
            f"not a {show_type(type(target))}"
        )
    if not (offers_one or issubclass(target, Decomposer)):
        return derive(target)
    try:
        instance = target()
    except TypeError as error:
        methods = "its abstract methods" if offers_one else "decompose and recompose"
        raise UsageError(
            f"cannot make a {show_type(target)} ({show_error(error)}); "
            f"define {methods}, and register an instance if it takes arguments"
        ) from error
    return _decomposer_for(instance)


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
        raise UsageError(
            f"{package.__name__} defines no Decomposer; pass a list of its classes instead"
        )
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


installed: EntryPoints[Registry] = EntryPoints(Registry, Registry.register)
default_registry = Registry()
register = default_registry.register
