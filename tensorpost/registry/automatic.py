"""Which decomposer a class gets when it is registered without one."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import numpy as np

from tensorpost.errors import UsageError
from tensorpost.registry.array_subclasses import NumpySubclassDecomposer, TensorSubclassDecomposer
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.derived import derive_value_type
from tensorpost.registry.exceptions import ExceptionDecomposer, ReducedExceptionDecomposer
from tensorpost.registry.instances import InstanceDecomposer, hook_owner
from tensorpost.registry.models import derive_model
from tensorpost.registry.reduced import ReduceDecomposer, reduces
from tensorpost.registry.torch_modules import ModuleDecomposer


def derive(cls: type) -> Decomposer[Any]:
    """Any class gets one, so that it can travel as a value. It may refuse the instances."""
    found = derive_value_type(cls) or derive_model(cls)
    if found is not None:
        return found
    torch = sys.modules.get("torch")
    if issubclass(cls, np.ndarray):
        return NumpySubclassDecomposer(cls)
    if torch is not None and issubclass(cls, torch.Tensor):
        return TensorSubclassDecomposer(cls)
    if issubclass(cls, BaseException):
        return _exception(cls)
    if reduces(cls):
        return ReduceDecomposer(cls)
    if torch is not None and issubclass(cls, torch.nn.Module):
        return ModuleDecomposer(cls)
    return InstanceDecomposer(cls)


def _exception(cls: Any) -> Decomposer[Any]:
    owner = hook_owner(cls, "__reduce_ex__", "__reduce__")
    is_group = hasattr(cls, "subgroup")
    if is_group or (owner is not None and owner.__module__ == "builtins"):
        with contextlib.suppress(UsageError):  # it has hidden state, which a reduction may reach
            return ExceptionDecomposer(cls)
    return ReducedExceptionDecomposer(cls)
