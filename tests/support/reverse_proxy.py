"""A real nginx before the servers of a test."""

import contextlib
from urllib.parse import urlsplit

from tests.support.processes import accepts, eventually, free_port, running
from tests.support.services import program

CACHE = "proxy_cache zone; proxy_cache_valid 200 204 206 10m;"
SETTINGS = {
    "default": "",
    "cache": CACHE,
    "stubborn-cache": f"{CACHE} proxy_ignore_headers Cache-Control Vary X-Accel-Buffering;",
    "chunked": "sub_filter_types *; sub_filter zzzzzzzzzzzzzzzzzzzzzzzz y;",
    "small": "client_max_body_size 300k;",
    "tiny": "client_max_body_size 100k;",
}


@contextlib.contextmanager
def reverse_proxy(folder):
    """Yields `behind(url, setting)`: the URL at which nginx passes on to a loopback server."""
    nginx, port = program("nginx", "install it with your package manager"), free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    locations = "\n".join(
        f"location ~ ^/{name}/(?<to>[0-9]+)/ {{ rewrite ^/{name}/[0-9]+(/.*)$ $1 break; "
        f"proxy_pass http://127.0.0.1:$to; proxy_cache_key $request_uri; {setting} }}"
        for name, setting in SETTINGS.items()
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; error_log {folder}/log; events {{}}\n"
        f"http {{ access_log off; {' '.join(f'{kind}_temp_path {folder}/tmp;' for kind in kinds)}\n"
        f"proxy_cache_path {folder}/cache keys_zone=zone:1m;\n"
        f"server {{ listen 127.0.0.1:{port};\n{locations} }} }}"
    )
    with running([nginx, "-e", folder / "log", "-p", folder, "-c", folder / "nginx.conf"]):
        eventually(lambda: accepts(port))
        yield (
            lambda url, setting: (
                f"http://127.0.0.1:{port}/{setting}/{urlsplit(url).port}{urlsplit(url).path}"
            )
        )
