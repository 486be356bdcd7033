"""Instances of classes that define `__reduce__` or `__reduce_ex__`, or are known to `copyreg`.

Pickle calls whichever function a reduction names. Here that function never travels. The sender
only recognises it as one of three ways to make the registered class, and the receiver makes its
own class in that way:

- "call": `cls(*arguments)`;
- "new": `cls.__new__(cls, *arguments, **keywords)`;
- "base": as a copy of a value of its built-in base, as `copyreg._reconstructor` does.
"""

from __future__ import annotations

import copyreg
import sys
from typing import Any

from tensorpost.errors import DecodeError, EncodeError, printable, show_type
from tensorpost.registry.attributes import Attributes
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.instances import (
    StateDecomposer,
    builtin_base,
    extra_of,
    hidden_state_in,
    hook_owner,
)
from tensorpost.wire.scans import copied

_COPYREG: Any = copyreg
_PROTOCOL = 4  # with 5, a reduction may hold a `PickleBuffer`


def reduces(cls: type) -> bool:
    # A Counter's own reduction forgets attributes, and assumes the constructor's signature.
    owner = hook_owner(cls, "__reduce_ex__", "__reduce__")
    is_counter = owner is not None and show_type(owner) == "collections.Counter"
    return cls in copyreg.dispatch_table or (owner is not None and not is_counter)


class ReduceDecomposer(StateDecomposer):
    """Its `create` takes the way to make the value, and the arguments and keywords for that."""

    def __init__(self, cls: Any) -> None:
        super().__init__(cls)
        self.reads_items = True
        self._reducer = copyreg.dispatch_table.get(cls)
        owner = None if self._reducer else hook_owner(cls, "__reduce_ex__", "__reduce__")
        # The reductions of `datetime`, `Decimal` and the like forget what a subclass adds.
        self._added = None
        if owner not in (None, cls) and owner.__module__.split(".")[0] in sys.stdlib_module_names:
            self._added = Attributes(cls)
            for name, slot in list(self._added.slots.items()):
                if slot.__objclass__.__module__.split(".")[0] in sys.stdlib_module_names:
                    del self._added.slots[name]

    def decompose(self, value: Any) -> Any:
        reduction = self._reducer(value) if self._reducer else value.__reduce_ex__(_PROTOCOL)
        if type(reduction) is not tuple:
            raise _unsupported("only names a global")
        padded: list[Any] = [*reduction, None, None, None, None]
        function, arguments, state, appended, pairs, setter = padded[:6]
        if setter is not None:
            raise _unsupported("sets its state with a function")
        if getattr(function, "__name__", "").startswith("__pyx_unpickle_") and state is None:
            state = arguments[2]  # Cython passes a state that holds no objects as an argument
        way = self._way(function, tuple(arguments))
        extra: dict[str, Any] = {}
        if self._added is not None and state is None and (added := self._added.read(value)):
            extra["attributes"] = added
        contents: Any = None
        if pairs is not None:
            contents = dict(pairs)
            if appended is not None:
                extra["appended"] = list(appended)
        elif appended is not None:
            contents = list(appended)
        if contents is not None:
            extra["contents"] = True
        items, rest = self._pack(self._checked(value, state), contents, extra)
        return (items, rest) if way == ("new", (), {}) else Constructed(way, items, rest)

    def _way(self, function: Any, arguments: tuple[Any, ...]) -> tuple[str, Any, Any]:
        if function is self.cls:
            return "call", arguments, {}
        name = getattr(function, "__name__", type(function).__name__)
        if arguments and arguments[0] is self.cls:
            if function is _COPYREG.__newobj__ or function is self.cls.__new__:
                return "new", arguments[1:], {}
            if function is _COPYREG.__newobj_ex__:
                return "new", tuple(arguments[1]), dict(arguments[2])
            if function is _COPYREG._reconstructor and arguments[1] is builtin_base(self.cls):
                return ("new", (), {}) if arguments[1] is object else ("base", arguments[2:], {})
            # These two do nothing but `cls.__new__(cls)`: Cython's own, and scikit-learn's.
            is_sklearn = name == "newObj" and function.__module__.startswith("sklearn.")
            if name.startswith("__pyx_unpickle_") or is_sklearn:
                return "new", (), {}
        raise _unsupported(f"rebuilds it with {printable(name)}, which decoding will not call")

    def create(self, *arguments: Any) -> Any:
        way, positional, keywords = arguments or ("new", (), {})
        if (type(way), type(positional), type(keywords)) != (str, tuple, dict):
            raise DecodeError("its constructor's arguments have the wrong form")
        copied(positional, keywords)
        if way == "new":
            return self._made(self.cls.__new__(self.cls, *positional, **keywords))
        if way == "call" and not keywords:
            return self._made(self.cls(*positional))
        base = builtin_base(self.cls)
        is_copy = way == "base" and [type(argument) for argument in positional] == [base]
        if not is_copy or hidden_state_in(self.cls, base):
            raise DecodeError("its constructor's arguments have the wrong form")
        copied(*positional)
        value = base.__new__(self.cls, *positional)
        if base.__init__ is not object.__init__:
            base.__init__(value, *positional)
        return value

    def fill(self, value: Any, data: Any) -> None:
        extra = extra_of(data)
        state, contents = self._unpack(data, "contents" in extra)
        appended = contents if type(contents) is list else extra.get("appended", [])
        if type(appended) is not list:
            raise DecodeError("its items are not a list")
        copied(appended)
        # Methods are looked up on the class, where a message can put nothing.
        if appended and hasattr(self.cls, "extend"):
            self.cls.extend(value, appended)
        else:
            for item in appended:
                self.cls.append(value, item)
        if type(contents) is dict:
            for key, item in contents.items():
                value[key] = item
        if self._added is not None and "attributes" in extra:
            self._added.write(value, extra["attributes"])
        self._restore(value, state)


def _unsupported(what: str) -> EncodeError:
    return EncodeError(
        f"its __reduce__ {what}; register a tensorpost.Decomposer for it, "
        "or let __reduce__ return the class itself"
    )
