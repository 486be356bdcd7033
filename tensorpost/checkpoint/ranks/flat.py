"""Rebuilding the outline of a state that torch.distributed.checkpoint had flattened."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import cast

from tensorpost.checkpoint.ranks.index import OWN_NAME, RankIndex, invalid_index
from tensorpost.engine import joined, refused
from tensorpost.errors import DecodeError
from tensorpost.wire.nodes import ArrayNode, Node, TypedNode


def arranged(index: RankIndex, files: list[Node], values: Mapping[str | None, Node]) -> Node:
    """Put the items of the ranks' files, and the index's values, in their places in the layout."""
    assert index.flat is not None
    parts: dict[Node, list[Node]] = {}
    for file, root in zip(index.files, files, strict=True):
        if type(root) is not dict:
            raise file.of_another_save()
        file.check_own_name(root.get(OWN_NAME))
        for key, node in root.items():  # a rank's further boxes have their offset in the key
            parts.setdefault(key[0] if type(key) is tuple and key else key, []).append(node)
    items: dict[Node, Node] = {name: _whole(name, nodes) for name, nodes in parts.items()}
    items.update(values.items())
    layout = items.pop(None) if None in values else cast("Node", copy.deepcopy(index.flat.tree))
    _replace_names(layout, items)
    return layout


def _whole(name: Node, parts: list[Node]) -> Node:
    arrays = [node for node in parts if type(node) is ArrayNode]
    if len(arrays) == len(parts) and any(node.is_shard for node in arrays):
        return joined(arrays, (name,))
    if len(parts) == 1:
        return parts[0]
    return refused(
        DecodeError(
            "it was saved in shards that are no dense tensors, and only their own class can join "
            "them; load it with torch.distributed.checkpoint, or leave it out with select="
        )
    )


def _replace_names(layout: Node, items: dict[Node, Node]) -> None:
    """Each container and each name may occur once, so the time is linear in the layout's size."""
    pending, seen = [layout], set()

    def replaced(child: Node) -> Node:
        if type(child) is not str:
            pending.append(child)
            return child
        if child not in items:
            raise invalid_index()
        return items.pop(child)

    while pending:
        holder = pending.pop()
        if type(holder) is TypedNode and holder.children:  # such as an OrderedDict
            holder = holder.children[0]
        if not isinstance(holder, dict | list) or id(holder) in seen:
            raise invalid_index()
        seen.add(id(holder))
        if isinstance(holder, list):
            holder[:] = map(replaced, holder)
        else:
            holder.update({key: replaced(child) for key, child in holder.items()})
