"""Recording what torch's flattening loses: the types of keys and dicts, and empty containers.

Three trees describe a state dict here:

- its *text tree* is rebuilt from torch's paths. It has a name at each leaf, and text for keys;
- a rank's *template* has that rank's real keys and containers, and None at each leaf;
- the *layout* has the names of the first in the containers of the second.

The text tree decides what was saved, since a planner may rename or drop items. The templates only
say what the keys and containers really were.
"""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

import tensorpost as tp
from tensorpost.checkpoint.ranks import Tree
from tensorpost.integrations.dcp.values import Types

Path = tuple[object, ...]

_STANDARD_DICTS = (OrderedDict, Counter, defaultdict)


def leaves(node: object) -> Iterator[object]:
    """Yield everything in nested mappings and lists that is neither."""
    if isinstance(node, Mapping | list):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from leaves(child)
    else:
        yield node


def holds_tensors(node: object) -> bool:
    return any(isinstance(leaf, torch.Tensor) for leaf in leaves(node))


def emptied(mapping: dict[object, Any]) -> dict[object, Any]:
    """Return an empty dict of the same type, with the same attributes or default factory."""
    empty = copy.copy(mapping)
    empty.clear()
    return empty


def text_tree(metadata: Metadata) -> dict[object, Tree]:
    """Rebuild the dicts and lists from the paths that torch's planner recorded."""
    paths = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
    names = metadata.state_dict_metadata
    root: dict[object, Tree] = {}
    for name in filter(names.__contains__, paths | names):
        *steps, last = paths.get(name, [name])
        holder: Tree = root
        for step in steps:
            holder = holder.setdefault(step, {}) if isinstance(holder, dict) else holder
        if isinstance(holder, dict) and last not in holder:
            holder[last] = name
        else:  # one rank has a value where another has a container
            root[f"{name} (of another rank)"] = name
    return {key: _with_lists(node) for key, node in root.items()}


def _with_lists(node: Tree) -> Tree:
    """In torch's paths, every key is text, so a step that is an int is a list's position."""
    if not isinstance(node, dict):
        return node
    positions = [step for step in node if type(step) is int]
    if positions and len(positions) == len(node):
        return [_with_lists(node.get(position, {})) for position in range(max(positions) + 1)]
    return {key: _with_lists(child) for key, child in node.items()}


def template_of(node: object, types: Types) -> object:
    """Copy the containers that torch flattens, with None in place of everything else.

    A mapping of a class of its own cannot be rebuilt from its items. If it holds no tensor and
    can be encoded, its template is a pair of that message and a plain dict.
    """
    if isinstance(node, list):
        is_flattened = any(isinstance(item, Mapping | list | torch.Tensor) for item in node)
        return [template_of(item, types) for item in node] if is_flattened else None
    if not isinstance(node, Mapping):
        return None
    items = {key: template_of(child, types) for key, child in node.items()}
    if len(set(map(str, items))) < len(items):
        same, _ = Counter(map(str, items)).most_common(1)[0]
        raise tp.EncodeError(f"torch would merge two keys that both read {same!r}; rename one")
    if type(node) is dict:
        return items
    if isinstance(node, dict) and type(node) in _STANDARD_DICTS:
        if _message_or_none(empty := emptied(node), types) is None:  # such as a lambda's factory
            return items
        for key, child in items.items():
            empty[key] = child
        return empty
    message = None if holds_tensors(node) else _message_or_none(node, types)
    return items if message is None else (message, items)


def _message_or_none(mapping: object, types: Types) -> bytes | None:
    """torch saves the items of any mapping, so one of an unknown class must not be refused."""
    try:
        return types.encode(mapping)
    except tp.EncodeError:
        return None


def merge_templates(first: object, second: object) -> object:
    """Add to `first` the keys and items that only `second` has, and return it."""
    if isinstance(first, tuple) and first == second:
        return first
    first, second = (part[1] if isinstance(part, tuple) else part for part in (first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        for key, child in second.items():
            first[key] = merge_templates(first[key], child) if key in first else child
    elif isinstance(first, list) and isinstance(second, list):
        first[: len(second)] = [*map(merge_templates, first, second), *second[len(first) :]]
    return first


def layout_of(tree: Tree, template: object, values: dict[str, bytes]) -> Tree:
    """Put the names of a text tree into a template's containers.

    The message of a mapping that is stored whole is added to `values`, under a new name.
    """
    if isinstance(tree, str):
        return tree
    if isinstance(template, tuple):
        values[name := f"<mapping {len(values)}>"] = template[0]
        return name
    if isinstance(template, list) and (isinstance(tree, list) or not tree):
        unsaved = [item for item in template[len(tree) :] if _is_hollow(item)]
        saved = tree if isinstance(tree, list) else []
        pairs = zip_longest(saved, [*template[: len(tree)], *unsaved])
        return [layout_of({} if child is None else child, item, values) for child, item in pairs]
    if not isinstance(template, dict) or not isinstance(tree, dict):
        return tree
    layout, rest = emptied(template), dict(tree)
    for key, item in template.items():
        if str(key) in rest or _is_hollow(item):
            layout[key] = layout_of(rest.pop(str(key), {}), item, values)
    for key, child in rest.items():
        layout[key] = child
    return layout


def _is_hollow(template: object) -> bool:
    """Whether this is containers with no leaf in them, of which torch saves nothing."""
    return all(isinstance(leaf, tuple) and _is_hollow(leaf[1]) for leaf in leaves(template))
