"""Train a language model, and keep a second process's bfloat16 copy identical with deltas.

The worker misses one step, notices, and recovers. It needs `pip install transformers zstandard`.

python examples/weight_sync.py [HUB_NAME_OR_FOLDER] [--steps N] [--lr RATE]
"""

from __future__ import annotations

import argparse
import hashlib
import multiprocessing
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorpost as tp

MODEL = "HuggingFaceTB/SmolLM2-135M"
MISSED_STEP = 2


def training(name: str, lr: float, frozen_backbone: bool = False) -> Iterator[tuple[Any, Any]]:
    """Yields an fp32 master model and its bfloat16 copy, at the start and after each step."""
    torch.manual_seed(0)
    master = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    served = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    # A master copy that has been trained lies anywhere between two bfloat16 values. One that
    # starts on them would change almost nothing at first, and flatter the deltas.
    for weight in master.parameters():
        bits = weight.data.view(torch.int32)
        bits += torch.randint_like(bits, -0x7FFF, 0x8000) * (weight != 0)
    if frozen_backbone:
        master.requires_grad_(False).model.layers[-2:].requires_grad_(True)
    optimizer = torch.optim.AdamW([p for p in master.parameters() if p.requires_grad], lr=lr)
    text = argparse.__doc__ or ""  # some English that every Python has
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    while True:
        yield master, served
        start = int(torch.randint(len(tokens) - 64, ()))
        batch = tokens[None, start : start + 64]
        master(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        served.load_state_dict(master.state_dict())


def fingerprint(model: torch.nn.Module) -> str:
    sha = hashlib.sha256()
    for tensor in model.state_dict().values():
        sha.update(tensor.view(torch.uint8).clone().numpy().data)
    return sha.hexdigest()


def run_worker(name: str, url: str, pipe: Connection) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.bfloat16)
    while message := pipe.recv_bytes():
        try:
            tp.decode(message, source=url, base=model, into=model)
        except tp.BaseMismatchError:
            pipe.send(None)
        else:
            pipe.send(fingerprint(model))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-6)
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    pipe, far_end = spawn.Pipe()
    with tp.serve() as server:
        worker = spawn.Process(
            target=run_worker, args=(arguments.model, server.url, far_end), daemon=True
        )
        worker.start()
        far_end.close()

        def deliver(message: bytes) -> Any:
            pipe.send_bytes(message)
            answer = pipe.recv()
            server.release(message)
            return answer

        encoder = tp.DeltaEncoder(provider=server)
        steps = zip(
            range(arguments.steps + 1), training(arguments.model, arguments.lr), strict=False
        )
        for step, (_, served) in steps:
            message = encoder.encode(served.state_dict())
            size = len(message) + server.stats()["bytes"]
            if step == MISSED_STEP:
                server.release(message)
                print(f"step {step}: lost on the way")
                continue
            answer, note = deliver(message), ""
            if answer is None:
                answer, note = (
                    deliver(encoder.encode_full()),
                    ", after a stale base and a full message",
                )
            if answer != fingerprint(served):
                return 1
            print(f"step {step}: {size / 1e6:.2f} MB, identical{note}")
        pipe.send_bytes(b"")
        worker.join()
    return 0


if __name__ == "__main__":
    sys.exit(main())
