"""Instances that travel as pickle's own record of them, which is called a reduction.

Pickle calls whichever function a reduction names. Here the sender first tries to recognise that
function as one of the `Restorer`'s ways to make the class, and then it does not travel. Any other
function must be registered as a constructor on both sides.

`ReduceDecomposer` writes the record under the name of a registered class that has a `__reduce__`.
`AnyReduction` takes it for a class that only a constructor knows, and for each class in a pickle
that another tool wrote.
"""

from __future__ import annotations

import copyreg
import enum
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tensorpost.errors import DecodeError, EncodeError, brief, show_type
from tensorpost.registry import builtin
from tensorpost.registry.attributes import Attributes, Items
from tensorpost.registry.decomposer import Constructed, Decomposer
from tensorpost.registry.derived import (
    Data,
    Derived,
    are_empty,
    extra_of,
    has_no_extras,
    have_only,
    pack,
    state_in,
)
from tensorpost.registry.functions import Constructor
from tensorpost.registry.guard import guarded
from tensorpost.registry.hooks import REDUCE, hook_owner, per_class
from tensorpost.registry.names import label_of, library_of
from tensorpost.registry.restorer import Arguments, Restorer, count_arguments
from tensorpost.registry.shapes import ANY, ListOf, OneOf, shape_of
from tensorpost.wire.budget import copied, once
from tensorpost.wire.columns import Column, Columns, all_are, fields_of, rows_of

REDUCTION = "tensorpost.reduction"

_COPYREG = vars(copyreg)
_PROTOCOL = 4  # with 5, a reduction may hold a `PickleBuffer`
_PAIRS = shape_of(OneOf(dict, ListOf((ANY, ANY))))
_SHARED_BY_ALL = (type, ModuleType, FunctionType, BuiltinFunctionType, enum.Enum)


class Making(NamedTuple):
    """How a value is made. `way` is one of the `Restorer`'s, or "global", or a `Constructor`."""

    way: object
    arguments: Arguments
    keywords: Items


PLAIN_NEW = Making("new", (), {})


def is_plain_new(name: str) -> bool:
    """Whether the function of this dotted name only calls `__new__` of its first argument."""
    last = name.rpartition(".")[2]
    return last.startswith("__pyx_unpickle_") or (last == "newObj" and name.startswith("sklearn."))


def reduction_of(value: object) -> Any:
    """Return what pickle would get from the value's hooks."""
    reducer = copyreg.dispatch_table.get(type(value))
    return reducer(value) if reducer else type(value).__reduce_ex__(unshared(value), _PROTOCOL)


def unshared(value: Any) -> Any:
    """Return the value, or a copy if it is a block of pandas that has lent its memory.

    The arrays of a reduction keep their ties, but lose pandas' note to copy them before a write.
    """
    is_block = type(value).__module__ == "pandas.core.internals.blocks"
    return value.copy(deep=True) if is_block and value.refs.has_reference() else value


def take_apart(restorer: Restorer, value: object, reduction: Any) -> tuple[Making, Data]:
    """Turn a reduction into the way to make the value, and the data to fill it with."""
    if isinstance(reduction, str):
        place = str(getattr(value, "__module__", type(value).__module__)), reduction
        if _global(restorer, place) is not value:
            raise EncodeError(
                f"its __reduce__ gives the name {brief(reduction)}, but it is not that"
            )
        return Making("global", place, {}), ({}, None)
    padded: list[Any] = [*reduction, None, None, None, None]
    function, arguments, state, appended, pairs, setter = padded[:6]
    if state is None and getattr(function, "__name__", "").startswith("__pyx_unpickle_"):
        state = arguments[2]  # Cython passes a state that holds no objects as an argument
    extra: Items = {}
    if (
        state is None
        and (added := _added_attributes(restorer.cls))
        and (items := added.read(value))
    ):
        extra["attributes"] = items
    contents: object = None if appended is None else list(appended)
    if pairs is not None:
        listed = [(key, item) for key, item in pairs]
        mapping = _as_dict(listed)
        if mapping is None:
            extra["pairs"] = listed
        else:
            extra |= {} if contents is None else {"appended": contents}
            contents = mapping
    if contents is not None:
        extra["contents"] = True
    if setter is not None and state is not None:
        extra["setter"] = Constructor(setter, restorer.cls)
    else:
        state = restorer.checked_state(value, state)
    making = _making(restorer, function, tuple(arguments))
    count_arguments(making.arguments, making.keywords)
    if type(making.way) is not Constructor:
        restorer.check_sent_arguments(making.arguments)
    return making, pack(state, contents, extra)


def _as_dict(pairs: list[tuple[object, object]]) -> dict[object, object] | None:
    """Return None if the keys repeat or have no hash, as in a multi-dict."""
    try:
        mapping = dict(pairs)
    except TypeError:
        return None
    return mapping if len(mapping) == len(pairs) else None


