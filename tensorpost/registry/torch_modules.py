"""Subclasses of `torch.nn.Module`, with the paths of their state dicts."""

from __future__ import annotations

from typing import Any

from tensorpost.errors import DecodeError
from tensorpost.registry.instances import InstanceDecomposer, extra_of
from tensorpost.wire.scans import copied

_TABLES = ("_parameters", "_buffers", "_modules")


class ModuleDecomposer(InstanceDecomposer):
    """A module keeps its members in three dicts. Here they are items of the module itself, so a
    weight's path is `model.encoder.weight`. `extra["members"]` lists the names in each dict.
    """

    def _pack(self, state: Any, contents: Any, extra: dict[str, Any]) -> tuple[Any, Any]:
        if contents is None and type(state) is dict:
            tables: list[Any] = [state.get(name) for name in _TABLES]
            if all(type(table) is dict for table in tables):
                items = {name: item for table in tables for name, item in table.items()}
                items.update((name, item) for name, item in state.items() if name not in _TABLES)
                if len(items) == sum(map(len, tables)) + len(state) - len(_TABLES):  # no clash
                    return items, {"members": [list(table) for table in tables]}
        return super()._pack(state, contents, extra)

    def _unpack(self, data: Any, has_contents: bool) -> tuple[Any, Any]:
        members = extra_of(data).get("members")
        if members is None or has_contents:
            return super()._unpack(data, has_contents)
        is_listed = type(members) is list and [type(names) for names in members[:4]] == [list] * 3
        if is_listed:
            copied(*members)
            is_listed = all(type(name) is str for names in members for name in names)
        if type(data[0]) is not dict or not is_listed:
            raise DecodeError("its data is not that of a module")
        state = dict(data[0])
        tables = [{name: state.pop(name) for name in names} for names in members]
        state.update(zip(_TABLES, tables, strict=True))
        return state, None
