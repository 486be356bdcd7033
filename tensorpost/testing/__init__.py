"""Tools for testing your own types, backends and transports. The strategies need Hypothesis."""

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
