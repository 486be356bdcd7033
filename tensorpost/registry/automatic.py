"""Chooses the decomposer for a class that is registered without one."""

from __future__ import annotations

import dataclasses
import enum
import sys
from typing import Any

import numpy as np

from tensorpost.registry.array_subclasses import (
    NumpySubclassDecomposer,
    TensorSubclassDecomposer,
    WrapperTensorDecomposer,
)
from tensorpost.registry.derived import Derived
from tensorpost.registry.exceptions import ExceptionDecomposer, ReducedExceptionDecomposer
from tensorpost.registry.hooks import compiled_base, reduces
from tensorpost.registry.instances import InstanceDecomposer
from tensorpost.registry.models import model_decomposer
from tensorpost.registry.records import (
    EnumDecomposer,
    HookedRecordDecomposer,
    NamedTupleDecomposer,
    RecordDecomposer,
    record_has_hooks,
)
from tensorpost.registry.reduced import ReduceDecomposer
from tensorpost.registry.torch_modules import ModuleDecomposer


def derive(cls: type, trusted: bool = False) -> Derived:
    """Every class gets one, so that it can travel as a value. It may refuse the instances."""
    return (record_decomposer(cls) or model_decomposer(cls) or _other_decomposer(cls))(cls, trusted)


def record_decomposer(cls: type) -> type[Derived] | None:
    """Return the decomposer for an enum, a named tuple or a dataclass, or None."""
    if issubclass(cls, enum.Enum):
        return EnumDecomposer
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return NamedTupleDecomposer
    # A base such as dict or Exception has state that no field shows.
    if dataclasses.is_dataclass(cls) and compiled_base(cls) is object:
        return HookedRecordDecomposer if record_has_hooks(cls) else RecordDecomposer
    return None


def _other_decomposer(cls: Any) -> type[Derived]:
    torch = sys.modules.get("torch")
    if issubclass(cls, np.ndarray):
        return NumpySubclassDecomposer
    if torch is not None and issubclass(cls, torch.Tensor):
        is_wrapper = cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return WrapperTensorDecomposer if is_wrapper else TensorSubclassDecomposer
    if issubclass(cls, BaseException):
        return ReducedExceptionDecomposer if reduces(cls) else ExceptionDecomposer
    if reduces(cls):
        return ReduceDecomposer
    if torch is not None and issubclass(cls, torch.nn.Module):
        return ModuleDecomposer
    return InstanceDecomposer
