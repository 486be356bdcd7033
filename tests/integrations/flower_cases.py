"""Flower's own apps and strategies, with no network. test_flower.py runs this file."""

import copy

import numpy as np
import pytest
import torch
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MetricRecord,
    RecordDict,
)
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvg, FedMedian
from flwr.supercore.task_identity import TaskIdentity

import tensorpost as tp
from tensorpost.integrations.flower import Mod, Strategy, array_record
from tensorpost.testing import assert_same

TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1


class Grid:
    """Hands each message to a client app, and keeps the records that were sent each way."""

    def __init__(self, *apps):
        self.apps, self.sent, self.replied = dict(enumerate(apps, 2)), [], []

    def get_node_ids(self):
        return list(self.apps)

    def send_and_receive(self, messages, timeout):
        replies = []
        for message in sorted(messages, key=lambda message: message.metadata.dst_node_id):
            node = message.metadata.dst_node_id
            self.sent.append(message.content["arrays"])
            reply = self.apps[node](copy.deepcopy(message), Context(1, node, {}, RecordDict(), {}))
            if reply.has_content():
                self.replied += reply.content.array_records.values()
            replies.append(reply)
        return replies


def client(step, mods, to_record=ArrayRecord, dtype=torch.float32):
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        state = message.content["arrays"].to_torch_state_dict()
        arrays = to_record({name: (tensor + step).to(dtype) for name, tensor in state.items()})
        metrics = MetricRecord({"num-examples": 1})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        total = sum(float(array.sum()) for array in message.content["arrays"].to_numpy_ndarrays())
        metrics = MetricRecord({"num-examples": 1, "total": total})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def weights(dtype=torch.float32):
    return {"w": torch.arange(4096.0).remainder(8).to(dtype), "b": torch.zeros(1, dtype=dtype)}


def stypes(records):
    return {array.stype for record in records for array in record.values()}


@pytest.mark.parametrize("stock", [FedAvg, FedMedian, FedAdam])
def test_a_stock_strategy_gives_the_same_result_bit_for_bit(stock):
    plain = stock().start(Grid(client(1, []), client(2, [])), ArrayRecord(weights()), 2)
    grid = Grid(client(1, [Mod()]), client(2, [Mod(compress=True)]))
    ours = Strategy(stock(), compress=True).start(grid, ArrayRecord(weights()), 2)
    assert_same(plain.arrays.to_torch_state_dict(), ours.arrays.to_torch_state_dict())
    assert plain.evaluate_metrics_clientapp == ours.evaluate_metrics_clientapp
    assert stypes(grid.sent + grid.replied) == {"tensorpost"}
    assert grid.sent[0] is grid.sent[1] and grid.sent[0].count_bytes() < 4096 * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_narrow_floats_travel_as_they_are_and_are_averaged_in_float32(dtype):
    grid, seen = Grid(*(client(step, [Mod()], array_record, dtype) for step in (1, 3))), []
    result = Strategy(FedAvg()).start(
        grid,
        array_record(weights(dtype)),
        num_rounds=2,
        evaluate_fn=lambda number, arrays: seen.append(arrays["b"].numpy()),
    )
    assert_same(weights()["w"] + 4, result.arrays.to_torch_state_dict()["w"])
    assert_same([np.array([n], np.float32) for n in (0, 2, 4)], seen)
    for record in grid.sent + grid.replied:
        assert record.count_bytes() // 4096 == dtype.itemsize


@pytest.mark.parametrize(("bits", "share"), [(8, 1 / 254), (4, 1 / 14)])
def test_both_directions_can_be_quantized(bits, share):
    start = {"w": torch.linspace(-1, 1, 64_000)}
    grid = Grid(*(client(step, [Mod(quantize=bits)]) for step in (-1, 1)))
    strategy = Strategy(FedAvg(fraction_evaluate=0), quantize=bits)
    average = strategy.start(grid, ArrayRecord(start), 1).arrays.to_torch_state_dict()["w"]
    # The values are at most 1 on the way down, and 2 on the way up.
    assert 0 < (average - start["w"]).abs().max() <= (1 + 2) * share
    for record in grid.sent + grid.replied:
        assert record.count_bytes() < 64_000 * (bits + 1) / 8


