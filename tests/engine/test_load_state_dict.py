"""A differential test: `into=` a module ends as `load_state_dict` would, whatever its hooks do."""

import collections
import io
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorpost as tp
from tensorpost.testing import assert_same

pytestmark = pytest.mark.filterwarnings("error::tensorpost.MismatchWarning")


class Part(nn.Linear):
    _version = 3

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("seen", torch.rand(2))
        self.log = []


def transposes(part, state, prefix, *_):
    state[prefix + "weight"] = state[prefix + "weight"].t()


def scales_in_place(part, state, prefix, *_):
    state[prefix + "bias"].mul_(2)


def blends_with_the_old(part, state, prefix, *_):
    state[prefix + "bias"] = (state[prefix + "bias"] + part.bias.detach()) / 2


def skips(part, state, prefix, *_):
    state[prefix + "bias"] = part.bias.detach().clone()


def drops(part, state, prefix, *_):
    del state[prefix + "seen"]


def resizes(part, state, prefix, *_):
    state[prefix + "seen"] = state[prefix + "seen"].repeat(2)
    part.seen = torch.empty(len(state[prefix + "seen"]))


def migrates(part, state, prefix, metadata, *_):
    part.log.append(metadata.get("version"))
    if metadata.get("version", 1) < 3:
        state[prefix + "weight"] = state[prefix + "weight"] + 1


def renames(part, state, prefix, *_):
    part.log.append("renames")
    if prefix + "old" in state:
        state[prefix + "bias"] = state.pop(prefix + "old")


def widens(part, state, prefix, *_):
    state[prefix + "bias"] = state[prefix + "bias"].double()


LOADERS = [transposes, scales_in_place, blends_with_the_old, skips, drops, resizes, migrates]
LOADERS += [renames, widens]


def overriding(loader):
    def load(self, *arguments):
        loader(self, *arguments)
        Part._load_from_state_dict(self, *arguments)

    return type("Overriding", (Part,), {"_load_from_state_dict": load})()


def build(seed, values, hooked=True):
    """The same seed gives the same structure, and the same `values` the same tensors."""
    draw, parts = random.Random(seed), []
    torch.manual_seed(values)
    for _ in range(3):
        loader, way = draw.choice(LOADERS), draw.choice(["none"] * 3 + ["hook", "method"])
        parts.append(overriding(loader) if way == "method" and hooked else Part())
        if way == "hook" and hooked:
            parts[-1].register_load_state_dict_pre_hook(loader)
    net = nn.Sequential(parts[0], nn.BatchNorm1d(3), nn.Sequential(*parts[1:]))
    first, second = draw.sample(parts, 2)
    link = draw.choice(["none", "none", "tie", "view", "meddle", "excuse", "peek"])
    if link == "tie":
        second.weight = first.weight
    elif link == "view":
        second.bias = nn.Parameter(first.weight.data[1])
    elif link == "meddle" and hooked:
        first.register_load_state_dict_post_hook(
            lambda *_: second.bias.data.add_(1) is None or None
        )
    elif link == "excuse" and hooked:
        net.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    elif link == "peek" and hooked:
        first.register_load_state_dict_pre_hook(lambda *_: first.log.append(second.bias.tolist()))
    return net


def checkpoint(seed):
    draw, state = random.Random(-seed), build(seed, 1, hooked=False).state_dict()
    change = draw.choice(["none", "none", "plain", "old version", "old key", "lacks", "stray"])
    part = draw.choice(["0", "2.0", "2.1"])
    if change == "plain":
        state = {key: value for key, value in state.items() if "num_batches" not in key}
    elif change == "old version":
        state._metadata[part]["version"] = 2
    elif change == "old key":
        state[part + ".old"] = state.pop(part + ".bias")
    elif change == "lacks":
        del state[draw.choice([part + ".seen", "1.num_batches_tracked"])]
    elif change == "stray":
        state[part + ".stray"] = torch.ones(1)
    return state


def by_decode(state, net, folder):
    tp.decode(tp.encode(state), into=net)


