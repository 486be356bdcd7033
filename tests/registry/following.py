"""Sends a value as a user would who pastes the line that the error gives."""

import pytest

import tensorpost as tp


def carried_by_advice(value, trusted=()):
    """The copy, and the one line that was run on both sides."""
    sender, receiver = tp.Registry(), tp.Registry()
    with pytest.raises(tp.EncodeError) as caught:
        tp.encode(value, registry=sender)
    line = str(caught.value).splitlines()[-1]
    assert "register(" in line, str(caught.value)
    for registry in sender, receiver:
        exec(line, {"registry": registry})
    receiver.register(list(trusted), trusted=True)
    return tp.decode(tp.encode(value, registry=sender), registry=receiver), line
