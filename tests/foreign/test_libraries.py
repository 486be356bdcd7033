"""The corpus's objects of third-party libraries, from the files that their users write."""

import sys

import pytest
import torch

import tensorpost as tp
from tests.support.frameworks import only_in_ci

only_in_ci("the corpus of libraries")
from tests.test_corpus import module  # noqa: E402 - it skips where there is no corpus

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
CASES = module("libraries").CASES


@pytest.fixture(scope="module")
def presets():
    registry = tp.Registry()
    registry.register([tp.preset(library) for library in ("sklearn", "scipy", "torch")])
    return registry


@pytest.mark.parametrize("name", [name for name in CASES if "10000" not in name])
def test_it_opens_with_the_presets_and_what_the_error_lists(name, presets, tmp_path):
    import joblib

    (build, behaves_alike), registry, path = CASES[name], presets.copy(), tmp_path / "file"
    dump = torch.save if name.startswith(("torch", "transformers")) else joblib.dump
    value, limit = build(), sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)  # joblib's pickler needs several frames for each level
    try:
        dump(value, path)
    finally:
        sys.setrecursionlimit(limit)
    try:
        tp.load(path, registry=registry)
    except tp.UnknownTypeError as error:
        registry.register(error.missing, trusted=name == "statsmodels.formula")
    found = tp.load(path, registry=registry)
    assert behaves_alike(value, found)
