"""What was one object is one, and what were two are two. Values without identity count by value."""

import collections
import copy
import dataclasses
import datetime as dt
import decimal
import io
import itertools
import pickle
import random
import weakref

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same

EVENTS = []


def _getstate(self):
    return {name: item for name, item in vars(self).items() if name != "secret"}


def _setstate(self, state):
    EVENTS.append((type(self).__name__, sorted(state)))
    vars(self).update(state, restored=True)


def _reduce(self):
    items = iter(self) if isinstance(self, list) else None
    pairs = iter(self.items()) if isinstance(self, dict) else None
    return type(self), (), _getstate(self), items, pairs


def _new(cls, *arguments):
    value = cls.__mro__[-2].__new__(cls) if issubclass(cls, (list, dict)) else object.__new__(cls)
    value.made = arguments
    return value


HOOKS = {
    "__getstate__": _getstate,
    "__setstate__": _setstate,
    "__reduce__": _reduce,
    "__new__": _new,
    "__getnewargs__": lambda self: (7,),
}


def _classes():
    """A class for each base and each mix of hooks. They are globals, so that pickle finds them."""
    mixes = itertools.product((object, list, dict, "record"), *[(False, True)] * len(HOOKS))
    for number, (base, *has) in enumerate(mixes):
        hooks = dict(itertools.compress(HOOKS.items(), has))
        if "__getnewargs__" in hooks and "__new__" not in hooks:
            continue
        bases = () if base in (object, "record") else (base,)
        cls = type(f"Mixed{number}", bases, {**hooks, "__module__": __name__})
        if base == "record":
            cls.__annotations__, cls.a = {"a": object}, None
            cls = dataclasses.dataclass(cls, eq=False, repr=False)
        globals()[cls.__name__] = cls
        yield cls


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Weak(Plain):
    """Its state has a strong reference to an object that it holds only weakly."""

    def __getstate__(self):
        return {"parent": self.parent(), "items": self.parent().items}

    def __setstate__(self, state):
        vars(self).update(state)


CLASSES = list(_classes())
REGISTRY = tp.Registry()
REGISTRY.register([*CLASSES, Plain, Weak, torch.nn.Linear])
OPTIONS = {"registry": REGISTRY}


def trip(value, **options):
    return tp.decode(tp.encode(value, **OPTIONS, **options), **OPTIONS)


def graph(seed):
    rng = random.Random(seed)
    count = rng.choice([1, 1, 9])  # nine of a class are a run
    groups = [[cls() for _ in range(count)] for cls in rng.choices(CLASSES, k=rng.randint(1, 4))]
    objects = [item for group in groups for item in group]
    shared = [[], {}, {1}, bytearray(2), np.ones(2), torch.ones(2), dt.date(2020, 1, 1), (1, [])]
    acyclic = rng.random() < 0.5
    for position, item in enumerate(objects):
        others = [*shared, *(objects[:position] if acyclic else objects)]
        item.a, item.secret = rng.choice(others), position
        if isinstance(item, list):
            item.append(rng.choice(others))
        elif isinstance(item, dict):
            item["key"] = rng.choice(others)
    return [*groups, shared]


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_graphs_of_classes_with_any_hooks_come_back_as_from_pickle(first):
    for seed in range(first, first + 100):
        value = graph(seed)
        EVENTS.clear()
        expected, calls = pickle.loads(pickle.dumps(value)), sorted(EVENTS)
        EVENTS.clear()
        got = trip(value)
        assert sorted(EVENTS) == calls, seed
        assert _shape_of(got) == _shape_of(expected), seed


def _shape_of(root):
    """Each object in the order of meeting, with its type and the numbers of its parts."""
    numbers, pending, found = {id(root): 0}, collections.deque([root]), []
    while pending:
        value = pending.popleft()
        parts = sorted(getattr(value, "__dict__", {}).items())
        if isinstance(value, (list, tuple, dict)):
            parts += value.items() if isinstance(value, dict) else enumerate(value)
        row = []
        for name, part in parts:
            if type(part) is tuple:
                pending.append(part)
            elif not isinstance(part, (int, str, type(None))) and id(part) not in numbers:
                numbers[id(part)] = len(numbers)
                pending.append(part)
            row.append((name, numbers.get(id(part), len(part) if type(part) is tuple else part)))
        found.append((type(value), row))
    return found


def test_an_object_that_only_a_hook_reaches_again_is_still_one():
    value = [Plain(items=[1])]
    value.append(Weak(parent=weakref.ref(value[0])))
    parent, child = trip(value)
    assert child.parent is parent and child.items is parent.items


