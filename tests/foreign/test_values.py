"""What the libraries pickle comes back as their own unpickling gives it."""

import collections
import dataclasses
import enum
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.testing import assert_same, values
from tests.codecs.values import assert_alike, need, values_of
from tests.foreign import old_releases
from tests.support import samples

pytestmark = pytest.mark.filterwarnings("ignore")
OLD = sorted((Path(__file__).parents[1] / "golden/pickles").iterdir())


@pytest.fixture(scope="module")
def through(tmp_path_factory):
    path = tmp_path_factory.mktemp("pickles") / "value"

    def load(value, protocol=5, **options):
        if protocol == "torch":
            torch.save(value, path)
        else:
            path.write_bytes(pickle.dumps(value, protocol))
        return tp.load(path, **options)

    return load


@given(values(), st.sampled_from([0, 1, 2, 3, 4, 5, "torch"]))
def test_any_built_in_value_in_any_protocol(through, value, protocol):
    try:
        expected = pickle.loads(pickle.dumps(value, 2 if protocol == "torch" else protocol))
    except Exception:  # pickle itself cannot carry it
        return
    assert_same(expected, through(value, protocol))


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("family", ["standard", "scipy", "pandas", "pyarrow"])
def test_the_libraries_values(through, family, protocol):
    refused = set()
    for value in values_of(family):
        try:
            expected = pickle.loads(pickle.dumps(value, protocol))
        except Exception:  # pickle itself cannot carry it
            continue
        try:
            assert_alike(family, expected, through(value, protocol))
        except tp.DecodeError:
            refused.add(type(value).__name__)
    # pyarrow pickles a scalar as any Python value, which it would then convert.
    assert {name for name in refused if not name.endswith("Scalar")} == set()


@pytest.mark.parametrize("protocol", [2, 5, "torch"])
def test_the_standard_library_numpy_and_torch(through, protocol):
    refused = set()
    for kind in samples.all_values().values():
        for value in kind if type(kind) is list else [kind]:
            try:
                expected = pickle.loads(pickle.dumps(value, 2 if protocol == "torch" else protocol))
                assert_same(expected, tp.decode(tp.encode(expected)))
                torch.save(value, io.BytesIO())
            except Exception:  # pickle cannot carry it, or it is of a class of the tests
                continue
            try:
                found = through(value, protocol)
            except tp.DecodeError as error:
                refused.add(str(error).partition("read: ")[2].partition(";")[0] or str(error))
                continue
            try:
                assert_same(expected, found)
            except AssertionError:  # numpy's own unpickling changes byte orders and fill values
                assert_same(value, found)
    assert refused <= {"it is a record that holds objects"}


def test_sharing_cycles_and_depth(through):
    config, ring, deep = {"rate": 0.1}, [], []
    ring.append((ring, config, config, array := np.ones(2), array, np.ones(2)))
    for _ in range(250):
        deep = [deep] if _ < 10 else (deep,)
    found, found_deep = through([ring, deep])
    ((inner, first, second, a, b, c),) = found
    assert inner is found and first is second and a is b and not np.shares_memory(a, c)
    assert found_deep == deep


def test_the_budget_grows_with_an_honest_pickle(through):
    rows = [{"id": n, "name": "row", "loss": None} for n in range(30_000)]
    assert through(rows) == rows


def test_a_text_pickle_with_the_line_ends_of_windows():
    value = {"a": [1, 2.5, "x"], "b": collections.OrderedDict(c=None)}
    assert tp.load(io.BytesIO(pickle.dumps(value, 0).replace(b"\n", b"\r\n"))) == value


def test_views_of_one_storage(through):
    grid = torch.arange(24.0).reshape(4, 6)
    found = through([grid, grid[1], grid[:, 2], grid.detach(), grid.t()], "torch")
    assert found[0] is not found[3]
    found[0].add_(1)
    assert_same([grid + 1, grid[1] + 1, grid + 1], [found[0], found[1], found[3]])
    assert torch.equal(found[2], grid[:, 2] + 1) and torch.equal(found[4], grid.t() + 1)


