"""Checkpoints on buckets, web servers and the hub."""

import datetime
import hashlib
import http.server
import json
import os
import re
import sys
import threading
import time
import tracemalloc
from urllib.parse import unquote

import numpy as np
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

import tensorpost as tp
from tensorpost.storage import s3 as multipart
from tensorpost.testing import assert_same
from tests.support.processes import free_port, python

VALUE = {"a": np.arange(99), "b": np.ones(99)}


@pytest.fixture(params=["memory", "s3"])
def bucket(request, tmp_path):
    """A folder's URL, and the options of `save` and `load` for it."""
    if request.param == "s3":
        return f"s3://bucket/{tmp_path.name}/", {"storage_options": request.getfixturevalue("s3")}
    return f"memory://{tmp_path.name}/", {}


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves `server.find(path)`, after the statuses in `server.faults`. 0 is a hang-up."""

    def do_GET(self):
        self.server.requests.append(self.path)
        status = self.server.faults.pop(0) if self.server.faults else 200
        if not status:
            return
        data = self.server.find(self.path) if status == 200 else b""
        status, data = (data, b"") if isinstance(data, int) else (status, data)
        tag = hashlib.md5(data).hexdigest()
        if status == 200 and (span := re.findall(r"\d+", self.headers.get("Range", ""))):
            status, data = 206, data[int(span[0]) : int(span[1]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", tag)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path):
    def find(path):
        file = tmp_path / unquote(path.partition("?")[0]).lstrip("/")
        return file.read_bytes() if file.is_file() else 404

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.find, server.faults, server.requests = find, [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("max_shard_size", [None, 9])
@pytest.mark.parametrize(
    "new", [{"a": -np.arange(99), "b": np.zeros(99)}, 1], ids=["alike", "short"]
)
def test_a_replaced_checkpoint_is_called_replaced(bucket, max_shard_size, new):
    url, options = bucket
    tp.save(VALUE, url, max_shard_size=max_shard_size, **options)
    lazy = tp.load(url, lazy=True, **options)
    tp.save(new, url, max_shard_size=max_shard_size, **options)
    with pytest.raises(tp.TransferError, match="replaced"):
        lazy["b"].fetch()
    assert_same(new, tp.load(url, **options))


def test_a_file_that_is_replaced_while_its_header_is_read(monkeypatch):
    url, real, turns = "memory://racing/a.safetensors", MemoryFileSystem.cat_file, [1, 2]

    def cat_file(self, path, start=None, **options):
        if start == 8 and turns:
            tp.save(["x" * turns.pop()], url)
        return real(self, path, start=start, **options)

    tp.save(VALUE, url)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
    assert tp.load(url) == ["x"]
    turns += range(900, 0, -100)
    with pytest.raises(tp.TransferError, match="replaced"):
        tp.load(url)


def test_glob_characters_are_letters(bucket):
    url, options = bucket
    tp.save("neighbour", f"{url}run1/", **options)
    for name in ("run[1]/", "run*/", "a?[b].safetensors"):
        tp.save(VALUE, url + name, max_shard_size=9, **options)
        assert_same(VALUE, tp.load(url + name, **options))
    assert tp.load(f"{url}run1", **options) == "neighbour"


def test_s3_parts_go_in_parallel_in_bounded_memory(s3, monkeypatch):
    import s3fs

    real, running, most, reads = s3fs.S3FileSystem._call_s3, [], [], []

    async def counted(self, method, *arguments, **options):
        running.append(method)
        most.append(running.count("upload_part"))
        try:
            return await real(self, method, *arguments, **options)
        finally:
            running.remove(method)

    def read(offset, n):
        reads.append(n)
        return (np.arange(offset, offset + n, dtype="u4") % 251).astype("u1").data

    tp.save(0, url := "s3://bucket/parts.safetensors", storage_options=s3)
    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted)
    monkeypatch.setattr(multipart, "_MOST_IN_FLIGHT", 1)
    size, text = 100 << 20, "a header of two parts" * 400_000
    tracemalloc.start()
    tp.save(tp.Buffer(size, lambda _, n: reads.append(n) or bytes(n)), url, storage_options=s3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(most) == 2 and sum(reads) == 2 * size and peak < 0.8 * size
    tp.save([text, tp.Buffer(9 << 20, read)], url, storage_options=s3)
    got = tp.load(url, storage_options=s3)
    assert got[0] == text and got[1].read(0, 9 << 20) == read(0, 9 << 20)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_s3_after_a_fork_and_at_exit(s3):
    s3 = {**s3, "endpoint_url": s3["endpoint_url"].replace("127.0.0.1", "localhost")}
    code = f"""
        import os, weakref, numpy as np, tensorpost as tp
        store = tp.Store("s3://bucket/forked", storage_options={s3!r})
        message = tp.encode(np.arange(99_999), provider=store)
        if os.fork() == 0:
            parents = weakref.ref(store._folder._fs)  # closing it would stall the parent
            seventh = int(tp.decode(message, source=store)[7])
            os._exit(seventh if parents() else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        tp.save_in_background(np.arange(3 << 20), "s3://bucket/exit/", storage_options={s3!r})
    """
    assert python(code, torch=False) == "7"
    assert_same(np.arange(3 << 20), tp.load("s3://bucket/exit", storage_options=s3))


def test_an_upload_is_as_old_as_the_last_page_of_its_parts():
    now, aborted = datetime.datetime.now(), []

    class Paged:
        def call_s3(self, method, **query):
            if method == "list_multipart_uploads":
                key = query.get("KeyMarker", "a")
                uploads = [{"Key": f"run/{key * 32}", "UploadId": key}]
                return {"Uploads": uploads, "IsTruncated": key == "a", "NextKeyMarker": "b"}
            if method == "list_parts":
                is_last = "PartNumberMarker" in query
                age = datetime.timedelta(hours=0 if is_last and query["UploadId"] == "a" else 9)
                page = {"Parts": [{"LastModified": now - age}], "NextPartNumberMarker": 1000}
                return {**page, "IsTruncated": not is_last}
            return aborted.append(query["UploadId"])

    assert multipart.abort_uploads(Paged(), "bucket/run", time.time() - 3600) == 1
    assert aborted == ["b"]


def test_an_azure_blob_is_committed_in_place_and_never_in_part(monkeypatch):
    class Blob(AbstractBufferedFile):
        """As adlfs's file does, it stages blocks, and commits them when it is closed."""

        def _initiate_upload(self):
            self.blocks = []

        def _upload_chunk(self, final=False):
            self.blocks.append(self.buffer.getvalue())
            if final:
                MemoryFileSystem().pipe(self.path, b"".join(self.blocks))

    class Azure(MemoryFileSystem):
        protocol, mv, cp_file = ("abfs", "az"), None, None

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("az://"))

        def _open(self, path, mode, block_size, **_):
            return Blob(self, path, mode, block_size)

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "az", Azure)
    tp.save(VALUE, url := "az://container/a.safetensors")
    with pytest.raises(ZeroDivisionError):
        tp.save(np.ones(600_000), url, progress=lambda *_: 1 / 0)
    assert_same(VALUE, tp.load(url))


