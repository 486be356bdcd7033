"""What the presets hold, and torch's objects."""

import functools
import sys

import pytest
import torch
from torch import nn

import tensorpost as tp
from tensorpost.registry import hazards
from tensorpost.registry.names import label_of
from tensorpost.testing import assert_same
from tests.presets.forging import carried
from tests.support.processes import python

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_presets_go_together_and_hold_no_known_hazard(registry):
    for name in "sklearn", "scipy", "torch", "torch":
        members = registry.register(tp.preset(name))
        assert [label_of(m) for m in members if hazards.is_hazardous_name(label_of(m))] == []
        assert [m for m in members if isinstance(m, type) and hazards.is_hazardous_class(m)] == []
    for value in torch.load, torch.utils.data.DataLoader, torch.fx.GraphModule, nn.DataParallel:
        with pytest.raises(tp.EncodeError):
            tp.encode(value, registry=registry)


def test_a_preset_leaves_a_users_registration_alone(registry):
    registry.register(nn.ReLU, name="app.Activation")
    registry.register(tp.preset("torch"))
    assert b"app.Activation" in tp.encode([nn.ReLU(), nn.Tanh()], registry=registry)


def test_an_unknown_preset_or_a_missing_library_is_named(monkeypatch):
    with pytest.raises(tp.UsageError, match="the presets are 'sklearn'"):
        tp.preset("scikit-learn")
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(tp.MissingExtraError, match="pip install scikit-learn"):
        tp.preset("sklearn")


def test_an_error_names_a_preset_without_importing_its_library(registry):
    registry.register(thing := type("Thing", (), {}), name="sklearn.svm._classes.SVC")
    said = python(
        f"""
        import sys, tensorpost as tp
        try:
            tp.decode({tp.encode(thing(), registry=registry)!r})
        except tp.UnknownTypeError as error:
            print(str(error).splitlines()[-1], "sklearn" in sys.modules)
        """,
        torch=False,
    )
    assert said == 'import tensorpost; tensorpost.register(tensorpost.preset("sklearn")) False'


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 4, 0, activation="gelu"),
        lambda: nn.GRU(4, 2),
        lambda: nn.LazyLinear(2),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 2)),
        lambda: torch.optim.swa_utils.AveragedModel(nn.Linear(4, 2)),
    ],
)
def test_a_module_computes_the_same(make):
    sent = make()
    results = []
    for module in carried(sent, "torch"), sent:
        torch.manual_seed(0)
        results.append(module(torch.ones(3, 4)))
    assert_same(*results)


def test_training_helpers_and_distributions_travel():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.1)
    normal = torch.distributions.Normal(torch.zeros(2), 1)
    sent = [
        torch.optim.lr_scheduler.CyclicLR(optimizer, 0.1, 1, mode="exp_range"),
        torch.distributions.TransformedDistribution(normal, torch.distributions.ExpTransform()),
        torch.amp.GradScaler("cpu"),
        functools.partial(nn.LayerNorm, eps=1),
    ]
    scheduler, positive, scaler, make = carried(sent, "torch")
    assert scheduler.scale_fn(2) == 1 and make(2).eps == 1 and scaler.get_scale() == 65536
    assert_same(sent[1].log_prob(torch.ones(2)), positive.log_prob(torch.ones(2)))
