import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

import tensorpost as tp
from tensorpost.errors import ConflictError, ForbiddenError
from tensorpost.storage.commit import Commit
from tensorpost.storage.folders import Content
from tensorpost.storage.indexes import open_indexes
from tensorpost.storage.opening import open_folder
from tensorpost.transfer.provider import KEPT
from tests.support.network import FaultyProxy, http_server
from tests.support.processes import python

NAME = KEPT.ljust(32, "0")


@pytest.fixture(params=["folder", "memory", "s3", "provider", "server"])
def indexes(request, tmp_path):
    if request.param == "provider":
        return open_indexes(tp.MemoryProvider())
    if request.param == "server":
        return open_indexes(tp.connect(request.getfixturevalue("server").url))
    if request.param == "s3":
        options = request.getfixturevalue("s3")
        return open_indexes(tp.Store(f"s3://bucket/{tmp_path.name}", storage_options=options))
    url = tmp_path if request.param == "folder" else f"memory://{tmp_path.name}"
    return open_indexes(tp.Store(url))


def test_an_index_changes_only_from_what_the_writer_read(indexes):
    current = None
    for data in (b"first", b"", b"third", None, b"fifth"):
        for stale in {None, b"other"} - {current}:
            for wanted in (b"lost", None):
                with pytest.raises(ConflictError, match="another writer"):
                    indexes.replace(NAME, wanted, stale)
        assert indexes.read(NAME) == current
        assert indexes.read(NAME, 2) == (current and current[:2])
        stamp = indexes.stamp(NAME)
        assert stamp == indexes.stamp(NAME) and (stamp is None) == (current is None)
        indexes.replace(NAME, data, current)
        assert indexes.stamp(NAME) != stamp
        current = data


@pytest.mark.parametrize("indexes", ["folder", "s3", "provider", "server"], indirect=True)
def test_racing_writers_lose_no_update(indexes):
    def append(letter):
        for _ in range(5):
            while True:
                found = indexes.read(NAME)
                with contextlib.suppress(ConflictError):
                    indexes.replace(NAME, (found or b"") + letter, found)
                    break

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, [b"a", b"b", b"c", b"d"]))
    assert bytes(sorted(indexes.read(NAME))) == b"aaaaabbbbbcccccddddd"


@pytest.mark.parametrize("data", [b"slow", None])
@pytest.mark.parametrize("step", ["_stake", "_names", "_redeem"])
@pytest.mark.parametrize("place", ["folder", "memory"], indirect=True)
def test_a_frozen_writer_delays_nobody_and_is_told(place, step, data):
    slow, quick = open_folder(*place), open_folder(*place)
    slow.replace("index", b"old", None)
    real = getattr(slow, step)

    def overtaken(*arguments):
        quick.replace("index", b"quick", b"old")
        return real(*arguments)

    setattr(slow, step, overtaken)
    with pytest.raises(ConflictError):
        slow.replace("index", data, b"old")
    assert quick.read_index("index") == b"quick" and quick._names() == ["index"]


def test_a_writer_whose_claim_a_loser_revoked_tries_again(tmp_path):
    folder = open_folder(tmp_path)

    def revoked_once(claim, *rest):
        del folder._redeem
        folder.remove(claim)
        folder._redeem(claim, *rest)

    folder._redeem = revoked_once
    folder.replace("index", b"new", None)
    assert (tmp_path / "index").read_bytes() == b"new"


@pytest.mark.parametrize(("data", "event"), [("b'new'", "os.rename"), ("None", "os.rmdir")])
def test_a_killed_writer_leaves_nothing_for_long(tmp_path, data, event):
    (tmp_path / "index").write_bytes(b"old")
    code = f"""
        import os, sys
        from tensorpost.storage.opening import open_folder
        sys.addaudithook(lambda e, a: e == {event!r} and ".claim-" in a[0] and os._exit(0))
        open_folder(sys.argv[1]).replace("index", {data}, b"old")
    """
    python(code, tmp_path, torch=False)
    assert any(".claim-" in name for name in os.listdir(tmp_path))
    folder = open_folder(tmp_path)
    folder.replace("index", b"next", folder.read_index("index"))
    assert os.listdir(tmp_path) == ["index"]


def test_a_commit_removes_only_what_no_index_can_name(place):
    folder = open_folder(*place)

    def begin(name):
        commit = Commit(place[0], "index", storage_options=place[1])
        folder.write(name, [b"x"], 1)
        return commit

    def finish(commit, name):
        commit.finish(name.encode(), files=[name], owns=lambda name: name.startswith("part"))

    folder.write("notes", [b"x"], 1)
    finish(begin("part-old"), "part-old")
    winner, early = begin("part-winner"), begin("part-early")
    late, following = Commit(folder, "index"), []
    replace = winner._folder.replace
    winner._folder.replace = lambda *a, **k: (
        replace(*a, **k),
        following.append(begin("part-next")),
    )
    finish(winner, "part-winner")
    folder.write("part-late", [b"x"], 1)
    for commit, name in [(early, "part-early"), (late, "part-late")]:
        with pytest.raises(ConflictError):
            finish(commit, name)
    assert sorted(folder._names()) == ["index", "notes", "part-next", "part-winner"]
    finish(following[0], "part-next")
    with pytest.raises(FileNotFoundError, match="one shared folder"):
        finish(Commit(folder, "index"), "part-elsewhere")
    assert sorted(folder._names()) == ["index", "notes", "part-next"]


