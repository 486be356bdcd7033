"""A torch module as a target: it ends as its `load_state_dict` would leave it.

A dense tensor is filled in place if torch would simply copy to it. All else is *handed over*:
it comes as a new value, and the module's real `load_state_dict` is called with it at the end. If
nothing is handed over and the module has no hooks of its own, that call is left out.

We differ from torch only where it loses data in silence. Unequal values for tensors that share
memory are refused, and so is another dtype without `cast=True`. Meta tensors are given memory.
"""

from __future__ import annotations

import contextlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from tensorpost.arrays.matching import EXTRA_STATE, keys_in
from tensorpost.arrays.shards import as_shard
from tensorpost.arrays.torch_backend import DTYPES, TensorLeaf
from tensorpost.engine.options import DecodeConfig
from tensorpost.engine.pairing import Trail, path_of
from tensorpost.engine.reading.editing import METADATA, moved_metadata
from tensorpost.engine.reading.targets.loaders import Loaders, is_offloaded
from tensorpost.engine.reading.targets.meta import Successors, is_plain_meta, place_of
from tensorpost.engine.reading.targets.mismatches import Mismatches, dtype_advice
from tensorpost.engine.reading.targets.overlaps import find_overlaps
from tensorpost.engine.reading.targets.snapshots import Snapshot, unequal_overlap
from tensorpost.engine.reading.targets.stranded import Stranded
from tensorpost.errors import DecodeError, Path, show_error, show_path, warn
from tensorpost.registry.walk import Builder
from tensorpost.wire.nodes import ArrayNode, Node
from tensorpost.wire.paths import EXTRA, array_nodes, steps, unwrapped

Compare = Callable[[ArrayNode, ArrayNode], bool | None]

_COUNTER = "num_batches_tracked"


class _StateDict(OrderedDict[str, object]):
    _metadata: Mapping[Node, Mapping[str, object]]


