"""Reductions that name a function, bound methods, and pickle's record of any registered class."""

import collections
import copyreg
import dataclasses
import decimal
import enum
import pickle
import typing

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.registry.decomposer import Constructed
from tensorpost.registry.functions import Constructor
from tensorpost.registry.methods import METHOD
from tensorpost.registry.reduced import REDUCTION
from tensorpost.testing import assert_roundtrip, assert_same
from tests.registry.test_classes import VALUES, Plain, carry, having, registry_of
from tests.support.forge import TUPLE, constructed, entry, forge, typed


def rebuild(size):
    return Rebuilt(size)


class Rebuilt:
    def __init__(self, size):
        self.size = size

    def __reduce__(self):
        return rebuild, (self.size,), {k: v for k, v in vars(self).items() if k != "size"}

    def double(self):
        return 2 * self.size

    @classmethod
    def of(cls, size):
        return cls(size)


class ByClassMethod(Rebuilt):
    def __reduce__(self):
        return self.of, (self.size,)


def set_size(value, size):
    value.size = size


class BySetter(Rebuilt):
    def __reduce__(self):
        return BySetter, (0,), self.size, None, None, set_size


class Sentinel:
    def __reduce__(self):
        return "MISSING" if self is MISSING else (Sentinel, ())


MISSING, UNNAMED = Sentinel(), Sentinel()


class Multi(list):
    def __setitem__(self, key, item):
        self.append((key, item))

    def __reduce__(self):
        return Multi, (), None, None, iter(self)


@pytest.mark.parametrize("classes", [[], [Rebuilt]])
def test_a_constructor_rebuilds_with_or_without_the_class(classes):
    registry = registry_of(classes)
    registry.register(rebuild, constructor=True)
    value = Rebuilt(np.arange(3))
    value.me = value
    assert_roundtrip([value, value, *map(Rebuilt, range(9))], registry=registry, shared=True)
    with pytest.raises(tp.UnknownTypeError, match=r"rebuild\(\)"):
        tp.decode(tp.encode(value, registry=registry), registry=registry_of(classes, rebuild))


def test_a_class_method_and_a_state_setter_are_constructors_too(registry):
    registry.register([ByClassMethod.of, set_size], constructor=True)
    registry.register(BySetter)
    assert_roundtrip([ByClassMethod(3), BySetter(4)], registry=registry)


def test_with_allow_pickle_a_constructor_need_not_be_registered():
    options = {"registry": registry_of(Rebuilt), "allow_pickle": True}
    value, method = tp.decode(tp.encode([one := Rebuilt(2), one.double], **options), **options)
    assert method() == 4 and method.__self__ is value


def test_a_reduction_to_a_global_gives_that_object():
    assert carry(MISSING) is MISSING and carry(UNNAMED) is not UNNAMED
    assert carry(typing.Sequence) is typing.Sequence


def test_repeated_keys_of_a_reduction_all_arrive():
    assert carry(Multi([("a", 1), ("a", 2), ([], 3)])) == [("a", 1), ("a", 2), ([], 3)]


def test_a_bound_method_travels_if_its_function_is_registered():
    owner, items = Plain(), [1]
    owner.hooks = [Rebuilt.double.__get__(owner), items.append, items, Rebuilt.of]
    owner.size = 4
    with pytest.raises(tp.EncodeError, match=r"method .*Rebuilt\.double is not registered"):
        carry(owner)
    double, append, items, of = carry(owner, Rebuilt.double, list.append, Rebuilt.of).hooks
    append(2)
    assert (double(), items, of) == (8, [1, 2], Rebuilt.of)
    assert double.__self__.hooks[0] is double


class Record:
    """Stands in a message for the record that pickle has of `value`."""

    def __init__(self, value, protocol):
        reducer = copyreg.dispatch_table.get(type(value))
        reduction = reducer(value) if reducer else value.__reduce_ex__(protocol)
        self.parts = (*reduction, None, None, None)[:5]


