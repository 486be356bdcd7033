"""Every option of the calls that encode or decode: its type, default, check and description.

A public call takes `**options: Unpack[Group]`, where the group is one of the `TypedDict`s below, so
that editors and type checkers see the options. The call's first step is `EncodeConfig.of` or
`DecodeConfig.of`, which checks them and returns a frozen config. Only that config travels on.

To add an option, put it in a group and in its config. Every call that takes the group then has it.

The annotations of this file are evaluated, since the defaults and checks are in them.
"""

import contextlib
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, ClassVar, NamedTuple, TypedDict, TypeVar

import numpy as np

from tensorpost.arrays.libraries import backend_for
from tensorpost.buffers.body import MAX_CHUNK_SIZE
from tensorpost.encodings import ENCODINGS
from tensorpost.errors import (
    DecodeError,
    UsageError,
    check_count,
    check_seconds,
    printable,
    require,
    show_error,
)
from tensorpost.options import (
    DEFAULT_TIMEOUT,
    Flag,
    Progress,
    UnknownOptionError,
    check_key,
    check_switch,
    wrong_value,
)
from tensorpost.registry.registry import Registry, default_registry
from tensorpost.transfer.download import QUIET, Controls
from tensorpost.transfer.provider import Provider
from tensorpost.transfer.source import Source
from tensorpost.wire.limits import DEFAULT_LIMITS, Limits

Function = TypeVar("Function", bound=Callable[..., object])
ConfigT = TypeVar("ConfigT", bound="_Config")
Check = Callable[[str, object], None]
Rename = Callable[[str], str | int] | Mapping[str, str | int]
SourceLike = Source | str | os.PathLike[str]


class Option(NamedTuple):
    """An option's default, and the check that any other value must pass."""

    default: object = None
    check: Check | None = None


def _count(least: int, most: int | None = None) -> Check:
    return lambda name, value: check_count(name, value, least, most)


def _must(holds: Callable[[object], object], wanted: str, advice: str = "") -> Check:
    def check(name: str, value: object) -> None:
        if not holds(value):
            raise wrong_value(name, value, wanted, advice)

    return check


def _has(value: object, method: str) -> bool:
    return not isinstance(value, type) and hasattr(value, method)


def _is_float_or_function(dtype: object) -> bool:
    if callable(dtype) and not isinstance(dtype, type):  # `np.float16` can be called too
        return True
    name = str(dtype).removeprefix("torch.")
    with contextlib.suppress(TypeError, ValueError):
        name = np.dtype(dtype).name  # type: ignore[call-overload]
    return name.startswith(("float", "bfloat"))


_PROVIDER = _must(
    lambda v: isinstance(v, Provider),
    "a Provider",
    "use serve(), connect(url), Store(url) or MemoryProvider()",
)
_PROGRESS = _must(lambda v: type(v) is bool or callable(v), "True or a function of (done, total)")
_CANCEL = _must(lambda v: _has(v, "is_set"), "a threading.Event")
_REGISTRY = _must(lambda v: isinstance(v, Registry), "a Registry")
_LIMITS = _must(lambda v: isinstance(v, Limits), "a Limits, such as Limits(max_bytes=10**9)")
_ARRAYS = _must(lambda v: type(v) is str, '"numpy" or "torch", or the name of another backend')
_RENAME = _must(lambda v: callable(v) or isinstance(v, Mapping), "a function or a mapping of keys")
_FLOATS = _must(
    _is_float_or_function, "one of floats, such as torch.bfloat16, or a function that gives one"
)
_SOURCE = _must(
    lambda v: isinstance(v, (str, os.PathLike)) or _has(v, "open"), "a Source, a URL or a folder"
)
_BITS = _must(lambda v: type(v) is int and v in (4, 8), "8 or 4")
_ON, _OFF = Option(True, check_switch), Option(False, check_switch)


