"""Three FSDP2 ranks train in fp32, and keep two tensor-parallel bfloat16 workers exact, by deltas.

Nothing is gathered for that, and the two sides share no process group. The workers fuse their
weights as inference engines do. Queues stand in for whatever carries your small messages.

python examples/sharded_weight_sync.py
"""

from __future__ import annotations

import multiprocessing
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import scaled_dot_product_attention

import tensorpost as tp

TRAINERS, WORKERS, STEPS = 3, 2, 4
WIDTH, HEAD, LAYERS = 512, 64, 2


def attend(*qkv: torch.Tensor) -> torch.Tensor:
    heads = (part.unflatten(1, (-1, HEAD)).transpose(0, 1) for part in qkv)
    return scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)


class Layer(nn.Module):
    """A layer as it is trained."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x: torch.Tensor) -> Any:
        normed = self.norm(x)
        return x + self.out(attend(self.q(normed), self.k(normed), self.v(normed)))


class ServedLayer(nn.Module):
    """A worker's share of it: some of the heads, with q, k and v in one matrix."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv_proj = nn.Linear(WIDTH, 3 * WIDTH // WORKERS, bias=False)
        self.out = nn.Linear(WIDTH // WORKERS, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        partial = self.out(attend(*self.qkv_proj(self.norm(x)).chunk(3, 1)))
        dist.all_reduce(partial)
        return x + partial


def train(queues: list[Any], checks: list[Any]) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(Layer() for _ in range(LAYERS)))
    mesh = init_device_mesh("cpu", (TRAINERS,))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    torch.manual_seed(dist.get_rank())
    # sync
    server = tp.serve()
    encoder = tp.DeltaEncoder(provider=server, receivers=WORKERS, split=WORKERS, dtype="bfloat16")
    # end
    for _ in range(STEPS):
        model(torch.randn(16, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        # sync
        message = encoder.encode(model.state_dict())
        for queue in queues:
            queue.put((message, server.url))
        # end

        # Only to prove that the workers are exact, gather what they should have.
        whole = {name: w.full_tensor().bfloat16() for name, w in model.state_dict().items()}
        for queue in checks if dist.get_rank() == 0 else ():
            queue.put(tp.encode(whole))
    server.wait(message)
    server.close()


@torch.no_grad()
def serve(queues: list[Any], checks: Any) -> None:
    model: Any = nn.Sequential(*(ServedLayer() for _ in range(LAYERS))).bfloat16()
    rank = dist.get_rank()
    # sync
    own, shape, start = {}, (WIDTH, WIDTH), rank * WIDTH // WORKERS
    for i, layer in enumerate(model):
        for name, rows in zip("qkv", layer.qkv_proj.weight.chunk(3), strict=True):
            own[f"{i}.{name}.weight"] = tp.Shard(rows, shape, (start, 0))
        own[f"{i}.out.weight"] = tp.Shard(layer.out.weight, shape, (0, start))
        own[f"{i}.norm.weight"] = layer.norm.weight
    # end
    for step in range(STEPS):
        # sync
        parts = [queue.get() for queue in queues]
        tp.decode_shards(parts, into=own, base=own)
        # end

        whole = tp.decode(checks.get())
        for i, layer in enumerate(model):
            qkv = [whole[f"{i}.{name}.weight"].chunk(WORKERS)[rank] for name in "qkv"]
            assert torch.equal(layer.qkv_proj.weight, torch.cat(qkv))
            assert torch.equal(layer.out.weight, whole[f"{i}.out.weight"].chunk(WORKERS, 1)[rank])
            assert torch.equal(layer.norm.weight, whole[f"{i}.norm.weight"])
        assert model(torch.ones(4, WIDTH, dtype=torch.bfloat16)).isfinite().all()
        if rank == 0:
            sent = sum(a["stored"] for message, _ in parts for a in tp.inspect(message)["arrays"])
            share = sent / sum(weight.nbytes for weight in whole.values())
            print(f"step {step}: both workers are exact, by {share:.1%} of the model", flush=True)


def run(process: int, folder: str, queues: list[list[Any]], checks: list[Any]) -> None:
    torch.set_num_threads(1)
    if process < TRAINERS:
        dist.init_process_group("gloo", f"file://{folder}/a", world_size=TRAINERS, rank=process)
        train([row[process] for row in queues], checks)
    else:
        rank = process - TRAINERS
        dist.init_process_group("gloo", f"file://{folder}/b", world_size=WORKERS, rank=rank)
        serve(queues[rank], checks[rank])
    dist.destroy_process_group()


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed.fsdp", "torch._dynamo"])  # imported once
    queues = [[context.Queue() for _ in range(TRAINERS)] for _ in range(WORKERS)]
    checks = [context.Queue() for _ in range(WORKERS)]
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run, (folder, queues, checks), TRAINERS + WORKERS, start_method="forkserver"
        )


if __name__ == "__main__":
    main()
