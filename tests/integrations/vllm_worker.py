"""What test_vllm.py runs beside vLLM's wheel, in the part of a worker.

vLLM's layerwise reload needs most of its dependencies, so a stand-in takes its place here. Like the
real one, it leaves garbage in a fused parameter that gets only some of its parts.
examples/vllm_weight_sync.py runs the real one.
"""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm.config.weight_transfer import WeightTransferConfig
from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.plugins import load_general_plugins

import tensorpost as tp
from tests.support.processes import eventually
from tests.support.versions import stored_files

NAMES = ["embed.weight", *(f"layers.{n}.{part}.weight" for n in (0, 1) for part in "qk")]


class Model(torch.nn.Module):
    """It fuses each layer's q and k, and stores them transposed."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Parameter(torch.zeros(64, 64))
        self.fused = torch.nn.ParameterList(torch.zeros(64, 128) for _ in range(2))
        self.is_reloading, self.given, self.fails_at = False, [], None

    def load_weights(self, weights):
        assert self.is_reloading
        self.given, loaded = [], set()
        for name, weight in weights:
            if name == self.fails_at:
                raise MemoryError
            self.given.append(name)
            if name == "embed.weight":
                self.embed.data.copy_(weight)
                loaded.add("embed")
                continue
            _, layer, part, _ = name.split(".")
            if f"fused.{layer}" not in loaded:
                self.fused[int(layer)].data.fill_(torch.nan)
            self.fused[int(layer)].data.chunk(2, 1)["qk".index(part)].copy_(weight.t())
            loaded.add(f"fused.{layer}")
        return loaded

    def forward(self):
        parts = [part.t() for fused in self.fused for part in fused.chunk(2, 1)]
        return dict(zip(NAMES, [self.embed, *parts], strict=True))

    def compute_logits(self):
        return 0


class Job:
    def __init__(self, folder, workers=1, key=None, **settings):
        self.folder, self.model = folder, Model()
        self.weights = {name: torch.randn(64, 64) for name in NAMES}
        self.publisher = tp.Publisher(folder, "policy", key=key)
        config = SimpleNamespace(
            parallel_config=SimpleNamespace(world_size=workers, data_parallel_size=1),
            model_config=SimpleNamespace(quantization=None),
        )
        self.engine = WeightTransferEngineFactory.create_engine(
            WeightTransferConfig(backend="tensorpost"), config, torch.device("cpu"), self.model
        )
        info = {"place": str(folder), "topic": "policy", "key": key and key.hex(), **settings}
        self.engine.init_transfer_engine(self.engine.parse_init_info(info))

    def publish(self, *names, **options):
        for name in names:
            self.weights[name][0] += 1
        return self.publisher.publish(self.weights, **options)

    def update(self, **info):
        self.engine.start_weight_update()
        self.engine.update_weights(info)
        self.engine.finish_weight_update()
        return self.engine.version

    def serves(self, weights=None):
        return tp.digest(self.model()) == tp.digest(weights or self.weights)

    def refuses_to_serve(self):
        for entrance in (self.model, self.model.compute_logits):
            with pytest.raises(RuntimeError, match="mix of versions"):
                entrance()
        return self.engine.version is None


def it_downloads_while_the_model_serves_and_reports_its_version(folder):
    from tensorpost.integrations.vllm import WorkerExtension, register

    register()  # a second time
    job, worker = Job(folder, key=bytes(16)), WorkerExtension()
    assert isinstance(job.engine, WeightTransferEngine) and worker.tensorpost_version() is None
    worker.weight_transfer_engine = job.engine
    for _ in range(3):
        before, version = tp.decode(tp.encode(job.model())), job.publish(*NAMES)
        eventually(lambda: job.engine._staging._subscriber.version == version)  # noqa: B023
        assert job.serves(before)
        hidden = folder.rename(folder.with_name("hidden"))
        assert job.update() == worker.tensorpost_version() == version and job.serves()
        hidden.rename(folder)
    job.publish("embed.weight", version=1, rewind=True)
    assert job.update(version=1) == 1 and job.serves() and job.model.given == NAMES
    job.engine.shutdown()
    with pytest.raises(ValueError, match="init_weight_transfer_engine first"):
        job.update()


def it_may_reload_only_the_layers_that_changed(folder):
    job = Job(folder, only_changed=True)
    job.publish()
    assert job.update() == 1 and job.model.given == NAMES
    job.publish("layers.1.k.weight")
    job.publish("layers.1.k.weight")
    assert job.update() == 3 and job.serves() and job.model.given == NAMES[3:]
    job.model.given = []
    assert job.update() == 3 and not job.model.given


def a_version_that_cannot_be_verified_leaves_the_model_as_it_was(folder):
    job = Job(folder, timeout=0.2)
    job.publish()
    job.update()
    before, files = tp.decode(tp.encode(job.weights)), stored_files(folder, "policy")
    with job.engine._staging.lock:
        job.publish(*NAMES)
        for name in stored_files(folder, "policy") - files:
            os.remove(folder / name)
    for info, error in ({}, tp.ExpiredError), ({"version": 7}, tp.TransferTimeoutError):
        with pytest.raises(error):
            job.update(**info)
    for value, text in ({"model": before}, "select"), ({NAMES[1]: before[NAMES[1]]}, "lacks"):
        job.publisher.publish(value)
        with pytest.raises(tp.DecodeError, match=text):
            job.update()
    assert job.engine.version == 1 and job.serves(before)


def a_model_that_may_be_mixed_does_not_serve_until_an_update_succeeds(folder):
    job = Job(folder, only_changed=True)
    job.publisher.publish({name: job.weights[name] for name in NAMES[1:]})
    with pytest.raises(tp.DecodeError, match="no weights for 'embed'"):
        job.update()
    assert job.refuses_to_serve()
    assert job.publish() == job.update() and job.serves()
    job.publish(*NAMES[:2])
    job.model.fails_at = NAMES[2]
    with pytest.raises(MemoryError):
        job.update()
    job.model.fails_at = None
    assert job.refuses_to_serve() and job.update() == 3 and job.serves()


def several_workers_take_one_version_or_stop(folder):
    job = Job(folder, workers=2, timeout=0.2)
    job.publish()
    first = tp.decode(tp.encode(job.weights))
    job.publish(*NAMES)
    with pytest.raises(ValueError, match="pass one to update_weights"):
        job.update()
    assert job.update(version=1) == 1 and job.serves(first)
    with pytest.raises(tp.TransferTimeoutError):
        job.update(version=3)
    assert job.refuses_to_serve() and job.update(version=2) == 2 and job.serves()
    for wrong in ({"key": "secret"}, {"only_changed": "false"}):
        with pytest.raises(ValueError, match="must be"):
            job.engine.init_transfer_engine(
                job.engine.parse_init_info({"place": str(folder), "topic": "t", **wrong})
            )


def main(folder):
    torch.accelerator.synchronize = lambda: None  # as vLLM's own CPU worker does
    reload = SimpleNamespace(
        initialize_layerwise_reload=lambda model: setattr(model, "is_reloading", True),
        finalize_layerwise_reload=lambda model, config: setattr(model, "is_reloading", False),
    )
    sys.modules["vllm.model_executor.model_loader"] = SimpleNamespace(reload=reload)
    assert "tensorpost.integrations.vllm" not in sys.modules
    load_general_plugins()
    for check in (
        it_downloads_while_the_model_serves_and_reports_its_version,
        it_may_reload_only_the_layers_that_changed,
        a_version_that_cannot_be_verified_leaves_the_model_as_it_was,
        a_model_that_may_be_mixed_does_not_serve_until_an_update_succeeds,
        several_workers_take_one_version_or_stop,
    ):
        check(folder / check.__name__)
        print("passed:", check.__name__)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
