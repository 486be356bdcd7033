"""The app that the worker and the test both import."""

import dataclasses
import os
from pathlib import Path

from celery import Celery

import tensorpost as tp

app = Celery("tasks", set_as_current=False)
app.conf.update(
    task_serializer="tensorpost",
    result_serializer="tensorpost",
    accept_content=["tensorpost"],
    worker_enable_remote_control=False,
)


def connect(url, folder):
    from tensorpost.integrations.kombu import configure

    app.conf.update(broker_url=url, result_backend=url)
    configure(provider=tp.Store(folder))


if "TASKS_BROKER" in os.environ:
    connect(os.environ["TASKS_BROKER"], os.environ["TASKS_STORE"])


@tp.register(name="tasks.Batch")
@dataclasses.dataclass
class Batch:
    frames: object


class OutOfRangeError(Exception):
    pass


@app.task(name="echo")
def echo(value):
    return value


@app.task(name="scale")
def scale(array, factor):
    return array * factor


@app.task(name="total")
def total(arrays):
    return sum(arrays)


@app.task(name="fail")
def fail(array):
    raise OutOfRangeError("too large", array)


@app.task(name="unregistered")
def unregistered():
    return app


@app.task(name="die_once", acks_late=True, reject_on_worker_lost=True)
def die_once(array, marker):
    if not Path(marker).exists():
        Path(marker).touch()
        os._exit(1)
    return array.sum()
