"""Instances whose fields, names or memory are not as their class suggests."""

import dataclasses
import datetime
import enum
import pickle
import weakref
import zoneinfo

import attrs
import cloudpickle
import numpy as np
import pydantic
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.registry.following import carried_by_advice
from tests.registry.test_classes import having, registry_of


def copies(make, count):
    """Send some values to a receiver that has never seen their class."""
    values = [make() for _ in range(count)]
    message = tp.encode(values, registry=registry_of(type(values[0])))
    return tp.decode(message, registry=registry_of(type(values[0])))


COUNTS = pytest.mark.parametrize("count", [1, 40])


class Doubling:
    def __get__(self, value, cls):
        return 1 if value is None else vars(value)["a"]

    def __set__(self, value, item):
        vars(value)["a"] = 2 * item


class Outside:
    def __init__(self):
        self.items = weakref.WeakKeyDictionary()

    def __get__(self, value, cls):
        return 1 if value is None else self.items[value]

    def __set__(self, value, item):
        self.items[value] = item


@dataclasses.dataclass(eq=False)
class Described:
    a: int = Doubling()
    b: int = Outside()
    c: int = dataclasses.field(init=False)


Described.c = property(lambda self: self.a + self.b)


@COUNTS
def test_a_field_with_a_descriptor_arrives_as_it_was(count):
    for got in copies(lambda: Described(2, 3), count):
        assert (got.a, got.b, got.c) == (4, 3, 7)


@COUNTS
@pytest.mark.parametrize("slots", [False, True])
def test_what_getattribute_shows_is_not_stored_in_a_field(slots, count):
    @dataclasses.dataclass(slots=slots)
    class Shifted:
        a: int

        def __getattribute__(self, name):
            return object.__getattribute__(self, name) + 1 if name == "a" else Shifted

    assert {got.a for got in copies(lambda: Shifted(1), count)} == {2}


@dataclasses.dataclass
class Data:
    a: int
    b: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(slots=True)
class Slots:
    a: int
    b: list = dataclasses.field(default_factory=list)


@attrs.define(slots=False)
class Attrs:
    a: int
    b: list = attrs.Factory(list)


class Model(pydantic.BaseModel):
    a: int
    b: list = []


@COUNTS
@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("cls", [Data, Slots, Attrs, Model])
def test_an_unset_field_stays_unset(cls, name, count):
    def make():
        value = cls(a=1, b=[2])
        delattr(value, name)
        return value

    for got in copies(make, count):
        assert (getattr(got, "a", None), getattr(got, "b", None)) == (
            (None, [2]) if name == "a" else (1, None)
        )


def test_a_dataclass_that_cloudpickle_carried_gets_its_defaults():
    old = dataclasses.make_dataclass("Old", ["a"])
    new = dataclasses.make_dataclass(
        "New", ["a", ("b", list, dataclasses.field(default_factory=list))]
    )
    new = pickle.loads(cloudpickle.dumps(new))
    message = tp.encode(old(1), registry=registry_of(old, name="app.Thing"))
    assert tp.decode(message, registry=registry_of(new, name="app.Thing")).b == []


class Bag:
    pass


class Names(str, enum.Enum):
    LOSS = "loss"


@COUNTS
@pytest.mark.parametrize("name", [np.str_("loss"), Names.LOSS])
def test_an_attribute_may_be_named_by_a_subclass_of_str(name, count):
    def make():
        value = Bag()
        vars(value)[name] = 3
        return value

    values = [make() for _ in range(count)]
    message = tp.encode(values, registry=registry_of(Bag, Names))
    assert {got.loss for got in tp.decode(message, registry=registry_of(Bag, Names))} == {3}
    value = having(Bag(), **{name: 3})
    assert (
        tp.decode(tp.encode(value, registry=registry_of(Bag)), registry=registry_of(Bag)).loss == 3
    )


class Zone(zoneinfo.ZoneInfo):
    pass


