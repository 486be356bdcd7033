"""`tensorpost diff`."""

import argparse
import datetime
import json
import pathlib
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given

import tensorpost as tp
from tensorpost.cli import diff as command
from tensorpost.cli.main import main
from tensorpost.testing import values
from tests.support.processes import python


def strict(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.fixture
def diff(tmp_path, capsys):
    def run(first, second):
        paths = [str(tmp_path / name) for name in "ab"]
        for value, path in zip((first, second), paths, strict=True):
            pathlib.Path(path).unlink(missing_ok=True)  # a Shard would not replace another
            tp.save(value, path)
        code = main(["diff", *paths, "--json"])
        result = json.loads(capsys.readouterr().out, parse_constant=strict)
        assert code == main(["diff", *paths]) == (not result["equal"])
        return {**result, "text": capsys.readouterr().out}

    return run


def test_missing_new_and_changed_keys_are_named(diff):
    w, same = torch.zeros(4, 5), torch.ones(3)
    moved = w.clone()
    moved[1, 2], moved[3, 0] = 0.25, -2
    result = diff(
        {"model": {"w": w, "same": same}, "ema": {"w": same, "n": [1, 2]}, "step": 1},
        {"step": 3, "model": {"same": same, "w": moved, "bias\n": w}},
    )
    assert (result["missing"], result["new"]) == (["ema.w", "ema.n"], ["model.bias\n"])
    found = [(c["key"], c["share"], c["largest_difference"]) for c in result["changed"]]
    assert found == [("model.w", 0.1, 2), ("step", None, 2)]
    assert result["text"].splitlines()[2:] == [
        "new: model.bias\\n",
        "changed: model.w: 2 of 20 elements (10 %), largest difference 2",
        "changed: step: 1 -> 3",
        "2 missing, 1 new, 2 changed",
    ]


@pytest.mark.parametrize(
    ("first", "second", "changed", "largest", "not_finite"),
    [
        (np.array([np.nan, 1, 2]), np.array([np.nan, np.nan, 5]), 2, 3, 1),
        (np.array([np.inf, 0.0]), np.array([1, -0.0]), 2, 0, 1),
        (np.array([-(2**63), 7]), np.array([2**63 - 1, 7]), 1, 2**64 - 1, 0),
        (np.array([2**60]), np.array([2**60 + 1]), 1, 1, 0),
        (np.array([0], "u1"), np.array([255], "u1"), 1, 255, 0),
        (np.array([True, False]), np.array([True, True]), 1, 1, 0),
        (np.array(3j), np.array(4 + 0j), 1, 5, 0),
        (np.array(["a", "b"]), np.array(["a", "c"]), 1, None, 0),
        (torch.tensor([1, 257.0]), torch.tensor([1, 257.0]).bfloat16(), 1, 1, 0),
        (torch.ones(2), torch.ones(2).half(), 0, None, 0),
        (torch.ones(2, 3), torch.ones(3, 2), None, None, 0),
        (torch.eye(2).to_sparse(), torch.eye(2), None, None, 0),
        (bytes(5000), bytes(4999) + b"\2", 1, 2, 0),
        ([1, 2.0, "a"], [1, 2.5, "b"], 2, 0.5, 0),
        ([1], [1, 2], None, None, 0),
        ([1], (1,), None, None, 0),
        (1, True, None, 0, 0),
        (0, 10**400, None, None, 1),
        ({}, [], None, None, 0),
    ],
)
def test_what_is_said_of_a_change(diff, first, second, changed, largest, not_finite):
    (change,) = diff({"x": first}, {"x": second})["changed"]
    found = [
        change[name] for name in ("key", "changed_elements", "largest_difference", "not_finite")
    ]
    assert found == ["x", changed, largest, not_finite]


def test_values_that_only_look_alike_differ(diff):
    assert diff({1: 0}, {"1": 0})["new"] == ['obj["1"]']
    for first, second in [
        ({"a": {}}, {}),
        ({1, 2}, {1, 3}),
        (datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)),
        ({torch.ones(1): 0}, {torch.zeros(1): 0}),
        (tp.Shard(np.ones(2), (4,), (0,)), tp.Shard(np.ones(2), (4,), (2,))),
    ]:
        assert not diff(first, second)["equal"] and diff(first, first)["equal"]


def test_a_cycle_ends(diff):
    first, second = [np.ones(1)], [np.zeros(1)]
    first.append(first)
    second.append(second)
    assert [change["key"] for change in diff(first, second)["changed"]] == ["0"]


@given(value=values())
def test_any_value_equals_itself_in_another_format(tmp_path_factory, value):
    folder = tmp_path_factory.mktemp("diff")
    tp.save(value, folder / "shards", max_shard_size=40)
    (folder / "a.tp").write_bytes(tp.encode(value, compress=True))
    paths = argparse.Namespace(first=folder / "shards", second=folder / "a.tp", json=True)
    assert command.run(paths) == 0


def test_the_way_in_which_weights_are_stored_does_not_count(tmp_path):
    w = torch.rand(6, 4)
    state = OrderedDict(a=torch.nn.Parameter(w.T), tied=w.T, view=w[1:3], whole=w)
    state._metadata = {"": {"version": 1}}
    tp.save(state, tmp_path / "ours")
    plain = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
    safetensors.torch.save_file(plain, tmp_path / "theirs")
    (tmp_path / "tiles").write_bytes(tp.encode({k: v.numpy() for k, v in plain.items()}, split=2))
    code = """
        import sys
        from tensorpost.cli.main import main
        sys.exit(sum(main(["diff", sys.argv[1], other]) for other in sys.argv[2:]))
    """
    paths = [tmp_path / name for name in ("ours", "theirs", "tiles")]
    assert python(code, *paths, torch=False).split() == ["equal", "equal"]


def test_memory_is_bounded_even_for_one_large_array(tmp_path, capsys):
    array = np.zeros((4000, 5000), "f4")
    tp.save(array, tmp_path / "a")
    array[::1000, -1] = 1, 2, 3, 4
    tp.save(array, tmp_path / "b")
    tracemalloc.start()
    code = main(["diff", str(tmp_path / "a"), str(tmp_path / "b")])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert code == 1 and peak < array.nbytes / 2
    assert "4 of 20,000,000 elements (2e-05 %), largest difference 4" in capsys.readouterr().out


def test_damage_is_an_error_and_no_difference(tmp_path, capsys):
    tp.save(np.ones(9), tmp_path / "a")
    (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes()[:-1] + b"x")
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert "does not match its digest" in capsys.readouterr().err
    assert main(["diff", str(tmp_path / "a"), str(tmp_path / "none")]) == 2
