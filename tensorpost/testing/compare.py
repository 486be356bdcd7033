"""Whether one value is a faithful copy of another.

This uses none of the codecs, so that it can find their faults.
"""

from __future__ import annotations

import argparse
import dataclasses
import datetime as dt
import enum
import struct
from collections import defaultdict, deque
from collections.abc import Generator, Hashable, Iterator
from contextlib import closing
from decimal import Decimal
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np

from tensorpost.arrays.attributes import attributes_of
from tensorpost.arrays.libraries import is_tensor
from tensorpost.errors import Aside, Attribute, Path, printable, show_path, show_type

_SPARSE_PARTS = {
    "coo": ("_indices", "_values", "is_coalesced"),
    **dict.fromkeys(("csr", "bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("csc", "bsc"), ("ccol_indices", "row_indices", "values")),
}
_PER_CHANNEL = "q_per_channel_scales", "q_per_channel_zero_points", "q_per_channel_axis"
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_ATOMS = (type(None), bool, int, str, bytes, bytearray, type, enum.Enum)

_Pair = tuple[object, object, Path]  # two parts that are still to be compared


def differences(
    sent: object, got: object, *, ties: bool = False, shared: bool = False
) -> Iterator[str]:
    """Each way in which `got` is not a copy of `sent`, with its path. See `assert_same`."""
    return _Comparison(ties or shared, shared).run(sent, got, ())


class _Comparison:
    """Walks two values side by side. Each pair of objects is compared once, so cycles end."""

    def __init__(self, ties: bool, shared: bool) -> None:
        self._ties, self._shared = ties, shared
        # One dict, so that a trial can be undone. It keeps temporaries, and so their ids, alive.
        self._seen: dict[Hashable, tuple[Any, Any]] = {}
        self._sets: list[_Pair] = []

    def run(self, sent: object, got: object, path: Path) -> Generator[str, None, None]:
        # Sets come last, when the rest of the value has told apart members that look alike.
        outer, self._sets = self._sets, []
        try:
            stack = [self._compare(sent, got, path)]
            while stack:
                found = next(stack[-1], None)
                if found is None:
                    stack.pop()
                elif isinstance(found, str):
                    yield found
                else:
                    stack.append(self._compare(*found))
            while self._sets:
                yield from self._members(*self._sets.pop())
        finally:
            self._sets = outer

    def _compare(self, sent: Any, got: Any, path: Path) -> Iterator[str | _Pair]:
        if type(sent) is not type(got):
            yield f"{show_path(path)}: a {show_type(type(sent))} became a {show_type(type(got))}"
            return
        if type(sent) not in _SCALARS:
            if (id(sent), id(got)) in self._seen:
                return
            self._seen[id(sent), id(got)] = sent, got
            yield from self._identities(sent, got, path)
        if isinstance(sent, (set, frozenset)):
            self._sets.append((sent, got, path))
        elif (ours := _facts(sent)) is not None and (theirs := _facts(got)) is not None:
            for (step, a), (_, b) in zip(ours, theirs, strict=False):
                yield a, b, (*path, step)
        else:
            yield from self._opaque(sent, got, path)
            return
        if _adds_attributes(type(sent)):
            yield _attributes(sent), _attributes(got), (*path, Aside("attributes"))
        elif self._shared and is_tensor(sent):
            yield attributes_of(sent), attributes_of(got), (*path, Aside("attributes"))

    def _identities(self, sent: object, got: object, path: Path) -> Iterator[str]:
        if self._ties and (ours := _memory(sent)) and (theirs := _memory(got)):
            yield from self._related((ours, theirs), "tied to", path)
        if self._shared and _has_identity(sent):
            yield from self._related((id(sent), id(got)), "the same object as", path)

    def _related(self, keys: tuple[Hashable, Hashable], relation: str, path: Path) -> Iterator[str]:
        for side, when in enumerate(("no longer", "now")):
            partner, first = self._seen.setdefault((when, keys[side]), (keys[1 - side], path))
            if partner != keys[1 - side]:
                yield f"{show_path(path)}: it is {when} {relation} {show_path(first)}"

    def _members(self, sent: Any, got: Any, path: Path) -> Iterator[str]:
        left = list(got)
        for member in sent:
            found = (i for i, other in enumerate(left) if self._fits(member, other, path))
            index = next(found, None)
            if index is None:
                break
            del left[index]
        if left or len(sent) != len(got):
            yield _changed(path, sent, got)

    def _fits(self, sent: object, got: object, path: Path) -> bool:
        size = len(self._seen)
        with closing(self.run(sent, got, (*path, Aside("member")))) as trial:
            differs = any(trial)
        while differs and len(self._seen) > size:
            self._seen.popitem()
        return not differs

    def _opaque(self, sent: object, got: object, path: Path) -> Iterator[str | _Pair]:
        if not _equal(sent, got):
            yield from self._by_state(sent, got, path)
        elif sent is not got:
            theirs = _attributes(got)
            for name, item in _attributes(sent).items():
                # `==` overlooks the dtypes of arrays, and sharing.
                is_array = is_tensor(item) or isinstance(item, np.ndarray)
                is_followed = is_array or (self._ties and not name.startswith("_"))
                if is_followed and name in theirs:
                    yield item, theirs[name], (*path, Attribute(name))

    def _by_state(self, sent: object, got: object, path: Path) -> Iterator[str | _Pair]:
        """For what has no usable `==`: compare what pickle would save."""
        try:
            if isinstance(sent, _ATOMS):
                raise TypeError
            for value in (sent, got):  # a dict that is made on first use shows in the state
                getattr(value, "__dict__", None)
            states = [
                [_comparable(part, value) for part in value.__reduce_ex__(4)[1:]]
                for value in (sent, got)
            ]
        except Exception:
            yield _changed(path, sent, got)
        else:
            yield states[0], states[1], (*path, Aside("state"))


def _comparable(part: object, value: object) -> object:
    """A part of a reduction. The order of an object's attributes does not count."""
    if type(part) is dict and part.keys() <= getattr(value, "__dict__", {}).keys():
        return {name: part[name] for name in sorted(part, key=str)}
    return list(part) if isinstance(part, Iterator) else part


def _has_identity(value: object) -> bool:
    """Whether its sharing counts. That of numbers, tuples, dates and the like does not."""
    if isinstance(value, (tuple, frozenset)):
        return type(value) not in (tuple, frozenset)
    if isinstance(value, (type, enum.Enum, np.generic, dt.tzinfo)):
        return False
    hash_: object = type(value).__hash__
    has_state = hasattr(value, "__dict__") or dataclasses.is_dataclass(value)
    return hash_ is None or hash_ is object.__hash__ or has_state


def _memory(value: Any) -> Hashable:
    """What two tied arrays have in common, or None for anything but a dense array with data."""
    if isinstance(value, np.ndarray) and value.nbytes and not value.dtype.hasobject:
        return value.ctypes.data, value.shape, value.strides, value.dtype
    if is_tensor(value) and str(value.layout) == "torch.strided" and not value.is_nested:
        view = value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
        return (value.device, value.data_ptr(), *view) if value.data_ptr() else None
    return None


def _adds_attributes(cls: type) -> bool:
    """Whether it is a user's subclass of a container or an array."""
    library = cls.__module__.partition(".")[0]
    bases = (list, tuple, set, frozenset, deque, dict, np.ndarray)
    is_subclass = issubclass(cls, bases) or hasattr(cls, "__torch_function__")
    return is_subclass and library not in ("builtins", "collections", "numpy", "torch")


def _attributes(value: object) -> dict[str, object]:
    slots = [
        name
        for base in type(value).__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and hasattr(value, name)
    ]
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots}}


