import io

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same, assert_transport
from tests.support.network import Shelf
from tests.support.services import nginx_server


def test_memory():
    provider = tp.MemoryProvider()
    assert_transport(provider, provider)


@pytest.mark.parametrize("tls", [False, True])
def test_http_both_ways(certs, tls):
    options = {"certfile": certs["server"]} if tls else {}
    with (
        tp.serve(uploads=True, token="secret", memory_budget=400_000, **options) as server,
        tp.connect(server.url, token="secret", cafile=certs["ca"] if tls else None) as connection,
    ):
        assert_transport(server, connection)
        assert_transport(connection, server)
        assert_transport(connection, connection)


def test_stores(tmp_path):
    for url in (tmp_path / "new", f"file://{tmp_path}", "memory://contract"):
        assert_transport(tp.Store(url), tp.Store(url))


def test_a_folder_behind_nginx(tmp_path, weights):
    store = tp.Store(tmp_path / "store")
    with nginx_server(tmp_path / "store", tmp_path) as url:
        assert_transport(store, tp.connect(url))


def test_a_users_transport():
    shelf = Shelf()
    assert_transport(shelf, shelf)


@pytest.mark.parametrize(
    ("method", "broken", "said"),
    [
        ("open", lambda self, ref, a, b: io.BytesIO(self.bodies[ref].read(0, b - a)), "Any range"),
        ("withdraw", lambda self, ref: None, "withdrawn"),
        ("offer", lambda self, ref, body, n: self.bodies.update({ref: body}), "receivers"),
        ("done", lambda self, ref, receiver: self.withdraw(ref), "does not end"),
    ],
)
def test_the_contract_finds_a_broken_transport(method, broken, said):
    shelf = type("Broken", (Shelf,), {method: broken})()
    with pytest.raises(AssertionError, match=said):
        assert_transport(shelf, shelf)


def test_small_arrays_cost_no_copy_of_their_large_neighbours():
    sizes = [300_000, 10, 20, 30, 400_000, 5, 5, 200_000]
    value = [np.arange(size, dtype=np.float32) for size in sizes]
    targets, filled = [np.zeros_like(array) for array in value], []

    class Watched(io.BytesIO):
        def readinto(self, buffer):
            filled.append(np.frombuffer(buffer, np.uint8))
            return super().readinto(buffer)

    tp.read(Watched(tp.encode(value)), into=targets)
    direct = sum(len(f) for f in filled if any(np.shares_memory(f, t) for t in targets))
    assert direct >= 4 * 900_000
    assert_same(value, targets)
