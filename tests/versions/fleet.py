"""One publisher and 8 subscribers, each in a process, and a seeded schedule of joins and kills.

python -m tests.versions.fleet LOGS SETTINGS. Each process writes a line of JSON for each version.
They are forked from this one, which has imported everything and has no threads, to start quickly.
"""

import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import psutil

import tensorpost as tp
from tests.support.processes import eventually
from tests.support.versions import blank, first, train

VERSIONS, WORKERS, SLOW, LATE = 200, 8, {2: 0.03, 3: 0.4}, {6: 60, 7: 130}
KILLED = (4, 5)
TOKEN = "one-token-for-the-whole-fleet"


def lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]  # a kill may cut the last short


def note(log, **fields):
    with open(log, "a") as file:
        file.write(json.dumps({**fields, "rss": psutil.Process().memory_info().rss}) + "\n")


def publisher(log, settings, start, allowed, reached):
    if "port" in settings:  # it dies with the publisher
        place = tp.serve(port=settings["port"], token=TOKEN)
    else:
        place = tp.Store(settings["store"], storage_options=settings.get("options"))
    publisher, weights = tp.Publisher(place, "policy", keep=4), first()
    for version in range(1, VERSIONS + 1):
        train(weights, version)
        if version >= start:
            # Worker 0 sets the pace, so that a busy machine runs the same test.
            while version > max(start, min(allowed.value, reached.value + 4)):
                time.sleep(0.005)
            publisher.publish(weights, version)
            note(log, version=version, **(place.stats() if version % 5 == 0 else {}))
    time.sleep(600)


def worker(log, settings, number, reached):
    if "url" in settings:
        place = tp.connect(settings["url"], token=TOKEN)
    else:
        place = tp.Store(settings["store"], storage_options=settings.get("options"))
    subscriber = tp.Subscriber(place, "policy", timeout=120, poll_interval=0.1)
    weights, rng = blank(), random.Random(number)
    while subscriber.version != VERSIONS:
        subscriber.wait()
        if rng.random() < 0.05:
            weights["up"][rng.randrange(128)] += 1
        if number % 2:
            subscriber.prefetch(into=weights)
            time.sleep(SLOW.get(number, 0))
            version = subscriber.apply(into=weights)
        else:  # a slow one is slow in the middle of its downloads
            version = subscriber.pull(
                into=weights, progress=lambda *_: time.sleep(SLOW.get(number, 0))
            )
        note(log, version=version, digest=tp.digest(weights))
        if number == 0:
            reached.value = version
        else:  # it serves for some steps, and so needs chains of deltas and full copies
            until = min(VERSIONS - 4, version + rng.randrange(4 if number in KILLED else 16))
            while reached.value < until:
                time.sleep(0.01)


def main(logs, settings):
    tp.Publisher, tp.Subscriber, tp.serve  # noqa: B018 - imported once, for all
    if "options" in settings:
        import s3fs  # noqa: F401
    fork, rng = multiprocessing.get_context("fork"), random.Random(16)
    allowed, reached, running = fork.RawValue("i", 0), fork.RawValue("i", 0), {}

    def start(name, target, *arguments):
        if name in running:
            assert running[name][0].exitcode is None, f"{name} has failed"
            running[name][0].kill()
            running[name][0].join()
        log = logs / f"{name}-{len(os.listdir(logs))}"
        log.touch()
        process = fork.Process(
            target=target, args=(log, settings, *arguments, reached), daemon=True
        )
        running[name] = process, log
        process.start()

    def published():
        process, log = running["publisher"]
        assert process.exitcode is None, "the publisher has failed"
        return max([begins_at - 1, *(line["version"] for line in lines(log)[-1:])])

    events = [(0, "join", number) for number in range(WORKERS) if number not in LATE]
    events += [(version, "join", number) for number, version in LATE.items()]
    events += [(rng.randrange(10, 180), "join", rng.choice(KILLED)) for _ in range(8)]
    events += [(version, "restart", None) for version in (*rng.sample(range(10, 70), 4), 187)]
    start("publisher", publisher, begins_at := 1, allowed)
    for version, what, number in sorted(events, key=lambda event: event[0]):
        allowed.value = version + 8  # so that it is at work when the event comes
        eventually(lambda: published() >= version, 120)  # noqa: B023 - called at once
        time.sleep(rng.uniform(0, 0.01))
        if what == "join":
            start(f"worker{number}", worker, number)
        else:
            running["publisher"][0].kill()
            running.pop("publisher")[0].join()
            done = [line["version"] for log in logs.glob("publisher-*") for line in lines(log)]
            start("publisher", publisher, begins_at := max(done) + 1, allowed)
    allowed.value = VERSIONS
    for name, (process, _) in running.items():
        if name != "publisher":
            process.join(120)
            assert process.exitcode == 0, f"{name} has failed"
    eventually(lambda: published() == VERSIONS)


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
