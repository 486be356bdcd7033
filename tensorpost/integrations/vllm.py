"""A weight transfer backend for vLLM that follows a topic. See docs/vllm.md.

Each worker keeps one verified copy of the weights on the CPU, which a thread brings to the next
version while the engine serves. An update then only hands that copy to the model's `load_weights`.
vLLM may have fused or repacked its parameters, so nothing is ever patched in the model itself.
"""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import tensorpost as tp

try:
    import torch
    from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
    from vllm.distributed.weight_transfer.base import (
        WeightTransferInitInfo,
        WeightTransferUpdateInfo,
    )
except ImportError as error:
    raise ImportError('this module needs vLLM 0.32 or later: pip install "vllm>=0.32"') from error

__all__ = ["TopicEngine", "WorkerExtension", "register"]

_BACKEND = "tensorpost"
_LAYER = re.compile(r"(?:[^.]*\.)*?\d+\.")  # the start of a name, up to its first number
_PAUSE_AFTER_FAULT = 1.0
_ENTRANCES = ("forward", "compute_logits")  # a CUDA graph skips the first, but never the second

_log = logging.getLogger("tensorpost")


@dataclass
class InitInfo(WeightTransferInitInfo):  # type: ignore[misc]
    """What `init_weight_transfer_engine` takes. All of it can be written as JSON."""

    place: str = field(repr=False)
    topic: str
    token: str | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)  # in hexadecimal
    storage_options: dict[str, object] | None = field(default=None, repr=False)
    select: str | None = None
    timeout: float = 600
    only_changed: bool = False


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):  # type: ignore[misc]
    """What `update_weights` takes. Without a version, the newest is loaded."""

    version: int | None = None


