"""The header names and sizes on which both ends agree. docs/format-http.md describes them."""

SERVER_NAME = "tensorpost"

# This header tells our server's answers from a proxy's own. Unlike `Server`, proxies pass it on.
PROTOCOL = "Tensorpost-Protocol"
PROTOCOL_VERSION = "2"

RANGE_COPY = "Tensorpost-Range"  # a caching proxy removes `Range` itself
OFFSET = "Tensorpost-Offset"

PIECE_SIZE = 256 << 10  # the bytes of an upload under one digest
SAFE_REQUEST_SIZE = 3 * PIECE_SIZE  # with its digests, below nginx's default limit of 1 MiB
