"""The calls for asyncio. Each runs its blocking twin on a thread, and outlasts that thread."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from typing import Any

from tensorpost.codecs.libraries import on_callers_stream
from tensorpost.decoder import decode
from tensorpost.transfer.download import AnyFlag


async def decode_async(data: Any, **options: Any) -> Any:
    """`decode`, with the same options, on a thread. Cancelling the task stops the download."""
    stop = threading.Event()
    options["cancel"] = AnyFlag(options.get("cancel"), stop)
    work = asyncio.ensure_future(asyncio.to_thread(on_callers_stream(decode), data, **options))
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        stop.set()
        with contextlib.suppress(Exception):  # so that nothing writes to into= after we return
            await work
        raise
