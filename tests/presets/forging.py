"""Registries with presets. A sender that trusts its classes skips their checks, and so can forge."""

import functools

import pytest

import tensorpost as tp


@functools.cache
def with_preset(name, trusted=False):
    registry = tp.Registry()
    registry.register(tp.preset(name), trusted=trusted)
    return registry


def carried(value, name):
    return tp.decode(tp.encode(value, registry=with_preset(name)), registry=with_preset(name))


def assert_refused(value, name):
    with pytest.raises(tp.EncodeError, match="state is not valid"):
        tp.encode(value, registry=with_preset(name))
    message = tp.encode(value, registry=with_preset(name, trusted=True))
    with pytest.raises(tp.DecodeError, match="state is not valid"):
        tp.decode(message, registry=with_preset(name))
