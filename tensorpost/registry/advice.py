"""Words the errors for what is not registered: all of it at once, with a way out that is safe.

Where registering helps, the last line of the error runs as it is pasted. No other last line holds
a call of `register`. The line never offers what `hazards` warns of, and the line of an
`UnknownTypeError` offers only presets, since the sender chose the names in that error.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, MappingView
from typing import NamedTuple

import numpy as np

from tensorpost.errors import EncodeError, UnknownTypeError, printable, show_error, show_type
from tensorpost.registry.automatic import derive
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.functions import (
    Constructor,
    function_of,
    is_bound_method,
    is_function,
    needs_name,
)
from tensorpost.registry.names import (
    CALLED,
    LOCAL,
    is_importable,
    label_of,
    owner_class,
    spell,
)
from tensorpost.registry.reduced import ReduceDecomposer, constructor_of, reduction_of
from tensorpost.registry.registry import Registry, default_registry
from tensorpost.registry.safeguards import LIBRARIES

_MOST_NAMES = 1000  # a message may list any number
_OR_PICKLE = "or pass allow_pickle=True on both sides, if they trust each other"
_HAZARD = "can evaluate text, import, look up attributes or reach the system"


class _Finding(NamedTuple):
    """What is wrong with one value, and what it would help to register, if anything."""

    problem: str
    target: object = None
    is_constructor: bool = False


def is_named(value: object) -> bool:
    """Whether it is registered one by one, as a class or a function is, and not by its type."""
    cls = type(value)
    if isinstance(value, type) or cls is Constructor:
        return True
    # A callable object may merely have a name among its attributes.
    return is_function(value) and (
        cls.__module__ in ("builtins", "numpy")
        or hasattr(cls, "__get__")  # as Cython's functions have
        or (hasattr(value, "__wrapped__") and is_importable(value))
    )


def provisional_children(value: object) -> Iterable[object]:
    """Return what an unregistered value would hold if it were registered. It never raises."""
    try:
        if is_named(value):
            is_method = is_bound_method(value) and owner_class(value) is None
            return [vars(type(value))["__self__"].__get__(value)] if is_method else []
        decomposer = derive(type(value))
        data = decomposer.decompose(value)
    except Exception:  # `unregistered_error` says why
        return []
    if isinstance(data, Constructed):
        # The finding for the value itself is about its constructor.
        arguments = [part for part in data.arguments if type(part) is not Constructor]
        return [*arguments, data.items, data.extra]
    return list(data) if decomposer.container else [data]


def unregistered_error(found: list[tuple[object, str]], registry: Registry) -> EncodeError:
    """`found` holds a sample, with its path, of each unregistered type, class and function."""
    paths: dict[str, str] = {}  # by problem: many bound methods may lack one function
    labels: dict[str, str] = {}  # by the name that `register` takes: the name in a message
    for value, path in found:
        problem, target, is_constructor = _diagnose(value, registry)
        paths.setdefault(problem, path)
        name = None if target is None else spell(target)
        if name is not None:
            mark = CALLED if is_constructor else ""
            labels[name + mark] = label_of(target) + mark
    lines = [f"cannot encode {path}: {problem}" for problem, path in paths.items()]
    presets = _presets_with(labels.values())
    names = {
        name: presets[label] if CALLED not in label else None for name, label in labels.items()
    }
    if any(LOCAL in name for name in names):
        lines.append(f"A name with {LOCAL} works only here; the receiver must pass the object.")
    if names:
        others = [name for name, preset in names.items() if preset is None]
        lines += ["Run this on both sides:", _line(names.values(), others, registry)]
    return EncodeError("\n".join(lines), missing=names)


def unknown_types_error(
    names: Iterable[str], path: str = "obj", registry: Registry = default_registry
) -> UnknownTypeError:
    """The names come from a message, so they are quoted, and never part of the line to paste."""
    from tensorpost.registry.hazards import is_hazardous_name

    names = list(dict.fromkeys(names))
    hazards = {name for name in names if is_hazardous_name(name)}
    presets = _presets_with(names)
    hazards -= {name for name, preset in presets.items() if preset}
    is_one = len(names) == 1
    path = path.removesuffix("<arguments>[0]")  # where a pickled object's class stands
    lines = [
        f"cannot decode {path}: {_quoted(names)} {'is' if is_one else 'are'} not registered here"
    ]
    if hazards:
        lines.append(
            f"{_quoted(sorted(hazards))} {_HAZARD}, so error.missing leaves that out. "
            "Do not register it unless you would run the sender's code."
        )
    ours = {name for name in names if name.startswith("tensorpost.")}
    if ours:
        lines.append(
            f"{_quoted(sorted(ours))} is built in on the sender. Upgrade tensorpost here, "
            "or the library that the name mentions."
        )
    hazards |= ours
    if any(preset is None and name not in hazards for name, preset in presets.items()):
        lines.append(
            "The sender chose these names. Pass those that you trust, from error.missing, to "
            "tensorpost.register, with aliases= for one that has another name here. That imports "
            "them, and trusts their restore code, and each constructor that ends in (), with the "
            "sender's data."
        )
    if any(presets.values()):
        covered = "them" if all(presets.values()) else _quoted([n for n in names if presets[n]])
        lines += [f"A preset covers {covered}:", _line(presets.values(), [], registry)]
    missing = [name for name in names if name not in hazards]
    return UnknownTypeError("\n".join(lines), missing=missing)


def _quoted(names: list[str]) -> str:
    # With a space before its parenthesis, a name cannot pass for the line to paste.
    shown = [
        repr(printable(name)).replace("register(", "register (") for name in names[:_MOST_NAMES]
    ]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def _line(presets: Iterable[str | None], names: list[str], registry: Registry) -> str:
    call = "tensorpost.register" if registry is default_registry else "registry.register"
    steps = ["import tensorpost"]
    for preset in sorted(set(filter(None, presets))):
        steps.append(f'{call}(tensorpost.preset("{preset}"))')
    plain = [name for name in names if not name.endswith(CALLED)]
    constructors = [name.removesuffix(CALLED) for name in names if name.endswith(CALLED)]
    if plain:
        steps.append(f"{call}({json.dumps(plain)})")
    if constructors:
        steps.append(f"{call}({json.dumps(constructors)}, constructor=True)")
    return "; ".join(steps)


def _presets_with(names: Iterable[str]) -> dict[str, str | None]:
    """Find a preset for each name. One that is needed anyway may have other libraries' members."""
    found = {name: _preset_with(name.removesuffix(CALLED)) for name in names}
    for preset in sorted(set(filter(None, found.values())) & sys.modules.keys()):
        found |= {name: preset for name in found if name in LIBRARIES[preset].names()}
    return found