class Saving(FedAvg):
    """It has its own `start`, as in Flower's tutorial, which also asks the nodes by itself."""

    def start(self, grid, initial_arrays, num_rounds, *, folder):
        result = super().start(grid, initial_arrays, num_rounds)
        messages = self.configure_train(9, result.arrays, ConfigRecord(), grid)
        replies = grid.pull_messages(grid.push_messages(messages))
        self.saved = folder, sorted(reply.content["arrays"]["b"].numpy()[0] for reply in replies)
        return result


def test_a_strategys_own_start_runs_and_sees_ordinary_records():
    grid = Grid(*(client(step, [Mod()], array_record, torch.bfloat16) for step in (1, 3)))
    grid.push_messages, grid.pull_messages = lambda sent: grid.send_and_receive(sent, None), list
    strategy = Strategy(Saving())
    result = strategy.start(grid, array_record(weights(torch.bfloat16)), 2, folder="here")
    assert_same(weights()["w"] + 4, result.arrays.to_torch_state_dict()["w"])
    assert strategy.saved == ("here", [5, 7])
    assert {record.count_bytes() // 4096 for record in grid.sent + grid.replied} == {2}


def test_a_server_without_the_wrapper_gets_ordinary_records():
    grid = Grid(client(1, [Mod()]), client(3, [Mod()], array_record, torch.bfloat16))
    result = FedAvg().start(grid, ArrayRecord(weights()), 1)
    assert_same(weights()["w"] + 2, result.arrays.to_torch_state_dict()["w"])


def test_arrays_of_the_apps_own_stype_pass_as_they_are():
    sealed = Array("float32", (1,), "encrypted", b"secret")
    record, seen = array_record(weights()), []
    record["sealed"] = sealed

    def app(message, context):
        seen.append(message.content["arrays"])
        return Message(message.content, reply_to=message)

    reply = Mod()(Message(RecordDict({"arrays": record}), 2, "train"), None, app)
    assert list(seen[0]) == ["w", "b", "sealed"]
    assert seen[0]["sealed"] == reply.content["arrays"]["sealed"] == sealed


def damaged(state):
    data = tp.encode(state)[:-1]
    return ArrayRecord({"tensorpost": Array("uint8", (len(data),), "tensorpost", data)})


@pytest.mark.parametrize(
    ("record", "why"),
    [
        (damaged, "left out"),
        (lambda state: array_record({"w": "text"}), "only dense arrays"),
        (lambda state: array_record({"w": torch.ones(99_999)}), "max_bytes"),
    ],
)
def test_a_bad_reply_is_left_out(record, why, caplog):
    def spoil(message, context, call_next):
        reply = call_next(message, context)
        reply.content["arrays"] = record(weights())
        return reply

    def fail(message, context, call_next):
        return Message(Error(0, "out of memory"), reply_to=message)

    grid = Grid(client(1, [Mod()]), client(5, [spoil, Mod()]), client(9, [Mod(), fail]))
    strategy = Strategy(FedAvg(fraction_evaluate=0), limits=tp.Limits(max_bytes=99_999))
    result = strategy.start(grid, ArrayRecord(weights()), 1)
    assert_same(weights()["w"] + 1, result.arrays.to_torch_state_dict()["w"])
    assert why in caplog.text and "node 3" in caplog.text


def test_wrong_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="8 or 4"):
        Mod(quantize=3)
    with pytest.raises(ValueError, match="compress"):
        Strategy(FedAvg(), compress="false")
    with pytest.raises(TypeError, match=r"FedAvg\(\)"):
        Strategy(FedAvg)
