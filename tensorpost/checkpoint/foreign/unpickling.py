"""Read a pickle into a record, with nothing imported and nothing called.

This is the standard library's unpickler in its Python form. The C form cannot be told to leave a
long run of bytes in the file, and it sizes its memo by an index that the file gives, so nine bytes
can make it take a gigabyte.

Each opcode that would import, call, or hash is replaced here by one that only takes a note. The
opcodes that remain make scalars, lists and tuples, or add items to a list or to a `Call`.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from typing import ClassVar

from tensorpost.checkpoint.foreign.files import LONG_RUN, Cursor
from tensorpost.checkpoint.foreign.names import name_of
from tensorpost.checkpoint.foreign.records import (
    Call,
    MutableExtent,
    Name,
    dict_of,
    exactly,
    fields,
    shape_of,
    spend,
)
from tensorpost.checkpoint.foreign.reductions.numpy_dtypes import dtype_of
from tensorpost.errors import CorruptError, DecodeError, TensorpostError, printable
from tensorpost.registry.reduced import is_plain_new

_LONGEST_NAME = 1000
_JOBLIB_ARRAY = "joblib.numpy_pickle.NumpyArrayWrapper"

Persistent = Callable[[object], object]


def _no_persistent_ids(_: object) -> object:
    raise DecodeError(
        "its pickle refers to data outside itself, which only the program that wrote it can "
        "supply; if it is the data.pkl of a torch file, load the whole file"
    )


class _Recorder(pickle._Unpickler):
    """Records one pickle. It adds each name that it meets to `names`."""

    dispatch: ClassVar[dict[int, Callable[..., None]]] = dict(pickle._Unpickler.dispatch)
    # The base class sets these in `load`.
    stack: list[object]
    proto: int
    pop_mark: Callable[[], list[object]]

    def __init__(self, cursor: Cursor, names: dict[str, Name], persistent: Persistent) -> None:
        super().__init__(cursor)
        self._cursor, self._names, self._persistent = cursor, names, persistent

    def find_class(self, module: str, name: str) -> Name:
        return self._note_name(name_of(module, name, self.proto))

    def _note_name(self, name: Name) -> Name:
        if len(name.text) > _LONGEST_NAME:
            raise ValueError("a name is too long")
        return self._names.setdefault(name.text, name)

    def persistent_load(self, pid: object) -> object:
        return self._persistent(pid)

    def get_extension(self, code: int) -> None:
        # The base class would push a real object from copyreg's cache.
        raise DecodeError(
            f"its pickle names a class by copyreg's extension code {code}, which only the "
            "program that wrote it knows; write it again without copyreg.add_extension"
        )

    def _decode_string(self, value: bytes) -> str | bytes:
        """A string of Python 2 can be text or bytes."""
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value

    def _instantiate(self, cls: object, arguments: list[object]) -> None:
        """Python 2's old classes were made without `__init__`, unless there were arguments."""
        self._note_call(cls, tuple(arguments), is_new=not arguments)

    def _named(self, part: object) -> object:
        """Before protocol 4, a class inside another is named through `getattr`, as a method is."""
        match part:
            case Call("builtins.getattr", (inner, str(member))):
                spend(1)
                if type(owner := self._named(inner)) is Name:
                    return self._note_name(Name(f"{owner.text}.{member}", f"{owner.key}.{member}"))
        return part

    def _note_call(
        self, function: object, arguments: object, is_new: bool, keywords: object = None
    ) -> None:
        function, given = self._named(function), exactly(tuple, arguments)
        match function:
            case Name(key="copyreg._reconstructor") if given:
                given = self._named(given[0]), *given[1:]
            # Before protocol 4, this is how `__new__` gets keywords.
            case Call(
                "functools.partial",
                state=(Call("builtins.getattr", (_, "__new__")), (cls, *rest), named, _),
            ) if not given and type(self._named(cls)) is Name:
                function, given, is_new, keywords = self._named(cls), tuple(rest), True, named
            case Name() | Call():
                pass
            case _:
                raise ValueError("it calls something that is no class or function")
        call = Call(function.key if type(function) is Name else None, given)
        call.function, call.is_new, call.keywords = function, is_new, keywords
        self.stack.append(_without_helper(call))

    def _reduce(self) -> None:
        arguments = self.stack.pop()
        self._note_call(self.stack.pop(), arguments, is_new=False)

    def _new(self) -> None:
        arguments = self.stack.pop()
        self._note_call(self.stack.pop(), arguments, is_new=True)

    def _new_with_keywords(self) -> None:
        keywords, arguments = self.stack.pop(), self.stack.pop()
        self._note_call(self.stack.pop(), arguments, is_new=True, keywords=keywords)

    def _build(self) -> None:
        state, call = self.stack.pop(), exactly(Call, self.stack[-1])
        if call.state is not None:
            raise ValueError("it sets the state of one object twice")
        call.state = state
        if call.key is not None and call.key.endswith(_JOBLIB_ARRAY):  # scikit-learn vendored it
            self._take_joblib_array(call)

    def _take_joblib_array(self, call: Call) -> None:
        """joblib writes an array right after its description. Make `call` numpy's own record."""
        state, cursor = fields(call.state), self._cursor
        dtype, shape = dtype_of(state["dtype"]), shape_of(state["shape"])
        if dtype.hasobject:
            inner = exactly(Call, record(cursor, self._names, self._persistent))
            call.key, call.function = inner.key, inner.function
            call.arguments, call.state = inner.arguments, inner.state
            return
        if state.get("numpy_array_alignment_bytes") is not None:
            cursor.read(cursor.read(1)[0])
        size = dtype.itemsize
        for length in shape:
            size *= length
        call.key, call.arguments = "numpy._reconstruct", (state["subclass"],)
        call.state = shape, state["dtype"], state["order"] == "F", self._run(size)

    def _run(self, size: int) -> object:
        return self._cursor.read(size) if size < LONG_RUN else self._cursor.skip(size)

    def _size(self, width: int) -> int:
        return int.from_bytes(self._cursor.read(width), "little")

    def _bytearray(self) -> None:
        size = self._size(8)
        is_long = size >= LONG_RUN
        run = MutableExtent(self._cursor.skip(size)) if is_long else self._cursor.read(size)
        self.stack.append(bytearray(run) if type(run) is bytes else run)

    def _out_of_band(self) -> None:
        raise DecodeError(
            "its pickle keeps its buffers apart (buffer_callback=), and they are not in the "
            "file; write it again without that"
        )

    def _marked(self, make: Callable[[list[object]], object]) -> None:
        items = self.pop_mark()  # which replaces self.stack
        self.stack.append(make(items))


