"""The package's logger. Importing `logging` is left to the first transfer."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging


def log() -> logging.Logger:
    import logging

    return logging.getLogger("tensorpost")
