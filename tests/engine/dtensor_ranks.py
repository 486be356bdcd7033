"""What four ranks run, for test_shards.py."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorpost as tp
from tensorpost.testing import assert_same


def gathered(value, **options):
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, tp.encode(value, **options))
    return messages


def any_placement_fills_any_other(line, square):
    layouts = [(line, [place]) for place in (Shard(0), Shard(1), Replicate())]
    layouts += [(square, p) for p in itertools.product((Shard(0), Shard(1), Replicate()), repeat=2)]
    layouts.append((DeviceMesh("cpu", [1, 2]), [Shard(0)]))  # two ranks lie outside it
    wholes = [torch.arange(1.0, 1 + a * b).view(a, b) for a, b in ((8, 4), (7, 5), (1, 2), (0, 3))]

    def placed(layout, factor):
        return [distribute_tensor(w * factor, *layout) for w in wholes]

    for sent in layouts:
        messages = gathered(placed(sent, 1))
        assert_same(wholes, tp.decode_shards(messages))
        for wanted in layouts:
            target = placed(wanted, 0)
            got = tp.decode_shards(messages, into=target)
            for result, own, right in zip(got, target, placed(wanted, 1), strict=True):
                assert result is own and torch.equal(own.to_local(), right.to_local())


def network(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 6), torch.nn.Linear(6, 3)
    return torch.nn.Sequential(*layers)


def modules_are_filled(line, square):
    sender = parallelize_module(
        network(0), square["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    fully_shard(sender, mesh=square["dp"])
    assert isinstance(sender[0].weight.placements[0], _StridedShard)
    messages, batch = gathered(sender.state_dict(), split=2), torch.ones(2, 6)
    assert_same(network(0).state_dict(), tp.decode_shards(messages))
    target = fully_shard(network(1), mesh=line)
    target(batch)  # which leaves its parameters gathered
    tp.decode_shards(messages, into=target)
    assert torch.equal(target(batch), network(0)(batch))
    tp.decode(tp.encode(network(2).state_dict()), into=sender)  # whole tensors fill shards too
    assert_same(network(2).state_dict(), tp.decode_shards(gathered(sender.state_dict())))


def what_is_no_box_is_refused(line, square):
    rows = torch.ones(2, 2)
    for tensor, reason in [
        (DTensor.from_local(rows, line, [Partial()]), "Partial.*redistribute"),
        (DTensor.from_local(rows, line, [_StridedShard(0, split_factor=2)]), "not the one box"),
        (DTensor.from_local(rows, line, [Shard(0)], shape=(20, 2), stride=(2, 1)), "the one box"),
    ]:
        with pytest.raises(tp.EncodeError, match=rf'obj\["w"\].*{reason}'):
            tp.encode({"w": tensor})
        with pytest.raises(ValueError, match=reason):
            tp.decode(tp.encode({"w": torch.zeros(tensor.shape)}), into={"w": tensor})
    scalar = distribute_tensor(torch.tensor(2.0), DeviceMesh("cpu", [0]))
    if dist.get_rank() == 0:
        assert tp.decode_shards([tp.encode(scalar)]) == 2
    else:
        with pytest.raises(tp.EncodeError, match="outside its mesh"):
            tp.encode(scalar)


def main(rank, check):
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    check(line, square)
