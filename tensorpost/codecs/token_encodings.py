"""A fast tokenizer's `Encoding`, which a `BatchEncoding` holds. Its own state is JSON."""

from __future__ import annotations

from tokenizers import Encoding

from tensorpost.codecs.codec import Codec


def _recompose(state: bytes) -> Encoding:
    encoding = Encoding()
    encoding.__setstate__(state)
    return encoding


DECOMPOSERS = [Codec("tensorpost.tokenizers", Encoding, bytes, Encoding.__getstate__, _recompose)]
