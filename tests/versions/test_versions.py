import copy
import dataclasses
import gc
import os
import shutil
import threading
import time
import tracemalloc

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.versions.index import index_name
from tests.support.versions import SIZE, CountingStore, blank, damage, first, train

KEY = bytes(range(32))


class Run:
    """A publisher and a subscriber on a folder."""

    def __init__(self, folder, **options):
        self.folder, self.store = folder, CountingStore(folder)
        self.publisher = tp.Publisher(folder, "policy", **options)
        self.subscriber = tp.Subscriber(self.store, "policy", key=options.get("key"), timeout=2)
        self.weights, self.worker = first(), blank()
        self.index = folder / index_name("policy", 0)

    def publish(self, count=1, share=0.024):
        for _ in range(count):
            self.publisher.publish(train(self.weights, (self.publisher.version or 0) + 1, share))

    def pull(self, **options):
        """The share of the model that was moved."""
        self.store.moved()
        assert self.subscriber.pull(into=self.worker, **options) == self.publisher.version
        assert tp.digest(self.worker) == tp.digest(self.weights)
        return self.store.moved() / SIZE

    def stored(self):
        return tp.decode(self.index.read_bytes())["versions"]


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize("key", [None, KEY], ids=["unsigned", "signed"])
def test_every_place_follows_restarts_and_clears(places, key):
    target, source, counted = places
    weights, worker, subscriber = first(), blank(), tp.Subscriber(source, "a/b ü?", key=key)
    for step in range(0, 60, 5):
        if step % 15 == 0:
            publisher = tp.Publisher(target, "a/b ü?", keep=2, key=key)
            assert publisher.version == (step - 5 if step else None)
        assert publisher.publish(train(weights, step), version=np.int64(step)) == step
        expected = tp.digest(weights)
        weights["embed"][0] = step  # at once, and before anyone has read it
        assert subscriber.pull(into=worker) == subscriber.version == step
        assert tp.digest(worker) == expected
        assert SIZE < counted.stats()["bytes"] < 2.3 * SIZE
    publisher.clear()
    assert counted.stats() == {"references": 0, "bytes": 0}
    assert publisher.version is None and publisher.publish(weights) == subscriber.wait(timeout=0)
    assert subscriber.pull(into=worker) == 1 and tp.digest(worker) == tp.digest(weights)


def test_a_pull_moves_the_fewest_bytes(run):
    run.publish()
    assert 1 < run.pull() < 1.01
    assert run.pull() == 0
    for behind in (1, 3, 4):
        run.publish(behind)
        assert 0 < run.pull() < 0.025 * behind
    run.publish(9)
    assert 1 < run.pull() < 1.1
    for _ in range(4):  # each is about half of a full copy
        for array in run.weights.values():
            array.view(np.uint16)[:] += np.random.default_rng(0).integers(0, 256, array.shape, "u2")
        run.publish()
    assert 1 < run.pull() < 1.01


def test_a_restarted_worker_and_publisher_go_on_with_deltas(run):
    run.publish(2)
    run.pull()
    run.publisher = tp.Publisher(run.folder, "policy")
    run.subscriber = tp.Subscriber(run.store, "policy")
    run.publish()
    assert run.pull() < 0.03


@pytest.mark.parametrize("behind", [0, 2])
def test_drift_is_healed_by_the_arrays_that_drifted(tmp_path, behind):
    run = Run(tmp_path, chunk_size=4096)
    run.publish(2)
    run.pull()
    run.publish(behind)
    run.worker["up"][3, 3] += 1
    assert 0.29 < run.pull() < 0.4


def test_frozen_arrays_and_arrays_that_changed_wholly(tmp_path):
    run = Run(tmp_path, chunk_size=4096, keep=8)
    run.publish()
    run.pull()
    for seed in range(2):
        run.weights["up"].view(np.uint16)[:] = np.random.default_rng(seed).integers(
            0, 1 << 16, (128, 384)
        )
        run.publisher.publish(run.weights)
    assert 0.29 < run.pull() < 0.35  # once, not twice


def test_full_copies_are_stored_now_and_then(tmp_path):
    run = Run(tmp_path, keep=2, full_every=5)
    fulls = []
    for step in range(1, 13):
        run.publish()
        fulls += [step] if run.stored()[-1]["full"] else []
        assert run.pull() < 0.03 or step == 1
    assert fulls == [1, 6, 11]
    name = run.stored()[-2]["full"][0]
    assert set(tp.load(tmp_path / name)) == set(run.weights)


