"""A module target takes what `load_state_dict` takes. That call is the oracle here."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization

import tensorpost as tp
from tensorpost.testing import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "error::tensorpost.MismatchWarning"
)


class Stateful(nn.Linear):
    def __init__(self, state=None):
        super().__init__(3, 3)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Growing(nn.Module):
    def __init__(self, seen=None):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(2))
        self.register_buffer("seen", torch.empty(0) if seen is None else seen)

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "seen" in state:
            self.seen = torch.empty_like(state[prefix + "seen"])
        super()._load_from_state_dict(state, prefix, *rest)


class Renamed(nn.Linear):
    """Version 1 had a `kernel`, the other way round, and an `unused`."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2 and prefix + "kernel" in state:
            state[prefix + "weight"] = state.pop(prefix + "kernel").t()
            state.pop(prefix + "unused", None)
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def hooked(size):
    """A child's buffer, which a closure on the parent resizes."""
    net = nn.Sequential(nn.Module())
    net[0].register_buffer("cache", None if size is None else torch.rand(size))
    net._register_load_state_dict_pre_hook(
        lambda state, *_: setattr(net[0], "cache", torch.empty_like(state["0.cache"]))
    )
    return net


def halved():
    net = nn.Linear(2, 2)
    net._register_state_dict_hook(lambda _, state, *__: state.update(bias=state["bias"].half()))
    return net


def sparse(scale):
    net = nn.Linear(2, 2)
    net.register_buffer("graph", (torch.eye(3) * scale).to_sparse())
    return net


def used(module, *shape):
    module(torch.randn(shape))
    return module


def observing():
    observer = quantization.MovingAveragePerChannelMinMaxObserver
    return quantization.FakeQuantize(observer, qscheme=torch.per_channel_affine)


def quantized():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))


def lazy_net():
    return nn.Sequential(nn.LazyConv1d(4, 1), nn.LazyBatchNorm1d(), nn.LazyLinear(2))


CASES = {
    "extra dict": lambda: (Stateful({"n": 3, "t": [torch.rand(2)]}), Stateful({"n": 0})),
    "extra tensor": lambda: (Stateful(torch.rand(5)), Stateful(torch.zeros(1).long())),
    "extra bytes": lambda: (nn.Sequential(Stateful(bytes(9000))), nn.Sequential(Stateful())),
    "extra None": lambda: (Stateful(), Stateful(torch.ones(2))),
    "lazy": lambda: (used(lazy_net(), 2, 3, 5), lazy_net()),
    "resizing": lambda: (Growing(torch.arange(5)), Growing()),
    "shrinking": lambda: (Growing(), Growing(torch.rand(3))),
    "same size": lambda: (Growing(torch.rand(3)), Growing(torch.rand(3))),
    "hook": lambda: (hooked(4), hooked(1)),
    "hook on None": lambda: (hooked(4), hooked(None)),
    "observer": lambda: (used(observing(), 3, 5), observing()),
    "quantized": lambda: (quantized(), quantized()),
    "copies": lambda: (halved(), halved()),
    "sparse": lambda: (sparse(2), sparse(1)),
    "spectral": lambda: tuple(nn.utils.spectral_norm(nn.Linear(3, 3)) for _ in "12"),
    "old weight norm": lambda: (
        nn.utils.weight_norm(nn.Linear(3, 3)),
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    ),
    "scripted": lambda: (nn.Linear(2, 2), torch.jit.script(nn.Linear(2, 2))),
}


@pytest.mark.parametrize("way", ["decode", "load", "fetch"])
@pytest.mark.parametrize("case", CASES)
def test_it_ends_as_load_state_dict_leaves_it(case, way, tmp_path):
    (sender, target), (_, oracle) = CASES[case](), CASES[case]()
    oracle.load_state_dict(copy.deepcopy(sender.state_dict()))
    if way == "load":
        tp.save({"model": sender.state_dict()}, tmp_path)
        tp.load(tmp_path, into={"model": target})
    elif way == "fetch":
        tp.fetch(tp.decode(tp.encode(sender.state_dict()), lazy=True), into=target)
    else:
        tp.decode(tp.encode(sender.state_dict()), into=target)
    assert_same(dict(oracle.state_dict()), dict(target.state_dict()))


def test_a_lazy_module_keeps_its_parameters_and_its_dtype():
    sender, target = nn.Linear(3, 2), nn.LazyLinear(2, dtype=torch.float64)
    weight, message = target.weight, tp.encode(sender.state_dict())
    with pytest.raises(tp.DecodeError, match="cast=True"):
        tp.decode(message, into=target)
    tp.decode(message, into=target, cast=True, arrays="numpy")
    assert target.weight is weight and torch.equal(weight, sender.weight.double())
    assert target(torch.ones(3).double()).shape == (2,)


