"""One account pays for what a message can inflate, and a writer keeps the same one."""

import pytest

import tensorpost as tp
from tensorpost.wire import budget


class Vast:
    """It describes much in a few bytes."""

    def __init__(self, size, memory=False):
        self.size, self.memory = size, memory


class VastDecomposer(tp.Decomposer[Vast]):
    def decompose(self, value):
        self.recompose([value.size, value.memory])
        return [value.size, value.memory]

    def recompose(self, data):
        (budget.reserve if data[1] else budget.spend)(data[0])
        return Vast(*data)


class Careless(VastDecomposer):
    def decompose(self, value):
        return [value.size, value.memory]


def options(decomposer):
    registry = tp.Registry()
    registry.register(decomposer)
    return {"registry": registry}


@pytest.mark.parametrize("lazy", [False, True])
def test_values_that_are_each_within_bounds_add_up(lazy):
    few, many = ([Vast(10**7) for _ in range(count)] for count in (5, 50))
    assert len(tp.decode(tp.encode(few, **options(Careless)), lazy=lazy, **options(Careless))) == 5
    with pytest.raises(tp.LimitError, match="too long or too much memory"):
        tp.decode(tp.encode(many, **options(Careless)), lazy=lazy, **options(Careless))
    with pytest.raises(tp.EncodeError, match="no receiver would take it"):
        tp.encode(many, **options(VastDecomposer))


def test_the_allowance_grows_with_the_message_and_memory_stays_within_the_limits():
    message = tp.encode([Vast(10**8, True), bytes(10**6)], **options(VastDecomposer))
    assert tp.decode(message, **options(VastDecomposer))[0].size == 10**8
    with pytest.raises(tp.LimitError, match="max_bytes"):
        tp.decode(message, limits=tp.Limits(max_bytes=10**7), **options(VastDecomposer))


class Parsed(tp.Decomposer[Vast]):
    """Its work grows with the length of its text."""

    def decompose(self, value):
        return self.recompose(value.size).size

    def recompose(self, data):
        budget.spend(1000 * len(data))
        return Vast(data)


@pytest.mark.parametrize(("count", "copies"), [(50, 1), (200, 200)])
def test_equal_text_is_written_again_where_repeats_would_break_the_budget(count, copies):
    message = tp.encode([Vast("x" * 1000) for _ in range(count)], **options(Parsed))
    assert message.count(b"x" * 1000) == copies
    assert len(tp.decode(message, **options(Parsed))) == count
