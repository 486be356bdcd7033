"""The digests of chunks, which are pieces of a body, and the header's MAC."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

import xxhash

from tensorpost.buffers.memory import SMALL, Bytes
from tensorpost.errors import require

XXH3 = "xxh3"
BLAKE3 = "blake3"
UNCHECKED = "unchecked"  # for other people's files; no message can name it
DIGEST_SIZES = {XXH3: 8, BLAKE3: 32}
MAC_SIZE = 32


class Hasher(Protocol):
    def update(self, data: Bytes, /) -> object: ...
    def digest(self) -> bytes: ...


class _NoHasher:
    def update(self, data: Bytes, /) -> None:
        pass

    def digest(self) -> bytes:
        return b""


def new_hasher(algorithm: str) -> Hasher:
    if algorithm == UNCHECKED:
        return _NoHasher()
    if algorithm == XXH3:
        return xxhash.xxh3_64()
    hasher: Hasher = require("blake3", "sign", "key=").blake3()
    return hasher


def digest(data: Bytes, algorithm: str = XXH3) -> bytes:
    if len(data) < 16 * SMALL and algorithm == XXH3:
        return xxhash.xxh3_64_digest(data)
    return digest_all((data,), algorithm)


def digest_all(pieces: Iterable[Bytes], algorithm: str = XXH3) -> bytes:
    hasher = new_hasher(algorithm)
    for piece in pieces:
        hasher.update(piece)  # unlike the one-shot call, this releases the GIL
    return hasher.digest()


def mac(key: bytes, *pieces: Bytes) -> bytes:
    import hashlib  # loads OpenSSL, which most programs never need
    import hmac

    # HMAC pads a key with zeros, so two keys that differ in trailing zeros would be one.
    signer = hmac.new(hashlib.sha256(key).digest(), digestmod="sha256")
    for piece in pieces:
        signer.update(piece)
    return signer.digest()


def mac_matches(claimed: Bytes, key: bytes, *pieces: Bytes) -> bool:
    import hmac

    return hmac.compare_digest(claimed, mac(key, *pieces))
