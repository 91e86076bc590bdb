"""Gives bitsandbytes' 4-bit layers, or the frozen layers that are to be quantised, a weight that can be sharded."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from stageplan.errors import InputError
from stageplan.integrations.names import kept_in_float32
from stageplan.modules import package_of
from stageplan.regions.quantised import SCALE_BYTES, dequantised, quantised_product

CODES = ("nf4",)


class Packing(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype
    """Both are the weight's before it was quantised."""
    code: str
    block: int = 64
    quantises_scales: bool = False
    compute_dtype: torch.dtype | None = None
    is_transposed: bool = False
    """Whether its files have the features last, as for transformers' `Conv1D`. Its `shape` has them first."""

    @property
    def unpacked_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.is_transposed else self.shape

    @property
    def packed_shape(self) -> tuple[int, ...]:
        (features, inputs), record = self.shape, self.block // 2 + SCALE_BYTES
        if inputs % self.block:
            return -(-features * inputs // self.block), record
        return features, inputs // self.block, record

    @property
    def goes_by_row(self) -> bool:
        """Whether each feature can be packed without the others. Quantised scales are centred on the mean of all."""
        return len(self.packed_shape) == 3 and not self.quantises_scales and not self.is_transposed

    def packed(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        """From a whole weight, which may be quantised or packed already. Or from some rows, if it `goes_by_row`."""
        if weight.is_meta:
            return torch.empty(self.packed_shape, dtype=torch.uint8, device="meta")
        if not weight.numel():
            return torch.empty(0, *self.packed_shape[1:], dtype=torch.uint8)
        if weight.dtype == torch.uint8 and weight.shape == self.packed_shape:
            return weight
        kernels = _kernels()
        codes, state = weight.data, getattr(weight, "quant_state", None)
        if state is None:
            settings = {"blocksize": self.block, "compress_statistics": self.quantises_scales, "quant_type": self.code}
            whole = (codes.T if self.is_transposed else codes).to(device, self.dtype).contiguous()
            codes, state = kernels.quantize_4bit(whole, **settings)
        scales = (
            kernels.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        )
        codes = codes.flatten().view(torch.uint8)
        codes = functional.pad(codes, [0, len(scales) * self.block // 2 - len(codes)]).view(len(scales), -1)
        return torch.cat([codes, scales.float()[:, None].view(torch.uint8)], 1).view(-1, *self.packed_shape[1:])

    def unpacked(self, packed: torch.Tensor) -> torch.Tensor:
        whole = dequantised(packed, self.shape, self.code, self.dtype)
        return whole.T.contiguous() if self.is_transposed else whole


def _kernels() -> Any:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise InputError("A quantised model needs bitsandbytes to run. Run: pip install bitsandbytes") from error
    return functional


class PackedLinear(nn.Module):
    """It computes what bitsandbytes' `Linear4bit` does."""

    packing: Packing
    weight: nn.Parameter
    bias: nn.Parameter | None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        packing, device = self.packing, x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else packing.compute_dtype
        data = x.to(dtype or x.dtype).unflatten(-1, (-1, packing.block) if self.weight.ndim == 3 else (1, -1))
        (result,) = quantised_product(data, self.weight, packing.shape[0], packing.code, packing.dtype)
        return (result if self.bias is None else result + self.bias.to(result.dtype)).to(x.dtype)


def packings_of(model: nn.Module) -> dict[str, Packing]:
    """By the names of the weights that are packed now."""
    modules = model.named_modules()
    return {f"{path}.weight".lstrip("."): each.packing for path, each in modules if isinstance(each, PackedLinear)}


class Quantisation:
    """Turns a model's layers into `PackedLinear`s, whose weights have no values, and back."""

    def __init__(self, model: nn.Module, code: str | None) -> None:
        """Unless the model has 4-bit layers, a `code` chooses its frozen linear layers but the head."""
        if code not in (None, *CODES):
            raise InputError(f"quantize must be {' or '.join(map(repr, CODES))} or None, not {code!r}.")
        chosen = {
            module: _packing_in(path, module) for path, module in model.named_modules() if _is_of_bitsandbytes(module)
        }
        self._paths: dict[nn.Module, str] = {}
        """Of the layers that the `code` has chosen."""
        if code and not chosen and not packings_of(model):
            self._paths = dict(_frozen_layers(model))
            chosen = {each: _packing_for(each, code) for each in self._paths}
            if not chosen:
                raise InputError(
                    "quantize is for frozen layers of the very class nn.Linear or Conv1D, and the model has none. "
                    "Add LoRA to it first, if it has such layers."
                )
        self._others: dict[nn.Module, tuple[type, dict[str, Any]]] = {}
        """The class and the attributes that each has in its other state."""
        for module, packing in chosen.items():
            weight = nn.Parameter(torch.empty(packing.packed_shape, dtype=torch.uint8, device="meta"), False)
            self._others[module] = PackedLinear, {"weight": weight, "packing": packing, "quant_state": None}

    def swap(self) -> None:
        for module in self._others:
            self._swap(module)

    def _swap(self, module: nn.Module) -> None:
        kind, attributes = self._others[module]
        self._others[module] = type(module), {name: getattr(module, name, None) for name in attributes}
        module.__class__ = kind
        for name, attribute in attributes.items():
            if attribute is None:
                vars(module).pop(name, None)
            else:
                setattr(module, name, attribute)

    def spare(self, weight: str) -> bool:
        """Unpacks its layer for good, and those at its place in the other blocks. False if that would leave none."""
        place = _place_of(weight.removesuffix(".weight"))
        spared = [module for module, path in self._paths.items() if _place_of(path) == place]
        if not 0 < len(spared) < len(self._others):
            return False
        for module in spared:
            self._swap(module)
            del self._others[module], self._paths[module]
        return True

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """For a while, the layers are packed. Within that, for a while, they are as they were."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def pack(self) -> None:
        """For good, with the weights that the layers have, for one process to run."""
        for module, (_, attributes) in self._others.items():
            weight = module.get_parameter("weight")
            attributes["weight"] = nn.Parameter(attributes["packing"].packed(weight, weight.device), False)
        self.swap()
        self.keep()

    def keep(self) -> None:
        """Leaves the layers as they are now, and lets go of their other weights."""
        self._others = {}


def _place_of(path: str) -> list[str]:
    """Its parts, but for the numbers of the blocks that it is in."""
    return re.split(r"\.\d+(?=\.)", path)


def _is_of_bitsandbytes(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and "bitsandbytes" in map(package_of, type(module).__mro__)


def _packing_in(path: str, module: Any) -> Packing:
    weight = module.weight
    if type(weight).__name__ != "Params4bit":
        raise InputError(
            f"{path} is bitsandbytes' {type(module).__name__}. Load the model in 4 bits, or in 16 or more."
        )
    if getattr(state := weight.quant_state, "packing_format_for_cpu", False):
        raise InputError(f"bitsandbytes has reordered {path} for inference on this CPU. Load the model again.")
    dtype = state.dtype if state else weight.dtype if weight.is_floating_point() else module.compute_dtype
    shape, block = (module.out_features, module.in_features), (state or weight).blocksize
    settings = weight.quant_type, block, weight.compress_statistics, module.compute_dtype
    return Packing(shape, dtype, *settings, is_transposed=_is_conv1d(getattr(module, "source_cls", nn.Linear)))


def _packing_for(module: Any, code: str) -> Packing:
    (first, second), is_transposed = module.weight.shape, _is_conv1d(type(module))
    shape = (second, first) if is_transposed else (first, second)
    return Packing(shape, module.weight.dtype, code, is_transposed=is_transposed)


def _is_conv1d(kind: type) -> bool:
    return (package_of(kind), kind.__name__) == ("transformers", "Conv1D")


def _frozen_layers(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """As in transformers, those that a model keeps in float32 are spared. T5 casts to their weights' dtype."""
    uses = Counter[torch.Tensor](parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    spared = {part for module in filter(None, [head]) for part in module.modules()}
    adapters = getattr(model, "peft_config", {}).keys()
    precise = kept_in_float32(model)[torch.float16]
    for path, module in model.named_modules():
        if (type(module) is nn.Linear or _is_conv1d(type(module))) and module not in spared:
            is_precise = any(re.search(rf"\b({each})\b", f"{path}.weight") for each in precise)
            weight, is_adapter = module.get_parameter("weight"), not adapters.isdisjoint(path.split("."))
            if not (is_precise or is_adapter or weight.requires_grad) and uses[weight] == 1:
                yield module, path
