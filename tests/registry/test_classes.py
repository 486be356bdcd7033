"""Any class, in one call of `register`."""

import collections
import copyreg
import dataclasses
import datetime
import decimal
import fractions
import functools
import io
import pathlib
import threading
import typing

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_roundtrip, assert_same

T = typing.TypeVar("T")


def registry_of(*targets, **settings):
    registry = tp.Registry()
    for target in targets:
        registry.register(target, **settings)
    return registry


def carry(value, *more):
    registry = registry_of(type(value), *more)
    return tp.decode(tp.encode(value, registry=registry), registry=registry)


def carry_as(value, cls):
    """To a receiver that has another class under the same name."""
    message = tp.encode(value, registry=registry_of(type(value), name="app.Thing"))
    return tp.decode(message, registry=registry_of(cls, name="app.Thing"))


def having(value, **attributes):
    for name, item in attributes.items():
        object.__setattr__(value, name, item)
    return value


class Plain(typing.Generic[T]):
    dtype = np.float32

    def __init__(self):
        self.weights, self.__secret = np.arange(3), 2

    @functools.cached_property
    def total(self):
        return int(self.weights.sum())


class Slotted:
    __slots__ = ("__hidden", "unset", "weights")

    def __init__(self):
        self.weights, self.__hidden = np.arange(3), 1


class Mixed(Slotted):
    pass


class Frozen:
    def __setattr__(self, name, item):
        raise AttributeError(name)


class Pooled:
    def __new__(cls, size):
        return super().__new__(cls)


class WithLock:
    def __init__(self):
        self.count, self.lock = 3, threading.Lock()

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        self.count, self.lock = state.pop("count"), threading.Lock()


class TupleState:
    def __getstate__(self):
        return 1, vars(self).copy()

    def __setstate__(self, state):
        vars(self).update(state[1])


class OnlyGets(Slotted):
    def __getstate__(self):
        return {"a": self.a}, {"weights": self.weights}


class OnlySets(Mixed):
    def __setstate__(self, state):
        having(self, **state[0], **state[1])


class Sized:
    def __new__(cls, size):
        return having(super().__new__(cls), size=size)

    def __getnewargs__(self):
        return (self.size,)


class Keyworded:
    def __new__(cls, *, size):
        return having(super().__new__(cls), size=size)

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


class Reduced:
    def __init__(self, size):
        self.size = size

    def __reduce__(self):
        return type(self), (self.size,), {"note": getattr(self, "note", None)}


class ViaObject(Keyworded):
    def __reduce_ex__(self, protocol):
        return object.__reduce_ex__(self, protocol)


class OldProtocol(list):
    def __reduce__(self):
        return copyreg._reconstructor, (type(self), list, list(self)), vars(self)


class Bag:
    def __init__(self):
        self.listed, self.keyed = [], {}

    def append(self, item):
        self.listed.append(item)

    def __setitem__(self, key, item):
        self.keyed[key] = item

    def __reduce__(self):
        return Bag, (), None, iter(self.listed), iter(self.keyed.items())


class Extended(list):
    def __reduce__(self):
        return copyreg.__newobj__, (type(self),), None, iter(self)


class Tabled:
    def __init__(self, size):
        self.size = size


copyreg.pickle(Tabled, lambda value: (Tabled, (value.size,)))


class SiteError(Exception):
    def __init__(self, site, *, code):
        super().__init__(f"{site} failed")
        self.code = code


class Bounded(collections.OrderedDict):
    def __init__(self, limit):
        self.limit = limit

    def __setitem__(self, key, item):
        assert len(self) < self.limit
        super().__setitem__(key, item)


@dataclasses.dataclass
class Listish(list):
    size: int


@attrs.frozen(cache_hash=True)
class Attrs:
    rate: float = attrs.field(converter=lambda rate: rate * 2)
    _layers: tuple = attrs.Factory(tuple)
    twice: float = attrs.Factory(lambda self: self.rate * 2, takes_self=True)
    tag: str = "a"


class Model(pydantic.BaseModel, extra="allow"):
    rate: typing.Annotated[float, pydantic.AfterValidator(lambda rate: rate * 2)]
    layers: list[int] = pydantic.Field(default_factory=list)
    _calls: int = 0


class Struct(msgspec.Struct, kw_only=True, dict=True):
    rate: float
    layers: list = []

    def __post_init__(self):
        self.rate *= 2


def subclass(base, *arguments):
    return having(type("Sub", (base,), {})(*arguments), note=np.ones(2))


def bounded():
    value = Bounded(2)
    value["b"], value["a"] = 1, torch.ones(2)
    value.move_to_end("b")
    return value


def listish():
    value = Listish(3)
    value.append(4)
    return value


