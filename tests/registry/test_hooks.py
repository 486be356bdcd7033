"""A class's own hooks count for every kind of class, as they do for pickle."""

import builtins
import collections
import copy
import dataclasses
import enum
import functools
import io
import itertools
import pickle
import sys
import threading

import attrs
import msgspec
import numpy as np
import pydantic
import pytest
import torch
from torch.utils._pytree import tree_map_only

import tensorpost as tp
from tensorpost.testing import assert_roundtrip, assert_same
from tests.registry.test_classes import (
    Reduced,
    Stateful,
    Tabled,
    carry,
    carry_as,
    having,
    registry_of,
)

CALLS = []
Row = collections.namedtuple("Row", "a")


class Model(pydantic.BaseModel):
    a: int = 1


# For each kind of class: its base, and the arguments that make an instance.
KINDS = {
    "plain": (object, ()),
    "dataclass": (dataclasses.make_dataclass("Data", [("a", int, 1)]), ()),
    "attrs": (attrs.make_class("Attrs", {"a": attrs.field(default=1)}), ()),
    "named_tuple": (Row, (1,)),
    "dict": (dict, ({"k": 1},)),
    "list": (list, ([1, 2],)),
    "tuple": (tuple, ((1, 2),)),
    "str": (str, ("text",)),
    "module": (torch.nn.Module, ()),
}
HOOKS = ["__new__", "__getstate__", "__setstate__", "__reduce__", "items"]


def class_with(base, arguments, hooks):
    def new(cls, *given):
        CALLS.append(("__new__", given))
        return (
            base.__new__(cls, *given) if base.__new__ is not object.__new__ else base.__new__(cls)
        )

    def getstate(self):
        return {**vars(self), "secret": None}

    def setstate(self, state):
        CALLS.append(("__setstate__", sorted(state)))
        vars(self).update(state, restored=True)

    def reduce(self):
        return type(self), arguments, {"kept": self.kept}

    def setitem(self, key, item):
        CALLS.append(("__setitem__", key))
        base.__setitem__(self, key, item)

    def extend(self, items):
        CALLS.append(("extend", list(items)))
        base.extend(self, items)

    own = dict(zip(HOOKS, [new, getstate, setstate, reduce], strict=False))
    namespace = {name: hook for name, hook in own.items() if name in hooks}
    if "items" in hooks:
        namespace |= {dict: {"__setitem__": setitem}, list: {"extend": extend}}.get(base, {})
    return type("Hooked", (base,), namespace)


def by_pickle(value):
    """Pickle's own copy. A persistent id carries the class, which no import reaches."""
    file = io.BytesIO()
    hook = {"persistent_id": lambda _, found: 0 if found is type(value) else None}
    type("Writer", (pickle.Pickler,), hook)(file, 4).dump(value)
    reader = type("Reader", (pickle.Unpickler,), {"persistent_load": lambda *_: type(value)})
    return reader(io.BytesIO(file.getvalue())).load()


@pytest.mark.parametrize("kind", KINDS)
def test_each_mix_of_hooks_gives_pickles_calls_and_pickles_result(kind):
    base, arguments = KINDS[kind]
    for count in range(len(HOOKS) + 1):
        for hooks in itertools.combinations(HOOKS, count):
            value = having(class_with(base, arguments, hooks)(*arguments), kept=1, secret="SECRET")
            results = []
            for trip in by_pickle, carry:
                CALLS.clear()
                results.append((trip(value), list(CALLS)))
            assert results[0][1] == results[1][1], hooks
            assert vars(results[0][0]) == vars(results[1][0]), hooks
            assert repr(results[0][0]).split(" at ")[0] == repr(results[1][0]).split(" at ")[0]


def leaving_out(base, **namespace):
    def getstate(self):
        return {name: item for name, item in vars(self).items() if name != "secret"}

    return type("Private", (base,), {"__getstate__": getstate, **namespace})


class PrivateModel(Model):
    secret: str = ""

    def __getstate__(self):
        return {**super().__getstate__(), "__dict__": {"a": self.a}}


class PrivateStruct(msgspec.Struct):
    secret: str = ""

    def __reduce__(self):
        return PrivateStruct, ()


class ExtendedArray(np.ndarray):
    def __reduce__(self):
        function, arguments, state = super().__reduce__()
        return function, arguments, (*state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[:-1])
        self.unit = state[-1]


class NestedArray(np.ndarray):
    def __reduce__(self):
        function, arguments, state = super().__reduce__()
        return function, arguments, (self.unit, state)

    def __setstate__(self, state):
        self.unit = state[0]
        super().__setstate__(state[1])


class CalledArray(np.ndarray):
    def __new__(cls, data, unit):
        return having(np.asarray(data).view(cls), unit=unit)

    def __reduce__(self):
        return CalledArray, (np.asarray(self), self.unit)


class ExtendedTensor(torch.Tensor):
    def __reduce_ex__(self, protocol):
        function, (*parts, state) = super().__reduce_ex__(protocol)
        return function, (*parts, {"unit": state["unit"]})


class CalledError(Exception):
    def __reduce__(self):
        return CalledError, self.args, {"unit": self.unit}


