"""What goes with the weights of a transformers or diffusers model: its initialiser, its configs, and its files."""

import copy
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from stageplan.errors import InputError


def is_of_diffusers(model: nn.Module) -> bool:
    return hasattr(model, "register_to_config")


class FileNames:
    """Those under which the model's `from_pretrained` looks for its weights."""

    def __init__(self, model: nn.Module) -> None:
        self.stem = "diffusion_pytorch_model" if is_of_diffusers(model) else "model"
        self.single, self.index = f"{self.stem}.safetensors", f"{self.stem}.safetensors.index.json"

    def shard(self, number: int, count: int) -> str:
        return f"{self.stem}-{number + 1:05}-of-{count:05}.safetensors"

    def __contains__(self, name: str) -> bool:
        return name == self.index or bool(re.fullmatch(rf"{self.stem}(-\d{{5}}-of-\d{{5}})?\.safetensors", name))


def enclosing_initialisers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], object]]:
    """For each module, the `_init_weights` of the nearest model around it that has one."""
    found: dict[nn.Module, Any] = {}
    for module in model.modules():
        if hasattr(module, "_init_weights"):
            found.update(dict.fromkeys(module.modules(), module._init_weights))
    return found


def save_configs(model: nn.Module, folder: Path, dtype: torch.dtype | None) -> str:
    """Returns what was left out, and why. A config that is refused is no reason to lose the weights."""
    if is_of_diffusers(model):
        cast(Any, model).save_config(folder)
    faults = []
    for name in ("config", "generation_config"):
        config: Any = getattr(model, name, None)
        if not hasattr(config, "save_pretrained"):
            continue
        try:
            config = copy.deepcopy(config)
            if name == "config":
                config.architectures, config.dtype = [type(model).__name__], next(model.parameters()).dtype
                vars(config).pop("quantization_config", None)  # of the files that the weights came from
                if dtype:
                    _set_dtype(config, dtype)
            config.save_pretrained(folder)
        except OSError:
            raise
        except Exception as error:
            (folder / f"{name}.json").unlink(missing_ok=True)
            faults.append(f"model.{name} could not be saved with them: {' '.join(str(error).split())[:400]}")
    return " ".join(faults)


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    """transformers builds each part of a model, such as its vision tower, in the dtype of that part's config."""
    config.dtype = dtype
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            _set_dtype(part, dtype)


def fp8_block(model: nn.Module, folder: Path) -> Sequence[int] | None:
    """The size of the blocks that share a scale, by the config beside the weights, or else by the model's."""
    settings = getattr(getattr(model, "config", None), "quantization_config", None)
    if (folder / "config.json").is_file():
        settings = json.loads((folder / "config.json").read_bytes()).get("quantization_config", settings)
    return dict(settings or {}).get("weight_block_size")


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def download_weights(name: str, files: FileNames) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise InputError(f"There is no folder {name}, and a hub name needs `pip install stageplan[hf]`.") from error
    try:
        return Path(snapshot_download(name, allow_patterns=[f"{files.stem}*.safetensors", files.index, "config.json"]))
    except Exception as error:  # the hub's client raises many kinds
        raise FileNotFoundError(
            f"there is no such folder, and the Hugging Face hub gives no model of that name ({type(error).__name__}). "
            "Check the name, and log in if the model is gated."
        ) from error
