"""Files as people have them, and ours as other tools read them."""

import json
import os
import warnings

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.frameworks import needs_recent_torch

W, X = {"w": np.ones(2)}, {"x": np.zeros(1)}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if isinstance(content, dict) and isinstance(next(iter(content.values())), str):
            content = json.dumps({"weight_map": content}).encode()
        elif isinstance(content, dict):
            content = safetensors.numpy.save(content, {"format": "np"})
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "files",
    [
        {"mixture-of-experts.safetensors": W},
        {"model-00001-of-00001.safetensors": W},
        {"M.SAFETENSORS": W},
        {"m.safetensors": W, "m-00001-of-00002.safetensors": X},
        {"a.safetensors": W, "._a.safetensors": b"\0\5\26\7" + bytes(60)},
        {"pytorch_model.bin": W, "config.json": b"{}", "empty": b""},
        {"weights.tp": tp.encode(W)},
        {"a/w.safetensors": W, "model.safetensors.index.json": {"w": "a/w.safetensors"}},
        {"w.safetensors": W, "model.safetensors.index.json": {"w": "./w.safetensors"}},
        {"W.SAFETENSORS": W, "M.SAFETENSORS.INDEX.JSON": {"w": "W.SAFETENSORS"}},
        {"w.safetensors": W, "unet.safetensors.index.fp16.json": {"w": "w.safetensors"}},
        {
            "w.safetensors": W,
            "x.safetensors": X,
            "unet.safetensors.index.json": {"w": "w.safetensors"},
            "unet.safetensors.index.fp16.json": {"x": "x.safetensors"},
        },
    ],
    ids=",".join,
)
def test_the_checkpoint_in_a_folder_is_found(tmp_path, files):
    assert_same(W, tp.load(fill(tmp_path, files)))


@pytest.mark.parametrize(
    "files",
    [
        {"model-00001-of-00002.safetensors": W},
        {"model-00011-of-00011.safetensors": W},
        {"a.bin": W, "b.bin": W},
        {
            "m.safetensors": X,
            "w.safetensors": W,
            "m.safetensors.index.fp16.json": {"w": "w.safetensors"},
        },
    ],
    ids=",".join,
)
def test_an_ambiguous_folder_is_refused(tmp_path, files):
    with pytest.raises(tp.DecodeError, match="name the file"):
        tp.load(fill(tmp_path, files))


def test_a_format_is_told_by_content(tmp_path):
    fill(tmp_path, {"tensors.json": W | X, "index.txt": {"w": "tensors.json"}})
    for name in ("tensors.json", "index.txt"):
        assert_same(W | X, tp.load(tmp_path / name))  # with the tensor that the index omits
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
        text = json.dumps({"weight_map": {"w": "tensors.json"}}, indent=4)
        (tmp_path / "index").write_bytes(f"\r\n{text}".encode(encoding))
        assert_same(W | X, tp.load(tmp_path / "index"))


@pytest.mark.parametrize(("stem", "read"), [("model", X), ("unet", W)])
def test_a_folder_with_both_layouts_warns(tmp_path, stem, read):
    index = f"{stem}.safetensors.index.json"
    fill(tmp_path, {f"{stem}.safetensors": X, "w.safetensors": W, index: {"w": "w.safetensors"}})
    os.utime(tmp_path / index, (0, 0))  # or load would wait for a running save to remove one
    os.utime(tmp_path / f"{stem}.safetensors", (0, 0))
    with pytest.warns(UserWarning, match="holds both") as caught:
        assert_same(read, tp.load(tmp_path))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(W, tp.load(tmp_path / index))


@pytest.mark.parametrize("dtype", ["float4_e2m1fn_x2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_narrow_floats_keep_their_dtype_for_other_tools(tmp_path, dtype):
    if dtype.startswith("float4"):
        needs_recent_torch("FP4")
    tensor = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(getattr(torch, dtype))
    value = {"w": tensor, "one": tensor[0, 0]}
    tp.save(value, path := tmp_path / "a.safetensors")
    assert_same(tensor, safetensors.torch.load_file(path)["w"])
    assert_same(value, tp.load(path))


@pytest.mark.parametrize(
    ("dtype", "shape", "as_bytes"),
    [
        ("F6_E2M3", [2, 4], (2, 3)),
        ("F6_E3M2", [4, 2], (6,)),
        ("F4", [4, 3], (6,)),
        ("F4", [13], None),
    ],
)
def test_packed_dtypes_that_no_array_has_come_as_bytes(tmp_path, dtype, shape, as_bytes):
    text = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, 6]}}).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(range(6))
    (path := tmp_path / "a.safetensors").write_bytes(data)
    if as_bytes is None:
        with pytest.raises(tp.CorruptError, match="not valid"):
            tp.load(path)
    else:
        assert safetensors.deserialize(data), "the library takes it"
        assert_same(torch.arange(6, dtype=torch.uint8).reshape(as_bytes), tp.load(path)["w"])


def test_the_pickled_checkpoint_in_a_folder_is_found(tmp_path):
    def found():
        return tp.load(tmp_path)["from"].item()

    for number, name in enumerate(["optimizer.pt", "pytorch_model.bin", "part.bin"]):
        torch.save({"from": torch.tensor(number)}, tmp_path / name)
        assert found() == min(number, 1)
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"from": "part.bin"}}')
    assert found() == 2
    for path in (tmp_path, tmp_path / "part.bin"):
        for options, said in [({"key": bytes(16)}, "unsigned"), ({"mmap": True}, "lazy=True")]:
            with pytest.raises(tp.TensorpostError, match=said):
                tp.load(path, **options)
    tp.save({"from": torch.tensor(3)}, tmp_path / "any.safetensors")
    assert found() == 3


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stock_dcp_folder_goes_before_a_file_beside_it(tmp_path):
    import torch.distributed.checkpoint as dcp

    tp.save("ours", tmp_path)
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path)
    with pytest.warns(UserWarning, match="holds both model.safetensors and .metadata"):
        assert tp.load(tmp_path) == "ours"
    (tmp_path / "model.safetensors").rename(tmp_path / "extra.safetensors")
    assert_same({"w": torch.ones(2)}, tp.load(tmp_path))