def _preset_with(name: str) -> str | None:
    """Return the preset that has this default name. No library is imported to find out."""
    for preset, library in LIBRARIES.items():
        if not f"{name}.".startswith(tuple(f"{module}." for module in library.modules)):
            continue
        if preset in sys.modules:
            if name in library.names():
                return preset
        elif name.rpartition(".")[2].lstrip("_")[:1].isupper():
            return preset  # it has nearly all the classes of its modules
    return None


def _diagnose(value: object, registry: Registry) -> _Finding:
    if type(value) is Constructor:
        return _diagnose_constructor(value.function, value.cls)
    if isinstance(value, type):
        return _diagnose_class(value, f"the class {show_type(value)}")
    return _diagnose_function(value) if is_named(value) else _diagnose_instance(value, registry)


def _diagnose_class(cls: type, name: str) -> _Finding:
    from tensorpost.registry.hazards import is_hazardous_class

    if is_hazardous_class(cls) and not _preset_with(label_of(cls)):
        return _Finding(
            f"{name} is not registered, and it {_HAZARD}; register a "
            f"tensorpost.Decomposer[{printable(cls.__name__)}] that sends plain data and checks it"
        )
    return _Finding(f"{name} is not registered", cls)


def _diagnose_instance(value: object, registry: Registry) -> _Finding:
    cls, name = type(value), show_type(type(value))
    if registry._has_newer(cls):
        return _Finding(
            f"{name} has been defined and registered again since this value was made; "
            "make the value again, or register each class with a name= of its own"
        )
    is_indirect = isinstance(value, (MappingView, Iterator)) and cls.__module__ == "builtins"
    try:
        if is_indirect:
            raise EncodeError("it only leads to other data")
        decomposer = derive(cls)
        function = constructor_of(value) if isinstance(decomposer, ReduceDecomposer) else None
        if function is not None:
            return _diagnose_constructor(function, cls)
        decomposer.decompose(value)
    except Exception as error:
        why = show_error(error).partition("; register a")[0]
        instead = "send list(value) instead, or " if is_indirect else ""
        if callable(getattr(cls, "state_dict", None)):
            instead = "send its state_dict() instead, or "
        or_pickle = f", {_OR_PICKLE}" if _pickle_takes(value) else ""
        return _Finding(
            f"{name} is not registered, and needs more than that ({why}); "
            f"{instead}register a tensorpost.Decomposer[{printable(cls.__name__)}]{or_pickle}"
        )
    return _diagnose_class(cls, name)


def _diagnose_constructor(function: object, cls: type | None) -> _Finding:
    from tensorpost.registry.hazards import is_offered_constructor

    cls = cls or object
    problem = f"{show_type(cls)} is rebuilt by {printable(label_of(function))}"
    if is_offered_constructor(function, cls) and not needs_name(function):
        return _Finding(f"{problem}, which is not registered as a constructor", function, True)
    return _Finding(
        f"{problem}, which may do more than build it; "
        f"register a tensorpost.Decomposer[{printable(cls.__name__)}], {_OR_PICKLE}"
    )


def _diagnose_function(value: object) -> _Finding:
    from tensorpost.registry.hazards import is_hazardous_function

    is_method = is_bound_method(value) and owner_class(value) is None
    function = function_of(value) if is_method else value
    name = printable(label_of(function or value))
    problem = f"the {'method' if is_method else 'function'} {name} is not registered"
    if function is None or needs_name(function):
        return _Finding(
            f"{problem}; pass it to register with a name= of your choice, on both sides"
        )
    if is_hazardous_function(function) and not _preset_with(label_of(function)):
        return _Finding(f"{problem}, and it {_HAZARD}; send a name that the receiver maps to it")
    return _Finding(problem, function)


def _is_array(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def _pickle_takes(value: object) -> bool:
    """Pickle drops the attributes of some array subclasses, so it is never offered for those."""
    try:
        return not _is_array(value) and reduction_of(value) is not None
    except Exception:
        return False
