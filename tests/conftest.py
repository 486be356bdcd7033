import datetime
import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import tensorpost as tp
from tests.support.frameworks import only_in_ci
from tests.support.released import released  # noqa: F401 - a fixture

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TENSORPOST_EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


IO_FOLDERS = {
    *("checkpoint", "cli", "foreign", "gpu", "integrations"),
    *("mailbox", "storage", "transfer", "versions"),
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in IO_FOLDERS:
            item.add_marker("io")
    # Files with slow tests start first, so that no worker ends the run alone on one.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow"):
        only_in_ci("this test")


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def registry():
    return tp.Registry()


@pytest.fixture
def server():
    with tp.serve(uploads=True) as running:
        yield running


@pytest.fixture
def weights():
    """About 1.3 MB, with a tie, a strided tensor and a numpy array."""
    generator = torch.Generator().manual_seed(0)
    embed = torch.randn(500, 256, generator=generator)
    return {
        "embed": embed,
        "bias": torch.randn(7, generator=generator),
        "turned": torch.randn(300, 400, generator=generator).t(),
        "counts": np.arange(40_000),
        "head": embed,
        "step": 3,
    }


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    """PEM files: an authority, a server, a client named site-1, and a stranger's authority."""
    import trustme

    folder, authority = tmp_path_factory.mktemp("certs"), trustme.CA()
    until = datetime.datetime.now() + datetime.timedelta(days=2)
    blobs = {
        "ca": authority.cert_pem,
        "other_ca": trustme.CA().cert_pem,
        "server": authority.issue_cert("127.0.0.1", not_after=until).private_key_and_cert_chain_pem,
        "client": authority.issue_cert(
            "x.test", common_name="site-1"
        ).private_key_and_cert_chain_pem,
        "dns_client": authority.issue_cert("site-2.test").private_key_and_cert_chain_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    return {name: str(folder / name) for name in blobs}
