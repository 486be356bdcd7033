"""Lightning's checkpoints as verified safetensors files, with no pickle."""

from __future__ import annotations

import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import tensorpost as tp

try:
    import torch
    from lightning.pytorch import LightningDataModule, cli
    from lightning.pytorch.plugins import CheckpointIO as AnyCheckpointIO
    from lightning.pytorch.plugins import TorchCheckpointIO
except ImportError as error:
    raise ImportError('this module needs Lightning: pip install "tensorpost[lightning]"') from error

__all__ = ["CheckpointIO", "LightningCLI"]

Module = TypeVar("Module")
Location = str | os.PathLike[str]

# LightningCLI stores import paths under these names, and a checkpoint must not choose an import.
_IMPORT_PATHS = ("_instantiator", "_class_path")
_DOTTED_NAME = re.compile(r"(?<![\w./-])[^\W\d]\w*(?:\.\w+)+")


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """A plugin for `Trainer` and `Fabric` that calls `tensorpost.save` and `tensorpost.load`.

    Args:
        registry: The types that a checkpoint may hold. By default, the global registry.
        key: A secret of at least 16 bytes, with which checkpoints are signed and checked.
        allow_pickle: Pickle what is not registered. Loading such a checkpoint can run code.

    Example:
        `Trainer(plugins=[CheckpointIO()])`
    """

    def __init__(
        self,
        *,
        registry: tp.Registry | None = None,
        key: bytes | None = None,
        allow_pickle: bool = False,
    ) -> None:
        super().__init__()
        self._options: dict[str, Any] = {
            "registry": registry,
            "key": key,
            "allow_pickle": allow_pickle,
        }
        tp.encode(None, **self._options)  # refuses a wrong option now, not after the first epoch

    def save_checkpoint(
        self,
        checkpoint: dict[str, Any],
        path: Location,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the checkpoint atomically. `storage_options` are fsspec's, for a URL."""
        if not os.path.islink(path):
            tp.save(checkpoint, path, storage_options=storage_options, **self._options)
            return
        # `save` writes through a link. Here that is `last.ckpt`, and leads to a checkpoint that
        # Lightning means to keep, so the link itself is replaced, as Lightning's own plugin does.
        beside = f"{os.fspath(path)}.{os.urandom(8).hex()}.tmp"
        tp.save(checkpoint, beside, **self._options)
        os.replace(beside, path)

    def load_checkpoint(
        self, path: Location, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read a checkpoint, and verify it.

        Args:
            path: A file or an fsspec URL.
            map_location: The device of the tensors. By default, the CPU.
            weights_only: True refuses pickles, even if the plugin has `allow_pickle=True`.
        """
        if not isinstance(map_location, str | torch.device | None):
            raise TypeError('map_location must be one device, such as "cpu" or "cuda:0"')
        options = {**self._options, "allow_pickle": False} if weights_only else self._options
        checkpoint: dict[str, Any] = tp.load(path, device=map_location, **options)
        return checkpoint

    def load_from_checkpoint(
        self,
        cls: type[Module],
        path: Location,
        /,
        *,
        map_location: Any = None,
        strict: bool | None = None,
        **arguments: Any,
    ) -> Module:
        """Do what `cls.load_from_checkpoint(path)` does, which itself ignores plugins.

        Args:
            cls: Your `LightningModule` or `LightningDataModule` class.
            path: A checkpoint that this plugin wrote.
            map_location: The device of the model. By default, the CPU.
            strict: Whether the keys must match. By default, the module's `strict_loading`.
            **arguments: For `cls`, beside or in place of the saved hyperparameters.

        Example:
            `model = CheckpointIO().load_from_checkpoint(MyModel, "last.ckpt", rate=0.01)`
        """
        checkpoint = self.load_checkpoint(path)
        module: Any = cls(**_saved_arguments(cls, checkpoint, arguments))
        if isinstance(module, LightningDataModule):
            if cls.__qualname__ in checkpoint:
                module.load_state_dict(checkpoint[cls.__qualname__])
        else:
            module.configure_model()
            module.on_load_checkpoint(checkpoint)
            strict = module.strict_loading if strict is None else strict
            module.load_state_dict(checkpoint["state_dict"], strict=strict)
            module.to(map_location or "cpu")
        loaded: Module = module
        return loaded


class LightningCLI(cli.LightningCLI):  # type: ignore[misc]
    """Lightning's command line, for checkpoints that `CheckpointIO` wrote.

    Lightning's own reads the hyperparameters of `--ckpt_path` with `torch.load`, whatever the
    plugins are, and so fails. This one reads them with the plugin, and gives that to the trainer.

    Args:
        *args: The arguments of Lightning's `LightningCLI`.
        checkpoint_io: The plugin. By default, `CheckpointIO()`.
        **kwargs: The keyword arguments of Lightning's `LightningCLI`.

    Example:
        `LightningCLI(MyModel, MyDataModule)`, and then `python train.py fit --ckpt_path last.ckpt`
    """

    config: Any

    def __init__(
        self, *args: object, checkpoint_io: CheckpointIO | None = None, **kwargs: object
    ) -> None:
        self._checkpoint_io = checkpoint_io or CheckpointIO()
        super().__init__(*args, **kwargs)

    def instantiate_trainer(self, **kwargs: object) -> object:
        """Make the trainer, with the plugin unless its configuration names one for checkpoints."""
        configured = self._get(self.config_init, "trainer", default={}).get("plugins")
        given = kwargs.get("plugins", configured) or []
        plugins = given if isinstance(given, list) else [given]
        if not any(isinstance(plugin, AnyCheckpointIO) for plugin in plugins):
            kwargs["plugins"] = [*plugins, self._checkpoint_io]
        return super().instantiate_trainer(**kwargs)

    def _parse_ckpt_path(self) -> None:
        """Configure the model from the hyperparameters in `--ckpt_path`, if that is a file."""
        command = self.config.get("subcommand")
        path = command and self.config[command].get("ckpt_path")
        if not path or not os.path.isfile(path):
            return
        outline = tp.load(path, lazy=True, **self._checkpoint_io._options)
        saved = dict(tp.fetch(outline.get("hyper_parameters", {})))
        saved.pop("_instantiator", None)
        configured = set(_DOTTED_NAME.findall(self.parser.dump(self.config, skip_none=False)))
        for name in sorted(set(_import_paths_in(saved)) - configured):
            raise tp.UsageError(
                f"the checkpoint's hyperparameters name {name!r}, and a checkpoint must not choose "
                "what is imported; pass the run's own config.yaml as --config, or that argument"
            )
        model = saved
        if "_class_path" in saved:
            model = {"class_path": saved.pop("_class_path"), "dict_kwargs": saved}
        if model:
            self.config = self.parser.parse_object({command: {"model": model}}, self.config)


def _import_paths_in(value: object) -> Iterator[str]:
    """Yield the texts that the command line's parser could import. This imports nothing."""
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _import_paths_in(item)
    elif isinstance(value, str):  # which the parser may read as YAML
        for name in _DOTTED_NAME.findall(value):
            package = name.partition(".")[0]
            if package in sys.modules or importlib.util.find_spec(package):
                yield name


def _saved_arguments(
    cls: Any, checkpoint: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any]:
    """The arguments of `cls`, from what `save_hyperparameters` kept."""
    parameters = inspect.signature(cls).parameters
    stored = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    saved = {name: value for name, value in stored.items() if name not in _IMPORT_PATHS}
    saved |= overrides
    # `save_hyperparameters(config)` keeps the items of one argument, and that argument's name.
    name = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME, "")
    if name in parameters and parameters[name].kind is not inspect.Parameter.VAR_KEYWORD:
        saved = {name: saved} | overrides
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return saved
    return {name: value for name, value in saved.items() if name in parameters}
