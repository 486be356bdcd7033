"""Pickles that are built to call something, or to take memory or time, do neither."""

import copyreg
import gzip
import io
import pickle
import struct
import sys

import numpy as np
import pytest
import torch

import tensorpost as tp
from tests.support.processes import python

calls = []


def tripwire(*arguments):
    calls.append(arguments)


class Loud:
    """Its own pickles only set attributes, so a file must not make it do anything else."""

    def __init__(self, *arguments):
        calls.append(arguments)

    def __call__(self, *arguments):
        calls.append(arguments)

    def wipe(self, *arguments):
        calls.append(arguments)


sys.modules["tripwires"] = sys.modules[__name__]
FUNCTION, CLASS = b"ctripwires\ntripwire\n", b"ctripwires\nLoud\n"
INSTANCE = CLASS + b")\x81"
PROGRAMS = {
    "REDUCE": FUNCTION + b")R",
    "REDUCE of a class": CLASS + b"K\x01\x85R",
    "REDUCE of an instance": INSTANCE + b")R",
    "STACK_GLOBAL": b"\x8c\x09tripwires\x8c\x08tripwire\x93)R",
    "INST": b"(K\x01itripwires\ntripwire\n",
    "INST of a class": b"(K\x01itripwires\nLoud\n",
    "OBJ": b"(" + FUNCTION + b"K\x01o",
    "NEWOBJ": FUNCTION + b")\x81",
    "NEWOBJ_EX": FUNCTION + b")}\x92",
    "EXT1": b"\x82\xf0)R",
    "EXT4": b"\x84\xf0\0\0\0)R",
    "a method": b"cbuiltins\ngetattr\n" + INSTANCE + b"\x8c\x04wipe\x86R)R",
    "a dotted name": b"\x8c\x09tripwires\x8c\x09Loud.wipe\x93N\x85R",
    "BUILD twice": INSTANCE + b"}\x8c\x0c__setstate__" + FUNCTION + b"sbK\x01b",
    "BUILD on a class": CLASS + b"}\x8c\x04wipe" + FUNCTION + b"sb",
    "APPEND": INSTANCE + b"}\x8c\x06append" + FUNCTION + b"sbK\x01a",
    "SETITEM": INSTANCE + b"}\x8c\x0b__setitem__" + FUNCTION + b"sbK\x01K\x02s",
    "ADDITEMS": INSTANCE + b"}\x8c\x03add" + FUNCTION + b"sb(K\x01\x90",
    "BINPERSID": FUNCTION + b"Q",
    "copyreg": b"ccopyreg\n_reconstructor\n" + CLASS + FUNCTION + b"K\x01\x87R",
    "torch's rebuilder": b"ctorch._tensor\n_rebuild_from_type_v2\n(" + FUNCTION + b"N)NtR",
    "torch's storage": b"ctorch.storage\n_load_from_bytes\nC\x1a" + FUNCTION + b")R.\0\0\0\x85R",
    "numpy's": b"cnumpy.core.multiarray\n_reconstruct\n" + FUNCTION + b"K\0\x85C\x01b\x87R",
    "pandas'": b"cpandas.core.indexes.base\n_new_Index\n" + FUNCTION + b"}\x86R",
    "eval": b"cbuiltins\neval\n\x8c\x22__import__('tripwires').tripwire()\x85R",
}


