"""`encode` and `encode_frames`."""

from __future__ import annotations

from typing import Any

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.buffers.body import MAX_CHUNK_SIZE
from tensorpost.buffers.digests import check_key
from tensorpost.buffers.memory import Bytes
from tensorpost.errors import UsageError, check_count, show_type
from tensorpost.objects.draft import Draft
from tensorpost.objects.flatten import Flattener
from tensorpost.objects.forwarding import settle_lazies
from tensorpost.objects.lazy import LazyLeaf
from tensorpost.objects.paths import first_paths, survey
from tensorpost.objects.shrink import shrink
from tensorpost.registry.registry import Registry, checked, default_registry
from tensorpost.transfer.log import log
from tensorpost.transfer.provider import Provider, offer_all
from tensorpost.wire.specs import ARRAY_KINDS

INLINE_LIMIT = 64 << 10


def encode(
    obj: Any,
    *,
    provider: Provider | None = None,
    receivers: int | None = None,
    inline_limit: int = INLINE_LIMIT,
    chunk_size: int | None = None,
    snapshot: bool = False,
    base: Any = None,
    compress: bool = False,
    registry: Registry | None = None,
    key: bytes | None = None,
    allow_pickle: bool = False,
) -> bytes:
    """Turn `obj` into a message. With a `provider`, large arrays are left with it."""
    draft = prepare(
        obj,
        provider,
        receivers,
        inline_limit,
        chunk_size,
        snapshot,
        base,
        compress,
        registry,
        key,
        allow_pickle,
    )
    message = draft.to_bytes()
    if provider is not None:
        offer_all(provider, draft.offers, receivers)
    return message


def encode_frames(
    obj: Any,
    *,
    provider: Provider | None = None,
    receivers: int | None = None,
    inline_limit: int = INLINE_LIMIT,
    chunk_size: int | None = None,
    snapshot: bool = False,
    base: Any = None,
    compress: bool = False,
    registry: Registry | None = None,
    key: bytes | None = None,
    allow_pickle: bool = False,
) -> list[Bytes]:
    """The same message as a list of buffers.

    Without `snapshot`, they are views of the arrays' memory, which must not be changed, resized or
    freed while they are in use.
    """
    draft = prepare(
        obj,
        provider,
        receivers,
        inline_limit,
        chunk_size,
        snapshot,
        base,
        compress,
        registry,
        key,
        allow_pickle,
    )
    pieces = draft.pieces(whole_arrays=True, snapshot=snapshot)
    frames = [piece.toreadonly() if isinstance(piece, memoryview) else piece for piece in pieces]
    if provider is not None:
        offer_all(provider, draft.offers, receivers)
    return frames


def prepare(
    obj: Any,
    provider: Provider | None = None,
    receivers: int | None = None,
    inline_limit: int = INLINE_LIMIT,
    chunk_size: int | None = None,
    snapshot: bool = False,
    base: Any = None,
    compress: bool = False,
    registry: Registry | None = None,
    key: bytes | None = None,
    allow_pickle: bool = False,
) -> Draft:
    """Everything but the attached body's digests, and the offer to the provider."""
    if provider is not None or receivers is not None:
        _check_provider(provider, receivers, inline_limit)
    if chunk_size is not None:
        check_count("chunk_size", chunk_size, 1, MAX_CHUNK_SIZE)
    if key is not None:
        check_key(key)
    flat = Flattener(default_registry if registry is None else checked(registry), allow_pickle)
    flat.run(obj)
    draft = Draft(flat, chunk_size, key)
    shrinks = compress or base is not None
    local: Any = range(len(flat.leaves))
    forwards = []
    if LazyLeaf in map(type, flat.leaves):
        forwards = settle_lazies(
            flat.leaves, None if snapshot or shrinks else provider, key is not None
        )
        local = [index for index in local if type(flat.leaves[index]) is not LazyLeaf]
    if shrinks:
        _shrink(draft, base, compress)
    if provider is None:
        draft.attach(local)
        return draft
    inline = _smallest(draft, local, inline_limit)
    draft.attach(sorted(inline))
    if len(inline) < len(local):
        draft.refer([index for index in local if index not in inline], snapshot)
    for forward in forwards:
        draft.forward(forward)
    return draft


def _check_provider(provider: Provider | None, receivers: int | None, inline_limit: int) -> None:
    if provider is None:
        raise UsageError("receivers= counts downloads from a provider; pass provider= too")
    if not isinstance(provider, Provider):
        raise UsageError(
            f"provider must be a Provider, not a {show_type(type(provider))}; "
            "use serve(), connect(url), Store(url) or MemoryProvider()"
        )
    check_count("inline_limit", inline_limit, 0)
    if receivers is not None:
        check_count("receivers", receivers, 1)


def _shrink(draft: Draft, base: Any, compress: bool) -> None:
    flat = draft.flat
    old, paths = {}, {}
    if base is not None:
        old = survey(base, flat.registry, "base")[0]
        paths = {
            i: p
            for i, p in first_paths(flat.outline()).items()
            if flat.leaves[i].spec.kind in ARRAY_KINDS
        }
        if paths and old.keys().isdisjoint(paths.values()):
            log().warning("base= has no array at any path of the value, so all are sent whole")
    try:
        draft.stored = shrink(dict(enumerate(flat.leaves)), paths, old, compress)
    except UnreadableError as error:
        raise draft.located(error) from error.__cause__


def _smallest(draft: Draft, indices: Any, room: int) -> set[int]:
    chosen = set()
    for index in sorted(indices, key=draft.stored_size):
        room -= draft.stored_size(index)
        if room < 0:
            break
        chosen.add(index)
    return chosen
