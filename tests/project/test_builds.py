"""The compiled core does what its Python source does, leaks nothing, and cannot be crashed."""

import contextlib
import gc
import io
import os
import pickle
import shutil
import sys
import threading
import tracemalloc
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.buffers.cursor import COMPILED
from tensorpost.testing import values
from tests.project import build_outcomes
from tests.support.processes import ROOT, run, running

TRIPS = int(os.environ.get("TENSORPOST_TRIPS", 3000))


def test_the_version_says_which_build_this_is():
    said = run([sys.executable, "-m", "tensorpost", "--version"])
    assert said.startswith(tp.__version__) and ("not compiled" not in said) == COMPILED
    assert os.environ.get("TENSORPOST_COMPILE", str(int(COMPILED))) == str(int(COMPILED))


@pytest.fixture(scope="module")
def plain_build(tmp_path_factory):
    if not COMPILED:
        pytest.skip("this build is plain Python, so there is nothing to compare it with")
    folder = tmp_path_factory.mktemp("plain")
    ignored = shutil.ignore_patterns("*.so", "*.pyd")
    shutil.copytree(ROOT / "tensorpost", folder / "tensorpost", ignore=ignored)
    program = shutil.copy(build_outcomes.__file__, folder)
    with running([sys.executable, program], cwd=folder) as process:
        assert pickle.load(process.stdout) is False

        def ask(case):
            pickle.dump(case, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield ask


@settings(max_examples=3 * settings().max_examples)
@given(
    value=values(),
    wrapper=st.integers(0, len(build_outcomes.WRAPPERS) - 1),
    shared=st.booleans(),
    changes=st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), max_size=12),
)
def test_both_builds_give_the_same_bytes_values_and_errors(
    plain_build, value, wrapper, shared, changes
):
    file = io.BytesIO()  # pickle alone fails on some of torch's dtypes
    torch.save((value, wrapper, shared, changes), file, pickle_protocol=5)
    case = file.getvalue()
    assert build_outcomes.outcomes(case) == plain_build(case)


@dataclass
class Point:
    x: object


def test_round_trips_leave_memory_and_reference_counts_flat(registry):
    registry.register([Point, build_outcomes.Plain])
    parts = ["text" * 9, 10**30, 2.5, np.ones(3), torch.ones(2), np.float32(1), Point, b"\0" * 5000]
    good = {"a": parts, 2: (Point(parts[0]), {1, 2}, frozenset([(1,)]))}
    good[3] = [[Point(n), {n}, parts[0]] for n in range(70_000, 70_040)]  # a run of each kind
    graph = build_outcomes.Plain(parts)
    graph.itself = graph
    message = tp.encode(good, registry=registry)
    steps = [
        lambda: tp.decode(tp.encode(good, registry=registry), registry=registry),
        lambda: tp.decode(tp.encode(graph, registry=registry), registry=registry),
        lambda: tp.encode([parts[:5], {"bad": print}]),
        lambda: tp.decode(message),  # Point is not registered there
        lambda: tp.decode(message[:-1] + b"\1", registry=registry),
        *(
            partial(tp.decode, build_outcomes.altered(message, -at, 0xC1), registry=registry)
            for at in (1, 30, 60)
        ),
    ]

    def measure(trips):
        for trip in range(trips):
            with contextlib.suppress(tp.TensorpostError):
                steps[trip % len(steps)]()
        gc.collect()
        # Python's cache of attribute lookups keeps up to 4,096 names alive.
        (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
        watched = [*parts, good, graph, message, np.dtype("f8")]
        return sys.getallocatedblocks(), [sys.getrefcount(item) for item in watched]

    measure(400)
    blocks, counts = measure(400)
    later_blocks, later_counts = measure(TRIPS)
    assert later_counts == counts
    assert later_blocks - blocks < 200  # one block for each failure of one kind would be 375


def test_the_cursor_gives_back_its_buffer():
    rows = [["row" * 66] * 20, print]
    tracemalloc.start()
    try:
        for _ in range(200):
            tp.encode(rows[0])
            with pytest.raises(tp.EncodeError):
                tp.encode(rows)
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 200 * 4000 / 2
    finally:
        tracemalloc.stop()


class Meddler:
    """Its decomposer changes the container that is being encoded."""

    def __init__(self, change):
        self.change = change


class MeddlerDecomposer(tp.Decomposer[Meddler]):
    def decompose(self, value):
        value.change()
        gc.collect(0)

    def recompose(self, data):
        return None


def fresh(count):
    return [[f"item {n}" * 3] for n in range(count)]


CHANGES = {
    "list": (lambda m: [m, *fresh(50)], lambda c: c.extend(fresh(500))),
    "dict": (
        lambda m: {"m": m, **{f"k{n}": [n] for n in range(50)}},
        lambda c: c.update({f"new {n}": n for n in range(500)}),
    ),
    "pairs": (
        lambda m: {0: m, **{n: [n] for n in range(1, 50)}},
        lambda c: c.update(dict.fromkeys(range(500))),
    ),
}


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.parametrize("kind", CHANGES)
def test_a_container_that_changes_during_encode_is_an_error(registry, kind, grows, shared):
    registry.register(MeddlerDecomposer)
    make, grow = CHANGES[kind]
    container = make(Meddler(lambda: grow(container) if grows else container.clear()))
    with pytest.raises(tp.EncodeError, match="changing"):
        tp.encode(container, registry=registry, shared=shared)


def test_an_array_that_is_resized_during_encode_is_an_error(registry):
    registry.register(MeddlerDecomposer)
    array = np.ones(100)
    with pytest.raises(tp.EncodeError, match="resized"):
        tp.encode([array, Meddler(lambda: array.resize(3, refcheck=False))], registry=registry)


def test_another_thread_may_change_a_value_and_each_message_is_still_whole(registry):
    registry.register(MeddlerDecomposer)
    pause = Meddler(lambda: threading.Event().wait(1e-6))
    value, done = {"list": [pause], "dict": {"p": pause}, "set": {pause}}, threading.Event()

    def churn():
        while not done.is_set():
            value["list"][1:] = fresh(len(value["list"]) % 7)
            value["set"] ^= {1, "a", (2,)}
            if value["dict"].pop("k", None) is None:
                value["dict"]["k"] = fresh(3)
            done.wait(1e-5)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(300):
            try:
                message = tp.encode(value, registry=registry)
            except tp.EncodeError as error:
                assert "changing" in str(error)
            else:
                assert list(tp.decode(message, registry=registry)) == list(value)
    finally:
        done.set()
        thread.join()