VALUES = {
    "plain": Plain,
    "empty": type("Empty", (), {}),
    "default_overridden": lambda: having(Plain(), dtype=np.float64, total=9, __doc__="text"),
    "slots": Slotted,
    "slots_and_dict": lambda: having(Mixed(), more=1),
    "frozen": lambda: having(Frozen(), a=1),
    "getstate": WithLock,
    "tuple_state": lambda: having(TupleState(), a=np.ones(2)),
    "only_getstate": lambda: having(OnlyGets(), a=1),
    "only_setstate": lambda: having(OnlySets(), a=1),
    "getnewargs": lambda: Sized(3),
    "getnewargs_ex": lambda: Keyworded(size=3),
    "reduce": lambda: having(Reduced(np.ones(2)), note="n"),
    "reduce_ex": lambda: ViaObject(size=3),
    "reconstructor": lambda: having(OldProtocol([1, 2]), a=3),
    "reduce_items": lambda: having(Bag(), listed=[1], keyed={2: 3}),
    "reduce_list": lambda: Extended([1, 2]),
    "copyreg": lambda: Tabled(3),
    "exception": lambda: SiteError("north", code=3),
    "ordered_dict": bounded,
    "dataclass_list": listish,
    "dict": lambda: subclass(dict, {"a": 1, 2: 3}),
    "defaultdict": lambda: subclass(collections.defaultdict, list, {"a": [1]}),
    "counter": lambda: subclass(collections.Counter, "aab"),
    "deque": lambda: subclass(collections.deque, [1, 2], 5),
    "user_dict": lambda: subclass(collections.UserDict, {"a": 1}),
    "list": lambda: subclass(list, [1, np.ones(2)]),
    "tuple": lambda: subclass(tuple, [1, np.ones(2)]),
    "set": lambda: subclass(set, {1, "a"}),
    "frozenset": lambda: subclass(frozenset, {1, "a"}),
    "int": lambda: subclass(int, 1 << 70),
    "float": lambda: subclass(float, -0.0),
    "complex": lambda: subclass(complex, 1j),
    "str": lambda: subclass(str, "text"),
    "bytes": lambda: subclass(bytes, b"ab"),
    "bytearray": lambda: subclass(bytearray, b"ab"),
    "datetime": lambda: subclass(datetime.datetime, 2024, 1, 2),
    "decimal": lambda: subclass(decimal.Decimal, "1.50"),
    "fraction": lambda: subclass(fractions.Fraction, 1, 3),
    "path": lambda: subclass(pathlib.PurePosixPath, "a/b"),
    "ndarray": lambda: having(np.eye(2).T.view(type("Sub", (np.ndarray,), {})), note=1),
    "masked": lambda: np.ma.array([1, 2], mask=[0, 1]).view(type("Sub", (np.ma.MaskedArray,), {})),
    "tensor": lambda: having(torch.ones(2).as_subclass(type("Sub", (torch.Tensor,), {})), note=1),
    "parameter": lambda: subclass(torch.nn.Parameter, torch.ones(2)),
    "attrs": lambda: Attrs(1.0, (4,)),
    "attrs_with_dict": lambda: having(attrs.make_class("Loose", ["a"])(np.ones(2)), note=1),
    "pydantic": lambda: having(Model(rate=1, more=2), note=1),
    "pydantic_root": lambda: pydantic.RootModel[list[int]]([1]),
    "msgspec": lambda: Struct(rate=1.0),
    "msgspec_frozen": lambda: msgspec.defstruct("Row", ["a"], frozen=True)((1, 2)),
}


@pytest.mark.parametrize("kind", VALUES)
def test_an_instance_comes_back_the_same(kind):
    value = VALUES[kind]()
    assert_roundtrip(value, registry=registry_of(type(value)))
    if hasattr(value, "note"):
        assert_same(value.note, carry(value).note)


def test_a_new_that_needs_arguments_which_no_hook_gives_is_passed_over():
    assert vars(carry(having(Pooled(3), size=3))) == {"size": 3}
    assert vars(carry(Plain[int]())).keys() == {"weights", "_Plain__secret"}


@pytest.mark.parametrize("kind", [k for k, make in VALUES.items() if type(make()) is type(make())])
def test_a_long_list_of_one_class_comes_back_the_same(kind):
    values = [VALUES[kind]() for _ in range(9)]
    assert_roundtrip(values, registry=registry_of(type(values[0])))


def test_setstate_rebuilds_what_was_left_behind():
    with carry(WithLock()).lock:
        pass
    assert not hasattr(carry(Slotted()), "unset")


def test_a_models_private_parts_survive():
    model = Model(rate=1, more=2)
    model._calls = 5
    got = carry(model)
    assert (got.rate, got.more, got._calls) == (2, 2, 5)
    assert got.model_fields_set == {"rate", "more"}
    value = Attrs(1.0)
    assert {value: 1}[carry(value)] == 1


