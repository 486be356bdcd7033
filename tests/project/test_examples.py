import inspect
import os
import re
import sys

import pytest
import torch

import tensorpost as tp
from examples.federated_averaging import run_server
from tests.support.frameworks import needs_recent_torch
from tests.support.processes import ROOT, run
from tests.support.ranks import needs_gloo


def example(name, *arguments, **options):
    return run([sys.executable, f"examples/{name}.py", *arguments], **options)


@pytest.mark.slow
def test_the_demo_on_a_file(tmp_path, weights):
    tp.save(weights, tmp_path)
    assert "every bit   the same" in example("demo", tmp_path)


@pytest.mark.slow
def test_grpc_carries_a_model_of_gpt2s_size_even_offline(tmp_path):
    offline = {
        **os.environ,
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    output = example("grpc_transport", env=offline)
    assert "random weights" in output and "545 MB came whole" in output


@pytest.mark.slow
def test_federated_averaging_learns_as_well_in_8_bits():
    accuracies = []
    for arguments in ([], ["--quantize=8"]):
        lines = example("federated_averaging", *arguments).splitlines()
        assert "east north south," in lines[1] + lines[2] + lines[3], "west was waited for"
        assert "east north west," in lines[-1]
        accuracies.append(float(lines[-1].split()[-1]))
    assert accuracies[0] > 0.9 and abs(accuracies[0] - accuracies[1]) <= 0.01
    assert len(inspect.getsource(run_server).splitlines()) < 20


@pytest.mark.slow
def test_weight_sync_on_a_small_model(tmp_path):
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 384}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    lines = example("weight_sync", tmp_path).splitlines()
    assert ["identical" in line for line in lines] == [True, True, False, True, True, True]
    assert ["stale base" in line for line in lines] == [False, False, False, True, False, False]


@pytest.mark.slow
@needs_gloo
def test_three_fsdp_ranks_keep_two_tensor_parallel_workers_exact():
    needs_recent_torch("FSDP2 on the CPU")
    output = example("sharded_weight_sync", env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    first, *later = map(float, re.findall(r"exact, by ([\d.]+)%", output))
    assert first == 100 and len(later) == 3 and all(0 < share < 10 for share in later)
    source = (ROOT / "examples/sharded_weight_sync.py").read_text("utf-8")
    sync = "".join(re.findall(r"# sync\n(.*?) *# end", source, re.S))
    assert "decode_shards" in sync and len(sync.splitlines()) < 15
