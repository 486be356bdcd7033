"""The check of a decision tree's nodes. It is compiled, since a forest has millions of them."""

from __future__ import annotations

_LEAF = -1


def depth_of(
    left: memoryview, right: memoryview, feature: memoryview, depths: memoryview, features: int
) -> int:
    """Return the depth of a tree, or -1 if following its nodes could leave the arrays or loop.

    All four hold 64-bit integers and have one length. `depths` starts as zeros. Each child must
    come after its parent and have no other, which is how scikit-learn grows its trees.
    """
    count, deepest = len(left), 0
    for node in range(count):
        first, second = left[node], right[node]
        if first == _LEAF and second == _LEAF:
            continue
        if not (node < first < count and node < second < count and 0 <= feature[node] < features):
            return -1
        if first == second or depths[first] or depths[second]:
            return -1
        depth = depths[node] + 1
        depths[first] = depths[second] = depth
        deepest = max(deepest, depth)
    return deepest
