"""Backends that a user could write, and the contract that tests them."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.testing import assert_backend, assert_same
from tests.support.processes import ROOT, python


class Grid:
    def __init__(self, cells, frozen=False):
        self.cells, self.frozen, self.shape = cells, frozen, cells.shape


class GridBackend(tp.ArrayBackend[Grid]):
    name = "grid"

    def to_numpy(self, array):
        return array.cells

    def from_numpy(self, array, device):
        return Grid(array)

    def flags(self, array):
        return int(array.frozen)

    def with_flags(self, array, flags):
        return Grid(array.cells, True)


class CopyingBackend(GridBackend):
    writable = False

    def to_numpy(self, array):
        return array.cells.copy()


class FarBackend(GridBackend):
    """As for a GPU, whose memory numpy cannot view."""

    def __init__(self):
        self.moved, self.devices = [], []

    def to_numpy(self, array):
        self.moved.append(array.cells.nbytes)
        return array.cells.copy()

    def describe(self, array):
        return array.shape, array.cells.dtype

    def read(self, array, index):
        self.moved.append(array.cells[index].nbytes)
        return np.array(array.cells[index])

    def write(self, array, index, elements):
        self.moved.append(elements.nbytes)
        array.cells[index] = elements

    def empty(self, shape, dtype, device):
        self.devices.append(device)
        return Grid(np.empty(shape, dtype))


def variant(base=GridBackend, **members):
    return type("Variant", (base,), members)()


def registry_with(backend):
    registry = tp.Registry()
    registry.register(backend)
    return registry


def built_in(name):
    return pytest.importorskip(f"tensorpost.arrays.{name}_backend").BACKEND


@pytest.mark.parametrize(
    "backend", [GridBackend, CopyingBackend, FarBackend, variant(FarBackend, writable=False)]
)
def test_a_users_backend_keeps_the_contract(backend):
    assert_backend(backend)


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_the_built_in_backends_keep_it(name):
    assert_backend(built_in(name))


def refuse(*_):
    raise tp.DecodeError("it has no such dtype")


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        (variant(to_numpy=lambda _, a: a.cells.copy()), "set writable = False(.|\n)*gives a copy"),
        (variant(from_numpy=lambda _, a, d: Grid(a.real.astype("f4"))), "bits.*With float64"),
        (variant(from_numpy=lambda _, a, d: Grid(np.ascontiguousarray(a))), "the shape"),
        (variant(from_numpy=lambda _, a, d: a), "came in place of its array"),
        (variant(from_numpy=refuse), "holds no dtype"),
        (variant(FarBackend, write=lambda *_: None), "fills an array in place"),
    ],
)
def test_the_contract_names_what_a_backend_gets_wrong(backend, said):
    with pytest.raises(AssertionError, match=said):
        assert_backend(backend)


def test_a_backend_may_hold_few_dtypes():
    backend = variant(from_numpy=lambda _, a, d: Grid(a) if a.dtype == "f4" else refuse())
    assert_backend(backend)
    with pytest.raises(AssertionError, match="With int8"):
        assert_backend(backend, dtypes=["i1"])
    with pytest.raises(tp.DecodeError, match=r'obj\["n"\]: it has no such dtype'):
        tp.decode(tp.encode({"n": np.arange(2)}), arrays="grid", registry=registry_with(backend))


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        (variant(name="torch"), "a name of its own"),
        (variant(name=None), "a name of its own"),
        (variant(read=FarBackend.read), "must define describe and write and empty"),
        (type("Bare", (tp.ArrayBackend,), {}), "abstract methods"),
    ],
)
def test_an_incomplete_backend_is_refused_when_it_is_registered(backend, said):
    with pytest.raises(ValueError, match=said):
        registry_with(backend)


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        (variant(to_numpy=lambda _, a: a.cells.tolist()), "to_numpy must return"),
        (variant(flags=lambda *_: 4), "flags must be"),
        (variant(FarBackend, describe=lambda *_: ((2,), object)), "plain data"),
        (variant(FarBackend, read=lambda *_: np.ones(3)), "another shape"),
        (variant(FarBackend, read=lambda *_: 1 / 0), "ZeroDivisionError"),
        (variant(FarBackend, write=lambda *_: 1 / 0), "ZeroDivisionError"),
        (variant(FarBackend, empty=lambda *_: 1 / 0), "ZeroDivisionError"),
        (variant(FarBackend, empty=refuse), "no such dtype"),
    ],
)
def test_a_backends_fault_comes_out_as_one_of_our_errors(backend, said):
    registry = registry_with(backend)
    with pytest.raises(tp.TensorpostError, match=said):
        tp.decode(tp.encode([Grid(np.ones(2))], registry=registry), registry=registry)


def test_a_receiver_without_the_backend_is_told_both_ways_out(released):
    message = tp.encode({"g": Grid(np.ones(2))}, registry=registry_with(GridBackend))
    with pytest.raises(tp.DecodeError, match=r"""\["g"\].*'grid' is not registered.*"numpy\""""):
        tp.decode(message)
    with pytest.raises(ValueError, match="'grid' is not registered"):
        tp.decode(message, arrays="grid")
    assert_same(torch.ones(2).double(), tp.decode(message, arrays="torch")["g"])
    assert tp.inspect(message)["arrays"][0]["kind"] == "grid"
    code = "import sys, tensorpost as tp\ntry: tp.decode(sys.stdin.buffer.read())\nexcept tp.DecodeError as e: print(e)"
    assert "upgrade" in python(code, input=message, **released)


