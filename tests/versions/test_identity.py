"""A version keeps all that `encode` keeps: sharing, cycles, views and the attributes of tensors."""

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.versions import CountingStore


def value(flat, step):
    config, weight = {"step": step}, torch.nn.Parameter(flat[:30_000].view(100, 300))
    weight.no_decay, config["itself"] = step, config
    views = {"weight": weight, "twin": weight.detach(), "odd": flat[1 + step :: 7][:99]}
    return {"flat": flat, **views, "configs": [config, config]}


def check_identity(got, step):
    assert got["configs"][0] is got["configs"][1] is got["configs"][0]["itself"]
    assert got["weight"] is not got["twin"] and got["weight"].no_decay == step
    assert got["weight"].data_ptr() == got["twin"].data_ptr() == got["flat"].data_ptr()
    assert got["odd"].data_ptr() == got["flat"][1 + step :].data_ptr()


@pytest.mark.parametrize("options", [{}, {"compress": True, "full_every": 2}])
def test_identity_survives_deltas_and_restarts(tmp_path, options):
    flat, store = torch.randn(60_000), CountingStore(tmp_path)
    subscriber = tp.Subscriber(store, "t")
    for step in range(5):
        flat[step * 50] += 1
        for _ in range(2):  # the second is taken for a repeat
            tp.Publisher(tmp_path, "t", **options).publish(value(flat, step), step)
        assert subscriber.pull() == step and (store.moved() < 3000 or not step)
        assert_same(value(flat, step), subscriber.value)
        check_identity(subscriber.value, step)
        assert subscriber.changed == ["flat", "odd", "twin", "weight"]
    assert tp.Store(tmp_path).stats()["bytes"] < 3.1 * flat.nbytes


@pytest.mark.parametrize("target", ["own value", "views", "apart", "one view"])
def test_views_reach_a_target_by_deltas(tmp_path, target):
    def parts(flat):
        return {
            "flat": flat,
            "q": flat[:20_000].reshape(100, 200),
            "k": flat[20_000::2],
            "b": flat[:1] + 1,
        }

    flat, store = np.random.default_rng(0).random(60_000), CountingStore(tmp_path)
    publisher = tp.Publisher(tmp_path, "t")
    select = "k" if target == "one view" else None
    subscriber, own = tp.Subscriber(store, "t", select=select), parts(np.zeros(60_000))
    apart = {name: array.copy() for name, array in own.items()}
    own = {"views": own, "apart": apart, "one view": apart["k"]}.get(target)
    for step in range(1, 4):
        flat[step::9000] += 1
        publisher.publish(parts(flat))
        subscriber.pull(into=subscriber.value if own is None else own)
        expected = parts(flat)["k"] if select else parts(flat)
        assert tp.digest(subscriber.value if own is None else own) == tp.digest(expected)
        assert store.moved() < 3000 or step == 1
        assert step == 1 or subscriber.changed == (["value"] if select else ["flat", "k", "q"])


def test_an_array_becomes_a_view_and_back_and_is_quantized(tmp_path):
    flat = torch.randn(9000)
    publisher, subscriber = tp.Publisher(tmp_path, "t"), tp.Subscriber(tmp_path, "t")
    for part, options in [
        (flat[:500], {}),
        (flat[:500] + 1, {}),
        (flat[:500], {"quantize": 8}),
    ] * 2:
        publisher.publish({"flat": flat, "part": part}, **options)
        subscriber.pull()
        expected = tp.decode(tp.encode({"flat": flat, "part": part}, **options))
        assert tp.digest(subscriber.value) == tp.digest(expected)


def test_lazy_and_deferred_arrays_are_published(tmp_path):
    lazy = tp.decode(tp.encode({"w": torch.arange(9000.0)}), lazy=True)
    value = {
        **lazy,
        "late": tp.Deferred(lambda: torch.ones(9000), shape=(9000,), dtype=torch.float32),
    }
    publisher, subscriber = tp.Publisher(tmp_path, "t"), tp.Subscriber(tmp_path, "t")
    for _ in range(2):
        assert publisher.publish(value) == subscriber.pull()
        assert_same({"w": torch.arange(9000.0), "late": torch.ones(9000)}, subscriber.value)