@pytest.mark.parametrize("size", [3, 9 << 20])
def test_an_exclusive_write_replaces_nothing(place, size):
    folder = open_folder(*place)
    folder.write("shard", [b"a" * size], size, exclusive=True)
    with pytest.raises(ConflictError):
        folder.write("shard", [b"b" * size], size, exclusive=True)
    assert folder.read_index("shard", 3) == b"aaa" and folder._names() == ["shard"]


def test_a_large_file_is_replaced_if_its_start_is_unchanged(place):
    folder, size = open_folder(*place), 9 << 20
    for letter, expected in (b"a", None), (b"b", b"aaa"):
        content = Content(lambda letter=letter: [letter * size], size)
        folder.replace("part", content, expected, most=3)
        with pytest.raises(ConflictError):
            folder.replace("part", content, expected, most=3)
    assert folder.read_index("part", 3) == b"bbb" and folder._names() == ["part"]


def test_subfolders_are_listed_and_removed_when_empty(place):
    folder = open_folder(*place).child("run")
    assert folder.folders() == []
    for name in "ab":
        folder.child(name).write("file", [b"x"], 1)
    assert sorted(folder.folders()) == ["a", "b"]
    folder.child("a").remove("file")
    for name in "ab":
        folder.child(name).remove_if_empty()
    assert folder.child("b").read_index("file") == b"x"
    assert folder.folders() == ["b"] or place[1]  # this S3 server drops empty prefixes late


def test_a_missing_bucket_is_not_an_empty_folder(s3):
    with pytest.raises(tp.TransferError, match="bucket"):
        open_folder("s3://no-such-bucket/run", s3).folders()


def test_an_exclusive_write_needs_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "no links here")

    monkeypatch.setattr(os, "link", refuse)
    test_an_exclusive_write_replaces_nothing((tmp_path, None), 3)


def test_only_the_same_peer_takes_a_topic_over():
    with tp.serve(token={"a": "token-of-a", "b": "token-of-b"}, uploads=True) as server:
        a, again, b = (open_indexes(tp.connect(server.url, token=f"token-of-{n}")) for n in "aab")
        a.replace(NAME, b"1", None)
        for data in (b"2", None):
            with pytest.raises(ForbiddenError, match="another publisher"):
                b.replace(NAME, data, b"1")
        tp.connect(server.url, token="token-of-b").withdraw(NAME)
        again.replace(NAME, b"3", b"1")
        open_indexes(server).replace(NAME, b"4", b"3")
        with pytest.raises(ForbiddenError):
            a.replace(NAME, b"5", b"4")


def test_a_lost_answer_is_no_conflict(server):
    with FaultyProxy(server.url, [("cut", "down", 0)]) as proxy:
        open_indexes(tp.connect(proxy.url)).replace(NAME, b"new", None)
    assert open_indexes(server).read(NAME) == b"new" and proxy.connections == 2


@pytest.mark.parametrize("kind", [tp.connect, tp.Store])
def test_refused_access_is_not_a_missing_index(kind):
    with http_server(lambda _: (403, {}, b"")) as url, pytest.raises(ForbiddenError, match="403"):
        open_indexes(kind(url)).read(NAME)
    with http_server(lambda _: (404, {}, b"")) as url:
        assert open_indexes(kind(url)).read(NAME) is None


def test_an_s3_server_without_conditional_writes_is_still_checked(s3, tmp_path, monkeypatch):
    folder = open_folder(f"s3://bucket/{tmp_path.name}", s3)
    real = folder.fs.call_s3

    def call_s3(method, **arguments):
        if {"IfMatch", "IfNoneMatch"} & arguments.keys():
            answer = {
                "Error": {"Code": "NotImplemented"},
                "ResponseMetadata": {"HTTPStatusCode": 501},
            }
            raise translate_boto_error(ClientError(answer, method))
        return real(method, **arguments)

    monkeypatch.setattr(folder.fs, "call_s3", call_s3)
    folder.replace("index", b"first", None)
    with pytest.raises(ConflictError):
        folder.replace("index", b"second", None)
    folder.replace("index", b"second", b"first")
    assert folder.read_index("index") == b"second"


@pytest.mark.parametrize(("old", "new"), [(None, b"slow"), (b"old", b"slow"), (b"old", None)])
def test_s3_itself_refuses_a_writer_that_was_overtaken(s3, tmp_path, old, new):
    slow, quick = (open_folder(f"s3://bucket/{tmp_path.name}", s3) for _ in range(2))
    quick.replace("index", old, None)

    def overtaken(*arguments):
        del slow.read_index
        quick.replace("index", b"quick", old)
        return old

    slow.read_index = overtaken
    with pytest.raises(ConflictError):
        slow.replace("index", new, old)
    assert quick.read_index("index") == b"quick"


def test_s3_with_a_wrong_key_is_not_a_missing_index(s3):
    store = tp.Store("s3://bucket/topics", storage_options={**s3, "secret": "wrong"})
    with pytest.raises(ForbiddenError):
        open_indexes(store).read(NAME)


@pytest.mark.parametrize("call", ["stat", "fstat", "preadv"])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_stale_nfs_handle_is_tried_again(tmp_path, monkeypatch, call, is_replaced):
    folder, real, us = open_folder(tmp_path), getattr(os, call), threading.get_ident()
    folder.replace("index", b"old", None)

    def stale_once(*arguments, **options):
        if threading.get_ident() != us:
            return real(*arguments, **options)
        monkeypatch.setattr(os, call, real)
        if is_replaced:
            folder.replace("index", b"newer", b"old")
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, call, stale_once)
    assert folder.read_index("index") == (b"newer" if is_replaced else b"old")
