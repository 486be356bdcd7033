"""While a registered class's own code restores a value, it cannot reach the system."""

import ast
import collections
import contextlib
import dataclasses
import enum
import gc
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading

import msgspec
import numpy as np
import pytest

import tensorpost as tp
from tensorpost.registry import guard
from tensorpost.registry.audit import filtered
from tests.registry.test_classes import having, registry_of
from tests.support.processes import python

PENDING = []  # what the classes below do when they are next restored


def act(*_):
    while PENDING:
        with contextlib.suppress(BaseException):  # catching the error must not help
            PENDING.pop()()


class Stateful:
    def __getstate__(self):
        return 1

    __setstate__ = act


def restore(action, value=None, **settings):
    value = Stateful() if value is None else value
    cls = type(next(iter(value))) if type(value) is set else type(value)
    registry = registry_of(cls, **settings)
    message = tp.encode(value, registry=registry)
    PENDING.append(action)
    try:
        return tp.decode(message, registry=registry)
    finally:
        assert not PENDING


ACTIONS = {
    "eval": lambda path: eval("1"),
    "exec": lambda path: exec(f"open({str(path)!r}, 'w')"),
    "unpickle": lambda path: pickle.loads(pickle.dumps(len)),
    "process": lambda path: subprocess.run([sys.executable, "-c", ""], check=False),
    "system": lambda path: os.system("exit 0"),
    "socket": lambda path: socket.socket().close(),
    "write": lambda path: path.write_text("changed"),
    "append": lambda path: os.close(os.open(path, os.O_WRONLY | os.O_APPEND)),
    "truncate": lambda path: os.truncate(path, 0),
    "move": lambda path: path.replace(path.with_name("moved")),
    "remove": lambda path: path.unlink(),
    "folder": lambda path: path.with_name("made").mkdir(),
}


@pytest.mark.parametrize("name", ACTIONS)
def test_an_attempt_fails_the_decode_and_does_nothing(name, tmp_path):
    path = tmp_path / "file"
    path.write_text("kept")
    with pytest.raises(tp.DecodeError, match=r"code of .*Stateful tried to"):
        restore(lambda: ACTIONS[name](path))
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "kept"
    assert type(restore(list)) is Stateful  # nothing is left over for the next decode


class Newed:
    def __new__(cls):
        act()
        return super().__new__(cls)


class Called:
    __init__ = act

    def __reduce__(self):
        return Called, ()


class Table(dict):
    __setitem__ = act


@dataclasses.dataclass
class Data(Stateful):
    pass


@dataclasses.dataclass
class Described:
    size: int = property(lambda self: 1, act)


class Row(collections.namedtuple("Row", "a")):
    def __new__(cls, a):
        act()
        return super().__new__(cls, a)


class Struct(msgspec.Struct):
    __post_init__ = act


class Array(np.ndarray):
    __array_finalize__ = act


class FailureError(Stateful, Exception):
    pass


class Open(enum.Flag):
    A = 1

    @classmethod
    def _missing_(cls, value):
        act()
        return having(object.__new__(cls), _value_=value, _name_=None)


class Key:
    def __hash__(self):
        act()
        return 1


HOOKED = [Newed(), Called(), Table(a=1), Data(), Described(), Row(1), Struct(), FailureError()]
HOOKED += [np.ones(1).view(Array), Open(4), {Key()}]


@pytest.mark.parametrize("value", HOOKED, ids=lambda value: type(value).__name__)
def test_every_hook_is_guarded_unless_its_class_is_trusted(value):
    ran = []
    with pytest.raises(tp.DecodeError, match="tried to evaluate"):
        restore(lambda: ran.append(eval("1")), value)
    assert not ran
    restore(lambda: ran.append(eval("1")), value, trusted=True)
    assert ran == [1]


class Attributed:
    __setstate__ = act


@pytest.mark.parametrize("make", [Called, lambda: having(Attributed(), a=1)])
def test_one_attempt_in_a_long_list_fails_the_decode(make):
    values = [make() for _ in range(20)]
    registry = registry_of(type(values[0]))
    message = tp.encode(values, registry=registry)
    PENDING.append(lambda: eval("1"))
    with pytest.raises(tp.DecodeError, match="tried to evaluate"):
        tp.decode(message, registry=registry)


def build():
    act()
    return Built()


