"""Inputs that are messages: a mode byte, then a table, a tree and a body with no header.

The mode's top bit chooses format 3, which has all nodes, over format 1. A changed byte seldom leaves a valid tree, so `reshaped` moves,
shares and replaces whole nodes.
"""

import io
import struct

import msgpack

from tests.support import forge

NEWEST = 0x80
_ATOMS = [None, True, 0, 1, -1, 2**31, 2**63 - 1, -(2**63), 0.5, "", "state", "__class__", b"a"]


def unsealed(message, modes):
    flag = NEWEST if message[6] > 1 else 0
    return [bytes([mode | flag]) + b"".join(forge.split(message)) for mode in modes]


def _parts(data):
    """The table and the tree say where they end, so a mutation may change their lengths."""
    walker, ends = msgpack.Unpacker(io.BytesIO(data)), []
    for _ in range(2):
        try:
            walker.skip()
            ends.append(walker.tell())
        except Exception:
            ends.append(len(data))
    return data[: ends[0]], data[ends[0] : ends[1]], data[ends[1] :]


def resealed(mode, data):
    """The rest of the mode, and the message."""
    return mode & ~NEWEST, forge.with_fresh_digests(*_parts(data), 3 if mode & NEWEST else 1)


def _places(holder):
    for key, node in holder.items() if type(holder) is dict else enumerate(holder):
        yield holder, key
        if type(node) in (list, dict):
            yield from _places(node)


def reshaped(data, chance):
    """`data` with one change to the structure of its tree, or as it is if it has none."""
    table, tree, body = _parts(data[1:])
    try:
        root = [msgpack.unpackb(tree)]
        places = list(_places(root))
    except Exception:
        return data
    first, second = sorted(chance.randrange(len(places)) for _ in range(2))
    (outer, at), (holder, key) = places[first], places[second]
    mode, number = data[0], chance.randrange(8)
    match chance.randrange(9):
        case 0 | 1:  # a shared part, or a cycle if the second place lies inside the first
            number, mode = chance.choice([number, chance.randrange(1 << 16)]), mode | NEWEST
            holder[key] = forge.repeat(number)
            outer[at] = forge.anchor(number, outer[at])
        case 2:
            holder[key] = msgpack.unpackb(msgpack.packb(outer[at]))
        case 3:
            outer[at] = holder[key]
        case 4:
            mention = msgpack.ExtType(chance.randrange(1, 8), struct.pack("<I", number))
            holder[key] = chance.choice([mention, chance.choice(_ATOMS), [], {}])
        case 5:
            node = holder[key]
            marked = [[marker, node] for marker in (forge.TUPLE, forge.SET, forge.FROZENSET)]
            typed = [forge.typed(number, node), forge.constructed(number, [node], {}, None)]
            holder[key] = chance.choice([*marked, *typed, [forge.PAIRS, node, 1], [node, node]])
        case 6 if holder is not root:
            del holder[key]
        case 7 | 8:
            holder[key], mode = _in_a_run(holder[key], number, chance), mode | NEWEST
    return bytes([mode]) + table + msgpack.packb(root[0]) + body


def _in_a_run(node, number, chance):
    """A node of format 3 around this one."""
    kind, anchors = chance.choice(forge.KINDS), chance.choice([None, None, [0, number]])
    column = node if type(node) is list and chance.randrange(2) else [node]
    columns = [column] * chance.randint(1, 3)
    return chance.choice(
        [
            forge.picked(bytes(chance.randrange(40)), column),
            forge.whole(kind, *columns),
            forge.rows(kind, *columns, anchors=anchors),
            forge.groups(kind, [len(column)], *columns, anchors=anchors),
            forge.many(number, *columns, anchors=anchors),
            forge.attributed(forge.entry(number), {"a": node}),
            forge.numbers(chance.choice("Bhqd"), *range(number + 1)),
        ]
    )


def mutated(data, chance, reshapes):
    """For the tests, which have no atheris."""
    if reshapes and chance.randrange(2):
        for _ in range(chance.randint(1, 3)):
            data = reshaped(data, chance)
        return data
    changed = bytearray(data)
    for _ in range(chance.randrange(3)):
        byte = chance.choice([0, 1, 255, chance.randrange(256)])
        changed[chance.randrange(min(len(data), chance.choice([600, len(data)])))] = byte
    return bytes(changed)
