"""Verified safetensors files, with no pickle, for torch.distributed.checkpoint.

torch flattens a state dict into named items, and its planners decide which rank saves or loads
which box of each. `Writer` and `Reader` carry those items to and from a folder of ranks, which
`tensorpost.checkpoint.ranks` implements: one file for each rank, and an index that commits them.

Flattening turns keys into text and drops empty containers. So the writer also stores the state's
layout (`layouts`), and the load planner gives the target that layout before torch flattens it
(`targets`). After that, torch's own plan asks for everything that was saved.
"""

try:
    import torch.distributed.checkpoint  # noqa: F401 - every module of this package needs it
except ImportError as error:
    raise ImportError('this module needs torch: pip install "tensorpost[torch]"') from error

from tensorpost.integrations.dcp.planners import LoadPlanner, SavePlanner
from tensorpost.integrations.dcp.reader import Reader
from tensorpost.integrations.dcp.writer import Writer

__all__ = ["LoadPlanner", "Reader", "SavePlanner", "Writer"]
