"""No message can make the receiver call a function, a method of its choosing or an unregistered
class, or import a module. The sender here writes whatever data it likes under a registered name."""

import collections
import copy
import dataclasses
import functools
import operator
import os
import sys
import time
from types import SimpleNamespace

import attrs
import pydantic
import pytest
import torch

import tensorpost as tp
from tensorpost.registry.decomposer import Constructed
from tests.registry.test_classes import having, registry_of

CALLS = []


def alarm(*arguments, **keywords):
    CALLS.append(arguments)


@pytest.fixture(autouse=True)
def nothing_is_called():
    CALLS.clear()
    yield
    assert CALLS == []


class Forged:
    def __init__(self, data):
        self.data = data


class Forger(tp.Decomposer[Forged]):
    container = True

    def decompose(self, value):
        return value.data

    create = fill = recompose = alarm


def receive(data, cls, *more):
    """`data` arrives as that of a `cls`."""
    sender, receiver = registry_of([alarm, *more]), registry_of([alarm, *more])
    sender.register(Forger, name="app.Thing")
    receiver.register(cls, name="app.Thing")
    return tp.decode(tp.encode(Forged(data), registry=sender), registry=receiver)


class Plain:
    factory = list

    def __init__(self, *arguments):
        alarm("__init__")

    def __setattr__(self, name, item):
        alarm("__setattr__")

    def run(self):
        alarm("run")

    @classmethod
    def load(cls, *arguments):
        alarm("load")

    knob = property(alarm, alarm)
    maybe = functools.partialmethod(run)


class Restoring:
    def __setstate__(self, state):
        for name, item in state.items():
            setattr(self, name, item)
        self.run()

    def run(self):
        pass


class Reducing(Restoring):
    def __reduce__(self):
        return alarm, ("rebuilt",)


class Table(dict):
    run = Plain.run


class FailureError(Exception):
    run = Plain.run


@dataclasses.dataclass
class Record:
    run = Plain.run


@attrs.define(slots=False)
class Attrs:
    run = Plain.run


class Model(pydantic.BaseModel):
    def run(self):
        alarm("run")


class Net(torch.nn.Module):
    run = Plain.run


PLACES = {
    Plain: lambda items: (items, None),
    Restoring: lambda items: (items, None),
    Reducing: lambda items: ({}, {"state": items}),
    Net: lambda items: (items, {"members": [[], [], []]}),
    Table: lambda items: ({}, {"state": items}),
    Record: lambda items: ({}, items),
    Attrs: lambda items: ({}, items),
    Model: lambda items: ({}, [[], None, None, items]),
}


@pytest.mark.parametrize("cls", PLACES)
@pytest.mark.parametrize(
    "items",
    [
        {"run": alarm},
        {"__class__": Table},
        {"__dict__": {"run": alarm}},
        {"__deepcopy__": alarm},
        {"__array_interface__": {"data": (8, False), "shape": (1,), "typestr": "u1"}},
    ],
    ids=lambda items: next(iter(items)),
)
def test_an_attribute_cannot_replace_behaviour(cls, items):
    more = [] if cls is Table else [Table]
    items = {name: dict if cls is Table and item is Table else item for name, item in items.items()}
    with pytest.raises(tp.DecodeError, match="hide a method"):
        receive(PLACES[cls](items), cls, *more)


def test_data_may_shadow_a_method_and_nothing_callable_may():
    data = {"load": None, "run": [1], "__cache__": {}, "knob": alarm}
    assert vars(receive((data, None), Plain)) == data
    for items in ({"load": list}, {"factory": alarm}, {"maybe": alarm}):
        with pytest.raises(tp.DecodeError, match="hide a method"):
            receive((items, None), Plain)
    with pytest.raises(tp.EncodeError, match="hides a method"):
        tp.encode(having(Restoring(), run=list), registry=registry_of(Restoring))


def test_no_code_of_a_plain_class_runs():
    got = receive(({"knob": 1, "callback": alarm}, None), Plain)
    assert vars(got) == {"knob": 1, "callback": alarm} and got.callback is alarm


@pytest.mark.parametrize("cls", [Plain, Record, Model, Table, FailureError])
@pytest.mark.parametrize("way", ["call", "new", "load", alarm])
def test_a_class_without_reduce_cannot_be_called(cls, way):
    with pytest.raises(tp.DecodeError):
        receive(Constructed((way, (1,), {}), {}, None), cls)


@pytest.mark.parametrize("way", ["run", "__init__", "base", alarm, Plain])
def test_a_message_cannot_choose_how_a_reduced_class_is_made(way):
    with pytest.raises(tp.DecodeError, match="wrong form"):
        receive(Constructed((way, (1,), {}), {}, None), Reducing, Plain)


