"""Values that arrive must also behave as the ones that were sent."""

import array
import io
import sys
import traceback

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.registry.exceptions import ExceptionDecomposer
from tests.codecs.values import assert_alike, need, values_of

pytestmark = pytest.mark.filterwarnings("ignore")


def trip(value, **options):
    return tp.decode(tp.encode(value, **options))


def caught(work):
    try:
        work()
    except BaseException as error:
        return error


def train():
    try:
        {}["lr"]
    except KeyError as error:
        raise ValueError("bad settings") from error


def test_an_exception_keeps_its_cause_and_the_text_of_its_traceback():
    sent = caught(train)
    got = trip(trip(sent))
    assert repr(got.__cause__) == repr(got.__context__) == "KeyError('lr')"
    assert got.__suppress_context__ and got.__traceback__ is None
    (note,) = got.__notes__
    assert "in train" in note and not hasattr(sent, "__notes__")
    if sys.version_info >= (3, 11):
        assert '{}["lr"]' in "".join(traceback.format_exception(got))


def test_what_an_exception_hides_stays_behind():
    error = caught(lambda: sys.nothing)  # which holds the module
    error.__context__, error.__suppress_context__ = type("Private", (Exception,), {})(), True
    got = trip(error)
    assert (got.name, got.obj, got.__context__) == ("nothing", None, None)


def test_an_exceptions_slots_travel_and_hidden_state_is_refused(registry):
    class SiteError(OSError):
        __slots__ = ("site", "unset")

        def __init__(self, site):
            super().__init__(2, "gone")
            self.site = site

    registry.register(ExceptionDecomposer(SiteError))
    got = tp.decode(tp.encode(SiteError(None), registry=registry), registry=registry)
    assert (str(got), got.site, hasattr(got, "unset")) == ("[Errno 2] gone", None, False)
    with pytest.raises(ValueError, match="hidden state"):
        ExceptionDecomposer(need("pydantic").ValidationError)


def test_an_array_can_grow_while_its_provider_holds_it():
    numbers, provider = array.array("q", range(10_000)), tp.MemoryProvider()
    message = tp.encode(numbers, provider=provider, inline_limit=0)
    numbers.append(1)
    assert tp.decode(message, source=provider) == numbers[:-1]


def test_a_text_file_goes_on_translating_newlines():
    file = trip(io.StringIO(newline="\r\n"))
    file.write("\n")
    assert file.getvalue() == "\r\n"


def test_shallow_copies_of_a_frame_travel_once_and_stay_independent():
    pd = need("pandas")
    if int(pd.__version__.split(".")[0]) < 3:
        pytest.skip("before pandas 3, a shallow copy is a view")
    frame = pd.DataFrame({"a": np.arange(10_000), "b": pd.array([1] * 10_000, "Int8")})
    message = tp.encode([frame, frame.copy(deep=False), frame["b"], frame["b"]])
    first, second, column, again = tp.decode(message)
    first.iloc[0], column.iloc[0], first.index.name = 7, 8, "renamed"
    assert len(message) < 120_000 and first.iloc[0].tolist() == [7, 7]
    assert second.iloc[0].tolist() == [0, 1] and again.iloc[0] == 1 and second.index.name is None


def test_a_wide_frame_is_one_array_and_takes_deltas():
    pd = need("pandas")
    old = pd.DataFrame(np.random.default_rng(0).random((10, 2000)))
    new = old.copy()
    new.iloc[3, 5] = 1
    assert len(tp.inspect(tp.encode(old))["arrays"]) == 1
    message = tp.encode(new, base=old)
    assert len(message) < 20_000 and tp.decode(message, base=old).equals(new)


def test_an_opened_image_can_be_used_without_its_file():
    opened = [image for image in values_of("images") if image.format]
    assert len(opened) == 7
    for sent in opened:
        with trip(sent) as got:
            got.seek(0)
            assert (got.tell(), getattr(got, "n_frames", 1), dict(got.getexif())) == (0, 1, {})
            assert got.convert("RGB").resize((2, 2)) == sent.convert("RGB").resize((2, 2))
            got.putpixel((0, 0), 1)
            got.save(io.BytesIO(), got.format, **{"JPEG": {"quality": "keep"}}.get(got.format, {}))
            assert_alike("images", got, trip(got))
        got.close()


def test_a_key_draws_the_same_numbers():
    random = need("jax").random
    assert random.uniform(trip(random.key(3))) == random.uniform(random.key(3))


def test_jagged_tensors_with_the_same_offsets_can_still_be_added():
    rows = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged)
    first, second = trip([rows, rows * 2])
    assert (first + second).values().tolist() == [3, 3, 3]


def test_a_lazy_module_loads_its_uninitialized_state():
    module = torch.nn.LazyLinear(2)
    module.load_state_dict(trip(module.state_dict()))
    assert module(torch.ones(3)).shape == (2,)