def test_modules_with_ties_buffers_and_other_items(tmp_path):
    def model():
        net = torch.nn.Sequential(
            torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 64)
        )
        net[2].weight = net[0].weight
        return net

    trainer, worker = model(), {"policy": model(), "step": 0, "log": [], "pair": (model(), 1)}
    kept, address = worker["policy"], worker["policy"][0].weight.data_ptr()
    publisher, subscriber = tp.Publisher(tmp_path, "t"), tp.Subscriber(tmp_path, "t", into=worker)
    for step in range(1, 7):
        trainer(torch.randn(4, 64))
        trainer[0].weight.data[step] += 1
        value = {"policy": trainer, "step": step, "log": [b"x" * 5000] * step, "pair": (trainer, 1)}
        publisher.publish(value)
        assert subscriber.pull() == step and tp.digest(worker) == tp.digest(value)
    assert worker["policy"] is kept and kept[0].weight.data_ptr() == address
    with torch.device("meta"):
        empty = model()
    subscriber.pull(into=empty, select="policy")
    assert tp.digest(empty) == tp.digest(trainer)


def test_a_tied_and_an_untied_side_and_a_compiled_one(tmp_path):
    def pair(tied):
        net = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in "12"))
        net[1].weight = net[0].weight if tied else net[1].weight
        return net

    tied, store = pair(True), CountingStore(tmp_path)
    compiled = torch.nn.ModuleDict({"_orig_mod": tied})  # the keys that torch.compile gives
    for topic, worker in ("clones", pair(True)), ("compiled", pair(False)):
        publisher, subscriber = tp.Publisher(tmp_path, topic), tp.Subscriber(store, topic)
        for step in range(3):
            tied[0].weight.data[step] += 1
            clones = {name: weight.clone() for name, weight in tied.state_dict().items()}
            publisher.publish(clones if topic == "clones" else compiled)
            subscriber.pull(into=worker)
            assert tp.digest(worker) == tp.digest(tied) and (store.moved() < 5000 or not step)
    publisher.publish(pair(False))
    with pytest.raises(tp.DecodeError, match="tied"):
        subscriber.pull(into=pair(True))


def test_the_fields_of_a_dataclass_and_a_cycle_are_set(tmp_path, registry):
    @dataclasses.dataclass
    class State:
        weights: dict
        step: int

    registry.register(State)
    value, worker = State(first(), 7), State(blank(), 0)
    value.weights["all"], worker.weights["all"] = value.weights, worker.weights
    tp.Publisher(tmp_path, "t", registry=registry, shared=True).publish(value)
    tp.Subscriber(tmp_path, "t", registry=registry).pull(into=worker)
    assert worker.step == 7
    assert tp.digest(worker, registry=registry) == tp.digest(value, registry=registry)


def test_any_value_without_a_target_while_its_structure_changes(run):
    values, weights = [], run.weights
    for step in range(1, 9):
        extra = [np.arange(step + i) for i in range(step % 3)]
        value = {"extra": extra, **dict(sorted(train(weights, step).items(), reverse=step % 2))}
        run.publisher.publish(value)
        if step % 3 != 2:
            run.subscriber.pull()
            values.append((run.subscriber.value, tp.digest(value)))
            assert run.store.moved() < 0.07 * SIZE or step == 1
    assert all(tp.digest(value) == expected for value, expected in values)  # none has changed since
    for value in (None, "text", {"empty": np.zeros(0)}, {"empty": np.zeros(0)}, b"x" * 9000):
        run.publisher.publish(value)
        assert run.subscriber.pull() and tp.digest(run.subscriber.value) == tp.digest(value)


