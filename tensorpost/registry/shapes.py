"""The language in which a built-in codec declares the shape of its data.

A codec's data comes from the sender, who can put any node at any position of it. Indexing,
iterating or comparing such a node could run a registered class's code. So the reader checks the
data against the codec's shape before the codec sees it. A check looks only at exact types, and so
runs none of that code itself. It charges what it reads to the message's budget, which also pays for
the codec's own pass over the same parts, and for one copy of each long text.

A shape is declared with literals that look like the data, and `shape_of` compiles them:

| declaration | the data must be |
| --- | --- |
| a class, or `None` | of exactly that type; an `int` must also fit in 64 bits |
| `ANY` | anything; the codec may store it, but must not look at it |
| `[A, B]`, `(A, B)` | a list, or a tuple, of exactly these items |
| `{"key": A, "other": Maybe(B)}` | a dict with these keys and no others; a `Maybe` may be absent |
| `ListOf(A)`, `TupleOf(A)`, `DictOf(K, V)` | a container of any number of such items |
| `OneOf(A, B)` | either |
| `Choice("a", "b")`, `Int(0, 9)`, `BigInt(4096)` | one of these strings; an int in this range |
| `Instance(Base)` | of that class or a subclass, whose methods the codec may then run |
| `Loaded("torch", "Tensor")` | of a class of a library that may not have been imported |
| `Nested(A)` | an `A`, or lists and tuples of them to any modest depth |
"""

from __future__ import annotations

import sys

from tensorpost.errors import DecodeError, printable, show_type
from tensorpost.wire.budget import OBJECT_COST, charge, reserve, spend
from tensorpost.wire.columns import Column, all_are, fields_of, rows_of

# Reading a smaller part costs no more than parsing the node that named it, so it is not charged.
_FREE_ITEMS = 16
_FREE_BYTES = 1024
_MAX_NESTING = 128
_LONG = (1 << 63) - 1


class Shape:
    """What some data must look like. This base class accepts anything."""

    __slots__ = ("outer",)

    def __init__(self, outer: type | None = None) -> None:
        self.outer = outer  # the exact type that the data must have, if there is just one

    def mismatch(self, data: object) -> str | None:
        """Return None if the data fits, or else the steps to the fault and what is wrong there."""
        return None

    def check(self, data: object) -> None:
        """Raise DecodeError unless the data fits."""
        found = self.mismatch(data)
        if found is not None:
            raise DecodeError(f"its data{found}")

    def fits_all(self, column: Column) -> bool:
        """Whether the data of each value of a run fits."""
        for data in rows_of(column):  # noqa: SIM110 - a generator is slow in the compiled build
            if self.mismatch(data) is not None:
                return False
        return True


ANY = Shape()


def shape_of(declaration: object) -> Shape:
    """Compile a declaration, as the table at the top of this file describes."""
    if isinstance(declaration, Shape):
        return declaration
    if declaration is int:
        return Int()
    if declaration is None or isinstance(declaration, type):
        return _Exact(declaration or type(None))
    if isinstance(declaration, dict):
        return _Fields(declaration)
    if isinstance(declaration, (list, tuple)):
        return _Items(declaration)
    raise TypeError(f"{declaration!r} does not declare a shape")


def _wrong_type(expected: object, data: object) -> str:
    name = show_type(expected) if isinstance(expected, type) else expected
    return f" must be {name}, not {show_type(type(data))}"


class _Exact(Shape):
    __slots__ = ("_is_text",)

    def __init__(self, cls: type) -> None:
        self.outer, self._is_text = cls, cls is str or cls is bytes

    def mismatch(self, data: object) -> str | None:
        if type(data) is not self.outer:
            return _wrong_type(self.outer, data)
        if self._is_text and len(data) > _FREE_BYTES:  # type: ignore[arg-type]
            reserve(len(data))  # type: ignore[arg-type]
        return None

    def fits_all(self, column: Column) -> bool:
        if self.outer is not None and not self._is_text and all_are(column, self.outer):
            return True
        return Shape.fits_all(self, column)


