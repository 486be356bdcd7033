"""What to tell a user about types that are not registered: all of them at once, with a way out."""

from __future__ import annotations

import sys
from collections.abc import Iterable, MappingView
from types import GeneratorType
from typing import Any

import numpy as np

from tensorpost.errors import EncodeError, UnknownTypeError, printable, show_error, show_type
from tensorpost.registry.automatic import derive
from tensorpost.registry.binding import label_of
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.derived import derive_value_type
from tensorpost.registry.functions import is_bound_method, is_function, needs_name
from tensorpost.registry.registry import Registry, default_registry

_OR_PICKLE = "pass allow_pickle=True on both sides, if they trust each other"
_MOST_NAMES = 1000  # a message may list any number


def provisional_children(value: Any) -> Iterable[Any]:
    """What an unregistered value would hold if its class were registered. Never raises."""
    try:
        if isinstance(value, type) or _is_registered_by_name(value):
            return []
        decomposer = derive(type(value))
        data = decomposer.decompose(value)
    except Exception:  # `unregistered_error` says why
        return []
    if isinstance(data, Constructed):
        return [*data.arguments, data.items, data.extra]
    return list(data) if decomposer.container else [data]


def unregistered_error(found: list[tuple[Any, str]], registry: Registry) -> EncodeError:
    """`found` holds a sample, with its path, of each unregistered type, class and function."""
    call = "tensorpost.register" if registry is default_registry else "registry.register"
    lines, targets = [], {}
    for value, path in found:
        problem, target = _diagnose(value, registry, call)
        lines.append(f"cannot encode {path}: {problem}")
        if target is not None:
            targets[id(target)] = target
    if not targets:
        return EncodeError("\n".join(lines) + f"; or {_OR_PICKLE}")
    spelled = [_spell(target) for target in targets.values()]
    modules = {module for module, _ in spelled if module}
    modules |= {"tensorpost"} if registry is default_registry else set()
    imports = f"import {', '.join(sorted(modules))}; " if modules else ""
    lines.append(f"Either {_OR_PICKLE}, or run this on both sides:")
    lines.append(f"{imports}{call}([{', '.join(code for _, code in spelled)}])")
    return EncodeError("\n".join(lines))


def unknown_types_error(names: list[str]) -> UnknownTypeError:
    """The names come from a message, so they are never worded as code to paste."""
    shown = [printable(name) for name in dict.fromkeys(names)]
    if len(shown) == 1:
        return UnknownTypeError(
            f"the type {shown[0]} is not registered here; register it with "
            f'tensorpost.register, adding aliases=["{shown[0]}"] if it has another name here'
        )
    more = f" and {len(shown) - _MOST_NAMES:,} more" if len(shown) > _MOST_NAMES else ""
    return UnknownTypeError(
        f"the types {', '.join(shown[:_MOST_NAMES])}{more} are not registered here; register "
        "those that you trust with tensorpost.register([...]), and one that has another name "
        "here with aliases=[...]"
    )


def _is_registered_by_name(value: Any) -> bool:
    """A function, unlike a callable object that merely has a name among its attributes."""
    cls = type(value)
    return is_function(value) and (
        cls.__module__ in ("builtins", "numpy")
        or hasattr(cls, "__get__")  # as Cython's functions have
        or (hasattr(value, "__wrapped__") and _spell(value)[0] is not None)
    )


def _diagnose(value: Any, registry: Registry, call: str) -> tuple[str, Any]:
    """What is wrong, and the class or function that it would help to register, if any."""
    if isinstance(value, type):
        return f"the class {show_type(value)} is not registered", value
    if _is_registered_by_name(value):
        return _diagnose_function(value, call)
    cls = type(value)
    name = show_type(cls)
    if any(label_of(known.cls) == label_of(cls) for known in registry._state[0].values()):
        return (
            f"{name} has been defined and registered again since this value was made; "
            "make the value again, or register each class with a name= of its own"
        ), None
    instead = _plainer_value(value)
    instead = f"send {instead} instead, or " if instead else ""
    try:
        derive(cls).decompose(value)
    except Exception as error:
        return (
            f"{name} is not registered, and needs more than that; {instead}register a "
            f"tensorpost.Decomposer[{cls.__name__}] with @tensorpost.register ({show_error(error)})"
        ), None
    if derive_value_type(cls) is not None:
        # Nobody can name a class that a library made on the fly, as for `DataFrame.itertuples`.
        is_users = cls.__module__ in ("__main__", "__mp_main__") or "<locals>" in name
        instead = instead if _spell(cls)[0] is None and not is_users else ""
        return f"{name} is not registered; {instead}call {call}({cls.__name__}) on both sides", cls
    return f"{name} is not registered" + (f"; {instead}register it" if instead else ""), cls


def _diagnose_function(function: Any, call: str) -> tuple[str, Any]:
    name = printable(label_of(function))
    if is_bound_method(function):
        return f"{name} is a bound method; send its object, or send a name for it", None
    problem = f"the function {name} is not registered; send a name for it, or"
    if needs_name(function) or "<locals>" in name:
        return f'{problem} call {call}(function, name="...") on both sides', None
    return f"{problem} register it", function


def _plainer_value(value: Any) -> str | None:
    """Code for something that travels as it is, and holds the data of `value`."""
    torch = sys.modules.get("torch")
    if callable(getattr(type(value), "state_dict", None)):
        return "its state_dict()"
    if torch is not None and isinstance(value, torch.Tensor):
        if value.is_nested:
            return "list(value.unbind())"
        if hasattr(type(value), "full_tensor"):
            return "value.full_tensor()"
        # With a dispatch of its own, a subclass is a wrapper that has no data to view.
        is_wrapper = type(value).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return None if is_wrapper else "value.as_subclass(torch.Tensor)"
    if isinstance(value, np.ndarray):
        return "numpy.asarray(value)"
    if isinstance(value, memoryview):
        return "bytes(value)"
    if isinstance(value, (MappingView, GeneratorType, map, filter, zip)):
        return "list(value)"
    bases = (dict, list, tuple, set, str, int, float)
    return next((f"{base.__name__}(value)" for base in bases if isinstance(value, base)), None)


def _spell(target: Any) -> tuple[str | None, str]:
    """The module to import, and an expression for a class or a function: the shortest found."""
    label = label_of(target)
    home = getattr(target, "__module__", None) or type(target).__module__
    name = label.removeprefix("__main__." if home == "__mp_main__" else f"{home}.")
    if home in ("__main__", "__mp_main__", "builtins") or "<locals>" in name:
        return None, printable(name.split("<locals>.")[-1])
    # A compiled module may call itself by its last word alone.
    home = getattr(getattr(sys.modules.get(home), "__spec__", None), "name", home)
    words = home.split(".")
    for length in range(1, len(words) + 1):
        module = ".".join(words[:length])
        if _lookup(sys.modules.get(words[0]), [*words[1:length], *name.split(".")]) is target:
            return module, f"{module}.{name}"
    if _lookup(sys.modules.get(home), name.split(".")) is target:  # its package hides the module
        return "importlib", f'importlib.import_module("{home}").{name}'
    return None, printable(name)  # made at run time: only its maker knows where it is kept


def _lookup(namespace: Any, names: list[str]) -> Any:
    for name in names:
        try:
            namespace = getattr(namespace, name)
        except Exception:  # a lazy module imports here, and may fail in any way
            return None
    return namespace
