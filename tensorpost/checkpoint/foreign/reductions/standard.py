"""The standard library's pickled objects."""

from __future__ import annotations

import array
import ipaddress
import ntpath
import posixpath
import struct
from collections.abc import Callable
from functools import partial

from tensorpost.checkpoint.foreign.nodes import Members, Pairs, Reduction, container, run_of, typed
from tensorpost.checkpoint.foreign.records import (
    Call,
    Name,
    content,
    exactly,
    extent_of,
    fields,
    integers,
    pairs_of,
    sequence,
    text,
)

# By the array module's machine format, the item size. Odd formats above 1 are big-endian.
_ARRAY_ITEM_SIZES = {0: 1, 1: 1, 14: 4, 16: 8, 18: 2, 20: 4}
_ARRAY_ITEM_SIZES |= {2: 2, 4: 2, 6: 4, 8: 4, 10: 8, 12: 8}


def _members(call: Call) -> list[object]:
    """The items that were given to the constructor, and those that were added."""
    return [*(item for given in call.arguments[:1] for item in sequence(given)), *call.items]


def _own(state: object) -> Pairs | None:
    """An object's attributes, in a dict that nothing else holds."""
    return None if state is None else Pairs(pairs_of(state))


def _date(call: Call) -> object:
    return typed("datetime.date", list(struct.unpack(">HBB", content(call.arguments[0]))))


def _time_of_day(layout: str, call: Call) -> object:
    """The highest bit of the month, or of a time's hour, is `fold`."""
    packed, *zone = call.arguments
    *numbers, fraction = struct.unpack(layout, content(packed))
    position = 1 if call.key == "datetime.datetime" else 0
    fold, numbers[position] = divmod(numbers[position], 128)
    numbers.append(int.from_bytes(fraction, "big"))
    return typed(str(call.key), [numbers, zone[0] if zone else None, fold])


def _fraction(call: Call) -> object:
    if len(call.arguments) == 2:
        return typed("fractions.Fraction", list(call.arguments))
    numerator, _, denominator = text(*call.arguments).partition("/")  # before Python 3.11
    return typed("fractions.Fraction", [int(numerator), int(denominator or 1)])


def _path(call: Call) -> object:
    """Its arguments are the parts of the path, of which the first may be a drive or a root."""
    flavour = ntpath if "Windows" in str(call.key) else posixpath
    return typed(str(call.key), flavour.join("", *map(text, sequence(call.arguments))))


def _array(call: Call) -> object:
    if call.key == "array.array":  # protocols 0 to 2 list the items
        code, items = call.arguments
        made = array.array(text(code), sequence(items))  # type: ignore[type-var]
        return typed("tensorpost.array.array", [code, made.itemsize, made.tobytes()])
    cls, code, machine_format, data = call.arguments
    if exactly(Name, cls).key != "array.array":
        raise ValueError("it is a subclass of array.array")
    size = _ARRAY_ITEM_SIZES[exactly(int, machine_format)]
    return typed("tensorpost.array.array", [code, size, run_of(extent_of(data), "bytes")])


def _address(call: Call) -> object:
    (value,) = call.arguments
    if type(value) is int:
        is_short = call.key == "ipaddress.IPv4Address"
        value = str(ipaddress.IPv4Address(value) if is_short else ipaddress.IPv6Address(value))
    return typed(f"tensorpost.{call.key}", value)


def _memory_file(call: Call) -> object:
    *parts, attributes = sequence(call.state)
    return typed(f"tensorpost.{call.key}", [*parts, _own(attributes) or {}])


def _wrapper(attribute: str, copy: Callable[[object], object], call: Call) -> object:
    attributes = fields(call.state)
    inner = attributes.pop(attribute)
    return container(f"tensorpost.{call.key}", copy(inner), attributes)


def _user_string(call: Call) -> object:
    attributes = fields(call.state)
    return typed("tensorpost.collections.UserString", [attributes.pop("data"), attributes])


def _namespace(call: Call) -> object:
    return container(str(call.key), _own(call.state) or {}, None)


def _counter(call: Call) -> object:
    (counts,) = call.arguments
    return container("collections.Counter", _own(counts), _own(call.state))


def _default_dict(call: Call) -> object:
    factory = call.arguments[0] if call.arguments else None
    return container("collections.defaultdict", Pairs(list(sequence(call.pairs))), factory)


def _deque(call: Call) -> object:
    longest = call.arguments[1] if len(call.arguments) > 1 else None
    return container("collections.deque", _members(call), longest)


def _type_of(call: Call) -> object:
    if call.arguments[0] is not None or len(call.arguments) > 1:
        raise ValueError("it would make a class")
    return Name("builtins.NoneType", "builtins.NoneType")


def _uuid(call: Call) -> object:
    return typed("uuid.UUID", exactly(int, fields(call.state)["int"]).to_bytes(16, "big"))


def _with_arguments(call: Call) -> object:
    return typed(str(call.key), list(sequence(call.arguments)))


def _with_text(call: Call) -> object:
    return typed(str(call.key), text(*call.arguments))


_PATHS = "PurePosixPath", "PureWindowsPath", "PosixPath", "WindowsPath"
_ADDRESSES = [f"IPv{v}{kind}" for v in (4, 6) for kind in ("Address", "Network", "Interface")]

REDUCTIONS: dict[str, Reduction] = {
    "builtins.dict": lambda call: Pairs(pairs_of(call)),
    "builtins.list": _members,
    "builtins.set": lambda call: Members(_members(call), is_frozen=False),
    "builtins.frozenset": lambda call: Members(_members(call), is_frozen=True),
    "builtins.bytes": lambda call: run_of(extent_of(call), "bytes"),
    "_codecs.encode": lambda call: run_of(extent_of(call), "bytes"),
    "builtins.bytearray": lambda call: run_of(extent_of(call), "bytearray"),
    "builtins.complex": _with_arguments,
    "builtins.range": _with_arguments,
    "builtins.slice": _with_arguments,
    "builtins.type": _type_of,
    "collections.OrderedDict": lambda call: container(
        "collections.OrderedDict", Pairs(pairs_of(call)), _own(call.state)
    ),
    "collections.Counter": _counter,
    "collections.defaultdict": _default_dict,
    "collections.deque": _deque,
    "collections.ChainMap": partial(_wrapper, "maps", lambda maps: list(sequence(maps))),
    "collections.UserList": partial(_wrapper, "data", lambda data: list(sequence(data))),
    "collections.UserDict": partial(_wrapper, "data", _own),
    "collections.UserString": _user_string,
    "types.SimpleNamespace": _namespace,
    "argparse.Namespace": _namespace,
    "datetime.date": _date,
    "datetime.time": partial(_time_of_day, ">BBB3s"),
    "datetime.datetime": partial(_time_of_day, ">HBBBBB3s"),
    "datetime.timedelta": lambda call: typed("datetime.timedelta", integers(call.arguments)),
    "datetime.timezone": _with_arguments,
    "zoneinfo.ZoneInfo._unpickle": lambda call: typed("zoneinfo.ZoneInfo", call.arguments[0]),
    "decimal.Decimal": _with_text,
    "fractions.Fraction": _fraction,
    "uuid.UUID": _uuid,
    "random.Random": lambda call: typed("random.Random", call.state),
    "re._compile": lambda call: typed("tensorpost.re.Pattern", list(call.arguments)),
    "array.array": _array,
    "array._array_reconstructor": _array,
    "io.BytesIO": _memory_file,
    "io.StringIO": _memory_file,
    **{f"pathlib.{name}": _path for name in _PATHS},
    **{f"ipaddress.{name}": _address for name in _ADDRESSES},
}