def test_a_worker_with_other_names_dtypes_and_layouts_gets_deltas(tmp_path):
    store, master = (
        CountingStore(tmp_path),
        {"w": torch.randn(300, 400), "v": torch.randn(300, 400)},
    )
    publisher = tp.Publisher(tmp_path, "t", dtype=torch.bfloat16, compress=True)
    worker = {"W": torch.zeros(300, 400), "V": torch.zeros(400, 300, dtype=torch.bfloat16).t()}
    subscriber = tp.Subscriber(store, "t", select="model", rename=str.upper, cast=True)
    for step in range(6):
        master["w"][step] += 1
        master["v"][step] += 1
        publisher.publish({"model": master, "optimizer": torch.zeros(9)})
        worker["W"][0, 0] += 1
        subscriber.pull(into=worker)
        assert all(
            torch.equal(worker[k.upper()].bfloat16(), w.bfloat16()) for k, w in master.items()
        )
        assert store.moved() < 5000 or not step
    with pytest.warns(tp.MismatchWarning):
        subscriber.pull(into={"V": worker["V"]}, strict=False)
    with pytest.raises(tp.DecodeError, match="nothing was written"):
        subscriber.pull(into={"V": worker["V"]})


def test_a_pull_that_is_not_strict_fills_only_arrays(tmp_path):
    tp.Publisher(tmp_path, "t").publish({"w": torch.ones(3), "step": 7})
    subscriber, worker = tp.Subscriber(tmp_path, "t"), {"w": torch.zeros(3), "step": 0}
    subscriber.pull(into=worker, strict=False)
    assert worker["w"].all() and (worker["step"], subscriber.value["step"]) == (0, 7)


def test_quantized_versions(tmp_path):
    run = Run(tmp_path, quantize=8)
    for _ in range(2):
        run.publish()
        run.subscriber.pull(into=run.worker)
        assert 0.5 < run.store.moved() / SIZE < 0.65
        assert tp.digest(run.worker) == tp.digest(tp.decode(tp.encode(run.weights, quantize=8)))
    run.subscriber.pull(into=run.worker)
    assert run.store.moved() == 0
    run.publisher.publish(run.weights, quantize=None)
    run.pull()


@pytest.mark.parametrize("behind", [0, 2, 9])
def test_prefetch_only_reads_and_apply_needs_no_place(run, behind):
    run.publish()
    run.pull()
    run.publish(behind)
    before, reports = tp.digest(run.worker), []
    version = run.subscriber.prefetch(into=run.worker, progress=lambda *pair: reports.append(pair))
    assert (version, run.subscriber.version, tp.digest(run.worker)) == (1 + behind, 1, before)
    assert reports[-1][0] == reports[-1][1] or not behind
    shutil.rmtree(run.folder)
    assert run.subscriber.apply(into=run.worker) == 1 + behind
    assert tp.digest(run.worker) == tp.digest(run.weights)


def test_what_happens_between_prefetch_and_apply(run):
    run.publish()
    assert run.subscriber.apply(into=run.worker) == 1
    run.publish(2)
    run.subscriber.prefetch(into=run.worker)
    run.publish()
    assert run.pull() < 0.025  # only the last delta
    run.publish()
    run.subscriber.prefetch(into=run.worker)
    run.worker["up"][0] = 0
    run.publish(9)
    assert run.subscriber.apply(into=run.worker) == 14
    assert tp.digest(run.worker) == tp.digest(run.weights)


def test_waiting(places):
    target, source, _ = places
    publisher, subscriber = tp.Publisher(target, "t"), tp.Subscriber(source, "t")
    for call in (subscriber.wait, subscriber.pull):
        with pytest.raises(tp.TransferTimeoutError, match="'t' got no version in 0 s"):
            call(timeout=0)
    for version, call in enumerate((subscriber.pull, subscriber.wait), 1):
        threading.Timer(0.05, publisher.publish, [version]).start()
        assert call() == version
    assert (subscriber.version, subscriber.value, subscriber.wait(timeout=0)) == (1, 1, 2)
    with pytest.raises(tp.TransferTimeoutError, match="no version after 2"):
        subscriber.wait(2, timeout=0.05)
    cancel = threading.Event()
    threading.Timer(0.05, cancel.set).start()
    with pytest.raises(tp.TransferCancelledError):
        subscriber.wait(2, cancel=cancel)


@pytest.mark.parametrize("nth_read", range(1, 7))
def test_retention_overtakes_a_reader_at_each_of_its_reads(run, nth_read):
    run.publish(3)
    reads = iter(range(1, 1000))
    run.store.before_read = lambda size: next(reads) == nth_read and run.publish(9)
    run.pull()
    assert run.subscriber.version == 12


def test_a_reader_that_can_never_keep_up_is_told(run):
    run.publish()
    run.store.before_read = lambda size: size > SIZE / 2 and run.publish(8)
    with pytest.raises(tp.TransferError, match=r"partly written.*raise the publisher's keep="):
        run.subscriber.pull(into=run.worker, timeout=0.3)
    run.store.before_read = lambda size: None
    run.pull()


