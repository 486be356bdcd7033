"""A seeded state machine of jobs, ranks and subscribers on one topic.

A race is one actor's step inside another's write or read, so a seed always gives the same history.
A killed publisher does none of its later writes, not even those that would clean up.
"""

import collections
import contextlib
import copy
import random

import numpy as np

import tensorpost as tp
from tensorpost.buffers.buffer import buffer_of
from tensorpost.storage.indexes import open_indexes
from tensorpost.versions.index import index_name

NAMES = ["a", "b", "c", "d", "e"]
MOST_RANKS = 3


class Killed(BaseException):
    pass


def changed(value, rng):
    """A few elements differ, and now and then keys, shapes, dtypes or ties."""
    value = copy.deepcopy(value)
    arrays = [key for key in value if key in NAMES]
    for key in arrays:
        if rng.random() < 0.7:
            value[key].flat[rng.randrange(value[key].size)] += 1
    name, roll = rng.choice(NAMES), rng.random()
    if roll < 0.2 or not arrays:
        shape = rng.choice([(6, 200), (6, 200), (12, 50)])
        value = {name: np.zeros(shape, rng.choice(["f4", "f4", "i2"])), **value}
        value[name] = np.zeros_like(value[name]) if roll < 0.1 else np.zeros(shape, "f4")
    elif roll < 0.27:
        value[name] = value[rng.choice(arrays)]
    elif roll < 0.34 and len(arrays) > 1:
        del value[arrays[0]]
    elif roll < 0.4:
        value[arrays[0]], value[arrays[-1]] = value[arrays[-1]], value[arrays[0]]
    elif roll < 0.45 and name != arrays[0]:
        value[name] = value[arrays[0]][:, ::-1]
    elif roll < 0.5:
        value[arrays[-1]] = np.random.default_rng(rng.randrange(99)).random((6, 200))
    if value.pop("note", None) is None and rng.random() < 0.3:
        value["note"] = [rng.random()]
    value["stamp"] = np.full((6, 1), rng.random())  # so that no two values share a rank's part
    return value


def part(value, rank, ranks):
    if ranks == 1:
        return value
    shards = dict(value)
    for key, array in value.items():
        if isinstance(array, np.ndarray):
            rows = len(array) // ranks
            shards[key] = tp.Shard(array[rank * rows :][:rows], array.shape, (rank * rows, 0))
    return shards


class Rank:
    """One process of a job. It makes its publisher when it first acts."""

    def __init__(self, job, rank):
        self.job, self.rank, self.done = job, rank, 0
        self.publisher, self.is_dead, self.is_busy = None, False, False


class Job:
    def __init__(self, name, ranks, value, rng):
        self.run, self.value, self.calls = name, value, []
        self.keep = rng.choice([1, 2, 4])
        self.ranks = [Rank(self, rank) for rank in range(ranks)]


