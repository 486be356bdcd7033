import argparse
import dataclasses
import datetime as dt
import enum
from collections import Counter, OrderedDict

import msgpack
import numpy as np
import pytest
import torch
from nvflare.apis.dxo import DXO
from nvflare.apis.shareable import Shareable
from nvflare.apis.utils.decomposers.flare_decomposers import DXODecomposer
from nvflare.fuel.utils import fobs
from nvflare.fuel.utils.fobs.datum import Datum
from nvflare.fuel.utils.fobs.decomposer import DictDecomposer

import tensorpost as tp
from tensorpost.integrations.fobs import read_fobs
from tensorpost.integrations.nvflare import FobsAdapter, Parcel, ParcelDecomposer
from tensorpost.testing import assert_roundtrip, assert_same
from tests.support import samples
from tests.support.fobs_setup import register_nvflare_decomposers
from tests.support.processes import ROOT, python

OLD_BYTES = ROOT / "tests/golden/nvflare"  # from each release's fobs.dumps(max_value_size=1024)


class Money:
    def __init__(self, cents):
        self.cents = cents


class MoneyDecomposer(fobs.Decomposer):
    def supported_type(self):
        return Money

    def decompose(self, target, manager=None):
        return target.cents

    def recompose(self, data, manager=None):
        return Money(data)


class Phase(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class Config:
    lr: float


class History(list):
    pass


@pytest.fixture(autouse=True)
def _fobs():
    register_nvflare_decomposers(MoneyDecomposer, ParcelDecomposer)


def test_a_fobs_decomposer_works_unchanged(registry):
    for decomposer in (
        MoneyDecomposer,
        MoneyDecomposer(),
        DXODecomposer,
        DictDecomposer(Shareable),
    ):
        registry.register(FobsAdapter(decomposer))
    shareable = Shareable()
    shareable["dxo"] = DXO("WEIGHTS", {"w": np.arange(99_999)}, {"steps": 3})
    assert_roundtrip([Money(torch.ones(3)), shareable], registry=registry)


def test_every_kind_crosses_real_fobs_in_a_parcel():
    value = samples.all_values()
    assert_same(value, fobs.loads(fobs.dumps({"p": Parcel(value)}, max_value_size=1024))["p"].value)


def test_a_parcel_can_leave_its_arrays_with_a_provider(server, weights):
    options = {"encode_options": {"provider": server}, "decode_options": {"source": server.url}}
    register_nvflare_decomposers(ParcelDecomposer(**options))
    data = fobs.dumps(Parcel(weights))
    assert len(data) < 2000
    assert_same(weights, fobs.loads(data).value)


STORED = {
    "builtins": [None, 1.5, "é", b"x", (1, (2,)), {3}, {4: 5, (6,): 7}, dt.datetime(2020, 1, 2)],
    "state": OrderedDict(
        w=torch.arange(600.0).bfloat16(), step=torch.tensor(3), on=torch.ones(0, 2) > 0
    ),
    "numpy": [np.arange(600.0).reshape(20, 30).T, np.array(["a"]), np.float32(0.1), np.int64(4)],
    "long": ["t" * 5000, b"b" * 5000],
    "bags": [argparse.Namespace(a=1), Counter("aab")],
}


@pytest.mark.parametrize("max_value_size", [None, 1024])
def test_stored_bytes_are_read(max_value_size):
    value = [STORED, Phase.TRAIN, Config(0.1), Money(5), History([1])]
    data = fobs.dumps(value, max_value_size=max_value_size)
    got = read_fobs(data, types=[Phase, Config, MoneyDecomposer, History])
    assert_same(value, got)
    got[0]["state"]["w"].untyped_storage().resize_(9999)
    with pytest.raises(tp.UnknownTypeError, match=r"Phase.*types="):
        read_fobs(data)


@pytest.mark.parametrize("version", ["2.5.2", "2.6.2"])
def test_what_older_releases_of_nvflare_wrote_is_read(version):
    value = {
        "w": torch.arange(400.0),
        "a": np.arange(3),
        "pair": (1, np.float32(2)),
        "t": "t" * 1100,
    }
    assert_same(value, read_fobs((OLD_BYTES / f"{version}.fobs").read_bytes()))


def test_an_instance_from_nvflare_2_5_keeps_its_attributes():
    bag = {"__fobs_type__": "argparse.Namespace", "__fobs_data__": {"data": 1, "rate": 0.5}}
    assert read_fobs(section(msgpack.packb(bag))) == argparse.Namespace(data=1, rate=0.5)


def test_torchscript_is_refused_by_name():
    tensor = {"buffer": b"PK", "dtype": "torch.bfloat16"}
    data = section(msgpack.packb({"__fobs_type__": "torch.Tensor", "__fobs_data__": tensor}))
    with pytest.raises(tp.DecodeError, match="TorchScript"):
        read_fobs(data)
    with pytest.raises(ValueError, match="arrays must be"):
        read_fobs(fobs.dumps(1), arrays="pytorch")


def test_nvflares_own_containers_come_as_dicts():
    data = fobs.dumps(Shareable({"dxo": DXO("WEIGHTS", {"w": np.ones(2)})}))
    got = read_fobs(data, arrays="torch")["dxo"]
    assert_same({"kind": "WEIGHTS", "meta": {}, "data": {"w": torch.ones(2).double()}}, got)


def test_reading_needs_neither_nvflare_nor_torch_and_imports_no_name():
    code = """
        sys.modules["nvflare"] = None
        import tensorpost as tp
        from tensorpost.integrations.fobs import read_fobs
        stored, trap = tp.read(sys.stdin.buffer)
        print(read_fobs(stored, arrays="numpy")["state"]["w"].dtype)
        try:
            read_fobs(trap)
        except tp.UnknownTypeError:
            print("this" in sys.modules)
        for module in ("nvflare", "distributed"):
            try:
                __import__(f"tensorpost.integrations.{module}")
            except ImportError as error:
                print("pip install" in str(error))
    """
    trap = section(msgpack.packb({"__fobs_type__": "this.s", "__fobs_data__": {}}))
    assert python(code, input=tp.encode([fobs.dumps(STORED), trap]), torch=False).split() == [
        "bfloat16",
        "False",
        "True",
        "True",
    ]


def section(main):
    return b"\x64\x00" + len(main).to_bytes(8, "big") + main


def test_bad_bytes_raise_our_errors():
    data = fobs.dumps(STORED, max_value_size=1024)
    for size in range(0, len(data), 37):
        with pytest.raises(tp.CorruptError):
            read_fobs(data[:size])
    download = {"__fobs_type__": "torch.Tensor", "__fobs_data__": {"type": "ref", "data": "T0"}}
    for data in (section(msgpack.packb(download)), fobs.dumps([Datum.file_datum(__file__)])):
        with pytest.raises(tp.DecodeError, match="refer to a download or a file"):
            read_fobs(data)
