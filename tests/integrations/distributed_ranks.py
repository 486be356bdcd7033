"""What each rank runs, for test_distributed.py."""

import contextlib
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensorpost as tp
from tensorpost.integrations import _channel
from tensorpost.integrations.distributed import all_gather, broadcast, gather, recv, scatter, send
from tensorpost.testing import assert_same
from tests.support import samples


def weights(seed):
    torch.manual_seed(seed)
    embed = torch.nn.Parameter(torch.randn(3000, 3000))
    small = OrderedDict((str(n), torch.randn(150, 150)) for n in range(60))
    more = (
        torch.randn(9, 9).t(),
        torch.ones(3, requires_grad=True),
        np.full(5, seed),
        bytes(300_000),
    )
    return {"embed": embed, "head": embed, "small": small, "more": more, "seed": seed}


def blank():
    value = weights(99)
    value["seed"] = 1
    value["more"][1].data.zero_()
    return value


def any_value_reaches_every_rank(rank):
    for value in (samples.all_values(), weights(1), None):
        assert_same(value, broadcast(value if rank == 1 else "ignored", src=1))
    got = broadcast(weights(1), src=1, arrays="numpy")
    assert rank == 1 or (type(got["embed"]) is np.ndarray and got["embed"] is got["head"])


def small_tensors_share_a_collective(rank):
    calls, real = [], dist.broadcast
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "broadcast", lambda *a: calls.append(real(*a)))
        broadcast([torch.ones(100) for _ in range(2000)])
    assert len(calls) <= 4


def targets_are_filled_in_place(rank):
    target, old, new = blank(), weights(1), weights(1)
    new["embed"].data[5] += 1
    if rank:
        target["head"] = target["head"].detach().clone()
    broadcast(old, into=target)
    if rank:
        assert torch.equal(target["head"], old["head"]) and target["more"][1].all()
        target["head"] = target["embed"]
    broadcast(new, base=target if rank else old, into=target)
    assert_same(new, target if rank else new)
    module = torch.nn.Linear(9, 9)
    sent = broadcast(module.state_dict(), into=module)
    assert_same(sent, module.state_dict())


def a_sender_that_cannot_encode_fails_every_rank(rank):
    with pytest.raises(tp.EncodeError, match=r'obj\["f"\]'):
        broadcast({"w": torch.ones(9), "f": len})
    with pytest.raises(tp.EncodeError if rank else TypeError, match="compres"):
        broadcast(None, compres=True)


def a_rank_that_cannot_decode_holds_up_no_other(rank):
    for wrong in ({"into": {"embed": torch.ones(1)}}, {"limits": tp.Limits(max_bytes=9)}):
        if rank == 2:
            with pytest.raises(tp.DecodeError):
                broadcast(None, **wrong)
        else:
            assert_same(weights(3), broadcast(weights(3)))


def a_receivers_checks_hold_for_every_tensor(rank):
    shared, sent = torch.zeros(6), {"a": torch.ones(4), "b": torch.full((4,), 2.0)}
    for wrong in (
        {"key": bytes(16)},
        {"into": {"a": shared[:4], "b": shared[2:]}},
        {"into": {"a": shared[:4], "b": shared[:4]}},
    ):
        with pytest.raises(tp.DecodeError) if rank else contextlib.nullcontext():
            broadcast(sent, **(wrong if rank else {}))
    with pytest.raises(tp.LimitError) if rank else contextlib.nullcontext():
        broadcast(torch.ones(9999), limits=tp.Limits(max_bytes=1000))
    assert not shared.any()


def any_kind_of_target_is_filled(rank):
    weight = torch.nn.Parameter(torch.ones(4))
    sent = {"a": torch.ones(4), "b": torch.full((4,), 2.0), "rest": [weight, weight]}
    target = {"a": np.zeros(4, "f4"), "b": torch.zeros(8)[::2], "rest": ...}
    got = broadcast(sent, into=target, snapshot=True, lazy=False)
    assert_same(sent["rest"], got["rest"])
    assert got["rest"][0] is got["rest"][1]
    assert not rank or (target["a"].sum(), target["b"].sum()) == (4, 8)


