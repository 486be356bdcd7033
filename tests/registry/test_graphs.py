"""Random graphs come back with the identities that pickle gives them."""

import collections
import dataclasses
import pickle
import random

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_roundtrip, assert_same


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b")


class Stateful:
    def __getstate__(self):
        return [vars(self).copy()]

    def __setstate__(self, state):
        vars(self).update(state[0])


class Keyed:
    """Hashed by state, which it has from its creation on."""

    def __init__(self, key):
        self.key = key

    def __hash__(self):
        return hash(self.key)

    def __eq__(self, other):
        return type(other) is Keyed and self.key == other.key

    def __reduce__(self):
        return Keyed, (self.key,), vars(self)


@dataclasses.dataclass(eq=False)
class Record:
    a: object = None
    b: object = None


class Table(dict):
    pass


class Row(list):
    pass


class Pair(tuple):
    pass


Named = collections.namedtuple("Named", "a b")
OBJECTS = [Plain, Slotted, Stateful, Record]
CLASSES = [*OBJECTS, Keyed, Table, Row, Pair, Named]
REGISTRY = tp.Registry()
REGISTRY.register(CLASSES)


def is_hashable(value):
    try:
        hash(value)
    except TypeError:
        return False
    return True


def graph(seed):
    rng = random.Random(seed)
    mutable = [list, dict, set, collections.OrderedDict, collections.deque, Table, Row, *OBJECTS]
    nodes = [rng.choice(mutable)() for _ in range(rng.randint(1, 7))]
    nodes += [Keyed(n) for n in range(rng.randint(0, 2))] + [np.ones(2), seed]
    for _ in range(rng.randint(0, 4)):
        two = rng.choices(nodes, k=2)
        frozen = frozenset(filter(is_hashable, two[:1]))
        nodes.append(rng.choice([tuple(two), Pair(two), Named(*two), frozen]))
    keys = ["text", *filter(is_hashable, nodes)]
    for node in nodes * 2:
        item = rng.choice(nodes)
        if isinstance(node, dict):
            node[rng.choice(keys)] = item
        elif isinstance(node, set):
            node.add(rng.choice(keys))
        elif isinstance(node, (list, collections.deque)):
            node.append(item)
        elif isinstance(node, (*OBJECTS, Keyed)):
            setattr(node, rng.choice("ab"), item)
    rng.shuffle(nodes)
    return nodes


@pytest.mark.parametrize("batch", range(4))
def test_a_random_graph_has_the_identities_that_pickle_gives_it(batch):
    compared = 0
    for seed in range(batch * 100, batch * 100 + 100):
        value = graph(seed)
        try:
            expected = pickle.loads(pickle.dumps(value))
        except (AssertionError, RecursionError):  # pickle fails on some cycles through immutables
            continue
        got = tp.decode(tp.encode(value, shared=True, registry=REGISTRY), registry=REGISTRY)
        assert_same(expected, got, shared=True)
        compared += 1
    assert compared > 80


def test_an_object_keeps_the_identity_of_all_that_it_holds_without_being_asked():
    held, loose, holder = [1], [2], Plain()
    holder.held, holder.me = held, holder
    message = tp.encode([held, holder, holder, loose, loose], registry=REGISTRY)
    got = tp.decode(message, registry=REGISTRY)
    assert got[0] is got[1].held and got[1] is got[2] is got[1].me and got[3] is not got[4]


def test_a_cycle_comes_back_by_reference_and_in_frames():
    parent, child = Record(), Plain()
    parent.a, child.parent, child.weights = {child: parent}, parent, np.ones(5000)
    assert_roundtrip(parent, registry=REGISTRY, shared=True)
