"""Messages written from docs/format.md alone, with valid digests and any content."""

import io
import struct

import msgpack
import xxhash

TUPLE, SET, FROZENSET, PAIRS = (msgpack.ExtType(code, b"") for code in (16, 17, 18, 19))
KINDS = list, tuple, dict, set, frozenset


def entry(index, role=1):
    return msgpack.ExtType(role, struct.pack("<I", index))


def typed(index, *children):
    return [msgpack.ExtType(20, struct.pack("<I", index)), *children]


def anchor(number, node):
    return [msgpack.ExtType(21, struct.pack("<I", number)), node]


def repeat(number):
    return msgpack.ExtType(7, struct.pack("<I", number))


def constructed(index, arguments, items, extra):
    return [msgpack.ExtType(22, struct.pack("<I", index)), arguments, items, extra]


def marker(code, index):
    return msgpack.ExtType(code, struct.pack("<I", index))


def numbers(code, *items):
    return msgpack.ExtType(8, code.encode() + struct.pack(f"<{len(items)}{code}", *items))


def attributed(array, attributes):
    return [msgpack.ExtType(23, b""), array, attributes]


def picked(indices, choices):
    return [msgpack.ExtType(24, b""), indices, choices]


def whole(kind, *columns):
    return [marker(25, KINDS.index(kind)), *columns]


def rows(kind, *columns, anchors=None):
    return [marker(26, KINDS.index(kind)), anchors, *columns]


def groups(kind, lengths, *columns, anchors=None):
    return [marker(27, KINDS.index(kind)), anchors, lengths, *columns]


def many(index, *columns, anchors=None):
    return [marker(28, index), anchors, *columns]


def form(dtype, shape, kind="numpy", order=None):
    return msgpack.packb([kind, dtype, shape, order])


def digests(body, chunk_size):
    starts = range(0, len(body), chunk_size)
    return b"".join(xxhash.xxh3_64_digest(body[at : at + chunk_size]) for at in starts)


def seal(table, tree, body=b"", *, flags=0, version=1):
    checked = struct.pack("<IIQ", flags, len(table), len(tree)) + table + tree
    checksum = xxhash.xxh3_64_intdigest(checked, version)
    return b"\x89TPOST" + struct.pack("<HQ", version, checksum) + checked + body


def forge(tree, types=(), forms=(), rows=None, body=b"", bodies=None, **header):
    if rows is None:
        rows = [[index, 0, 0, None] for index in range(len(forms))]
    if bodies is None:
        bodies = [[None, len(body), 1 << 21, "xxh3", digests(body, 1 << 21)]] if rows else []
    table = msgpack.packb([types, bodies, forms, [cell for row in rows for cell in row]])
    return seal(table, tree if isinstance(tree, bytes) else msgpack.packb(tree), body, **header)


def split(message):
    """The table, the tree and the attached body of an unsigned message."""
    _, table_size, tree_size = struct.unpack_from("<IIQ", message, 16)
    tree_start = 32 + table_size
    end = tree_start + tree_size
    return message[32:tree_start], message[tree_start:end], message[end:]


def with_fresh_digests(table, tree, body, version=1):
    """Damage that digests would stop at the door reaches the parsers."""
    try:
        msgpack.Unpacker(io.BytesIO(table)).skip()
        document = msgpack.unpackb(table)
        attached = document[1][0]
        if len(body) // attached[2] < 10_000:
            attached[1], attached[4] = len(body), digests(body, attached[2])
            table = msgpack.packb(document)
    except Exception:
        pass
    return seal(table, tree, body, version=version)


def flip(data, position, bit=0):
    damaged = bytearray(data)
    damaged[position] ^= 1 << bit
    return bytes(damaged)
