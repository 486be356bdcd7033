"""A torch module as a target: it takes whatever its `load_state_dict` takes.

Its dense tensors are filled in place, and those on the meta device get real memory first. The rest
is *deferred*: it comes as new values, which `load_state_dict` is given at the end. That call is
also made for a module with a *loader* of its own: a load hook, or an override of torch's methods.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from typing import Any

import torch

from tensorpost.arrays.matching import EXTRA_STATE, keys_in
from tensorpost.arrays.torch_backend import DTYPES
from tensorpost.engine.reading.meta import Successors, as_meta, is_plain_meta, on_meta
from tensorpost.errors import DecodeError, show_error
from tensorpost.registry.walk import Builder
from tensorpost.wire.outline import ArrayNode
from tensorpost.wire.paths import EXTRA, NODES, arrays, steps


class ModuleTarget:
    """A module, and the node of the message that it is paired with.

    `state` stands for it while arrays are matched. It has the message's keys, and `...` for values
    that are to come as they were sent. `missing` and `unexpected` are only the keys that this
    matching cannot see.
    """

    def __init__(self, module: Any, node: Any, successors: Successors) -> None:
        self.state: dict[Any, Any] = {}
        self.missing: list[str] = []
        self.defers = False
        self._module, self._successors, self._sent = module, successors, steps(node)
        self._loaders = {
            path for path, part in module.named_modules(remove_duplicate=False) if _loads(part)
        }
        self._metas: list[torch.Tensor] = []  # those that load_state_dict is to fill
        own = module.state_dict()
        self._metadata = getattr(own, "_metadata", None)
        self._keys = keys_in(self._sent, own)  # the message's key for each of the module's
        taken, supplied = self._ask_loaders(own)
        again, buffers = module.state_dict(), dict(module.named_buffers(remove_duplicate=False))
        for name, value in own.items():
            key = self._keys[name]
            if name in supplied:
                continue
            if self._is_deferred(name, value, again.get(name), name in buffers):
                self._defer(key, value)
            else:
                self.state[key] = successors.of(value) if is_plain_meta(value) else value
        for key in taken:
            self._keys[key] = key
            self._defer(key, torch.empty(0))
        extra = (key for key in self._sent if _is_extra(key) and key not in self.state)
        self.unexpected = [key for key in extra if not arrays(self._sent[key])]

    def _has_loader(self, name: Any) -> bool:
        """Whether a loader sees this key."""
        parts = str(name).split(".") if self._loaders else []
        return any(".".join(parts[:depth]) in self._loaders for depth in range(len(parts)))

    def _is_deferred(self, name: str, value: Any, again: Any, is_buffer: bool) -> bool:
        sent = self._sent.get(self._keys[name])
        if _is_extra(name) or torch.nn.parameter.is_lazy(value):
            return True
        if not isinstance(value, torch.Tensor):
            return self._has_loader(name)
        if value.layout is not torch.strided or value.is_quantized:
            return True
        if type(value) is torch.Tensor and value.untyped_storage() is not again.untyped_storage():
            return True  # `state_dict` makes it anew each time
        resizes = type(sent) is ArrayNode and sent.shape != value.shape
        return resizes and is_buffer and self._has_loader(name)

    def _defer(self, key: str, value: Any) -> None:
        if key not in self._sent:
            self.missing.append(key)
            return
        sent, self.defers, self.state[key] = self._sent[key], True, ...
        if _is_extra(key) or not isinstance(value, torch.Tensor):
            return
        if type(sent) is ArrayNode and sent.spec.dtype in DTYPES:
            # A tensor of ours, so that its dtype is checked or cast as any other's is.
            is_fixed = torch.nn.parameter.is_lazy(value) or sent.shape == value.shape
            dtype = value.dtype if is_fixed else DTYPES[sent.spec.dtype]
            self.state[key] = torch.empty(sent.shape, dtype=dtype, device="cpu")
        if value.is_meta:
            self._metas.append(value)

    def _ask_loaders(self, own: dict[str, Any]) -> tuple[list[str], set[str]]:
        """The foreign keys that the loaders take, and the absent ones that they do without.

        Only they know, so `load_state_dict` is tried with meta tensors, which writes nothing.
        """
        known = set(self._keys.values())
        absent = [name for name, key in self._keys.items() if key not in self._sent]
        foreign = [key for key in self._sent if type(key) is str and key not in known]
        absent, foreign = (
            [key for key in keys if self._has_loader(key) and not _is_extra(key)]
            for keys in (absent, foreign)
        )
        if not (absent or foreign):
            return [], set()
        with contextlib.suppress(Exception), on_meta(self._module):
            present = (name for name, key in self._keys.items() if key in self._sent)
            trial = {name: as_meta(own[name]) for name in present if not _is_extra(name)}
            trial |= {key: _placeholder(self._sent[key]) for key in foreign}
            metadata = _metadata_of(self._sent)
            outcome = self._module.load_state_dict(_state_dict(trial, metadata), strict=False)
            lacked, refused = set(outcome.missing_keys), set(outcome.unexpected_keys)
            self._metadata = metadata
            supplied = {n for n in absent if n not in lacked and not is_plain_meta(own[n])}
            return [key for key in foreign if key not in refused], supplied
        return [], set()

    def finish(self, builder: Builder, filled: set[int]) -> None:
        """Put the successors whose ids are in `filled` in place, and load what was deferred."""
        for meta in self._metas:
            if is_plain_meta(meta):
                filled.add(id(self._successors.of(meta)))
            elif torch.nn.parameter.is_lazy(meta):
                self._successors.move_lazy(meta)
        was_meta = self._successors.install(self._module, filled)
        if self.defers or self._loaders:
            given = {n: k for n, k in self._keys.items() if k in self._sent and k in self.state}
            state = {
                name: builder.build(self._sent[key]) if self.state[key] is ... else self.state[key]
                for name, key in given.items()
            }
            try:
                self._module.load_state_dict(_state_dict(state, self._metadata), strict=False)
            except Exception as error:
                raise DecodeError(f"load_state_dict failed: {show_error(error)}") from error
        if was_meta:
            self._successors.compute_buffers(self._module)


def _is_extra(key: Any) -> bool:
    return type(key) is str and key.rpartition(".")[2] == EXTRA_STATE


def _loads(part: Any) -> bool:
    """Whether it has a loader. Most of torch's only do bookkeeping, and do not count."""
    hooks = [*part._load_state_dict_pre_hooks.values(), *part._load_state_dict_post_hooks.values()]
    for function in (type(part)._load_from_state_dict, type(part).load_state_dict, *hooks):
        home = str(getattr(getattr(function, "hook", function), "__module__", ""))
        if not home.startswith("torch.") or home.startswith(("torch.ao.", "torch.nn.utils.")):
            return True
    return False


def _placeholder(node: Any) -> Any:
    if type(node) is ArrayNode:
        return torch.empty(node.shape, dtype=DTYPES[node.spec.dtype], device="meta")
    return None if type(node) in NODES else node


def _metadata_of(sent: dict[Any, Any]) -> Any:
    """The versions of the sender's modules, by which loaders tell old keys."""
    metadata = Builder({}).build(steps(sent.get(EXTRA)).get("_metadata"))
    for settings in (metadata or {}).values():
        settings.pop("assign_to_params_buffers", None)  # it would replace the module's tensors
    return metadata


def _state_dict(values: dict[str, Any], metadata: Any) -> Any:
    state: Any = OrderedDict(values)
    state._metadata = metadata
    return state
