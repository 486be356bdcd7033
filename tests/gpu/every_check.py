"""The checks of all modules in this folder."""

from tests.gpu import checkpoints, checks

CHECKS = [*checks.CHECKS, *checkpoints.CHECKS]