def test_a_cancelled_pull_is_completed_by_the_next(run):
    run.publish()
    run.pull()
    run.publish(10)
    cancel, reports = threading.Event(), []
    run.store.before_read = lambda size: size > SIZE / 2 and cancel.set()
    with pytest.raises(tp.TransferCancelledError):
        run.subscriber.pull(into=run.worker, cancel=cancel)
    assert run.subscriber.version is None
    run.worker = blank()
    run.pull(progress=lambda *pair: reports.append(pair))
    assert reports == sorted(reports) and reports[-1][0] == reports[-1][1] >= SIZE


@pytest.mark.parametrize("harm", [os.remove, damage, lambda path: damage(path, 40)])
def test_a_lost_delta_is_passed_by_a_full_copy_or_reported(run, harm):
    run.publish(3)
    run.pull()
    before = tp.digest(run.worker)
    run.publish()
    harm(run.folder / run.stored()[-1]["delta"][0])
    with pytest.raises(tp.TensorpostError, match="cannot get version 4"):
        run.pull()
    assert (run.subscriber.version, tp.digest(run.worker)) == (3, before)
    run.publisher = tp.Publisher(run.folder, "policy")
    run.publish()
    run.pull()
    run.publish(4)
    harm(run.folder / run.stored()[-1]["delta"][0])
    assert run.pull() > 1


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("nth_write", range(1, 7))
@pytest.mark.parametrize("restarts", [False, True])
def test_a_publisher_fails_at_each_of_its_writes(tmp_path, nth_write, after, restarts):
    run, count = Run(tmp_path, keep=2), None

    def failing(method):
        def call(self, *arguments):
            fails = count is not None and next(count) == nth_write
            if after or not fails:
                method(self, *arguments)
            if fails:
                raise KeyboardInterrupt

        return call

    class Failing(tp.Store):
        offer, withdraw = failing(tp.Store.offer), failing(tp.Store.withdraw)

    run.publisher = tp.Publisher(Failing(tmp_path), "policy", keep=2)
    run.publish(4)
    digests, count = {4: tp.digest(run.weights)}, iter(range(1, 1000))
    with pytest.raises(KeyboardInterrupt):
        for version in (5, 6):
            digests[version] = tp.digest(train(run.weights, version))
            run.publisher.publish(run.weights, version)
    pulled = run.subscriber.pull(into=run.worker)
    assert tp.digest(run.worker) == digests[pulled]
    if restarts:
        run.publisher = tp.Publisher(tmp_path, "policy", keep=2)
    run.publisher.publish(run.weights, version)  # whether or not it got through
    assert run.pull() < 0.03
    files = [row[kind][0] for row in run.stored() for kind in ("full", "delta") if row[kind]]
    assert set(os.listdir(tmp_path)) == {run.index.name, *files}


def test_old_versions_that_cannot_be_removed_do_not_fail_a_publish(tmp_path, caplog):
    run = Run(tmp_path, keep=1)
    run.publish()
    stuck = tmp_path / run.stored()[-1]["full"][0]
    stuck.unlink()
    stuck.mkdir()
    run.publish(2)
    assert "was not removed" in caplog.text
    run.pull()
    stuck.rmdir()
    stuck.touch()
    run.publish()
    assert not stuck.exists()


def test_a_version_never_changes_or_goes_back(run):
    run.publish(3)
    for publisher in (run.publisher, tp.Publisher(run.folder, "policy")):
        for version in (2, 3):
            with pytest.raises(ValueError, match="is at version 3"):
                publisher.publish(blank(), version)
    run.pull()


