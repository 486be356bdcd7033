"""Each piece of advice is tested by following it."""

import collections
import dataclasses
import functools
import importlib
import json
import logging
import math
import operator
import os
import pathlib
import pickle
import re
import shutil
import subprocess
import threading

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn

import tensorpost as tp
from tensorpost.registry.advice import unknown_types_error
from tensorpost.registry.names import label_of
from tensorpost.testing import assert_roundtrip, assert_same
from tests.registry.test_classes import Plain, Reduced, Slotted, having, registry_of
from tests.registry.test_constructors import Rebuilt
from tests.support.processes import python


def refusal(value, registry=None):
    with pytest.raises(tp.EncodeError) as caught:
        tp.encode(value, registry=registry)
    return str(caught.value)


def pasted(value):
    """A registry on which the last line of the one error has been run."""
    registry = tp.Registry()
    exec(refusal(value, registry).splitlines()[-1], {"registry": registry})
    return registry


def carried(value):
    registry = pasted(value)
    message = tp.encode(value, registry=registry)
    assert not tp.inspect(message)["pickle"]
    return tp.decode(message, registry=registry)


def test_one_error_lists_every_type_however_deep():
    value = {"a": [having(Plain(), inner=Reduced(Slotted()))], "b": (nn.GELU, torch.relu, Plain())}
    said = refusal(value)
    assert said.startswith('cannot encode obj["a"][0]: ') and said.count("not registered") == 5
    assert 'preset("torch")' in said and said.endswith('tests.registry.test_classes.Slotted"])')
    assert_roundtrip(value, registry=pasted(value))


def test_the_line_works_in_a_script_for_its_own_classes():
    said = python(
        """
        import tensorpost as tp
        class Outer:
            class Inner: pass
        def hook(): pass
        try:
            tp.encode([Outer.Inner(), hook, len])
        except tp.EncodeError as error:
            exec(line := str(error).splitlines()[-1], {})
        assert tp.decode(tp.encode([Outer.Inner(), hook, len]))[1:] == [hook, len]
        print(line)
        """,
        torch=False,
    )
    assert said.strip().endswith('(["__main__.Outer.Inner", "__main__.hook", "builtins.len"])')


