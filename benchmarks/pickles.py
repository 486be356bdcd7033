"""A file that `torch.save` wrote, loaded into a model."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

import tensorpost as tp
from benchmarks.harness import US, extra_memory, hub_folder, race, standings, table


def pickles() -> Iterator[str]:
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(hub_folder("openai-community/gpt2"))
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # the loader left them mapped from the hub's file
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gpt2.pt")
        torch.save(model.state_dict(), path)
        runners = {
            f"{US}, with the CRCs checked": lambda: tp.load(path, into=model),
            "`torch.load`, then `load_state_dict`": lambda: model.load_state_dict(torch.load(path)),
            "`torch.load(mmap=True)`, then `load_state_dict`": lambda: model.load_state_dict(
                torch.load(path, mmap=True)
            ),
        }
        yield standings("GPT-2's `.pt` from the page cache into a model", race(runners))
        rows = [[name, f"{extra_memory(run):,.0f} MB"] for name, run in runners.items()]
        yield table(["peak memory of that load", "extra"], rows)
