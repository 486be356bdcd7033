"""What holds for each built-in codec: it has a sample and a shape, and its data is only data."""

import collections
import copy
import functools
import pathlib

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.arrays.backend import ArrayDecomposer
from tensorpost.arrays.leaves import Leaf
from tensorpost.codecs import FAMILIES
from tensorpost.codecs.torch_nested import Nested
from tests.codecs.forging import Forger, data_of
from tests.codecs.values import ORDINARY, need, samples_by_type, values_of

pytestmark = pytest.mark.filterwarnings("ignore")


def kin_of(cls):
    """One function makes the codecs of all classes that have the same kin."""
    pa, pd, pl = need("pyarrow"), need("pandas"), need("polars")
    bases = BaseException, pa.Array, pa.Scalar, pa.DataType, pd.offsets.BaseOffset, pl.DataType
    if cls.__module__ in ("ml_dtypes", "torch.return_types"):
        return cls.__module__
    if cls in (pathlib.PosixPath, pathlib.WindowsPath):  # a machine can make only one of them
        return pathlib.Path
    return next((base for base in (*bases, np.dtype) if issubclass(cls, base)), cls)


def test_every_built_in_type_has_a_sample_and_a_shape():
    sampled = {kin_of(type(value)) for value in samples_by_type().values()}
    decomposers = [decomposer for family in FAMILIES for decomposer in family.decomposers()]
    missing = {kin_of(decomposer.supported_type()) for decomposer in decomposers} - sampled
    assert missing == {Nested}, "add a value to ORDINARY in values.py"  # which is a tensor's data
    # An array backend has only leaves, and no data.
    assert [
        d.name for d in decomposers if d._shape is None and type(d) is not ArrayDecomposer
    ] == []


@pytest.mark.parametrize("group", ORDINARY)
def test_each_sample_comes_back_alone_and_in_a_run(group):
    for name, value in samples_by_type(group).items():
        message = tp.encode(value)
        run = [tp.decode(message) for _ in range(9)]
        again = tp.decode(tp.encode(run))
        assert {type(item) for item in again} == {type(value)}, name
        assert {tp.digest(item) for item in again} == {tp.digest(value)}, name


RAN = []
WATCHING = []
METHODS = """init call getattr getitem setitem iter len contains bool int float complex index str
repr bytes fspath array eq ne lt le gt ge hash add mul neg abs and copy deepcopy""".split()  # noqa: SIM905


def spy_of(base):
    """A class that notes each call that a codec makes on it."""

    def watched(name):
        def method(self, *arguments, **keywords):
            RAN.extend([name] * len(WATCHING))
            if hasattr(base, name) and name != "__call__":
                return (
                    None
                    if name == "__init__"
                    else getattr(base, name)(self, *arguments, **keywords)
                )
            raise AttributeError(name) if name == "__getattr__" else TypeError(name)

        return method

    names = [f"__{name}__" for name in METHODS] + ["keys", "items", "get", "tolist", "numpy"]
    if base is not object:  # pickle's protocol fills these by their own methods
        names.remove("__setitem__")
    if base in (np.ndarray, torch.Tensor):
        names.remove("__getattr__")
    return type(f"Spy_{base.__name__}", (base,), {name: watched(name) for name in names})


def planted_function(*arguments, **keywords):
    RAN.append("function")


@functools.cache
def planted():
    """A registry, and one node of each kind."""
    spies = {base: spy_of(base) for base in (object, dict, list, tuple, str, int, float, bytes)}
    array_spy, tensor_spy = spy_of(np.ndarray), spy_of(torch.Tensor)
    registry = tp.Registry()
    registry.register([*spies.values(), array_spy, tensor_spy, planted_function])
    instances = [cls() for cls in spies.values()]
    return registry, [
        *(None, True, -1, 1 << 70, 1.5, "text", b"raw", bytearray(1), [], (), {}, {1}, {1: 2}),
        *(
            range(1 << 40),
            np.ones(2),
            torch.ones(2),
            np.fromiter(instances, object, 1),
            tp.Buffer(1, lambda offset, n: b"x"),
        ),
        *(*instances, np.ones(2).view(array_spy), torch.ones(2).as_subclass(tensor_spy)),
        *([instances[0]], {"args": instances[0]}, spies[object], planted_function),
        *(collections.defaultdict(f) for f in (spies[object], instances[0], planted_function)),
    ]


