"""What goes with the weights of a transformers model: its initialiser, its configs, and its folder on the hub."""

import copy
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stageplan.errors import InputError

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def enclosing_initialisers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], object]]:
    """For each module, the `_init_weights` of the nearest model around it that has one."""
    found: dict[nn.Module, Any] = {}
    for module in model.modules():
        if hasattr(module, "_init_weights"):
            found.update(dict.fromkeys(module.modules(), module._init_weights))
    return found


def save_configs(model: nn.Module, folder: Path, dtype: torch.dtype | None) -> str:
    """Returns what was left out, and why. A config that is refused is no reason to lose the weights."""
    faults = []
    for name in ("config", "generation_config"):
        config: Any = getattr(model, name, None)
        if not hasattr(config, "save_pretrained"):
            continue
        try:
            config = copy.deepcopy(config)
            if name == "config":
                config.architectures, config.dtype = [type(model).__name__], next(model.parameters()).dtype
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


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def download_weights(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise InputError(f"There is no folder {name}, and a hub name needs `pip install stageplan[hf]`.") from error
    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", INDEX]))
    except Exception as error:  # the hub's client raises many kinds
        raise FileNotFoundError(
            f"there is no such folder, and the Hugging Face hub gives no model of that name ({type(error).__name__}). "
            "Check the name, and log in if the model is gated."
        ) from error