def test_the_function_in_a_reduction_is_not_used_if_it_is_only_a_value():
    with pytest.raises(tp.EncodeError, match="alarm, which is not registered as a constructor"):
        tp.encode(Reducing(), registry=registry_of(Reducing, alarm))
    assert type(receive(Constructed(("call", (), {}), {}, None), Reducing)) is Reducing


class Looking:
    def __setstate__(self, state):
        self.found = state["table"]["missing"]


class Getting:
    def __setstate__(self, state):
        self.found = state["table"].get("missing")


class Holder:
    __slots__ = ("get",)


class Defaulting(collections.defaultdict):
    pass


@pytest.mark.parametrize(
    ("cls", "table"),
    [
        (Looking, collections.defaultdict(alarm)),
        (Looking, Defaulting(alarm)),
        (Getting, SimpleNamespace(get=alarm)),
        (Getting, having(Holder(), get=alarm)),
        (Getting, having(Restoring(), get=alarm)),
        (Getting, having(ValueError(), get=alarm)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_function_is_not_called_as_a_factory_or_as_another_objects_method(cls, table):
    more = [Holder, Restoring, Defaulting]
    with pytest.raises(tp.DecodeError, match="calls no function"):
        receive(({"table": table}, None), cls, *more)
    got = receive(({"table": table}, None), Plain, *more).table
    assert (got.default_factory if cls is Looking else got.get) is alarm


def test_a_partial_is_withheld_like_a_function():
    table = SimpleNamespace(get=functools.partial(alarm, "chosen"))
    with pytest.raises(tp.DecodeError, match="would call a partial"):
        receive(({"table": table}, None), Getting, functools.partial)
    assert receive(({"table": table}, None), Plain, functools.partial).table.get.func is alarm


def test_a_bound_method_is_withheld_like_a_function():
    table = SimpleNamespace(get=object.__new__(Plain).run)
    with pytest.raises(tp.DecodeError, match=r"would call .*Plain\.run"):
        receive(({"table": table}, None), Getting, Plain, Plain.run)


def test_a_namespace_cannot_pose_as_an_array_at_an_address():
    items = {"__array_interface__": {"data": (8, False), "shape": (1,), "typestr": "u1"}}
    with pytest.raises(tp.EncodeError, match="address"):
        tp.encode(SimpleNamespace(**items))
    sender = registry_of(Forger, name="types.SimpleNamespace", replace=True)
    with pytest.raises(tp.DecodeError, match="address"):
        tp.decode(tp.encode(Forged((items, None)), registry=sender))


@dataclasses.dataclass(frozen=True)
class Key:
    function: object


class Copying:
    def __setstate__(self, state):
        self.function = state["key"].function


def test_a_withheld_function_works_afterwards_as_a_key_and_where_it_was_copied():
    got = receive(({"table": {Key(len): 1}}, None), Plain, Key, len)
    assert got.table[Key(len)] == 1
    assert receive(({"key": Key(len)}, None), Copying, Key, len).function("ab") == 2


@pytest.mark.parametrize("target", [Restoring, alarm])
@pytest.mark.parametrize("name", ["bait.Thing", "os.system", "builtins.eval", "torch.load"])
def test_a_name_is_only_a_key(tmp_path, monkeypatch, target, name):
    (tmp_path / "bait.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    values = [target, Restoring()] if target is Restoring else [target]
    for value in values:
        with pytest.raises(tp.UnknownTypeError, match=name):
            tp.decode(tp.encode(value, registry=registry_of(target, name=name)))
    assert "bait" not in sys.modules


def test_a_function_cannot_stand_as_a_type():
    message = tp.encode(Forged(({}, None)), registry=registry_of(Forger, name="app.alarm"))
    with pytest.raises(tp.DecodeError):
        tp.decode(message, registry=registry_of(alarm, name="app.alarm"))


class Expiring:
    """As cachetools' `TTLCache` does, it reads a clock in another object as it is restored."""

    def __init__(self, now):
        self.clock = SimpleNamespace(now=now)

    def __setstate__(self, state):
        self.clock, self.restored_at = state["clock"], state["clock"].now()


def test_a_function_that_is_also_a_constructor_is_not_withheld():
    registry = registry_of(Expiring, time.monotonic)
    message = tp.encode(Expiring(time.monotonic), registry=registry)
    with pytest.raises(tp.DecodeError, match=r'register "time\.monotonic\(\)"'):
        tp.decode(message, registry=registry)
    registry.register("time.monotonic()")
    got = tp.decode(message, registry=registry)
    assert got.clock.now is time.monotonic and got.restored_at <= time.monotonic()


@pytest.mark.parametrize("function", [os.getcwd, copy.deepcopy, operator.setitem, torch.ones])
def test_a_function_that_could_do_harm_is_not_offered_as_a_constructor(function):
    registry = registry_of(Expiring, function)
    with pytest.raises(tp.DecodeError, match="calls no function") as refusal:
        tp.decode(tp.encode(Expiring(function), registry=registry), registry=registry)
    assert "allows the call" not in str(refusal.value)
