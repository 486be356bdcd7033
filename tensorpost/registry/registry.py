"""`Registry`, and the global one.

Readers take no lock: a registration builds new tables and swaps them in.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from tensorpost.errors import UsageError, show_type
from tensorpost.options import check_switch
from tensorpost.registry import builtin
from tensorpost.registry.array_subclasses import ArraySubclassDecomposer
from tensorpost.registry.binding import Binding, Upgrade, bind
from tensorpost.registry.derived import Derived
from tensorpost.registry.entry_points import EntryPoints
from tensorpost.registry.functions import (
    Constructor,
    FunctionTable,
    NamedFunction,
    function_of,
    is_bound_method,
)
from tensorpost.registry.hooks import reduces
from tensorpost.registry.methods import METHOD, MethodDecomposer
from tensorpost.registry.names import CALLED, label_of
from tensorpost.registry.reduced import REDUCTION, AnyReduction, constructor_of
from tensorpost.registry.restorer import Restorer
from tensorpost.registry.targets import Additions, Settings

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
        self._functions, self._constructors = FunctionTable(), FunctionTable()
        self._spellings: dict[str, object] = {}  # the dotted names that `register` has resolved
        self._own: dict[str, Binding] = {}
        self._install({})

    def _install(self, bindings: dict[type | str, Binding]) -> None:
        # One attribute, so that a reader never pairs new bindings with an old cache.
        self._state: tuple[dict[type | str, Binding], dict[type | str, Binding]] = bindings, {}

    def copy(self) -> Registry:
        """Return an independent registry with the same registrations."""
        twin = Registry()
        twin._functions, twin._constructors = self._functions, self._constructors
        twin._spellings = self._spellings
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
        constructor: bool = False,
        trusted: bool = False,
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
        constructor: bool = False,
        trusted: bool = False,
        replace: bool = False,
    ) -> Target: ...

    def register(
        self,
        target: object = None,
        /,
        *,
        name: str | None = None,
        aliases: Sequence[str] | None = None,
        version: int | None = None,
        upgrade: Upgrade | None = None,
        subclasses: bool | None = None,
        constructor: bool = False,
        trusted: bool = False,
        replace: bool = False,
    ) -> object:
        """Let a type, a class or a function travel. Call it on both sides.

        It works as a decorator too, with or without arguments. Registering the same thing twice is
        harmless. **Registering a class is trusting it** with a sender's data: its `__new__` and
        `__setstate__`, and its constructor if it defines `__reduce__`, run on what a message holds.

        Args:
            target: One of these, or a list of them:

                - a class: its instances travel, and so does the class itself, as a value;
                - a function: it travels as a name, and decoding never calls it;
                - a dotted name such as `"myapp.models.Net"`, which this call imports. A name that
                  ends in `()` is a constructor's, as in an error's `missing`;
                - a `preset`, for what is safe to register of one library;
                - a `Decomposer`, class or instance, for full control of one type;
                - an `ArrayBackend`, for a new kind of array;
                - a module or package, for every `Decomposer` that it defines outside its tests.
            name: The name in messages; by default the module and the qualified name.
            aliases: Other names that are accepted, such as the name before a rename.
            version: Raise it when the type's data changes, and give `upgrade`.
            upgrade: `upgrade(data, version)` turns an older version's data into today's.
            subclasses: Let a `Decomposer` take the subclasses of its type too.
            constructor: Let a `__reduce__` name this function. Decoding then calls it with a
                sender's arguments.
            trusted: Let the restore code of this class or constructor evaluate text, unpickle and
                reach the system, which otherwise fails the decode. A sender can then do the same.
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
        for keyword, flag in (
            ("constructor", constructor),
            ("trusted", trusted),
            ("replace", replace),
        ):
            check_switch(keyword, flag)
        if subclasses is not None:
            check_switch("subclasses", subclasses)
        settings = Settings(name, aliases, version, subclasses, upgrade, constructor, trusted)

        def apply(target: Target) -> Target:
            additions = Additions()
            additions.add(target, settings)
            self._add(additions, replace)
            return target

        return apply if target is None else apply(target)

    def _add(self, added: Additions, replace: bool) -> None:
        names = [name for new in added.bindings for name in (new.name, *new.aliases)]
        names += [name for entry in added.functions for name in entry.names]
        built_in = {name: builtin.find_if_installed(name) for name in names}  # it may import
        with self._lock:
            bindings = dict(self._state[0])
            for given in added.bindings:
                new = given if replace else _with_earlier_names(given, bindings.get(given.cls))
                if id(new) not in added.optional or replace or new.cls not in bindings:
                    _insert(new, bindings, built_in, replace)
            functions = [
                entry
                for entry in added.functions
                if id(entry) not in added.optional or not self._functions.entry_of(entry.function)
            ]
            table = self._functions.extended(functions, replace)
            for name in names:
                if name in table.by_name and (bindings.get(name) or built_in[name]):
                    raise UsageError(
                        f"the name {name!r} would stand for both a type and a function; "
                        "pass another name="
                    )
            self._constructors = self._constructors.extended(added.constructors, replace)
            self._functions, self._spellings = table, {**self._spellings, **added.spellings}
            self._install(bindings)

    def _for_type(self, cls: type) -> Binding | None:
        """Return the binding that takes all instances of `cls`."""
        found = self._state[1].get(cls) or self._registered(cls)
        if found is None:
            offered = installed()
            # A package may also have registered its types here as it was imported.
            found = self._registered(cls) or offered._registered(cls, with_built_in=False)
        return found

    def _registered(self, cls: type, with_built_in: bool = True) -> Binding | None:
        bindings, cache = self._state
        # A user's decomposer wins over the built-in ones, unless it takes every object.
        bases = cls.__mro__[:-1]
        searches = (bindings.get, bases), (builtin.find, bases * with_built_in)
        for find, classes in (*searches, (bindings.get, (object,))):
            for base in classes:
                found = find(base)
                if found is not None and (base is cls or found.subclasses):
                    cache[cls] = found
                    return found
        return None

    def _for_value(self, value: object) -> Binding | None:
        """Return the binding for a value that travels by a registered function, not by its type."""
        if is_bound_method(value):
            is_known = self._name_of(function_of(value)) is not None
            return self._own_bindings()[METHOD] if is_known else None
        if self._constructors.entries or installed()._constructors.entries:
            function = constructor_of(value) if reduces(type(value)) else None
            if function is not None and self._name_of(Constructor(function)):
                return self._own_bindings()[REDUCTION]
        return None

    def _own_bindings(self) -> dict[str, Binding]:
        """Return the bindings whose decomposers consult this registry."""
        if not self._own:
            self._own = {
                METHOD: bind(MethodDecomposer(self._name_of), built_in=True),
                REDUCTION: bind(AnyReduction(self._restorer)),
            }
        return self._own

    def _restorer(self, cls: type) -> Restorer | None:
        """Return what restores a registered class from pickle's record, unless it has a codec."""
        binding = self._for_type(cls)
        decomposer = None if binding is None else binding.decomposer
        if not isinstance(decomposer, Derived) or isinstance(decomposer, ArraySubclassDecomposer):
            return None
        return decomposer.restorer

    def _for_name(self, name: str) -> Binding | None:
        """Return the binding of that name. Raises ImportError if its library is missing."""
        bindings, cache = self._state
        found = cache.get(name) or bindings.get(name)
        if found is None and (found := builtin.find(name)) is not None:
            cache[name] = found
        if found is None and name in (METHOD, REDUCTION):
            return self._own_bindings()[name]
        if found is None and isinstance(cls := self._spellings.get(name), type):
            found = self._state[0].get(cls)
        if found is None:
            offered = installed()
            found = self._state[0].get(name) or offered._state[0].get(name)
        return found

    def _name_of(self, value: object) -> str | None:
        """Return the name under which a class, a function or a constructor travels as a value."""
        if type(value) is Constructor:
            entry = self._constructors.entry_of(value.function)
            entry = entry or installed()._constructors.entry_of(value.function)
            return None if entry is None else entry.names[0] + CALLED
        if not isinstance(value, type):
            entry = self._functions.entry_of(value) or installed()._functions.entry_of(value)
            return None if entry is None else entry.names[0]
        if value in builtin.CORE_TYPES:
            return f"builtins.{value.__name__}"
        binding = self._for_type(value)
        return binding.name if binding is not None and binding.cls is value else None

    def _named(self, name: str) -> object:
        """Return the value that `_name_of` gives that name, or None. It may raise ImportError.

        Another tool's pickle does not say whether it calls a function or a class. So a name with
        `()` that is no constructor's gives the class, whose own hooks then decide.
        """
        if name.endswith(CALLED):
            name = name.removesuffix(CALLED)
            entry = self._entry(name, self._constructors)
            entry = entry or installed()._constructors.by_name.get(name)
            if entry is not None:
                return Constructor(entry.function, trusted=entry.trusted)
            found = None if name.endswith(CALLED) else self._named(name)
            return found if isinstance(found, type) else None
        if name in _CORE_CLASSES:
            return _CORE_CLASSES[name]
        entry = self._entry(name, self._functions)
        if entry is None and (binding := self._for_name(name)) is not None:
            return binding.cls
        entry = entry or installed()._functions.by_name.get(name)
        if entry is None and isinstance(cls := self._spellings.get(name), type):
            return cls if self._name_of(cls) else None  # a built-in type, under another name
        return None if entry is None else entry.function

    def _entry(self, name: str, table: FunctionTable) -> NamedFunction | None:
        if name in table.by_name or name not in self._spellings:
            return table.by_name.get(name)
        return table.entry_of(self._spellings[name])

    def _has_newer(self, cls: type) -> bool:
        """Whether a later definition of this class has taken its default name."""
        binding = self._state[0].get(label_of(cls))
        return binding is not None and label_of(binding.cls) == label_of(cls)

    def _backend(self, name: str) -> Any:
        """Return the array backend of that name, or None."""
        binding = self._for_name("array:" + name)
        return None if binding is None else getattr(binding.decomposer, "backend", None)

    def __reduce__(self) -> tuple[object, tuple[list[bytes]]]:
        """A pickled registry keeps each registration that pickle can carry."""
        import pickle

        parts = [Additions(bindings=[b]) for b in dict.fromkeys(self._state[0].values())]
        parts += [Additions(functions=[entry]) for entry in self._functions.entries.values()]
        parts += [Additions(constructors=[entry]) for entry in self._constructors.entries.values()]
        parts += [Additions(spellings={name: found}) for name, found in self._spellings.items()]
        pickled = []
        for part in parts:
            with contextlib.suppress(Exception):  # such as a lambda, or a class made in a function
                pickled.append(pickle.dumps(part))
        return _unpickled, (pickled,)


