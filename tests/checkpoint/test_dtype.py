"""`dtype=` spares what must not be rounded, in every call."""

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorpost as tp
from tensorpost.testing import assert_same


def saved(value, folder, **options):
    tp.save(value, folder, **options)
    return tp.load(folder)


def saved_in_background(value, folder, **options):
    tp.save_in_background(value, folder, **options).result()
    return tp.load(folder)


def encoded(value, folder, **options):
    return tp.decode(tp.encode(value, **options))


def published(value, folder, **options):
    tp.Publisher(folder, "topic", **options).publish(value)
    subscriber = tp.Subscriber(folder, "topic")
    subscriber.pull()
    return subscriber.value


CALLS = pytest.mark.parametrize("call", [saved, saved_in_background, encoded, published])


@CALLS
def test_an_optimizer_goes_on_counting(tmp_path, call):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.AdamW([weight])
    optimizer.step()
    optimizer.state[weight]["step"].fill_(301)
    state = call(optimizer.state_dict(), tmp_path, dtype=torch.bfloat16)
    assert state["state"][0]["exp_avg"].dtype == torch.bfloat16
    optimizer.load_state_dict(state)
    optimizer.step()
    assert optimizer.state[weight]["step"] == 302


@pytest.mark.parametrize("dtype", [np.float16, lambda name: "float16"])
def test_only_a_step_with_no_axes_is_spared(dtype):
    spared = {"step": np.array(1.0), "state.0.step": np.array(1.0), "a": {"step": np.array(1.0)}}
    cast = {"global_step": np.array(1.0), "b": {"step": np.ones(1)}, "c": {"step": [np.array(1.0)]}}
    found = tp.decode(tp.encode(spared | cast, dtype=dtype))
    assert_same(spared, {name: found[name] for name in spared})
    rounded = [found["global_step"], found["b"]["step"], found["c"]["step"][0]]
    assert {array.dtype for array in rounded} == {np.dtype("float16")}


@CALLS
def test_a_function_of_the_dotted_name(tmp_path, call):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model.register_buffer("router", 20 + torch.arange(4) / 100)
    value, names = (
        {"model": model.state_dict(), "more": [{3: torch.ones(1)}, torch.arange(2)]},
        set(),
    )

    def dtype(name):
        names.add(name)
        return None if "router" in name else torch.half if "bias" in name else torch.bfloat16

    found = call(value, tmp_path, dtype=dtype)
    assert names == {"model.router", "model.0.weight", "model.0.bias", "more.0.3"}
    assert_same(model.router, found["model"]["router"])
    assert_same(model[0].bias.detach().half(), found["model"]["0.bias"])
    assert_same(model[0].weight.detach().bfloat16(), found["model"]["0.weight"])
    assert tp.digest(found) == tp.digest(value, dtype=dtype)
    if call is saved:
        assert names < set(safetensors.torch.load_file(tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("dtype", "said"),
    [
        (lambda name: torch.int8, "must give None or a dtype of floats"),
        ({}.__getitem__, "KeyError"),
    ],
)
def test_a_function_that_fails_is_named(tmp_path, dtype, said):
    with pytest.raises(ValueError, match=f"dtype=.*{said}.* for 'a.w'"):
        tp.save({"a": {"w": np.ones(1)}}, tmp_path, dtype=dtype)
