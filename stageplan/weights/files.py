"""Reads a model's weights from safetensors files, a tensor at a time."""

import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from stageplan.errors import InputError
from stageplan.weights.conversions import Conversion, Read, converted_keys

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
_PEFT_PARTS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\.")


class WeightFiles:
    def __init__(self, source: str | os.PathLike[str], model: nn.Module) -> None:
        """`source` is a safetensors file, a folder as `save_pretrained` writes one, or a Hugging Face name."""
        self.source, self._model = source, model
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        try:
            for path in _paths(source):
                _check_not_a_pointer(path)
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        self._files[key], self._shapes[key] = path, file.get_slice(key).get_shape()
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise InputError(f"Cannot read the weights {source}: {error}") from error

    @cached_property
    def _converted(self) -> dict[str, Conversion]:
        return dict(converted_keys(self._model, self._files))

    def find(self, names: Sequence[str]) -> str | None:
        """The key of a tensor that the model has under `names`."""
        prefix = getattr(self._model, "base_model_prefix", "")
        spellings = [spelling for name in names for spelling in _spellings(name, prefix)]
        direct = next((key for key in spellings if key in self._files), None)
        return direct or next((key for key in spellings if key in self._converted), None)

    def differs(self, key: str, other: str) -> bool:
        return key != other and not (self.shape(key) == self.shape(other) and self.read(key).equal(self.read(other)))

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._make(key, lambda stored: torch.empty(self._shapes[stored], device="meta")).shape)

    def read(self, key: str, rows: slice | None = None) -> torch.Tensor:
        """The tensor, or only `rows` of its dimension 0. Of a stack of experts, only those experts are read."""
        if rows is not None and key not in self._files and (part := self._converted[key].only(rows)):
            return part(self._read_stored)
        whole = self._make(key, self._read_stored)
        return whole if rows is None else whole[rows]

    def _make(self, key: str, read: Read) -> torch.Tensor:
        return read(key) if key in self._files else self._converted[key](read)

    def _read_stored(self, key: str) -> torch.Tensor:
        """The file is mapped, so only the parts that are used get read, and they are freed with the tensor."""
        with safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def _check_not_a_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise OSError(f"{path.name} is a git-lfs pointer, and not the weights. Run `git lfs pull` in its folder.")


def _paths(source: str | os.PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        if not isinstance(source, str) or not is_hub_name(source) or path.suffix == ".safetensors":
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
    try:
        return Path(snapshot_download(name, allow_patterns=["model*.safetensors", INDEX]))
    except Exception as error:  # the hub's client raises many kinds
        raise FileNotFoundError(
            f"there is no such folder, and the Hugging Face hub gives no model of that name ({type(error).__name__}). "
            "Check the name, and log in if the model is gated."
        ) from error


def _spellings(name: str, base_prefix: str) -> tuple[str, ...]:
    """As it is; without a peft wrapper's parts; and as the base model alone, or one with a head, would save it."""
    unwrapped = _PEFT_PARTS.sub("", name)
    return name, unwrapped, unwrapped.removeprefix(f"{base_prefix}."), f"{base_prefix}.{unwrapped}"
