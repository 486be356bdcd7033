"""The choice of a translation for each call and each name in a pickle.

A name that no library's table has is left to the receiver's registry, which restores it only if it
is registered, under the same rules as in a message.
"""

from __future__ import annotations

import builtins
import re
import struct

from tensorpost.checkpoint.foreign.nodes import UNREADABLE, Pairs, Reduction, Typed, typed
from tensorpost.checkpoint.foreign.records import Call, Name, fields, pairs_of, sequence
from tensorpost.checkpoint.foreign.reductions import (
    arrow,
    datasets,
    numpy_arrays,
    numpy_random,
    pandas_frames,
    pandas_values,
    scipy_sparse,
    standard,
    torch_tensors,
)
from tensorpost.errors import CorruptError, DecodeError, LimitError, printable
from tensorpost.registry.methods import METHOD
from tensorpost.registry.reduced import REDUCTION

_LIBRARIES = (
    standard,
    numpy_arrays,
    numpy_random,
    torch_tensors,
    scipy_sparse,
    pandas_values,
    pandas_frames,
    arrow,
    datasets,
)
_REDUCTIONS: dict[str, Reduction] = {
    key: reduction for library in _LIBRARIES for key, reduction in library.REDUCTIONS.items()
}
_CONSTANTS: dict[str, tuple[str, object]] = {
    "builtins.Ellipsis": ("builtins.ellipsis", None),
    "pandas.NA": ("tensorpost.pandas.NAType", None),
    **torch_tensors.CONSTANTS,
}
_EXCEPTIONS = {
    f"builtins.{name}"
    for name, cls in vars(builtins).items()
    if isinstance(cls, type) and issubclass(cls, BaseException) and cls.__name__ == name
}
_LIBRARY_EXCEPTION = re.compile(
    r"(json)\.decoder\.(JSONDecodeError)|(numpy)\.(?:exceptions|linalg)\.(\w+(?:Error|Warning))"
    r"|(pandas)\.errors\.(\w+)|(pyarrow)\.lib\.(Arrow[A-Z]\w+)"
)
# The classes that can be values, where our name for one is not the name in the pickle.
_CLASSES = {
    "numpy.bool_": "numpy.bool",
    "numpy.recarray": "numpy.recarray",
    "torch.nn.parameter.Parameter": "torch.nn.Parameter",
    "numpy.MaskedArray": "numpy.ma.MaskedArray",
    "pandas.DataFrame": "tensorpost.pandas.DataFrame",
    "pandas.Series": "tensorpost.pandas.Series",
    **{key: key.replace("scipy.sparse.", "tensorpost.scipy.") for key in scipy_sparse.REDUCTIONS},
    **{key: key for key in standard.REDUCTIONS if key.startswith("pathlib.")},
}
# What these modules make goes to compiled code as it is, so it is never left to the registry.
_UNCHECKED = "torch._utils.", "torch._tensor.", "pandas._libs.", "pandas.core.internals."
# What a reduction meets when the record is not as it expects. pyarrow's errors are among them.
_UNEXPECTED = (
    *(ValueError, TypeError, LookupError, ArithmeticError, NotImplementedError),
    *(AttributeError, StopIteration, struct.error, DecodeError),
)


def _exception(name: Name) -> str | None:
    """Our name for a built-in exception class."""
    if name.text in _EXCEPTIONS:
        return f"tensorpost.{name.text}"
    found = _LIBRARY_EXCEPTION.fullmatch(name.text)
    return found and ".".join(["tensorpost", *filter(None, found.groups())])


def is_translated(name: Name) -> bool:
    """Whether the name leads to a built-in type, and not to the registry."""
    return name.key in _REDUCTIONS or name.key in _CONSTANTS or name.key == "numpy.ndarray"


def named(name: Name) -> Typed:
    """The node of a name that is a value itself."""
    if name.key in _CONSTANTS:
        return typed(*_CONSTANTS[name.key])
    if name.key.startswith(datasets.POLARS_DTYPES):
        return Typed(name.key.replace(datasets.POLARS_DTYPES, "tensorpost.polars."), [], version=0)
    return Typed(_exception(name) or _CLASSES.get(name.key, name.text), [], version=0)


def reduced(call: Call) -> object:
    """What stands for the object that `call` would make."""
    key = call.key or ""
    reduction = _REDUCTIONS.get(key, _by_registry)
    if key.startswith("torch.return_types."):
        reduction = torch_tensors.result_tuple
    elif key.startswith(datasets.POLARS_DTYPES):
        reduction = datasets.polars_dtype
    try:
        return reduction(call)
    except (LimitError, CorruptError):
        raise
    except _UNEXPECTED as error:
        is_ours = type(error) is ValueError or isinstance(error, DecodeError)
        cause = printable(str(error), 150) if is_ours else "its state has an unknown form"
        what = printable(call.function.text) if type(call.function) is Name else "object"
        return typed(UNREADABLE, f"the pickled {what} cannot be read: {cause}")


def _by_registry(call: Call) -> Typed:
    function = call.function
    if type(function) is not Name:
        raise ValueError("it is made by calling the result of another call")
    if function.key == "builtins.getattr":
        owner, attribute = call.arguments
        if type(owner) is Name and owner.key == "torch" and type(attribute) is str:
            return named(Name(f"torch.{attribute}", f"torch.{attribute}"))
        return typed(METHOD, [attribute, owner])
    if function.text.startswith(_UNCHECKED):
        raise ValueError("only its own library can rebuild it, and that checks nothing")
    # A pickle does not say whether it calls a class or a function, and the brackets stand for that.
    name = _exception(function) or function.text + "()" * (not call.is_new)
    target = Typed(name, [], version=0)
    way = "base" if call.copies_base else "new" if call.is_new else "call"
    items, extra = _state(call.state)
    if call.pairs:  # paths lead through a subclass of dict by its keys, and not its attributes
        items = Pairs(list(sequence(call.pairs)))
        extra = (
            {"contents": True} if call.state is None else {"contents": True, "state": call.state}
        )
    if call.items:
        extra["appended"] = list(sequence(call.items))
    arguments = [target, way, call.arguments, fields(call.keywords)]
    return Typed(REDUCTION, [items, extra or None], arguments)


def _without_derived(halves: list[object]) -> list[object]:
    """scipy's discrete distributions pickle a wrapper of a method, which they then make anew."""
    if "_parse_arg_template" in halves[::2] and "vecentropy" in halves[::2]:
        place = 2 * halves[::2].index("vecentropy")
        if getattr(halves[place + 1], "key", None) == "numpy.vectorize":
            return halves[:place] + halves[place + 2 :]
    return halves


def _state(state: object) -> tuple[object, dict[str, object]]:
    """Attributes by name become the node's items, so that paths lead through the object."""
    if type(state) is Call and state.key == "builtins.dict":
        halves = pairs_of(state)
        if halves and all(type(key) is str for key in halves[::2]):
            return Pairs(_without_derived(halves)), {}
    return {}, {} if state is None else {"state": state}
