"""Train a small model in a loop that may be killed at any moment, and run again.

    python examples/resumable_training.py runs/a

However often it is killed, and even if its newest checkpoint is damaged, it ends with the same
digest as a run that was never interrupted. The place may also be a URL such as s3://bucket/a.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

import torch
from torch import nn

import tensorpost as tp


def train(
    place: str,
    steps: int = 2000,
    save_every: int = 100,
    storage_options: Mapping[str, object] | None = None,
    report: Callable[[str], object] = print,
) -> str:
    """Train until `steps`, and return the digest of the whole state."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.1), nn.GELU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [steps // 2, steps * 3 // 4])

    def state(step: int) -> dict[str, object]:
        return {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict(),
            "scheduler": scheduler.state_dict(),
            "random": torch.get_rng_state(),
            "step": step,
        }

    run = tp.Checkpoints(place, keep=3, best="loss", storage_options=storage_options)
    done = 0
    if saved := run.load(into={"model": model}):
        optimizer.load_state_dict(saved["optimizer"])
        scheduler.load_state_dict(saved["scheduler"])
        torch.set_rng_state(saved["random"])
        done = saved["step"]
        report(f"resumed from step {done}")

    for step in range(done + 1, steps + 1):
        inputs = torch.randn(32, 16)
        loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % save_every == 0:
            run.save(state(step), step=step, metrics={"loss": loss})
            report(f"step {step}: loss {loss.item():.4f}")

    report(f"kept the steps {run.steps}, of which {run.best_step} is the best")
    return tp.digest(state(steps))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print("digest", train(sys.argv[1]))
