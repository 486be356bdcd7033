import json
import os
import random
import sys
import time
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

import tensorpost as tp
from tensorpost.testing import assert_same, values
from tests.support.forge import flip
from tests.support.processes import command, python, running


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ckpt.safetensors"


@given(value=values(), max_shard_size=st.sampled_from([None, 40]), mmap=st.booleans())
def test_any_value_is_a_valid_file_and_comes_back(tmp_path_factory, value, max_shard_size, mmap):
    folder = tmp_path_factory.mktemp("saved")
    tp.save(value, folder, max_shard_size=max_shard_size)
    for file in folder.glob("*.safetensors"):
        assert safe_open(file, "pt").metadata()["format"] == "pt"
    assert_same(value, tp.load(folder, mmap=mmap))


def test_the_official_library_finds_tensors_under_their_names(path, weights):
    odd = {
        "a": {"b": torch.ones(1)},
        "a.b": torch.zeros(1),
        "a.b#2": torch.ones(2),
        "__metadata__": torch.ones(3),
    }
    value = {
        "model": weights,
        "wide": torch.ones(2, dtype=torch.cdouble),
        (0, "\udc80"): torch.ones(4),
        **odd,
    }
    tp.save(value, path, metadata={"by": "test"})
    found = safetensors.torch.load_file(path)
    expected = {
        "model.turned": weights["turned"].contiguous(),
        "model.embed": weights["embed"],
        "wide": value["wide"].view(torch.uint8),
        "0.\\udc80": torch.ones(4),
        "a.b": torch.zeros(1),
        "a.b#2": torch.ones(2),
        "a.b#3": torch.ones(1),
        "__metadata__#2": torch.ones(3),
    }
    assert_same(expected, {name: found[name] for name in expected})
    assert "model.head" not in found and safe_open(path, "pt").metadata()["by"] == "test"
    assert tp.encode(tp.load(path)) == tp.encode(value), "with its ties and layouts"


@pytest.mark.parametrize("max_shard_size", [None, "30kB"])
def test_transformers_loads_what_we_save_and_we_load_what_it_saves(tmp_path, max_shard_size):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=2,
        n_embd=32,
        n_head=2,
        vocab_size=99,
        n_positions=16,
        bos_token_id=0,
        eos_token_id=0,
    )
    model, tokens = GPT2LMHeadModel(config).eval(), torch.arange(9)[None]
    for _ in range(2):
        tp.save(model.state_dict(), tmp_path, max_shard_size=max_shard_size)
    config.save_pretrained(tmp_path)
    assert torch.equal(
        GPT2LMHeadModel.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits
    )
    model.save_pretrained(tmp_path / "theirs", max_shard_size=max_shard_size or "1GB")
    fresh = GPT2LMHeadModel(config).eval()
    tp.load(tmp_path / "theirs", into=fresh)
    assert_same(model.state_dict(), fresh.state_dict())


def test_someone_elses_file_is_a_flat_dict(path):
    dtypes = torch.bool, torch.bfloat16, torch.int64, torch.float8_e5m2, torch.complex64
    theirs = {str(d): torch.arange(6).reshape(2, 3).to(d) for d in dtypes} | {
        "empty": torch.ones(0, 2)
    }
    if hasattr(torch, "float4_e2m1fn_x2"):
        theirs["fp4"] = torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file(theirs, path)
    for options in ({}, {"mmap": True}, {"lazy": True}):
        assert_same(
            dict(sorted(theirs.items())), dict(sorted(tp.fetch(tp.load(path, **options)).items()))
        )
    provider = tp.MemoryProvider()
    message = tp.encode(tp.load(path, lazy=True), provider=provider, inline_limit=0)
    assert_same(tp.load(path), tp.decode(message, source=provider))
    for options, error in [
        ({"key": bytes(16)}, "unsigned"),
        ({"limits": tp.Limits(max_arrays=1)}, "max_arrays"),
        ({"limits": tp.Limits(max_tree_bytes=9)}, "max_tree"),
    ]:
        with pytest.raises(tp.DecodeError, match=error):
            tp.load(path, **options)
    safetensors.numpy.save_file({"w": np.ones(2)}, path, {"format": "np"})
    assert_same({"w": np.ones(2)}, tp.load(path.parent))


