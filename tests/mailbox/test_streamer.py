import json
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same


@dataclass
class Result:
    weights: object


class Node:
    def __init__(self, weight):
        self.weight, self.parent = weight, self


class Special(torch.Tensor):
    pass


@pytest.fixture
def hub():
    with tp.serve(uploads=True) as server:
        yield server


def carried(hub, payload, **options):
    light = tp.Streamer(tp.connect(hub.url), **options).detach("train", 1, payload)
    return light, tp.Streamer(hub, **options).attach("train", 1, light)


def test_only_the_containers_of_its_own_registry_are_opened(hub):
    registry, payload = tp.Registry(), [Result({"w": torch.ones(3)}), Node(torch.ones(2))]
    registry.register([Result, Node])
    assert tp.Streamer(hub).detach("train", 1, payload) is payload
    light, got = carried(hub, payload, registry=registry)
    assert type(light[0].weights["w"]) is type(light[1].weight) is str
    assert_same(payload, got)
    assert got[1].parent is got[1] is not payload[1]


def test_sharing_is_kept_and_costs_no_time(hub):
    plain, payload = [1], [torch.ones(1)]
    for _ in range(60):
        payload = OrderedDict(left=payload, right=payload, plain=plain)
    _, got = carried(hub, payload)
    assert got["left"] is got["right"] is not payload["left"] and got["plain"] is plain


def test_a_cycle_is_kept_and_so_is_a_deep_payload(hub):
    payload = OrderedDict(w=torch.ones(1))
    payload["again"] = [payload]
    _, got = carried(hub, payload)
    assert got["again"][0] is got and got["w"] == 1
    deep = torch.ones(1)
    for _ in range(1000):
        deep = [deep]
    _, got = carried(hub, deep)
    for _ in range(1000):
        (got,) = got
    assert got == 1


def test_a_tensor_that_is_a_key_stays_tied(hub):
    weight = torch.ones(2)
    light, got = carried(hub, OrderedDict([(weight, 1), ("w", weight)]))
    assert json.dumps(light) and next(iter(got)) is got["w"] and len(got) == 2


def test_it_quantizes_and_can_be_lazy(hub):
    payload = {"w": torch.linspace(-1, 1, 400_000)}
    _, got = carried(hub, payload, quantize=8, lazy=True)
    assert hub.stats()["bytes"] < 500_000
    assert 0 < (tp.fetch(got)["w"] - payload["w"]).abs().max() < 1 / 253


def test_dtype_goes_by_the_names_in_the_payload(hub):
    payload = {
        "router": torch.ones(2),
        "state": [{"step": torch.tensor(257.0), "w": torch.ones(2)}],
    }
    choices = {"state.0.w": torch.bfloat16, "state.0.step": torch.bfloat16}
    for dtype, router in (torch.bfloat16, torch.bfloat16), (choices.get, torch.float32):
        _, got = carried(hub, payload, dtype=dtype)
        (state,) = got["state"]
        assert (got["router"].dtype, state["w"].dtype, state["step"]) == (
            router,
            torch.bfloat16,
            257,
        )


def test_errors_name_the_path_in_the_payload(hub):
    payload = {"first": np.ones(2), "model": [{"w": torch.ones(2).as_subclass(Special)}]}
    for endpoint in (hub, tp.connect(hub.url)):
        with pytest.raises(tp.EncodeError, match=r'obj\["model"\]\[0\]\["w"\]'):
            tp.Streamer(endpoint).detach("train", 1, payload)
    with pytest.raises(tp.DecodeError, match=r'obj\["z"\]\["raw"\].*torch has no dtype'):
        carried(hub, {"a": np.ones(1), "z": {"raw": np.zeros(2, "V3")}})
    light = tp.Streamer(tp.connect(hub.url)).detach("train", 2, {"w": np.ones(1)})
    with pytest.raises(tp.DecodeError, match=r'obj\["v"\] names an array that was not sent'):
        tp.Streamer(hub).attach("train", 2, {**light, "v": light["w"] + "0"})