class TopicEngine(WeightTransferEngine):  # type: ignore[misc]
    """Loads the versions of a topic into a worker's model. Its backend's name is "tensorpost"."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    version: int | None
    """The version that the model holds. It is None before the first update, and while a failed one
    keeps the model from serving."""

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        self.version, self._only_changed = None, False
        self._staging: _Staging | None = None
        self._shapes: dict[str, torch.Size] | None = None  # of the weights that were loaded last
        self._entrances: dict[str, object] = {}  # what the model had before it was stopped

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """Start to follow the topic. It need not have a version yet."""
        if type(init_info.only_changed) is not bool:
            raise tp.UsageError("only_changed must be true or false")
        self.shutdown()
        self._only_changed, self._shapes = init_info.only_changed, None
        self._staging = _Staging(init_info)

    def start_weight_update(self) -> None:
        """Do nothing, so that the model stays whole until a version has been verified."""

    def finish_weight_update(self) -> None:
        """Do nothing, since `receive_weights` has completed the update."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        """Load a version. If that fails and the model may be mixed, it refuses to run."""
        if self._staging is None:
            raise tp.UsageError("no topic is followed; call init_weight_transfer_engine first")
        config = self.parallel_config
        is_alone = config.world_size * config.data_parallel_size == 1
        if update_info.version is None and not is_alone:
            raise tp.UsageError(
                "the workers could each find another newest version; pass one to update_weights, "
                'as in {"version": 8}'
            )
        with self._staging.lock:
            try:
                version, weights = self._staging.reach(update_info.version)
                self._check(weights)
            except BaseException:
                if not is_alone:  # the other workers may have loaded it
                    self._stop_serving()
                raise
            if self._only_changed and self.version is not None and self._shapes is not None:
                layers = {_layer_of(name) for name in self._staging.changed}
                wanted = {name: w for name, w in weights.items() if _layer_of(name) in layers}
            else:
                wanted = dict(weights)
            self._serve()  # vLLM may inspect these methods while it loads
            try:
                if wanted:
                    self._load(wanted, len(wanted) == len(weights))
            except BaseException:
                self._stop_serving()
                raise
            self.version, self._shapes = version, {name: w.shape for name, w in weights.items()}
            self._staging.loaded(is_pinned=update_info.version is not None)
        _log.info("the model holds version %d of %r", version, self._staging.topic)

    def shutdown(self) -> None:
        """Stop following the topic, and free the copy of the weights."""
        if self._staging is not None:
            self._staging.close()
        self._staging = None

    def _check(self, weights: Mapping[str, torch.Tensor]) -> None:
        """A fused parameter that gets only some of its parts would be left with garbage."""
        for name, shape in (self._shapes or {}).items():
            if name not in weights or weights[name].shape != shape:
                raise tp.DecodeError(
                    f"the version lacks {name!r} of the shape {list(shape)}, which the one before "
                    "had; publish all of the model's weights each time"
                )

    def _load(self, weights: dict[str, torch.Tensor], is_whole: bool) -> None:
        from vllm.model_executor.model_loader import reload

        parameters = list(self.model.named_parameters(remove_duplicate=False))
        reload.initialize_layerwise_reload(self.model)
        try:
            loaded = self.model.load_weights(iter(weights.items()))
        finally:  # it puts the parameters back, so that a later update finds the model as usual
            reload.finalize_layerwise_reload(self.model, self.model_config)
        # Scales, and all parameters of a quantized model, need not come from a checkpoint.
        if is_whole and loaded is not None and self.model_config.quantization is None:
            filled = {id(parameter) for name, parameter in parameters if name in loaded}
            for name, parameter in parameters:
                if parameter.ndim > 1 and id(parameter) not in filled:
                    raise tp.DecodeError(
                        f"the version has no weights for {name!r}; publish the whole state dict, "
                        "under the names that the model's checkpoint has"
                    )

    def _stop_serving(self) -> None:
        def refuse(*_: object, **__: object) -> NoReturn:
            raise RuntimeError(
                "an update of the weights has failed, so the model may be a mix of versions; "
                "update it again before it serves"
            )

        self.version = None
        for name in _ENTRANCES:
            self._entrances.setdefault(name, vars(self.model).get(name))
            setattr(self.model, name, refuse)

    def _serve(self) -> None:
        while self._entrances:
            name, own = self._entrances.popitem()
            if own is None:
                delattr(self.model, name)
            else:
                setattr(self.model, name, own)


class _Staging:
    """The verified copy of the weights, and the thread that keeps it ahead of the model."""

    def __init__(self, info: InitInfo) -> None:
        try:
            key = None if info.key is None else bytes.fromhex(info.key)
        except (TypeError, ValueError):
            raise tp.UsageError("key must be hexadecimal text, as bytes.hex() gives it") from None
        options = info.storage_options
        self._subscriber = tp.Subscriber(
            info.place if options is None else tp.Store(info.place, storage_options=options),
            info.topic,
            token=info.token,
            timeout=info.timeout,
            key=key,
            select=info.select,
            arrays="torch",
        )
        self.topic, self.lock = info.topic, threading.Lock()
        self.changed: set[str] = set()  # since the last version that the model loaded
        self._may_advance, self._is_closed = threading.Event(), threading.Event()
        self._may_advance.set()
        # A caller who names versions may ask for any that is ahead, and going back costs a full
        # copy. So the thread then takes only one version after each update.
        self._is_pinned = True
        self._thread = threading.Thread(target=self._follow, name="tensorpost-vllm", daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        while self._may_advance.wait() and not self._is_closed.is_set():
            try:
                self._subscriber.wait(cancel=self._is_closed)
                with self.lock:
                    if self._has_newer():  # or an update has taken it meanwhile
                        self._pull(None)
                        if self._is_pinned:
                            self._may_advance.clear()
            except (tp.TransferTimeoutError, tp.TransferCancelledError):
                continue
            except tp.TensorpostError as error:  # an update meets it again, and raises it
                _log.warning("the next version of %r is not ready: %s", self.topic, error)
                self._is_closed.wait(_PAUSE_AFTER_FAULT)

    def _has_newer(self) -> bool:
        try:
            self._subscriber.wait(timeout=0)
        except tp.TransferTimeoutError:
            return False
        return True

    def _pull(self, version: int | None) -> None:
        subscriber = self._subscriber
        subscriber.pull(into=subscriber.value, version=version, cancel=self._is_closed)
        self.changed.update(subscriber.changed)

    def reach(self, version: int | None) -> tuple[int, Mapping[str, torch.Tensor]]:
        """Return a version and its weights. Only one that is not staged yet is downloaded."""
        staged = self._subscriber.version
        if staged is None or version not in (None, staged) or self._has_newer():
            self._pull(version)
        weights = self._subscriber.value
        values = list(weights.values()) if isinstance(weights, Mapping) else []
        if not values or not all(map(torch.is_tensor, values)):
            raise tp.DecodeError(
                "the version is not a state dict of tensors; publish the model alone, or pass the "
                'key under which it lies as "select" to init_weight_transfer_engine'
            )
        assert self._subscriber.version is not None
        return self._subscriber.version, weights

    def loaded(self, is_pinned: bool) -> None:
        self.changed, self._is_pinned = set(), is_pinned
        self._may_advance.set()

    def close(self) -> None:
        self._is_closed.set()
        with self.lock:  # so that the thread cannot clear it afterwards
            self._may_advance.set()
        self._thread.join()


class WorkerExtension:
    """Name it as vLLM's `worker_extension_cls`, to ask each worker which version it holds.

    Example:
        `llm.collective_rpc("tensorpost_version")`
    """

    def tensorpost_version(self) -> int | None:
        """Return `TopicEngine.version` of this worker."""
        engine = getattr(self, "weight_transfer_engine", None)
        return engine.version if isinstance(engine, TopicEngine) else None


def register() -> None:
    """Add the backend to vLLM, which calls this in each process through the entry point."""
    try:
        WeightTransferEngineFactory.register_engine(_BACKEND, TopicEngine)
    except ValueError:
        _log.debug("vLLM already has the backend %r", _BACKEND)


def _layer_of(name: str) -> str:
    """vLLM fuses weights only within a layer. All names without a number count as one layer."""
    found = _LAYER.match(name)
    return found[0] if found else ""
