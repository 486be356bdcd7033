import pytest

import tensorpost as tp


@pytest.fixture(params=["server", "connection", "folder", "bucket"])
def places(request, tmp_path):
    """Where a publisher writes, where a subscriber reads, and what has the `stats`."""
    if request.param in ("folder", "bucket"):
        url = tmp_path if request.param == "folder" else f"memory://{tmp_path.name}"
        yield tp.Store(url), url, tp.Store(url)
        return
    with tp.serve(uploads=True) as server:
        yield server if request.param == "server" else server.url, server.url, server
