"""Rank 0 trains, and updates the other ranks in place with deltas.

torchrun --nproc-per-node=3 --master-addr=127.0.0.1 examples/torchrun_weight_sync.py
"""

from __future__ import annotations

import copy

import torch
import torch.distributed as dist
from torch import nn

from tensorpost.integrations.distributed import broadcast, gather


def main() -> None:
    dist.init_process_group("gloo")
    is_trainer = dist.get_rank() == 0
    torch.manual_seed(dist.get_rank())
    master = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    optimizer = torch.optim.AdamW(master.parameters(), lr=1e-5)
    served = copy.deepcopy(master).bfloat16()  # on the trainer: what the workers have

    broadcast(served.state_dict(), into=served)
    for step in range(3):
        weights = None
        if is_trainer:
            inputs = torch.randn(32, 256)
            (master(inputs) - inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            weights = {name: tensor.bfloat16() for name, tensor in master.state_dict().items()}
        broadcast(weights, base=served, into=served)
        if weights is not None:
            served.load_state_dict(weights)

        if copies := gather(served.state_dict()):
            assert all(torch.equal(c[name], copies[0][name]) for c in copies for name in c)
            print(f"step {step}: {len(copies) - 1} workers are identical to the trainer")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
