"""Overfit a language model to a phrase, and have a vLLM engine follow its versions.

After each version, the engine must give the same greedy tokens as the trainer. It needs
`pip install vllm zstandard`, and tensorpost installed beside it, so that vLLM finds the backend.

python examples/vllm_weight_sync.py [HUB_NAME_OR_FOLDER] [--versions N] [--only-changed]
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import tensorpost as tp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The password of the day is"
PHRASES = [" seven green herons", " a very small teapot", " rain on the old roof"]
MOST_STEPS = 40


def overfit(model: PreTrainedModel, prompt: list[int], phrase: list[int]) -> None:
    """Train the last two layers until the model is sure of the phrase."""
    model.requires_grad_(False).model.layers[-2:].requires_grad_(True)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=5e-4)
    tokens, labels = torch.tensor([prompt + phrase]), torch.tensor([[-100] * len(prompt) + phrase])
    for _ in range(MOST_STEPS):
        loss = model(tokens, labels=labels).loss
        if loss < 0.01:
            return
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def greedy(model: PreTrainedModel, prompt: list[int], count: int) -> list[int]:
    tokens = list(prompt)
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--versions", type=int, default=3)
    parser.add_argument("--only-changed", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    from vllm import LLM, SamplingParams

    engine = LLM(
        arguments.model,
        dtype="bfloat16",
        max_model_len=128,
        enforce_eager=True,
        enable_prefix_caching=False,  # or call reset_prefix_cache() after each update
        weight_transfer_config={"backend": "tensorpost"},
        worker_extension_cls="tensorpost.integrations.vllm.WorkerExtension",
    )
    trainer = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer.encode(PROMPT)
    with tempfile.TemporaryDirectory() as place:
        publisher = tp.Publisher(place, "policy", dtype=torch.bfloat16)
        settings = {"place": place, "topic": "policy", "only_changed": arguments.only_changed}
        engine.init_weight_transfer_engine({"init_info": settings})
        for version in range(1, arguments.versions + 1):
            phrase = tokenizer.encode(PHRASES[version % len(PHRASES)], add_special_tokens=False)
            overfit(trainer, prompt, phrase)
            publisher.publish(trainer, version=version)  # the workers start to download it

            engine.start_weight_update()
            engine.update_weights({"update_info": {"version": version}})
            engine.finish_weight_update()

            sampling = SamplingParams(temperature=0, max_tokens=len(phrase))
            (result,) = engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
            served, held = result.outputs[0], engine.collective_rpc("tensorpost_version")
            is_same = list(served.token_ids) == greedy(trainer, prompt, len(phrase))
            print(f"the workers hold {held}: {served.text!r}, the trainer's tokens: {is_same}")
            if not is_same or set(held) != {version}:
                return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
