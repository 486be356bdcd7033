import contextlib
import json
import os
import sys

import pytest

import tensorpost as tp
from tests.support.processes import free_port, run
from tests.support.services import nginx_server, s3_server
from tests.support.versions import SIZE, blank, first, train
from tests.versions.fleet import VERSIONS, WORKERS, lines

CACHE_EVERYTHING = "proxy_cache_valid any 10m; proxy_ignore_headers Cache-Control;"
AS_IN_THE_DOCS = (
    "proxy_cache_valid 200 10m; proxy_no_cache $arg_fresh; proxy_cache_bypass $arg_fresh;"
)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="the fleet is forked")
@pytest.mark.parametrize("kind", ["http", "s3", "nginx"])
def test_a_fleet_with_late_joiners_slow_workers_and_kills(kind, tmp_path):
    logs, folder, service = (tmp_path / name for name in ("logs", "versions", "service"))
    for path in (logs, folder, service):
        path.mkdir()
    with contextlib.ExitStack() as stack:
        if kind == "http":
            settings = {"port": (port := free_port()), "url": f"http://127.0.0.1:{port}"}
        elif kind == "s3":
            settings = {
                "store": "s3://bucket/run",
                "options": stack.enter_context(s3_server(service)),
            }
        else:
            url = stack.enter_context(nginx_server(folder, service, CACHE_EVERYTHING))
            settings = {"store": str(folder), "url": url}
        run([sys.executable, "-m", "tests.versions.fleet", logs, json.dumps(settings)])

    weights = first()
    digests = {version: tp.digest(train(weights, version)) for version in range(1, VERSIONS + 1)}
    lives = {path.name: lines(path) for path in logs.iterdir()}
    workers = [life for name, life in lives.items() if name.startswith("worker")]
    pulls = [line for life in workers for line in life]
    assert len(pulls) > VERSIONS / 2 and all(digests[p["version"]] == p["digest"] for p in pulls)
    numbers = [[line["version"] for line in life] for life in workers]
    assert all(versions == sorted(versions) for versions in numbers)
    assert sum(versions[-1:] == [VERSIONS] for versions in numbers) == WORKERS < len(workers)

    stored = [line for life in lives.values() for line in life if "bytes" in line]
    assert max(line["bytes"] for line in stored) < 2.2 * SIZE
    assert max(line["references"] for line in stored) <= 10
    long_lives = [life for life in lives.values() if len(life) > 40]
    growth = [life[-1]["rss"] - life[len(life) // 3]["rss"] for life in long_lives]
    assert len(growth) >= 2 and max(growth) < 8e6  # a copy for each version would be 25 MB
    if kind == "nginx":
        assert (service / "access").read_text().count("HIT") > VERSIONS / 2
        assert sum(path.stat().st_size > 0 for path in folder.iterdir()) <= 10
    print(
        f"{len(pulls)} pulls, {max(s['bytes'] for s in stored) / SIZE:.2f} models stored, grew {max(growth) / 1e6:.1f} MB"
    )


@pytest.mark.parametrize("cache", [CACHE_EVERYTHING, f"proxy_cache_key $uri; {AS_IN_THE_DOCS}"])
def test_no_cache_holds_back_a_version(cache, tmp_path):
    publisher, weights = tp.Publisher(tmp_path / "versions", "policy"), first()
    with nginx_server(tmp_path / "versions", tmp_path, cache) as url:
        workers = [(tp.Subscriber(place, "policy"), blank()) for place in (url, tp.Store(url))]
        for subscriber, _ in workers:
            with pytest.raises(tp.TransferTimeoutError):
                subscriber.pull(timeout=0)
        for version in range(1, 7):
            publisher.publish(train(weights, version))
            for subscriber, own in workers:
                assert subscriber.pull(into=own) == version and tp.digest(own) == tp.digest(weights)
    assert "HIT" in (tmp_path / "access").read_text()


def test_a_server_without_the_route_is_told_to_upgrade(monkeypatch, server):
    monkeypatch.setattr("tensorpost.mailbox.routes.is_kept", lambda ref: False)
    with pytest.raises(tp.TransferError, match="upgrade it"):
        tp.Publisher(server.url, "policy").publish(1)
