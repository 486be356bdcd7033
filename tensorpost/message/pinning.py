"""Keeping a tensor's memory in place for as long as a frame views it.

Holding a storage does not hold its memory: `resize_` frees that, as FSDP does between uses. torch's
own protection, which `.numpy()` applies, is for good and so breaks FSDP. A pin lasts only as long
as the frames. It takes the memory over, and leaves the storage with a pointer that it does not own.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter

import torch

from tensorpost.buffers.memory import Bytes, address_of, owner_of, view_at

_Key = tuple[int, int]  # a storage's id, and the address of its memory

_counts: Counter[_Key] = Counter()
_owners: dict[_Key, torch.UntypedStorage] = {}  # the storages that own the memory meanwhile
_lock = threading.RLock()  # a pin may be collected while its thread makes another


class _Pin:
    """While one lives, the storage's memory is not freed, and torch refuses to resize it."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        address, size = storage.data_ptr(), storage.nbytes()
        key = id(storage), address
        with _lock:
            _counts[key] += 1
            if key not in _owners:
                owner = torch._C._construct_storage_from_data_pointer(address, storage.device, size)
                _owners[key] = owner  # type: ignore[assignment]
                storage._swap_data_ptr_(owner)  # type: ignore[attr-defined]
        weakref.finalize(self, _unpin, storage, key).atexit = False


def _unpin(storage: torch.UntypedStorage, key: _Key) -> None:
    with _lock:
        _counts[key] -= 1
        if not _counts[key]:
            del _counts[key]
            owner = _owners.pop(key)
            if storage.data_ptr() == owner.data_ptr():  # `share_memory_` gives it other memory
                storage._swap_data_ptr_(owner)  # type: ignore[attr-defined]


def pinned(piece: Bytes) -> Bytes:
    """Return the same bytes, in a form that stays valid whatever is done to their tensor."""
    storage = owner_of(piece)
    if not isinstance(storage, torch.UntypedStorage) or storage.is_shared():
        return piece
    if not hasattr(storage, "_swap_data_ptr_"):  # older releases of torch cannot pin
        return bytes(piece)
    return view_at(address_of(piece), len(piece), _Pin(storage))
