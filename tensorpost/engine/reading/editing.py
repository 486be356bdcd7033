"""Changes to an outline before it is read: `select=` and `rename=`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TypeVar

from tensorpost.arrays.matching import EXTRA_STATE
from tensorpost.engine.options import DecodeConfig, Rename
from tensorpost.errors import DecodeError, UsageError, printable, show_error, show_path
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import Walk
from tensorpost.wire.nodes import Node, TypedNode
from tensorpost.wire.paths import ARGUMENTS, EXTRA, step_of, steps

K = TypeVar("K")
V = TypeVar("V")

METADATA = "_metadata"  # the attribute of a state dict that has the versions of its modules

_SHOWN = 8
_NUMBER = re.compile(r"-?[0-9]{1,18}")


def edited(root: Node, config: DecodeConfig, registry: Registry) -> Node:
    """Return the part of an outline that `select=` names, with its keys renamed in place."""
    if config.select is not None:
        root = _selected(root, config.select, registry)
    if config.rename is not None:
        _rename_keys(root, config.rename)
    return root


def _selected(root: Node, selection: object, registry: Registry) -> Node:
    """Return the node at a key, or at a path: a tuple or a list of keys, or keys joined by dots.

    A state dict's keys are such paths already, so their start selects all that go on from it.
    """
    pending = [selection]
    if isinstance(selection, (list, tuple)) and (
        type(selection) is list or _step(selection, registry) not in steps(root)
    ):
        pending = [*reversed(selection)]
    path: list[object] = []
    while pending:
        key, found = pending.pop(), steps(root)
        step = _step(key, registry)
        if type(key) is str and key not in found:
            if below := _below(found, key + "."):
                found = {key: _with_metadata(root, below, key)}
            else:
                step, rest = _first_step(key, found)
                pending += rest
        if type(step) is int and step < 0 and isinstance(root, (list, tuple)):
            step += len(root)
        if step not in found:
            raise _not_found(path, key, found)
        root = found[step]
        path.append(step)
    return root


def _below(found: Mapping[K, Node], prefix: str) -> dict[Node, Node]:
    items = ((key, item) for key, item in found.items() if isinstance(key, str))
    return {key.removeprefix(prefix): item for key, item in items if key.startswith(prefix)}


def _with_metadata(state_dict: Node, part: dict[Node, Node], path: str) -> Node:
    """A part of a state dict keeps the versions of its modules, by which loaders tell old data."""
    metadata = _metadata_of(state_dict)
    if metadata is None or type(state_dict) is not TypedNode:
        return part
    own: dict[Node, Node] = {"": metadata[path]} if path in metadata else {}
    extra: Node = {METADATA: {**own, **_below(metadata, path + ".")}}
    return TypedNode(state_dict.kind, [part, extra], state_dict.position)


def _metadata_of(node: Node) -> dict[Node, Node] | None:
    """Return the items of a state dict's `_metadata`, if the node is one that has it."""
    extra = node.children[1] if type(node) is TypedNode and len(node.children) == 2 else None
    found = extra.get(METADATA) if type(extra) is dict else None
    items = found.children[0] if type(found) is TypedNode and found.children else found
    return items if type(items) is dict else None


def moved_metadata(metadata: Mapping[Node, V], old_keys: Mapping[K, K]) -> dict[Node, V]:
    """Return a state dict's `_metadata` for new keys. `old_keys` has the old one for each of them.

    A module gets the entry of the one that held its tensors before, and so do those around it.
    """
    moved: dict[Node, V] = {}
    paths: dict[tuple[str, str], None] = {
        (new, old): None
        for new, old in old_keys.items()
        if isinstance(new, str) and isinstance(old, str)
    }
    while paths:
        paths = {
            (new.rpartition(".")[0], old.rpartition(".")[0]): None
            for new, old in paths
            if new and old
        }
        for new, old in paths:
            if old in metadata:
                moved.setdefault(new, metadata[old])
    return {**metadata, **moved}


def _first_step(dotted: str, found: dict[object, Node]) -> tuple[object, list[str]]:
    """Return the longest key that starts a dotted path, or else its number, and the rest."""
    parts = dotted.split(".")
    for count in reversed(range(1, len(parts))):
        if (head := ".".join(parts[:count])) in found:
            return head, [".".join(parts[count:])]
    head, dot, rest = dotted.partition(".")
    return (int(head), [rest] if dot else []) if _NUMBER.fullmatch(head) else (dotted, [])


def _not_found(path: list[object], key: object, found: dict[object, Node]) -> DecodeError:
    keys = [step for step in found if step not in (EXTRA, ARGUMENTS)]
    if type(key) is str:  # those that are most like it come first
        keys.sort(key=lambda step: -len(os.path.commonprefix([key, str(step)])))  # noqa: RUF071
    shown = [show_path([step]).removeprefix("obj") for step in keys[:_SHOWN]]
    shown += ["..."] * (len(keys) > _SHOWN)
    several = "; to pick several keys, pass lazy=True and fetch those"
    return DecodeError(
        f"select= asks for {show_path([*path, key])}, which the message lacks; "
        f"{show_path(path)} has {', '.join(shown) or 'no keys'}"
        + several
        * (callable(key) or not keys)
    )


def _step(key: object, registry: Registry) -> object:
    return step_of(Walk(registry).outline(key))


def _rename_keys(root: Node, rename: Rename) -> None:
    """Rename keys in every dict and mapping. Attributes and extra state keep their names."""
    pending, seen = [root], set()
    versions: dict[int, dict[Node, Node] | None] = {}  # by the id of a state dict's items
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) is dict:
            old_keys = _rename(node, rename)
            if (metadata := versions.get(id(node))) is not None:
                metadata.update(moved_metadata(metadata, old_keys))
            pending += (item for key, item in node.items() if not _is_private(key))
        elif isinstance(node, (list, tuple)):
            pending += node
        elif type(node) is TypedNode and len(node.children) == 2:
            items = node.children[0]
            versions[id(items)] = _metadata_of(node)
            is_mapping = isinstance(node.kind, BoundType) and issubclass(
                node.kind.binding.cls, Mapping
            )
            pending += items.values() if type(items) is dict and not is_mapping else [items]


def _is_private(key: object) -> bool:
    return type(key) is str and key.endswith(EXTRA_STATE)


def _rename(node: dict[Node, Node], rename: Rename) -> dict[Node, Node]:
    """Rename the keys of one dict, and return the old key for each new one."""
    old_keys: dict[Node, Node] = {}
    for key in node:
        new = key
        if type(key) is str:
            try:
                new = rename.get(key, key) if isinstance(rename, Mapping) else rename(key)
            except Exception as error:
                raise UsageError(
                    f"rename= raised {show_error(error)} for {printable(repr(key))}; "
                    "it is given the keys of nested dicts too"
                ) from error
            if not isinstance(new, (str, int)):
                raise UsageError(
                    f"rename= must give a str for {printable(repr(key))}; return a key unchanged "
                    "to keep its name, and pass strict=False to leave out what into= lacks"
                )
        if old_keys.setdefault(new, key) is not key:
            both = f"{printable(repr(old_keys[new]))} and {printable(repr(key))}"
            raise UsageError(f"rename= gives {both} one name; give each its own")
    renamed = {new: node[old] for new, old in old_keys.items()}
    node.clear()
    node.update(renamed)
    return old_keys
