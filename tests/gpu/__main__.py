"""Run the GPU checks without pytest: `python -m tests.gpu`."""

import sys
import traceback

try:
    import torch
    import zstandard  # noqa: F401 - for the check of deltas

    from tests.gpu.checks import SkippedError
    from tests.gpu.every_check import CHECKS
except ModuleNotFoundError as error:
    sys.exit(
        f"{sys.executable} has no {error.name}, so nothing was tested. Use a Python that has "
        "torch, zstandard and tensorpost's dependencies, or let `python run.py gpu` install them."
    )

if not torch.cuda.is_available():
    why = "finds none" if torch.version.cuda else "was built without CUDA"
    sys.exit(f"no GPU: torch {torch.__version__} {why}, so nothing was tested or measured")

print(f"torch {torch.__version__}, {torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
failed = False
for check in CHECKS:
    try:
        check("cuda")
        outcome = "passed"
    except SkippedError as why:
        outcome = f"skipped ({why})"
    except Exception:
        traceback.print_exc()
        outcome, failed = "FAILED", True
    print(f"{check.__name__.replace('_', ' ')}: {outcome}", flush=True)
sys.exit(failed)