def test_a_plain_tree_has_copies():
    config, holder = {"lr": 1}, Plain()
    got = trip([config, config, holder, holder, *[config] * 40], shared=False)
    assert got[0] == got[1] == config and len(set(map(id, got))) == len(got)


def fresh(value):
    """An equal value that shares no string, number or tuple with itself."""
    if type(value) in (list, tuple, frozenset):
        return type(value)(map(fresh, value))
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("count", [2, 9, 100])
@pytest.mark.parametrize(
    "item",
    [
        "label",
        "long " * 100,
        "longer " * 1000,
        bytes(5000),
        10**30,
        0.5,
        1j,
        decimal.Decimal("1.0"),
        np.float32(2),
        (1, ("a", 2.0)),
        tuple(range(100)),
        (decimal.Decimal(1), np.float32(1), "a" * 300) * 30,
        frozenset(map(str, range(100))),
    ],
    ids=lambda item: type(item).__name__,
)
def test_equal_values_give_equal_bytes_however_they_are_interned(item, count):
    for value in ([item] * count, [item, None] * count, (item,) * count):
        message = tp.encode(value)
        assert tp.encode(fresh(value)) == message
        assert_same(value, tp.decode(message))


def test_large_values_that_only_look_equal_stay_apart():
    value = [(first, *range(100)) for first in (1, 1.0, True, 0.0, -0.0, [], [])] * 9
    value += ["a" * 3000 + letter + "a" * 6000 for letter in "xyx"]
    got = tp.decode(tp.encode(value))
    assert_same(value, got, shared=True)


def test_a_large_value_travels_once():
    text, table = "x" * 100_000, tuple(range(10_000))
    assert len(tp.encode([text, fresh(text), {"a": table}, fresh(table)])) < 125_000


def test_two_parameters_over_one_memory_stay_two():
    student, teacher = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    teacher.load_state_dict(student.state_dict(), assign=True)
    for lazy in (False, True):
        message = tp.encode([student, teacher, student.weight], **OPTIONS)
        first, second, weight = tp.fetch(tp.decode(message, lazy=lazy, **OPTIONS))
        assert first.weight is weight is not second.weight
        assert weight.data_ptr() == second.weight.data_ptr()


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"split": 2}, {"shared": False}])
@pytest.mark.parametrize("array", [np.ones((4, 2)), torch.ones(4, 2), np.ones((0, 2))], ids=str)
def test_one_array_is_one_and_two_over_one_memory_are_two(array, options):
    other = array[:]
    got = trip([array, other, array, other], **options)
    assert got[0] is got[2] is not got[1] is got[3]
    got[0][...] = 5
    assert (got[1] == 5).all()


def test_tied_tensors_are_two_keys():
    tensor = torch.ones(2)
    assert list(trip({tensor: 1, tensor.detach(): 2}).values()) == [1, 2]


def random_view(tensor, rng):
    for _ in range(rng.randrange(3)):
        axis = rng.randrange(tensor.ndim)
        start = rng.randrange(tensor.shape[axis])
        index = (slice(None),) * axis + (slice(start, None, rng.randint(1, 2)),)
        tensor = rng.choice([tensor[index], tensor.transpose(0, -1), tensor.reshape(-1)])
    return tensor.detach()


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("way", ["message", "frames", "reference", "compressed", "file"])
def test_views_share_memory_as_after_torch_save(way, tmp_path):
    provider = tp.MemoryProvider()

    def saved(value):
        tp.save(value, tmp_path / "v.safetensors")
        return tp.load(tmp_path / "v.safetensors")

    carry = {
        "message": trip,
        "frames": lambda value: tp.decode(tp.encode_frames(value)),
        "reference": lambda value: tp.decode(
            tp.encode(value, provider=provider, inline_limit=0), source=provider
        ),
        "compressed": lambda value: trip(value, compress=True),
        "file": saved,
    }[way]
    for seed in range(25):
        rng = random.Random(seed)
        parents = [torch.rand(3, 4, 5), torch.rand(6, 4).t(), torch.arange(30)[5:]]
        value = parents + [random_view(rng.choice(parents), rng) for _ in range(5)]
        rng.shuffle(value)
        expected, got = through_torch(value), carry(value)
        for ours, theirs in zip(got, expected, strict=True):
            ours += 1
            theirs += 1
            assert_same(expected, got)


