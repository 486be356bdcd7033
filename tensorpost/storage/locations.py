"""Opening the `source=` that is a URL or a path.

`Provider.relay` takes one too, and `Store` is a `Provider`, so the transfer layer cannot import
this. The package imports it at start-up, and it hands its function down.
"""

from __future__ import annotations

import os
from collections.abc import Callable

from tensorpost.errors import UsageError, printable
from tensorpost.transfer.lease import Lease
from tensorpost.transfer.source import Source


def open_location(
    location: str | os.PathLike[str], timeout: float
) -> tuple[Source, Callable[[], None]]:
    """Return a source, and a function that closes what was opened for it."""
    if isinstance(location, str) and location.lower().startswith(("http://", "https://")):
        from tensorpost.transfer.http.client import Client
        from tensorpost.transfer.http.source import HttpSource

        client = Client(location, timeout=timeout)
        return HttpSource(client), client.close
    from tensorpost.storage.store import Store

    if "://" not in str(location) and not os.path.isdir(location):
        shown = printable(repr(str(location)))
        raise UsageError(f"source={shown} is no folder; a server's URL starts with http://")
    return Store(location), lambda: None


Lease.open_location = open_location