class Int(Shape):
    """An int from `least` to `most`, both included."""

    __slots__ = ("_least", "_most")

    def __init__(self, least: int = -(1 << 63), most: int = (1 << 64) - 1) -> None:
        self.outer, self._least, self._most = int, least, most

    def mismatch(self, data: object) -> str | None:
        if type(data) is not int:
            return _wrong_type("int", data)
        if self._least <= data <= self._most:
            return None
        return f" is out of range: it must be from {self._least} to {self._most}"

    def fits_all(self, column: Column) -> bool:
        try:
            if all_are(column, int) and _within(
                rows_of(column), self._least, min(self._most, _LONG)
            ):
                return True
        except OverflowError:  # compiled, `_within` takes only signed 64-bit numbers
            pass
        return Shape.fits_all(self, column)


def _within(numbers: list[int], least: int, most: int) -> bool:
    for number in numbers:  # noqa: SIM110 - a generator is slow in the compiled build
        if number < least or number > most:
            return False
    return True


class BigInt(Shape):
    """An int of at most this many bits, apart from its sign."""

    __slots__ = ("_bits",)

    def __init__(self, bits: int) -> None:
        self.outer, self._bits = int, bits

    def mismatch(self, data: object) -> str | None:
        if type(data) is not int:
            return _wrong_type("int", data)
        bits = data.bit_length()
        if bits > self._bits:
            return f" has more than {self._bits:,} bits"
        if bits > 8 * _FREE_BYTES:
            charge(data)
        return None


class Choice(Shape):
    """One of a fixed set of strings."""

    __slots__ = ("_texts",)

    def __init__(self, *texts: str) -> None:
        self.outer, self._texts = str, frozenset(texts)

    def mismatch(self, data: object) -> str | None:
        if type(data) is not str:
            return _wrong_type("str", data)
        return None if data in self._texts else f" is unknown: {printable(data, 40)!r}"


class Instance(Shape):
    """An instance of one of these classes, or of a subclass."""

    __slots__ = ("_bases",)

    def __init__(self, *bases: type) -> None:
        self.outer, self._bases = None, bases

    def mismatch(self, data: object) -> str | None:
        # `isinstance` would ask the object itself for its `__class__`.
        if issubclass(type(data), self._bases):
            return None
        return _wrong_type(" or ".join(map(show_type, self._bases)), data)


class Loaded(Shape):
    """A value of the class `name` in `module`. If that is not imported, no value can be one."""

    __slots__ = ("_module", "_name", "_subclasses")

    def __init__(self, module: str, name: str, *, subclasses: bool = False) -> None:
        self.outer = None
        self._module, self._name, self._subclasses = module, name, subclasses

    def mismatch(self, data: object) -> str | None:
        cls = getattr(sys.modules.get(self._module), self._name, None)
        if type(data) is cls or (self._subclasses and cls and issubclass(type(data), cls)):
            return None
        return _wrong_type(f"{self._module}.{self._name}", data)


class OneOf(Shape):
    """Data that fits any of the alternatives. Of two for one type, put the commoner first."""

    __slots__ = ("_by_type", "_untyped", "alternatives")

    def __init__(self, *alternatives: object) -> None:
        self.outer = None
        self.alternatives: list[Shape] = []
        for shape in map(shape_of, alternatives):
            self.alternatives += shape.alternatives if isinstance(shape, OneOf) else [shape]
        # Wording a mismatch is slow, so only the alternatives that could fit are tried.
        self._untyped = [shape for shape in self.alternatives if shape.outer is None]
        self._by_type: dict[type, list[Shape]] = {}
        for shape in self.alternatives:
            if shape.outer is not None:
                self._by_type.setdefault(shape.outer, []).append(shape)

    def mismatch(self, data: object) -> str | None:
        first = None
        for shape in self._by_type.get(type(data)) or ():
            found = shape.mismatch(data)
            if found is None:
                return None
            first = first or found
        for shape in self._untyped:
            if shape.mismatch(data) is None:
                return None
        return first or f" cannot be of the type {show_type(type(data))}"

    def fits_all(self, column: Column) -> bool:
        """The values of a run mostly take the same alternative, which may check them at once."""
        if type(column) is list and column and all_are(column, type(column[0])):
            for shape in self._by_type.get(type(column[0])) or ():
                if shape.fits_all(column):
                    return True
        return Shape.fits_all(self, column)