def test_with_a_key_older_foreign_and_unsigned_versions_are_refused(tmp_path):
    run = Run(tmp_path, key=KEY)
    run.publish()
    old = run.index.read_bytes()
    run.publish()
    run.pull()
    good = run.index.read_bytes()

    def index_of(topic, key, folder):
        tp.Publisher(folder, topic, key=key).publish(blank(), 9)
        return (folder / index_name(topic, 0)).read_bytes()

    for data, text in [
        (old, "older than 2"),
        (index_of("critic", KEY, tmp_path), "'critic' was put in the place"),
        (index_of("policy", None, tmp_path / "a"), "unsigned"),
        (index_of("policy", KEY[::-1], tmp_path / "b"), "signature"),
    ]:
        run.index.write_bytes(data)
        with pytest.raises(tp.DecodeError, match=text):
            run.pull()
        assert tp.digest(run.worker) == tp.digest(run.weights)
    run.index.write_bytes(good)
    with pytest.raises(tp.DecodeError, match="pass the sender's key="):
        tp.Subscriber(tmp_path, "policy").pull()
    rows = tp.decode(good, key=KEY)["versions"]
    tp.Publisher(tmp_path / "c", "critic", key=KEY).publish(blank())
    shutil.copy(max((tmp_path / "c").iterdir(), key=os.path.getsize), tmp_path / rows[0]["full"][0])
    with pytest.raises(tp.CorruptError):
        tp.Subscriber(tmp_path, "policy", key=KEY).pull()


def test_without_a_key_a_stale_index_is_passed_over_and_a_new_start_is_followed(run):
    run.publish()
    old = run.index.read_bytes()
    run.publish()
    run.pull()
    run.index.write_bytes(old)
    assert run.pull() == 0
    shutil.rmtree(run.folder)
    run.publisher = tp.Publisher(run.folder, "policy")
    run.publish()
    assert run.subscriber.wait(timeout=0) == 1
    run.pull()


def test_a_malformed_index_is_refused(run):
    run.publish(2)
    good = tp.decode(run.index.read_bytes())
    name, size, head, digest = good["versions"][1]["delta"]
    rows = [{"version": 1}, {"ranks": 0}, {"base": [0, 2]}, {"base": None}, {"sums": bytes(8)}]
    rows += [{"full": good["versions"][0]["full"]}, {"fingerprints": b"x"}, {"series": -1}]
    rows += [
        {"bases": bases}
        for bases in ([0], [0, 0, 1, 2], [0, 1, 2, 9], [0, 1, 2, [3]], [3, 2, 1, 0])
    ]
    rows += [{"delta": ["../x", size, head, digest]}, {"delta": [name, size + 1, head, digest]}]
    bad = [
        {**good, "versions": [good["versions"][0], {**good["versions"][1], **row}]} for row in rows
    ]
    for fields in [*bad, {**good, "retired": ["0" * 32]}, [], {"layout": 1}, {"layout": 3}]:
        run.index.write_bytes(tp.encode(fields))
        with pytest.raises(
            tp.DecodeError, match="upgrade" if fields == {"layout": 3} else "malformed"
        ):
            tp.Subscriber(run.folder, "policy").pull(into=blank())