class RecordWriter(tp.Decomposer[Record]):
    name, container = REDUCTION.swapcase(), True

    def decompose(self, record):
        function, arguments, state, appended, pairs = record.parts
        making = function, "call", arguments, {}
        if function is copyreg.__newobj__:
            making = arguments[0], "new", arguments[1:], {}
        elif function is copyreg.__newobj_ex__:
            making = arguments[0], "new", *arguments[1:]
        elif function is copyreg._reconstructor:
            making = arguments[0], "base", arguments[2:] * (arguments[1] is not object), {}
        elif not isinstance(function, type):
            making = Constructor(function), *making[1:]
        extra = {"state": state, "appended": list(appended or ()), "pairs": list(pairs or ())}
        return Constructed(making, {}, extra)

    create = fill = recompose = None


def from_record(value, registry, protocol=4):
    sender = registry.copy()
    sender.register(RecordWriter)
    message = tp.encode(Record(value, protocol), registry=sender)
    registry = registry.copy()
    registry._install({**registry._state[0], RecordWriter.name: registry._for_name(REDUCTION)})
    return tp.decode(message, registry=registry)


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int


class Color(enum.Enum):
    RED = 1


Row = collections.namedtuple("Row", "a b")
# Pickle itself fails on the first ones, and the others have reductions of their libraries.
NOT_RECORDS = {"ordered_dict", "ndarray", "masked", "tensor", "parameter", "msgspec"}
NOT_RECORDS |= {"datetime", "decimal", "fraction", "path", "defaultdict"}  # these lose attributes
RECORDS = {kind: make for kind, make in VALUES.items() if kind not in NOT_RECORDS}
RECORDS |= {
    "dataclass": lambda: Point(1),
    "named_tuple": lambda: Row(1, np.ones(2)),
    "module": lambda: torch.nn.Linear(1, 1),
    "os_error": lambda: FileNotFoundError(2, "gone", "a.txt"),
    "counter": lambda: type("Sub", (collections.Counter,), {})("aab"),
    "ordered_dict": lambda: having(type("Sub", (collections.OrderedDict,), {})(a=1), b=2),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_every_registered_class_is_restored_from_pickles_record(kind):
    value = RECORDS[kind]()
    assert_same(value, from_record(value, registry_of(type(value))))


@pytest.mark.parametrize("kind", ["plain", "list", "int", "dict"])
def test_so_is_the_record_of_the_oldest_protocols(kind):
    value = VALUES[kind]()
    assert_same(value, from_record(value, registry_of(type(value)), protocol=1))


def record(name, way, arguments, extra=None):
    tree = constructed(0, [entry(1, 6), way, [TUPLE, *arguments], {}], {}, extra)
    return forge(tree, [[REDUCTION, 1], [name, 0]], version=2)


def test_a_record_calls_an_enum_but_cannot_change_its_member():
    registry = registry_of(Color, name="app.Color")
    assert tp.decode(record("app.Color()", "call", [1]), registry=registry) is Color.RED
    with pytest.raises(tp.DecodeError, match="may not set the state"):
        tp.decode(record("app.Color()", "call", [1], {"state": {"_value_": 2}}), registry=registry)


@pytest.mark.parametrize(
    ("name", "way", "arguments", "said"),
    [
        ("app.Plain()", "call", [], "may not call it"),
        ("app.Plain", "new", [1], "wrong form"),
        ("app.Plain", "global", ["json", "loads"], "wrong form"),
        ("app.Sentinel", "global", [__name__, "UNNAMED"], "no such global"),
        ("app.Sentinel", "global", ["this", "s"], "no such global"),
        ("app.rebuild", "call", [1], "neither a registered class nor a constructor"),
        ("app.rebuild()", "call", [1], "not registered"),
        ("numpy.ndarray", "new", [1 << 40], "has a codec"),
        ("decimal.Decimal()", "call", ["1"], "has a codec"),
        ("builtins.bytes()", "call", [1 << 40], "has a codec"),
        ("builtins.UnicodeDecodeError", "new", [], "not registered"),
        ("tensorpost.builtins.UnicodeDecodeError", "call", ["a", b"b", -9, -8, "c"], "not valid"),
    ],
)
def test_a_record_runs_only_what_the_class_allows(name, way, arguments, said, registry):
    for target in Plain, Sentinel, rebuild:
        registry.register(target, name=f"app.{target.__name__}")
    with pytest.raises(tp.DecodeError, match=said):
        tp.decode(record(name, way, arguments), registry=registry)


def test_a_constructors_result_takes_no_state_that_a_codec_would_check(registry):
    registry.register(np.zeros, name="app.zeros", constructor=True)
    registry.register(decimal.Decimal, name="app.decimal", constructor=True)
    assert tp.decode(record("app.decimal()", "call", ["1.5"]), registry=registry) == 1.5
    with pytest.raises(tp.DecodeError, match="may not set the state"):
        tp.decode(record("app.zeros()", "call", [1], {"state": 1}), registry=registry)


def test_a_method_is_looked_up_by_name_only_if_it_is_registered(registry):
    def look_up(name, owner):
        types = [[METHOD, 1], ["app.Rebuilt", 1], ["app.Color", 0]]
        return tp.decode(forge(typed(0, [name, owner]), types, version=2), registry=registry)

    owner = constructed(1, ["call", [TUPLE, 4], {}], {}, None)
    registry.register(Rebuilt, name="app.Rebuilt")
    registry.register(Color, name="app.Color")
    assert look_up("RED", entry(2, 6)) is Color.RED
    with pytest.raises(tp.DecodeError, match="not a method"):
        look_up("__dict__", owner)
    with pytest.raises(tp.DecodeError, match="not a registered one"):
        look_up(entry(2, 6), owner)
    for name in "double", "of":
        with pytest.raises(tp.UnknownTypeError) as caught:
            look_up(name, owner)
        registry.register(pickle.loads(pickle.dumps(caught.value.missing)))
    assert look_up("double", owner)() == 8 and look_up("of", owner) == Rebuilt.of


class Term:
    def __reduce__(self):
        return type(self), self.parts


class Zero(Term):
    def __setstate__(self, state):
        pytest.fail("the code of an unregistered class got a message's data")


class Sum(Term):
    def __new__(cls, *parts):
        if not parts:
            return Zero()
        return parts[0] if len(parts) == 1 else having(object.__new__(cls), parts=parts)


def test_a_class_may_simplify_a_value_to_a_related_class_as_with_pickle():
    empty = having(object.__new__(Sum), parts=())
    assert type(carry(empty)) is type(pickle.loads(pickle.dumps(empty))) is Zero
    run = [*(Sum(1, number) for number in range(9)), empty]
    registry = registry_of(Sum)
    got = tp.decode(tp.encode(run, registry=registry), registry=registry)
    assert [type(term) for term in got] == [Sum] * 9 + [Zero]
    registry = registry_of(Sum, name="app.Sum")
    assert type(tp.decode(record("app.Sum()", "call", []), registry=registry)) is Zero


def test_sympy_reads_an_expression_that_it_has_left_unevaluated(registry):
    sympy = pytest.importorskip("sympy")
    product = sympy.factor(2 * sympy.Symbol("x") + 2)
    with pytest.raises(tp.EncodeError) as refusal:
        tp.encode(product, registry=registry)
    registry.register(refusal.value.missing)
    got = tp.decode(tp.encode(product, registry=registry), registry=registry)
    assert got == pickle.loads(pickle.dumps(product)) == product.expand()


@pytest.mark.parametrize(("arguments", "extra"), [([], {"state": {"a": 1}}), ([{}], None)])
def test_a_class_gives_no_unrelated_value_and_no_state_to_a_related_one(arguments, extra):
    registry = registry_of(Sum, name="app.Sum")
    tree = constructed(0, ["call", [TUPLE, *arguments], {}], {}, extra)
    own = forge(tree, [["app.Sum", 1]], version=2)
    for message in own, record("app.Sum()", "call", arguments, extra):
        with pytest.raises(tp.DecodeError, match="its constructor gave a"):
            tp.decode(message, registry=registry)


class Power:
    def __new__(cls, exponent):
        return 1 if exponent == 0 else object.__new__(cls)

    def __getnewargs__(self):
        return (self.exponent,)


def test_an_instance_whose_state_is_all_of_it_wins_over_what_its_new_returns():
    got = carry(having(object.__new__(Power), exponent=0))
    assert type(got) is Power and got.exponent == 0