@pytest.mark.parametrize("is_registered", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_opcode_calls_anything(name, is_registered, registry, monkeypatch):
    monkeypatch.setitem(copyreg._extension_cache, 0xF0, tripwire)
    if is_registered:
        registry.register(Loud, name="tripwires.Loud")
        registry.register(tripwire, name="tripwires.tripwire")
    with pytest.raises(tp.DecodeError):
        tp.load(io.BytesIO(b"\x80\x04" + PROGRAMS[name] + b"."), registry=registry)
    assert calls == []


def test_nothing_that_a_file_names_is_imported():
    with pytest.raises(tp.UnknownTypeError) as caught:
        tp.load(io.BytesIO(b"\x80\x02(csched\nEvent\ncnot_installed\nNet\nt."))
    assert list(caught.value.missing) == ["sched.Event", "not_installed.Net"]
    assert "sched" not in sys.modules


def test_what_is_missing_cannot_be_registered_into_a_way_to_the_system(registry, tmp_path):
    program = b"cos\nmkdir\nV" + str(tmp_path / "made").encode() + b"\n\x85R."
    with pytest.raises(tp.UnknownTypeError) as caught:
        tp.load(io.BytesIO(program), registry=registry)
    with pytest.raises(tp.TensorpostError):
        registry.register(caught.value.missing)
        tp.load(io.BytesIO(program), registry=registry)
    assert not (tmp_path / "made").exists()


def test_a_tensor_cannot_reach_outside_its_storage():
    data = io.BytesIO()
    torch.save(torch.arange(7.0), data, _use_new_zipfile_serialization=False)
    assert data.getvalue().count(b"QK\0K\x07\x85") == 1
    with pytest.raises(tp.DecodeError, match="outside its storage"):
        tp.load(io.BytesIO(data.getvalue().replace(b"QK\0K\x07\x85", b"QK\x01K\x07\x85")))


def test_bytes_cannot_pass_for_the_addresses_of_objects():
    forged = pickle.dumps(np.ones(2, "i8"), 3).replace(b"i8", b"O8")
    with pytest.raises(tp.DecodeError, match="cannot be read"):
        tp.load(io.BytesIO(forged))


DOUBLING = b"K\x01" + b"2\x86" * 60
MANY = b"](" + b"K\x01" * 100_000 + b"eq\0"
COLLIDING = b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"Ns" for n in range(1, 30_000))
BOMBS = {
    "a large memo index": b"Nr\xff\xff\xff\x7f",
    "long bytes": b"\x8e" + struct.pack("<Q", 1 << 39) + b"x",
    "a long bytearray": b"\x96" + struct.pack("<Q", 1 << 39) + b"x",
    "long text": b"\x8d" + struct.pack("<Q", 1 << 39) + b"x",
    "a key that doubles": b"}" + DOUBLING + b"Ns",
    "a member that doubles": b"(" + DOUBLING + b"\x91",
    "a deep key": b"})" + b"\x85" * 200_000 + b"Ns",
    "deep lists": b"]" * 100_000 + b"a" * 99_999,
    "keys with one hash": b"}" + COLLIDING,
    "copies of one list": MANY + b"(cbuiltins\nlist\nq\x01" + b"h\x01h\0\x85R" * 30_000 + b"t",
    "a vast bytearray": b"cbuiltins\nbytearray\n\x8a\x05\0\0\0\0\x40\x85R",
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
def test_forged_sizes_end_quickly_in_little_memory(tmp_path):
    for name, program in BOMBS.items():
        (tmp_path / name).write_bytes(b"\x80\x05" + program + b".")
    (tmp_path / "opcodes in gzip").write_bytes(
        gzip.compress(b"\x80\x05" + (b"C\xff" + bytes(255)) * 400_000)
    )
    opened = python(
        """
        import pathlib, resource, sys, tensorpost as tp
        resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                tp.load(path)
                print(path.name)
            except tp.DecodeError:
                pass
        peak = open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]
        assert int(peak) < 400_000
        """,
        tmp_path,
        torch=False,
    )
    assert opened == "a large memo index"


def test_a_legacy_file_that_leaves_a_storage_out_is_damaged():
    torch.save(
        torch.zeros(1).untyped_storage(),
        saved := io.BytesIO(),
        _use_new_zipfile_serialization=False,
    )
    data = saved.getvalue()
    without_keys = data[: data.rindex(b"\x80\x02]")] + pickle.dumps([], 2)
    with pytest.raises(tp.CorruptError, match="storages do not match"):
        tp.load(io.BytesIO(without_keys))