def positions(data, path=()):
    """The path of each part of some data. Of a long list, the first two items stand for all."""
    yield path
    if type(data) is dict:
        for key in list(data)[: 12 if all(type(key) is str for key in data) else 1]:
            yield from positions(data[key], (*path, key))
    elif type(data) in (list, tuple):
        for index in range(len(data) if len(data) < 5 else 2):
            yield from positions(data[index], (*path, index))


def replaced(data, path, node):
    if not path:
        return node
    changed = list(data) if type(data) is tuple else copy.copy(data)
    changed[path[0]] = replaced(data[path[0]], path[1:], node)
    return type(data)(changed)


def plant_everywhere(value):
    """Return what ran, by the position and the type of the node that was planted."""
    (registry, nodes), (binding, data) = planted(), data_of(value)
    forger, found = Forger(binding, registry), {}
    for path in () if isinstance(data, Leaf) else positions(data):
        for node in nodes:
            try:
                message = forger.message([replaced(data, path, node)])
            except tp.EncodeError:  # a container's data has the format's own shape
                assert binding.container and path in ((), (0,))
                continue
            RAN.clear(), WATCHING.append(True)
            try:
                tp.decode(message, registry=registry)
            except tp.DecodeError:
                pass
            finally:
                WATCHING.clear()
            if RAN:
                found[binding.name, path, type(node).__name__] = set(RAN)
    return found


def other_forms():
    """Values whose data has another form than that of their type's sample."""
    pd, pa, sparse = need("pandas"), need("pyarrow"), need("scipy.sparse")
    tagged = sparse.csr_array(np.eye(2))
    tagged.note = 1
    return [
        torch.quantize_per_channel(torch.eye(2), torch.ones(2), torch.zeros(2), 0, torch.qint8),
        torch.eye(2).to_sparse_csr(),
        Nested(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
        *(np.array([(1, "a")], "i4,O"), np.dtype("i4,f8"), np.ma.array([None], fill_value=1)),
        *(np.ma.array([(1, 2.0)], "i4,f8"), np.ma.array(["a"], fill_value="b"), tagged),
        *(pd.Timestamp(0, tz="dateutil/Asia/Tokyo"), pd.Series([None]), pd.Index([None])),
        *(pd.offsets.CustomBusinessDay(holidays=["2024-01-02"]), pd.DateOffset(months=1)),
        *(pa.array(["a"]).dictionary_encode(), pa.array([[1]]), values_of("images")[-11]),
        *(memoryview(bytearray(2)), OSError(2, "gone", "a.txt")),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("group", [*ORDINARY, "other forms"])
def test_no_node_at_any_position_gets_its_code_run(group):
    values = other_forms() if group == "other forms" else samples_by_type(group).values()
    assert {key: ran for value in values for key, ran in plant_everywhere(value).items()} == {}


def test_the_planted_nodes_would_notice():
    class Careless(tp.Decomposer[collections.UserList]):
        def decompose(self, value):
            return value[0]

        def recompose(self, data):
            return data["args"]

    registry = planted()[0].copy()
    registry.register(Careless, name="Careless")
    message = tp.encode(collections.UserList([planted()[1][18]]), registry=registry)
    RAN.clear(), WATCHING.append(True)
    with pytest.raises(tp.DecodeError):
        tp.decode(message, registry=registry)
    WATCHING.clear()
    assert "__getitem__" in RAN
