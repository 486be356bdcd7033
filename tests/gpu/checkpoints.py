"""What must hold on a GPU for casts, sparse tensors and checkpoints. See `checks.py`."""

import os
import tempfile
import warnings
from functools import partial

import torch
import torch.distributed.checkpoint as dcp

import tensorpost as tp
from tensorpost.integrations.dcp import LoadPlanner, Reader, SavePlanner, Writer
from tensorpost.testing import assert_same
from tests.codecs.forging import Forger, data_of
from tests.gpu.checks import blank, on_cpu, sample


def error_of(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def casts_round_as_torch_does_in_both_directions(device):
    value = sample(device)
    value["dense"][0, :4] = torch.tensor([float("inf"), -0.0, 1e-40, 1 + 2**-8])
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        expected = on_cpu({name: tensor.to(dtype) for name, tensor in value.items()})
        assert_same(expected, on_cpu(tp.decode(tp.encode(value, dtype=dtype))))
        target = {name: torch.zeros_like(tensor, dtype=dtype) for name, tensor in value.items()}
        tp.decode(tp.encode(value), into=target, cast=True)
        assert_same(expected, on_cpu(target))


def sparse_tensors_travel_and_a_broken_one_leaves_the_device_usable(device):
    dense = torch.eye(4).roll(1, 0).to(device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # some layouts are in beta
        for sparse in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))):
            got = tp.decode(tp.encode(sparse), device=device)
            assert (got.layout, got.device) == (sparse.layout, sparse.device)
            assert torch.equal(got.to_dense(), dense)
        for sparse, name in (
            (dense.to_sparse(), "indices"),
            (dense.to_sparse_csr(), "col_indices"),
        ):
            binding, data = data_of(sparse.cpu())
            forged = Forger(binding).message([data | {name: data[name] + 9}])
            # It must be refused on the host, since a device assert would end the context.
            error = error_of(tp.DecodeError, partial(tp.decode, forged, device=device))
            assert "indices are not valid" in str(error)
    assert float(dense.sum()) == 4


def a_save_round_trips_and_one_in_the_background_has_a_copy(device):
    value = sample(device)
    value["view"] = value["dense"][5:9].t()
    expected = on_cpu({name: tensor.clone() for name, tensor in value.items()})
    with tempfile.TemporaryDirectory() as folder:
        tp.save(value, f"{folder}/shards", max_shard_size="10MB")
        saved = tp.save_in_background(value, f"{folder}/one.safetensors")
        value["dense"].fill_(-1)
        saved.result()
        for name in os.listdir(folder):
            target = blank(value)
            tp.load(f"{folder}/{name}", into=target)
            assert_same(expected, on_cpu(target))


def a_tensor_that_changes_during_a_save_stops_it(device):
    weight = torch.zeros(4 << 20, device=device)

    def change(done, total):
        weight[0] += 1

    with tempfile.TemporaryDirectory() as folder:
        tp.save("old", folder)
        error = error_of(tp.EncodeError, lambda: tp.save(weight, folder, progress=change))
        assert "changed" in str(error) and tp.load(folder) == "old"


def training(device):
    torch.manual_seed(0)
    model = torch.nn.Linear(700, 900).to(device)
    return model, torch.optim.Adam(model.parameters())


def step(model, optimizer):
    optimizer.zero_grad()
    sum(weight.square().sum() for weight in model.parameters()).backward()
    optimizer.step()
    return on_cpu({name: tensor.clone() for name, tensor in model.state_dict().items()})


def a_run_resumes_exactly(device):
    (model, optimizer), (new_model, new_optimizer) = training(device), training(device)
    step(model, optimizer)
    with tempfile.TemporaryDirectory() as folder:
        run = tp.Checkpoints(folder)
        run.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, step=1)
        expected = step(model, optimizer)
        new_optimizer.load_state_dict(run.load(into={"model": new_model})["optimizer"])
    assert_same(expected, step(new_model, new_optimizer))


def dcp_resumes_exactly(device):
    trained, new = training(device), training(device)
    step(*trained)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        saved, loaded = ({"model": model, "optimizer": adam} for model, adam in (trained, new))
        dcp.save(saved, storage_writer=Writer(folder), planner=SavePlanner())
        dcp.load(loaded, storage_reader=Reader(folder), planner=LoadPlanner())
    assert_same(step(*trained), step(*new))


CHECKS = [
    casts_round_as_torch_does_in_both_directions,
    sparse_tensors_travel_and_a_broken_one_leaves_the_device_usable,
    a_save_round_trips_and_one_in_the_background_has_a_copy,
    a_tensor_that_changes_during_a_save_stops_it,
    a_run_resumes_exactly,
    dcp_resumes_exactly,
]
