"""A real S3 server and a real nginx, on loopback. CI requires them; elsewhere they may be absent."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from tests.support.processes import accepts, eventually, free_port, running


def program(name, advice):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if path is None:
        stop = pytest.fail if os.environ.get("TENSORPOST_REQUIRE_ALL") else pytest.skip
        stop(f"needs {name}: {advice}")
    return path


@contextlib.contextmanager
def s3_server(folder):
    """Yields the storage options for a server that has the bucket `bucket`."""
    import s3fs

    weed = program("weed", "install seaweedfs from conda-forge")
    identity = {"name": "t", "credentials": [{"accessKey": "test", "secretKey": "test-secret"}]}
    identity["actions"] = ["Admin", "Read", "Write", "List"]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{grpc}": free_port() for part in parts for grpc in ("", ".grpc")}
    arguments = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    arguments += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    arguments += ["-s3.port.iceberg=0", "-volume.max=50", "-master.volumeSizeLimitMB=256"]
    arguments += ["-master.peers=none", *(f"-{name}={port}" for name, port in ports.items())]
    options = {
        "key": "test",
        "secret": "test-secret",
        "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}",
        "client_kwargs": {"region_name": "us-east-1"},
    }
    with (
        pytest.MonkeyPatch.context() as patch,
        running(arguments, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        eventually(lambda: accepts(ports["s3.port"]), 90)
        s3fs.S3FileSystem(**options).call_s3("create_bucket", Bucket="bucket")
        yield options


@contextlib.contextmanager
def nginx_server(root, folder, cache=None):
    """With `cache`, the settings of a proxy that is put in front, which logs to `folder/access`."""
    nginx, port = program("nginx", "install it with your package manager"), free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    proxy = (
        f"location /cached/ {{ proxy_pass http://127.0.0.1:{port}/bodies/; proxy_cache zone; "
        f"access_log {folder}/access status; {cache or ''} }}"
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; error_log {folder}/log; events {{}}\n"
        f"http {{ access_log off; {' '.join(f'{kind}_temp_path {folder}/tmp;' for kind in kinds)}\n"
        f"proxy_cache_path {folder}/cache keys_zone=zone:4m; log_format status $upstream_cache_status;\n"
        f"server {{ listen 127.0.0.1:{port}; location /bodies/ {{ alias {root}/; }} {proxy} }} }}"
    )
    with running([nginx, "-e", folder / "log", "-p", folder, "-c", folder / "nginx.conf"]):
        eventually(lambda: accepts(port))
        yield f"http://127.0.0.1:{port}/{'bodies' if cache is None else 'cached'}"
