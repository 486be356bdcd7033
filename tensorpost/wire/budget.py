"""The one account for all the work and memory that a message can inflate.

Parsing a message takes time in proportion to its size. Restoring its values need not. A few bytes
can name a large part again, and a codec's check, a copy or a hash then reads that part once for
each name. A few bytes can also describe something large, such as a range that a library lists.

So code that does such work announces it first, and the cost is taken from the message's `Budget`:

- `spend` counts work, and `reserve` counts memory;
- `charge` counts one reading of an array or a container, and `once` also remembers the result;
- `copied` is `charge` for values of any type, and ignores the small ones;
- `follow` and `follow_keys` count all that a container holds, as often as it holds it.

The unit is the work of reading one byte. The allowance grows with the message's size, so honest
messages of any size fit. The writer keeps the same account, and refuses a value that a reader with
default limits would refuse. Outside a `with Budget(...)` block nothing is counted or remembered.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar, Token
from typing import Any, TypeVar

import numpy as np

from tensorpost.buffers.buffer import Buffer
from tensorpost.errors import LimitError
from tensorpost.wire.limits import DEFAULT_LIMITS, MAX_DEPTH, Limits

T = TypeVar("T")

OBJECT_COST = 256  # handling one Python object takes about as long as reading this many bytes
_HASH_COST = 8  # the same for hashing one
_FREE = 64 << 20
_PER_ARRAY_BYTE = 64
_PER_TREE_BYTE = 8 * OBJECT_COST  # a byte of the tree can be a whole object
_SMALL = 1024
_SCALARS = frozenset({type(None), bool, float})
_CONTAINERS = (list, tuple, dict, set, frozenset)
_SIZED = (*_CONTAINERS, str, bytes, bytearray, int)
_TOO_MUCH = (
    "restoring the message would take too long or too much memory for its size: it describes large "
    "values in few bytes, or many values share the same large part; give those values a copy each"
)


class OverBudgetError(LimitError):
    """A writer has found that a reader would refuse its message."""


class Budget:
    """What one message may cost. A `with` block makes it the current budget, and may be repeated.

    Attributes:
        shares: False while the tree is known to name nothing twice, so that there is nothing for
            `follow` to find.
        at_exit: Functions to call when the outermost block ends, the last one first.
    """

    __slots__ = (
        "_allowance",
        "_limits",
        "_reserved",
        "_results",
        "_spent",
        "_tokens",
        "at_exit",
        "shares",
    )

    def __init__(
        self, limits: Limits = DEFAULT_LIMITS, tree_bytes: float = math.inf, array_bytes: float = 0
    ) -> None:
        """Without sizes there is no limit on work: a writer does not know them until it is done."""
        self._allowance = _allowance(tree_bytes, array_bytes)
        self._limits, self._spent, self._reserved = limits, 0.0, 0.0
        self._results: dict[Hashable, tuple[Any, object]] = {}
        self._tokens: list[Token[Budget | None]] = []
        self.at_exit: list[Callable[[], None]] = []
        self.shares = True

    def __enter__(self) -> Budget:
        self.enter()
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.leave()

    def enter(self) -> None:
        """Start a block, as `with` does."""
        self._tokens.append(_set_current(self))

    def leave(self) -> None:
        """End the innermost block."""
        _reset_current(self._tokens.pop())
        if not self._tokens:
            self._results.clear()  # arrays may change before the next block
            while self.at_exit:
                self.at_exit.pop()()

    def spend(self, cost: float) -> None:
        """Count work that is about to be done. Raises LimitError if the allowance is used up."""
        self._spent += cost
        if self._spent > self._allowance:
            raise LimitError(_TOO_MUCH)

    def reserve(self, nbytes: float) -> None:
        """Count memory that is about to be taken, and that the message's arrays do not show."""
        self._reserved += nbytes
        if self._reserved > max(self._limits.max_bytes, _FREE / 2):
            raise LimitError(
                "the message's values would take more memory than max_bytes allows; "
                "if you trust the sender, raise that in limits="
            )
        self.spend(nbytes)

    def allow(self, tree_bytes: float, array_bytes: float) -> None:
        """Set the allowance for a message of this size, as more of it becomes known."""
        self._allowance = _allowance(tree_bytes, array_bytes)

    def settle(self, tree_bytes: float, array_bytes: float) -> None:
        """Raise OverBudgetError unless a reader with default limits allows what has been spent."""
        if self._spent > _allowance(tree_bytes, array_bytes):
            raise OverBudgetError(_TOO_MUCH)


