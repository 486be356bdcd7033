"""Which of a module's own code takes part when `load_state_dict` is called on it.

A *loader* is a load pre-hook or an override of `_load_from_state_dict`. It sees the tensors for its
part of the module, and may change, skip or rename them. It may also read or write any other tensor.
So only the parts that torch loads before any such code runs are known to end as plain copies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor, nn

# The hooks of these modules of torch keep its own books, and leave the tensors as they were sent.
_HARMLESS = (
    "torch.nn.modules.",
    "torch.jit.",
    "torch._dynamo.",
    "torch.distributed._composable.",
    "torch.distributed.fsdp._fully_shard.",
    "torch.distributed.algorithms._checkpoint.",
)
_PLAIN = (type(None), Tensor, nn.Parameter)
_COPYING = frozenset({"copy_", "module_load", "__torch_function__"})
_WRAPPED = "_checkpoint_wrapped_module"  # a step to a part that its keys leave out


class Loaders:
    """A survey of a module. A part's path is the start of its keys, without the last dot.

    Attributes:
        parts: Each part by its path, in the order in which torch loads them.
        is_overridden: Whether the module has a `load_state_dict` of its own.
        has_post_hooks: Whether some hook runs after a part is loaded, and may excuse keys.
    """

    def __init__(self, module: nn.Module) -> None:
        self.parts: dict[str, nn.Module] = {}
        self.is_overridden = _is_foreign([module.load_state_dict])
        self.has_post_hooks = False
        self._seeing = {""} if self.is_overridden else set()
        self._late: set[str] = set()
        self._self_copying: set[str] = set()  # the keys of tensors whose class has its own copy
        hooked: list[str] = []  # the parts around this one that have post-hooks
        for name, part in module.named_modules(remove_duplicate=False):
            path = (
                ".".join(s for s in name.split(".") if s != _WRAPPED) if _WRAPPED in name else name
            )
            self.parts[path] = part
            for group in (part._parameters, part._buffers):
                for last, tensor in group.items():
                    if type(tensor) not in _PLAIN and _copies_its_own_way(type(tensor)):
                        self._self_copying.add(f"{path}.{last}".lstrip("."))
            if _is_foreign([part._load_from_state_dict, *part._load_state_dict_pre_hooks.values()]):
                self._seeing.add(path)
            # Its state dict may then show other tensors than those that torch would write.
            if _is_foreign(
                [part.state_dict, part._save_to_state_dict, *part._state_dict_hooks.values()]
            ):
                self._seeing.add(path)
            if self._seeing or self._late or any(not name.startswith(p) for p in hooked):
                self._late.add(path)
            if _is_foreign(part._load_state_dict_post_hooks.values()):
                self.has_post_hooks = True
                hooked.append(name and name + ".")

    @property
    def has_any(self) -> bool:
        return bool(self._seeing) or self.has_post_hooks

    def are_given(self, key: str) -> bool:
        """Whether a loader is given this key."""
        steps = key.split(".") if self._seeing else []
        return any(".".join(steps[:depth]) in self._seeing for depth in range(len(steps)))

    def may_excuse(self, key: str) -> bool:
        """Whether only the module can tell if this key may be missing or left over."""
        return self.has_post_hooks or self.are_given(key)

    def run_before(self, key: str) -> bool:
        """Whether some of the module's own code runs before torch loads this key, or as it does."""
        if key in self._self_copying:
            return True
        return bool(self._late) and (key.rpartition(".")[0] in self._late or self.are_given(key))


def _is_foreign(functions: Iterable[Callable[..., object]]) -> bool:
    for function in functions:
        home = getattr(getattr(function, "hook", function), "__module__", None)
        if not str(home).startswith(_HARMLESS):
            return True
    return False


def _copies_its_own_way(cls: type) -> bool:
    """A state dict shows a subclass of `Parameter` as a plain tensor, so its class is asked."""
    own = (vars(base) for base in cls.__mro__ if not base.__module__.startswith("torch"))
    return any(not _COPYING.isdisjoint(members) for members in own)


def is_offloaded(part: nn.Module) -> bool:
    """Whether hooks seem to bring the part's real tensors in for each call, and take them away."""
    hook = vars(part).get("_hf_hook")
    if hook is not None:  # accelerate's, which may also just move the inputs
        return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))
    is_wrapped = "forward" in vars(part) and _is_foreign([part.forward])
    hooks = part._forward_pre_hooks.values(), part._forward_hooks.values()
    return is_wrapped or all(map(_is_foreign, hooks))
