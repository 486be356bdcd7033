"""The serializer `"tensorpost"` for kombu and Celery.

kombu imports this module through an entry point while it is itself being imported, in every
program that has both packages. So this module imports neither kombu nor Celery at the top.
"""

from __future__ import annotations

import hashlib
import sys
from typing import TYPE_CHECKING, Any

import tensorpost as tp

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["configure"]

_ALSO_FOR_DECODE = ("registry", "key", "allow_pickle", "base")

# The options of encode and of decode, in one value so that no thread sees half of a change.
_options: tuple[dict[str, Any], dict[str, Any]] = {}, {}


def configure(*, limits: tp.Limits | None = None, **options: Unpack[tp.EncodeOptions]) -> None:
    """Set the serializer's options in this process, in place of any earlier ones.

    Call it where the Celery app is defined, so that clients and workers agree.

    Args:
        limits: The `Limits` that received messages must keep.
        **options: Those of `encode`. `provider` must be a `Store` that every side can reach:
            large arrays are left there and read from there. Reading removes nothing, as the
            broker may deliver a message again, so call the store's `expire` now and then.

    Raises:
        ValueError: An option is wrong.

    Example:
        `configure(provider=tp.Store("s3://bucket/tasks"), key=secret)`
    """
    global _options
    store = options.get("provider")
    if not isinstance(store, tp.Store | None) or options.get("receivers") is not None:
        raise ValueError(
            "a queued message may be read late, anywhere and more than once; "
            "pass provider=tensorpost.Store(url), and leave out receivers="
        )
    encoding: dict[str, Any] = {**options}
    decoding = {name: encoding[name] for name in _ALSO_FOR_DECODE if name in encoding}
    decoding |= {"source": store, "limits": limits}
    tp.decode(tp.encode(None, **encoding), **decoding)  # refuses a wrong option now
    _options = encoding, decoding


class _AsPlain(tp.Decomposer[Any]):
    """One of Celery's subclasses of dict or list. It arrives as a plain one, as it does in JSON."""

    subclasses = True

    def __init__(self, name: str, cls: type, plain: type) -> None:
        self.name, self._cls, self._plain = name, cls, plain

    def supported_type(self) -> type:
        return self._cls

    def decompose(self, value: Any) -> object:
        # `list(value)` would read the empty storage of a list that is filled as it is iterated.
        return dict(value) if self._plain is dict else list(iter(value))

    def recompose(self, data: object) -> object:
        if type(data) is not self._plain:
            raise TypeError(f"the data of a {self.name} must be a {self._plain.__name__}")
        return data


class _Named(tp.Provider):
    """Leaves a message's body in a store under a given name. With no store, it keeps nothing."""

    def __init__(self, ref: str, store: tp.Store | None) -> None:
        self._ref, self._store, self.was_offered = ref, store, False

    def new_ref(self) -> str:
        return self._ref

    def offer(self, ref: str, body: tp.Buffer, receivers: int | None) -> None:
        self.was_offered = True
        if self._store is not None:
            self._store.offer(ref, body, receivers)

    def withdraw(self, ref: str) -> None:
        """An equal message may be using the file, so it is left for `expire`."""


_prepared: tp.Registry | None = None


def _register_celery_types(options: dict[str, Any]) -> None:
    """Chains and chords put signatures in a task's message, and groups a lazy list of them."""
    global _prepared
    registry = options.get("registry") or tp.default_registry
    if registry is _prepared or "celery" not in sys.modules:
        return
    from celery.canvas import Signature
    from celery.utils.functional import regen

    registry.register(_AsPlain("celery.Signature", Signature, dict), replace=True)
    registry.register(_AsPlain("celery.regen", type(regen(iter(()))), list), replace=True)
    _prepared = registry


def _dumps(value: object) -> bytes:
    options, _ = _options
    _register_celery_types(options)
    if (store := options.get("provider")) is None:
        return tp.encode(value, **options)
    # Before 5.7, Celery's Redis backend counts a chord's parts by their bytes, so a task that is
    # delivered twice must give the same bytes twice. A trial run yields the digests of the arrays,
    # and their file is named after those.
    trial = _Named("0" * 32, None)
    message = tp.encode(value, **{**options, "provider": trial})
    if not trial.was_offered:
        return message
    named = _Named(hashlib.sha256(message).hexdigest()[:32], store)
    return tp.encode(value, **{**options, "provider": named})


def _loads(data: bytes) -> object:
    _, options = _options
    _register_celery_types(options)
    return tp.decode(data, **options)


# The entry point: the arguments of `kombu.serialization.register`, after the name.
_SERIALIZER = _dumps, _loads, "application/x-tensorpost", "binary"