def _allowance(tree_bytes: float, array_bytes: float) -> float:
    """The limits have bounded both sizes already."""
    return _FREE + _PER_TREE_BYTE * tree_bytes + _PER_ARRAY_BYTE * array_bytes


_current: ContextVar[Budget | None] = ContextVar("tensorpost_budget", default=None)
_get_current, _set_current, _reset_current = _current.get, _current.set, _current.reset


def current_budget() -> Budget | None:
    """The budget of the innermost `with` block of this thread or task, if there is one."""
    return _get_current()


def spend(cost: float) -> None:
    """Count work that is worth reading this many bytes. Raises LimitError past the allowance."""
    budget = current_budget()
    if budget is not None:
        budget.spend(cost)


def reserve(nbytes: float) -> None:
    """Count memory that the message's size does not show. Raises LimitError past the allowance."""
    budget = current_budget()
    if budget is not None:
        budget.reserve(nbytes)


def charge(*parts: object) -> None:
    """Count one reading of each array, tensor or sized object."""
    budget = current_budget()
    if budget is not None:
        for part in parts:
            budget.spend(_size_of(part))


def copied(*parts: object) -> None:
    """`charge` for those parts that are large containers, texts or numbers. Others are ignored."""
    for part in parts:
        if issubclass(type(part), _SIZED) and is_large(part):
            charge(part)


def once(question: Hashable, parts: Iterable[object], work: Callable[[], T]) -> T:
    """The result of `work`, which may depend only on `question` and on the content of `parts`."""
    budget = current_budget()
    if budget is None:
        return work()
    held = list(parts)  # kept with the result, so that no address is used again
    key = question, *[_identity_of(part) for part in held]
    found = budget._results.get(key)
    if found is None:
        charge(*held)
        found = budget._results[key] = work(), held
    result: T = found[0]
    return result


def is_large(part: object) -> bool:
    """Whether reading a built-in container, text or number is worth counting."""
    cls = type(part)
    if cls is str or cls is bytes:
        return len(part) > _SMALL  # type: ignore[arg-type]
    for base in _SIZED:
        if issubclass(cls, base):  # a subclass's own `__sizeof__` is code that must not run here
            return bool(base.__sizeof__(part) > _SMALL)
    return sys.getsizeof(part) > _SMALL


def _size_of(part: Any) -> int:
    cls = type(part)
    for base in _CONTAINERS:
        if issubclass(cls, base):
            return (1 + base.__len__(part)) * OBJECT_COST
    size: int
    if issubclass(cls, np.ndarray):
        size = part.size * OBJECT_COST if part.dtype.hasobject else part.nbytes
    elif issubclass(cls, int):
        size = int.bit_length(part) // 8
    elif hasattr(cls, "data_ptr"):
        size = part.nbytes
    else:
        size = part.size if issubclass(cls, Buffer) else len(part)
    return size


def _identity_of(part: Any) -> Hashable:
    """Two arrays over the same memory have the same content, though they are two objects."""
    if issubclass(type(part), np.ndarray):
        return part.__array_interface__["data"][0], part.shape, part.strides, part.dtype
    if hasattr(type(part), "data_ptr"):
        return part.data_ptr(), part.shape, part.stride(), part.dtype, part.device
    return id(part)


def follow(parts: Iterable[object]) -> None:
    """Count all that a library would read to convert, compare or print these parts."""
    budget = current_budget()
    if budget is not None and budget.shares:
        _weigh(budget, parts, False)