def test_limits(run):
    run.publisher.publish([f"{i:100}" for i in range(1000)])
    with pytest.raises(tp.LimitError, match="max_tree_bytes"):
        tp.Subscriber(run.folder, "policy", limits=tp.Limits(max_tree_bytes=9999)).pull()
    run.publish()
    with pytest.raises(tp.LimitError, match="max_bytes"):
        tp.Subscriber(run.folder, "policy", limits=tp.Limits(max_bytes=SIZE // 2)).pull()


def test_a_large_index_is_polled_by_its_header(places):
    target, source, _ = places
    value = [np.full(3, i) for i in range(600)]
    publisher, subscriber = tp.Publisher(target, "t"), tp.Subscriber(source, "t")
    for version in (1, 2):
        value[0] += 1
        publisher.publish(value)
        assert subscriber.pull() == subscriber.pull() == version
    assert tp.digest(subscriber.value) == tp.digest(value)


def test_versions_outlast_ttl_and_expire(run):
    run.publish()
    assert run.store.expire(0) == 0
    run.pull()
    with tp.serve(ttl=0.05) as server:
        tp.Publisher(server, "t").publish(run.weights)
        tp.encode(run.weights, provider=server)
        time.sleep(0.2)
        assert server.stats()["references"] == 2
        assert tp.Subscriber(server, "t").pull(into=blank()) == 1


def test_tokens_and_who_may_publish():
    with tp.serve(token={"trainer": "t" * 16, "workers": "w" * 16}, uploads=True) as server:
        tp.Publisher(server.url, "remote", token="t" * 16).publish(1)
        tp.Publisher(server, "local").publish(1)
        for topic in ("remote", "local"):
            with pytest.raises(tp.TransferError, match="another publisher"):
                tp.Publisher(server.url, topic, token="w" * 16).publish(2)
            for _ in range(3):
                assert tp.Subscriber(tp.connect(server.url, token="w" * 16), topic).pull() == 1
        with pytest.raises(tp.TransferError, match="401"):
            tp.Subscriber(server.url, "local").pull()
    with tp.serve() as server, pytest.raises(tp.TransferError, match="uploads=True"):
        tp.Publisher(server.url, "t").publish(1)


def test_nothing_is_kept_for_each_version(server):
    publisher, subscriber = tp.Publisher(server, "t"), tp.Subscriber(server.url, "t")
    weights, used = first(), []
    tracer = threading.gettrace()
    threading.settrace(None)  # coverage would keep some memory for each thread
    tracemalloc.start()
    try:
        for step in range(41):
            publisher.publish(train(weights, step))
            subscriber.prefetch()
            subscriber.apply()
            if step in (12, 40):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        threading.settrace(tracer)
    assert used[1] - used[0] < 60_000  # a delta takes 5,000


def test_a_value_that_cannot_be_walked_beside_a_module_is_named(tmp_path, registry):
    class Broken:
        def __getstate__(self):
            raise RuntimeError("no state")

    registry.register(Broken)
    publisher = tp.Publisher(tmp_path, "t", registry=registry)
    with pytest.raises(tp.EncodeError, match=r'obj\["b"\]'):
        publisher.publish({"m": torch.nn.Linear(1, 1), "b": Broken()})
    deep = []
    for _ in range(20_000):
        deep = [deep]
    with pytest.raises(tp.EncodeError, match="deep"):
        publisher.publish(deep)
    assert publisher.version is None


def test_wrong_arguments(run):
    folder = run.folder
    for call, text in [
        (lambda: tp.Publisher(3, "t"), "not a int"),
        (lambda: tp.Publisher(folder, ""), "topic must"),
        (lambda: tp.Publisher(folder, "t", keep=0), "keep must"),
        (lambda: tp.Publisher(folder, "t", rank=1), "go together"),
        (lambda: tp.Publisher(folder, "t", rank=2, world_size=2), "rank must"),
        (lambda: tp.Publisher(folder, "t", base={}), "no option base="),
        (lambda: tp.Publisher(folder, "t", compres=True), "did you mean compress="),
        (lambda: tp.Publisher(folder, "t", token="secret"), "goes with a server's URL"),
        (lambda: tp.Publisher(folder, "t", rank=0, world_size=2).publish(1), "pass version="),
        (lambda: run.publisher.publish(1, version=-1), "version must"),
        (lambda: run.publisher.publish(1, version="7"), "version must"),
        (lambda: run.publisher.publish(1, key=KEY), "one key"),
        (lambda: run.publisher.publish([tp.Shard(np.ones(1), (2,), (0,))]), "world_size="),
        (lambda: tp.Subscriber(folder, "t", lazy=True), "no option lazy="),
        (lambda: run.subscriber.pull(key=KEY), "give them to Subscriber"),
        (lambda: run.subscriber.wait(timeout=-1), "timeout must"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    run.publish()
    for value in ({"a": object()}, {"a": tp.Buffer(10, lambda offset, n: b"")}):
        with pytest.raises(tp.EncodeError, match=r'obj\["a"\]'):
            run.publisher.publish(value)
    assert run.subscriber.pull(into=copy.deepcopy(run.weights)) == 1


@pytest.mark.parametrize("side", [tp.Publisher, tp.Subscriber])
@pytest.mark.parametrize("address", ["127.0.0.1:8470", "localhost:8470/", "[::1]:8470"])
def test_an_address_without_a_scheme_is_not_taken_for_a_folder(
    tmp_path, monkeypatch, side, address
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="http://"):
        side(address, "t")
    assert not os.listdir()
    tp.Publisher(f"./{address}", "t").publish(7)
    assert tp.Subscriber(address, "t").pull() == 1


def test_a_timeout_names_the_place(tmp_path):
    with tp.serve() as server:
        for place, shown in (
            (server, "process"),
            (server.url, server.url.partition("/secret")[0]),
            (tmp_path, tmp_path),
        ):
            with pytest.raises(tp.TransferTimeoutError) as caught:
                tp.Subscriber(place, "t").wait(timeout=0)
            assert f"{shown})" in str(caught.value)