def _without_helper(call: Call) -> Call:
    """If the function only makes an instance of its first argument, return a call of that class."""
    match call.key, call.arguments:
        case "copyreg.__newobj__", (Name() as cls, *rest):
            return Call(cls.key, tuple(rest), None, cls, is_new=True)
        case "copyreg._reconstructor", (Name() as cls, Name() as base, value):
            if base.key == "builtins.object":
                return Call(cls.key, (), None, cls, is_new=True)
            return Call(cls.key, (value,), None, cls, is_new=True, copies_base=True)
        case str(key), (Name() as cls, *rest) if is_plain_new(key):
            state = rest[1] if len(rest) == 2 else None  # Cython passes a checksum and the state
            return Call(cls.key, (), state, cls, is_new=True)
    return call


def _frozen_set(items: list[object]) -> Call:
    return Call("builtins.frozenset", (items,))


_OPCODES: dict[bytes, Callable[[_Recorder], object]] = {
    pickle.REDUCE: _Recorder._reduce,
    pickle.NEWOBJ: _Recorder._new,
    pickle.NEWOBJ_EX: _Recorder._new_with_keywords,
    pickle.BUILD: _Recorder._build,
    pickle.EMPTY_DICT: lambda self: self.stack.append(dict_of(())),
    pickle.DICT: lambda self: self._marked(dict_of),
    pickle.EMPTY_SET: lambda self: self.stack.append(Call("builtins.set", ())),
    pickle.FROZENSET: lambda self: self._marked(_frozen_set),
    pickle.BINBYTES: lambda self: self.stack.append(self._run(self._size(4))),
    pickle.BINBYTES8: lambda self: self.stack.append(self._run(self._size(8))),
    pickle.BYTEARRAY8: _Recorder._bytearray,
    pickle.NEXT_BUFFER: _Recorder._out_of_band,
    pickle.READONLY_BUFFER: _Recorder._out_of_band,
    # Frames only help a reader to buffer. Ignoring them keeps the cursor at the true position.
    pickle.FRAME: lambda self: self._size(8),
}
_Recorder.dispatch.update({code[0]: run for code, run in _OPCODES.items()})  # type: ignore[misc]


def record(
    cursor: Cursor, names: dict[str, Name], persistent: Persistent = _no_persistent_ids
) -> object:
    """Read one pickle, and leave the cursor after it.

    Args:
        cursor: Where the pickle starts.
        names: Collects every name that the pickle asks for.
        persistent: Gives what a persistent ID stands for.
    """
    try:
        return _Recorder(cursor, names, persistent).load()
    except TensorpostError:
        raise
    except KeyError:
        raise CorruptError("its pickle is damaged: an opcode is not valid; get it again") from None
    except (
        pickle.UnpicklingError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as error:
        detail = printable(str(error), 100)
        raise CorruptError(f"its pickle is damaged ({detail}); get it again") from None
