"""Reads a model's weights from safetensors files, a tensor at a time."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from stageplan.errors import InputError

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


class WeightFiles:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        """`source` is a safetensors file, a folder as `save_pretrained` writes one, or a name on the Hugging Face hub."""
        self.source = source
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        try:
            for path in _paths(source):
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        self._files[key], self.shapes[key] = path, tuple(file.get_slice(key).get_shape())
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise InputError(f"Cannot read the weights {source}: {type(error).__name__}: {error}") from error

    def find(self, names: Sequence[str], base_prefix: str) -> str | None:
        """The key of a tensor that the model has under `names`."""
        return next((key for name in names for key in _spellings(name, base_prefix) if key in self._files), None)

    def read(self, key: str) -> torch.Tensor:
        """The file is mapped, so only the parts that are used get read, and they are freed with the tensor."""
        with safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)


def _paths(source: str | os.PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        if (
            not isinstance(source, str)
            or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
            or path.suffix == ".safetensors"
        ):
            raise FileNotFoundError("there is no such file or folder")
        path = _download(source)
    if (path / SINGLE).is_file():
        return [path / SINGLE]
    if not (path / INDEX).is_file():
        raise FileNotFoundError(f"the folder has neither {SINGLE} nor {INDEX}")
    return [path / name for name in sorted(set(json.loads((path / INDEX).read_bytes())["weight_map"].values()))]


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError as error:
        raise InputError(f"There is no folder {name}, and a hub name needs `pip install stageplan[hf]`.") from error
    return Path(snapshot_download(name, allow_patterns=["model*.safetensors", INDEX]))


def _spellings(name: str, base_prefix: str) -> Iterator[str]:
    """As it is; without a peft wrapper's parts; as the base model alone, or one with a head, was saved; and as old BERTs were."""
    unwrapped = re.sub(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\.", "", name)
    for spelling in (name, unwrapped, unwrapped.removeprefix(f"{base_prefix}."), f"{base_prefix}.{unwrapped}"):
        yield spelling
        yield spelling.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
