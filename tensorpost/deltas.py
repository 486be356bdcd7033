"""`DeltaEncoder`: a delta for each new version of a value that changes in place."""

from __future__ import annotations

from typing import Any

from tensorpost.decoder import decode
from tensorpost.encoder import encode, encode_frames
from tensorpost.errors import DecodeError, UsageError


class DeltaEncoder:
    """Keeps one copy, on the CPU, of the version that it last encoded.

    `options` are those of `encode`, and hold for every message unless a call overrides them.
    The value may change as soon as a call returns.
    """

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._kept: list[Any] = []  # the last version, if there is one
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
        reusable = self._kept.pop() if self._kept and not self._lent else None
        self._kept, self._lent = [], False
        frames = encode_frames(obj, **shared)
        try:
            self._kept = [decode(frames, into=reusable, **shared)]
        except DecodeError:  # the structure has changed
            if reusable is None:
                raise
        if not self._kept:
            del reusable
            self._kept = [decode(frames, **shared)]
