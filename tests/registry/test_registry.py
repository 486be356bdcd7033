import dataclasses
import enum
import functools
import pickle
import sys
from collections import defaultdict
from decimal import Decimal
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_roundtrip
from tests.support.network import Shelf
from tests.support.processes import python

T = TypeVar("T")


class Money:
    def __init__(self, cents):
        self.cents = cents


class MoneyDecomposer(tp.Decomposer[Money]):
    def decompose(self, value):
        return value.cents

    def recompose(self, data):
        return Money(data)


class OtherDecomposer(MoneyDecomposer):
    pass


def registry_of(target, **settings):
    registry = tp.Registry()
    registry.register(target, **settings)
    return registry


def carry(value, sender, receiver):
    return tp.decode(tp.encode(value, registry=sender), registry=receiver)


def record(*fields, name="app.Record", **settings):
    cls = dataclasses.make_dataclass("Record", fields)
    return cls, registry_of(cls, name=name, **settings)


def test_register_is_a_call_or_a_decorator_and_can_be_repeated(registry):
    assert registry.register(MoneyDecomposer) is MoneyDecomposer
    assert registry.register()(MoneyDecomposer) is MoneyDecomposer
    registry.register(MoneyDecomposer())
    assert_roundtrip(Money(np.arange(3)), registry=registry)


def test_a_second_decomposer_needs_replace():
    registry = registry_of(MoneyDecomposer, name="money")
    for target, settings in [
        (OtherDecomposer, {}),
        (MoneyDecomposer, {"name": "cash"}),
        (Color, {"name": "money"}),
        (Color, {"aliases": ["money"]}),
        (Color, {"name": "decimal.Decimal"}),
    ]:
        with pytest.raises(tp.TensorpostError, match="replace=True"):
            registry.register(target, **settings)
    registry.register(Color, name="money", replace=True)
    assert carry(Color.RED, registry, registry) is Color.RED
    with pytest.raises(tp.EncodeError, match="Money is not registered"):
        tp.encode(Money(1), registry=registry)


def test_one_class_with_other_state_is_another_decomposer(registry):
    first, second = MoneyDecomposer(), MoneyDecomposer()
    first.table, second.table = np.ones(2), np.zeros(2)
    registry.register(first)
    with pytest.raises(tp.TensorpostError, match="replace=True"):
        registry.register(second)


def test_a_built_in_decomposer_can_be_replaced_in_one_registry(registry):
    class Rounded(tp.Decomposer[Decimal]):
        decompose, recompose = staticmethod(int), staticmethod(Decimal)

    registry.register(Rounded, replace=True)
    assert carry(Decimal("1.5"), registry, registry) == 1
    assert carry(Decimal("1.5"), None, None) == Decimal("1.5")


class Unfinished(tp.Decomposer[Money]):
    pass


class Untyped(tp.Decomposer):
    decompose = recompose = id


class ForInt(tp.Decomposer[int]):
    decompose = recompose = id


class Color(enum.Enum):
    RED = object()
    BLUE = 2


@pytest.mark.parametrize(
    ("target", "settings", "said"),
    [
        (3, {}, "takes a class"),
        (Unfinished, {}, "define decompose"),
        (Untyped, {}, "supported_type"),
        (ForInt, {"replace": True}, "belongs to the format"),
        (Color, {"name": "tensorpost.pickle"}, "belongs to the format"),
        (Color, {"name": ""}, "non-empty"),
        (Color, {"version": 0}, "version"),
        (Color, {"subclasses": True}, "flatten"),
        (enum, {}, "defines no Decomposer"),
        (enum, {"name": "x"}, "settings"),
    ],
)
def test_a_bad_registration_is_refused(registry, target, settings, said):
    with pytest.raises(tp.TensorpostError, match=said):
        registry.register(target, **settings)


def test_the_type_is_found_through_generic_bases():
    class Base(tp.Decomposer[T]):
        decompose = recompose = id

    class Leaf(Base[Money]):
        pass

    assert Leaf().supported_type() is Money


def test_a_copy_is_independent():
    first = registry_of(MoneyDecomposer)
    second = first.copy()
    second.register(Color)
    assert carry([Money(1), Color.BLUE], second, second)[0].cents == 1
    for registry in (first, tp.default_registry):
        with pytest.raises(tp.EncodeError, match="Color is not registered"):
            tp.encode(Color.RED, registry=registry)


