import pytest

import tensorpost as tp
from tests.support.reverse_proxy import reverse_proxy


@pytest.fixture(scope="package")
def behind(tmp_path_factory):
    with reverse_proxy(tmp_path_factory.mktemp("nginx")) as url_for:
        yield url_for


@pytest.fixture(params=["direct", "default", "cache"])
def route(request, monkeypatch):
    """Runs a test three times: `tp.connect` goes direct, through nginx, and through its cache."""
    if request.param != "direct":
        behind, connect = request.getfixturevalue("behind"), tp.connect
        monkeypatch.setattr(
            tp, "connect", lambda url, **options: connect(behind(url, request.param), **options)
        )
