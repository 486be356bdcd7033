"""Many small values of any codec cost no more than the message's budget allows."""

import sys

import pytest

from tests.codecs.values import need
from tests.support.processes import python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads its memory from /proc")
def test_many_small_values_of_each_codec_stay_within_the_budget():
    for library in ("pandas", "pyarrow", "polars", "scipy", "PIL", "tensordict", "jax"):
        need(library)
    assert python("from tests.codecs.inflating import main; main()") == "all within the budget"
