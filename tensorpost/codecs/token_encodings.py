"""A fast tokenizer's `Encoding`, which a `BatchEncoding` holds. Its own state is JSON."""

from __future__ import annotations

from typing import Any

from tokenizers import Encoding

from tensorpost.codecs.parts import content_of
from tensorpost.codecs.simple import fallback


def _recompose(state: Any) -> Any:
    encoding: Any = Encoding()
    encoding.__setstate__(bytes(content_of(state)))
    return encoding


DECOMPOSERS = [fallback("tokenizers", Encoding, lambda e: e.__getstate__(), _recompose)]