def test_a_model_goes_on_training_with_its_optimizer_and_scheduler():
    model = nn.Sequential(nn.LSTM(3, 4), nn.TransformerEncoderLayer(4, 2, 4, 0), nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    sent = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def step(model, optimizer, scheduler):
        optimizer.zero_grad()
        model[1:](model[0](torch.eye(3))[0])[0].sum().backward()
        optimizer.step()
        scheduler.step()
        return model.state_dict(), optimizer.param_groups[0]["lr"]

    step(*sent)
    got = carried(sent)
    assert_same(step(*sent), step(*got))
    assert got[2].optimizer is got[1]


def test_a_modules_paths_are_those_of_its_state_dict():
    sent, target = (nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(2))
    registry = pasted(sent)
    message = tp.encode(sent, registry=registry)
    assert tp.inspect(message)["arrays"][0]["path"] == 'obj["0"]["weight"]'
    tp.decode(message, registry=registry, into=target)
    assert_same(sent.state_dict(), target.state_dict())


class Tagged(torch.Tensor):
    pass


class Masked(np.ma.MaskedArray):
    pass


@pytest.mark.parametrize(
    "value", [torch.ones(2).as_subclass(Tagged), Masked([1, 2], mask=[0, 1]), Plain()], ids=type
)
def test_where_registering_works_nothing_else_is_offered(value):
    assert not re.search("allow_pickle|instead|delete", refusal(value))
    assert_roundtrip(value, registry=pasted(value))


def test_hidden_state_is_sent_to_a_decomposer_and_not_to_pickle():
    lock = threading.Lock()
    said = refusal(having(Plain(), lock=lock))
    assert "hidden state" in said and said.endswith('test_classes.Plain"])')
    assert "allow_pickle" not in said

    class Fresh(tp.Decomposer[type(lock)]):
        decompose, recompose = staticmethod(lambda _: None), staticmethod(lambda _: lock)

    assert tp.encode(having(Plain(), lock=lock), registry=registry_of(Plain, Fresh))


def test_a_lambda_needs_a_name(registry):
    function = lambda: 1  # noqa: E731
    assert "with a name=" in refusal(function) and "register(" not in refusal(function)
    assert_roundtrip(registry.register(function, name="app.one"), registry=registry)


def test_the_line_runs_for_what_no_import_reaches():
    @dataclasses.dataclass
    class Local:
        x: object

    def helper():
        pass

    made = collections.namedtuple("Renamed", "a")
    value = Local([made(1), helper, special.expit])
    assert_roundtrip(value, registry=pasted(value))
    with pytest.raises(tp.UsageError, match="pass the class or the function itself"):
        tp.register("app.make.<locals>.Other")


def look_up(target, name):
    return getattr(target, name)


def load(module):
    return importlib.import_module(module)


def load_indirectly(module):
    return load(module)


def run(command):
    from subprocess import call

    return call(command)


def fixed(target):
    return getattr(target, "size", 0) + len(os.path.join("a", "b"))


class Unpickling:
    def __setstate__(self, state):
        self.inner = pickle.loads(state)


class Importing:
    def __reduce__(self):
        return load, ("json",)


class ViaTorch:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (b"",)


HAZARDS = [eval, exec, getattr, open, __import__, os.system, os.remove, pickle.loads, str.format]
HAZARDS += [importlib.import_module, subprocess.Popen, subprocess.run, shutil.rmtree, torch.load]
HAZARDS += [
    np.load,
    np.fromfile,
    operator.attrgetter("a"),
    operator.methodcaller,
    pathlib.Path.unlink,
]
HAZARDS += [look_up, load, load_indirectly, run, Unpickling(), Importing(), ViaTorch()]
HAZARDS += [pathlib.Path("a").unlink, functools.reduce, torch.hub.load, logging.FileHandler]


@pytest.mark.parametrize("value", HAZARDS, ids=lambda value: label_of(value))
def test_what_evaluates_or_reaches_the_system_is_never_offered(value):
    with pytest.raises(tp.EncodeError) as caught:
        tp.encode({"f": value}, registry=tp.Registry())
    assert "register(" not in str(caught.value) and caught.value.missing == []
    assert "trusted" not in str(caught.value)


def test_harmless_functions_are_offered():
    value = [fixed, len, math.sqrt, operator.add, np.mean, str.lower, logging.getLogger("app")]
    assert carried(value) == value


def test_what_is_missing_can_live_in_a_config_file():
    value = [Plain(), Rebuilt(2), torch.relu]
    with pytest.raises(tp.EncodeError) as sent:
        tp.encode(value, registry=tp.Registry())
    message = tp.encode(value, registry=registry_of(json.loads(json.dumps(sent.value.missing))))
    with pytest.raises(tp.UnknownTypeError) as received:
        tp.decode(message, registry=tp.Registry())
    assert received.value.missing == sent.value.missing
    assert pickle.loads(pickle.dumps(received.value)).missing == sent.value.missing
    assert_same(value, tp.decode(message, registry=registry_of(received.value.missing)))


def test_a_senders_names_are_only_quoted():
    names = ["app.Net", "os.system", "builtins.eval()", "torch.load", "x\ntensorpost.register(y)"]
    error = unknown_types_error(names)
    assert "register(" not in str(error) and "'app.Net', 'os.system'" in str(error)
    assert error.missing == [names[0], names[-1]] and "trusts" in str(error)
    said = str(unknown_types_error([f"\x1b{n}" for n in range(1500)]))
    assert "\x1b" not in said and "and 500 more" in said
    assert "Upgrade tensorpost" in str(unknown_types_error(["tensorpost.pandas.Newer"]))


def test_the_receivers_line_offers_only_presets():
    value = [nn.Linear(1, 1), functools.partial(torch.relu), Plain()]
    with pytest.raises(tp.UnknownTypeError) as caught:
        tp.decode(tp.encode(value, registry=pasted(value)), registry=tp.Registry())
    line = str(caught.value).splitlines()[-1]
    assert line == 'import tensorpost; registry.register(tensorpost.preset("torch"))'


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("Net", "no module 'Net'"),
        ("json.Missing", "no attribute 'Missing'"),
        ("json..loads", "not a dotted name"),
        ("pip.__main__.x", "not a dotted name"),
        ("math.pi", "takes a class"),
        ("broken.Net", "No module named 'absent'"),
    ],
)
def test_a_bad_dotted_name_is_explained(name, said, registry, tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import absent")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tp.UsageError, match=said):
        registry.register([name])


def test_a_dotted_name_keeps_an_earlier_registration_and_adds_a_spelling():
    sender = registry_of(nn.ReLU, name="torch.nn.ReLU")
    receiver = registry_of(nn.ReLU, name="app.Activation")
    receiver.register(["torch.nn.ReLU", "typing.Dict"])
    assert type(tp.decode(tp.encode(nn.ReLU(), registry=sender), registry=receiver)) is nn.ReLU
    assert b"app.Activation" in tp.encode(nn.ReLU(), registry=receiver)
