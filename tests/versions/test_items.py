"""After `pull(into=)`, the target equals the version in more than its arrays."""

import collections
import dataclasses
import enum
import threading
import types

import numpy as np
import pytest
import torch

import tensorpost as tp

Pair = collections.namedtuple("Pair", "w step")


class Mode(enum.Enum):
    OLD, NEW = 1, 2


class Policy:
    def __init__(self, w, **attributes):
        self.w = w
        vars(self).update(attributes)


class Locked(Policy):
    def __getstate__(self):
        return {name: item for name, item in vars(self).items() if name != "lock"}


class Slotted:
    __slots__ = ("gone", "scale", "w")

    def __init__(self, **attributes):
        for name, item in attributes.items():
            setattr(self, name, item)


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: object
    step: int


@pytest.fixture
def pull(tmp_path, registry):
    registry.register([Pair, Mode, Policy, Locked, Slotted, Frozen])
    publisher = tp.Publisher(tmp_path, "t", registry=registry)
    subscriber = tp.Subscriber(tmp_path, "t", registry=registry)

    def pull(value, into):
        publisher.publish(value)
        subscriber.pull(into=into)
        assert tp.digest(into, registry=registry) == tp.digest(value, registry=registry)

    return pull


CASES = {
    "keys": (lambda w: {"stop": True, "w": w, "a": 1}, lambda w: {"a": 2, "w": w, "new": [3]}),
    "list": (lambda w: [w, 1, 2, 3], lambda w: [w, {"a": 1}]),
    "longer list": (lambda w: [w], lambda w: [w, b"x" * 5000, None]),
    "object": (lambda w: Policy(w, scale=1, gone=2), lambda w: Policy(w, scale=2, new=3)),
    "slots": (lambda w: Slotted(w=w, gone=1), lambda w: Slotted(w=w, scale=2)),
    "frozen": (lambda w: Frozen(w, 1), lambda w: Frozen(w, 2)),
    "namespace": (lambda w: types.SimpleNamespace(w=w, a=1), lambda w: types.SimpleNamespace(w=w)),
    "mapping": (
        lambda w: collections.OrderedDict(a=1, w=w),
        lambda w: collections.OrderedDict(w=w),
    ),
    "in a tuple": (lambda w: ({"w": w, "a": 1}, 5), lambda w: ({"w": w}, 5)),
    "kinds": (lambda w: {"w": w, "a": {"b": 1}, "s": {1}}, lambda w: {"w": w, "a": [1], "s": {2}}),
}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_target_follows_and_keeps_its_arrays(pull, name, is_nested):
    weight, (old, new) = np.zeros(3), CASES[name]
    own = old(weight)
    into = {"own": own} if is_nested else own
    for number in (1.0, 2.0):
        value = new(np.full(3, number))
        pull({"own": value} if is_nested else value, into)
        assert weight[0] == number
    assert not is_nested or name in ("frozen", "in a tuple") or into["own"] is own


def test_tuples_are_made_again_around_modules_and_templates(pull):
    model, inner = torch.nn.Linear(2, 2), {"w": np.zeros(2)}
    into = {"pair": (model, 1), "named": Pair(inner, 1), "frozen": Frozen(inner, 1)}
    shared = {"w": np.ones(2), "new": 1}
    value = {
        "pair": (torch.nn.Linear(2, 2), 2),
        "named": Pair(shared, 2),
        "frozen": Frozen(shared, 2),
    }
    pull(value, into)
    assert into["pair"][0] is model and into["named"].w is into["frozen"].w is inner


def test_what_others_may_share_is_replaced_and_never_changed(pull):
    config = Policy(None, size=1)
    into = {"w": np.zeros(2), "mode": Mode.OLD, "config": config, "cls": Policy}
    pull({"w": np.ones(2), "mode": Mode.NEW, "config": Policy(None, size=2), "cls": Locked}, into)
    assert (Mode.OLD.value, config.size, into["mode"]) == (1, 1, Mode.NEW)


def test_an_attribute_that_never_travels_stays(pull):
    into = Locked(np.zeros(2), lock=(lock := threading.Lock()), gone=1)
    pull(Locked(np.ones(2), lock=threading.Lock()), into)
    assert into.lock is lock


def test_sharing_follows_the_version(pull):
    one = [1]
    into = {"a": one, "b": one, "c": [3], "w": np.zeros(2), "v": np.zeros(2)}
    own, tied, two = into["v"], np.ones(2), [2]
    pull({"a": [5], "b": two, "c": two, "w": tied, "v": tied}, into)
    assert into["a"] is one and into["v"] is own


def test_a_deep_value_and_a_target_that_cannot_change(pull):
    into, value = [np.zeros(1), 1], [np.ones(1), 2]
    for _ in range(1500):
        into, value = [into], [value]
    pull(value, into)
    with pytest.raises(tp.DecodeError, match="tuple, which cannot be changed"):
        pull((np.ones(2), 2), (np.zeros(2), 1))


@pytest.mark.parametrize("item", [None, "text", [1, 2], {"a": 1}, bytes(5000)], ids=type)
def test_a_tied_name_becomes_a_plain_value_and_back(tmp_path, item):
    publisher, subscriber = tp.Publisher(tmp_path, "t"), tp.Subscriber(tmp_path, "t")
    sent, own = np.arange(9.0), np.zeros(9)
    target = {"embed": own, "head": own}
    publisher.publish({"embed": sent, "head": item})
    subscriber.pull(into=target)
    assert target["embed"] is own and own[8] == 8
    assert type(target["head"]) is type(item) and target["head"] == item
    publisher.publish({"embed": sent, "head": sent})
    target["head"] = own  # a new name, though its array needs no write
    subscriber.pull(into=target)
    assert target["head"] is own and subscriber.changed == ["head"]
