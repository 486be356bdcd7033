"""A short, seeded run of each harness, with no atheris."""

import random

import pytest

from tests.fuzz.targets import TARGETS
from tests.fuzz.trees import mutated

pytestmark = pytest.mark.filterwarnings("ignore")

# tests/codecs does this for each library's codecs, and skips those that are absent.
QUICK = [name for name in TARGETS if name not in ("codecs", "presets")]


@pytest.mark.parametrize("name", [*QUICK, pytest.param("presets", marks=pytest.mark.slow)])
def test_mutated_inputs_raise_only_our_errors(name):
    target, chance = TARGETS[name](), random.Random(0)
    seeds = target.seeds()
    assert len(seeds) > 5
    for _ in range(600):
        data = mutated(chance.choice(seeds), chance, hasattr(target, "reshapes"))
        target.check(data[0], data[1:])
