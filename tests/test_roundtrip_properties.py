import io
import itertools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorpost as tp
from tensorpost.testing import arrays, assert_roundtrip, assert_same, tensors, values
from tests.support.processes import python

chunk_sizes = st.sampled_from([None, 61, 4096]) | st.integers(1, 40)
dense = arrays() | tensors()


@pytest.fixture(scope="module")
def link():
    with tp.serve() as server, tp.connect(server.url) as connection:
        yield server, connection


@given(values())
def test_nested_values(value):
    assert_roundtrip(value)


@given(values(dense), chunk_sizes, st.booleans())
def test_dtype_shape_strides_nesting_and_chunk_size(value, chunk_size, compress):
    assert_same(value, tp.decode(tp.encode(value, chunk_size=chunk_size, compress=compress)))


@given(values(), chunk_sizes, st.sampled_from([0, 100, 65536]), st.booleans(), st.booleans())
def test_by_reference(link, value, chunk_size, inline_limit, over_http, lazy):
    provider, source = link if over_http else (tp.MemoryProvider(),) * 2
    options = {"chunk_size": chunk_size, "inline_limit": inline_limit, "receivers": 1}
    message = tp.encode(value, provider=provider, **options)
    assert_same(value, tp.fetch(tp.decode(message, source=source, lazy=lazy)))
    provider.wait(message)


@given(values(), chunk_sizes)
def test_frames_streams_and_bytes_are_one_message(value, chunk_size):
    message, stream = tp.encode(value, chunk_size=chunk_size), io.BytesIO()
    tp.write(value, stream, chunk_size=chunk_size)
    assert b"".join(tp.encode_frames(value, chunk_size=chunk_size)) == stream.getvalue() == message


@given(values())
def test_what_comes_back_encodes_to_the_same_bytes(value):
    message = tp.encode(value)
    assert tp.encode(tp.decode(message)) == message


@given(values(), st.data())
def test_frames_may_be_cut_anywhere(value, data):
    message = tp.encode(value)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(message)), max_size=5))), len(message)]
    assert_same(value, tp.decode([message[a:b] for a, b in itertools.pairwise(cuts)]))


@given(dense, chunk_sizes, st.booleans(), st.data())
def test_into_any_layout(array, chunk_size, compress, data):
    is_numpy = isinstance(array, np.ndarray)
    axes = data.draw(st.permutations(range(array.ndim)))
    shape = [2 * array.shape[axis] for axis in axes]
    parent = np.zeros(shape, array.dtype) if is_numpy else array.new_zeros(shape)
    target = parent[(*[slice(None, None, 2)] * array.ndim, ...)]
    back = [axes.index(axis) for axis in range(array.ndim)]
    target = target.transpose(back) if is_numpy else target.permute(back)
    assert (
        tp.decode(tp.encode(array, chunk_size=chunk_size, compress=compress), into=target) is target
    )
    assert_same(array, target)


@given(dense.filter(lambda array: array.ndim), chunk_sizes, st.booleans(), st.data())
def test_any_rows(array, chunk_size, compress, data):
    bound = st.none() | st.integers(-6, 6)
    rows = slice(data.draw(bound), data.draw(bound))
    lazy = tp.decode(tp.encode(array, chunk_size=chunk_size, compress=compress), lazy=True)
    assert_same(array[rows], lazy[rows])


def test_the_same_value_gives_the_same_bytes_under_any_hash_seed():
    code = """
        import hashlib, pathlib, uuid, tensorpost as tp
        from tests.support.samples import all_values
        members = {*"abcdefgh", ("x", frozenset("yz")), pathlib.PurePath("p"), uuid.UUID(int=1), 2j}
        print(hashlib.sha256(tp.encode([all_values(), members, {frozenset(members): 1}])).hexdigest())
    """
    assert len({python(code, env={**os.environ, "PYTHONHASHSEED": seed}) for seed in "12"}) == 1
