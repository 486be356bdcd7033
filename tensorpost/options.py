"""The options of `encode` and `decode`: each one's type, default and check, once.

A call takes `**options: Unpack[EncodeOptions]`, so that editors and type checkers see them, and
hands them to `encode_options` or `decode_options`, which check them and add the defaults. The
options come in groups because some calls set a few themselves: `send` is its own provider.

The annotations of this file are evaluated, since the defaults and checks are in them.
"""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple, Protocol, TypedDict, TypeVar, cast

import numpy as np

from tensorpost.errors import UsageError, check_count, check_seconds, printable, show_type

if sys.version_info >= (3, 11):
    from typing import Unpack
else:  # pragma: no cover
    from typing_extensions import Unpack

__all__ = ["Unpack"]

Function = TypeVar("Function", bound=Callable[..., Any])
Check = Callable[[str, Any], None]

DEFAULT_TIMEOUT = 30.0
MAX_CHUNK_SIZE = 1 << 30
_MIN_KEY_SIZE = 16


class Flag(Protocol):
    """What `cancel=` takes: a `threading.Event`, or anything like one."""

    def is_set(self) -> bool: ...


Progress = Callable[[int, int], object] | bool | None


# The classes themselves are in later layers, so the options know them by their shapes.
class _ProviderLike(Protocol):
    def offer(self, ref: str, body: Any, receivers: int | None) -> None: ...
    def release(self, message: Any) -> None: ...


class _SourceLike(Protocol):
    def open(self, ref: str, start: int, stop: int) -> Any: ...


class _RegistryLike(Protocol):
    def register(self, target: Any, /) -> Any: ...
    def copy(self) -> Any: ...


class _LimitsLike(Protocol):
    @property
    def max_tree_bytes(self) -> int: ...


class _Option(NamedTuple):
    default: Any = None
    check: Check | None = None


def _count(least: int, most: int | None = None) -> Check:
    return lambda name, value: check_count(name, value, least, most)


def _must(holds: Callable[[Any], object], wanted: str, advice: str = "") -> Check:
    def check(name: str, value: Any) -> None:
        if not holds(value):
            plain = isinstance(value, (str, int, float))
            found = printable(repr(value), 60) if plain else f"a {show_type(type(value))}"
            raise UsageError(f"{name} must be {wanted}, not {found}{advice and '; ' + advice}")

    return check


def _has(*names: str) -> Callable[[Any], bool]:
    return lambda value: not isinstance(value, type) and all(hasattr(value, n) for n in names)


def _is_float(dtype: Any) -> bool:
    name = str(dtype).removeprefix("torch.")
    with contextlib.suppress(TypeError, ValueError):
        name = np.dtype(dtype).name
    return name.startswith(("float", "bfloat"))


def check_key(name: str, key: object) -> None:
    """The key is never shown, even if it is wrong."""
    if not isinstance(key, bytes) or len(key) < _MIN_KEY_SIZE:
        raise UsageError(
            f"{name} must be at least {_MIN_KEY_SIZE} secret bytes, such as secrets.token_bytes(32)"
        )


_PROVIDER = _must(
    _has("offer", "release"),
    "a Provider",
    "use serve(), connect(url), Store(url) or MemoryProvider()",
)
_PROGRESS = _must(
    lambda v: v in (True, False) or callable(v), "True or a function of (done, total)"
)
_LIMITS = _must(_has("max_tree_bytes"), "a Limits, such as Limits(max_bytes=10**9)")
_ARRAYS = _must(lambda v: type(v) is str, '"numpy" or "torch", or the name of another backend')
_RENAME = _must(lambda v: callable(v) or isinstance(v, Mapping), "a function or a mapping of keys")
_SWITCH = _must(lambda v: isinstance(v, (int, np.bool_)), "True or False")
_FLOATS = _must(_is_float, "one of floats, such as torch.bfloat16")
_SOURCE = _must(
    lambda v: isinstance(v, (str, os.PathLike)) or _has("open")(v), "a Source, a URL or a folder"
)
_BITS = _must(lambda v: type(v) is int and v in (4, 8), "8 or 4")


