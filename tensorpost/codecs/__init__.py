"""The built-in decomposers. Each file is imported when a value of its family is first met."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from tensorpost.registry.builtin import provide, provide_fallbacks
from tensorpost.registry.decomposer import Decomposer

# The reserved families and their files. No type may be added to these: see registry/builtin.py.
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

# The fallback families: the modules that define their types, and their files. The modules are as
# narrow as can be, so that meeting a user's class does not load a library.
_FALLBACKS = {
    "builtins": (["builtins"], ["exceptions", "memoryviews"]),
    "errors": (["tensorpost.errors"], ["exceptions"]),
    "array": (["array"], ["typed_arrays"]),
    "io": (["_io", "io"], ["memory_files"]),
    "json": (["json.decoder"], ["json_errors"]),
    "re": (["re"], ["patterns"]),
    "ipaddress": (["ipaddress"], ["ip_addresses"]),
    "collections": (["collections"], ["wrappers"]),
    "numpy": (["numpy"], ["numpy_extras", "numpy_errors"]),
    "torch": (
        [
            "torch.nn.parameter",
            "torch.nn.utils.rnn",
            "torch.return_types",
            "torch.storage",
            "torch.torch_version",
        ],
        ["torch_extras"],
    ),
    "nested": ([f"{__name__}.torch_nested"], ["torch_nested"]),
    "jagged": (["torch.nested"], ["torch_jagged"]),
    "scipy": (["scipy.sparse"], ["scipy_sparse"]),
    "pandas": (
        ["pandas"],
        [
            "pandas_scalars",
            "pandas_dtypes",
            "pandas_arrays",
            "pandas_indexes",
            "pandas_frames",
            "pandas_errors",
        ],
    ),
    "pyarrow": (["pyarrow"], ["arrow", "arrow_errors"]),
    "polars": (["polars"], ["polars_frames"]),
    "PIL": (["PIL"], ["images"]),
    "jax": (["jax._src.prng", "jax._src.random.prng"], ["jax_keys"]),
    "jaxlib": (["jaxlib"], ["jax_arrays"]),
    "tensordict": (["tensordict"], ["tensordicts"]),
    "tokenizers": (["tokenizers"], ["token_encodings"]),
    "transformers": (
        ["transformers.tokenization_utils_base", "transformers.feature_extraction_utils"],
        ["batches"],
    ),
}


def _load(files: list[str]) -> list[Decomposer[Any]]:
    modules = [importlib.import_module(f"{__name__}.{file}") for file in files]
    return [decomposer for module in modules for decomposer in module.DECOMPOSERS]


for _family, _files in _FAMILIES.items():
    provide(_family, partial(_load, _files))
for _family, (_modules, _files) in _FALLBACKS.items():
    provide_fallbacks(_family, _modules, partial(_load, _files))
