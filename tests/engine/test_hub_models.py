"""Real checkpoints, with their stale keys and tied weights, against `from_pretrained`."""

import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.frameworks import only_in_ci

only_in_ci("transformers with the hub's models")

MODELS = {
    "distilbert/distilgpt2": ("GPT2LMHeadModel", ".attn.bias"),
    "google-t5/t5-small": ("T5ForConditionalGeneration", ".relative_attention_bias.weight"),
    "sentence-transformers/all-MiniLM-L6-v2": ("BertModel", ".position_ids"),
}


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request):
    """Its folder, its class, and how its stale keys end."""
    import huggingface_hub
    import transformers

    files = ["config.json", "model.safetensors"]
    try:
        folder = huggingface_hub.snapshot_download(request.param, allow_patterns=files)
    except Exception as error:
        pytest.skip(f"{request.param} cannot be had from the hub: {type(error).__name__}")
    name, stale = MODELS[request.param]
    return folder, getattr(transformers, name), stale


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), ("meta", torch.float32), ("meta", torch.bfloat16)]
)
@pytest.mark.slow
def test_it_matches_from_pretrained(checkpoint, device, dtype):
    folder, cls, stale = checkpoint
    expected = cls.from_pretrained(folder, dtype=dtype)
    with torch.device(device):
        model = cls(cls.config_class.from_pretrained(folder)).to(dtype).eval()
    with pytest.warns(tp.MismatchWarning) as caught:
        tp.load(folder, into=model, strict=False, cast=dtype != torch.float32)
    (warning,) = caught
    assert not warning.message.missing
    assert all(key.endswith(stale) for key in warning.message.unexpected)
    assert_same(dict(expected.state_dict()), dict(model.state_dict()), ties=True)
    assert len([*model.parameters()]) == len([*expected.parameters()])
    ids = torch.arange(100, 108)[None]
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert torch.equal(model(ids, **inputs)[0], expected(ids, **inputs)[0])
