"""The addresses, networks and interfaces of `ipaddress`, as text."""

from __future__ import annotations

import ipaddress
from typing import Any

from tensorpost.codecs.simple import Simple, exactly, small_fallback


def _as_text(cls: Any) -> Simple:
    return small_fallback("ipaddress", cls, str, lambda text: cls(exactly(str, text)))


DECOMPOSERS = [
    _as_text(getattr(ipaddress, f"IPv{version}{kind}"))
    for version in (4, 6)
    for kind in ("Address", "Network", "Interface")
]