class TrustOptions(TypedDict, total=False):
    """The options on which a sender and its receivers must agree."""

    registry: Annotated[Registry | None, Option(None, _REGISTRY)]
    """The `Registry` of the types that may travel. By default, the global one."""

    key: Annotated[bytes | None, Option(None, check_key)]
    """A shared secret of at least 16 bytes, with which the message is signed and checked."""

    allow_pickle: Annotated[bool, _OFF]
    """Use pickle for what is not registered. A pickle can run code on the receiver."""


class ValueOptions(TrustOptions, total=False):
    """The options that decide how a value is taken apart. Every call that writes has them."""

    shared: Annotated[bool, _ON]
    """Keep all sharing and cycles, as pickle does. False writes a plain tree."""

    dtype: Annotated[object, Option(None, _FLOATS)]
    """Cast arrays of floats to this torch or numpy dtype on the way out, a chunk at a time. It may
    be a function that is given each array's dotted name, and returns a dtype or None.
    """


class PublishOptions(ValueOptions, total=False):
    """The options of `encode`, for a call that chooses the provider and the base itself."""

    inline_limit: Annotated[int, Option(64 << 10, _count(0))]
    """With a provider, the smallest arrays stay in the message, up to this many bytes in all."""

    chunk_size: Annotated[int | None, Option(None, _count(1, MAX_CHUNK_SIZE))]
    """The bytes under one digest, and so the least that a receiver downloads. Usually 2 MiB."""

    snapshot: Annotated[bool, _OFF]
    """Copy the arrays, so that they may change as soon as the call returns."""

    compress: Annotated[bool, _OFF]
    """Compress the arrays, without loss."""

    split: Annotated[int | None, Option(None, _count(1, 1024))]
    """Cut arrays into tiles at the n-ths of their first two axes, for sharded receivers."""

    quantize: Annotated[int | None, Option(None, _BITS)]
    """Store floats in 8 or 4 bits each. This is lossy: each may be off by 1/254, or 1/14, of the
    largest magnitude among its 64 neighbours. Integers and non-finite values stay exact.
    """


class SendOptions(PublishOptions, total=False):
    """The options of `encode`, for a call that is its own provider."""

    base: Annotated[object, Option()]
    """An earlier version that the receiver has too. Only the differences from it are sent."""


class ServeOptions(SendOptions, total=False):
    """The options of `encode`, for a call that is its own provider and counts downloads."""

    receivers: Annotated[int | None, Option(None, _count(1))]
    """End the references once this many receivers are done."""


class EncodeOptions(ServeOptions, total=False):
    """The keyword arguments of `encode`, and of every call that encodes."""

    provider: Annotated[Provider | None, Option(None, _PROVIDER)]
    """The `Provider` with which large arrays are left. Without one, the message holds them."""


class ProgressOptions(TypedDict, total=False):
    """The option of every call that can report how far it is."""

    progress: Annotated[Progress, Option(None, _PROGRESS)]
    """True for a bar, or a function that is called with the bytes done and their total."""


class _ArrivalOptions(TrustOptions, ProgressOptions, total=False):
    device: Annotated[object, Option()]
    """The device of new tensors. By default, the CPU."""

    cancel: Annotated[Flag | None, Option(None, _CANCEL)]
    """A `threading.Event` that stops the transfer when it is set."""

    limits: Annotated[Limits | None, Option(None, _LIMITS)]
    """The `Limits` that the message must keep."""


class _ViewOptions(TypedDict, total=False):
    lazy: Annotated[bool, _OFF]
    """Download nothing yet, and give a `Lazy` for each array."""

    copy: Annotated[bool, _ON]
    """False gives verified views of the message, its frames or a local file, not new arrays."""


