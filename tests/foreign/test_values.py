"""What the libraries pickle comes back as their own unpickling gives it."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.codecs.codec import version_of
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
    found = through(value, protocol)
    try:
        assert_same(expected, found)
    except AssertionError:  # numpy's own unpickling changes byte orders
        assert_same(value, found)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("family", ["standard", "scipy", "pandas", "pyarrow", "batches"])
def test_the_libraries_values(through, family, protocol):
    for value in values_of(family):
        try:
            expected = pickle.loads(pickle.dumps(value, protocol))
        except Exception:  # pickle itself cannot carry it
            continue
        assert_alike(family, expected, through(value, protocol))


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
    assert not refused


def test_a_memory_format_under_whichever_module_pickle_found_it_in(through):
    assert through([torch.channels_last, torch.preserve_format]) == [
        torch.channels_last,
        torch.preserve_format,
    ]
    by_getattr = b"\x80\x02c__builtin__\ngetattr\ncapp\ntorch\nU\rchannels_last\x86R."
    assert tp.load(io.BytesIO(by_getattr)) is torch.channels_last
    with pytest.raises(tp.UnknownTypeError, match=r"torch\.load"):
        tp.load(io.BytesIO(by_getattr.replace(b"\rchannels_last", b"\x04load")))


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_records_with_objects_beside_any_other_field(through, protocol):
    kinds = "M8[ns],M8[s],M8[D],m8[s],c8,g,V2,O"
    flat = np.array([(5, 6, "NaT", 7, 1j, 0.5, b"ab", [1])], kinds)
    nested = np.array([(((1, 2), 0.5), "a")], [("n", [("v", "i4", 2), ("w", "f2")]), ("o", "O")])
    values = [flat, nested, flat[0], flat.view(np.recarray)[0]]
    values += [np.ma.array(np.ones(2, kind), mask=[(0, 1), (1, 0)]) for kind in ("f4,i4", "f4,O")]
    values += [np.ma.array(np.ones(2, "f4,O"), fill_value=(3, "x"))]
    for value in values:
        found = through(value, protocol)
        assert (type(found), repr(found)) == (type(value), repr(value))


@pytest.mark.parametrize("protocol", [2, 5])
def test_arrow_scalars_and_extension_types(through, protocol):
    pa, pd = need("pyarrow"), need("pandas")
    cells = decimal.Decimal("1.50"), dt.date(2020, 1, 2), b"a" * 5000, {"a": [dt.timedelta(1)]}
    spans = pd.DataFrame({"p": pd.period_range("2020", periods=2), "i": pd.interval_range(0, 2)})
    values = [*map(pa.scalar, cells), pa.scalar(1, pa.timestamp("ns", "Europe/Paris"))]
    values += [pa.scalar(None, pa.list_(pa.float32(), 768)), pa.table(spans)]
    values += [pa.array([b"a" * 16], pa.uuid()), pa.array(["{}"], pa.json_()), pa.decimal32(3, 1)]
    for value in values:
        found = through(value, protocol)
        assert type(found) is type(value) and found.equals(value)


class Asks:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def test_arrow_scalars_that_pyarrow_would_not_survive(through):
    pa = need("pyarrow")
    with pytest.raises(tp.LimitError):
        through(Asks(pa.scalar, ([None], pa.list_(pa.binary(2**31 - 1)))))
    with pytest.raises(tp.DecodeError, match="another scale"):
        through(Asks(pa.scalar, (decimal.Decimal("1e-999999999"), pa.decimal128(5, 1))))


@pytest.mark.parametrize("protocol", [2, 5])
def test_images_and_polars(through, protocol):
    def facts(image):
        return type(image), image.mode, image.size, image.info, image.getpalette(), image.tobytes()

    for image in values_of("images"):
        assert facts(through(image, protocol)) == facts(pickle.loads(pickle.dumps(image)))
    pl = need("polars")
    frames = [part for part in values_of("polars") if isinstance(part, pl.DataFrame | pl.Series)]
    for value in [*frames, pl.Int8, pl.Int8(), pl.Schema({"a": pl.String})]:
        assert_alike("polars", value, through(value, protocol))


def test_jagged_tensors_and_packed_sequences(through):
    for value in values_of("torch"):
        if getattr(value, "layout", None) is torch.jagged:
            assert_alike("torch", value, through(value, "torch"))
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2)])
    assert_alike("torch", packed, through(packed, 0))


def test_a_sparse_matrix_keeps_its_attributes(through):
    matrix = need("scipy.sparse").csr_matrix(np.eye(2))
    matrix.labels = ["a", "b"]
    assert through(matrix).labels == ["a", "b"]


def test_the_exceptions_of_libraries(through):
    errors = [json.JSONDecodeError("a", "bcd", 1), np.linalg.LinAlgError("singular")]
    errors += [np.exceptions.AxisError(3, 2, "sum"), np.exceptions.AxisError("no axis")]
    errors += [need("pandas").errors.ParserError("a"), need("pyarrow").ArrowInvalid("b")]
    assert [(type(e), str(e)) for e in through(errors)] == [(type(e), str(e)) for e in errors]


@pytest.mark.parametrize("value", ["a" * 100, 10**100])
def test_a_text_pickle_whose_first_line_is_long(through, value):
    assert through(value, 0) == value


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


class Outer:
    class Inner:
        pass

    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.doubled = 2 * size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.doubled // 2}


def test_what_old_protocols_spell_with_getattr(through, registry):
    with pytest.raises(tp.UnknownTypeError, match=r"cannot decode obj\[0\]: ") as caught:
        through([Outer(size=2), Outer.Inner()], "torch", registry=registry)
    registry.register(caught.value.missing)
    assert through(Outer(size=2), "torch", registry=registry).doubled == 4
    assert type(through(Outer.Inner(), 0, registry=registry)) is Outer.Inner


def test_the_presets_alone_open_objects_that_hold_their_methods(through, registry):
    stats, compose = need("scipy.stats"), need("sklearn.compose")
    registry.register([tp.preset(name) for name in ("scipy", "sklearn", "torch")])
    for law in stats.poisson(3), stats.rv_discrete(values=([1, 2], [0.2, 0.8])):
        assert through(law, registry=registry).entropy() == law.entropy()
    density = stats.gaussian_kde([1, 2, 4.0], "silverman")
    found = through(density, registry=registry)
    assert found(1.0) == density(1.0) and found.covariance_factor.__self__ is found
    schedule = torch.optim.swa_utils.SWALR(torch.optim.SGD([torch.ones(1)]), 0.1)
    assert through(schedule, "torch", registry=registry).anneal_func is schedule.anneal_func
    selector = compose.make_column_selector(dtype_include=np.number, dtype_exclude=object)
    assert vars(through(selector, registry=registry)) == vars(selector)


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
        is_recent = version_of(need("sklearn"), (1, 0)) >= (1, 10)
        cause = "takes exactly 4 positional" if is_recent else "incompatible dtype"
        with pytest.raises(tp.DecodeError, match=f"tree_.*{cause}"):
            tp.load(path, select="forest", registry=registry)


class LateError(StopIteration):
    pass


class BadTextError(UnicodeDecodeError):
    def __init__(self, name):
        Exception.__init__(self, name)


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (StopIteration(5), "value"),
        (LateError([5]), "value"),
        (SystemExit(3), "code"),
        (SyntaxError("bad", ("a.py", 1, 2, "x x")), "msg filename lineno offset text"),
        (ImportError("gone", name="a", path="a.py"), "msg name path"),
        (UnicodeDecodeError("ascii", b"\xff", 0, 1, "high"), "encoding object start end reason"),
        (BadTextError("name"), "args"),
        (FileNotFoundError(2, "gone", "a"), "errno strerror filename"),
    ],
    ids=lambda part: type(part).__name__,
)
def test_an_exception_keeps_its_fields(through, error, fields, protocol):
    registry = tp.Registry()
    registry.register([LateError, BadTextError])
    found = through(error, protocol, registry=registry)
    assert type(found) is type(error) and vars(found) == vars(error)
    for name in ["args", *fields.split()]:
        assert getattr(found, name) == getattr(error, name)


class Model:
    class Config:
        pass


@pytest.mark.parametrize("protocol", ["torch", 5])
def test_a_class_inside_another_as_a_value(through, protocol):
    registry = tp.Registry()
    registry.register(Model)
    with pytest.raises(tp.UnknownTypeError, match=r"Model\.Config"):
        through([Model.Config], protocol, registry=registry)
    registry.register(Model.Config)
    assert through([Model.Config], protocol, registry=registry) == [Model.Config]
