import pytest

import tensorpost as tp


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda server: server.collect(1, count=2), "give each its own"),
        (lambda server: server.collect(1, count=-1), "count"),
        (lambda server: server.collect(1, deadline=-1), "deadline"),
        (lambda server: server.collect(1, timeout=1), "pass deadline="),
        (lambda server: server.collect(1, on_error=1), "on_error"),
        (lambda server: server.collect(1, lazzy=True), "did you mean lazy="),
        (lambda server: server.receive(1, timeout=float("nan")), "timeout"),
        (lambda server: server.collect(1, into={}, lazy=True), "leave out lazy="),
        (lambda server: server.receive(1, arrays="tensorflow"), "arrays="),
        (lambda server: server.receive(1, source=server), "source=; leave it out"),
        (lambda server: server.send(1, task_id=1, compres=True), "did you mean compress="),
        (lambda server: tp.connect(server.url).receive_next(limits=3), "Limits"),
        (
            lambda server: tp.connect(server.url).send(1, task_id=1, receivers=2),
            "receivers=; leave it out",
        ),
        (lambda server: tp.Streamer(server, into={}), "no option into="),
        (lambda server: tp.Streamer(server, key=b"short"), "16 secret bytes"),
        (lambda server: tp.serve(insecure="false"), "insecure"),
        (lambda server: tp.serve(uploads=1), "uploads"),
        (lambda server: server.send(1, task_id=1, keep_open="no"), "keep_open"),
        (lambda server: tp.Streamer(server, allow_pickle="false"), "allow_pickle"),
        (lambda server: tp.serve(peer_quota=-1), "peer_quota"),
        (lambda server: tp.serve(token={"a": "x"}, peer_quota={"b": 1}), "no peer can be named"),
    ],
)
def test_a_mistake_is_refused_before_any_wait(server, call, said):
    with pytest.raises(ValueError, match=said):
        call(server)


def test_collect_needs_an_end_when_certificates_name_the_peers(certs):
    with tp.serve(certfile=certs["server"], cafile=certs["ca"], uploads=True) as server:
        with pytest.raises(ValueError, match="count= or deadline="):
            server.collect(1)
        tp.connect(server.url, cafile=certs["ca"], certfile=certs["client"]).send(5, task_id=1)
        assert list(server.collect(1, deadline=0)) == [("site-1", 5)]
