import pytest

from tests.support.services import s3_server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as options:
        yield options


@pytest.fixture(params=["folder", "memory", "s3"])
def place(request, tmp_path):
    """A URL, and the storage options for it."""
    if request.param == "s3":
        return f"s3://bucket/{tmp_path.name}", request.getfixturevalue("s3")
    return (str(tmp_path) if request.param == "folder" else f"memory://{tmp_path.name}"), None
