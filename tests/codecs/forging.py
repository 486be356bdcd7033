"""Messages in which a built-in type has any data that a test chooses."""

import tensorpost as tp
from tests.support.forge import seal, split


class Forged:
    def __init__(self, data):
        self.data = data


class Forger:
    """Writes under a stand-in for the type's name, and then puts the real name in its place."""

    def __init__(self, binding, registry=None):
        class StandIn(tp.Decomposer[Forged]):
            name, container = binding.name.swapcase(), binding.decomposer.container

            def decompose(self, value):
                return value.data

            def recompose(self, data):
                raise NotImplementedError

        self._names = StandIn.name.encode(), binding.name.encode()
        self._registry = tp.Registry() if registry is None else registry.copy()
        self._registry.register(StandIn)

    def message(self, datas, wrap=lambda node: node):
        """A list that has a node of the type for each of `datas`."""
        message = tp.encode([wrap(Forged(data)) for data in datas], registry=self._registry)
        table, tree, body = split(message)
        return seal(table.replace(*self._names), tree, body, version=message[6])


def data_of(value):
    """The binding of a built-in value, and the data that its codec writes."""
    binding = tp.Registry()._for_type(type(value))
    return binding, binding.decomposer.decompose(value)
