"""The former home of these names."""

from tensorpost.engine.reading.sums import Comparison, have_same_bytes

__all__ = ["Comparison", "have_same_bytes"]
