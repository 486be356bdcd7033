"""A save never costs a checkpoint: on shared disks, under readers, and on odd file systems."""

import errno
import json
import os
import socket
import stat
import sys
import threading
import time

import numpy as np
import pytest

import tensorpost as tp
from tensorpost.checkpoint import safetensors_files
from tensorpost.storage import local_file
from tensorpost.storage.commit import Commit
from tensorpost.storage.local_folder import LocalFolder
from tensorpost.testing import assert_same
from tests.support.processes import python

fcntl = pytest.importorskip("fcntl", reason="these tests are of POSIX file systems")
LAYOUTS = [None, 80]


def value(number):
    return {name: np.full(10, number) for name in "abc"}


def once(work):
    """A progress function that does `work` in the middle of a save."""
    todo = [work]
    return lambda done, total: todo and todo.pop()()


@pytest.mark.parametrize("name", ["17:00", "a\\b", "tab\t", "no\xa0break", "\udcff", "é [1]*"])
def test_shards_can_be_loaded_whatever_the_name(tmp_path, name):
    path, neighbour = (tmp_path / f"{n}.safetensors" for n in (name, "17_00"))
    tp.save(value(9), neighbour, max_shard_size=80)
    for turn, size in enumerate([None, 80, 80, None]):
        tp.save(value(turn), path, max_shard_size=size)
        assert_same(value(turn), tp.load(path))
    assert_same(value(9), tp.load(neighbour))
    assert len(os.listdir(tmp_path)) == 5


def test_the_first_releases_shards_with_a_colon_load(tmp_path, released):
    code = """
        import sys, numpy as np, tensorpost as tp
        tp.save([np.ones(2), np.arange(600_000)], sys.argv[1], max_shard_size=9)
    """
    python(code, tmp_path / "3:4.safetensors", torch=False, **released)
    assert_same([np.ones(2), np.arange(600_000)], tp.load(tmp_path / "3:4.safetensors"))


@pytest.mark.parametrize("before", LAYOUTS)
@pytest.mark.parametrize("after", LAYOUTS)
@pytest.mark.parametrize("mode", [0o600, 0o660, 0o400])
def test_permissions_are_kept_across_layouts(tmp_path, before, after, mode):
    def modes():
        files = [file for file in tmp_path.iterdir() if file.stat().st_size]
        return {stat.S_IMODE(file.stat().st_mode) for file in files}

    tp.save(value(1), tmp_path, max_shard_size=before)
    for file in tmp_path.iterdir():
        file.chmod(mode)
    seen = set()
    tp.save(value(2), tmp_path, max_shard_size=after, progress=lambda *_: seen.update(modes()))
    assert modes() == {mode} and seen <= {mode, 0o600}


def refuse(*_):
    raise PermissionError(errno.EPERM, "refused")


def test_a_group_that_cannot_be_kept_passes_its_rights_to_no_other(tmp_path, monkeypatch):
    folder = LocalFolder(str(tmp_path))
    folder.write("a", [b"1"], 1)
    theirs = folder.permissions(["a"])._replace(mode=0o664, group=os.getgid() + 1)
    monkeypatch.setattr(os, "chown", refuse)
    folder.write("a", [b"2"], 1, permissions=theirs)
    assert folder.permissions(["a"]).mode == 0o644


def test_a_file_system_that_refuses_chmod_and_has_no_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    for turn, size in enumerate([None, None, 80, 80]):
        tp.save(value(turn), tmp_path, max_shard_size=size)
        assert_same(value(turn), tp.load(tmp_path))


def test_macos_is_asked_to_empty_the_drives_cache(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: calls.append(command))
    tp.save(1, tmp_path)
    assert calls == [51, 51], "the file, and its folder"


def on_another_node(work):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "other")
        patch.setattr(fcntl, "flock", lambda *_: None)
        work()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ours", LAYOUTS)
@pytest.mark.parametrize("theirs", LAYOUTS)
@pytest.mark.parametrize("old", ["nothing", *LAYOUTS])
def test_of_two_racing_saves_one_wins_whole(tmp_path, old, ours, theirs):
    told = []

    def save(number, size, **options):
        try:
            tp.save(value(number), tmp_path, max_shard_size=size, **options)
        except tp.TransferError as error:
            assert "another" in str(error)
            told.append(number)

    if old != "nothing":
        save(0, old)
    # Late, when some of our shards are in place and the next is being written.
    meanwhile = once(lambda: on_another_node(lambda: save(2, theirs)))
    save(1, ours, progress=lambda n, _: n > 80 and meanwhile(n, _))
    assert told == ([] if ours is None else [1])
    assert_same(value(2 if told else 1), tp.load(tmp_path))
    assert len(os.listdir(tmp_path)) == (4 if told and theirs else 1)


