"""`write`: the one way from a value to a container."""

from __future__ import annotations

import contextlib
from typing import TypeVar

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.buffers.collector import MANY, pause, resume
from tensorpost.engine.containers import WriteContainer
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.engine.writing.layout import Layout
from tensorpost.engine.writing.prepare import prepare_bodies, prepare_flat
from tensorpost.engine.writing.shrink import is_brief
from tensorpost.transfer.provider import offer_all

T = TypeVar("T")


def write(value: object, config: EncodeConfig, container: WriteContainer[T]) -> T:
    """Take a value apart, lay it out, and hand it to the container's `store`.

    The bodies that belong to the config's provider are offered to it first. They are withdrawn if
    the container fails, since the caller then has no message with which to release them.

    Args:
        value: Any value that can travel, or a `Flattened` that is already taken apart.
        config: The checked options.
        container: Where the value goes.

    Raises:
        EncodeError: A part of the value cannot travel. The error gives its path.
    """
    flat = value if type(value) is Flattened else flatten(value, config)
    only_computes = len(flat.leaves) >= MANY and container.is_in_memory and config.provider is None
    is_paused = only_computes and is_brief(flat) and pause()
    try:
        return _stored(flat, config, container)
    finally:
        resume(is_paused)


def _stored(flat: Flattened, config: EncodeConfig, container: WriteContainer[T]) -> T:
    bodies = container.bodies(flat)
    layout = prepare_flat(flat, config) if bodies is None else prepare_bodies(flat, bodies, config)
    if layout.offers is not None and config.provider is not None:
        offer_all(config.provider, layout.offers, config.receivers)
    try:
        return container.store(layout)
    except UnreadableError as error:
        _withdraw(layout, config)
        raise layout.located(error) from error.__cause__
    except BaseException:
        _withdraw(layout, config)
        raise


def _withdraw(layout: Layout, config: EncodeConfig) -> None:
    if config.provider is not None:
        for ref in layout.offers or ():
            with contextlib.suppress(Exception):
                config.provider.withdraw(ref)