SECRETIVE = {
    "exception": lambda: leaving_out(OSError)(2, "gone"),
    "reduced_exception": lambda: CalledError("failed"),
    "ndarray": lambda: np.ones(2).view(leaving_out(np.ndarray)),
    "tensor": lambda: torch.ones(2).as_subclass(leaving_out(torch.Tensor)),
    "extended_ndarray": lambda: np.eye(2).T.view(ExtendedArray),
    "nested_ndarray": lambda: np.ones(2).view(NestedArray),
    "called_ndarray": lambda: CalledArray([1], None),
    "extended_tensor": lambda: torch.ones(2).as_subclass(ExtendedTensor),
}


@pytest.mark.parametrize("kind", SECRETIVE)
def test_what_a_hook_leaves_out_stays_behind(kind):
    value = having(SECRETIVE[kind](), unit="m", secret="SECRET")
    assert b"SECRET" not in tp.encode(value, registry=registry_of(type(value)))
    got = carry(value)
    del value.secret
    assert_same(value, got)
    assert got.unit == "m"


def test_a_models_hooks_count_too():
    for cls in PrivateModel, PrivateStruct:
        assert b"SECRET" not in tp.encode(cls(secret="SECRET"), registry=registry_of(cls))
        assert type(carry(cls())) is cls


def test_fields_from_a_sender_without_the_hooks_are_still_read():
    for base, arguments in KINDS["dataclass"], KINDS["named_tuple"]:
        cls = class_with(base, arguments, ["__getstate__", "__setstate__"])
        assert carry_as(base(5), cls) == cls(5)


@pytest.mark.parametrize("base", [KINDS["attrs"][0], Model])
def test_a_model_is_made_with_its_new_arguments(base):
    hooks = {
        "__new__": lambda cls, *given, **_: CALLS.append(given) or object.__new__(cls),
        "__getnewargs__": lambda self: (7,),
    }
    cls = type("Hooked", (base,), {**hooks, "__module__": __name__})
    value = cls(a=5)
    assert carry(value) == value and CALLS[-1] == (7,)
    assert carry_as(base(a=5), cls) == value


class Missing:
    one = None

    def __new__(cls):
        cls.one = cls.one or super().__new__(cls)
        return cls.one


class Doubling(dict):
    def __setitem__(self, key, item):
        super().__setitem__(key, 2 * item)


class Celsius(float):
    def __new__(cls, fahrenheit):
        return super().__new__(cls, (fahrenheit - 32) / 1.8)


class Shifted(Row):
    def __new__(cls, a):
        return super().__new__(cls, a + 1)


class Cache(collections.OrderedDict):
    def __init__(self):
        self.lock = threading.Lock()

    def __getstate__(self):
        return {}


class Assigned:
    size = property(lambda self: self._size, lambda self, size: setattr(self, "_size", size))

    def __getstate__(self):
        return None, {"size": self.size}


class CodedError(Exception):
    def __new__(cls, code):
        return having(super().__new__(cls, code), lock=threading.Lock())

    def __getstate__(self):
        return None


class Open(enum.Enum):
    KNOWN = 1

    @classmethod
    def _missing_(cls, value):
        return having(object.__new__(cls), _value_=value, _name_=None)


def test_what_new_init_and_setters_make_is_there():
    assert carry(Missing()) is Missing()
    assert carry(Cache()).lock and carry(CodedError(3)).lock
    assert carry(having(Assigned(), _size=3)).size == 3
    assert carry(Open(7)).value == 7


def test_a_hook_that_would_change_the_value_a_second_time_does_not():
    for value in Doubling(a=1), Celsius(212), Shifted(1):
        assert carry(value) == value


class Graph:
    @functools.cached_property
    def edges(self):
        return self.size

    def size(self):
        return 1


def test_attributes_that_shadow_a_method_or_a_cached_property_travel():
    value = having(Graph(), size=[3], edges=len, __cache__={"a": 1})
    assert vars(carry(value, len)) == vars(value)


def test_a_patch_that_was_undone_is_no_state():
    value = Graph()
    value.size = value.size
    assert vars(carry(value)) == {}


def test_an_exception_sends_no_source_and_no_path_unless_it_is_given_a_note():
    try:
        dict(password="SECRET")["missing"]  # noqa: C408
    except KeyError as error:
        outer = RuntimeError("failed")
        outer.__cause__ = error
    message = tp.encode(outer)
    assert b"SECRET" not in message and b"test_hooks" not in message
    assert tp.decode(tp.encode(having(outer, __notes__=["asked"]))).__notes__ == ["asked"]


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, scale=1.0):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner, scale=1.0):
        self.inner, self.scale = inner, scale

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, keywords=None):
        arguments = tree_map_only(cls, lambda tensor: tensor.inner, arguments)
        return tree_map_only(torch.Tensor, cls, operation(*arguments, **keywords or {}))


class TupleWrapper(Wrapper):
    def __getstate__(self):
        return [self.inner], self.scale

    def __setstate__(self, state):
        (self.inner,), self.scale = state


