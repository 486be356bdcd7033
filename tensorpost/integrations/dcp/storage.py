"""What the writer and the reader share: the place of the checkpoint, and how torch resets it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TypeVar

import torch

import tensorpost as tp
from tensorpost.checkpoint.ranks import RankFolder

Location = str | os.PathLike[str]
Result = TypeVar("Result")


class Storage:
    """The folder of a checkpoint."""

    def __init__(
        self,
        path: Location | None = None,
        *,
        storage_options: Mapping[str, object] | None = None,
        key: bytes | None = None,
    ) -> None:
        tp.encode(None, key=key)  # refuses a wrong key now, not at the first save
        self.checkpoint_id = path
        self._storage_options, self._key = storage_options, key

    def reset(self, checkpoint_id: Location | None = None) -> None:
        """Use this folder from now on."""
        self.checkpoint_id = checkpoint_id or self.checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Location) -> bool:
        """Return whether this can name a folder."""
        return isinstance(checkpoint_id, str | os.PathLike) and bool(os.fspath(checkpoint_id))

    def _folder(self) -> RankFolder:
        if not self.checkpoint_id:
            name = type(self).__name__
            raise tp.UsageError(f"name a folder, in {name}(path) or as checkpoint_id=")
        return RankFolder(self.checkpoint_id, self._storage_options, self._key)


def finished(result: Result) -> torch.futures.Future[Result]:
    """Wrap a result in the future that torch expects."""
    future: torch.futures.Future[Result] = torch.futures.Future()
    future.set_result(result)
    return future