class Machine:
    """`open_place` gives a new handle to the place each time."""

    def __init__(self, seed, open_place, *, named, key=None):
        self.rng, self.open_place, self.topic = random.Random(seed), open_place, f"topic {seed}"
        self.named, self.key = named, key
        self.place = open_place()
        self.indexes = open_indexes(self.place)
        self.published = collections.defaultdict(set)  # the digests under each number
        self.jobs, self.files, self.backup = [], [], None
        self.depth, self.is_calm, self.counts = 0, False, collections.Counter()
        self.may_fail = True
        self.workers = [self.new_worker() for _ in range(3)]

    def run(self, steps):
        for step in range(steps):
            self.step()
            if step % 25 == 24:
                self.settle()
        return self.counts

    def step(self):
        actions = [self.publish] * 10 + [self.pull] * 7 + [self.harm] * 2
        actions += [self.start_job, self.hand_over]
        self.depth += 1
        try:
            (self.rng.choice(actions) if self.jobs else self.start_job)()
        finally:
            self.depth -= 1

    def race(self, chance):
        if not self.is_calm and self.depth == 1 and self.rng.random() < chance:
            self.counts["races"] += 1
            for _ in range(self.rng.randint(1, 4)):
                self.step()

    def start_job(self, ranks=None):
        # Without run=, only ranks that have shared a version can be told from their successors.
        if self.jobs and not self.named and not self.is_calm:
            if self.depth > 1:
                return
            self.settle()
        value = self.jobs[-1].value if self.jobs else changed({}, self.rng)
        name = f"job {len(self.jobs)}" if self.named else None
        ranks = ranks or self.rng.choice([1, 2, 2, 2, MOST_RANKS])
        self.jobs.append(Job(name, ranks, value, self.rng))

    def hand_over(self):
        """One rank of a new job is up, while the others of the job before still publish."""
        if self.depth > 1:
            return
        self.settle()
        old = self.jobs[-1]
        self.start_job(len(old.ranks))
        newcomer = self.rng.choice(self.jobs[-1].ranks)
        turns = [newcomer, newcomer, *(rank for rank in old.ranks if rank.rank != newcomer.rank)]
        self.rng.shuffle(turns)
        for rank in turns:
            self.publish(rank)
        self.pull()

    def plan_call(self, job):
        job.value = changed(job.value, self.rng)
        # A job resumes where the topic is, so its numbers meet those of the job before.
        found = [rank.publisher.version or 0 for rank in job.ranks if rank.publisher]
        last = job.calls[-1][0] if job.calls else max(found or self.published, default=0)
        rewinds = self.rng.random() < 0.1 or (self.is_calm and not job.calls)
        number = self.rng.randint(0, last) if rewinds else last + self.rng.choice([1, 1, 1, 2])
        job.calls.append((number, job.value, rewinds))
        self.published[number].add(tp.digest(job.value))

    def publish(self, rank=None):
        rank = rank or self.rng.choice(self.rng.choice(self.jobs[-2:]).ranks)
        if rank.is_dead or rank.is_busy:
            return
        job, rank.is_busy = rank.job, True
        try:
            if rank.publisher is None:
                return self.make_publisher(rank)
            if rank.done == len(job.calls):
                self.plan_call(job)
            number, value, rewinds = job.calls[rank.done]
            rank.publisher.publish(part(value, rank.rank, len(job.ranks)), number, rewind=rewinds)
            rank.done += 1
            self.counts["publishes"] += 1
        except (Killed, tp.ConflictError, tp.UsageError) as error:
            assert self.may_fail, error
            rank.is_dead = True
            self.counts[type(error).__name__] += 1
        except tp.TransferError:
            assert not self.is_calm  # otherwise the same call is made again
        finally:
            rank.is_busy = False

    def make_publisher(self, rank):
        job, place = rank.job, self.open_place()
        sharded = {"rank": rank.rank, "world_size": len(job.ranks)} if len(job.ranks) > 1 else {}
        publisher = tp.Publisher(
            place, self.topic, keep=job.keep, run=job.run, key=self.key, **sharded
        )
        indexes = publisher._topic.indexes
        for holder, name in (place, "offer"), (place, "withdraw"), (indexes, "replace"):
            setattr(holder, name, self.eventful(rank, getattr(holder, name), name == "offer"))
        rank.publisher = publisher

    def eventful(self, rank, write, adds_file):
        def call(name, *arguments):
            self.race(0.06)
            roll = 1 if self.is_calm else self.rng.random()
            if rank.is_dead or roll < 0.012:
                rank.is_dead = True
                raise Killed
            if roll < 0.025:
                raise tp.TransferError("the request was lost")
            write(name, *arguments)
            self.files += [name] * adds_file
            if roll < 0.04:
                raise tp.TransferError("the answer was lost")

        return call

    def harm(self):
        name = index_name(self.topic, self.rng.randrange(MOST_RANKS))
        data, roll = self.indexes.read(name), self.rng.random()
        self.counts["harms"] += 1
        if roll < 0.3 and self.files:
            self.place.withdraw(self.rng.choice(self.files[-6:]))
        elif roll < 0.5 and self.files and isinstance(self.place, tp.Store):
            name = self.rng.choice(self.files[-6:])
            if stored := self.indexes.read(name):
                self.place.offer(name, buffer_of(self.flipped(stored)), None)
        elif not self.named or not data:
            return
        elif roll < 0.75:
            self.indexes.replace(name, self.rng.choice([None, b"", self.flipped(data)]), data)
        elif self.backup is None:
            files = self.files[-12:] if isinstance(self.place, tp.Store) else []
            names = [index_name(self.topic, rank) for rank in range(MOST_RANKS)]
            self.backup = [{n: self.indexes.read(n) for n in group} for group in (names, files)]
        else:
            (indexes, files), self.backup = self.backup, None
            for name, stored in files.items():
                if stored is not None:
                    self.place.offer(name, buffer_of(stored), None)
            for name, stored in indexes.items():
                if stored != (data := self.indexes.read(name)):
                    self.indexes.replace(name, stored, data)

    def flipped(self, data):
        at = self.rng.randrange(len(data))
        return data[:at] + bytes([data[at] ^ 1 << self.rng.randrange(8)]) + data[at + 1 :]

    def new_worker(self):
        subscriber = tp.Subscriber(self.open_place(), self.topic, timeout=0, key=self.key)
        return {"subscriber": subscriber, "is_busy": False, "earlier": []}

    def pull(self, worker=None):
        worker = worker or self.rng.choice(self.workers)
        if worker["is_busy"]:
            return None
        worker["is_busy"] = True
        try:
            version = self.pull_somehow(worker)
        except (tp.TransferError, tp.DecodeError):
            if self.is_calm:
                raise
            self.counts["failed pulls"] += 1
            return None
        finally:
            worker["is_busy"] = False
        self.counts["pulls"] += 1
        return version

    def pull_somehow(self, worker):
        subscriber, way = worker["subscriber"], self.rng.randrange(6)
        before = copy.deepcopy(subscriber.value)
        # The engine reports progress on the caller's thread, between its reads.
        options = {"progress": lambda *_: self.race(0.1)}
        if way == 0 and before is not None:
            worker["earlier"] = [(subscriber.value, tp.digest(before))]
        elif way in (1, 2):
            worker["earlier"] = []
            options["into"] = subscriber.value
        elif way == 3 and before is not None and not self.is_calm:
            floats = {k: np.zeros(a.shape) for k, a in before.items() if isinstance(a, np.ndarray)}
            options |= {"into": floats, "cast": True}
        elif way == 4 and not self.is_calm:
            options["version"] = self.rng.choice([0, *self.published])
        if way == 2 and before is not None:  # it has drifted
            subscriber.value["stamp"][0] += 1
        if self.rng.random() < 0.3:
            subscriber.prefetch(**options)
            self.race(0.5)
            version = subscriber.apply(**options)
        else:
            version = subscriber.pull(**options)
        assert version == options.get("version", version) == subscriber.version
        if "cast" in options:
            assert self.as_floats(options["into"]) in self.floats_under(version)
            worker["subscriber"] = self.new_worker()["subscriber"]
            return version
        assert tp.digest(subscriber.value) in self.published[version]
        assert options.get("into") is None or tp.digest(options["into"]) in self.published[version]
        assert all(tp.digest(value) == digest for value, digest in worker["earlier"])
        for key, array in subscriber.value.items():
            if isinstance(array, np.ndarray) and key not in ("stamp", *subscriber.changed):
                assert before is None or np.array_equal(before[key], array)
        return version

    def as_floats(self, value):
        return tp.digest({k: a.astype("f8") if k in NAMES else a for k, a in value.items()})

    def floats_under(self, version):
        calls = [call for job in self.jobs for call in job.calls]
        return {self.as_floats(value) for number, value, _ in calls if number == version}

    def settle(self):
        """Whatever has happened, the newest job or else a new one publishes, and all follow it."""
        self.is_calm = True
        for self.may_fail in (True, False):
            job = self.jobs[-1]
            self.plan_call(job)
            for rank in job.ranks:
                while not rank.is_dead and rank.done < len(job.calls):
                    self.publish(rank)
            is_whole = not any(rank.is_dead for rank in job.ranks)
            with contextlib.suppress(*[tp.TransferError, tp.DecodeError] * self.may_fail):
                workers = [*self.workers, self.new_worker()]
                for worker in workers * is_whole:
                    self.pull(worker)
                digests = {tp.digest(worker["subscriber"].value) for worker in workers}
                if is_whole and digests == {tp.digest(job.value)}:
                    break
            assert self.may_fail, "a new job could not heal the topic"
            self.counts["restarts to heal"] += is_whole
            self.start_job()
        self.is_calm, self.may_fail = False, True
