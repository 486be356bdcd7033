"""Each piece of advice is tested by following it."""

import collections
import dataclasses
import re
import threading

import numpy as np
import pytest
import torch
from torch import nn

import tensorpost as tp
from tensorpost.registry.advice import unknown_types_error
from tensorpost.testing import assert_roundtrip, assert_same
from tests.registry.test_classes import Plain, Reduced, Slotted, Wrapper, having, registry_of
from tests.support.processes import python

ROWS = np.random.default_rng(0).normal(size=(40, 3))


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
    assert said.splitlines()[-1].startswith("import tensorpost, tests.registry.test_classes, torch")
    assert said.endswith("torch.nn.GELU, torch.relu])")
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
            exec(line := str(error).splitlines()[-1])
        assert tp.decode(tp.encode([Outer.Inner(), hook, len]))[1:] == [hook, len]
        print(line)
        """,
        torch=False,
    )
    assert said.strip() == "import tensorpost; tensorpost.register([Outer.Inner, hook, len])"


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


def test_a_transformers_model_keeps_its_tied_weights():
    from transformers import GPT2Config, GPT2LMHeadModel

    sent = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2)).eval()
    got, tokens = carried(sent), torch.ones(1, 3, dtype=torch.long)
    assert got.lm_head.weight is got.transformer.wte.weight
    output = sent(tokens)
    assert_same(output.logits, got(tokens).logits)
    assert_same(output.logits, carried(output).logits)


def test_fitted_estimators_predict_the_same():
    from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing

    voters = [
        ensemble.RandomForestClassifier(2),
        ensemble.HistGradientBoostingClassifier(max_iter=2),
        neighbors.KNeighborsClassifier(),
        linear_model.LogisticRegression(),
    ]
    sent = pipeline.make_pipeline(
        preprocessing.StandardScaler(),
        preprocessing.FunctionTransformer(np.tanh),
        ensemble.VotingClassifier([(str(n), v) for n, v in enumerate(voters)], voting="soft"),
    ).fit(ROWS, ROWS[:, 0] > 0)
    assert_same(sent.predict_proba(ROWS), carried(sent).predict_proba(ROWS))


def named(name, base):
    return type(name, (base,), {})


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).as_subclass(named("Tagged", torch.Tensor)),
        lambda: np.ones(2).view(named("Tagged", np.ndarray)),
        lambda: named("Bag", collections.OrderedDict)(a=1),
        lambda: named("Count", int)(3),
    ],
)
def test_the_plainer_value_travels(make):
    value = make()
    code = re.search(r"send (\S+) instead", refusal(value))[1]
    assert_roundtrip(eval(code, {"value": value, "torch": torch, "numpy": np}))


def test_a_wrapper_tensor_is_not_told_to_take_a_view():
    said = refusal(torch.Tensor._make_wrapper_subclass(Wrapper, (2,)))
    assert "as_subclass" not in said and "register([" not in said and "Decomposer[Wrapper]" in said


def test_hidden_state_is_sent_to_a_decomposer_or_left_out():
    lock = threading.Lock()
    said = refusal(having(Plain(), lock=lock))
    assert "hidden state" in said and said.endswith("test_classes.Plain])")

    class Fresh(tp.Decomposer[type(lock)]):
        decompose, recompose = staticmethod(lambda _: None), staticmethod(lambda _: lock)

    assert tp.encode(having(Plain(), lock=lock), registry=registry_of(Plain, Fresh))


def test_a_lambda_is_registered_under_a_name_and_a_method_goes_as_its_object(registry):
    function = lambda: 1  # noqa: E731
    code = re.search(r"call (.*?) on both sides", refusal(function, registry))[1]
    exec(code.replace("...", "app.one"), {"registry": registry, "function": function})
    assert_roundtrip(function, registry=registry)
    assert "bound method; send its object" in refusal([].append)


def test_a_class_made_in_a_function_goes_by_its_own_name(registry):
    @dataclasses.dataclass
    class Local:
        x: int

    exec(refusal(Local(1), registry).splitlines()[-1], {"registry": registry, "Local": Local})
    assert_roundtrip(Local(1), registry=registry)


def test_the_receiver_lists_all_that_it_lacks():
    value = [Plain(), Slotted(), torch.relu]
    message = tp.encode(value, registry=pasted(value))
    with pytest.raises(tp.UnknownTypeError, match=r"Plain, .*Slotted, torch\.relu are not"):
        tp.decode(message)
    said = str(unknown_types_error([f"\x1b{n}" for n in range(1500)]))
    assert said.isprintable() and "and 500 more" in said
