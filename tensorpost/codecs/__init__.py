"""The built-in decomposers, in one file for each family of types.

A codec turns a value into plain data and arrays, and back. Three rules hold for all of them:

- **Only the value travels.** Libraries keep more in memory than a value shows, such as the rest of
  a slice's parent or the old contents of nulled cells. A codec leaves that out.
- **A message is data.** Each codec declares the shape of its data, and the reader checks that
  before the codec runs. Indices that compiled code will trust are validated, and work that a short
  message could inflate is charged to its budget.
- **What is written can be read.** The writer runs the same checks as the reader.

`codec.py` has the class that ties these together. A file lists its codecs in `DECOMPOSERS`, and is
imported only when a value or a name of its family is first met. The table below is closed: a
message can choose among the families, but cannot make the receiver import anything else.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import NamedTuple

from tensorpost.codecs import presets as presets  # which announces the presets and their checks
from tensorpost.registry.builtin import provide_family
from tensorpost.registry.decomposer import Decomposer


class Family(NamedTuple):
    """Some files of codecs, the start of their types' names, and the modules that define those."""

    prefix: str
    modules: str  # as narrow as can be, so that meeting a user's class loads no library
    files: str

    def decomposers(self) -> Iterator[Decomposer[object]]:
        """Import the files, which raises ImportError if their library is missing."""
        # A compiled file's own import would not raise for a library that is None in sys.modules.
        importlib.import_module(self.modules.split()[0].partition(".")[0])
        for file in self.files.split():
            yield from importlib.import_module(f"{__name__}.{file}").DECOMPOSERS


# A new type's name starts with `tensorpost.`, which no user's name can. Names never change, as
# stored messages hold them.
FAMILIES = [
    Family("builtins", "builtins", "builtins"),
    Family("collections", "collections", "containers"),
    Family("types", "types", "namespaces"),
    Family("argparse", "argparse", "namespaces"),
    Family("datetime", "datetime", "times"),
    Family("zoneinfo", "zoneinfo", "times"),
    Family("decimal", "decimal", "numbers"),
    Family("fractions", "fractions", "numbers"),
    Family("uuid", "uuid", "uuids"),
    Family("pathlib", "pathlib", "paths"),
    Family("random", "random", "python_random"),
    Family("numpy", "numpy", "numpy_arrays numpy_scalars numpy_random"),
    Family("ml_dtypes", "ml_dtypes", "ml_scalars"),
    Family("torch", "torch", "torch_tensors torch_values"),
    Family("tensorpost.builtins", "builtins", "exceptions memoryviews"),
    Family("tensorpost.errors", "tensorpost.errors", "exceptions"),
    Family("tensorpost.array", "array", "typed_arrays"),
    Family("tensorpost.io", "_io io", "memory_files"),
    Family("tensorpost.json", "json.decoder", "json_errors"),
    Family("tensorpost.re", "re", "patterns"),
    Family("tensorpost.ipaddress", "ipaddress", "ip_addresses"),
    Family("tensorpost.collections", "collections", "wrappers"),
    Family("tensorpost.numpy", "numpy", "numpy_extras numpy_errors"),
    Family(
        "tensorpost.torch",
        "torch.nn.parameter torch.nn.utils.rnn torch.return_types torch.storage "
        "torch.torch_version",
        "torch_extras",
    ),
    Family("tensorpost.nested", f"{__name__}.torch_nested", "torch_nested"),
    Family("tensorpost.jagged", "torch.nested", "torch_jagged"),
    Family("tensorpost.scipy", "scipy.sparse", "scipy_sparse"),
    Family(
        "tensorpost.pandas",
        "pandas",
        "pandas_scalars pandas_dtypes pandas_arrays pandas_indexes pandas_frames pandas_errors",
    ),
    Family("tensorpost.pyarrow", "pyarrow", "arrow arrow_errors"),
    Family("tensorpost.polars", "polars", "polars_frames"),
    Family("tensorpost.PIL", "PIL", "images"),
    Family("tensorpost.jax", "jax._src.prng jax._src.random.prng", "jax_keys"),
    Family("tensorpost.jaxlib", "jaxlib", "jax_arrays"),
    Family("tensorpost.tensordict", "tensordict", "tensordicts"),
    Family("tensorpost.tokenizers", "tokenizers", "token_encodings"),
    Family(
        "tensorpost.transformers",
        "transformers.tokenization_utils_base transformers.feature_extraction_utils",
        "batches",
    ),
]

for _family in FAMILIES:
    provide_family([_family.prefix], _family.modules.split(), _family.decomposers)