class Intercepting(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, keywords=None):
        with torch._C._DisableTorchDispatch():
            return operation(*arguments, **keywords or {})


@pytest.mark.parametrize("cls", [Wrapper, TupleWrapper])
def test_a_tensor_that_wraps_others_is_saved_and_loaded(cls, tmp_path):
    registry, path = registry_of(Wrapper, TupleWrapper), tmp_path / "w.safetensors"
    value = cls(Wrapper(torch.rand(2, 3)), 0.5).requires_grad_()
    tp.save({"w": value, "tied": value}, path, registry=registry, dtype=torch.bfloat16)
    got = tp.load(path, registry=registry)
    assert got["w"] is got["tied"] and type(got["w"]) is cls
    assert (got["w"].shape, got["w"].requires_grad, got["w"].scale) == ((2, 3), True, 0.5)
    assert torch.equal(got["w"].inner.inner, value.inner.inner)


def test_a_wrapper_lives_on_the_device_of_its_data():
    assert carry(Wrapper(torch.ones(2, device="meta"))).is_meta


def test_a_tensor_that_intercepts_operations_keeps_its_own_data():
    got = carry(torch.Tensor._make_subclass(Intercepting, torch.arange(3.0)))
    assert type(got) is Intercepting and got.sum().item() == 3


@dataclasses.dataclass(slots=True)
class Slotted:
    a: object
    b: object = None


class Guarded:
    size = property(lambda self: 0, lambda self, size: CALLS.append(size))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: KINDS["dataclass"][0](n),
        lambda n: Slotted(n, [n]),
        lambda n: Row(str(n)),
        lambda n: Model(a=n),
        lambda n: Model(a=n) if n % 2 else Model(),
        lambda n: having(KINDS["dataclass"][0](n), more=n),
        lambda n: having(Graph(), **{"size" if n == 5 else "other": n}),
        lambda n: Open(1),
        lambda n: Reduced(n),
        lambda n: Tabled([n]),
        lambda n: having(Stateful(), a=n, b=[n]),
        lambda n: ValueError(n, "a"),
        lambda n: having(KeyError(n), site=n) if n == 3 else KeyError(n),
    ],
)
def test_runs_equal_their_values_one_by_one(make):
    values = [make(n) for n in range(12)]
    registry = registry_of(type(values[0]))
    assert_roundtrip(values, registry=registry)
    got = tp.decode(tp.encode(values, registry=registry), registry=registry)
    for sent, back in zip(values, got, strict=True):
        assert getattr(sent, "model_fields_set", None) == getattr(back, "model_fields_set", None)
    assert tp.encode(copy.deepcopy(values), registry=registry) == tp.encode(got, registry=registry)


def test_a_run_calls_no_setter_and_hides_no_method():
    sender, receiver = registry_of(Graph, name="a"), registry_of(Guarded, name="a")
    CALLS.clear()
    message = tp.encode([having(Graph(), size=n) for n in range(12)], registry=sender)
    assert vars(tp.decode(message, registry=receiver)[3]) == {"size": 3} and not CALLS
    values = [Guarded() for _ in range(12)]
    for value in values:
        vars(value)["size"] = list
    with pytest.raises(tp.DecodeError, match="hide a method"):
        tp.decode(tp.encode(values, registry=receiver), registry=sender)


class CalledWrapper(Wrapper):
    def __reduce_ex__(self, protocol):
        return CalledWrapper, (self.inner,)


def test_a_wrappers_own_reduction_counts():
    got = carry(CalledWrapper(torch.ones(2), scale="SECRET"))
    assert (got.inner.tolist(), got.scale) == ([1, 1], 1.0)


class RestoringError(Exception):
    def __setstate__(self, state):
        vars(self).update(state, restored=True)


def test_an_exceptions_hooks_count_and_its_plain_data_is_still_read():
    assert vars(carry(having(RestoringError(), a=1))) == {"a": 1, "restored": True}
    plain = having(type("PlainError", (Exception,), {})("failed"), unit="m", __notes__=["note"])
    got = carry_as(plain, CalledError)
    assert (got.args, vars(got)) == (plain.args, vars(plain))
    assert carry(got).__notes__ == ["note"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_a_group_is_read_with_or_without_a_reduction():
    base = builtins.ExceptionGroup
    reduce = {"__reduce__": lambda self: (type(self), (self.message, list(self.exceptions)))}
    cls = type("Failures", (base,), reduce)
    for sent in cls("all", [KeyError(1)]), type("Plain", (base,), {})("all", [KeyError(1)]):
        assert repr(carry_as(sent, cls)) == "Failures('all', [KeyError(1)])"


def test_a_time_zone_is_restored_from_its_state_and_never_from_a_file():
    zone = pytest.importorskip("dateutil.tz").gettz("Asia/Tokyo")
    registry = registry_of(type(zone), name="app.Zone")
    opening = type("Opening", (), {"__reduce__": lambda self: (type(self), ("a-file",))})
    with pytest.raises(tp.DecodeError, match="names a file"):
        tp.decode(
            tp.encode(opening(), registry=registry_of(opening, name="app.Zone")), registry=registry
        )