class TrustOptions(TypedDict, total=False):
    """The options on which a sender and its receivers must agree."""

    registry: Annotated[
        _RegistryLike | None, _Option(None, _must(_has("register", "copy"), "a Registry"))
    ]
    """The `Registry` of the types that may travel. By default, the global one."""

    key: Annotated[bytes | None, _Option(None, check_key)]
    """A shared secret of at least 16 bytes, with which the message is signed and checked."""

    allow_pickle: Annotated[bool, _Option(False)]
    """Use pickle for what is not registered. A pickle can run code on the receiver."""


class _ProviderOptions(TypedDict, total=False):
    provider: Annotated[_ProviderLike | None, _Option(None, _PROVIDER)]
    """The `Provider` with which large arrays are left. Without one, the message holds them."""

    receivers: Annotated[int | None, _Option(None, _count(1))]
    """End the references once this many receivers are done."""


class _BodyOptions(TypedDict, total=False):
    inline_limit: Annotated[int, _Option(64 << 10, _count(0))]
    """With a provider, the smallest arrays stay in the message, up to this many bytes in all."""

    chunk_size: Annotated[int | None, _Option(None, _count(1, MAX_CHUNK_SIZE))]
    """The bytes under one digest, and so the least that a receiver downloads. Usually 2 MiB."""

    snapshot: Annotated[bool, _Option(False)]
    """Copy the arrays, so that they may change as soon as the call returns."""

    base: Annotated[Any, _Option()]
    """An earlier version that the receiver has too. Only the differences from it are sent."""

    compress: Annotated[bool, _Option(False)]
    """Compress the arrays, without loss."""


class _ValueOptions(TypedDict, total=False):
    shared: Annotated[bool, _Option(False, _SWITCH)]
    """Keep all sharing and cycles, as pickle does."""

    dtype: Annotated[Any, _Option(None, _FLOATS)]
    """Cast arrays of floats to this torch or numpy dtype on the way out, a chunk at a time."""

    split: Annotated[int | None, _Option(None, _count(1, 1024))]
    """Cut arrays into tiles at the n-ths of their first two axes, for sharded receivers."""

    quantize: Annotated[int | None, _Option(None, _BITS)]
    """Store floats in 8 or 4 bits each. This is lossy: each may be off by 1/254, or 1/14, of the
    largest magnitude among its 64 neighbours. Integers and non-finite values stay exact.
    """


class SendOptions(_BodyOptions, TrustOptions, _ValueOptions, total=False):
    """The options of `encode`, for a call that is its own provider."""


class EncodeOptions(_ProviderOptions, SendOptions, total=False):
    """The keyword arguments of `encode`, and of every call that encodes."""


class _SourceOptions(TypedDict, total=False):
    source: Annotated[_SourceLike | str | os.PathLike[str] | None, _Option(None, _SOURCE)]
    """Where referenced arrays are: a server's URL, a folder, an fsspec URL or a `Source`."""


class _PlacementOptions(TypedDict, total=False):
    into: Annotated[Any, _Option()]
    """A module or a value whose arrays are filled in place. Where it has `...`, new ones come."""

    lazy: Annotated[bool, _Option(False)]
    """Download nothing yet, and give a `Lazy` for each array."""

    arrays: Annotated[str | None, _Option(None, _ARRAYS)]
    """Convert every array on arrival: `"numpy"`, `"torch"`, `"jax"` or your backend's name."""

    device: Annotated[Any, _Option()]
    """The device of new tensors. By default, the CPU."""

    base: Annotated[Any, _Option()]
    """The version from which a delta was made. It may also be `into`."""

    progress: Annotated[Progress, _Option(None, _PROGRESS)]
    """True for a bar, or a function that is called with the bytes done and their total."""

    cancel: Annotated[Flag | None, _Option(None, _must(_has("is_set"), "a threading.Event"))]
    """A `threading.Event` that stops the transfer when it is set."""