@pytest.mark.parametrize("old", ["nothing", *LAYOUTS])
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_single_file_that_appears_as_an_index_is_swapped_wins(tmp_path, monkeypatch, old, moment):
    real, rival = Commit.finish, once(lambda: tp.save(value(2), tmp_path))

    def finish(*arguments, **options):
        if moment == "before":
            rival(0, 0)
        real(*arguments, **options)
        rival(0, 0)

    if old != "nothing":
        tp.save(value(0), tmp_path, max_shard_size=old)
    monkeypatch.setattr(Commit, "finish", finish)
    with pytest.raises(tp.TransferError):
        tp.save(value(1), tmp_path, max_shard_size=80)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(value(2), tp.load(tmp_path))


def test_the_shards_of_a_killed_save_go_with_the_next(tmp_path):
    for size in LAYOUTS:
        tp.save(value(1), tmp_path, max_shard_size=80)
        (tmp_path / "model.safetensors.index.json").unlink()
        tp.save(value(2), tmp_path, max_shard_size=size)
        assert len(os.listdir(tmp_path)) == (4 if size else 1)


def test_what_another_node_left_goes_when_it_is_old(tmp_path, monkeypatch):
    real = fcntl.flock

    def nfs_flock(descriptor, operation):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "not open for writing")
        real(descriptor, operation)

    def die_in_a_save():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(os, "remove", lambda path: None)
            tp.save(
                [np.ones(9999), np.ones(9)],
                tmp_path,
                max_shard_size=9,
                progress=lambda *_: 1 / 0,
            )

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    on_another_node(die_in_a_save)
    tp.save(value(1), tmp_path, max_shard_size=80)
    left = list(tmp_path.glob(".*"))
    assert len(left) == 1
    for file in left:
        os.utime(file, (time.time() - 90_000,) * 2)
    tp.save(value(2), tmp_path)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    die_in_a_save()
    time.sleep(0.02)
    tp.save(value(3), tmp_path)
    assert not list(tmp_path.glob("*.partial")), "our own goes at once"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["", "named.safetensors"])
def test_a_load_during_saves_gives_one_version(tmp_path, name):
    stop, path = threading.Event(), f"{tmp_path}/{name}"

    def keep_saving():
        while not stop.is_set():
            for turn, size in enumerate([80, None, 80, 80, None]):
                tp.save(value(turn), path, max_shard_size=size)

    tp.save(value(0), path)
    saver = threading.Thread(target=keep_saving)
    saver.start()
    try:
        for _ in range(100):
            loaded = tp.load(tmp_path)
            assert_same(value(int(loaded["a"][0])), loaded)
    finally:
        stop.set()
        saver.join()


@pytest.mark.parametrize("saves", [[80], [None], [None, 80]])
def test_saves_between_reading_an_index_and_opening_its_shards(tmp_path, monkeypatch, saves):
    """After two, the shards have the same names and sizes again."""
    tp.save(value(1), tmp_path, max_shard_size=80)
    meanwhile = once(lambda: [tp.save(value(2), tmp_path, max_shard_size=size) for size in saves])
    real = safetensors_files.open_shard
    monkeypatch.setattr(safetensors_files, "open_shard", lambda *a: (meanwhile(0, 0), real(*a))[1])
    assert_same(value(2), tp.load(tmp_path))


def test_a_link_stays_a_link(tmp_path):
    link, real = tmp_path / "latest.safetensors", tmp_path / "runs" / "7.safetensors"
    link.symlink_to("runs/7.safetensors")
    for turn, size in enumerate([None, None, 80, 80, None]):
        tp.save(value(turn), link, max_shard_size=size)
        assert_same([value(turn)] * 2, [tp.load(link), tp.load(real)])
    assert link.is_symlink() and os.listdir(real.parent) == [real.name]
    (tmp_path / "model.safetensors").symlink_to(real)
    tp.save("a folder of links to someone's model", tmp_path)
    assert_same(value(4), tp.load(real))
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(tp.TransferError, match="symbolic links"):
        tp.save(1, tmp_path / "loop")


