import functools
import gc
import threading
import weakref

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.network import Shelf


def test_small_arrays_stay_inline_smallest_first():
    value = {"big": np.zeros(900, "u1"), "mid": np.zeros(60, "u1"), "tiny": np.zeros(50, "u1")}
    shelf = Shelf()
    message = tp.encode(value, provider=shelf, inline_limit=100)
    inline = [a["path"] for a in tp.inspect(message)["arrays"] if a["reference"] is None]
    assert inline == ['obj["tiny"]']
    assert [body.size for body in shelf.bodies.values()] == [960]


def test_the_provider_is_not_touched_if_all_fits():
    shelf = Shelf()
    assert tp.encode(np.ones(9), provider=shelf) == tp.encode(np.ones(9))
    assert not shelf.bodies


def test_long_bytes_go_by_reference():
    shelf, blob = Shelf(), bytes(range(256)) * 1000
    message = tp.encode([blob, bytearray(blob)], provider=shelf)
    assert len(message) < 300
    assert_same([blob, bytearray(blob)], tp.decode(message, source=shelf))


def test_ties_travel_once_and_a_slice_leaves_its_parent():
    parent = torch.rand(100_000)
    value = [parent[:1000], parent[:1000], torch.nn.Parameter(parent[:1000]), parent[500:1500]]
    message = tp.encode(value)
    assert len(message) < 8400
    first, again, parameter, overlapping = tp.decode(message)
    assert first.data_ptr() == again.data_ptr() == parameter.data_ptr()
    assert overlapping.untyped_storage().data_ptr() != first.untyped_storage().data_ptr()


def test_copies_that_decomposers_make_are_never_mistaken_for_ties():
    value = [
        torch.quantize_per_tensor(torch.full((99,), float(n)), 1, 0, torch.qint8) for n in range(9)
    ]
    assert_same(value, tp.decode(tp.encode(value)))


def test_arrays_are_the_receivers_own(weights):
    message = bytearray(tp.encode(weights))
    with torch.inference_mode():
        got = tp.decode(message)
    message[:] = bytes(len(message))
    assert_same(weights, got)
    got["embed"].add_(1)
    for side in (weights, got):
        side["bias"].untyped_storage().resize_(4096)
    assert (
        got["counts"].flags.owndata
        and got["counts"].flags.writeable
        and got["counts"].flags.aligned
    )
    assert got["turned"].stride() == weights["turned"].stride()


def test_frames_are_read_only_views_that_keep_their_arrays_alive():
    array, tensor = np.arange(1e6), torch.arange(1e6)
    frames = tp.encode_frames([array, tensor])
    assert np.shares_memory(np.frombuffer(frames[1], "u1"), array)
    can_pin = hasattr(torch.UntypedStorage, "_swap_data_ptr_")  # or else the frame is a copy
    assert (np.frombuffer(frames[2], "u1").ctypes.data == tensor.data_ptr()) == can_pin
    assert frames[1].readonly
    del array, tensor
    gc.collect()
    assert_same([np.arange(1e6), torch.arange(1e6)], tp.decode(frames))


def test_frames_of_a_snapshot_do_not_follow_the_array():
    array = np.zeros(100_000)
    frames = tp.encode_frames(array, snapshot=True)
    array += 1
    assert not tp.decode(frames).any()


def test_chunks_are_produced_only_when_asked_for():
    reads = []
    buffer = tp.Buffer(1 << 20, lambda offset, n: reads.append(n) or bytes(n))
    provider = tp.MemoryProvider()
    message = tp.encode(buffer, provider=provider)
    assert sum(reads) == 1 << 20
    got = tp.decode(message, source=provider)
    assert sum(reads) == 2 << 20
    assert (got.size, got.read(5, 2), bytes(got)) == (1 << 20, b"\0\0", bytes(1 << 20))


def test_a_buffer_may_be_a_subclass_or_a_file(tmp_path):
    class Letters(tp.Buffer):
        size = 26

        def read(self, offset, n):
            return bytes(range(97 + offset, 97 + offset + n))

    (tmp_path / "f").write_bytes(b"content")
    got = tp.decode(tp.encode([Letters(), tp.Buffer.from_file(tmp_path / "f")], chunk_size=4))
    assert [bytes(buffer) for buffer in got] == [b"abcdefghijklmnopqrstuvwxyz", b"content"]
    with pytest.raises(tp.EncodeError, match="regular file"):
        tp.Buffer.from_file(tmp_path)