def follow_keys(keys: Sequence[object]) -> None:
    """Count what it takes to put these keys in a dict or a set."""
    budget = current_budget()
    if budget is None or not budget.shares:
        return
    keys = [key for key in keys if type(key) is not str]
    if _weigh(budget, keys, True):
        hashes = [hash(key) for key in keys]
        counts = Counter(hashes)
        if len(counts) < len(keys):  # only keys with the same hash are compared
            follow([key for key, found in zip(keys, hashes, strict=True) if counts[found] > 1])


class _Weighing:
    """An object whose parts are being added up."""

    __slots__ = ("cost", "height", "parts", "value")

    def __init__(self, value: object, parts: Iterable[object]) -> None:
        self.value = value
        self.parts: Iterator[object] = iter(parts)
        self.cost, self.height = 0.0, 0


def _weigh(budget: Budget, parts: Iterable[object], hashes: bool) -> int:
    """Spend what hashing, or else comparing, these parts would cost. Return how deeply they nest.

    That cost can be exponential in their number, but working it out visits each object once.
    """
    known: dict[int, _Weighing] = {}
    stack = [_Weighing(None, parts)]
    while True:
        top = stack[-1]
        for part in top.parts:
            top.cost += _HASH_COST
            cls = type(part)
            if cls is str or cls is int or cls is bytes:  # text keeps its hash, and an int does not
                top.cost += 0 if hashes and cls is not int else _size_of(part)
            elif cls not in _SCALARS:
                found = known.get(id(part))
                if found is None:
                    stack.append(_opened(budget, part, hashes))
                    known[id(part)] = _Weighing(part, ())  # on a cycle, Python gives up at once
                    break
                top.cost += found.cost
                top.height = max(top.height, found.height)
        else:
            stack.pop()
            if top.height > MAX_DEPTH:  # Python hashes a tuple with no check of its stack
                raise LimitError("a key or a built-in type's data nests too deeply; flatten it")
            if not stack:
                budget.spend(top.cost)
                return top.height
            if hashes and _keeps_hash(type(top.value)):
                budget._results["hashed", id(top.value)] = None, top.value
                budget.spend(top.cost)
                top.cost = 0.0
            top.height += 1
            known[id(top.value)] = top
            found = stack[-1]
            found.cost += top.cost
            found.height = max(found.height, top.height)


def _opened(budget: Budget, value: object, hashes: bool) -> _Weighing:
    is_hashed = hashes and ("hashed", id(value)) in budget._results
    parts = [] if is_hashed else _parts_read(value, hashes)
    budget.spend(OBJECT_COST + len(parts) * OBJECT_COST // 8)  # for the weighing itself
    return _Weighing(value, parts)


def _names_read(cls: type, method: str) -> tuple[str, ...]:
    """A method that is written in Python lists the attributes that it reads."""
    if cls is slice:
        return "start", "stop", "step"
    code = getattr(getattr(cls, method), "__code__", None)
    names: tuple[str, ...] = (
        getattr(cls, "__struct_fields__", ()) if code is None else code.co_names
    )
    return names


def _keeps_hash(cls: type) -> bool:
    """Whether instances store their hash, and so read their parts only the first time."""
    if cls is tuple:
        return False
    names = [name for name in _names_read(cls, "__hash__") if name not in ("hash", "__hash__")]
    return "hash" in "".join(names)


def _parts_read(value: Any, hashes: bool) -> list[object]:
    cls = type(value)
    for base in (tuple,) if hashes else _CONTAINERS:  # a frozenset keeps its members' hashes
        if issubclass(cls, base):
            return [*base.__iter__(value), *(dict.values(value) if base is dict else ())]
    if issubclass(cls, np.ndarray):
        return list(np.asarray(value).flat) if value.dtype == object else []
    names = _names_read(cls, "__hash__" if hashes else "__eq__")
    stored = getattr(value, "__dict__", {}) if names else {}
    parts = list(stored.values()) if "__dict__" in names else []
    for name in names:
        if name in stored or type(getattr(cls, name, None)) is type(slice.start):
            parts.append(getattr(value, name, None))
    return parts
