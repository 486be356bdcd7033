"""The former names of `wire.budget`."""

from tensorpost.wire.budget import Budget, charge, copied, follow, follow_keys, is_large, once
from tensorpost.wire.budget import current_budget as current_call

__all__ = ["charge", "copied", "current_call", "follow", "follow_keys", "is_large", "once"]


def one_call(shares: bool = True) -> Budget:
    budget = Budget(tree_bytes=1 << 19)
    budget.shares = shares
    return budget