@per_class
def _added_attributes(cls: type) -> Attributes | None:
    """The reductions of `datetime`, `Decimal` and the like forget what a subclass adds."""
    owner = None if cls in copyreg.dispatch_table else hook_owner(cls, *REDUCE)
    if owner in (None, cls) or library_of(owner) not in sys.stdlib_module_names:
        return None
    added = Attributes(cls)
    for name, slot in list(added.slots.items()):
        if library_of(slot.__objclass__) in sys.stdlib_module_names:
            del added.slots[name]
    return added


def _making(restorer: Restorer, function: object, arguments: tuple[Any, ...]) -> Making:
    cls, helpers = restorer.cls, _COPYREG
    if function is cls:
        return Making("call", arguments, {})
    if arguments and arguments[0] is cls:
        if function is helpers["__newobj__"] or function is cls.__new__:
            return Making("new", arguments[1:], {})
        if function is helpers["__newobj_ex__"]:
            return Making("new", tuple(arguments[1]), dict(arguments[2]))
        if function is helpers["_reconstructor"] and arguments[1] is restorer.base:
            return Making("base", () if restorer.base is object else arguments[2:], {})
        if function is object.__new__ and len(arguments) == 1:
            return Making("base", (), {})
        if is_plain_new(label_of(function)):
            return PLAIN_NEW
    # The layers of transformers hold modules that this function finds by an import, and then calls.
    if library_of(function) == "kernels" and label_of(function).endswith("._rebuild_kernel_func"):
        return Making("call", (), {})
    return Making(Constructor(function, cls), arguments, {})


def make(restorer: Restorer, way: object, arguments: object, keywords: object) -> object:
    """Make a value of a registered class, as a message's `Making` says."""
    if type(way) is Constructor and restorer.reduces:
        return _construct(way, arguments, keywords)
    if type(way) is str and way == "global" and restorer.reduces:
        found = _global(restorer, arguments)
        if found is None:
            raise DecodeError(f"there is no such global here: {brief(arguments)}")
        return found
    # A class may simplify what it is given, as sympy makes a sum of `Mul(2, x + 1)`.
    value = restorer.make(way, arguments, keywords, or_relative=True)
    if type(value) is not restorer.cls:
        _relatives()[id(value)] = value
    return value


def _relatives() -> dict[int, object]:
    """By id, the values of other classes that registered classes have made in this decode."""
    return once(_relatives, (), dict)


def _restorer_for_result(value: object, data: Data) -> Restorer:
    """A constructor's result may get a state. A class's relative is not registered for one."""
    if (data[0] or data[1]) and id(value) in _relatives():
        raise DecodeError(f"its constructor gave a {show_type(type(value))}")
    return restorer_of(type(value))


def _construct(constructor: Constructor, arguments: object, keywords: object) -> object:
    if type(arguments) is not tuple or type(keywords) is not dict or keywords:
        raise DecodeError("its constructor's arguments have the wrong form")
    count_arguments(arguments, None)
    function = constructor.function
    return function(*arguments) if constructor.trusted else guarded(function, function, *arguments)


def _global(restorer: Restorer, place: object) -> object:
    """Find the instance of the class that reduces to this module and name. Nothing is imported."""
    if type(place) is not tuple or [type(part) for part in place] != [str, str]:
        return None
    found: object = sys.modules.get(place[0])
    for word in place[1].split("."):
        found = vars(found).get(word) if isinstance(found, (ModuleType, type)) else None
    return found if type(found) is restorer.cls and reduction_of(found) == place[1] else None


def fill(restorer: Restorer, value: object, data: Data) -> None:
    """Give a value its items and then its state, in pickle's order."""
    if type(value) is not restorer.cls:  # a constructor may return anything
        restorer = _restorer_for_result(value, data)
    extra = extra_of(data)
    state = extra.get("state") if "contents" in extra else state_in(data)
    if state is not None or "attributes" in extra:
        _check_changeable(restorer.cls, restorer.sets_state)
    if extra:
        _add_items(restorer, value, data[0], extra)
    if "attributes" in extra and (added := _added_attributes(restorer.cls)):
        added.write(value, extra["attributes"])
    if "setter" in extra:
        if type(extra["setter"]) is not Constructor:
            raise DecodeError("the function that sets its state is not a registered constructor")
        _construct(extra["setter"], (value, state), {})
        state = None
    restorer.set_state(value, state)


def _add_items(restorer: Restorer, value: object, items: object, extra: Items) -> None:
    has_contents = "contents" in extra
    appended = items if has_contents and type(items) is list else extra.get("appended", [])
    pairs: Any = items if has_contents and type(items) is dict else extra.get("pairs", [])
    _PAIRS.check(pairs)
    if type(appended) is not list:
        raise DecodeError("its items have the wrong form")
    if appended or pairs:
        _check_changeable(restorer.cls, False)
        copied(appended, pairs)
        restorer.add_items(value, appended, pairs.items() if type(pairs) is dict else pairs)