def test_a_loader_takes_the_keys_of_its_old_version_only():
    old = {"kernel": torch.rand(3, 2), "bias": torch.rand(2), "unused": torch.ones(1)}
    target = Renamed(3, 2)
    before, address = target.weight.detach().clone(), target.weight.data_ptr()
    with pytest.raises(tp.DecodeError, match=r'nothing was written.*\n.*"stale"[^\n]*$'):
        tp.decode(tp.encode({**old, "stale": torch.ones(1)}), into=target)
    new = target.state_dict()
    new["kernel"] = new.pop("weight").t()
    with pytest.raises(tp.DecodeError, match="kernel"):
        tp.decode(tp.encode(new), into=target)
    assert torch.equal(target.weight, before)
    tp.decode(tp.encode(old), into=target)
    assert torch.equal(target.weight, old["kernel"].t()) and target.weight.data_ptr() == address


def test_hooks_run_once_and_see_the_new_values():
    sender, target, seen = nn.Linear(2, 2), nn.Linear(2, 2), []
    target.register_load_state_dict_post_hook(lambda module, _: seen.append(module.bias.tolist()))
    tp.decode(tp.encode(sender.state_dict()), into=target)
    assert seen == [sender.bias.tolist()]


def test_a_mismatch_leaves_a_module_with_a_loader_as_it_was():
    target = hooked(2)
    cache = target[0].cache
    with pytest.raises(tp.DecodeError, match="nothing was written"):
        tp.decode(tp.encode({"0.cache": torch.ones(5), "stale": torch.ones(1)}), into=target)
    assert target[0].cache is cache and cache.shape == (2,)


def test_only_a_loader_resizes():
    with pytest.raises(tp.DecodeError, match=r"nothing was written(.|\n)*running_mean"):
        message = tp.encode(nn.BatchNorm1d(3, affine=False).state_dict())
        tp.decode(message, into=nn.BatchNorm1d(4, affine=False), strict=False)
    with pytest.raises(tp.DecodeError, match=r"load_state_dict failed.*partly written"):
        target = nn.BatchNorm1d(4, affine=False)
        target.register_load_state_dict_pre_hook(lambda *_: None)
        tp.decode(message, into=target)


@pytest.mark.parametrize("has_state", [True, False])
def test_extra_state_on_one_side_only_is_a_mismatch(has_state):
    modules = [nn.Linear(3, 3), Stateful("mine")]
    sender, target = modules if has_state else modules[::-1]
    with pytest.raises(tp.DecodeError, match="_extra_state"):
        tp.decode(tp.encode(sender.state_dict()), into=target)
    with pytest.warns(tp.MismatchWarning) as caught:
        tp.decode(tp.encode(sender.state_dict()), into=target, strict=False)
    keys = caught[0].message.missing, caught[0].message.unexpected
    assert keys[not has_state] == ["_extra_state"] and not keys[has_state]
    assert torch.equal(target.bias, sender.bias) and modules[1].state == "mine"


def tied_net():
    net = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9), nn.Linear(4, 9))
    net[2].weight = net[0].weight
    net[3].weight = nn.Parameter(net[0].weight.data, requires_grad=False)  # tied by its storage
    return net


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("left_out", [(), ("2.weight", "3.weight"), ("0.weight",)])
def test_a_meta_module_is_materialized_with_its_ties(left_out, mode):
    sent = tied_net().state_dict()
    with torch.device("meta"):
        target = tied_net()
    optimizer = torch.optim.SGD(target.parameters(), lr=1)
    target[0].weight.note = "kept"
    with mode():
        tp.decode(tp.encode({k: v for k, v in sent.items() if k not in left_out}), into=target)
    assert_same(dict(sent), dict(target.state_dict()), ties=True)
    assert target[0].weight is target[2].weight and target[0].weight.note == "kept"
    assert type(target[3].weight) is nn.Parameter and not target[3].weight.requires_grad
    target[:3](torch.arange(9)).square().sum().backward()
    optimizer.step()
    assert not torch.equal(target[0].weight, sent["0.weight"])