@pytest.mark.parametrize("options", [{}, {"chunk_size": 3}, {"compress": True}])
@pytest.mark.parametrize(
    ("buffer", "problem"),
    [
        (tp.Buffer(900, lambda offset, n: b""), "gave 0 bytes"),
        (tp.Buffer(900, lambda offset, n: 1 / 0), "ZeroDivisionError"),
        (tp.Buffer(900), "override read"),
        (tp.Buffer(), "size must be"),
    ],
)
def test_a_faulty_buffer_is_named(buffer, problem, options):
    with pytest.raises(tp.EncodeError, match=rf'obj\["b"\].*{problem}'):
        tp.encode({"b": buffer}, **options)


def test_release_frees_the_arrays():
    provider, array = tp.MemoryProvider(), np.zeros(100_000)
    message, alive = tp.encode(array, provider=provider), weakref.ref(array)
    del array
    assert alive() is not None
    provider.release(message)
    provider.release(message)
    assert alive() is None
    with pytest.raises(tp.ExpiredError, match="released"):
        tp.decode(message, source=provider)


@pytest.mark.parametrize("over_http", [False, True])
def test_a_changed_array_is_noticed_and_a_snapshot_allows_it(server, weights, over_http):
    source, before = server.url if over_http else server, weights["embed"].clone()
    live = tp.encode(weights, provider=server)
    frozen = tp.encode(weights, provider=server, snapshot=True)
    weights["embed"].data[3, 3] += 1
    with pytest.raises(tp.CorruptError, match=r'obj\["embed"\].*snapshot=True'):
        tp.decode(live, source=source)
    assert_same(before, tp.decode(frozen, source=source)["embed"])


@pytest.mark.parametrize("over_http", [False, True])
def test_a_storage_that_is_freed_after_encode_is_never_read(server, over_http):
    tensors = [torch.ones(600_000), torch.ones(600_000)]
    message = tp.encode(tensors, provider=server)
    tensors[1].untyped_storage().resize_(0)
    with pytest.raises(tp.CorruptError, match=r"freed.*snapshot=True"):
        tp.decode(message, source=server.url if over_http else server)


def test_a_cycle_in_a_plain_tree_is_refused_with_both_ends():
    value = {"opt": {"state": [1]}}
    value["opt"]["state"].append({(1, 2): value["opt"]})
    expected = r'obj\["opt"\]\["state"\]\[1\]\[\(1, 2\)\]: it is obj\["opt"\] again'
    with pytest.raises(tp.EncodeError, match=expected):
        tp.encode(value, shared=False)


def test_an_explosion_of_shared_containers_is_refused():
    value = functools.reduce(lambda inner, _: [inner, inner], range(60), 0)
    with pytest.raises(tp.EncodeError, match="shared containers"):
        tp.encode(value, shared=False)


def test_paths_name_keys_and_members_and_stay_printable():
    with pytest.raises(tp.EncodeError, match=r"obj<key 1>\[0\]"):
        tp.encode({1: 1, (len,): 2})
    with pytest.raises(tp.EncodeError, match="obj<member>"):
        tp.encode({len, 1})
    with pytest.raises(tp.EncodeError) as caught:
        tp.encode({'\x1b[2J"\n': {10**5000: len}})
    assert r'obj["\x1b[2J\"\n"][<int' in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"chunk_size": 0},
        {"chunk_size": 1.5},
        {"receivers": 1},
        {"provider": "http://127.0.0.1:1"},
        {"provider": Shelf(), "inline_limit": -1},
        {"provider": Shelf(), "receivers": 0},
        {"key": "a passphrase, not bytes"},
        {"key": b"short"},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(tp.TensorpostError, match=list(options)[-1]) as caught:
        tp.encode(1, **options)
    assert isinstance(caught.value, ValueError)


def test_a_failing_provider_gives_our_error():
    shelf = Shelf()
    shelf.offer = lambda *_: 1 / 0
    with pytest.raises(tp.TransferError, match="ZeroDivisionError"):
        tp.encode(np.ones(9), provider=shelf, inline_limit=0)


def test_large_values_take_the_threaded_path():
    value = [np.random.default_rng(0).bytes(20 << 20), torch.rand(3000, 2000)[:, ::2]]
    assert_same(value, tp.decode(tp.encode(value)))
    assert_same(value, tp.decode(tp.encode_frames(value)))
    with pytest.raises(tp.EncodeError, match="gave 0 bytes"):
        tp.encode(tp.Buffer(40 << 20, lambda offset, n: bytes(n if offset < 30 << 20 else 0)))


def test_threads_encode_and_register_at_once(registry, weights):
    import dataclasses

    failures = []

    def work(number):
        try:
            for turn in range(40):
                cls = registry.register(dataclasses.make_dataclass(f"T{number}_{turn}", ["x"]))
                value = [cls(weights["bias"]), {turn}, 1j]
                assert_same(
                    value, tp.decode(tp.encode(value, registry=registry), registry=registry)
                )
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
