"""What two ranks run, for test_sharded.py."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorpost as tp


def network(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(64, 128), torch.nn.Linear(128, 64), torch.nn.Linear(64, 1)
    return torch.nn.Sequential(*layers)


def gathered(model):
    state = model.state_dict()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def main(rank, folder):
    mesh = init_device_mesh("cpu", (2,))
    trainer = fully_shard(network(0), mesh=mesh)
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    workers = parallelize_module(network(1).bfloat16(), mesh, plan), network(2).bfloat16()
    subscribers = [tp.Subscriber(folder, "policy", into=worker) for worker in workers]
    publisher = tp.Publisher(
        folder, "policy", rank=rank, world_size=2, split=2, dtype=torch.bfloat16
    )
    optimizer = torch.optim.SGD(trainer.parameters(), lr=1e-5)
    for step in range(6):
        trainer(torch.randn(4, 64)).sum().backward()
        optimizer.step()
        publisher.publish(trainer, version=step)
        dist.barrier()
        expected = tp.digest(gathered(trainer), dtype=torch.bfloat16)
        for subscriber, worker in zip(subscribers, workers, strict=True):
            assert subscriber.pull() == step and tp.digest(gathered(worker)) == expected
