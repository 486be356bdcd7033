"""Train a language model, and keep a second process's bfloat16 copy identical with deltas.

The worker misses one step, and catches up. It needs `pip install transformers zstandard`.

python examples/weight_sync.py [HUB_NAME_OR_FOLDER] [--steps N] [--lr RATE]
"""

from __future__ import annotations

import argparse
import multiprocessing
import sys
from collections.abc import Iterator
from itertools import islice
from multiprocessing.connection import Connection
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tensorpost as tp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def run_worker(name: str, url: str, pipe: Connection) -> None:
    """The pipe only carries its reports, for the trainer to check and print."""
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name), dtype=torch.bfloat16)
    subscriber, sizes = tp.Subscriber(url, "policy", into=model, timeout=3600), [0]
    while True:
        base = subscriber.version
        subscriber.wait(MISSED_STEP if base == MISSED_STEP - 1 else base)
        subscriber.prefetch(progress=lambda _, total: sizes.append(total))  # the model can serve
        subscriber.apply()
        pipe.send((base, sizes[-1], tp.digest(model)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-6)
    arguments = parser.parse_args()
    name, count = arguments.model, arguments.steps + 1
    spawn = multiprocessing.get_context("spawn")
    pipe, far_end = spawn.Pipe()
    with tp.serve() as server:
        worker = spawn.Process(target=run_worker, args=(name, server.url, far_end), daemon=True)
        worker.start()
        far_end.close()
        publisher = tp.Publisher(server, "policy")
        for step, (_, served) in enumerate(islice(training(name, arguments.lr), count)):
            publisher.publish(served, version=step)
            if step == MISSED_STEP:
                print(f"step {step}: the worker is busy")
                continue
            base, size, digest = pipe.recv()
            if digest != tp.digest(served):
                return 1
            note = "" if base in (None, step - 1) else f", from the stale base of step {base}"
            print(f"step {step}: {size / 1e6:.2f} MB, identical{note}")
        worker.terminate()
    return 0


if __name__ == "__main__":
    sys.exit(main())