class _TimeoutOptions(TypedDict, total=False):
    timeout: Annotated[float, _Option(DEFAULT_TIMEOUT, check_seconds)]
    """Give up after this many seconds in which no data came."""


class _LimitOptions(TypedDict, total=False):
    limits: Annotated[_LimitsLike | None, _Option(None, _LIMITS)]
    """The `Limits` that the message must keep."""


class _MatchOptions(TypedDict, total=False):
    copy: Annotated[bool, _Option(True, _SWITCH)]
    """False gives verified views of the message, its frames or a local file, not new arrays."""

    select: Annotated[Any, _Option()]
    """A key, a path of keys as a tuple or with dots, or the start of a state dict's keys, such as
    `"model.layers.0"`. Only that part is read and returned.
    """

    rename: Annotated[Callable[[Any], Any] | Mapping[Any, Any] | None, _Option(None, _RENAME)]
    """A function or a mapping that renames the message's string keys, after `select`."""

    strict: Annotated[bool, _Option(True, _SWITCH)]
    """False fills what `into` and the message both have, and gives a `MismatchWarning`."""

    cast: Annotated[bool, _Option(False, _SWITCH)]
    """Convert each array to the dtype that `into` has for it."""


class ReceiveOptions(_PlacementOptions, _LimitOptions, TrustOptions, _MatchOptions, total=False):
    """The options of `decode`, for a call that is its own source and has its own timeout."""


class DecodeOptions(
    _SourceOptions, _PlacementOptions, _TimeoutOptions, ReceiveOptions, total=False
):
    """The keyword arguments of `decode`, and of every call that decodes."""


def _table(group: Any) -> dict[str, _Option]:
    return {name: kind.__metadata__[0] for name, kind in group.__annotations__.items()}


_ENCODE, _DECODE = _table(EncodeOptions), _table(DecodeOptions)
ENCODE_DEFAULTS = cast(EncodeOptions, {name: option.default for name, option in _ENCODE.items()})
DECODE_DEFAULTS = cast(DecodeOptions, {name: option.default for name, option in _DECODE.items()})


class UnknownOptionError(UsageError, TypeError):
    """A keyword argument that the call does not have."""


_INSTEAD = {  # for what torch.load and from_pretrained take
    ("decode", "dtype"): "pass into= with arrays of that dtype, and cast=True",
    ("decode", "map_location"): "pass device=",
    ("decode", "weights_only"): "leave it out: nothing is unpickled without allow_pickle=True",
}


def _check(given: Mapping[str, Any], table: dict[str, _Option], verb: str) -> None:
    for name, value in given.items():
        option = table.get(name)
        if option is None:
            import difflib

            close = difflib.get_close_matches(name, table, 1)
            advice = f"did you mean {close[0]}=?" if close else f"it has {', '.join(table)}"
            if name in _ENCODE or name in _DECODE:
                advice = f"only the {'sender' if name in _ENCODE else 'receiver'} passes it"
            advice = _INSTEAD.get((verb, name), advice)
            raise UnknownOptionError(f"{verb} has no option {printable(name, 60)}=; {advice}")
        if option.check is not None and value is not option.default:
            option.check(name, value)


def encode_options(given: Mapping[str, Any]) -> EncodeOptions:
    """Every option of `encode`: those that were given, checked, and the others' defaults."""
    if not given:
        return ENCODE_DEFAULTS
    _check(given, _ENCODE, "encode")
    return cast(EncodeOptions, {**ENCODE_DEFAULTS, **given})


def decode_options(given: Mapping[str, Any]) -> DecodeOptions:
    """Every option of `decode`: those that were given, checked, and the others' defaults."""
    if not given:
        return DECODE_DEFAULTS
    _check(given, _DECODE, "decode")
    return cast(DecodeOptions, {**DECODE_DEFAULTS, **given})


def lists_options(group: Any) -> Callable[[Function], Function]:
    """Make `help` and `inspect.signature` spell out a function's `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        named += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default)
            for name, option in _table(group).items()
        ]
        function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
        return function

    return decorate
