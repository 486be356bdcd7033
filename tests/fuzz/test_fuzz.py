"""A short, seeded run of each harness, with no atheris."""

import random

import pytest

from tests.fuzz.targets import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_inputs_raise_only_our_errors(name):
    target, chance = TARGETS[name](), random.Random(0)
    seeds = target.seeds()
    assert len(seeds) > 5
    for _ in range(600):
        data = bytearray(chance.choice(seeds))
        for _ in range(chance.randrange(3)):
            data[chance.randrange(min(len(data), 600))] = chance.randrange(256)
        target.check(data[0], bytes(data[1:]))
