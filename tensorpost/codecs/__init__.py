"""The built-in decomposers. Each file is imported when a value of its family is first met."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from tensorpost.registry.builtin import provide
from tensorpost.registry.decomposer import Decomposer

_FAMILIES = {
    "builtins": ["builtins"],
    "collections": ["containers"],
    "types": ["namespaces"],
    "argparse": ["namespaces"],
    "datetime": ["times"],
    "zoneinfo": ["times"],
    "decimal": ["stdlib"],
    "fractions": ["stdlib"],
    "uuid": ["stdlib"],
    "pathlib": ["stdlib"],
    "random": ["stdlib"],
    "numpy": ["numpy_arrays", "numpy_scalars", "numpy_random"],
    "ml_dtypes": ["ml_scalars"],
    "torch": ["torch_tensors", "torch_values"],
}


def _load(files: list[str]) -> list[Decomposer[Any]]:
    modules = [importlib.import_module(f"{__name__}.{file}") for file in files]
    return [decomposer for module in modules for decomposer in module.DECOMPOSERS]


for _family, _files in _FAMILIES.items():
    provide(_family, partial(_load, _files))
