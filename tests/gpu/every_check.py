"""The checks of all modules in this folder."""

from tests.gpu import checkpoints, checks, versions

CHECKS = [*checks.CHECKS, *checkpoints.CHECKS, *versions.CHECKS]
