"""The checkpoints of a training run: `Checkpoints`.

A run is a folder with one folder of ranks for each step, even if there is only one rank. Each step
is committed on its own and records its own metrics. The run has no index, so there is no single
file whose loss would lose it, and a restart learns all that it needs from a listing.

- `steps` reads that listing, and decides what to keep, to remove and to set aside.
- `group` lets the ranks of a job take each decision together, also from a saving thread.
- `replicas` leaves out of a rank's file the arrays that another rank saves.
- `resuming` finds the newest step that every rank can read.
- `checkpoints` has the public class, and the order of a save's steps.
"""

from tensorpost.checkpoint.runs.checkpoints import Checkpoints

__all__ = ["Checkpoints"]
