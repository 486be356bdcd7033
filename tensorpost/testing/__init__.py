"""Tools for testing your own types, backends and transports. The strategies need Hypothesis.

`assert_same` compares two values bit for bit. It uses none of the codecs, so it can find their
faults. The other assertions send values through the public calls, and then compare in that way.
"""

from tensorpost.testing.backends import assert_backend
from tensorpost.testing.contract import assert_transport
from tensorpost.testing.roundtrip import assert_roundtrip, assert_same
from tensorpost.testing.strategies import arrays, tensors, values

__all__ = [
    "arrays",
    "assert_backend",
    "assert_roundtrip",
    "assert_same",
    "assert_transport",
    "tensors",
    "values",
]
