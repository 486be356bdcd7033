"""The addresses, networks and interfaces of `ipaddress`, as text."""

from __future__ import annotations

import socket
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
)

from tensorpost.codecs.codec import Codec

_PREFIX = "tensorpost.ipaddress"
_OTHERS = IPv4Network, IPv4Interface, IPv6Address, IPv6Network, IPv6Interface

DECOMPOSERS = [
    # The system's functions print and parse the commonest kind five times as fast as the class.
    Codec(
        _PREFIX,
        IPv4Address,
        str,
        lambda address: socket.inet_ntoa(address.packed),
        lambda text: IPv4Address(socket.inet_pton(socket.AF_INET, text)),
    ),
    *(Codec(_PREFIX, cls, str, str, cls) for cls in _OTHERS),
]
