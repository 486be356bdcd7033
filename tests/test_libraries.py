"""Other libraries' objects travel with only the line that the error gives."""

import datetime
import importlib
import re

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.registry.following import carried_by_advice

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
STEPS = np.arange(9.0)

# By name: the module, and a function that makes the value from it.
VALUES = {
    "cookies": ("http.cookies", lambda m: m.SimpleCookie("a=b")),
    "element": ("xml.etree.ElementTree", lambda m: m.fromstring("<a b='1'><c/></a>")),
    "signature": ("inspect", lambda m: m.signature(lambda a, b=1: 0)),
    "process": ("subprocess", lambda m: m.CompletedProcess(["make"], 0)),
    "stat": ("os", lambda m: m.stat(".")),
    "alias": ("typing", lambda m: [list[int], m.Sequence, NotImplemented]),
    "polynomial": ("numpy.polynomial", lambda m: m.Polynomial([1, 2])),
    "zone": ("dateutil.tz", lambda m: datetime.datetime(2020, 7, 1, tzinfo=m.gettz("Asia/Tokyo"))),
    "delta": ("dateutil.relativedelta", lambda m: m.relativedelta(months=1, weekday=m.MO)),
    "version": ("packaging.requirements", lambda m: m.Requirement("a>=1; python_version>'3'")),
    "sorted": ("sortedcontainers", lambda m: m.SortedDict({2: 1, 1: 2})),
    "expression": ("sympy", lambda m: m.sin(m.Symbol("x")) ** 2 + m.Rational(1, 3) + m.pi),
    "graph": ("networkx", lambda m: (g := m.MultiDiGraph([(1, 2), (1, 2)]), g.edges, g.degree)[1]),
    "quantity": ("pint", lambda m: m.Quantity(STEPS, "m/s")),
    "table": ("astropy.table", lambda m: m.QTable({"a": STEPS}, units={"a": "m"})),
    "config": ("omegaconf", lambda m: m.OmegaConf.create({"a": 1, "b": ["${a}"]})),
    "glm": ("statsmodels.api", lambda m: m.GLM(STEPS % 2, STEPS, m.families.Binomial()).fit()),
    "metrics": ("torchmetrics", lambda m: m.MetricCollection([m.MeanMetric()])),
    "url": ("yarl", lambda m: m.URL("http://127.0.0.1/a?b=1")),
}


def shown(value):
    return re.sub(r"0x\w+", "", repr(getattr(value, "params", value)))


@pytest.mark.parametrize("name", VALUES)
def test_a_value_prints_the_same(name):
    module, make = VALUES[name]
    value = make(pytest.importorskip(module))
    assert shown(carried_by_advice(value)[0]) == shown(value)


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_transformers_model_computes_the_same_and_keeps_its_ties(family):
    library = importlib.import_module("transformers")
    sizes = {"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = getattr(library, f"{family}Config")(**sizes, tie_word_embeddings=True)
    sent = library.AutoModelForCausalLM.from_config(config).eval()
    got, tokens = carried_by_advice(sent)[0], torch.ones(1, 3, dtype=torch.long)
    assert got.lm_head.weight is got.get_input_embeddings().weight
    output = sent(tokens, use_cache=False)
    assert_same(output.logits, got(tokens).logits)
    assert_same(output.logits, carried_by_advice(output)[0].logits)


def test_a_formula_model_needs_trust():
    formula, pandas = (pytest.importorskip(name) for name in ("statsmodels.formula.api", "pandas"))
    frame = pandas.DataFrame({"x": STEPS, "y": STEPS % 2})
    sent = formula.ols("y ~ x", frame).fit()
    with pytest.raises(tp.DecodeError, match="PandasData tried to evaluate text"):
        carried_by_advice(sent)
    got, _ = carried_by_advice(sent, trusted=[type(sent.model.data)])
    assert got.predict(frame).equals(sent.predict(frame))