def _changed(path: Path, sent: object, got: object) -> str:
    return f"{show_path(path)}: {printable(repr(sent), 80)} became {printable(repr(got), 80)}"


def _equal(sent: Any, got: Any) -> bool:
    try:
        return bool(sent.equals(got) if hasattr(type(sent), "equals") else sent == got)
    except Exception:  # as `==` on what holds arrays often does
        return False


def _named(**facts: object) -> list[tuple[object, object]]:
    return [(Aside(name), fact) for name, fact in facts.items()]


def _facts(value: Any) -> list[tuple[object, object]] | None:
    """What must be the same, with the step to each. A length comes before what it counts."""
    if is_tensor(value):
        return _tensor_facts(value)
    if isinstance(value, np.ma.MaskedArray):
        fill = None if value is np.ma.masked else np.asarray(value.view().fill_value)
        return _named(data=value.data, mask=np.ma.getmaskarray(value), fill=fill)
    if isinstance(value, (np.ndarray, np.generic)):
        return _array_facts(np.asarray(value))
    if type(value) is np.random.RandomState:  # which never uses its seed again
        return _named(state=value.get_state(legacy=False))
    if isinstance(value, (float, complex)):
        return _named(value=repr(value), bits=struct.pack("<dd", value.real, value.imag))
    if isinstance(value, (np.dtype, Decimal, range, dt.datetime, dt.time, dt.tzinfo)):
        return _named(value=repr(value))
    if isinstance(value, dict):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        attributes = vars(value) if type(value).__dictoffset__ else None
        return [
            *_named(keys=list(value), factory=factory, attributes=attributes or None),
            *value.items(),
        ]
    if isinstance(value, (list, tuple, deque)):
        return [
            *_named(length=len(value), maxlen=getattr(value, "maxlen", None)),
            *enumerate(value),
        ]
    if isinstance(value, (SimpleNamespace, argparse.Namespace)):
        return _named(attributes=vars(value))
    if isinstance(value, BaseException):  # the text of its traceback arrives as one more note
        attributes = {
            name: item for name, item in _attributes(value).items() if name != "__notes__"
        }
        return _named(args=list(value.args), attributes=attributes, cause=value.__cause__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(Attribute(f.name), getattr(value, f.name, ...)) for f in dataclasses.fields(value)]
    return None