def pairs_and_groups(rank):
    group = dist.new_group([1, 3])
    if rank in (1, 3):
        assert broadcast(f"from {rank}", src=3, group=group) == "from 3"
        assert gather(rank, dst=3, group=group) == ([1, 3] if rank == 3 else None)
        assert all_gather(rank, group) == [1, 3]
        assert scatter(["one", "three"], src=3, group=group) == {1: "one", 3: "three"}[rank]
        with pytest.raises(ValueError, match="no rank 0"):
            scatter([1, 2], group=group)
    elif rank == 0:
        send(weights(4), 2, compress=True, key=bytes(16))
    else:
        assert_same(weights(4), recv(0, key=bytes(16)))


def gathering(rank):
    targets = [torch.full((3,), 9.0) for _ in range(4)]
    got = gather(torch.full((3,), float(rank)), into=targets)
    assert got is None if rank else [t[0] for t in targets] == [t[0] for t in got] == [0, 1, 2, 3]
    got = gather(torch.ones(3), arrays="numpy")
    assert rank or {type(item) for item in got} == {np.ndarray}
    with contextlib.nullcontext() if rank else pytest.raises(ZeroDivisionError):
        gather(np.ones(3), progress=lambda done, total: 1 / 0)
    with contextlib.nullcontext() if rank else pytest.raises(tp.DecodeError, match="4 ranks"):
        gather(0, into=[None])


def one_rank_that_cannot_encode_fails_all(rank):
    for culprit in (0, 2):
        values = [{"w": torch.ones(99_999), "f": len if n == culprit else 0} for n in range(4)]
        targets = [{"w": torch.zeros(99_999)} for _ in range(4)]
        for call in (gather, all_gather):
            with pytest.raises(tp.EncodeError, match=r'obj\["f"\]') as caught:
                call(values[rank], into=targets)
            assert rank == culprit or f"rank {culprit}" in str(caught.value)
        with pytest.raises(tp.EncodeError, match=r'obj\["f"\]'):
            scatter(values, into=targets[0])
        assert not any(target["w"].any() for target in targets)
    for wrong in ([1, 2], None):
        with pytest.raises(tp.EncodeError if rank else ValueError, match="each of 4 ranks"):
            scatter(wrong)


def uneven():
    """One fits in the first collective, one needs a second, and two follow by themselves."""
    return [None, {"text": "x" * 5000}, torch.arange(500_000), [np.arange(9e4), torch.ones(2)] * 2]


def all_gather_gives_every_rank_the_same_list(rank):
    values = uneven()
    got = all_gather(values[rank])
    assert_same(values, got)
    assert not rank or got[rank] is not values[rank]
    targets = [torch.zeros(size, dtype=torch.bfloat16) for size in (3, 200_000) * 2]
    got = all_gather(torch.ones(len(targets[rank])) * rank, into=targets, dtype=torch.bfloat16)
    assert [t[-1] for t in targets] == [t[-1] for t in got] == [0, 1, 2, 3]
    with pytest.raises(tp.LimitError, match="rank 2") if rank == 1 else contextlib.nullcontext():
        all_gather(values[rank], limits=tp.Limits(max_bytes=10**6) if rank == 1 else None)


def scattering(rank):
    for src in (0, 3):
        assert_same(uneven()[rank], scatter(uneven() if rank == src else None, src=src))
    target = torch.zeros(3)
    scatter([torch.full((3,), float(n)) for n in range(4)], src=1, into=target)
    assert target[0] == rank


if __name__ == "__main__":
    rank, store = int(sys.argv[1]), sys.argv[2]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    # The second pass takes the path that keeps tensors on NCCL's device, with the CPU as that device.
    for keeps_tensors in (False, True):
        _channel.placement = lambda group, keeps=keeps_tensors: (torch.device("cpu"), keeps)
        for check in (
            any_value_reaches_every_rank,
            small_tensors_share_a_collective,
            targets_are_filled_in_place,
            a_sender_that_cannot_encode_fails_every_rank,
            a_rank_that_cannot_decode_holds_up_no_other,
            a_receivers_checks_hold_for_every_tensor,
            any_kind_of_target_is_filled,
            pairs_and_groups,
            gathering,
            one_rank_that_cannot_encode_fails_all,
            all_gather_gives_every_rank_the_same_list,
            scattering,
        ):
            check(rank)
            dist.barrier()
    dist.destroy_process_group()