def test_a_file_system_with_its_own_move(tmp_path):
    tp.save(VALUE, f"local://{tmp_path}/run[1]/", max_shard_size=9)
    assert_same(VALUE, tp.load(tmp_path / "run[1]"))
    assert len(os.listdir(tmp_path / "run[1]")) == 3


def test_passing_faults_at_any_request_are_waited_out(web, tmp_path):
    tp.save(VALUE, tmp_path, max_shard_size=9)
    tp.load(web.url)
    for position in range(len(web.requests)):
        web.faults[:] = [200] * position + [[503, 503], [429, 500], [0, 0, 0]][position % 3]
        assert_same(VALUE, tp.load(web.url))


def test_a_lasting_fault_is_named_without_the_urls_secrets(web):
    url = f"{web.url}/a.safetensors?token=secret"
    for status, said in [(503, "answered 503"), (403, "answered 403"), (404, "does not exist;")]:
        web.find = lambda path, status=status: status
        with pytest.raises(tp.TransferError, match=said) as caught:
            tp.load(url, timeout=0.1)
        assert "secret" not in str(caught.value)
        assert isinstance(caught.value, FileNotFoundError) == (status != 503)
    with pytest.raises(tp.TransferError, match="ConnectionRefused"):
        tp.load(f"http://127.0.0.1:{free_port()}/a.safetensors", timeout=0.1)


def test_a_query_string_goes_to_every_file(web, tmp_path):
    tp.save(VALUE, tmp_path / "a #1%.safetensors", max_shard_size=9)
    for ending in ("", ".index.json"):
        assert_same(VALUE, tp.load(f"{web.url}/a%20%231%25.safetensors{ending}?sig=a/b"))
    assert all(path.endswith("?sig=a/b") for path in web.requests)


def test_the_hub_is_read_at_one_commit_with_few_api_calls(web):
    commit = "c" * 40
    data = safetensors.numpy.save({str(n): np.full(9, n) for n in range(20)}, {"format": "np"})

    def find(path):
        path = path.partition("?")[0]
        if path == f"/owner/model/resolve/{commit}/model.safetensors":
            return data
        if path.rstrip("/") == f"/api/models/owner/model/tree/{commit}":
            file = {"type": "file", "path": "model.safetensors", "size": len(data), "oid": "0"}
            return json.dumps([file]).encode()
        is_repository = re.fullmatch(r"/api/models/owner/model(/revision/\w+)?", path)
        return json.dumps({"id": "owner/model", "sha": commit}).encode() if is_repository else 404

    web.find = find
    code = """
        import tensorpost as tp
        for path in ("", "@main/", "/model.safetensors"):
            lazies = tp.load("hf://owner/model" + path, lazy=True)
            print(sum(lazy.fetch()[0] for lazy in lazies.values()))
    """
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    settings = {**os.environ, "HF_ENDPOINT": web.url, **quiet}
    assert python(code, torch=False, env=settings).split() == ["190"] * 3
    assert sum(path.startswith("/api/") for path in web.requests) <= 3 * 4


def test_on_s3_the_loser_of_a_race_is_told(s3, tmp_path):
    url, options = f"s3://bucket/{tmp_path.name}/", {"storage_options": s3}

    def shards(number, **more):
        tp.save([np.full(9, number), np.ones(9)], url, max_shard_size=9, **options, **more)

    def part(rank, **more):
        tp.save(
            tp.Shard(np.ones(2), (4,), (2 * rank,)), url + "part.safetensors", **options, **more
        )

    for save in (shards, shards, part):
        rivals = [save]
        with pytest.raises(tp.TransferError, match=r"another save|only a part"):
            save(0, progress=lambda *_, rivals=rivals: rivals and rivals.pop()(1))
    assert tp.load(url, **options)[0][0] == 1
    assert tp.load(url + "part.safetensors", **options).offset == (2,)