class PullOptions(_ArrivalOptions, total=False):
    """The options of `decode`, for a call that knows the source and the base, and reads at once."""

    into: Annotated[object, Option()]
    """A module or a value whose arrays are filled in place. Where it has `...`, new ones come."""

    arrays: Annotated[str | None, Option(None, _ARRAYS)]
    """Convert every array on arrival: `"numpy"`, `"torch"`, `"jax"` or your backend's name."""

    select: Annotated[object, Option()]
    """A key, a path of keys as a tuple or with dots, or the start of a state dict's keys, such as
    `"model.layers.0"`. Only that part is read and returned.
    """

    rename: Annotated[Rename | None, Option(None, _RENAME)]
    """A function or a mapping that renames the message's string keys, after `select`."""

    strict: Annotated[bool, _ON]
    """False fills what `into` and the message both have, and gives a `MismatchWarning`."""

    cast: Annotated[bool, _OFF]
    """Convert each array to the dtype that `into` has for it."""


class ReceiveOptions(PullOptions, _ViewOptions, total=False):
    """The options of `decode`, for a call that is its own source and has its own timeout."""

    base: Annotated[object, Option()]
    """The version from which a delta was made. It may also be `into`."""


class DecodeOptions(ReceiveOptions, total=False):
    """The keyword arguments of `decode`, and of every call that decodes."""

    source: Annotated[SourceLike | None, Option(None, _SOURCE)]
    """Where referenced arrays are: a server's URL, a folder, an fsspec URL or a `Source`."""

    timeout: Annotated[float, Option(DEFAULT_TIMEOUT, check_seconds)]
    """Give up after this many seconds in which no data came."""


class PathlessOptions(PublishOptions, _ArrivalOptions, _ViewOptions, total=False):
    """The options of `encode` and `decode` that do not depend on where an array is in a value."""


@cache
def options_in(group: type) -> dict[str, Option]:
    """Return the options of a group, by name.

    One that is annotated with no `Option` has no check.
    """
    hints = group.__annotations__
    return {name: getattr(hint, "__metadata__", [Option()])[0] for name, hint in hints.items()}