@pytest.mark.parametrize(
    ("old", "new", "made"),
    [
        (attrs.make_class("Old", ["rate"])(rate=2.0), Attrs, Attrs(1.0)),
        (pydantic.create_model("Old", rate=float)(rate=2.0), Model, Model(rate=1.0)),
        (msgspec.defstruct("Old", ["rate"])(rate=2.0), Struct, Struct(rate=1.0)),
    ],
    ids=["attrs", "pydantic", "msgspec"],
)
def test_a_models_fields_come_and_go(old, new, made):
    assert repr(carry_as(old, new)) == repr(made)
    with pytest.raises(tp.DecodeError, match=r"field '_?layers'"):
        carry_as(made, type(old))


def test_a_missing_field_or_slot_is_named():
    with pytest.raises(tp.DecodeError, match="lacks the field 'rate'"):
        carry_as(pydantic.create_model("Old")(), Model)
    with pytest.raises(tp.DecodeError, match="'_Plain__secret' that has no slot"):
        carry_as(Plain(), Slotted)


def test_attributes_are_steps_of_a_path():
    registry, target = registry_of(Plain), having(Plain(), weights=np.zeros(3, int))
    tp.decode(tp.encode([Plain()], registry=registry), registry=registry, into=[target])
    assert target.weights.tolist() == [0, 1, 2]
    lazy = tp.decode(tp.encode(Plain(), registry=registry), registry=registry, lazy=True)
    assert lazy.weights.fetch().tolist() == [0, 1, 2]
    with pytest.raises(tp.EncodeError, match=r"obj\[0\]\.weights"):
        tp.encode([having(Plain(), weights=range(1 << 5000))], registry=registry)


def test_setstate_never_sees_a_lazy():
    class Doubling:
        def __setstate__(self, state):
            self.weights = state["weights"] * 2

    registry = registry_of(Doubling)
    message = tp.encode([having(Doubling(), weights=np.ones(2))], registry=registry)
    assert tp.decode(message, registry=registry, lazy=True)[0].fetch().weights.tolist() == [2, 2]


class Stateful:
    def __getstate__(self):
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)


def reducing(reduction):
    return type("Odd", (), {"__reduce__": lambda self: reduction(type(self))})()


# In some releases of Python, a file's own `__reduce__` refuses first.
FILE_REFUSAL = "cannot pickle 'FileIO'" if "__reduce__" in vars(io.FileIO) else "hidden state"
REFUSED = {
    "lock": (threading.Lock, "hidden state"),
    "file": (lambda: type("Sub", (io.FileIO,), {}).__new__(io.FileIO), FILE_REFUSAL),
    "local": (lambda: type("Sub", (threading.local,), {})(), "hidden state"),
    "mixin": (lambda: type("Sub", (Stateful, threading.local), {})(), "hidden state"),
    "generator": (lambda: (n for n in ()), "hidden state"),
    "global": (lambda: reducing(lambda cls: "NAME"), "but it is not that"),
    "function": (lambda: reducing(lambda cls: (print, (cls,))), "rebuilt by builtins.print"),
    "base": (lambda: reducing(lambda cls: (dict, ())), "rebuilt by builtins.dict"),
    "setter": (
        lambda: reducing(lambda cls: (cls, (), 1, None, None, print)),
        "rebuilt by builtins.print",
    ),
    "state": (lambda: reducing(lambda cls: (cls, (), [1])), "give its class a __setstate__"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_what_cannot_be_restored_is_refused_and_never_emptied(kind):
    make, said = REFUSED[kind]
    with pytest.raises(tp.EncodeError, match=said):
        carry(make())


def test_a_class_with_hidden_state_is_not_made_empty_by_a_message_but_is_a_value():
    cls = type("Sub", (threading.local,), {})
    with pytest.raises(tp.DecodeError, match="hidden state"):
        carry_as(Frozen(), cls)
    assert carry([cls], cls) == [cls]


@pytest.mark.parametrize("sent", ["plain", "reduce", "list", "dict", "int", "getnewargs"])
@pytest.mark.parametrize("here", ["slots", "tuple", "set", "ndarray", "tensor", "pydantic"])
def test_another_kind_of_class_under_the_name_is_an_error(sent, here):
    with pytest.raises(tp.DecodeError):
        carry_as(VALUES[sent](), type(VALUES[here]()))


def test_a_built_in_type_keeps_its_codec():
    registry = registry_of([collections.OrderedDict, np.ndarray, int, Plain])
    assert tp.encode(np.ones(2), registry=registry) == tp.encode(np.ones(2))


def test_a_list_is_registered_whole_or_not_at_all(registry):
    with pytest.raises(tp.TensorpostError, match="takes a class"):
        registry.register([Plain, 3])
    with pytest.raises(tp.TensorpostError, match="one target"):
        registry.register([Plain], name="a")
    with pytest.raises(tp.EncodeError, match="not registered"):
        tp.encode(Plain(), registry=registry)
    targets = [Plain, Slotted, Plain]
    assert registry.register(targets) is registry.register(targets) is targets
