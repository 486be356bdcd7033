import io
import json

import numpy as np
import pytest

import tensorpost as tp
from tests.codecs.values import need

FAILURES = {
    "json": lambda pd: json.loads("{"),
    "singular": lambda pd: np.linalg.inv(np.zeros((2, 2))),
    "axis": lambda pd: np.zeros(2).sum(3),
    "csv": lambda pd: pd.read_csv(io.StringIO("")),
    "date": lambda pd: pd.to_datetime("zz"),
    "merge": lambda pd: pd.DataFrame({"a": [1]}).merge(pd.DataFrame({"b": [1]})),
    "arrow": lambda pd: need("pyarrow").array(["a"]).cast("int8"),
    "text plus number": lambda pd: pd.Series(["a"]) + 1,
    "date as key": lambda pd: pd.Series([1], index=pd.to_datetime(["2020"]))["zz"],
}


@pytest.mark.parametrize("name", FAILURES)
def test_what_a_library_raises_travels_with_its_cause(name):
    pandas = need("pandas")
    with pytest.raises((ValueError, TypeError, KeyError)) as caught:
        FAILURES[name](pandas)
    sent, got = caught.value, tp.decode(tp.encode(caught.value))
    while sent is not None:
        assert (type(got), str(got)) == (type(sent), str(sent))
        sent, got = sent.__cause__, got.__cause__
