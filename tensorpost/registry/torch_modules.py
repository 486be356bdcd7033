"""Subclasses of `torch.nn.Module`, with the paths of their state dicts."""

from __future__ import annotations

from tensorpost.errors import DecodeError
from tensorpost.registry.attributes import Items
from tensorpost.registry.derived import Data, extra_of, pack, state_in
from tensorpost.registry.instances import InstanceDecomposer
from tensorpost.registry.shapes import ListOf, shape_of

_TABLES = ("_parameters", "_buffers", "_modules")
_MEMBERS = shape_of([ListOf(str)] * len(_TABLES))


class ModuleDecomposer(InstanceDecomposer):
    """A module keeps its members in three dicts. Here they are items of the module itself, so a
    weight's path is `model.encoder.weight`. `extra["members"]` lists the names in each dict.
    """

    def __init__(self, cls: type, trusted: bool = False) -> None:
        super().__init__(cls, trusted)
        self._is_its_state = False  # its items are laid out anew

    def _pack(self, state: object, contents: object, extra: Items) -> Data:
        if contents is None and type(state) is dict:
            others = dict(state)
            tables = [others.pop(name, None) for name in _TABLES]
            if type(tables[0]) is type(tables[1]) is type(tables[2]) is dict:
                items = {**tables[0], **tables[1], **tables[2], **others}
                if len(items) == sum(map(len, tables)) + len(others):  # no two names clash
                    return items, {"members": list(map(list, tables))}
        return pack(state, contents, extra)

    def _state_in(self, data: Data) -> object:
        if "members" not in extra_of(data):
            return state_in(data)
        members = data[1]["members"]
        _MEMBERS.check(members)
        if type(data[0]) is not dict:
            raise DecodeError("its data is not that of a module")
        state = dict(data[0])
        tables = [{name: state.pop(name) for name in names} for names in members]
        state.update(zip(_TABLES, tables, strict=True))
        return state
