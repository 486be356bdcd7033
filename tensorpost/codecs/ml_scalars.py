"""The scalars of ml_dtypes."""

from __future__ import annotations

import ml_dtypes

from tensorpost.codecs.numpy_scalars import fixed_scalar
from tensorpost.wire.dtypes import ML_DTYPES_SIZES

DECOMPOSERS = [
    fixed_scalar(getattr(ml_dtypes, name), f"ml_dtypes.{name}")
    for name in ML_DTYPES_SIZES
    if hasattr(ml_dtypes, name)
]
