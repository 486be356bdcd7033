"""Each kind of file that holds a pickle, whole and damaged, under the options of `load`."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tracemalloc
import zipfile

import fsspec
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.codecs.values import need
from tests.support.forge import flip
from tests.support.frameworks import only_in_ci

pytestmark = pytest.mark.filterwarnings("ignore")
ARRAYS = {"w": np.arange(60_000.0).reshape(200, 300).T, "names": np.array(["a", None]), "step": 3}


class Unknown:
    pass


class Bundle(dict):
    pass


def model():
    return torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200))


def torch_file(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def rezipped(data):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", 8) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return file.getvalue()


def joblib_file(value, compress):
    need("joblib").dump(value, file := io.BytesIO(), compress)
    return file.getvalue()


WRITERS = {
    **{f"protocol {n}": lambda value, n=n: pickle.dumps(value, n) for n in range(6)},
    **{m.__name__: lambda v, m=m: m.compress(pickle.dumps(v)) for m in (gzip, bz2, lzma)},
    **{
        f"joblib {c}": lambda v, c=c: joblib_file(v, c) for c in (0, 3, "gzip", "bz2", "lzma", "xz")
    },
    "torch": torch_file,
    "legacy torch": lambda value: torch_file(value, _use_new_zipfile_serialization=False),
    "torch, zipped again": lambda value: rezipped(torch_file(value)),
    "torch, gzipped": lambda value: gzip.compress(torch_file(value), 1),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_it_is_told_by_content_and_refused_when_cut_off(kind, tmp_path):
    value = {"w": ARRAYS["w"][:30, :40].copy("F"), "names": ARRAYS["names"], "t": torch.rand(1500)}
    data, path = WRITERS[kind](value), tmp_path / "named.safetensors"
    path.write_bytes(data)
    assert_same(value, tp.load(path))
    assert_same(value, tp.fetch(tp.load(path, lazy=True)))
    assert_same(value, tp.load(io.BytesIO(data)))
    for length in (70, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(tp.CorruptError, match="truncated"):
            tp.load(path)


def test_select_takes_the_weights_out_from_among_unknown_and_unreadable_parts(tmp_path):
    trained, fresh, path = model(), model().bfloat16(), tmp_path / "epoch3.ckpt"
    odd = np.dtype("f4", metadata={"unit": "m"})
    torch.save(Bundle(state_dict=trained.state_dict(), hooks=Unknown(), odd=odd), path)
    with pytest.raises(tp.DecodeError, match=r'obj\["odd"\].*metadata'):
        tp.load(path)
    with pytest.raises(tp.UnknownTypeError, match="Unknown"):
        tp.load(path, select="hooks")
    tp.load(path, select="state_dict", into=fresh, cast=True)
    assert_same(trained.bfloat16().state_dict(), fresh.state_dict())


@pytest.mark.parametrize("write", [torch.save, lambda v, p: p.write_bytes(pickle.dumps(v))])
def test_arrays_stay_in_the_file_until_they_are_wanted(write, tmp_path):
    state = {"large": torch.rand(8 << 20), "small": torch.rand(9)}
    write(state, tmp_path / "file")
    tp.load(tmp_path / "file", select="small")
    target = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    tracemalloc.start()
    try:
        tp.load(tmp_path / "file", into=target)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    assert_same(state, target)


def test_a_zips_crcs_are_checked_wherever_a_whole_record_is_read(tmp_path):
    state, path = (
        {"a": torch.rand(1 << 20), "b": torch.rand(1 << 20), "note": "x" * 99},
        tmp_path / "f",
    )
    data = torch_file(state)
    path.write_bytes(flip(data, data.index(state["b"][-5:].numpy().tobytes())))
    assert_same(state["a"], tp.load(path, select="a"))
    lazy = tp.load(path, lazy=True)
    lazy["a"].fetch()  # which reads the first bytes of "b" too
    for read in (lambda: tp.load(path), lambda: tp.load(path, into=state), lazy["b"].fetch):
        with pytest.raises(tp.CorruptError, match="data/1 is damaged"):
            read()
    path.write_bytes(flip(data, data.index(b"x" * 99)))
    with pytest.raises(tp.CorruptError, match=r"data\.pkl is damaged"):
        tp.load(path)


def test_a_zip_without_crcs(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state := model().state_dict(), tmp_path / "file")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(state, tp.load(tmp_path / "file"))


def test_a_bucket_and_several_pickles_in_one_file(tmp_path):
    fsspec.filesystem("memory").pipe("/pickles/a.pt", torch_file(state := model().state_dict()))
    assert_same(state, tp.load("memory://pickles/a.pt"))
    (tmp_path / "log").write_bytes(b"".join(map(pickle.dumps, (1, ARRAYS, None))))
    with pytest.raises(tp.DecodeError, match="more follows"):
        tp.load(tmp_path / "log")
    with open(tmp_path / "log", "rb") as file:
        assert_same([1, ARRAYS, None], [tp.load(file) for _ in range(3)])


def test_an_index_of_bin_files(tmp_path):
    state = dict(model().state_dict())
    files = {name: f"pytorch_model-0000{int(name[0]) + 1}-of-00002.bin" for name in state}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, tmp_path / file)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    torch.save(Unknown(), tmp_path / "training_args.bin")
    assert_same(state, tp.load(index))
    assert_same(state, tp.load(tmp_path))
    index.write_text(json.dumps({"weight_map": {**files, "gone": file}}))
    with pytest.raises(tp.CorruptError, match="lack"):
        tp.load(tmp_path)


class Halves(dcp.DefaultSavePlanner):
    """Saves each matrix in two chunks, as two ranks would."""

    def create_local_plan(self):
        from dataclasses import replace

        plan, items = super().create_local_plan(), []
        for item in plan.items:
            size = item.tensor_data.size if item.tensor_data else ()
            for start, stop in [(0, 70), (70, size[1])] if len(size) == 2 else ():
                at = torch.Size([0, start])
                chunk = dcp.ChunkStorageMetadata(at, torch.Size([size[0], stop - start]))
                data = replace(item.tensor_data, chunk=chunk)
                index = dcp.metadata.MetadataIndex(item.index.fqn, at)
                items.append(
                    replace(item, index=index, tensor_data=data, type=type(item.type).SHARD)
                )
            items += [item] * (len(size) != 2)
        return replace(plan, items=items)

    def resolve_data(self, item):
        if item.tensor_data and len(item.tensor_data.size) == 2:
            chunk = item.tensor_data.chunk
            return self.state_dict[item.index.fqn].narrow(1, chunk.offsets[1], chunk.sizes[1])
        return super().resolve_data(item)


def test_a_folder_of_stock_dcp(tmp_path):
    trained, fresh = model(), model()
    state = {"model": dict(trained.state_dict()), "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    dcp.save(state, checkpoint_id=tmp_path, planner=Halves(), no_dist=True)
    assert_same(state, tp.load(tmp_path))
    tp.load(tmp_path, select="model", into=fresh)
    assert_same(trained.state_dict(), fresh.state_dict())
    (data,) = tmp_path.glob("*.distcp")
    data.write_bytes(data.read_bytes()[:-2000])
    with pytest.raises(tp.CorruptError, match="truncated"):
        tp.load(tmp_path)
    data.unlink()
    with pytest.raises(FileNotFoundError, match="distcp is missing"):
        tp.load(tmp_path)


def test_formats_that_are_not_read_are_named(tmp_path):
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), tmp_path / "script")
    np.savez(tmp_path / "arrays.npz", np.ones(1))
    (tmp_path / "packed").write_bytes(gzip.compress(b"GGUF" + bytes(99)))
    (tmp_path / "apart").write_bytes(pickle.dumps(np.ones(9), 5, buffer_callback=lambda _: None))
    said = {"script": "TorchScript", "arrays.npz": "npz", "packed": "GGUF", "apart": "buffers"}
    for name, cause in said.items():
        with pytest.raises(tp.DecodeError, match=cause):
            tp.load(tmp_path / name)


@pytest.mark.slow
def test_a_hub_model_in_bin_shards_equals_its_safetensors_twin(tmp_path):
    only_in_ci("the hub's models")
    import huggingface_hub as hub

    try:
        path = hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except Exception as error:
        pytest.skip(f"the model cannot be had from the hub: {type(error).__name__}")
    twin = safetensors.torch.load_file(path)
    hub.save_torch_state_dict(dict(twin), tmp_path, safe_serialization=False, max_shard_size="30MB")
    assert len([*tmp_path.glob("pytorch_model-*.bin")]) > 1
    assert_same(dict(sorted(twin.items())), dict(sorted(tp.load(tmp_path).items())))


@pytest.mark.parametrize("method", ["STORED", "DEFLATED", "BZIP2", "LZMA"])
def test_a_zip_with_any_byte_changed_is_right_or_is_called_damaged(method):
    torch.save([7], saved := io.BytesIO())
    with zipfile.ZipFile(packed := io.BytesIO(), "w", getattr(zipfile, f"ZIP_{method}")) as archive:
        archive.writestr("a/data.pkl", zipfile.ZipFile(saved).read("archive/data.pkl"))
    data, refused = packed.getvalue(), 0
    for position in range(len(data)):
        for bits in (1, 255):
            damaged = bytearray(data)
            damaged[position] ^= bits
            try:
                assert tp.load(io.BytesIO(damaged)) == [7]
            except tp.DecodeError:
                refused += 1
    assert refused > 50
