"""The translator of other tools' pickles."""

import contextlib
import io
import pickle
import pickletools

import numpy as np
import torch

import tensorpost as tp
from tests.foreign import old_releases


class Pickles:
    def __init__(self):
        self.options = {"registry": tp.Registry(), "limits": tp.Limits(max_bytes=256 << 20)}
        self.libraries = ["numpy", "torch"]
        self.options["registry"].register(tp.preset("torch"))
        with contextlib.suppress(ImportError):
            import pandas  # noqa: F401
            import sklearn  # noqa: F401

            self.libraries += ["pandas", "scipy", "sklearn"]
            self.options["registry"].register([tp.preset("sklearn"), tp.preset("scipy")])

    def seeds(self):
        made = [getattr(old_releases, f"{library}_values")() for library in self.libraries]
        values = [value for found in made for value in found.values()]
        values += [torch.nn.Linear(2, 2), np.random.default_rng(0), ValueError("x")]
        files = [pickletools.optimize(pickle.dumps(v, p)) for v in values for p in (2, 5)]
        for is_zip in (True, False):
            torch.save(made[1], file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
            files.append(file.getvalue())
        return [bytes([n]) + data for n, data in enumerate(files) if len(data) < 16_000]

    def check(self, mode, data):
        with contextlib.suppress(tp.DecodeError, EOFError):
            value = tp.load(io.BytesIO(data), lazy=mode % 4 == 0, **self.options)
            tp.fetch(value) if mode % 4 == 0 else None
