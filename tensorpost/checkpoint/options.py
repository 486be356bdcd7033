"""The options that `save` and `load` have beyond those of the engine.

The annotations of this file are evaluated, since the defaults and checks are in them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from tensorpost.checkpoint.safetensors_header import MESSAGE
from tensorpost.engine import (
    DecodeConfig,
    DecodeOptions,
    EncodeConfig,
    Option,
    ProgressOptions,
    ValueOptions,
)
from tensorpost.errors import UsageError
from tensorpost.options import Progress, check_switch, wrong_value

StorageOptions = Mapping[str, object] | None

_UNITS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "T": 10**12} | {
    f"{prefix}I": 1024**power for power, prefix in enumerate("KMGT", 1)
}


def _bytes_in(size: object) -> int:
    """Return the bytes in a size such as "5GB", or 0 if it is no size."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?((?:[KMGT]I?)?)B?", str(size).strip().upper())
    return int(float(found[1]) * _UNITS[found[2]]) if found else 0


def _check_size(name: str, size: object) -> None:
    if _bytes_in(size) < 1:
        raise wrong_value(name, size, 'like 5_000_000 or "5GB"')


def _check_metadata(name: str, metadata: object) -> None:
    for key, value in metadata.items() if isinstance(metadata, Mapping) else [(None, None)]:
        if (
            not (isinstance(key, str) and isinstance(value, str))
            or key.startswith(MESSAGE)
            or re.search("[\ud800-\udfff]", key + value)
        ):
            raise UsageError(
                f'{name} maps text to text, with no key that starts with "{MESSAGE}"; '
                "put other values in the object itself"
            )


def _check_storage(name: str, options: object) -> None:
    if not isinstance(options, Mapping):
        raise wrong_value(name, options, "a dict of the file system's options")


class _PlaceOptions(ProgressOptions, total=False):
    storage_options: Annotated[StorageOptions, Option(None, _check_storage)]
    """Options for fsspec's file system, such as credentials."""


class SaveOptions(ValueOptions, _PlaceOptions, total=False):
    """The keyword arguments of `save`."""

    max_shard_size: Annotated[int | str | None, Option(None, _check_size)]
    """Write shards of about this many bytes, such as `"5GB"`, and their index."""

    metadata: Annotated[Mapping[str, str] | None, Option(None, _check_metadata)]
    """Text for other tools, which goes in the safetensors header."""


class LoadOptions(DecodeOptions, _PlaceOptions, total=False):
    """The keyword arguments of `load`."""

    mmap: Annotated[bool, Option(False, check_switch)]
    """Give copy-on-write views of the file. Unlike with `copy=False`, they are not verified."""


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class SaveConfig(EncodeConfig, group=SaveOptions, call="save"):
    """The checked options of `save`."""

    progress: Progress
    storage_options: StorageOptions
    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None

    @property
    def shard_limit(self) -> int | None:
        """`max_shard_size` in bytes."""
        return None if self.max_shard_size is None else _bytes_in(self.max_shard_size)

    def _settle(self, changed: Mapping[str, object]) -> None:
        if self.storage_options is not None:  # a save in the background uses them later
            self.__dict__["storage_options"] = dict(self.storage_options)


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class LoadConfig(DecodeConfig, group=LoadOptions, call="load"):
    """The checked options of `load`."""

    storage_options: StorageOptions
    mmap: bool

    def _settle(self, changed: Mapping[str, object]) -> None:
        if self.mmap and (self.into is not None or str(self.device or "cpu") != "cpu"):
            raise UsageError(
                "mmap=True gives views of the file; leave it out with into= or device="
            )
        super()._settle(changed)
        if self.mmap:
            self.__dict__["copy"] = False