def _array_facts(array: np.ndarray[Any, Any]) -> list[tuple[object, object]]:
    facts = _named(dtype=array.dtype, shape=array.shape)
    if array.dtype.names is not None:
        return facts + [(name, array[name].copy()) for name in array.dtype.names]
    if array.dtype.hasobject:
        return facts + _named(items=list(array.flat))
    if array.dtype.type in (np.longdouble, np.clongdouble):  # their padding does not count
        return facts + _named(items=[repr(item) for item in array.flat])
    return facts + _named(bits=array.tobytes())


def _tensor_facts(tensor: Any) -> list[tuple[object, object]]:
    import torch

    if tensor.is_nested:
        rows = [row.clone() for row in tensor.detach().unbind()]
        return _named(layout=tensor.layout, requires_grad=tensor.requires_grad, rows=rows)
    if torch.nn.parameter.is_lazy(tensor):
        return _named(dtype=tensor.dtype, requires_grad=tensor.requires_grad)
    facts = _named(dtype=tensor.dtype, shape=tensor.shape, layout=tensor.layout)
    facts += _named(requires_grad=tensor.requires_grad, meta=tensor.is_meta)
    as_plain_tensor: Any = torch._C.DisableTorchFunctionSubclass  # untyped in older versions
    with as_plain_tensor():
        tensor = tensor.detach()
    if tensor.is_meta or (tensor.layout is torch.strided and not tensor.numel()):
        return facts
    if tensor.is_quantized:
        per_tensor = tensor.qscheme() is torch.per_tensor_affine
        parts = ("int_repr", *(("q_scale", "q_zero_point") if per_tensor else _PER_CHANNEL))
    elif tensor.layout is not torch.strided:
        parts = _SPARSE_PARTS[str(tensor.layout)[-3:]]
    else:
        words = tensor.cpu().resolve_conj().resolve_neg().unsqueeze(-1)
        raw = words.as_strided(words.shape, (*words.stride()[:-1], 1)).view(torch.uint8)
        return facts + _named(
            bits=raw.clone(memory_format=torch.contiguous_format).numpy().tobytes()
        )
    return facts + _named(**{name: getattr(tensor, name)() for name in parts})