def test_a_subclass_of_zoneinfo_travels_by_the_advice():
    got, _ = carried_by_advice(datetime.datetime(2020, 6, 1, tzinfo=Zone("Europe/Paris")))
    assert type(got.tzinfo) is Zone and got.utcoffset() == datetime.timedelta(hours=2)


class Rebuilder:
    def __call__(self):
        return Rebuilt()


class Rebuilt:
    def __reduce__(self):
        return Rebuilder(), ()


def test_no_line_is_offered_for_a_constructor_that_each_reduction_makes_anew():
    with pytest.raises(tp.EncodeError, match="Decomposer") as caught:
        tp.encode(Rebuilt(), registry=tp.Registry())
    assert not caught.value.missing


def blank(cls, shape, dtype):
    return np.ndarray.__new__(cls, shape, dtype)


class Extending:
    def __reduce__(self):
        function, arguments, state = super().__reduce__()
        return function, arguments, (*state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[:-1])
        self.unit = state[-1]


class Masked(Extending, np.ma.MaskedArray):
    pass


class OwnFunction(Extending, np.ndarray):
    def __reduce__(self):
        return blank, (type(self), (0,), "b"), super().__reduce__()[2]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("cls", [Masked, OwnFunction])
def test_an_array_that_extends_numpys_state_sends_only_that(cls, order):
    array = np.arange(6.0).reshape(2, 3).copy(order)
    value = Masked(array, mask=array == 1, fill_value=7) if cls is Masked else array.view(cls)
    got = copies(lambda: having(value, unit="m", password="secret"), 1)[0]
    assert type(got) is cls and got.unit == "m" and not hasattr(got, "password")
    assert got.tolist() == value.tolist()
    assert getattr(got, "fill_value", 7) == 7


class Listed(np.ndarray):
    def __new__(cls, items):
        return np.array(items).view(cls)

    def __reduce__(self):
        return Listed, (self.tolist(),), self.state

    def __setstate__(self, state):
        self.restored = state


@pytest.mark.parametrize("state", [{"unit": "m"}, ("m", 2)])
def test_an_array_with_a_reduction_of_its_own_gets_its_setstate_called(state):
    got = copies(lambda: having(Listed([1, 2]), state=state), 1)[0]
    assert got.tolist() == [1, 2] and vars(got) == {"restored": state}


def test_no_message_gives_such_a_setstate_the_state_of_a_plain_array():
    value = having(Listed([1]), state=(1, (9,), np.dtype(object), False, []))
    with pytest.raises(tp.EncodeError, match="numpy's own"):
        tp.encode(value, registry=registry_of(Listed))

    class Forger(tp.Decomposer[Bag]):
        name, container = "app.Thing", True

        def decompose(self, _):
            return {}, {"making": ["call", ([1],), {}], "state": value.state}

        def recompose(self, data):
            raise NotImplementedError

    message = tp.encode(Bag(), registry=registry_of(Forger))
    with pytest.raises(tp.DecodeError, match="numpy's own"):
        tp.decode(message, registry=registry_of(Listed, name="app.Thing"))


@pytest.mark.parametrize("base", [np.ndarray, np.ma.MaskedArray])
def test_an_array_with_only_a_setstate_gets_it_called(base):
    class Resetting(base):
        def __setstate__(self, state):
            super().__setstate__(state)
            self.is_stale = True

    got = copies(lambda: having(np.arange(3).view(Resetting), is_stale=False, unit="m"), 1)[0]
    assert_same(np.asarray(got), np.arange(3))
    assert got.is_stale and got.unit == "m"


class Weight(torch.nn.Parameter):
    pass


def test_a_subclass_of_tensor_leaves_gradients_and_bookkeeping_behind():
    value = having(Weight(torch.ones(2)), main_grad=torch.ones(2), _dynamo_hint=object(), decay=0)
    assert vars(copies(lambda: value, 1)[0]) == {"decay": 0}
