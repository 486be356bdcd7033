"""Values that arrive must also behave as the ones that were sent."""

import array
import collections
import decimal
import io
import sys
import types

import numpy as np
import pytest
import torch

import tensorpost as tp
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


def test_an_exception_keeps_its_cause_but_not_the_senders_source():
    message = tp.encode(caught(train))
    got = tp.decode(message)
    assert repr(got.__cause__) == repr(got.__context__) == "KeyError('lr')"
    assert got.__suppress_context__ and got.__traceback__ is None
    assert b"test_behaviour" not in message and b"raise ValueError" not in message


def test_what_an_exception_hides_stays_behind():
    error = caught(lambda: sys.nothing)  # which holds the module
    error.__context__, error.__suppress_context__ = type("Private", (Exception,), {})(), True
    got = trip(error)
    assert (got.name, got.obj, got.__context__) == ("nothing", None, None)


def test_an_exceptions_slots_travel(registry):
    class SiteError(OSError):
        __slots__ = ("site", "unset")

        def __init__(self, site):
            super().__init__(2, "gone")
            self.site = site

    registry.register(SiteError)
    got = tp.decode(tp.encode(SiteError(None), registry=registry), registry=registry)
    assert (str(got), got.site, hasattr(got, "unset")) == ("[Errno 2] gone", None, False)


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


def test_sparse_indices_are_validated_on_the_host_whatever_the_device():
    from tensorpost.codecs import torch_sparse

    class Checks(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if (keywords or {}).get("check_invariants"):
                devices.update(a.device.type for a in arguments if isinstance(a, torch.Tensor))
            return function(*arguments, **keywords or {})

    devices, values = (
        set(),
        torch.ones(2, device="meta"),
    )  # the one other device that is always here
    rows = [torch.tensor([0, 1, 2]), torch.tensor([0, 1])]
    with Checks():
        torch_sparse._check_coordinates(torch.tensor([[0, 1]]), values, [2], True)
        torch_sparse._checked_compressed(rows, values, [2, 2], "sparse_csr")
        with pytest.raises(RuntimeError, match="size is inconsistent"):
            torch_sparse._check_coordinates(torch.tensor([[0, 2]]), values, [2], True)
    assert devices == {"cpu"}


def special_tensors():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    return [
        *(torch.eye(2).to_sparse(), torch.ones(2, device="meta"), nested),
        torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8),
        torch.nn.Parameter(torch.ones(2, device="meta")),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        *(torch.nn.UninitializedParameter(), torch.nn.UninitializedBuffer()),
    ]


def test_attributes_travel_on_special_tensors_and_sparse_matrices():
    sparse = need("scipy.sparse")
    for value in *special_tensors(), sparse.csr_array(np.eye(2)), sparse.dok_matrix((1, 1)):
        value.notes = notes = ["frozen"]
        got, got_notes = trip([value, notes])
        assert got.notes is got_notes and type(got) is type(value)


def test_values_keep_the_parts_that_they_share_and_no_others():
    pd, bits = need("pandas"), np.random.PCG64(1)
    frame, image = pd.DataFrame({"a": [1]}), need("PIL.Image").new("L", (1, 1))
    wrapped = collections.UserDict()
    wrapped.data = collections.OrderedDict(a=1)
    got = trip([frame, frame.index, frame.attrs, image, image.info, wrapped, wrapped.data])
    assert got[0].index is got[1] and got[0].attrs is got[2] and got[3].info is got[4]
    assert got[5].data is got[6]
    first, second = trip([np.random.Generator(bits), np.random.Generator(bits)])
    assert first.bit_generator is second.bit_generator
    # Each of these is taken apart into temporaries, whose addresses Python soon uses again.
    rows = [pd.Series([n], dtype="Int8").mask([n % 2 == 0]) for n in range(50)]
    assert [row.tolist() for row in trip(rows)] == [row.tolist() for row in rows]
    frames = trip([pd.DataFrame({"a": [1]}) for _ in range(20)])
    assert len({id(frame.attrs) for frame in frames}) == 20


def test_a_library_that_is_too_old_is_named():
    from tensorpost.codecs.codec import version_of

    library = types.SimpleNamespace(__name__="pandas", __version__="1.5.3")
    assert version_of(library, (1, 5)) == (1, 5)
    with pytest.raises(ImportError, match=r"needs pandas 2\.0 or later"):
        version_of(library, (2, 0))


def test_a_polars_that_would_read_decimals_as_floats_refuses_them(monkeypatch):
    pl = need("polars")
    nested = pl.Series("money", [[decimal.Decimal("1.10")]])
    message = tp.encode(nested)
    monkeypatch.setattr("tensorpost.codecs.polars_frames._VERSION", (0, 20))
    with pytest.raises(tp.EncodeError, match="decimals as floats"):
        tp.encode(nested)
    with pytest.raises(tp.DecodeError, match="decimals as floats"):
        tp.decode(message)
    assert trip(pl.Series([[1.5]])).to_list() == [[1.5]]