def test_a_pickled_registry_keeps_what_pickle_can_carry(registry):
    registry.register([MoneyDecomposer, Point, len, "decimal.Context"])
    registry.register(Pair, name="app.Pair", trusted=True)
    registry.register(lambda: 0, name="app.zero")
    copy = pickle.loads(pickle.dumps(registry))
    got = carry([Money(1), Point(2), Pair(3), len], registry, copy)
    assert (got[0].cents, *got[1:]) == (1, Point(2), Pair(3), len)


def test_a_subclass_is_refused_unless_the_decomposer_takes_the_family():
    class Tip(Money):
        pass

    with pytest.raises(tp.EncodeError, match="Tip is not registered"):
        tp.encode(Tip(1), registry=registry_of(MoneyDecomposer))
    family = registry_of(MoneyDecomposer, subclasses=True)
    assert carry(Tip(5), family, family).cents == 5


def test_a_class_that_is_defined_again_takes_over(registry):
    def cell():
        @registry.register
        @dataclasses.dataclass
        class Config:
            lr: float

        return Config

    old, new = cell(), cell()
    assert carry(new(2.0), registry, registry) == new(2.0)
    with pytest.raises(tp.EncodeError, match="registered again"):
        tp.encode(old(1.0), registry=registry)


def test_a_replaced_decomposer_no_longer_reads_its_name():
    registry = registry_of(MoneyDecomposer, name="old")
    message = tp.encode(Money(1), registry=registry)
    registry.register(OtherDecomposer, name="new", replace=True)
    with pytest.raises(tp.UnknownTypeError):
        tp.decode(message, registry=registry)


def test_a_package_is_registered_whole_but_for_its_tests(tmp_path, monkeypatch, registry):
    source = "import tensorpost as tp\nclass {0}: pass\nclass D(tp.Decomposer[{0}]):\n"
    source += "    decompose = lambda self, value: 0\n    recompose = lambda self, data: {0}()\n"
    (tmp_path / "shop" / "inner").mkdir(parents=True)
    (tmp_path / "shop" / "__init__.py").write_text(source.format("Top"))
    (tmp_path / "shop" / "__main__.py").write_text("raise SystemExit")
    for name in "conftest", "tests", "test_inner", "inner/money_test":
        (tmp_path / "shop" / f"{name}.py").write_text("raise SystemExit")
    (tmp_path / "shop" / "inner" / "__init__.py").write_text(source.format("Deep"))
    monkeypatch.syspath_prepend(tmp_path)
    shop = registry.register(__import__("shop"))
    assert_roundtrip([shop.Top(), sys.modules["shop.inner"].Deep()], registry=registry)


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: float


@dataclasses.dataclass
class Box(Generic[T]):
    item: T
    unset: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.calls = getattr(self, "calls", 0) + 1

    @functools.cached_property
    def handle(self):
        return [self.calls]


class Pair(NamedTuple):
    left: object
    right: int = 9


class Sends(enum.IntFlag):
    A = 1
    B = 2


def test_dataclasses_enums_and_named_tuples_need_no_code(registry):
    for cls in (Point, Box, Pair, Color, Sends):
        registry.register(cls)
    box = Box[Point](Pair(Point(1.5), np.ones(2)))
    box.calls, _ = 7, box.handle
    value = [box, Color.RED, Sends.A | Sends.B, Sends(0), {Color.BLUE: 1}, defaultdict(Point)]
    assert_roundtrip(value, registry=registry)
    assert vars(carry(box, registry, registry)).keys() == {"item", "calls", "handle"}
    assert carry(box, registry, registry).calls == 7
    with pytest.raises(tp.EncodeError, match=r"obj\[0\]\.item\.left: "):
        tp.encode([Box(Pair(len))], registry=registry)


def test_a_callable_attribute_may_not_hide_a_method():
    cls, sender = record("x")
    value = cls(1)
    value.run = list
    receiver = registry_of(
        dataclasses.make_dataclass("R", ["x"], namespace={"run": len}), name="app.Record"
    )
    with pytest.raises(tp.DecodeError, match="hide a method"):
        carry(value, sender, receiver)
    cls.run = len
    with pytest.raises(tp.EncodeError, match="hides a method"):
        tp.encode(value, registry=registry_of(cls))


