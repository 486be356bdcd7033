"""The scalars of ml_dtypes."""

from __future__ import annotations

import ml_dtypes

from tensorpost.codecs.numpy_scalars import FixedScalar
from tensorpost.wire.dtypes import ML_DTYPES_SIZES

DECOMPOSERS = [
    FixedScalar(getattr(ml_dtypes, name), f"ml_dtypes.{name}")
    for name in ML_DTYPES_SIZES
    if hasattr(ml_dtypes, name)
]