@pytest.mark.parametrize("backend", [GridBackend, CopyingBackend, FarBackend])
def test_its_arrays_go_wherever_numpys_do(backend, tmp_path):
    registry, cells = registry_with(backend), np.random.default_rng(0).random((300, 40), "f4")
    grid, options = Grid(cells, frozen=True), {"registry": registry}
    tp.save({"g": grid}, tmp_path, **options)
    for got in (tp.load(tmp_path, **options), tp.load(tmp_path, copy=False, **options)):
        assert got["g"].frozen and np.array_equal(got["g"].cells, cells)
    assert tp.decode(tp.encode(grid, dtype="f2", **options), **options).cells.dtype == "f2"
    assert np.allclose(
        tp.decode(tp.encode(grid, quantize=8, **options), **options).cells, cells, 0, 0.01
    )
    stream = io.BytesIO()
    tp.write(grid, stream, **options)
    assert torch.equal(
        tp.read(io.BytesIO(stream.getvalue()), into=torch.zeros(300, 40)), torch.tensor(cells)
    )
    encoder, held = tp.DeltaEncoder(**options), None
    for step in range(3):
        cells[step] = 0
        message = encoder.encode(grid)
        held = tp.decode(message, base=held, **options)
        assert np.array_equal(held.cells, cells) and (len(message) < 2000) == bool(step)


def test_a_backend_that_moves_pieces_never_has_a_whole_array_on_the_host():
    backend, cells = FarBackend(), np.random.default_rng(0).random((3000, 1000))
    options, target = {"registry": registry_with(backend)}, Grid(np.zeros((3000, 1000), "f4"))
    message = tp.encode(Grid(cells), **options)
    got = tp.decode(message, arrays="grid", device="far:1", **options)
    tp.decode(message, into=target, cast=True, **options)
    assert np.array_equal(got.cells, cells) and np.array_equal(target.cells, cells.astype("f4"))
    assert max(backend.moved) <= 4 << 20 and backend.devices == ["far:1"]


@given(st.data())
def test_pieces_reach_their_places_in_any_layout(data):
    shape = data.draw(st.lists(st.integers(1, 5), max_size=3))
    order = data.draw(st.permutations(range(len(shape))))
    old = np.arange(np.prod(shape), dtype="f4").reshape(shape).transpose(order)
    new, target, options = old.copy("K"), Grid(old.copy()), {"registry": registry_with(FarBackend)}
    new[(0,) * len(shape)] = -1
    sending = data.draw(st.sampled_from([{}, {"base": old}, {"split": 2}, {"compress": True}]))
    message = tp.encode(new, chunk_size=data.draw(st.integers(1, 50)), **sending)
    assert np.array_equal(tp.decode(message, base=target, arrays="grid", **options).cells, new)
    tp.decode(message, base=target, into=target, **options)
    assert np.array_equal(target.cells, new)


def test_a_subclass_is_taken_only_if_the_backend_says_so():
    fine = type("Fine", (Grid,), {})(np.ones(2))
    with pytest.raises(tp.EncodeError, match="Fine"):
        tp.encode(fine, registry=registry_with(GridBackend))
    message = tp.encode(fine, registry=registry_with(variant(subclasses=True)))
    assert tp.decode(message, arrays="numpy").sum() == 2


def test_a_decomposer_can_guard_its_arrays_as_a_built_in_one_does():
    class Sorted(tp.Decomposer[Grid]):
        exact, array_kind = True, "numpy"

        def decompose(self, value):
            return value.cells

        def recompose(self, data):
            return Grid(data)

    options, cells = {"registry": registry_with(Sorted)}, np.linspace(0, 1, 9999, dtype="f4")
    for lossy in ({"dtype": "f2"}, {"quantize": 8}):
        message = tp.encode([Grid(cells), cells + 1], **lossy, **options)
        kept, changed = tp.decode(message, arrays="numpy", **options)
        assert_same(cells, kept.cells)
        assert not np.array_equal(changed, cells + 1)
    with pytest.raises(tp.DecodeError, match=r"obj\[0\]: torch has no counterpart"):
        tp.decode(message, arrays="torch", **options)


def test_an_installed_package_offers_a_backend_and_a_message_imports_nothing_else(tmp_path):
    info = tmp_path / "grids-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: grids\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tensorpost.decomposers]\ngrids = grids:Backend\n")
    (tmp_path / "bystander.py").write_text("")
    (tmp_path / "grids.py").write_text(
        "import tensorpost as tp\n"
        "class Grid:\n"
        "    def __init__(self, cells): self.cells = cells\n"
        "class Backend(tp.ArrayBackend[Grid]):\n"
        "    name = 'grid'\n"
        "    def to_numpy(self, array): return array.cells\n"
        "    def from_numpy(self, array, device): return Grid(array)\n"
    )
    known, unknown = (
        tp.encode(Grid(np.ones(2)), registry=registry_with(variant(name=name))).hex()
        for name in ("grid", "bystander")
    )
    code = """
        import sys, numpy, tensorpost as tp
        sys.path.append(sys.argv[1])
        tp.decode(tp.encode({"a": numpy.ones(2)}))
        assert "grids" not in sys.modules
        grid = tp.decode(bytes.fromhex(sys.argv[2]))
        assert type(grid).__module__ == "grids" and tp.encode(grid).hex() == sys.argv[2]
        try:
            tp.decode(bytes.fromhex(sys.argv[3]))
        except tp.DecodeError:
            print("bystander" in sys.modules)
    """
    assert python(code, tmp_path, known, unknown) == "False"


def test_the_documented_backend_is_short():
    page = (ROOT / "docs/backends.md").read_text("utf-8")
    (example,) = [b for b in page.split("```")[1::2] if "def to_numpy" in b]
    assert "assert_backend(" in example and len(example.splitlines()) < 60
