"""The addresses, networks and interfaces of `ipaddress`, as text."""

from __future__ import annotations

import ipaddress

from tensorpost.codecs.codec import Codec

_CLASSES = [
    getattr(ipaddress, f"IPv{version}{kind}")
    for version in (4, 6)
    for kind in ("Address", "Network", "Interface")
]
DECOMPOSERS = [Codec("tensorpost.ipaddress", cls, str, str, cls) for cls in _CLASSES]
