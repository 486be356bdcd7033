import argparse
import dataclasses
import pickle
import sys

import pytest
import safetensors.torch
import torch

import tensorpost as tp
from tensorpost.testing import assert_same
from tests.support.frameworks import only_in_ci

only_in_ci("Lightning")

import lightning  # noqa: E402
from lightning.pytorch import cli  # noqa: E402
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint  # noqa: E402
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO  # noqa: E402

from tensorpost.integrations.lightning import CheckpointIO, LightningCLI  # noqa: E402


class Model(lightning.LightningModule):
    def __init__(self, width, rate=0.05, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Linear(width, 1)
        )

    def training_step(self, batch, _):
        loss = torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]

    def on_load_checkpoint(self, checkpoint):
        self.loaded_epoch = checkpoint["epoch"]


class Data(lightning.LightningDataModule):
    def __init__(self, batch_size=8):
        super().__init__()
        self.save_hyperparameters()
        self.seen = 0

    def train_dataloader(self):
        self.seen += 1
        x = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
        pairs = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
        return torch.utils.data.DataLoader(pairs, self.hparams.batch_size)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.fixture(autouse=True)
def _no_torch_pickles(monkeypatch):
    monkeypatch.delattr(torch, "save")
    monkeypatch.delattr(torch, "load")


def fit(folder, epochs, *, plugin=None, resume=None, seed=0, model=None, **saving):
    torch.manual_seed(seed)
    best = ModelCheckpoint(folder, monitor="loss", **{"save_top_k": 2, "save_last": True} | saving)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=[plugin or CheckpointIO()],
        callbacks=[best, EarlyStopping("loss", patience=9)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model or Model(6), datamodule=Data(4), ckpt_path=resume)
    return trainer


def state(trainer):
    schedule = trainer.lr_scheduler_configs[0].scheduler
    return [part.state_dict() for part in (trainer.model, trainer.optimizers[0], schedule)]


@pytest.mark.parametrize("wrap", [lambda plugin: plugin, AsyncCheckpointIO])
def test_a_resumed_run_is_the_whole_run_bit_for_bit(tmp_path, wrap):
    whole = fit(tmp_path / "whole", 4)
    fit(tmp_path / "halves", 2, plugin=wrap(CheckpointIO()))
    resumed = fit(tmp_path / "halves", 4, resume=tmp_path / "halves/last.ckpt", seed=1)
    assert resumed.global_step == whole.global_step == 32
    assert_same(state(whole), state(resumed))


def test_a_run_that_began_with_lightnings_own_files_goes_on_bit_for_bit(tmp_path, monkeypatch):
    whole = fit(tmp_path / "whole", 4)
    monkeypatch.setattr(torch, "save", torch.serialization.save, raising=False)
    fit(tmp_path / "halves", 2, plugin=TorchCheckpointIO())
    resumed = fit(tmp_path / "halves", 4, resume=tmp_path / "halves/last.ckpt", seed=1)
    assert_same(state(whole), state(resumed))


def test_the_top_k_are_kept_as_safetensors_files(tmp_path):
    best = fit(tmp_path, 5).checkpoint_callback
    assert len(best.best_k_models) == 2
    assert set(map(str, tmp_path.iterdir())) == {*best.best_k_models, best.last_model_path}
    assert "state_dict.net.0.weight" in safetensors.torch.load_file(best.best_model_path)


def test_a_module_and_its_data_are_made_from_a_checkpoint(tmp_path):
    trained, path, plugin = fit(tmp_path, 1).model, tmp_path / "last.ckpt", CheckpointIO()
    model = plugin.load_from_checkpoint(Model, path, rate=0.5)
    assert (model.hparams.width, model.hparams.rate, model.loaded_epoch) == (6, 0.5, 0)
    assert_same(trained.state_dict(), model.state_dict())
    assert plugin.load_from_checkpoint(Model, path, map_location="meta").device.type == "meta"
    data = plugin.load_from_checkpoint(Data, path)
    assert (data.hparams.batch_size, data.seen) == (4, 1)

    class Other(Data):
        pass

    assert plugin.load_from_checkpoint(Other, path).seen == 0

    class Larger(Model):
        def configure_model(self):
            self.head = torch.nn.Linear(1, 1)

    with pytest.raises(RuntimeError, match=r"head\.weight"):
        plugin.load_from_checkpoint(Larger, path)
    larger = plugin.load_from_checkpoint(Larger, path, strict=False)
    assert_same(trained.net.state_dict(), larger.net.state_dict())


class FromConfig(Model):
    def __init__(self, config):
        super(Model, self).__init__()
        self.save_hyperparameters(config)
        self.net = torch.nn.Linear(4, 1)


class FromKeywords(Model):
    def __init__(self, **settings):
        super(Model, self).__init__()
        self.save_hyperparameters()
        self.net, self.settings = torch.nn.Linear(4, 1), settings


@pytest.mark.parametrize(
    "make",
    [
        lambda: FromConfig(argparse.Namespace(rate=0.25)),
        lambda: FromConfig({"rate": 0.25}),
        lambda: FromKeywords(rate=0.25),
    ],
)
def test_each_way_of_saving_hyperparameters_loads(tmp_path, make):
    trained = fit(tmp_path, 1, model=make()).model
    model = CheckpointIO().load_from_checkpoint(type(trained), tmp_path / "last.ckpt")
    assert dict(model.hparams) == {"rate": 0.25}
    assert_same(trained.state_dict(), model.state_dict())


