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


def send(value, **options):
    return tp.encode(value, registry=REGISTRY, **options)


def receive(message, **options):
    return tp.decode(message, registry=REGISTRY, **options)


def lazily(value):
    provider = tp.MemoryProvider()
    return receive(send(value, provider=provider, inline_limit=0), source=provider, lazy=True)


def into_a_copy(value, _):
    target = pickle.loads(pickle.dumps(value))
    (array,) = (node for node in target if type(node) is np.ndarray)
    array[:] = 0
    got = receive(send(value), into=target)
    assert array.all() and any(node is array for node in got)
    return got


def through_a_file(value, folder):
    tp.save(value, folder / "graph.safetensors", registry=REGISTRY)
    return tp.load(folder / "graph.safetensors", registry=REGISTRY)


def half_pickled(value, _):
    options = {"registry": tp.Registry(), "allow_pickle": True}
    options["registry"].register(CLASSES[::2])
    return tp.decode(tp.encode(value, **options), **options)


WAYS = {
    "attached": lambda value, _: receive(send(value)),
    "lazy": lambda value, _: tp.fetch(lazily(value)),
    "passed on": lambda value, _: receive(send(lazily(value))),
    "delta": lambda value, _: receive(send(value, base=value), base=value),
    "into": into_a_copy,
    "file": through_a_file,
    "half pickled": half_pickled,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_random_graph_has_the_identities_that_pickle_gives_it(way, tmp_path):
    compared, seeds = 0, range(400 if way == "attached" else 60)
    for seed in seeds:
        value = graph(seed)
        try:
            expected = pickle.loads(pickle.dumps(value))
        except (AssertionError, RecursionError):  # pickle fails on some cycles through immutables
            continue
        assert_same(expected, WAYS[way](value, tmp_path), shared=True)
        compared += 1
    assert compared > 0.8 * len(seeds)


def test_a_cycle_comes_back_by_reference_and_in_frames():
    parent, child = Record(), Plain()
    parent.a, child.parent, child.weights = {child: parent}, parent, np.ones(5000)
    assert_roundtrip(parent, registry=REGISTRY, shared=True)