def by_read(state, net, folder):
    tp.read(io.BytesIO(tp.encode(state, compress=True)), into=net)


def by_load(state, net, folder):
    tp.save({"model": state, "step": 1}, folder)
    tp.load(folder, into={"model": net})


def by_fetch(state, net, folder):
    tp.fetch(tp.decode(tp.encode(state), lazy=True), into=net)


@pytest.mark.parametrize("way", [by_decode, by_read, by_load, by_fetch])
def test_any_mix_of_hooks_ties_and_checkpoints(way, tmp_path):
    outcomes = collections.Counter()
    start = 1000 * len(way.__name__)
    for seed in range(start, start + (120 if way is by_decode else 25)):
        ours, theirs = build(seed, 2), build(seed, 2)
        try:
            theirs.load_state_dict(checkpoint(seed))
        except (RuntimeError, KeyError):
            with pytest.raises(tp.DecodeError) as caught:
                way(checkpoint(seed), ours, tmp_path)
            if "nothing was written" in str(caught.value):
                assert_same(build(seed, 2).state_dict(), ours.state_dict())
            outcomes["refused"] += 1
            continue
        way(checkpoint(seed), ours, tmp_path)
        for (name, wanted), found in zip(
            theirs.state_dict().items(), ours.state_dict().values(), strict=True
        ):
            assert torch.equal(wanted, found), (seed, name)
        logs = [[getattr(part, "log", None) for part in net.modules()] for net in (ours, theirs)]
        assert logs[0] == logs[1], seed
        outcomes["loaded"] += 1
    assert min(outcomes["refused"], outcomes["loaded"]) >= 3


@pytest.mark.parametrize(
    "options", [{"select": "module"}, {"rename": lambda key: key.removeprefix("module.")}]
)
def test_a_loader_gets_its_version_through_select_and_rename(options):
    sent = nn.ModuleDict({"module": nn.Sequential(Part())}).state_dict()
    target = nn.Sequential(overriding(migrates))
    tp.decode(tp.encode(sent), into=target, **options)
    assert target[0].log == [3] and torch.equal(target[0].weight, sent["module.0.weight"])


def test_only_what_follows_the_first_hook_is_not_filled_in_place():
    sent, target = (nn.Sequential(Part(), checkpoint_wrapper(Part()), Part()) for _ in "12")
    target[2].register_load_state_dict_pre_hook(renames)
    got, own = tp.decode(tp.encode(sent.state_dict()), into=target), target.state_dict()
    in_place = {key[0] for key in own if got[key].data_ptr() == own[key].data_ptr()}
    assert in_place == {"0", "1"}
    assert_same(sent.state_dict(), own)


