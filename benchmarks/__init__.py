"""tensorpost beside its peers. Run `python -m benchmarks --help`."""

import os

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # read when the hub library is imported
