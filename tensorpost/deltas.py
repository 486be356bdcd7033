"""`DeltaEncoder`: a delta for each new version of a value that changes in place."""

from __future__ import annotations

import contextlib
from typing import Any

from tensorpost.buffers.memory import Bytes
from tensorpost.decoder import decode
from tensorpost.encoder import encode, encode_frames
from tensorpost.encodings.planes import zstandard
from tensorpost.errors import DecodeError, UsageError
from tensorpost.wire.message import open_message
from tensorpost.wire.outline import Outline


class DeltaEncoder:
    """Keeps one copy, on the CPU, of the version that it last encoded.

    `options` are those of `encode`, and hold for every message unless a call overrides them.
    The value may change as soon as a call returns.
    """

    def __init__(self, **options: Any) -> None:
        zstandard()  # missed now, not at the second step
        self._options = options
        self._kept: list[Any] = []  # the last version, if there is one
        self._structure: list[Any] = []
        self._lent = False  # whether a provider may still be serving it

    def encode(self, obj: Any, **options: Any) -> bytes:
        """A delta from the previous version. The first message is a full one."""
        options = {**self._options, **options}
        if not self._kept:
            self._keep(obj, options)
            try:
                return self.encode_full(**options)
            except BaseException:
                self._kept.clear()
                raise
        message = encode(obj, base=self._kept[0], **{**options, "snapshot": True})
        self._keep(obj, options)
        return message

    def encode_full(self, **options: Any) -> bytes:
        """The last version in full, for a receiver that is new or has missed a step."""
        if not self._kept:
            raise UsageError("there is no version yet; call encode(obj) first")
        options = {**self._options, **options}
        self._lent |= options.get("provider") is not None
        return encode(self._kept[0], **options)

    def _keep(self, obj: Any, options: dict[str, Any]) -> None:
        shared = {name: options[name] for name in ("registry", "allow_pickle") if name in options}
        frames = encode_frames(obj, **shared)
        structure = _structure(frames)
        kept, self._kept = self._kept, []
        if kept and not self._lent and structure == self._structure:
            with contextlib.suppress(DecodeError):  # not everything can be filled in place
                self._kept = [decode(frames, into=kept[0], **shared)]
        kept.clear()  # before another copy is made
        self._kept = self._kept or [decode(frames, **shared)]
        self._structure, self._lent = structure, False


def _structure(frames: list[Bytes]) -> list[Any]:
    """What `into=` would not change in the kept copy: kinds, layouts, roles and ties."""
    message = open_message(frames)
    table = message.table
    return [
        (path, node.index, node.role, table.entries[node.index].spec.packed)
        for path, node in Outline(message.tree, table.types, len(table.entries)).entries()
    ]
