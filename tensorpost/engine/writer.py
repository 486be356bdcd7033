"""`write`: the one way from a value to a container."""

from __future__ import annotations

import contextlib
from typing import TypeVar

from tensorpost.arrays.leaves import UnreadableError
from tensorpost.engine.containers import WriteContainer
from tensorpost.engine.options import EncodeConfig
from tensorpost.engine.writing.flatten import Flattened, flatten
from tensorpost.engine.writing.prepare import prepare_bodies, prepare_flat
from tensorpost.transfer.provider import offer_all

T = TypeVar("T")


def write(value: object, config: EncodeConfig, container: WriteContainer[T]) -> T:
    """Take a value apart, lay it out, and have the container store it.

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
    bodies = container.bodies(flat)
    layout, offers = (
        prepare_flat(flat, config) if bodies is None else (prepare_bodies(flat, bodies, config), {})
    )
    provider = config.provider
    if provider is not None and offers:
        offer_all(provider, offers, config.receivers)
    try:
        return container.store(layout)
    except BaseException as error:
        for ref in offers:
            with contextlib.suppress(Exception):
                assert provider is not None
                provider.withdraw(ref)
        if isinstance(error, UnreadableError):
            raise layout.located(error) from error.__cause__
        raise
