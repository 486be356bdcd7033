"""The preset "torch": layers, optimizers, schedulers, distributions and datasets.

It leaves out what compiles or runs code (`jit`, `fx`), and what starts processes or talks to other
ranks (`DataLoader`, `DistributedDataParallel`).
"""

from __future__ import annotations

import functools

import torch

from tensorpost.codecs.presets.finding import classes_in, functions_in, methods_of
from tensorpost.registry.names import label_of

_ALL = r"\w+"
_CLASSES = {
    "torch.nn.modules": _ALL,
    "torch.nn.modules.linear": _ALL,
    "torch.nn.modules.module": "_WrappedHook",
    "torch.nn.utils.prune": _ALL,
    "torch.nn.utils.spectral_norm": _ALL,
    "torch.nn.utils.weight_norm": _ALL,
    "torch.utils.hooks": "RemovableHandle",
    "torch.optim": _ALL,
    "torch.optim.lr_scheduler": r"[A-Z]\w+",
    "torch.optim.swa_utils": _ALL,
    "torch.amp.grad_scaler": "GradScaler|OptState",
    "torch.distributions": _ALL,
    "torch.distributions.transforms": _ALL,
    "torch.distributions.constraints": r"(?!\w*[Pp]roperty)\w+",
    "torch.utils.data.dataset": _ALL,
    "torch.utils.data.sampler": _ALL,
}
_FUNCTIONS = {
    "torch": "abs|cos|exp|log|log1p|mean|relu|sigmoid|sin|softmax|sqrt|square|sum|tanh",
    "torch.amp.grad_scaler": "_refresh_per_optimizer_state",
}
# The functional module also holds the helpers that it has imported.
_FUNCTIONAL_HOMES = ("torch", "torch.nn.functional", "torch._C._nn")


def members() -> list[object]:
    """List the members of the preset."""
    functional = functions_in({"torch.nn.functional": r"[a-z]\w*"})
    return [
        *classes_in(_CLASSES),
        *functions_in(_FUNCTIONS),
        *(f for f in functional if label_of(f).rpartition(".")[0] in _FUNCTIONAL_HOMES),
        *methods_of(torch.nn.modules.lazy.LazyModuleMixin, "_infer_parameters|_lazy_load_hook"),
        *methods_of(torch.optim.lr_scheduler.CyclicLR, r"_\w+_scale_fn"),
        *methods_of(torch.optim.swa_utils.SWALR, r"_\w+_anneal"),
        functools.partial,
    ]
