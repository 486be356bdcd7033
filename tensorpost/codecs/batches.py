"""What the tokenizers and processors of transformers return. Both classes are `UserDict`s."""

from __future__ import annotations

from transformers.feature_extraction_utils import BatchFeature
from transformers.tokenization_utils_base import BatchEncoding

from tensorpost.codecs.wrappers import wrapper

DECOMPOSERS = [
    wrapper("tensorpost.transformers", cls, "data", dict) for cls in (BatchEncoding, BatchFeature)
]