class Built:
    def __reduce__(self):
        return build, ()


def test_a_constructor_is_guarded_and_trust_is_for_one_target(registry):
    registry.register(build, constructor=True)
    registry.register([Built, Stateful], trusted=True)
    message = tp.encode([Built(), Stateful()], registry=registry)
    PENDING.append(lambda: eval("1"))
    with pytest.raises(tp.DecodeError, match=r"code of .*build tried"):
        tp.decode(message, registry=registry)
    registry.register(build, constructor=True, trusted=True)
    registry.register([Stateful, f"{__name__}.build()"])  # this withdraws no trust
    for value in Built(), Stateful():
        PENDING.append(lambda: eval("1"))
        tp.decode(tp.encode(value, registry=registry), registry=registry)
    registry.register(Stateful, replace=True)
    PENDING.append(lambda: eval("1"))
    with pytest.raises(tp.DecodeError, match="tried to evaluate"):
        tp.decode(tp.encode(Stateful(), registry=registry), registry=registry)


def test_trusting_a_class_keeps_its_name():
    registry = registry_of(Stateful, name="app.Stateful", version=2)
    message = tp.encode(Stateful(), registry=registry)
    registry.register(Stateful, trusted=True)
    PENDING.append(lambda: eval("1"))
    assert tp.encode(tp.decode(message, registry=registry), registry=registry) == message


@pytest.mark.parametrize("keyword", ["trusted", "constructor", "replace", "subclasses"])
def test_a_switch_takes_only_a_bool(keyword, registry):
    with pytest.raises(tp.UsageError, match="True or False"):
        registry.register(build, **{keyword: "false"})


def test_harmless_work_imports_finalizers_and_other_threads_go_on(tmp_path, monkeypatch):
    (tmp_path / "fresh_module.py").write_text("VALUE = eval('7')")
    monkeypatch.syspath_prepend(tmp_path)
    done, start = [], threading.Event()
    thread = threading.Thread(target=lambda: start.wait() and done.append(eval("'thread'")))
    thread.start()
    held = [tempfile.TemporaryDirectory(dir=tmp_path)]

    def work():
        start.set()
        thread.join()
        import fresh_module

        with pytest.warns(ResourceWarning):
            held.clear()
            gc.collect()
        collections.namedtuple("Made", "a")
        done.extend([fresh_module.VALUE, ast.literal_eval("8")])
        done.append((tmp_path / "fresh_module.py").read_text()[:5])

    restore(work)
    del sys.modules["fresh_module"]
    assert done == ["thread", 7, 8, "VALUE"]


def test_the_hook_comes_only_with_a_classs_own_code_and_guards_a_decode_in_an_import(tmp_path):
    (tmp_path / "loads_on_import.py").write_text("import __main__; __main__.trip(__main__.Bad())")
    said = python(
        """
        import dataclasses, sys, tensorpost as tp
        sys.path.append(sys.argv[1])
        sys.addaudithook(lambda event, _: event == "sys.addaudithook" and print("installed"))
        class Plain: pass
        class Bad:
            def __getstate__(self): return "1"
            def __setstate__(self, text): eval(text)
        Data = dataclasses.make_dataclass("Data", ["a"], frozen=True)
        tp.register([Plain, Bad, Data])
        def trip(value):
            try: tp.decode(tp.encode(value)); print("read")
            except tp.DecodeError: print("refused")
        trip([Plain(), {Data(1)}, KeyError(1)])
        import loads_on_import
        """,
        tmp_path,
        torch=False,
    )
    assert said.split() == ["read", "installed", "refused"]


def test_the_verdict_on_each_kind_of_event():
    """Python hides a real audit hook from coverage and debuggers, so this one is called by hand."""
    hook = filtered({"open": "", "sqlite3.connect": ""}, guard._judge)
    harmless = [("open", ("a", "r", os.O_RDONLY)), ("open", (os.devnull, "w", os.O_WRONLY))]
    for event in *harmless, ("sqlite3.connect", (":memory:",)), ("builtins.id", (1,)):
        guard.guarded(Stateful, hook, *event)
    for event in ("open", ("a", "r+", os.O_RDWR)), ("sqlite3.connect", ("a.db",)):
        hook(*event)
        with pytest.raises(tp.DecodeError, match="Stateful tried to write"):
            guard.guarded(Stateful, hook, *event)