@pytest.mark.parametrize("protocol", ["torch", 4])
def test_views_with_no_parent_and_tensors_of_every_layout(through, protocol):
    wide, waves = torch.rand(600, 40_000 // 8), torch.rand(3, dtype=torch.complex64)
    flagged = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    flagged._no_weight_decay = True
    tensors = [
        *(wide[:, 7], wide[::2, ::3], wide[5].expand(3, -1), wide[:0], waves.conj()),
        *(waves.clone().conj().imag, torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()),
        *(torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8), flagged),
        *(torch.ones(2, device="meta"), torch.ones(2, requires_grad=True)),
    ]
    found = through(tensors, protocol)
    assert_same(tp.decode(tp.encode(tensors)), found)
    assert found[-3]._no_weight_decay


def test_random_generators_go_on_where_they_were(through):
    generators = [np.random.RandomState(1), np.random.default_rng(2)]
    generators += [np.random.Generator(np.random.Philox(3))]
    for generator in generators:
        generator.standard_normal()
    assert [g.standard_normal() for g in through(generators)] == [
        g.standard_normal() for g in generators
    ]


class Stage(enum.Enum):
    FIT = 1


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


Pair = collections.namedtuple("Pair", "left right")


class Options(dict):
    pass


class Node:
    def __init__(self):
        self.me, self.weights = self, np.arange(3)


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_other_classes_open_once_they_are_registered(through, registry, protocol):
    value = [Stage.FIT, Point(1), Pair(1, 2), Options(a=1), np.ones(2).view(Tagged), Node()]
    with pytest.raises(tp.UnknownTypeError) as caught:
        through(value, protocol, registry=registry)
    assert len(caught.value.missing) == len(value)
    registry.register([Stage, Point, Pair, Options, Tagged, Node])
    *found, node = through(value, protocol, registry=registry)
    assert_same(value[:-1], found)
    assert type(node) is Node and node.me is node


def test_a_missing_class_names_its_preset(through, registry):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    with pytest.raises(tp.UnknownTypeError, match=r"preset\(.torch.\)"):
        through(model, "torch", registry=registry)
    registry.register(tp.preset("torch"))
    assert torch.equal(
        through(model, "torch", registry=registry)(torch.ones(2)), model(torch.ones(2))
    )


@pytest.mark.parametrize("path", [p for p in OLD if "sklearn" not in p.name], ids=lambda p: p.name)
def test_files_of_older_releases(path):
    library = path.name.partition("-")[0]
    need(library)
    expected, found = getattr(old_releases, f"{library}_values")(), tp.load(path)
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        if library in ("pandas", "scipy"):
            assert_equal = {"pandas": _assert_pandas, "scipy": _assert_sparse}[library]
            assert_equal(value, found[name])
        else:
            assert_same(tp.decode(tp.encode(value)), found[name])


def _assert_pandas(expected, found):
    if hasattr(expected, "columns"):
        need("pandas").testing.assert_frame_equal(expected, found, check_index_type="equiv")
    elif hasattr(expected, "index"):
        need("pandas").testing.assert_series_equal(expected, found)
    else:
        assert expected == found


def _assert_sparse(expected, found):
    assert type(found) is type(expected) and np.array_equal(expected.toarray(), found.toarray())


@pytest.mark.parametrize("path", [p for p in OLD if "sklearn" in p.name], ids=lambda p: p.name)
def test_models_of_older_scikit_learn_open_or_say_why_not(path, registry):
    need("sklearn")
    registry.register(tp.preset("sklearn"))
    expected, features = old_releases.sklearn_values(), np.random.RandomState(1).rand(5, 3)
    pipeline = tp.load(path, select="pipeline", registry=registry)
    assert np.allclose(pipeline.predict(features), expected["pipeline"].predict(features))
    if "1.1.3" in path.name:  # its trees have another layout, which scikit-learn refuses too
        with pytest.raises(tp.DecodeError, match=r"tree_.*incompatible dtype"):
            tp.load(path, select="forest", registry=registry)
