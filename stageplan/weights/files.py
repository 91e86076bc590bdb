"""Reads a model's weights from safetensors files, a tensor at a time."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from stageplan.errors import InputError
from stageplan.integrations.conversions import Read, converted_keys
from stageplan.integrations.names import as_language_model, spellings
from stageplan.integrations.pretrained import FileNames, download_weights, fp8_block, is_hub_name
from stageplan.modules import named_tensors
from stageplan.weights.scaled import Stored, dequantised, with_scales

_LFS_POINTER = b"version https://git-lfs"
_UNPACKED = ("F64", "F32", "F16", "BF16", "C64", "I64", "BOOL")


class WeightFiles:
    def __init__(self, source: str | os.PathLike[str], model: nn.Module) -> None:
        """`source` is a safetensors file, a folder as `save_pretrained` writes one, or a Hugging Face name."""
        self.source, self._model = source, model
        stored: dict[str, Stored] = {}
        try:
            paths = _paths(source, FileNames(model))
            self._block = fp8_block(model, paths[0].parent)
            for path in paths:
                _check_not_a_pointer(path)
                with safe_open(path, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        entry = file.get_slice(key)
                        stored[key] = Stored(path, key, entry.get_shape(), entry.get_dtype())
        except (OSError, SafetensorError, ValueError, KeyError) as error:
            raise InputError(f"Cannot read the weights {source}: {error}") from error
        self._use(stored := with_scales(stored))
        of_text = as_language_model(stored)
        if of_text != stored:
            found = self._count_found()
            self._use(of_text)
            if self._count_found() <= found:
                self._use(stored)

    def _use(self, stored: Mapping[str, Stored]) -> None:
        self._files = stored
        self._converted = functools.cache(lambda: dict(converted_keys(self._model, stored)))

    def _count_found(self) -> int:
        return sum(self.find([name]) is not None for name, _ in self._model.named_parameters())

    def _spellings(self, names: Sequence[str]) -> list[str]:
        return [key for name in names for key in spellings(self._model, name)]

    def find(self, names: Sequence[str]) -> str | None:
        """The key of a tensor that the model has under `names`."""
        keys = self._spellings(names)
        direct = next((key for key in keys if key in self._files), None)
        return direct or next((key for key in keys if key in self._converted()), None)

    def check_not_quantised(self, names: Sequence[str]) -> None:
        """For a parameter of 16 bits or more. Its packed values have its own key, or another within its module."""
        if key := self.find(names):
            packed = [each for each in self._sources(key) if each.dtype not in _UNPACKED and not each.scales]
        else:
            modules = tuple(f"{name.rpartition('.')[0]}.".lstrip(".") for name in self._spellings(names))
            keys = (key for key in (*self._files, *self._converted()) if key.startswith(modules))
            others = (
                each for key in keys if key not in self._own_keys for each in self._sources(key) if not each.scales
            )
            # Older files have masks of bytes, shaped (1, 1, n, n).
            packed = [each for each in others if each.dtype not in _UNPACKED and each.shape[:2] not in ([], [1, 1])]
        if packed:
            raise InputError(
                f"The weights {self.source} are quantised: {names[0]} is stored as {packed[0].dtype}, in "
                f"{packed[0].key}. Only FP8 and MXFP4 with their scales can be read. Use weights of 16 bits or more, "
                "such as those that transformers saves once it has dequantised the model."
            )

    @functools.cached_property
    def _own_keys(self) -> set[str | None]:
        return {self.find([name]) for name in named_tensors(self._model)}

    def _sources(self, key: str) -> list[Stored]:
        keys = [[key]] if key in self._files else self._converted()[key].sources.values()
        return [self._files[each] for matches in keys for each in matches]

    def differs(self, key: str, other: str) -> bool:
        return key != other and not (self.shape(key) == self.shape(other) and self.read(key).equal(self.read(other)))

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self._make(key, lambda stored: torch.empty(self._files[stored].shape, device="meta")).shape)

    def read(self, key: str, rows: slice | None = None, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The tensor, or only `rows` of its dimension 0. Of a stack of experts, only those experts are read.

        One that is stored with scales comes in `dtype`.
        """
        read = functools.partial(self._read_stored, dtype=dtype)
        if key in self._files:
            return read(key, rows)
        if rows is not None and (part := self._converted()[key].only(rows)):
            return part(read)
        whole = self._make(key, read)
        return whole if rows is None else whole[rows]

    def _make(self, key: str, read: Read) -> torch.Tensor:
        return read(key) if key in self._files else self._converted()[key](read)

    def _read_stored(self, key: str, rows: slice | None = None, *, dtype: torch.dtype) -> torch.Tensor:
        if not (entry := self._files[key]).scales:
            return _mapped(entry) if rows is None else _mapped(entry)[rows]
        return dequantised(entry, _mapped, rows or slice(None), dtype, self._block)


def _mapped(entry: Stored) -> torch.Tensor:
    """Only the parts that are used get read, and they are freed with the tensor."""
    with safe_open(entry.path, "pt") as file:
        return file.get_tensor(entry.key)


def _check_not_a_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise OSError(f"{path.name} is a git-lfs pointer, and not the weights. Run `git lfs pull` in its folder.")


def _paths(source: str | os.PathLike[str], names: FileNames) -> list[Path]:
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    if not path.is_dir():
        if not isinstance(source, str) or not is_hub_name(source) or path.suffix == ".safetensors":
            raise FileNotFoundError("there is no such file or folder")
        path = download_weights(source, names)
    if (path / names.single).is_file():
        return [path / names.single]
    if not (path / names.index).is_file():
        raise FileNotFoundError(f"the folder has neither {names.single} nor {names.index}")
    return [path / name for name in sorted(set(json.loads((path / names.index).read_bytes())["weight_map"].values()))]