def test_a_meta_module_stays_so_where_nothing_was_read():
    sent = nn.Sequential(nn.Linear(2, 2)).state_dict()
    target = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to("meta", torch.bfloat16)
    damaged = bytearray(tp.encode(sent))
    damaged[-1] ^= 1
    with pytest.warns(tp.MismatchWarning):
        with pytest.raises(tp.CorruptError):
            tp.decode(damaged, into=target, strict=False, cast=True)
        assert target[0].weight.is_meta
        tp.decode(tp.encode(sent), into=target, strict=False, cast=True)
    assert torch.equal(target[0].weight, sent["0.weight"].bfloat16()) and target[1].weight.is_meta


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.LSTM(3, 2), (4, 3)),
        (lambda: nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last), (1, 3, 4, 4)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), (3, 4)),
        (lambda: nn.LazyLinear(2), (3, 4)),
        (observing, (3, 5)),
    ],
)
def test_a_materialized_module_computes_the_same(make, shape):
    sender, batch = used(make(), *shape), torch.randn(shape)
    with torch.device("meta"):
        target = make()
    tp.decode(tp.encode(sender.state_dict()), into=target)
    assert torch.equal(sender(batch)[0], target(batch)[0])


def test_two_meta_modules_can_take_one_state_dict():
    sent = nn.Linear(2, 2).state_dict()
    targets = [nn.Linear(2, 2, device="meta") for _ in "12"]
    tp.decode(tp.encode([sent, sent], shared=True), into=targets)
    assert all(torch.equal(target.bias, sent["bias"]) for target in targets)


def test_buffers_that_no_state_dict_holds_are_computed_or_reported():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            for name in ("filled", "assigned", "forgotten"):
                self.register_buffer(name, torch.zeros(2), persistent=False)

        def reset_parameters(self):
            super().reset_parameters()
            if hasattr(self, "filled"):
                self.filled.fill_(1)
                self.assigned = torch.arange(2.0)

    sent = Masked().state_dict()
    with torch.device("meta"):
        target = nn.Sequential(Masked())
    with pytest.raises(tp.DecodeError, match=r"(?s)nothing was written.*device: 0\.forgotten;"):
        tp.decode(tp.encode(sent), into=target, rename=lambda key: "0." + key)
    assert target[0].weight.is_meta
    with pytest.warns(UserWarning, match=r"meta device: 0\.forgotten;") as caught:
        tp.decode(tp.encode(sent), into=target, rename=lambda key: "0." + key, strict=False)
    assert (target[0].filled.tolist(), target[0].assigned.tolist()) == ([1, 1], [0, 1])
    assert_same(dict(sent), dict(target[0].state_dict()))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("compress", [False, True])
def test_a_tied_weight_may_come_twice_if_the_two_are_equal(compress):
    sent = {key: tensor.clone() for key, tensor in tied_net().state_dict().items()}
    target = tied_net()
    tp.decode(tp.encode(sent, compress=compress), into=target)
    assert_same(sent, dict(target.state_dict()))
    tp.read(io.BytesIO(tp.encode(sent)), into=(streamed := tied_net()))  # it cannot look ahead
    assert_same(sent, dict(streamed.state_dict()))
    sent["2.weight"][8, 3] += 1
    with pytest.raises(tp.DecodeError, match="tied"):
        tp.read(io.BytesIO(tp.encode(sent)), into=streamed)
    sent["2.bias"] += 1
    with pytest.raises(tp.DecodeError, match=r'"2.weight"\]: tied'):
        tp.decode(tp.encode(sent, compress=compress), into=target)
    assert not torch.equal(target[2].bias, sent["2.bias"])
    with pytest.warns(tp.MismatchWarning, match=r"1 unexpected key \(2.weight\)"):
        tp.decode(tp.encode(sent, compress=compress), into=target, strict=False)
    assert torch.equal(target[2].weight, sent["0.weight"])


def test_a_compiled_module_takes_its_own_keys_and_its_inner_modules():
    def make(compiled):
        net = nn.Sequential(nn.Linear(2, 2), Stateful(torch.rand(1)))
        if compiled == "part":
            net[1] = torch.compile(net[1], backend="eager")
        return torch.compile(net, backend="eager") if compiled == "whole" else net

    for theirs in (None, "whole", "part"):
        for ours in ("whole", "part")[: 1 if theirs == "whole" else 2]:
            sender, target = make(theirs), make(ours)
            tp.decode(tp.encode(sender.state_dict()), into=target)
            assert_same([*sender.state_dict().values()], [*target.state_dict().values()])
    old, new, target = nn.Linear(2, 2), nn.Linear(2, 2), torch.compile(nn.Linear(2, 2))
    with pytest.warns(tp.MismatchWarning, match=r"1 missing key \(bias\)"):
        tp.decode(tp.encode({"weight": old.weight}), into=target, strict=False)
    tp.decode(tp.encode(old.state_dict()), into=target)
    tp.decode(tp.encode(new.state_dict(), base=old.state_dict()), base=target, into=target)
    assert torch.equal(target.weight, new.weight)
