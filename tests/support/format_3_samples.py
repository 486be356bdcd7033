"""Values that need format 3. As a program, it writes those of their golden files that are absent."""

import collections
import datetime as dt
import decimal
import enum
import uuid
from pathlib import Path

import numpy as np
import torch

import tensorpost as tp
from tests.support import newer_samples, samples
from tests.support.newer_samples import LIBRARIES, Model, Pair, Plain, Record, Slotted, matrix

GOLDEN = Path(__file__).parents[1] / "golden" / "3"

Color, Row = enum.Enum("Color", "RED GREEN"), collections.namedtuple("Row", "a b")
REGISTRY = newer_samples.REGISTRY.copy()
for cls in (Color, Row):
    REGISTRY.register(cls, name=f"golden.{cls.__name__}")


def numbers():
    bounds = [255, 65535, 2**32 - 1, -128, -(2**15), -(2**31), -(2**63)]
    return [*([bound, *range(8)] for bound in bounds), [n / 4 for n in range(8)]]


def runs():
    nine = range(9)
    members = [{"id": n, "tags": ["a"] * (n % 3)} for n in nine]
    return {
        "picked": ["yes", None, (1, 2), Color.RED] * 10,
        "whole": [tuple(nine), set(nine), frozenset("abcdefgh"), dict.fromkeys(nine, 0.5)],
        "rows": [members, [(n, "a") for n in nine], [[n, 0.5] for n in nine]],
        "groups": [[kind(range(n)) for n in nine] for kind in (list, tuple, set, frozenset)],
        "dicts": [{n: "a"} for n in nine],
        "members again": [members[3], members[5]["tags"]],
    }


def typed_runs():
    makers = [
        lambda n: dt.datetime(2020, 1, 1 + n, tzinfo=dt.timezone.utc),
        lambda n: decimal.Decimal(n) / 4,
        lambda n: uuid.UUID(int=n),
        lambda n: Row(n, "a"),
        lambda n: Pair((n,)),
        lambda n: Plain(w=np.full(2, n)),
        lambda n: Slotted(a=n),
        lambda n: Model(a=n),
        Record,
    ]
    return [[make(n) for n in range(8)] for make in makers]


def views():
    table, tensor = matrix(), torch.arange(24.0).reshape(4, 6).t()
    weight = torch.nn.Parameter(tensor)
    return {
        "numpy": [table, table[::-1, 2], table.view("u1"), table[:], table],
        "torch": [tensor, tensor[1:3], weight, torch.nn.Parameter(tensor), weight],
    }


def attributes():
    weight = torch.nn.Parameter(torch.arange(3.0))
    weight.no_decay, weight.scale, weight.owner = True, torch.ones(2), [weight]
    return {"weight": weight, "again": weight}


VALUES = {
    "kinds": samples.portable_values,
    "numbers": numbers,
    "runs": runs,
    "typed-runs": typed_runs,
    "views": views,
    "attributes": attributes,
    **{name: getattr(newer_samples, name) for name in ("sharing", "cycles", "instances")},
    **{name: getattr(newer_samples, name) for name in ("constructed", "standard")},
}


def checkpoint():
    return {"views": views(), "attributes": attributes(), "runs": runs()}


def write():
    """A golden file is never rewritten, so this leaves alone each one that exists."""
    (GOLDEN / "libraries").mkdir(parents=True, exist_ok=True)
    builders = {**VALUES, **{f"libraries/{family}": build for family, build in LIBRARIES.items()}}
    for name, build in builders.items():
        if not (path := GOLDEN / f"{name}.tp").exists():
            path.write_bytes(tp.encode(build(), registry=REGISTRY))
    if not (path := GOLDEN / "checkpoint.safetensors").exists():
        tp.save(checkpoint(), path, registry=REGISTRY)


if __name__ == "__main__":
    write()
