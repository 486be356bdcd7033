"""Changes to an outline before it is read: `select=` and `rename=`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from tensorpost.arrays.matching import EXTRA_STATE
from tensorpost.engine.options import DecodeConfig
from tensorpost.engine.reading.joining import joined as joined
from tensorpost.engine.reading.joining import merged as merged
from tensorpost.errors import DecodeError, UsageError, printable, show_error, show_path
from tensorpost.registry.node_types import BoundType
from tensorpost.registry.registry import Registry
from tensorpost.registry.walk import Walk
from tensorpost.wire.outline import TypedNode
from tensorpost.wire.paths import ARGUMENTS, EXTRA, step_of, steps

_SHOWN = 8
_NUMBER = re.compile(r"-?[0-9]{1,18}")


def edited(root: Any, config: DecodeConfig, registry: Registry) -> Any:
    """The part of an outline that `select=` names, with its keys renamed in place."""
    if config.select is not None:
        root = _selected(root, config.select, registry)
    if config.rename is not None:
        _rename_keys(root, config.rename)
    return root


def _selected(root: Any, selection: Any, registry: Registry) -> Any:
    """The node at a key, or at a path: a tuple or a list of keys, or keys joined by dots.

    A state dict's keys are such paths already, so their start selects all that go on from it.
    """
    is_path = type(selection) is list or (
        isinstance(selection, tuple) and _step(selection, registry) not in steps(root)
    )
    pending = [*reversed(selection)] if is_path else [selection]
    path: list[Any] = []
    while pending:
        key, found = pending.pop(), steps(root)
        step = _step(key, registry)
        if type(key) is str and key not in found:
            if below := _below(found, key + "."):
                found = {key: below}
            else:
                step, rest = _first_step(key, found)
                pending += rest
        if type(step) is int and step < 0 and type(root) in (list, tuple):
            step += len(root)
        if step not in found:
            raise _not_found(path, key, found)
        root = found[step]
        path.append(step)
    return root


def _below(found: dict[Any, Any], prefix: str) -> dict[str, Any]:
    keys = (key for key in found if type(key) is str and key.startswith(prefix))
    return {key.removeprefix(prefix): found[key] for key in keys}


def _first_step(dotted: str, found: dict[Any, Any]) -> tuple[Any, list[str]]:
    """The longest key that starts a dotted path, or else its number, and what is left of it."""
    parts = dotted.split(".")
    for count in reversed(range(1, len(parts))):
        if (head := ".".join(parts[:count])) in found:
            return head, [".".join(parts[count:])]
    head, dot, rest = dotted.partition(".")
    return (int(head), [rest] if dot else []) if _NUMBER.fullmatch(head) else (dotted, [])


def _not_found(path: list[Any], key: Any, found: dict[Any, Any]) -> DecodeError:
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


def _step(key: Any, registry: Registry) -> Any:
    return step_of(Walk(registry).outline(key))


def _rename_keys(root: Any, rename: Callable[[Any], Any] | Mapping[Any, Any]) -> None:
    """In every dict and mapping, at any depth. Attributes and extra state keep their names."""
    pending, seen = [root], set()
    while pending:
        node = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if type(node) is dict:
            _rename(node, rename)
            pending += (item for key, item in node.items() if not _is_private(key))
        elif type(node) in (list, tuple):
            pending += node
        elif type(node) is TypedNode and len(node.children) == 2:
            items = node.children[0]
            is_mapping = isinstance(node.kind, BoundType) and issubclass(
                node.kind.binding.cls, Mapping
            )
            pending += items.values() if type(items) is dict and not is_mapping else [items]


def _is_private(key: Any) -> bool:
    return type(key) is str and key.endswith(EXTRA_STATE)


def _rename(node: dict[Any, Any], rename: Callable[[Any], Any] | Mapping[Any, Any]) -> None:
    old_keys: dict[Any, Any] = {}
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