def test_the_import_paths_of_lightning_cli_are_left_out(tmp_path):
    saved = {"rate": 0.1, "_instantiator": "lightning.pytorch.cli.instantiate_module"}
    checkpoint = {"state_dict": FromKeywords().state_dict(), "epoch": 0, "hyper_parameters": saved}
    tp.save(checkpoint, tmp_path / "cli.ckpt")
    model = CheckpointIO().load_from_checkpoint(FromKeywords, tmp_path / "cli.ckpt")
    assert model.settings == {"rate": 0.1}


@dataclasses.dataclass
class Extra:
    note: str


def test_other_types_need_a_registry_or_pickle(tmp_path, registry):
    path = tmp_path / "last.ckpt"
    with pytest.raises(tp.EncodeError, match="Extra"):
        fit(tmp_path, 1, model=Model(2, extra=Extra("a")))
    pickling = CheckpointIO(allow_pickle=True)
    fit(tmp_path, 1, model=Model(2, extra=Extra("a")), plugin=pickling)
    assert pickling.load_from_checkpoint(Model, path).hparams.extra == Extra("a")
    with pytest.raises(tp.DecodeError, match="pickle"):
        pickling.load_checkpoint(path, weights_only=True)
    registry.register(Extra)
    signing = CheckpointIO(registry=registry, key=bytes(16))
    signing.save_checkpoint({"extra": Extra("b")}, path)
    assert signing.load_checkpoint(path) == {"extra": Extra("b")}
    with pytest.raises(tp.DecodeError):
        CheckpointIO(registry=registry, key=b"x" * 16).load_checkpoint(path)


def test_fabric_saves_and_loads_on_any_filesystem():
    fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    saved, loaded = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    fabric.save("memory://fabric/state.ckpt", {"model": saved, "step": 7})
    assert fabric.load("memory://fabric/state.ckpt", {"model": loaded}) == {"step": 7}
    assert_same(saved.state_dict(), loaded.state_dict())


def test_bad_files_and_options_are_refused(tmp_path):
    plugin, path = CheckpointIO(), tmp_path / "a.ckpt"
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint(path)
    plugin.save_checkpoint({"w": torch.ones(100)}, path)
    with pytest.raises(TypeError, match="one device"):
        plugin.load_checkpoint(path, {"cuda:0": "cpu"})
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(tp.CorruptError):
        plugin.load_checkpoint(path)
    with pytest.raises(ValueError, match="key must be"):
        CheckpointIO(key="short")


class BestInItsSecondEpoch(Model):
    def log(self, name, value, **options):
        super().log(name, abs(self.current_epoch - 1.0), **options)


def test_a_save_to_the_last_link_leaves_its_target_alone(tmp_path):
    last, saving = tmp_path / "last.ckpt", {"save_last": "link", "save_top_k": 1}
    fit(tmp_path, 2, model=BestInItsSecondEpoch(2), **saving)
    best = last.resolve()
    fit(tmp_path, 4, model=BestInItsSecondEpoch(2), resume=last, **saving)
    assert set(tmp_path.iterdir()) == {best, last}
    assert tp.load(best)["epoch"] == 1 < tp.load(last)["epoch"]


class Typed(Model):
    def __init__(self, width: int = 2, rate: float = 0.05, extra: str = "none"):
        super().__init__(width, rate, extra)


class TypedData(Data):
    def __init__(self, batch_size: int = 8):
        super().__init__(batch_size)


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
@pytest.mark.parametrize("by_name", [False, True])
def test_the_command_line_resumes_from_ckpt_path(tmp_path, monkeypatch, by_name):
    monkeypatch.chdir(tmp_path)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}

    def fit_for(epochs, *more, kind=LightningCLI):
        args = ["fit", f"--trainer.max_epochs={epochs}", "--seed_everything=false"]
        args += [f"--model={__name__}.Typed"] * by_name
        options = {"trainer_defaults": quiet | {"accelerator": "cpu"}, "save_config_callback": None}
        return kind(None if by_name else Typed, TypedData, args=[*args, *more], **options)

    path = fit_for(1, "--model.width=5").trainer.checkpoint_callback.best_model_path
    resumed = fit_for(2, f"--ckpt_path={path}")
    assert (resumed.model.hparams.width, resumed.trainer.global_step) == (5, 8)
    assert resumed.model.loaded_epoch == 0

    path = resumed.trainer.checkpoint_callback.best_model_path
    forged = tp.load(path)
    forged["hyper_parameters"]["extra"] = {"class_path": "this.s"}
    tp.save(forged, "forged.ckpt")
    with pytest.raises(ValueError, match="must not choose"):
        fit_for(3, "--ckpt_path=forged.ckpt")
    assert "this" not in sys.modules

    monkeypatch.setattr(torch, "load", torch.serialization.load, raising=False)
    with pytest.raises((pickle.UnpicklingError, IndexError, KeyError, ValueError, RuntimeError)):
        fit_for(3, f"--ckpt_path={path}", kind=cli.LightningCLI)