def lists_options(group: type) -> Callable[[Function], Function]:
    """Make `help` and `inspect.signature` spell out a function's `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        named += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            for name, option in options_in(group).items()
        ]
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return decorate


_DECODE_INSTEAD = {  # for what torch.load and from_pretrained take
    "dtype": "pass into= with arrays of that dtype, and cast=True",
    "map_location": "pass device=",
    "weights_only": "leave it out: nothing is unpickled without allow_pickle=True",
}


class _Config:
    """Checked options. An instance holds only those that were given; its class has the defaults."""

    _group: ClassVar[type]
    _call: ClassVar[str]
    _names: ClassVar[frozenset[str]]

    def __init_subclass__(cls, group: type, call: str) -> None:
        cls._group, cls._call, cls._names = group, call, frozenset(options_in(group))
        for name, option in options_in(group).items():
            if not hasattr(cls, name):
                setattr(cls, name, option.default)

    @classmethod
    def of(
        cls: type[ConfigT], options: Mapping[str, object], group: type | None = None, call: str = ""
    ) -> ConfigT:
        """Check the options that a user passed, and return their config.

        Args:
            options: The call's keyword arguments.
            group: The `TypedDict` of the options that the call takes. By default, all of them.
                Those that this config has no field for are checked too, and then left out.
            call: The call's name, for errors.

        Raises:
            UsageError: An option is unknown, has a wrong value, or conflicts with another.
        """
        return cls()._filled(options, group, call)

    def updated(
        self: ConfigT, options: Mapping[str, object], group: type | None = None, call: str = ""
    ) -> ConfigT:
        """Return a copy with these options in place of its own. The arguments are those of `of`."""
        copy = type(self)()
        copy.__dict__.update(self.__dict__)
        return copy._filled(options, group, call)

    def replace(self: ConfigT, **changes: object) -> ConfigT:
        """Return a copy with the options that a feature sets itself."""
        return self.updated(changes)

    def _filled(
        self: ConfigT, options: Mapping[str, object], group: type | None, call: str
    ) -> ConfigT:
        table, fields = options_in(group or self._group), self.__dict__
        for name, value in options.items():
            if name not in table:
                raise self._unknown(name, table, call or self._call)
            default, check = table[name]
            if value is default:
                fields.pop(name, None)
                continue
            if check is not None:
                check(name, value)
            if name in self._names:
                fields[name] = value
        self._settle(options)
        return self

    def _settle(self, changed: Mapping[str, object]) -> None:
        """Check the options against each other, and derive what follows from them."""

    def _unknown(self, name: str, table: Mapping[str, Option], call: str) -> UnknownOptionError:
        import difflib

        close = difflib.get_close_matches(name, table, 1)
        if name in self._names:
            advice = "leave it out"
        elif isinstance(self, DecodeConfig) and name in _DECODE_INSTEAD:
            advice = _DECODE_INSTEAD[name]
        elif name in EncodeConfig._names | DecodeConfig._names:
            advice = f"only the {'sender' if name in EncodeConfig._names else 'receiver'} passes it"
        else:
            advice = f"did you mean {close[0]}=?" if close else f"it has {', '.join(table)}"
        return UnknownOptionError(f"{call} has no option {printable(name, 60)}=; {advice}")


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class EncodeConfig(_Config, group=EncodeOptions, call="encode"):
    """The checked options of a call that writes. `EncodeOptions` describes each."""

    registry: Registry = default_registry
    key: bytes | None
    allow_pickle: bool
    shared: bool
    dtype: object
    inline_limit: int
    chunk_size: int | None
    snapshot: bool
    compress: bool
    split: int | None
    quantize: int | None
    base: object
    receivers: int | None
    provider: Provider | None
    shrinks: bool = False  # whether the options ask for any encoding

    def _settle(self, changed: Mapping[str, object]) -> None:
        self.__dict__["shrinks"] = any(encoding.is_asked_for(self) for encoding in ENCODINGS)


@dataclass(frozen=True, init=False, eq=False, repr=False, kw_only=True)
class DecodeConfig(_Config, group=DecodeOptions, call="decode"):
    """The checked options of a call that reads. `DecodeOptions` describes each."""

    registry: Registry = default_registry
    key: bytes | None
    allow_pickle: bool
    progress: Progress
    device: object  # None for the CPU
    cancel: Flag | None
    limits: Limits = DEFAULT_LIMITS
    lazy: bool
    copy: bool
    into: object
    arrays: str | None
    select: object
    rename: Rename | None
    strict: bool
    cast: bool
    base: object
    source: SourceLike | None
    timeout: float
    controls: Controls = QUIET  # progress, cancel and timeout, as the download loop takes them

    def _settle(self, changed: Mapping[str, object]) -> None:
        if self.lazy and self.into is not None:
            raise UsageError("into= fills its target at once; leave out lazy=True")
        if "progress" in changed or "cancel" in changed or "timeout" in changed:
            given = self.progress or None, self.cancel, self.timeout
            is_quiet = given == (None, None, QUIET.timeout)
            self.__dict__["controls"] = QUIET if is_quiet else Controls(*given)
        if "device" in changed or "arrays" in changed:
            self.__dict__["device"] = _checked_device(self.device, self.arrays, self.registry)


def _checked_device(device: object, arrays: str | None, registry: Registry) -> object:
    if arrays is not None and arrays not in ("numpy", "torch"):
        try:
            backend_for(arrays, registry)
        except DecodeError as error:
            raise UsageError(f"arrays must be a kind that is known here: {error}") from error
        return device
    if device is None or str(device) == "cpu":
        return None
    if arrays == "numpy":
        raise UsageError('numpy arrays have no device; leave out device= or arrays="numpy"')
    torch = require("torch", "torch", "device=")
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise UsageError(
            f"device={printable(repr(device))} cannot be used: {show_error(error)}; "
            "for a device of another library, name that in arrays="
        ) from error


DEFAULT_ENCODE, DEFAULT_DECODE = EncodeConfig(), DecodeConfig()
