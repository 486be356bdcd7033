import itertools
import os
import threading

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.buffers.digests import digest
from tensorpost.encodings.delta import Delta, diff_with_digests, patch_block, patch_target
from tensorpost.encodings.planes import unpack_planes
from tensorpost.testing import assert_same


def pair(width, nbytes, share):
    rng = np.random.default_rng(nbytes)
    old = rng.integers(0, 256, nbytes, np.uint8).view(f"<u{width}")
    new, changed = old.copy(), rng.random(len(old)) < share
    changed[[0, -1]] = share > 0
    new[changed] += rng.choice([1, -1, 3], changed.sum()).astype(old.dtype)
    return old, new


def raw(words):
    return words.view("u1").data


@pytest.mark.parametrize("share", [0, 0.0005, 0.008, 0.024, 0.06, 0.4])
@pytest.mark.parametrize("extra_words", [0, 1])
@pytest.mark.parametrize("width", [1, 2, 4, 8])
def test_every_density_names_exactly_the_changed_words(width, extra_words, share):
    old, new = pair(width, 600_000 + extra_words * width, share)
    stored, before, after = diff_with_digests(raw(old), raw(new), width)
    assert (before, after) == (digest(raw(old)), digest(raw(new)))
    count = int.from_bytes(stored[:4], "little")
    if count:
        gaps, _ = unpack_planes(memoryview(stored)[4:], count, 4)
        assert np.array_equal(np.cumsum(gaps + 1) - 1, np.flatnonzero(old != new))
    encoding = Delta(old.nbytes, width, (len(stored),), before + after)
    assert patch_block(raw(old), stored, encoding, 0) == raw(new)
    for _ in range(2):  # the second finds the result there already
        base = raw(old)
        assert patch_block(base, stored, encoding, 0, in_place=True) is base
        assert np.array_equal(old, new)


def test_a_patch_in_place_that_does_not_fit_changes_nothing():
    old, new = pair(2, 100_000, 0.024)
    stored = diff_with_digests(raw(old), raw(new), 2)[0]
    encoding = Delta(old.nbytes, 2, (len(stored),), digest(raw(old)) + digest(raw(new)))
    other = old + 1
    with pytest.raises(tp.BaseMismatchError):
        patch_block(raw(other), stored, encoding, 0, in_place=True)
    assert np.array_equal(other, old + 1)


def test_a_small_delta_of_a_large_array_is_applied_on_threads_and_can_be_cancelled(monkeypatch):
    old, new = pair(2, 20 << 20, 0.024)
    message, cancel = tp.encode(new, base=old), threading.Event()
    both, met = threading.Barrier(2, timeout=60), set()

    def meeting(*arguments):
        if threading.get_ident() not in met:
            met.add(threading.get_ident())
            both.wait()
            cancel.set()
        patch_target(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
        patch.setattr("tensorpost.engine.reading.blocks.patch_target", meeting)
        with pytest.raises(tp.TransferCancelledError):
            tp.decode(message, base=old, into=old, cancel=cancel)
    assert len(met) == 2 and 0 < np.mean(old != new) < 0.021
    tp.decode(message, base=old, into=old)
    assert np.array_equal(old, new)


def test_small_arrays_that_are_compared_together_get_the_deltas_that_each_would_get_alone():
    shapes = itertools.product([1, 2, 4, 8], [8, 200, 4000], [0, 0.001, 0.05, 1])
    pairs = [pair(*shape) for shape in shapes] * 3  # more than one batch
    olds, news = ([words.copy() for words in side] for side in zip(*pairs, strict=True))
    message = tp.encode(news, base=olds)
    sizes = [array["stored"] for array in tp.inspect(message)["arrays"]]
    for old, new, size in zip(olds, news, sizes, strict=True):
        alone = diff_with_digests(raw(old), raw(new), old.itemsize)[0]
        assert size in (new.nbytes if alone is None else len(alone), new.nbytes)
        assert size < new.nbytes or new.nbytes < 4000 or (old != new).all()
    assert_same(news, tp.decode(message, base=olds))