def test_a_deleted_working_directory(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    tp.save(value(1), tmp_path, max_shard_size=80)
    assert_same(value(1), tp.load(tmp_path))
    with pytest.raises(tp.TransferError, match="absolute path"):
        tp.save(1, "a.safetensors")


def test_more_shards_than_descriptors(tmp_path):
    code = """
        import resource, sys, numpy as np, tensorpost as tp
        from tensorpost.cli.main import main
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        tp.save([np.full(2, n) for n in range(50)], sys.argv[1], max_shard_size=1)
        for options in ({}, {"mmap": True}, {"lazy": True}):
            assert [a[1] for a in tp.fetch(tp.load(sys.argv[1], **options))] == list(range(50))
        sys.exit(main(["verify", sys.argv[1]]))
    """
    assert python(code, tmp_path, torch=False).startswith("ok")


def test_a_shard_that_is_not_held_open_is_never_mixed_up(tmp_path, monkeypatch):
    monkeypatch.setattr(local_file, "_is_scarce", lambda descriptor: True)
    tp.save(value(1), tmp_path, max_shard_size=80)
    lazy = tp.load(tmp_path, lazy=True)
    assert_same(value(1), tp.load(tmp_path, mmap=True))
    assert_same(value(2), tp.load(tmp_path, progress=once(lambda: tp.save(value(2), tmp_path))))
    tp.save(value(3), tmp_path, max_shard_size=80)
    with pytest.raises(tp.TransferError, match="replaced"):
        tp.fetch(lazy)


def test_an_unreadable_array_is_named(tmp_path):
    for save in (tp.save, tp.save_in_background):
        with pytest.raises(tp.EncodeError, match=r'obj\["w"\].*ZeroDivision'):
            save({"w": tp.Buffer(99_999, lambda offset, n: 1 / 0)}, tmp_path)


def test_shards_never_take_the_place_of_a_file_with_another_ending(tmp_path):
    tp.save("old", path := tmp_path / "last.ckpt")
    with pytest.raises(ValueError, match="shards need a folder"):
        tp.save([np.ones(2), np.zeros(2)], path, max_shard_size=9)
    assert tp.load(path) == "old"


def test_a_damaged_index_can_be_saved_over(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps([]))
    tp.save(value(1), tmp_path, max_shard_size=80)
    assert_same(value(1), tp.load(tmp_path))


@pytest.mark.parametrize("save", [tp.save, tp.save_in_background])
@pytest.mark.parametrize(
    "options", [{"registry": {}}, {"key": "text"}, {"progress": "yes"}, {"storage_options": 1}]
)
def test_a_wrong_option_is_named_at_once(tmp_path, save, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        save(1, tmp_path, **options)
    assert not os.listdir(tmp_path)


def test_a_file_that_another_nfs_client_replaced_is_loaded_again(tmp_path, monkeypatch):
    def stale(*_):
        monkeypatch.delattr(os, "preadv")  # the second load is then read as on Windows
        raise OSError(errno.ESTALE, "Stale file handle")

    def replace():
        tp.save(value(2), tmp_path)
        monkeypatch.setattr(os, "preadv", stale)

    tp.save(value(1), tmp_path)
    assert_same(value(2), tp.load(tmp_path, progress=once(replace)))


def test_a_crowded_folder_is_not_listed_for_every_file(tmp_path, monkeypatch):
    for number in range(300):
        (tmp_path / str(number)).touch()
    tp.save(value(0), tmp_path, max_shard_size=80)
    listings, real = [], LocalFolder.files
    monkeypatch.setattr(LocalFolder, "files", lambda self: listings.append(1) or real(self))
    tp.save(1, tmp_path / "sample.safetensors")
    assert not listings
    tp.save(value(1), tmp_path)
    assert len(os.listdir(tmp_path)) == 302, "the old shards go all the same"
    (tmp_path / "ranks.index").touch()
    with pytest.raises(ValueError, match="another kind"):
        tp.save(value(2), tmp_path)


@pytest.mark.parametrize("moment", [160, 240])
def test_a_slow_loser_spares_the_shards_that_have_its_names_by_now(tmp_path, moment):
    others = once(lambda: [tp.save(value(2), tmp_path, max_shard_size=s) for s in (None, 80)])
    with pytest.raises(tp.TransferError, match="another save"):
        tp.save(
            value(1),
            tmp_path,
            max_shard_size=80,
            progress=lambda n, _: n == moment and others(n, _),
        )
    assert_same(value(2), tp.load(tmp_path))


@pytest.mark.parametrize("theirs", [0, 2], ids=["the same bytes", "other bytes"])
@pytest.mark.parametrize("call", ["_stake", "_redeem"])
def test_shards_never_remove_a_single_file_that_came_while_they_stood_still(
    tmp_path, monkeypatch, call, theirs
):
    real, rival = getattr(LocalFolder, call), once(lambda: tp.save(value(theirs), tmp_path))

    def stand_still(folder, *arguments):
        if None in arguments[1:3] and (tmp_path / "model.safetensors.index.json").exists():
            rival(0, 0)
        real(folder, *arguments)

    tp.save(value(0), tmp_path)
    monkeypatch.setattr(LocalFolder, call, stand_still)
    with pytest.raises(tp.TransferError, match="another save"):
        tp.save(value(1), tmp_path, max_shard_size=80)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_same(value(theirs), tp.load(tmp_path))
