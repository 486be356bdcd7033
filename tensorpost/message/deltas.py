"""`DeltaEncoder`: a delta for each new version of a value that changes in place."""

from __future__ import annotations

import contextlib

from tensorpost.buffers.memory import Bytes
from tensorpost.encodings.planes import zstandard
from tensorpost.engine import DEFAULT_DECODE, DEFAULT_ENCODE, EncodeConfig, EncodeOptions, write
from tensorpost.errors import DecodeError, UsageError
from tensorpost.message.decoder import decode_with
from tensorpost.message.encoder import InFrames, encode_with
from tensorpost.options import Unpack
from tensorpost.wire.message import open_message
from tensorpost.wire.nodes import ArrayNode
from tensorpost.wire.outline import read_outline
from tensorpost.wire.paths import arrays


class DeltaEncoder:
    """Keeps one copy, on the CPU, of the version that it last encoded.

    `options` are those of `encode`, and hold for every message unless a call overrides them.
    The value may change as soon as a call returns.

    Example: `message = encoder.encode(model.state_dict())`, after each step of training.
    """

    def __init__(self, **options: Unpack[EncodeOptions]) -> None:
        self._config = _checked(DEFAULT_ENCODE, options)
        zstandard()  # missed now, not at the second step
        self._kept: list[object] = []  # the last version, if there is one
        self._structure: list[object] = []
        self._lent = False  # whether a provider may still be serving it

    def encode(self, obj: object, **options: Unpack[EncodeOptions]) -> bytes:
        """Return a delta from the previous version. The first message is a full one."""
        config = _checked(self._config, options)
        if not self._kept:
            self._keep(obj, config)
            try:
                return self.encode_full(**options)
            except BaseException:
                self._kept.clear()
                raise
        message = encode_with(obj, config.replace(base=self._kept[0], snapshot=True))
        self._keep(obj, config)
        return message

    def encode_full(self, **options: Unpack[EncodeOptions]) -> bytes:
        """Return the last version in full, for a receiver that is new or has missed a step."""
        if not self._kept:
            raise UsageError("there is no version yet; call encode(obj) first")
        config = _checked(self._config, options)
        self._lent |= config.provider is not None
        return encode_with(self._kept[0], config)

    def _keep(self, obj: object, config: EncodeConfig) -> None:
        reading = DEFAULT_DECODE.replace(registry=config.registry, allow_pickle=config.allow_pickle)
        writing = DEFAULT_ENCODE.replace(
            registry=config.registry,
            allow_pickle=config.allow_pickle,
            shared=config.shared,
            dtype=config.dtype,
        )
        frames = write(obj, writing, InFrames(snapshot=False))
        structure = _structure(frames)
        kept, self._kept = self._kept, []
        if kept and not self._lent and structure == self._structure:
            with contextlib.suppress(DecodeError):  # not everything can be filled in place
                self._kept = [decode_with(frames, reading.replace(into=kept[0]))]
        kept.clear()  # before another copy is made
        self._kept = self._kept or [decode_with(frames, reading)]
        self._structure, self._lent = structure, False


def _checked(config: EncodeConfig, options: EncodeOptions) -> EncodeConfig:
    config = config.updated(options)
    if config.quantize is not None:
        raise UsageError(
            "a delta needs its exact base, which quantize= would not leave with the receiver; "
            "pass dtype= for smaller floats, or call encode(obj, quantize=...) for each version"
        )
    return config


def _entries(node: ArrayNode) -> list[object]:
    return [(piece.index, piece.entry.spec.packed, piece.entry.view) for piece in node.pieces]


def _structure(frames: list[Bytes]) -> list[object]:
    """Return what `into=` would not change in the kept copy: kinds, layouts, flags and ties.

    A tensor that has attributes never compares equal, since `into=` leaves those as they are.
    """
    return [
        (path, node.flags, node.alias, node.box, node.attributes and object(), _entries(node))
        for path, node in arrays(read_outline(open_message(frames)))
    ]