def test_a_view_costs_a_message_no_bytes_and_counts_in_full_against_the_limits():
    table = np.arange(100_000.0).reshape(1000, 100)
    value = [table, table[::-1, 1:], table.T, table.view("u1"), table[3, 4:5]]
    message = tp.encode(value)
    got = tp.decode(message)
    assert len(message) < table.nbytes + 1000
    assert all(np.shares_memory(got[0], view) for view in got)
    assert_same(value, got)
    with pytest.raises(tp.LimitError, match="max_bytes"):
        tp.decode(message, limits=tp.Limits(max_bytes=3 * table.nbytes))


def test_a_view_of_records_is_kept_unless_it_reads_their_padding():
    table = np.ones(32, "u1").view(np.dtype("u1,f8", align=True))
    value = [table, table[1:], table["f1"], table.view("u1")[:4]]
    got = trip(value)
    assert_same(value, got)
    assert [np.shares_memory(got[0], view) for view in got[1:]] == [True, True, False]


def test_an_array_that_overlaps_itself_or_has_no_parent_is_an_ordinary_one():
    row, other = torch.arange(4.0), torch.arange(9.0)
    value = [row, row.expand(3, 4), row.unfold(0, 2, 1), other[:5], other[3:]]
    got = trip(value)
    assert_same(value, got)
    assert len({tensor.untyped_storage().data_ptr() for tensor in got}) == len(got)


@pytest.mark.parametrize("library", [np, torch])
def test_a_view_that_an_option_parts_from_its_parent_has_its_values(library):
    table = library.arange(12.0).reshape(4, 3)
    value = {"table": table, "column": table[:, 2]}
    message = tp.encode(value)
    assert_same(value["column"], tp.decode(message, select="column"))
    assert_same(value["column"], tp.decode(message, lazy=True)["column"].fetch())
    target = {name: library.zeros_like(array) for name, array in value.items()}
    tp.decode(message, into=target)
    assert_same(value, target)
    assert trip(value, dtype="float16")["column"].tolist() == [2, 5, 8, 11]
    assert tp.digest(value) == tp.digest({name: copy.deepcopy(a) for name, a in value.items()})


def test_a_tensors_attributes_travel_but_for_gradients_and_bookkeeping():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.no_decay, weight.scale, weight.itself = True, torch.ones(3), [weight]
    weight.main_grad, weight._dynamo_static_input_type = torch.ones(2), object()
    message = tp.encode({"a": weight, "b": weight})
    lazily = tp.fetch(tp.decode(message, lazy=True))
    for got in (tp.decode(message)["a"], tp.decode(message, select="b"), lazily["b"]):
        assert list(vars(got)) == ["no_decay", "scale", "itself"] and got.itself[0] is got
        assert_same(weight.scale, got.scale)


def test_into_and_digest_ignore_a_tensors_attributes():
    tensor, target = torch.ones(2), torch.zeros(2)
    tensor.scale, target.own = torch.ones(3), 1
    assert tp.decode(tp.encode(tensor), into=target) is target
    assert target.all() and vars(target) == {"own": 1}
    tensor.lock = object()
    assert tp.digest(tensor) == tp.digest(target)


@pytest.mark.parametrize(("name", "item"), [("hook", lambda: 0), ("sum", 1), ("__array__", 1)])
def test_an_attribute_that_cannot_travel_is_refused_with_a_way_out(name, item):
    tensor = torch.ones(2)
    vars(tensor)[name] = item
    with pytest.raises(tp.EncodeError, match=r'(?s)obj\["t"\].*\.detach\(\)'):
        tp.encode({"t": tensor})
    assert_same(tensor.detach(), tp.decode(tp.encode(tensor.detach())))


def test_options_reach_a_wrapper_whose_container_is_also_held_elsewhere():
    batch = collections.UserDict(w=torch.ones(3))
    value = {"batch": batch, "raw": batch.data}
    message = tp.encode(value)
    assert list(tp.decode(message, select="batch", rename=str.upper)) == ["W"]
    target = collections.UserDict(w=torch.zeros(3))
    tp.decode(message, select="batch", into=target)
    assert target["w"].tolist() == [1, 1, 1]
    got = trip(value, dtype=lambda name: torch.float16 if name == "batch.w" else None)
    assert got["batch"]["w"].dtype == torch.float16


def test_exceptions_that_share_their_notes_still_do():
    notes = ["at step 7"]
    errors = [ValueError(), KeyError()]
    for error in errors:
        error.__notes__ = notes
    first, second = trip(errors)
    assert first.__notes__ is second.__notes__ and first.__notes__ == notes