def test_fields_come_and_go():
    old, sender = record("x")
    tags = ("tags", list, dataclasses.field(default_factory=list))
    new, receiver = record("x", ("y", int, 5), tags)
    assert carry(old(1), sender, receiver) == new(1, 5, [])
    assert carry(old(1), sender, registry_of(NamedTuple("N", [("x", int)]), name="app.Record")) == (
        1,
    )
    with pytest.raises(tp.DecodeError, match=r"obj\[0\].*field 'y'"):
        carry([new(1)], receiver, sender)
    for stricter in (
        record("x", "z")[1],
        registry_of(NamedTuple("N", [("x", int), ("z", int)]), name="app.Record"),
    ):
        with pytest.raises(tp.DecodeError, match="lacks the field 'z'"):
            carry(old(1), sender, stricter)


def test_an_enum_member_that_the_receiver_lacks_is_named():
    receiver = registry_of(enum.Enum("Color", "RED"), name="color")
    with pytest.raises(tp.DecodeError, match="no member 'BLUE'"):
        carry(Color.BLUE, registry_of(Color, name="color"), receiver)


def test_aliases_and_versions():
    old, sender = record("x")
    rename = lambda fields, version: {"y": fields["x"] + version}  # noqa: E731
    new, receiver = record("y", name="app.Entry", aliases=["app.Record"], version=2, upgrade=rename)
    assert carry(old(10), sender, receiver) == new(11)
    lazy = tp.decode(tp.encode(old(np.zeros(1)), registry=sender), registry=receiver, lazy=True)
    assert lazy.fetch().y.tolist() == [1]
    with pytest.raises(tp.UnknownTypeError, match="version 2"):
        carry(new(1), receiver, record("y", name="app.Entry")[1])
    with pytest.raises(tp.UnknownTypeError, match="upgrade"):
        carry(old(1), sender, record("x", version=2)[1])


def test_a_decomposer_upgrades_older_data():
    class Mills(MoneyDecomposer):
        version = 2

        def upgrade(self, data, version):
            return data * 10

    assert carry(Money(3), registry_of(MoneyDecomposer), registry_of(Mills)).cents == 30


def test_a_name_bridges_a_class_that_runs_as_main():
    code = """
        import dataclasses, tensorpost as tp
        @tp.register(name="app.Record")
        @dataclasses.dataclass
        class Record:
            x: int
        print(tp.encode(Record(4)).hex())
    """
    cls, registry = record("x")
    assert tp.decode(bytes.fromhex(python(code, torch=False)), registry=registry) == cls(4)


def test_an_unknown_type_is_raised_before_any_download():
    shelf, sender = Shelf(), registry_of(MoneyDecomposer, name="shop.Money")
    message = tp.encode({"a": [Money(np.ones(99_999))]}, provider=shelf, registry=sender)
    assert len(message) < 400
    with pytest.raises(tp.UnknownTypeError, match=r'obj\["a"\]\[0\].*shop\.Money'):
        tp.decode(message, source=shelf)
    assert not shelf.requests and not shelf.finished


def test_a_decomposers_exception_is_chained_with_the_path():
    class Picky(MoneyDecomposer):
        def decompose(self, value):
            return 1 // value.cents

        def recompose(self, data):
            return 1 // data

    registry = registry_of(Picky)
    for cents, error in [(0, tp.EncodeError), (5, tp.DecodeError)]:
        with pytest.raises(error, match=r'obj\["a"\]\[1\].*ZeroDivisionError') as caught:
            carry({"a": [Money(1), Money(cents)]}, registry, registry)
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_decomposer_may_call_encode_and_a_cycle_through_one_is_refused():
    class Nested(MoneyDecomposer):
        def decompose(self, value):
            return tp.encode(value.cents)

        def recompose(self, data):
            return Money(tp.decode(data))

    assert_roundtrip([Money((1, {2}))], registry=registry_of(Nested))
    loop = Money(0)
    loop.cents = [loop]
    with pytest.raises(tp.EncodeError, match="cycle"):
        tp.encode(loop, registry=registry_of(MoneyDecomposer))


def test_a_container_must_return_a_pair():
    class Wrong(MoneyDecomposer):
        container = True

    with pytest.raises(tp.EncodeError, match=r"\(list or dict, extra\)"):
        tp.encode(Money(1), registry=registry_of(Wrong))
