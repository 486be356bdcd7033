"""Telling whether a call will be over sooner than a thread could start it.

The calls for asyncio use a thread so that the loop stays free. For a small message that costs ten
times the work itself, so such a call runs in the loop. It must be sure to run none of the user's
code, to wait for nothing, and to touch only a few bytes.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import numpy as np

from tensorpost.engine import DecodeConfig, EncodeConfig
from tensorpost.wire.message import Message, open_message

if TYPE_CHECKING:
    from torch import Tensor

_BYTES = 64 << 10
_ITEM_BYTES = 256  # what each item counts for
_TREE_BYTES = 4 << 10


def is_brief_to_encode(value: object, config: EncodeConfig) -> bool:
    """Whether the value is a few plain items and small arrays on the host, with plain options."""
    if config.provider is not None or config.shrinks or config.dtype is not None or config.split:
        return False
    return _is_small(value)


def opened_if_brief(data: object, config: DecodeConfig) -> Message | None:
    """Return the opened message if decoding it is brief, and otherwise None."""
    if type(data) is not bytes or len(data) > _BYTES:
        return None
    if config.progress or config.device is not None or config.rename or config.arrays:
        return None
    message = open_message(data, config.limits, config.key)
    table = message.table
    if table.types or table.has_refs() or len(message.tree) > _TREE_BYTES:
        return None
    for entry in table.entries:
        # Another library, or one that is not loaded yet, may take seconds to make an array.
        kind = entry.spec.kind
        if (
            entry.encoding
            or entry.view
            or not (kind == "numpy" or (kind == "torch" and kind in sys.modules))
        ):
            return None
    return message if config.into is None or _is_small(config.into) else None


def _is_small(value: object) -> bool:
    torch = sys.modules.get("torch")
    pending, left = [value], _BYTES
    while pending:
        item = pending.pop()
        cls = type(item)
        if cls is dict or cls is list or cls is tuple:
            left -= _ITEM_BYTES * len(item)  # type: ignore[arg-type]
            if left >= 0:
                pending += item  # type: ignore[arg-type]
                pending += item.values() if isinstance(item, dict) else ()
        elif cls is str or cls is bytes:
            left -= len(item)  # type: ignore[arg-type]
        elif type(item) is np.ndarray and not item.dtype.hasobject:
            left -= item.nbytes
        elif torch is not None and cls is torch.Tensor:
            left -= _tensor_bytes(item)  # type: ignore[arg-type]
        elif not (cls is int or cls is float or cls is bool or item is None):
            return False
        if left < 0:
            return False
    return True


def _tensor_bytes(tensor: Tensor) -> int:
    is_plain = tensor.is_cpu and tensor.layout is sys.modules["torch"].strided and not vars(tensor)
    return tensor.nbytes if is_plain and not tensor.is_nested else _BYTES + 1