def _check_changeable(cls: type, runs_setstate: bool) -> None:
    # A built-in type's `__setstate__` would get data that its codec has not checked.
    if issubclass(cls, _SHARED_BY_ALL) or (runs_setstate and _is_built_in(cls)):
        raise DecodeError(f"a message may not set the state of a {show_type(cls)}")


@per_class
def _is_built_in(cls: type) -> bool:
    return builtin.find(cls) is not None


@per_class
def restorer_of(cls: type) -> Restorer:
    """Return the restorer of a class that is not registered, and so is not trusted."""
    return Restorer(cls)


class ReduceDecomposer(Derived):
    """For a class with a `__reduce__` of its own. The arguments of `create` are a `Making`."""

    def __init__(self, cls: type, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self.reads_items = True
        # A subclass that adds to the data takes its values one by one.
        self._takes_argument_columns = (
            type(self) is ReduceDecomposer
            and not self.restorer.needs_finish
            and _added_attributes(cls) is None
        )

    def _decompose_many(self, values: list[object]) -> list[Column] | None:
        """Take the usual reductions, which call the class and may have a dict of attributes."""
        if not self._takes_argument_columns:
            return None
        cls, count = self.cls, len(values)
        arguments, states = [], []
        for value in values:
            reduction = reduction_of(value)
            if type(reduction) is not tuple or len(reduction) > 3 or reduction[0] is not cls:
                return None
            count_arguments(reduction[1], None)
            arguments.append(reduction[1])
            states.append(reduction[2] if len(reduction) == 3 else None)
        if all_are(states, type(None)):
            states = [{} for _ in range(count)]
        else:
            self.restorer.checked_state(values[0], states[0])  # this learns the harmless names
            if not have_only(states, self.restorer.attributes.safe_names):
                return None
        makings = Columns(list, [["call"] * count, arguments, [{} for _ in range(count)]])
        return [makings, states, [None] * count] if all_are(arguments, tuple) else None

    def _recompose_many(self, columns: list[Column]) -> list[object] | None:
        makings = fields_of(columns[0], list, 3) if len(columns) == 3 else None
        if makings is None or not has_no_extras(columns[1:]):
            return None
        ways, arguments, keywords = map(rows_of, makings)
        if not (all_are(ways, str) and set(ways) == {"call"} and all_are(arguments, tuple)):
            return None
        has_states = self.restorer.takes_states(columns[1])
        if not (are_empty(keywords) and (has_states or are_empty(columns[1]))):
            return None
        if has_states:
            _check_changeable(self.cls, self.restorer.sets_state)
        values = self.restorer.call_each(arguments)
        if has_states:
            self.restorer.set_states(values, columns[1])
        return values

    def decompose(self, value: object) -> Data | Constructed:
        making, data = take_apart(self.restorer, value, reduction_of(value))
        is_plain = making.way == "new" and not (making.arguments or making.keywords)
        return data if is_plain else Constructed(tuple(making), *data)

    def create(self, *arguments: object) -> object:
        if len(arguments) not in (0, 3):
            raise DecodeError("its constructor's arguments have the wrong form")
        return make(self.restorer, *(arguments or PLAIN_NEW))

    def fill(self, value: object, data: Data) -> None:
        fill(self.restorer, value, data)


class AnyReduction(Decomposer[object]):
    """The arguments of `create` are a registered class or a `Constructor`, and then a `Making`."""

    name = REDUCTION
    container = True
    reads_items = True

    def __init__(self, registered: Callable[[type], Restorer | None]) -> None:
        self._registered = registered

    def supported_type(self) -> type:
        return object

    def decompose(self, value: object) -> Constructed:
        making, data = take_apart(restorer_of(type(value)), value, reduction_of(value))
        if type(making.way) is Constructor:
            return Constructed((making.way, "call", making.arguments, {}), *data)
        return Constructed((type(value), *making), *data)

    def create(self, *parts: Any) -> object:
        if len(parts) != 4:
            raise DecodeError("its constructor's arguments have the wrong form")
        target, way, arguments, keywords = parts
        if type(target) is Constructor:
            return _construct(target, arguments, keywords)
        if not issubclass(type(target), type):
            raise DecodeError("it names neither a registered class nor a constructor")
        restorer = self._registered(target)
        if restorer is None:
            raise DecodeError(
                f"{show_type(target)} has a codec or a Decomposer here, which cannot take pickle's "
                "record of it; read it with a Registry in which the class itself is registered"
            )
        return make(restorer, way, arguments, keywords)

    def fill(self, value: object, data: Data) -> None:
        fill(self._registered(type(value)) or _restorer_for_result(value, data), value, data)

    def recompose(self, data: Data) -> object:
        raise DecodeError("it does not say how to make the value")


def constructor_of(value: object) -> object:
    """Return the function that the value's reduction needs as a constructor, or None."""
    try:
        reduction = reduction_of(value)
        way = _making(restorer_of(type(value)), reduction[0], tuple(reduction[1])).way
    except Exception:  # the error for the value says why
        return None
    return way.function if type(way) is Constructor and type(reduction) is tuple else None
