"""Fuzz one parser with atheris. A finding is saved in the current folder, and ends the run."""

import argparse
import contextlib
import pkgutil
import random
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensorpost"]):
    import tensorpost

    for module in pkgutil.walk_packages(tensorpost.__path__, "tensorpost."):
        is_adapter = ".integrations." in module.name and not module.name.endswith(".fobs")
        if not (is_adapter or module.name.endswith("__main__")):
            with contextlib.suppress(ImportError):  # the codec of a library that is absent
                __import__(module.name)

from tests.fuzz import graph_targets
from tests.fuzz.targets import REGISTRY, TARGETS
from tests.fuzz.trees import reshaped

parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
parser.add_argument("target", choices=TARGETS)
parser.add_argument("--seconds", type=int, default=600)
arguments = parser.parse_args()

warnings.simplefilter("ignore")
presets = [tensorpost.preset(name) for name in ("sklearn", "scipy", "torch")]
for registry in (tensorpost, REGISTRY, graph_targets.REGISTRY):
    registry.register(presets)
target, corpus = TARGETS[arguments.target](), Path(tempfile.mkdtemp(prefix="tensorpost-fuzz-"))
for number, seed in enumerate(target.seeds()):
    (corpus / str(number)).write_bytes(seed)


def mutate(data, max_size, seed):
    if seed % 2 and data and hasattr(target, "reshapes"):
        return reshaped(data, random.Random(seed))[:max_size]
    return atheris.Mutate(data, max_size)


caps = ["-rss_limit_mb=2048", "-timeout=10", "-max_len=16384"]
atheris.Setup(
    [sys.argv[0], str(corpus), f"-max_total_time={arguments.seconds}", *caps],
    lambda data: data and target.check(data[0], data[1:]),
    custom_mutator=mutate,
)
atheris.Fuzz()
