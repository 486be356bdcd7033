"""Values nest as deeply as pickle takes them, and no chain of them overflows the C stack."""

import collections
import sys

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.wire.limits import MAX_CHAIN, MAX_DEPTH
from tests.support.forge import anchor, forge, repeat, typed
from tests.support.processes import python


class Link:
    def __init__(self, rest):
        self.rest = rest


class Stateful(Link):
    def __getstate__(self):
        return [self.rest]

    def __setstate__(self, state):
        (self.rest,) = state


Named = collections.namedtuple("Named", "rest")
OPTIONS = {"registry": tp.Registry()}
OPTIONS["registry"].register([Link, Stateful, Named])
KINDS = {
    "list": (lambda rest: [rest], lambda value: value[0]),
    "tuple": (lambda rest: (rest,), lambda value: value[0]),
    "dict": (lambda rest: {0: rest}, lambda value: value[0]),
    "deque": (lambda rest: collections.deque([rest]), lambda value: value[0]),
    **{cls.__name__: (cls, lambda value: value.rest) for cls in (Link, Stateful, Named)},
}
LEVELS = 1100  # more than Python's recursion limit


def nested(kind, leaf, levels=LEVELS):
    for _ in range(levels):
        leaf = KINDS[kind][0](leaf)
    return leaf


def innermost(kind, value):
    for _ in range(LEVELS):
        value = KINDS[kind][1](value)
    return value


@pytest.mark.parametrize("kind", KINDS)
def test_a_deep_value_travels_every_way(kind, tmp_path):
    assert sys.getrecursionlimit() < LEVELS
    value, target = nested(kind, np.ones(2)), nested(kind, np.zeros(2))
    message = tp.encode(value, **OPTIONS)
    tp.save(value, tmp_path / "deep.safetensors", **OPTIONS)
    for got in (
        tp.decode(message, **OPTIONS),
        tp.fetch(tp.decode(message, lazy=True, **OPTIONS)),
        tp.decode(message, into=target, **OPTIONS),
        tp.load(tmp_path / "deep.safetensors", **OPTIONS),
        target,
    ):
        assert innermost(kind, got).all()
    assert tp.digest(target, **OPTIONS) == tp.digest(value, **OPTIONS)


def test_whatever_is_encoded_is_within_the_default_depth():
    value = nested("list", 1, MAX_DEPTH)
    assert len(tp.decode(tp.encode(value))) == 1
    with pytest.raises(tp.EncodeError, match="nests deeper than 10,000"):
        tp.encode([value])


def test_a_cycle_through_values_that_cannot_be_filled_later_is_refused_at_once():
    cells = np.empty(50_000, object)
    cells[-1] = slice(cells)
    with pytest.raises(tp.EncodeError, match="again; break the cycle"):
        tp.encode(cells)


def chain(link, length):
    links = [None]
    for _ in range(length):
        links.append(link(links[-1]))
    return links


@pytest.mark.parametrize("link", [lambda rest: collections.deque([rest]), slice])
def test_a_writer_refuses_the_chains_that_a_reader_would(link):
    got = tp.decode(tp.encode(chain(link, MAX_CHAIN)))
    assert len(got) == MAX_CHAIN + 1
    with pytest.raises(tp.EncodeError, match="hold each other in a chain"):
        tp.encode(chain(link, MAX_CHAIN + 1))


def test_a_chain_that_python_frees_in_steps_may_be_of_any_length():
    links = chain(lambda rest: Link(collections.deque([rest])), 2 * MAX_CHAIN)
    got = tp.decode(tp.encode(links, **OPTIONS), **OPTIONS)
    assert got[-1].rest[0] is got[-2]


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "link",
    [
        lambda n: anchor(2 * n, typed(0, [repeat(2 * n - 2)], None)),
        # The way to the link before leads through a repeat of one that was still open.
        lambda n: anchor(
            2 * n + 1,
            typed(0, [anchor(2 * n, typed(0, [repeat(2 * n + 1)], 1)), repeat(2 * n - 2)], 1),
        ),
    ],
)
def test_a_forged_chain_is_refused(link, lazy):
    tree = [anchor(0, []), *map(link, range(1, MAX_CHAIN + 2))]
    with pytest.raises(tp.LimitError, match="in a chain"):
        tp.decode(forge(tree, [["collections.deque", 1]], version=2), lazy=lazy)


def test_deep_values_need_little_stack():
    code = """
        import os, sys, threading, tensorpost as tp
        def work():
            value = None
            for _ in range(3000):
                value = [({"key": value},)]
            got = tp.decode(tp.encode(value))
            print(len(got), flush=True)
            if sys.version_info[:2] == (3, 13):  # it needs more stack to free any such value
                os._exit(0)
        tp.decode(tp.encode([1]))
        threading.stack_size(256 << 10)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """
    assert python(code, torch=False) == "1"
