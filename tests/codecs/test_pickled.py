import datetime
import functools

import numpy as np
import pytest
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.processes import python


def tied_model():
    model = torch.nn.Sequential(torch.nn.Embedding(300, 100), torch.nn.Linear(100, 300))
    model[1].weight = model[0].weight
    return model


def test_a_module_travels_with_its_tensors_by_reference_and_tied():
    model, provider = tied_model(), tp.MemoryProvider()
    model[0].weight.no_decay = True
    job = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    message = tp.encode(job, provider=provider, allow_pickle=True)
    assert len(message) < 10_000
    assert provider.stats()["bytes"] == model[0].weight.nbytes
    assert tp.inspect(message)["pickle"]
    got = tp.decode(message, source=provider, allow_pickle=True)
    assert_same(model.state_dict(), got["model"].state_dict())
    assert got["model"][1].weight is got["model"][0].weight
    assert got["model"][0].weight.no_decay
    with pytest.raises(tp.DecodeError, match="leave out arrays="):
        tp.decode(message, source=provider, allow_pickle=True, arrays="numpy")
    assert got["optimizer"].param_groups[0]["params"][0] is got["model"][0].weight


@pytest.mark.filterwarnings("ignore:Seems like")  # as after pickle: torch drops its step counter
def test_a_pickled_scheduler_drives_the_optimizer_beside_it():
    optimizer = torch.optim.SGD(tied_model().parameters(), 1.0)
    job = {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
    got = tp.decode(tp.encode(job, allow_pickle=True), allow_pickle=True)
    got["optimizer"].step()
    got["scheduler"].step()
    assert got["optimizer"].param_groups[0]["lr"] == 0.5


def test_a_cycle_through_a_pickled_object_stays_a_cycle():
    job = {"steps": [1]}
    job["call"] = functools.partial(len, job)
    got = tp.decode(tp.encode([job, job["steps"]], allow_pickle=True), allow_pickle=True)
    assert got[0]["call"].args[0] is got[0] and got[0]["steps"] is got[1]


def test_a_lambda_runs_in_another_process():
    table = np.arange(5)
    message = tp.encode({"f": lambda i: int(table[i]) * 2}, allow_pickle=True)
    code = "import sys, tensorpost as tp; print(tp.decode(sys.stdin.buffer.read(), allow_pickle=True)['f'](4))"
    assert python(code, input=message, torch=False) == "8"


def test_a_receiver_without_the_flag_runs_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    message = tp.encode([1, Trap()], allow_pickle=True)
    with pytest.raises(tp.DecodeError, match=r"obj\[1\].*allow_pickle=True"):
        tp.decode(message)
    assert not (tmp_path / "ran").exists()
    tp.decode(message, allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_the_flag_pickles_only_what_has_no_decomposer():
    assert not tp.inspect(tp.encode([np.ones(2), {1}], allow_pickle=True))["pickle"]


def test_what_pickle_cannot_take_has_a_path():
    with pytest.raises(tp.EncodeError, match=r'obj\["g"\]'):
        tp.encode({"g": (i for i in ())}, allow_pickle=True)


def test_a_lazy_pickle_is_passed_on_only_with_the_flag():
    lazy = tp.decode(tp.encode(tied_model(), allow_pickle=True), lazy=True, allow_pickle=True)
    with pytest.raises(tp.EncodeError, match="allow_pickle"):
        tp.encode(lazy)
    assert len(tp.decode(tp.encode(lazy, allow_pickle=True), allow_pickle=True)) == 2


def test_the_functions_of_a_script_share_their_globals():
    code = """
        import tensorpost as tp
        RATE = 0
        def put(rate):
            global RATE
            RATE = rate
        def get():
            return RATE
        message = tp.encode({"put": put, "get": [get]}, allow_pickle=True)
        got = tp.decode(message, allow_pickle=True)
        got["put"](5)
        print(got["get"][0](), RATE)
    """
    assert python(code, torch=False) == "5 0"


def test_an_instance_that_a_pickle_shares_with_the_rest_is_one():
    day, tensor = datetime.date(2020, 1, 1), torch.ones(2)
    tensor.flag = True
    value = [day, tensor, functools.partial(print, day, tensor)]
    got = tp.decode(tp.encode(value, allow_pickle=True), allow_pickle=True)
    assert got[2].args[0] is got[0] and got[2].args[1] is got[1] and got[1].flag
