"""What one build makes of a value. As a program, it answers pickled cases on its pipes."""

import io
import pickle
import sys
from dataclasses import dataclass

import torch

import tensorpost as tp
from tensorpost.wire.header import HEADER_SIZE, Header, pack_head
from tensorpost.wire.limits import DEFAULT_LIMITS

REGISTRY = tp.Registry()


@dataclass
class Pair:
    left: object
    right: object


class Plain:
    def __init__(self, held):
        self.held = held


REGISTRY.register(Pair, name="Pair")
REGISTRY.register(Plain, name="Plain")
WRAPPERS = [
    lambda value: value,
    lambda value: Pair(value, [value, value]),
    lambda value: {1: Plain(value), (2,): value},
    lambda value: [value, print],
    lambda value: [Pair({"n": -n, "x": n / 3}, (value, {n, 300 * n})) for n in range(9)],
    lambda value: [[value, None] * 20, {n << 30: f"{n % 300}" for n in range(700)}],
]


def attempt(call, *arguments, **options):
    try:
        return call(*arguments, registry=REGISTRY, **options)
    except tp.TensorpostError as error:
        return type(error).__name__


def decoded(message, shared):
    """A value is compared by its encoding, which tells all values apart."""
    value = attempt(tp.decode, message)
    return attempt(tp.encode, value, shared=shared)


def altered(message, position, byte):
    """With a valid checksum, so that the parsers see it."""
    header = Header(message, DEFAULT_LIMITS, None)
    head = bytearray(message[HEADER_SIZE : header.size])
    head[position % len(head)] = byte
    table, tree = head[: header.tree_start - HEADER_SIZE], head[header.tree_start - HEADER_SIZE :]
    return pack_head(bytes(table), bytes(tree), None, header.version) + message[header.size :]


def outcomes(case):
    value, wrapper, shared, changes = torch.load(io.BytesIO(case), weights_only=False)
    message = attempt(tp.encode, WRAPPERS[wrapper](value), shared=shared)
    if type(message) is str:
        return [message]
    others = [altered(message, *change) for change in changes]
    others += [message[: position % len(message)] for position, _ in changes]
    return [message, *(decoded(data, shared) for data in [message, *others])]


if __name__ == "__main__":
    from tensorpost.buffers.cursor import COMPILED

    answer = COMPILED
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        answer = outcomes(pickle.load(sys.stdin.buffer))
