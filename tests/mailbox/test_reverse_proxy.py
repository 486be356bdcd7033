"""What only happens behind nginx. The mailbox's other tests run through it too."""

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.testing import assert_same

TOKENS = {"a": "token-a", "b": "token-b"}
LARGE = np.arange(1_500_000)


@pytest.fixture
def hub():
    with tp.serve(token=TOKENS, uploads=True) as server:
        yield server


@pytest.mark.parametrize("setting", ["default", "cache", "chunked", "small"])
def test_large_arrays_and_large_messages_pass_both_ways(hub, behind, setting):
    site = tp.connect(behind(hub.url, setting), token="token-a")
    for value in (LARGE, [f"{n:1000}" for n in range(2500)]):
        site.send(value, task_id=1)
        hub.send(hub.receive(1), task_id=2, peers="a")
        assert np.array_equal(value, site.receive_next()[1])
    assert hub.stats()["references"] == 0


def test_a_limit_that_no_request_fits_is_named(hub, behind):
    with pytest.raises(tp.TransferError, match="client_max_body_size"):
        tp.connect(behind(hub.url, "tiny"), token="token-a").send(LARGE, task_id=1)


@pytest.mark.parametrize("setting", ["cache", "stubborn-cache"])
def test_a_cache_never_hands_out_anothers_mail(hub, behind, setting):
    for step in range(2):
        for name, token in TOKENS.items():
            hub.send((name, step), task_id=1, peers=name)
            assert tp.connect(behind(hub.url, setting), token=token).receive(1) == (name, step)


def test_a_cache_passes_ranges_and_keeps_no_body(hub, behind):
    url, message = behind(hub.url, "cache"), tp.encode(LARGE, provider=hub)
    site = tp.connect(url, token="token-a")
    assert_same(LARGE, tp.decode(message, source=site))
    assert_same(LARGE[-5:], tp.decode(message, source=site, lazy=True)[-5:])
    with pytest.raises(tp.TransferError, match="the token is missing"):
        tp.decode(message, source=url)
    hub.release(message)
    with pytest.raises(tp.ExpiredError, match="it was released"):
        tp.decode(message, source=site)