def test_load_takes_the_options_of_decode(path, weights):
    calls = []
    tp.save(weights, path, key=bytes(16), progress=lambda *a: calls.append(a))
    target = tp.decode(tp.encode(weights))
    target["turned"].zero_()
    tp.load(path, into=target, key=bytes(16), progress=lambda *a: calls.append(a))
    assert_same(weights, target)
    assert calls[0] == calls[-1] == (1_312_028, 1_312_028)
    assert_same(weights["bias"].numpy(), tp.load(path, arrays="numpy", key=bytes(16))["bias"])
    for options in ({"mmap": True, "into": target}, {"mmap": True, "key": bytes(16)}, {}):
        with pytest.raises(tp.TensorpostError, match=r"mmap=True|key="):
            tp.load(path, **options)


def test_a_message_file_loads_too(path, weights):
    message = tp.encode(weights, compress=True)
    path.write_bytes(message)
    assert_same(weights, tp.fetch(tp.load(path, lazy=True, mmap=True)))
    for data, said in [(message[:-1], "truncated"), (message * 2, r"tensorpost\.read")]:
        path.write_bytes(data)
        with pytest.raises(tp.CorruptError, match=said):
            tp.load(path)


def test_resumed_training_matches_an_uninterrupted_run(path):
    def start():
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout()
        )
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)

    def train(parts, rng):
        for _ in range(5):
            parts[1].zero_grad()
            parts[0](torch.tensor(rng.random((4, 8), "f4"))).square().mean().backward()
            parts[1].step()
            parts[2].step()
        return [part.state_dict() for part in parts]

    parts, rng = start(), np.random.default_rng(0)
    tp.save({"states": train(parts, rng), "numpy": rng, "torch": torch.get_rng_state()}, path)
    uninterrupted = train(parts, rng)
    parts, saved = start(), tp.load(path)
    for part, state in zip(parts, saved["states"], strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(saved["torch"])
    assert_same(uninterrupted, train(parts, saved["numpy"]))


@pytest.mark.parametrize("max_shard_size", [None, 10])
def test_a_flipped_bit_anywhere_is_noticed_or_harmless(tmp_path, max_shard_size):
    value = {"a": np.arange(2), "b": [np.ones(1, "f4"), "note"]}
    tp.save(value, tmp_path, max_shard_size=max_shard_size)
    for file in list(tmp_path.iterdir()):
        data = file.read_bytes()
        for position in range(len(data)):
            file.write_bytes(flip(data, position, position % 8))
            try:
                assert_same(value, tp.load(tmp_path))
                assert data[position] in b" \n", "only white space may change"
            except tp.CorruptError:
                pass
        file.write_bytes(data)


def test_replacing_a_checkpoint_uses_new_names_and_leaves_nothing_behind(tmp_path):
    (tmp_path / "config.json").touch()
    seen = set()
    for turn, max_shard_size in enumerate([80, 80, None, 80, "1KiB"]):
        value = {name: np.full(10, turn) for name in "abc"}
        tp.save(value, tmp_path, max_shard_size=max_shard_size)
        assert_same(value, tp.load(tmp_path))
        shards = {file.name for file in tmp_path.glob("*-of-*")}
        assert len(os.listdir(tmp_path)) == (5 if max_shard_size == 80 else 2) and not shards & seen
        seen = shards


@pytest.mark.skipif(sys.platform == "win32", reason="Windows replaces no open file")
@pytest.mark.parametrize("max_shard_size", [None, 600_000])
def test_saving_over_a_file_that_is_mapped_or_lazily_read(path, weights, max_shard_size):
    tp.save(weights, path, max_shard_size=max_shard_size)
    mapped, lazy = tp.load(path, mmap=True), tp.load(path, lazy=True)
    mapped["bias"] += 1
    assert_same(weights, tp.load(path))
    tp.save(mapped, path, max_shard_size=max_shard_size)
    tp.save("other", path)
    assert_same(weights["embed"], mapped["embed"])
    assert_same(weights, tp.fetch(lazy))


def test_a_replaced_file_keeps_its_permissions(path):
    tp.save(1, path)
    path.chmod(0o600)
    mode = path.stat().st_mode
    tp.save(2, path)
    assert path.stat().st_mode == mode


@pytest.mark.parametrize("max_shard_size", [None, 100])
def test_a_failed_save_leaves_the_old_checkpoint(tmp_path, max_shard_size):
    old = [np.arange(99), np.arange(9)]
    tp.save(old, tmp_path, max_shard_size=max_shard_size)
    files, turns = sorted(os.listdir(tmp_path)), iter(range(99))
    changing = tp.Buffer(200, lambda offset, n: bytes([next(turns)]) * n)
    for value, said in [([old, len], "not registered"), ([old, changing], "changed while")]:
        with pytest.raises(tp.EncodeError, match=said):
            tp.save(value, tmp_path, max_shard_size=max_shard_size)
    if sys.platform != "win32":
        code = f"""
            import resource, sys, numpy as np, tensorpost as tp
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))  # as good as a full disk
            try:
                tp.save([np.ones(99), np.ones(99_999)], sys.argv[1], max_shard_size={max_shard_size})
            except tp.TensorpostError as error:
                print(error)
        """
        assert "unchanged" in python(code, tmp_path, torch=False)
    assert sorted(os.listdir(tmp_path)) == files
    assert_same(old, tp.load(tmp_path))


def test_a_failing_progress_function_stops_the_save_and_a_lone_shard_is_refused(tmp_path):
    tp.save([np.ones(9), np.ones(9)], tmp_path, max_shard_size=9)
    with pytest.raises(ZeroDivisionError):
        tp.save(np.zeros(9), tmp_path, progress=lambda done, total: 1 / 0)
    assert_same([np.ones(9), np.ones(9)], tp.load(tmp_path))
    with pytest.raises(tp.DecodeError, match="one shard"):
        tp.load(next(tmp_path.glob("*-of-*")))


def test_someone_elses_remote_file_is_not_read_from_two_versions():
    import fsspec

    def publish(number):
        data = safetensors.numpy.save({"w": np.full(9, number)}, {"format": "np"})
        fsspec.filesystem("memory").pipe("/theirs/x.safetensors", data)

    publish(1)
    lazy = tp.load("memory://theirs/x.safetensors", lazy=True)
    publish(2)
    with pytest.raises(tp.TransferError, match="replaced"):
        tp.fetch(lazy)


@pytest.mark.slow
def test_50_kills_never_lose_the_previous_checkpoint(tmp_path):
    code = """
        import itertools, sys, numpy as np
        from tensorpost import save
        for turn in itertools.count(int(sys.argv[2])):
            value = {"turn": turn, "arrays": [np.full(200_000, turn) for _ in range(4)]}
            print(turn, flush=True)
            save(value, sys.argv[1], max_shard_size=None if turn % 3 == 0 else "2MB")
    """
    rng, turn = random.Random(0), 0
    tp.save({"turn": 0, "arrays": [np.full(200_000, 0)] * 4}, tmp_path)
    for _ in range(50):
        with running(command(code, tmp_path, turn + 1)) as saver:
            saver.stdout.readline()
            time.sleep(rng.random() * 0.08)
            saver.kill()
            last_begun = int([turn + 1, *saver.stdout.read().split()][-1])
        saved = tp.load(tmp_path)
        turn = saved["turn"]
        assert turn >= last_begun - 1 and all((array == turn).all() for array in saved["arrays"])
    tp.save(0, tmp_path)
    assert [file.name for file in tmp_path.iterdir() if file.stat().st_size] == [
        "model.safetensors"
    ]


def test_saving_streams_in_bounded_memory(path):
    value = np.zeros((3000, 4000)).T
    tracemalloc.start()
    tp.save(value, path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < value.nbytes / 2


def header(document, data=b""):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(start, stop, dtype="U8"):
    return {"dtype": dtype, "shape": [stop - start], "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda p: np.savez(p.open("wb"), a=1), r"\.npz"),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda p: p.write_bytes(b""), "truncated"),
        (lambda p: p.write_bytes(header({"a": tensor(0, 9)})[:20]), "truncated"),
        (lambda p: p.write_bytes(header({"a": tensor(0, 9)}, b"cut")), "cut off"),
        (lambda p: p.write_bytes(header({"a": tensor(0, 1)}, b"xx")), "follow"),
        (lambda p: p.write_bytes(header({"a": tensor(1, 2)}, b"xx")), "holes"),
        (lambda p: p.write_bytes(header({"a": tensor(0, 1, "F32")}, b"x")), "not valid"),
        (lambda p: p.write_bytes(header({"a": tensor(0, 1, "F9")}, b"x")), "unknown dtype"),
        (lambda p: p.write_bytes(header({"__metadata__": {"a": 1}})), "not text"),
        (lambda p: p.write_bytes(header(b'{"a": 1, "a": 2}')), "unique"),
        (lambda p: p.write_bytes(header(b'{"a":' + b"[" * 99_999)), "JSON"),
        (lambda p: None, "does not exist"),
        (lambda p: p.mkdir(), "holds no safetensors"),
        (
            lambda p: [p.mkdir(), (p / "a.safetensors").touch(), (p / "b.safetensors").touch()],
            "several",
        ),
    ],
)
def test_a_file_that_is_something_else_is_named(path, write, said):
    write(path)
    with pytest.raises(tp.TensorpostError, match=said):
        tp.load(path)


@pytest.mark.parametrize(
    ("index", "said"),
    [
        *(
            ({"weight_map": {"w": name}}, "outside")
            for name in ("../w.safetensors", "/w", "..", "a\\b", "C:w", 7)
        ),
        ({"weight_map": {"w": "gone.safetensors"}}, "missing"),
        ({"weight_map": {"other": "w.safetensors"}}, "lacks"),
        ({"model_type": "gpt2"}, "no weight_map"),
    ],
)
def test_an_index_never_leads_outside_its_folder(tmp_path, index, said):
    (tmp_path / "in").mkdir()
    for folder in (tmp_path, tmp_path / "in"):
        safetensors.numpy.save_file({"w": np.ones(1)}, folder / "w.safetensors")
    (tmp_path / "in" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(tp.TensorpostError, match=said):
        tp.load(tmp_path / "in")


def test_an_index_may_be_saved_by_any_editor_and_a_typo_is_located(tmp_path, weights):
    tp.save(weights, tmp_path, max_shard_size=100_000)
    index = tmp_path / "model.safetensors.index.json"
    text = index.read_text("utf-8")
    index.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert_same(weights, tp.load(tmp_path))
    index.write_text(text.replace("{", "{\n// a comment", 1))
    with pytest.raises(tp.CorruptError, match="line 2 column 1"):
        tp.load(tmp_path)


def test_a_shard_from_another_save_is_noticed(tmp_path):
    for folder, value in {"a": 1.0, "b": 2.0, "c": 2j}.items():
        tp.save([np.full(9, value), np.full(9, value)], tmp_path / folder, max_shard_size=9)
    name = "model-00002-of-00002.safetensors"
    for other in "bc":
        (tmp_path / other / name).replace(tmp_path / "a" / name)
        with pytest.raises(tp.CorruptError):
            tp.load(tmp_path / "a")


@pytest.mark.parametrize(
    "options",
    [
        {"max_shard_size": "big"},
        {"max_shard_size": 0},
        {"metadata": {"a": 1}},
        {"metadata": ["a"]},
        {"metadata": {"tensorpost": ""}},
    ],
)
def test_a_wrong_option_is_named(path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tp.save(1, path, **options)


def test_a_tree_too_large_for_the_header_is_refused(path):
    with pytest.raises(tp.EncodeError, match=r"tensorpost\.write"):
        tp.save("x" * 76_000_000, path)


@pytest.mark.parametrize("max_shard_size", [None, 30])
@pytest.mark.parametrize("turned", [False, True])
def test_a_view_is_a_view_for_us_and_a_tensor_for_other_tools(tmp_path, max_shard_size, turned):
    fused = torch.arange(24.0).view(4, 6).T if turned else torch.arange(24.0).view(6, 4)
    value = {"q": fused[:2], "fused": fused, "column": fused[:, 1], "wide": np.ones(3)}
    tp.save(value, tmp_path, max_shard_size=max_shard_size)
    theirs = {}
    for file in tmp_path.glob("*.safetensors"):
        theirs |= safetensors.torch.load_file(file)
    assert tp.digest(theirs) == tp.digest(value)
    assert torch.equal(tp.load(tmp_path, select="column"), value["column"])
    for options in ({}, {"mmap": True}):
        ours = tp.load(tmp_path, **options)
        assert tp.digest(ours) == tp.digest(value)
        ours["fused"][1, 1] = -1
        assert ours["q"][1, 1] == ours["column"][1] == -1