def _unpickled(parts: list[bytes]) -> Registry:
    import pickle

    registry = Registry()
    for part in parts:
        with contextlib.suppress(ImportError, AttributeError):  # this process lacks that class
            registry._add(pickle.loads(part), replace=True)
    return registry


def _insert(
    new: Binding,
    bindings: dict[type | str, Binding],
    built_in: dict[str, Binding | None],
    replace: bool,
) -> None:
    if new.cls in builtin.CORE_TYPES or new.name.startswith("tensorpost."):
        raise UsageError(f"{new.name} belongs to the format and takes no decomposer")
    earlier = bindings.get(new.cls)
    if earlier and not replace and new.repeats(earlier) and _is_trusted(earlier):
        return  # registering a class again does not withdraw the trust in it
    for key in new.known_as():
        old = bindings.get(key) or (built_in.get(key) if isinstance(key, str) else None)
        if old is not None and old is not new:
            if not replace and not new.repeats(old):
                what = f"the name {key!r}" if isinstance(key, str) else show_type(key)
                raise UsageError(
                    f"{what} is already registered, with {show_type(type(old.decomposer))} "
                    f"for {show_type(old.cls)}; pass replace=True to replace it"
                )
            # Left in place, it would write values that come back as the new type.
            if key in (old.cls, old.name):
                for other in old.known_as():
                    if bindings.get(other) is old:
                        del bindings[other]
        bindings[key] = new


def _with_earlier_names(new: Binding, earlier: Binding | None) -> Binding:
    """`register(cls, trusted=True)` alone keeps the name and version that the class has."""
    if earlier is None or not _is_trusted(new) or new.decomposer != earlier.decomposer:
        return new
    if (new.name, new.aliases, new.version, new.upgrade) != (label_of(new.cls), (), 1, None):
        return new
    settings = earlier.name, earlier.aliases, earlier.version, False, earlier.upgrade
    return Binding(new.decomposer, new.cls, *settings, built_in=False)


def _is_trusted(binding: Binding) -> bool:
    return isinstance(binding.decomposer, Derived) and binding.decomposer.restorer.trusted


def checked(registry: object) -> Registry:
    """Return the value of a `registry=` option, or raise UsageError."""
    if not isinstance(registry, Registry):
        raise UsageError(f"registry must be a Registry, not a {show_type(type(registry))}")
    return registry


installed: EntryPoints[Registry] = EntryPoints(Registry, Registry.register)
default_registry = Registry()
register = default_registry.register
