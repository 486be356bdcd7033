"""Topics that each layout's release wrote open in every later one."""

import shutil

import pytest

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.processes import ROOT
from tests.support.versions import CountingStore, stored_files, stored_index
from tests.versions.golden import KEY, LAST, joined, part, value, with_a_view, write

GOLDEN = ROOT / "tests/golden/topics"
TOPICS = sorted(f"{path.parent.name}/{path.name}" for path in GOLDEN.glob("*/*"))


def settings(name):
    key = {"key": KEY} if name.endswith(("signed", "rewound")) else {}
    return key, {"sharded": joined, "rewound": with_a_view}.get(name.split("/")[-1], value)


def check(folder, name):
    key, expected = settings(name)
    subscriber = tp.Subscriber(folder, "policy", timeout=0, **key)
    assert subscriber.pull() == LAST
    assert_same(expected(LAST), subscriber.value)
    assert expected is joined or subscriber.value["tied"] is subscriber.value["weight"]
    if not name.endswith("plain"):
        assert subscriber.pull(version=2) == 2
        assert_same(expected(2), subscriber.value)
        store, worker = CountingStore(folder), expected(3)
        opened = []
        store.before_read = opened.append
        assert tp.Subscriber(store, "policy", **key).pull(into=worker["weight"], select="weight")
        assert_same(expected(LAST)["weight"], worker["weight"])
        assert max(opened) < 6000  # only a delta


def test_each_kind_of_topic_has_golden_files():
    kinds = [
        f"{layout}/{kind}" for layout in "12" for kind in ("plain", "deltas", "sharded", "signed")
    ]
    assert {*kinds, "2/rewound"} <= set(TOPICS)


@pytest.mark.parametrize("name", TOPICS)
def test_a_golden_topic_is_read(name):
    check(GOLDEN / name, name)


def test_the_generator_writes_what_the_test_reads(tmp_path):
    write(tmp_path, 2)
    for folder in tmp_path.iterdir():
        check(folder, folder.name)


@pytest.mark.parametrize("name", TOPICS)
def test_a_golden_topic_is_carried_on_with_deltas(name, tmp_path):
    folder, (key, expected) = shutil.copytree(GOLDEN / name, tmp_path / "topic"), settings(name)
    subscriber = tp.Subscriber(folder, "policy", timeout=0, **key)
    subscriber.pull()
    ranks = (
        [{"rank": r, "world_size": 2, "split": 2} for r in (0, 1)] if expected is joined else [{}]
    )
    for rank, options in reversed(list(enumerate(ranks))):
        with pytest.raises(tp.TransferTimeoutError):  # the part that never appeared is not joined
            subscriber.wait()
        publisher = tp.Publisher(folder, "policy", **options, **key)
        assert publisher.version == LAST
        publisher.publish(part(7, rank) if options else expected(7), LAST + 1)
        assert stored_index(folder, "policy", rank, **key)["versions"][-1]["delta"]
    assert subscriber.wait() == subscriber.pull() == LAST + 1
    assert_same(expected(7), subscriber.value)
    assert {path.name for path in folder.iterdir()} == stored_files(
        folder, "policy", len(ranks), **key
    )