class ModuleTarget:
    """A module, and the node of the message that it is paired with.

    A *name* is a key of the module's state dict, and a *key* is one of the message.

    Attributes:
        state: What stands for the module while arrays are matched, by key: its own tensor, a new
            one that is to be handed over, or `...` for a value that is to come as it was sent.
        mismatches: Those that the matching of `state` cannot see.
        is_restored: Set if loading failed, and the module was put back as it had been.
    """

    def __init__(
        self,
        module: nn.Module,
        node: Node,
        trail: Trail,
        config: DecodeConfig,
        successors: Successors,
        compare: Compare,
    ) -> None:
        self.state: dict[str, object] = {}
        self.mismatches = Mismatches()
        self.is_restored = False
        self._module, self._trail, self._config, self._successors = (
            module,
            trail,
            config,
            successors,
        )
        self._sent, self._loaders = steps(node), Loaders(module)
        self._own: dict[str, Any] = module.state_dict()
        self._keys = keys_in(self._sent, self._own)  # by name
        self._handed: set[str] = set()
        self._staged: dict[Hashable, Tensor] = {}
        self._shared: list[list[str]] = []  # handed names whose tensors overlap
        self._counters: list[str] = []  # absent ones that torch does without
        self._is_doubtful = False  # whether only the module can tell if the message fits
        self._stranded = Stranded(module, successors.device)
        if self._stranded.has_meta and self._refuse_meta():
            self.state = {key: ... for key in self._sent if type(key) is str}
            return
        absent = [name for name in self._own if not self._is_sent(name)]
        if absent:
            self._settle_absent(absent)
        self._settle_foreign()
        self._choose_handed(compare)
        for name, key in self._keys.items():
            if name in self._handed:
                self.state.setdefault(key, self._stand_in(name, key))
            elif key not in self.state:
                own = self._own[name]
                self.state[key] = successors.of(own) if is_plain_meta(own) else own

    @property
    def hands_over(self) -> bool:
        return bool(self._handed)

    def staged(self) -> list[Tensor]:
        """Return the new tensors in `state`."""
        return list(self._staged.values())

    def _path(self, key: str) -> Path:
        return path_of((self._trail, key))

    def _array(self, key: str) -> ArrayNode | None:
        node = unwrapped(self._sent[key])
        return node if type(node) is ArrayNode and node.spec.is_array else None

    def _is_sent(self, name: str) -> bool:
        key = self._keys[name]
        if key not in self._sent:
            return False
        takes_anything = not isinstance(self._own[name], Tensor) or self._loaders.are_given(name)
        return self._sent[key] is not None or takes_anything or _is_extra(name)

    def _refuse_meta(self) -> bool:
        where, problems = show_path(path_of(self._trail)), self.mismatches.problems
        parts = self._loaders.parts.values()
        if any(is_offloaded(part) and any(p.is_meta for p in part.parameters()) for part in parts):
            problems.append(
                f"{where}: the model is offloaded: its hooks hold its real weights, and would go "
                "on using them; load into the model before it is offloaded or hooked"
            )
        # A loader may yet give these a value, so with one they are looked for only afterwards.
        elif (
            (left := self._stranded.compute()) and self._config.strict and not self._loaders.has_any
        ):
            problems.append(f"{where}: {self._stranded.advice(left)}")
        return bool(problems)

    def _settle_absent(self, absent: list[str]) -> None:
        """A file may leave out the second name of a tied weight, and an old one a counter."""
        is_absent = set(absent)
        present = ((n, t) for n, t in self._own.items() if n not in is_absent and _is_dense(t))
        twins = {place_of(tensor): self._keys[name] for name, tensor in present if tensor.numel()}
        for name in absent:
            key, own = self._keys.pop(name), self._own[name]
            if _is_dense(own) and place_of(own) in twins:
                self._keys[name] = twins[place_of(own)]
            elif self._is_optional_counter(name):
                self._counters.append(name)
            elif self._loaders.may_excuse(name):
                self._is_doubtful = True
            else:
                self.mismatches.missing.append(self._path(key))

    def _is_optional_counter(self, name: str) -> bool:
        """BatchNorm had no counter before its version 2, and a plain dict has no versions."""
        path, _, last = name.rpartition(".")
        is_norm = isinstance(self._loaders.parts.get(path), nn.modules.batchnorm._NormBase)
        if last != _COUNTER or not is_norm:
            return False
        settings = steps(steps(self._sent.get(EXTRA)).get(METADATA))
        version = steps(settings.get(self._keys_prefix(path))).get("version")
        return type(version) is not int or version < 2

    def _keys_prefix(self, path: str) -> str:
        beside = self._keys.get(f"{path}.running_mean".lstrip("."))
        return path if beside is None else beside.rpartition(".")[0]

    def _settle_foreign(self) -> None:
        """Decide what happens to the keys of the message that the module lacks."""
        known = set(self._keys.values())
        for key in [key for key in self._sent if type(key) is str and key not in known]:
            name, has_arrays = _name_in(self._module, key), bool(array_nodes(self._sent[key]))
            if self._loaders.are_given(name) or (self._loaders.may_excuse(name) and has_arrays):
                self._keys[name], self._is_doubtful = key, True
            elif _is_extra(key) and not has_arrays:
                self.mismatches.unexpected.append(self._path(key))

    def _choose_handed(self, compare: Compare) -> None:
        """Find the names that must not be filled in place."""
        groups: dict[int, list[str]] = {}  # of the dense tensors, by their storage
        for name, key in self._keys.items():
            own, sent = self._own.get(name), self._array(key)
            if _is_dense(own):
                groups.setdefault(own.untyped_storage()._cdata, []).append(name)
            if sent is not None and isinstance(own, Tensor) and self._loaders.are_given(name):
                self._is_doubtful |= (
                    not self._config.cast and DTYPES.get(sent.spec.dtype) != own.dtype
                )
            if not self._is_plain_copy(name, own, sent):
                self._handed.add(name)
        # If the module may yet refuse the message, nothing is written before it has been asked.
        if self._is_doubtful:
            self._handed.update(self._keys)
        for names in groups.values():
            if len(names) > 1 and self._must_hand_together(names, compare):
                self._handed.update(names)
                self._shared.append(names)

    def _is_plain_copy(self, name: str, own: object, sent: ArrayNode | None) -> bool:
        if sent is None or not isinstance(own, Tensor) or _is_extra(name):
            return False
        if not _is_dense(own) and (nn.parameter.is_lazy(own) or not _is_distributed(own)):
            return False
        if self._loaders.run_before(name) or own.is_conj() or own.is_neg():
            return False
        if sent.shape == own.shape:
            return True
        # torch takes one element for a tensor with no axes, and extra state may resize tensors.
        is_scalar = sent.shape == (1,) and not own.shape
        return not (is_scalar or any(map(_is_extra, self._own)))

    def _must_hand_together(self, names: list[str], compare: Compare) -> bool:
        """torch writes tensors that share memory in turn, so their order may matter."""
        if not self._handed.isdisjoint(names):
            return True
        firsts: dict[Hashable, str] = {}
        for name in names:
            first = firsts.setdefault(place_of(self._own[name]), name)
            ours, theirs = self._array(self._keys[first]), self._array(self._keys[name])
            if ours and theirs and ours.key != theirs.key and compare(ours, theirs) is None:
                return True  # they can be compared only once they are here
        tensors = [self._own[name] for name in firsts.values()]
        real = [self._successors.of(t) if t.is_meta else t for t in tensors if t.numel()]
        leaves = [(position, TensorLeaf(tensor)) for position, tensor in enumerate(real)]
        return len(real) > 1 and any(one != other for one, other in find_overlaps(leaves))

    def _stand_in(self, name: str, key: str) -> object:
        """Return a new tensor for an array that is handed over, whatever `arrays=` says."""
        own, sent = self._own.get(name), self._array(key)
        if sent is None or _is_extra(name) or sent.spec.dtype not in DTYPES:
            return ...
        if isinstance(own, Tensor) and _is_distributed(own) and sent.shape == own.shape:
            return own if own.is_meta else self._staged.setdefault(name, torch.empty_like(own))
        if type(self._sent[key]) is not ArrayNode:  # such as a subclass, whose class may matter
            return ...
        # A loader gets the dtype that was sent. For any other, it is checked or cast as usual.
        dtype = DTYPES[str(sent.spec.dtype)]
        if isinstance(own, Tensor) and not (self._loaders.are_given(name) or own.is_quantized):
            dtype = own.dtype
        if (sent.key, dtype) not in self._staged:
            strides = (
                sent.spec.strides() if sent.box == sent.spec.box and not sent.is_shard else None
            )
            with torch.inference_mode(False):
                tensor = torch.empty(sent.shape, dtype=dtype, device=self._successors.device)
                self._staged[sent.key, dtype] = (
                    tensor if strides is None else tensor.as_strided(sent.shape, strides).detach()
                )
        return self._staged[sent.key, dtype]

    def finish(self, builder: Builder, filled: set[int], is_alone: bool) -> None:
        """Complete the module, once the arrays are read. `filled` has the ids of those arrays."""
        if self._stranded.has_meta:
            for counter in filter(is_plain_meta, map(self._own.get, self._counters)):
                filled.add(id(self._successors.of(counter).zero_()))
            self._successors.install(self._module, filled)
            self._stranded.install()
        if self._handed or self._loaders.has_any:
            self._load(self._state_dict(builder), is_alone)
        if self._stranded.has_meta:
            self._successors.install(self._module, filled)  # for the other names of tied tensors
            if left := self._stranded.remaining(with_state=self._config.strict):
                if self._config.strict:
                    raise DecodeError(self._stranded.advice(left))
                warn(UserWarning(self._stranded.advice(left)))

    def _state_dict(self, builder: Builder) -> Mapping[str, object]:
        state = _StateDict()
        names: dict[object, list[str]] = {key: [] for key in self._sent}  # in the message's order
        for name, key in self._keys.items():
            names[key].append(name)
        for name in chain(*names.values()):
            key = self._keys[name]
            value = self.state[key]
            state[name] = builder.build(self._sent[key]) if value is ... else value
        metadata = builder.build(steps(self._sent.get(EXTRA)).get(METADATA))
        if isinstance(metadata, Mapping):
            # With `assign`, torch would replace the module's tensors, and not copy to them.
            state._metadata = {
                path: {k: v for k, v in settings.items() if k != "assign_to_params_buffers"}
                for path, settings in moved_metadata(metadata, self._keys).items()
                if isinstance(settings, Mapping)
            }
        return state

    def _load(self, state: Mapping[str, object], is_alone: bool) -> None:
        for names in self._shared:
            if name := unequal_overlap({name: (self._own[name], state[name]) for name in names}):
                self.is_restored = len(self._handed) == len(self._keys)
                problem = "tied to another in the target only, and their values differ"
                found = Mismatches([f"{show_path(self._path(self._keys[name]))}: {problem}"])
                raise found.error(False, False, is_alone and self.is_restored)
        can_restore = self._is_doubtful and not self._stranded.has_meta
        snapshot = Snapshot.of(self._module) if can_restore else None
        try:
            found = self._call_torch(state)
        except BaseException:
            self.is_restored = snapshot is not None and snapshot.restore()
            raise
        has_match = len(found.unexpected) < len(state)
        if found.problems or (
            (found.missing or found.unexpected) and (self._config.strict or not has_match)
        ):
            self.is_restored = snapshot is not None and snapshot.restore()
            raise found.error(has_match, self._config.strict, is_alone and self.is_restored)
        reported = set(self.mismatches.missing)
        found.missing = [path for path in found.missing if path not in reported]
        if found.missing or found.unexpected:
            warn(found.warning())

    def _call_torch(self, state: Mapping[str, object]) -> Mismatches:
        found, module = Mismatches(), self._module
        try:
            with self._watching(state, found.problems):
                if self._loaders.is_overridden and (
                    self._config.strict or not _takes_strict(module)
                ):
                    module.load_state_dict(state)  # it may take no `strict`, or return nothing
                    return found
                outcome = module.load_state_dict(state, strict=False)
        except Exception as error:
            if found.problems:
                return found
            raise DecodeError(f"load_state_dict failed: {show_error(error)}") from error
        found.missing = list(map(self._path, getattr(outcome, "missing_keys", ())))
        found.unexpected = list(map(self._path, getattr(outcome, "unexpected_keys", ())))
        return found

    @contextlib.contextmanager
    def _watching(self, state: Mapping[str, object], problems: list[str]) -> Iterator[None]:
        """Add a last pre-hook to each part, which sees what torch is about to copy."""
        sent = {name: value.dtype for name, value in state.items() if isinstance(value, Tensor)}
        dtypes = set(sent.values())

        def watch(part: nn.Module, given: Mapping[str, object], prefix: str, *_: object) -> None:
            for last, own in [*part._parameters.items(), *part._buffers.items()]:
                name = prefix + last
                value = given.get(name)
                if own is None or not isinstance(value, Tensor):
                    continue
                # A dtype that a loader chose, or that the module itself saves, is its own business.
                is_other = value.dtype != own.dtype != sent.get(name) and value.dtype in dtypes
                is_usual = value.dtype == getattr(self._own.get(name), "dtype", None) != own.dtype
                if is_other and not (is_usual or self._config.cast):
                    theirs, ours = (str(t.dtype).removeprefix("torch.") for t in (value, own))
                    problems.append(
                        f"{show_path(self._path(name))}: the message has {theirs}, and the target "
                        f"{ours}; {dtype_advice(theirs, ours)}"
                    )
                    raise DecodeError
                if is_plain_meta(own) and not value.is_meta:
                    self._successors.give(part, last)

        for tensor in [*self._module.parameters(), *self._module.buffers()]:
            if nn.parameter.is_lazy(tensor) and tensor.is_meta:
                self._successors.move_lazy(tensor)
        with contextlib.ExitStack() as hooks:
            for part in self._module.modules():
                handle = nn.Module.register_load_state_dict_pre_hook(part, watch)  # type: ignore[no-untyped-call]
                hooks.enter_context(handle)
            yield


def _takes_strict(module: nn.Module) -> bool:
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)


def _is_extra(key: object) -> bool:
    return type(key) is str and key.rpartition(".")[2] == EXTRA_STATE


def _is_dense(value: object) -> TypeGuard[Tensor]:
    """Whether it is a plain tensor, whose `copy_` does nothing but copy."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout is torch.strided and not (value.is_quantized or value.is_nested)


def _is_distributed(tensor: Tensor) -> bool:
    return hasattr(type(tensor), "to_local") and as_shard(tensor) is not None


def _name_in(module: nn.Module, key: str) -> str:
    """Return a key of the message with the steps that `torch.compile` adds in this module."""
    found: list[str] = []
    part: nn.Module | None = module
    for step in key.split("."):
        if part is not None and step != "_orig_mod" and "_orig_mod" in part._modules:
            found.append("_orig_mod")
            part = part._modules["_orig_mod"]
        found.append(step)
        part = None if part is None else part._modules.get(step)
    return ".".join(found)
