"""Which decomposer a class gets when it is registered without one."""

from __future__ import annotations

from typing import Any

from tensorpost.errors import UsageError, show_type
from tensorpost.registry.decomposer import Decomposer
from tensorpost.registry.derived import derive_value_type
from tensorpost.registry.exceptions import ExceptionDecomposer


def derive(cls: type) -> Decomposer[Any]:
    found = derive_value_type(cls)
    if found is not None:
        return found
    if issubclass(cls, BaseException):
        return ExceptionDecomposer(cls)
    raise UsageError(
        f"{show_type(cls)} is not a plain dataclass, an Enum or a NamedTuple; "
        f"register a subclass of tensorpost.Decomposer[{cls.__name__}] for it"
    )
