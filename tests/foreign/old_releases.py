"""Writes one value of each library, with whatever releases are installed.

    python tests/foreign/old_releases.py tests/golden/pickles

The tests build the same values with today's releases, and compare. It runs on Python 2.7 too.
"""

import collections
import datetime as dt
import decimal
import fractions
import importlib
import os
import pickle
import sys


def numpy_values():
    import numpy as np

    grid = np.arange(12, dtype="f4").reshape(3, 4)
    return {
        "arrays": [grid, grid.T, np.arange(3000), np.zeros(2, "i4,f8"), np.array([1, None])],
        "times": np.array(["2020-01-02"], "M8[D]"),
        "scalars": [np.float32(1.5), np.int64(7), np.bool_(True)],
        "masked": np.ma.array([1.0, 2.0], mask=[False, True]),
        "random": np.random.RandomState(3),
        "standard": [dt.datetime(2020, 1, 2, 3, 4, 5, 6), dt.date(2020, 1, 2), dt.timedelta(3)],
        "numbers": [decimal.Decimal("1.10"), fractions.Fraction(1, 3), 1j, 10**30],
        "containers": [collections.OrderedDict(a=1), collections.deque([1], 3), {1}, bytearray(2)],
    }


def pandas_values():
    import numpy as np
    import pandas as pd

    days = pd.DatetimeIndex(
        np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "M8[ns]"), freq="D"
    )
    words = pd.Index(["a", "b", "c"], dtype=object)
    columns = [
        np.arange(3),
        np.arange(3.0),
        pd.Series(["x", None, "z"], words, dtype=object),
        pd.Categorical([1, 2, 1]),
        pd.array([1, None, 3], "Int32"),
        days.to_numpy(),
        days.tz_localize(dt.timezone.utc).array,
        np.arange(3).astype("m8[ns]"),
        pd.period_range("2020", periods=3, freq="M").array,
        pd.interval_range(0, 3).array,
        pd.arrays.SparseArray([0, 1, 0]),
        pd.array(["x", None, "z"], "string[python]"),
    ]
    return {
        "frame": pd.DataFrame(dict(enumerate(columns)), words),
        "series": pd.Series([1.0, 2.0, 3.0], days, name="loss"),
        "nested": pd.Series([1, 2], pd.MultiIndex.from_tuples([(1, 2), (1, 3)], names=["a", "b"])),
        "intervals": pd.Series([1, 2], pd.interval_range(0, 2)),
        "stamp": days[0],
    }


def scipy_values():
    import numpy as np
    import scipy.sparse

    matrix = scipy.sparse.csr_matrix(np.eye(4) + np.eye(4, k=1))
    return {
        name: matrix.asformat(name) for name in ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"]
    }


def sklearn_values():
    import numpy as np
    from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing, svm

    features = np.random.RandomState(0).rand(30, 3)
    models = {
        "pipeline": pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()),
        "forest": ensemble.RandomForestRegressor(2, max_depth=2, random_state=0),
        "neighbours": neighbors.KNeighborsRegressor(),
        "svm": svm.SVR(),
    }
    return {name: model.fit(features, features.sum(1)) for name, model in models.items()}


def torch_values():
    import torch

    grid = torch.arange(12.0).reshape(3, 4)
    return {
        "grid": grid,
        "views": [grid[1], grid.t(), grid[:, 1]],
        "others": [grid.bfloat16(), grid.long(), grid > 3, torch.nn.Parameter(grid.clone())],
        "small": [torch.Size([2, 3]), torch.float16, torch.device("cpu")],
    }


def write_all(folder):
    for library in "numpy", "pandas", "scipy", "sklearn", "torch":
        try:
            release = importlib.import_module(library).__version__.partition("+")[0]
        except ImportError:
            continue
        value = globals()[library + "_values"]()
        stem = os.path.join(folder, library + "-" + release)
        if library == "torch":
            torch = sys.modules["torch"]
            torch.save(value, stem + ".pt")
            torch.save(value, stem + ".legacy.pt", _use_new_zipfile_serialization=False)
        elif library == "sklearn":
            importlib.import_module("joblib").dump(value, stem + ".joblib", compress=3)
        else:
            with open(stem + ".pkl", "wb") as file:
                pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


if __name__ == "__main__":
    write_all(sys.argv[1])
