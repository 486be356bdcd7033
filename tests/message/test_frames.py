"""Frames view the arrays' memory, and never outlive it."""

import contextlib

import pytest
import torch

import tensorpost as tp


@pytest.mark.parametrize(
    "free",
    [
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.resize_(1 << 22),
        lambda t: t.share_memory_(),
        lambda t: t.set_(),
    ],
)
def test_frames_stay_valid_whatever_is_done_to_the_tensor(free):
    tensor = torch.ones(1 << 20)
    frames, again = tp.encode_frames(tensor), tp.encode_frames(tensor[: 1 << 19])
    del again
    with contextlib.suppress(RuntimeError):
        free(tensor)
    others = [torch.full((1 << 20,), 7.0) for _ in range(4)]
    assert tp.decode(frames).eq(1).all() and others


def test_a_storage_can_be_freed_again_once_its_frames_are_dropped():
    tensor = torch.ones(1 << 20)
    address, frames = tensor.data_ptr(), tp.encode_frames(tensor)
    del frames
    assert tensor.data_ptr() == address and tensor.eq(1).all()
    assert tensor.untyped_storage().resize_(0).nbytes() == 0
