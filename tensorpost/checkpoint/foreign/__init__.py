"""Other tools' pickled checkpoints, read without running their code.

A pickle is a program: it names functions and says how to call them. Here it is only ever data, and
goes through three steps.

1. **Record** (`unpickling.py`). The standard library's unpickler runs the opcodes, with inert
   stand-ins in place of every name and call. Long runs of bytes stay in the file. The result is a
   *record* (`records.py`) of what was asked.
2. **Translate** (`translation.py`, `reductions/`). The calls that the standard library, numpy,
   torch, pandas and scipy use become the data of our own built-in types. Any other call becomes a
   node that the receiver's registry restores if its class is registered.
3. **Present** (`container.py`). The translation is written as one of our trees, and its arrays as
   a body whose bytes are ranges of the files (`leaves.py`).

From there on it is a message, so the engine's options, limits and checks all apply to it.
`pickle_files.py`, `torch_files.py` and `dcp_folders.py` know how each tool lays its pickles out.
"""

from tensorpost.checkpoint.foreign.container import (
    Pickled,
    open_dcp_folder,
    open_pickle,
    open_pickle_shards,
    read_pickle,
)
from tensorpost.checkpoint.foreign.pickle_files import is_pickle_file

__all__ = [
    "Pickled",
    "is_pickle_file",
    "open_dcp_folder",
    "open_pickle",
    "open_pickle_shards",
    "read_pickle",
]
