"""`enable`: in NVFlare's simulator, and its failures with the engine replaced by a stand-in."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nvflare.apis.dxo import DXO, DataKind
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import FLContextKey, ReservedKey, ReturnCode
from nvflare.apis.fl_context import FLContext
from nvflare.apis.shareable import Shareable, make_copy, make_reply
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.np.recipes import NumpyFedAvgRecipe
from nvflare.fuel.utils import fobs

import tensorpost as tp
from tensorpost.integrations._nvflare_job import Transport
from tensorpost.integrations.nvflare import enable
from tensorpost.testing import assert_same
from tests.support.fobs_setup import register_nvflare_decomposers
from tests.support.frameworks import only_in_ci, running_family
from tests.support.processes import ROOT

JOB = ROOT / "tests/integrations/nvflare_job"


def simulate(folder, *arguments):
    folder.mkdir()
    command = [sys.executable, "job.py", folder, *arguments]
    with running_family(command, folder / "log", cwd=JOB) as job:
        assert job.wait(280) == 0, (folder / "log").read_text()[-5000:]
    losses = [(folder / f"site-{site}.losses").read_text().split() for site in (1, 2)]
    (model,) = folder.glob("job/server/**/FL_global_model.pt")
    return losses, torch.load(model, weights_only=True)["model"], (folder / "log").read_text()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_fedavg_has_the_same_losses_and_the_same_model(tmp_path):
    only_in_ci("NVFlare's simulator")
    losses, model, _ = simulate(tmp_path / "stock")
    our_losses, our_model, log = simulate(tmp_path / "ours", "tensorpost")
    assert our_losses == losses and [len(set(site)) for site in losses] == [2, 2]
    assert_same(model, our_model)
    assert log.count("received by all") == 8  # two rounds, two sites, two directions


def recipe():
    return NumpyFedAvgRecipe(model=[1.0], min_clients=2, train_script=str(JOB / "train.py"))


def test_an_exported_job_names_the_component_and_holds_none_of_our_source(tmp_path):
    job = recipe()
    job.set_per_site_config({"north": {}, "south": {}})
    enable(job, compress=True)
    job.export(str(tmp_path))
    found = [
        component["args"]
        for path in sorted(tmp_path.glob("**/config_fed_*.json"), key=lambda path: path.name)
        for component in json.loads(path.read_text())["components"]
        if component["path"] == "tensorpost.integrations._nvflare_job.Transport"
    ]
    assert found == [{"on_server": False, "compress": True}] * 2 + [{"on_server": True}]
    assert not list(tmp_path.glob("**/tensorpost"))


def test_wrong_calls_are_refused():
    job = recipe()
    with pytest.raises(TypeError, match="Recipe"):
        enable(NumpyFedAvgRecipe)
    with pytest.raises(ValueError, match="8 or 4"):
        enable(job, quantize=3)
    enable(job)
    with pytest.raises(ValueError, match="already"):
        enable(job)


def test_nvflares_own_classes_travel():
    enable(recipe())
    dxo = DXO(DataKind.WEIGHTS, {"w": torch.ones(3).bfloat16()}, {"steps": 3})
    model = FLModel("DIFF", {"w": np.arange(3.0)}, metrics={"loss": 0.5}, current_round=2)
    got = tp.decode(tp.encode([dxo.to_shareable(), dxo, model]))
    assert [type(value) for value in got] == [Shareable, DXO, FLModel]
    assert_same([dxo.to_shareable(), vars(dxo), vars(model)], [got[0], *map(vars, got[1:])])


class Side:
    """The server or a site: a `Transport`, and as much of an engine as it uses."""

    def __init__(self, name, sides, **options):
        self.name, self.sides, self.panics, self.lost = name, sides, [], []
        self.transport = Transport(name == "server", **options)
        self.fire(EventType.START_RUN)

    def new_context(self):
        context = FLContext()
        context.put(ReservedKey.ENGINE, self, private=True, sticky=False)
        return context

    def register_aux_message_handler(self, topic, handler):
        self.sides[self.name, topic] = handler

    def send_aux_request(self, targets, topic, request, timeout, context):
        if self.lost:
            return self.lost.pop()
        handler = self.sides[targets[0], topic]
        return {targets[0]: sent(handler(topic=topic, request=sent(request), fl_ctx=None))}

    def fire_event(self, event, context):
        if event == EventType.FATAL_SYSTEM_ERROR:
            self.panics.append(context.get_prop(FLContextKey.EVENT_DATA))

    def fire(self, event, shareable=None, context=None):
        context, peer = context or self.new_context(), FLContext()
        peer.put(ReservedKey.IDENTITY_NAME, "site", private=False, sticky=False)
        context.set_peer_context(peer)
        for key in (FLContextKey.TASK_DATA, FLContextKey.TASK_RESULT):
            context.set_prop(key, shareable, private=True, sticky=False)
        self.transport.handle_event(event, context)
        return shareable


def sent(shareable):
    return fobs.loads(fobs.dumps(shareable))


def federation(**site_options):
    register_nvflare_decomposers()
    sides = {}
    server, site = Side("server", sides), Side("site", sides, **site_options)

    def send_result(result, task=None):
        """In answer to a task, by default an empty one from the server."""
        context = site.new_context()
        task = task or server.fire(EventType.AFTER_TASK_DATA_FILTER, Shareable())
        site.fire(EventType.BEFORE_TASK_DATA_FILTER, task, context)
        return sent(site.fire(EventType.AFTER_TASK_RESULT_FILTER, make_copy(result), context))

    return SimpleNamespace(
        server=server,
        site=site,
        send_task=lambda task: sent(server.fire(EventType.AFTER_TASK_DATA_FILTER, make_copy(task))),
        take_task=lambda task: site.fire(EventType.BEFORE_TASK_DATA_FILTER, task),
        send_result=send_result,
        take_result=lambda result: server.fire(EventType.BEFORE_TASK_RESULT_FILTER, result),
    )


def large():
    return DXO(DataKind.WEIGHTS, {"w": torch.linspace(0, 1, 3_000_000)}).to_shareable()


def test_arrays_come_in_pieces_and_a_lost_request_is_made_again():
    job, task = federation(), large()
    message = job.send_task(task)
    assert len(fobs.dumps(message)) < 2000
    job.site.lost = [{}, {"server": make_reply(ReturnCode.TIMEOUT)}]
    assert_same(task, job.take_task(message))
    assert not job.site.lost and job.site.transport.requires_materialized_task_result("train")


def test_a_site_may_change_its_model_once_it_has_replied():
    job, result = federation(compress=True), large()
    message = job.send_result(result)
    result["DXO"]["data"]["w"].zero_()
    assert_same(large(), job.take_result(message))


def test_a_quantized_result_is_close():
    job = federation(quantize=8)
    got = job.take_result(job.send_result(large()))["DXO"]["data"]["w"]
    assert 0 < (got - large()["DXO"]["data"]["w"]).abs().max() < 0.01


def test_a_peer_that_asked_gets_an_ordinary_result():
    job = federation(quantize=8)
    assert "tensorpost" in job.send_result(large())
    assert_same(large(), job.send_result(large(), Shareable({"from": "another site"})))


def test_a_reply_with_only_headers_passes_as_it_is():
    job, reply = federation(), make_reply(ReturnCode.EXECUTION_EXCEPTION)
    assert job.send_result(reply) == reply == job.take_result(sent(reply))


def test_a_task_that_cannot_travel_ends_the_job():
    job = federation()
    assert list(job.send_task(Shareable({"lock": object()}))) == ["__headers__"]
    assert "lock" in job.server.panics[0]
    message = job.send_task(large())
    job.take_task(sent(message))
    job.take_task(message)  # its arrays ended with the first download
    assert "no longer has" in job.site.panics[0]


@pytest.mark.parametrize("message", [b"junk", tp.encode([1]), tp.encode({"__headers__": {}}), 5])
def test_a_bad_result_fails_only_its_site(message):
    job = federation()
    result = job.take_result(Shareable({"tensorpost": message}))
    assert result.get_return_code() == ReturnCode.TASK_RESULT_FILTER_ERROR
    assert list(result) == ["__headers__"] and not job.server.panics