@pytest.mark.parametrize("strict", [True, False])
def test_a_module_with_its_own_load_state_dict_is_called_as_a_user_would_call_it(strict):
    class Prefixed(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict({key.removeprefix("net."): t for key, t in state.items()})

    sent, target = nn.ModuleDict({"net": nn.Linear(2, 2)}), Prefixed(2, 2)
    tp.decode(tp.encode(sent.state_dict()), into=target, strict=strict)
    assert torch.equal(target.weight, sent["net"].weight)


def test_a_state_dict_that_shows_a_view_is_not_written_through():
    sent, target = nn.Linear(2, 2), nn.Linear(2, 2)
    target._register_state_dict_hook(lambda _, state, *__: state.update(weight=state["weight"].t()))
    tp.decode(tp.encode(sent.state_dict()), into=target)
    assert torch.equal(target.weight, sent.weight)


def test_a_scalar_takes_one_element():
    target = nn.ParameterDict({"t": nn.Parameter(torch.zeros(()))})
    tp.decode(tp.encode({"t": torch.ones(1)}), into=target)
    assert target["t"] == 1


def test_a_renamed_tensor_of_another_dtype_needs_cast():
    sent, target = Part().state_dict(), overriding(renames)
    sent["old"], before = sent.pop("bias").double(), target.weight.clone()
    with pytest.raises(tp.DecodeError, match=r"(?s)nothing was written.*float64.*cast=True"):
        tp.decode(tp.encode(sent), into=target)
    assert torch.equal(target.weight, before)
    tp.decode(tp.encode(sent), into=target, cast=True)
    assert torch.equal(target.bias, sent["old"].float())


def test_what_a_loader_leaves_over_is_a_warning_without_strict():
    sent, target = Part().state_dict(), overriding(drops)
    with pytest.warns(tp.MismatchWarning, match=r"1 missing key \(seen\) and 1 unexpected"):
        tp.decode(tp.encode({**sent, "stray": torch.ones(1)}), into=target, strict=False)
    assert torch.equal(target.weight, sent["weight"])


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Parameter(torch.randn(6, 2))
        self.q = nn.Parameter(self.qkv.data[:2])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_views_in_a_module_must_agree(device):
    sent = {key: tensor.clone() for key, tensor in Fused().state_dict().items()}
    with torch.device(device):
        target = Fused()
    with pytest.raises(tp.DecodeError, match=r"(?s)nothing was written.*tied"):
        tp.decode(tp.encode({**sent, "q": sent["q"] + 1}), into=target)
    tp.decode(tp.encode(sent), into=target)
    assert torch.equal(target.qkv, sent["qkv"]) and target.q.data_ptr() == target.qkv.data_ptr()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "hold", [lambda t: t, lambda t: {"in": [t]}, lambda t: collections.UserList([t])]
)
def test_a_meta_tensor_that_nothing_would_fill_is_refused(hold, hooked):
    with torch.device("meta"):
        target = overriding(renames) if hooked else Part()
        target.mixing = hold(torch.eye(2))
    with pytest.raises(tp.DecodeError, match="meta device: mixing;"):
        tp.decode(tp.encode(Part().state_dict()), into=target)
    assert hooked or target.weight.is_meta


def test_a_meta_module_gets_what_its_loaders_make_and_a_counter():
    sent = nn.Sequential(Part(), nn.BatchNorm1d(3)).state_dict()
    sent = {key: tensor for key, tensor in sent.items() if "num_batches" not in key}
    with torch.device("meta"):
        target = nn.Sequential(overriding(transposes), nn.BatchNorm1d(3))
    tp.decode(tp.encode(sent), into=target)
    assert torch.equal(target[0].weight, sent["0.weight"].t())
    assert target[1].num_batches_tracked.item() == 0


@pytest.mark.parametrize("strict", [True, False])
def test_a_model_that_hooks_keep_offloaded_is_refused(strict):
    target, real = nn.Linear(2, 2, device="meta"), nn.Linear(2, 2).state_dict()
    target.register_forward_pre_hook(lambda m, _: m.load_state_dict(real, assign=True) and None)
    target.register_forward_hook(lambda m, *_: m.to("meta") and None)
    with pytest.raises(tp.DecodeError, match="offloaded"):
        tp.decode(tp.encode(real), into=nn.Sequential(target), rename="0.".__add__, strict=strict)


@pytest.mark.slow
def test_a_model_that_accelerate_offloads_is_refused():
    accelerate = pytest.importorskip("accelerate")
    target = accelerate.cpu_offload(nn.Sequential(nn.Linear(2, 2)), execution_device="cpu")
    with pytest.raises(tp.DecodeError, match="offloaded"):
        tp.decode(tp.encode(nn.Sequential(nn.Linear(2, 2)).state_dict()), into=target)


def test_a_parameter_with_its_own_copy_is_asked_to_copy():
    class Doubling(nn.Parameter):
        def copy_(self, other):
            return super().copy_(2 * other)

    target = nn.ParameterDict({"w": Doubling(torch.zeros(2))})
    tp.decode(tp.encode({"w": torch.ones(2)}), into=target)
    assert target["w"].tolist() == [2, 2]


def test_a_loader_does_not_change_an_array_that_was_tied_to_its_own():
    sent = Part().state_dict()
    message = tp.encode({"model": sent, "average": sent["bias"]})
    got = tp.decode(message, into={"model": overriding(scales_in_place), "average": ...})
    assert torch.equal(got["average"], sent["bias"])