class _Items(Shape):
    __slots__ = ("_shapes",)

    def __init__(self, items: list[object] | tuple[object, ...]) -> None:
        self.outer, self._shapes = type(items), [shape_of(item) for item in items]

    def mismatch(self, data: object) -> str | None:
        if not (type(data) is list or type(data) is tuple) or type(data) is not self.outer:
            return _wrong_type(self.outer, data)
        if len(data) != len(self._shapes):
            return f" must have {len(self._shapes)} items, not {len(data)}"
        for position in range(len(self._shapes)):
            shape = self._shapes[position]
            found = shape.mismatch(data[position])
            if found is not None:
                return f"[{position}]{found}"
        return None

    def fits_all(self, column: Column) -> bool:
        fields = fields_of(column, self.outer or list, len(self._shapes))
        if fields is None:
            return Shape.fits_all(self, column)
        for position in range(len(fields)):
            shape = self._shapes[position]
            if not shape.fits_all(fields[position]):
                return False
        return True


class ListOf(Shape):
    """A list whose items all have one shape. `most` bounds their number."""

    __slots__ = ("_item", "_most")

    def __init__(self, item: object, most: int = sys.maxsize) -> None:
        self.outer = list
        self._item, self._most = shape_of(item), most

    def mismatch(self, data: object) -> str | None:
        if not (type(data) is list or type(data) is tuple) or type(data) is not self.outer:
            return _wrong_type(self.outer, data)
        if len(data) > self._most:
            return f" has more than {self._most:,} items"
        if len(data) > _FREE_ITEMS:
            charge(data)
        if self._item is not ANY:
            for position in range(len(data)):
                found = self._item.mismatch(data[position])
                if found is not None:
                    return f"[{position}]{found}"
        return None


class TupleOf(ListOf):
    """A tuple whose items all have one shape."""

    __slots__ = ()

    def __init__(self, item: object, most: int = sys.maxsize) -> None:
        ListOf.__init__(self, item, most)
        self.outer = tuple


class DictOf(Shape):
    """A dict whose keys all have one shape, and whose values all have another."""

    __slots__ = ("_key", "_value")

    def __init__(self, key: object, value: object) -> None:
        self.outer, self._key, self._value = dict, shape_of(key), shape_of(value)

    def mismatch(self, data: object) -> str | None:
        if type(data) is not dict:
            return _wrong_type("dict", data)
        if len(data) > _FREE_ITEMS:
            charge(data)
        for key, item in data.items():
            found = self._key.mismatch(key)
            if found is not None:
                return f"<key>{found}"
            found = self._value.mismatch(item)
            if found is not None:
                return f'["{printable(key, 40)}"]{found}' if type(key) is str else f"<item>{found}"
        return None


class Maybe:
    """In the declaration of a dict, the value of a key that may be absent."""

    __slots__ = ("shape",)

    def __init__(self, declaration: object) -> None:
        self.shape = shape_of(declaration)


class _Fields(Shape):
    __slots__ = ("_required", "_shapes")

    def __init__(self, fields: dict[str, object]) -> None:
        self.outer = dict
        self._required = [key for key, field in fields.items() if not isinstance(field, Maybe)]
        self._shapes = {
            key: field.shape if isinstance(field, Maybe) else shape_of(field)
            for key, field in fields.items()
        }

    def mismatch(self, data: object) -> str | None:
        if type(data) is not dict:
            return _wrong_type("dict", data)
        # The keys come first: a look-up would compare its key with any that has the same hash.
        for key, item in data.items():
            shape = self._shapes.get(key) if type(key) is str else None
            if shape is None:
                return " has an unknown field"
            found = shape.mismatch(item)
            if found is not None:
                return f'["{key}"]{found}'
        if len(data) < len(self._shapes):
            for key in self._required:
                if key not in data:
                    return f' lacks the field "{key}"'
        return None


class Nested(Shape):
    """A leaf, or lists and tuples of leaves that nest to a modest depth."""

    __slots__ = ("_leaf",)

    def __init__(self, leaf: object) -> None:
        self.outer, self._leaf = None, shape_of(leaf)

    def mismatch(self, data: object) -> str | None:
        return self._below(data, 0)

    def _below(self, data: object, depth: int) -> str | None:
        if not (type(data) is list or type(data) is tuple):
            return self._leaf.mismatch(data)
        if depth > _MAX_NESTING:
            return " nests too deeply"
        spend(OBJECT_COST * (1 + len(data)))  # however short, as shared parts multiply with depth
        for item in data:
            found = self._below(item, depth + 1)
            if found is not None:
                return found if depth else f"<item>{found}"
        return None
