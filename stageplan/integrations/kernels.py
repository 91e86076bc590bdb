"""transformers' functions that run a package's kernel where that is installed, and else a reference in plain torch."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class KernelFunction:
    name: str
    """The kernel's, in its package."""
    function: Any
    """As the model calls it."""
    choice: Mapping[str, Any] = field(compare=False)
    """The variables by which that chooses."""

    def __repr__(self) -> str:
        return self.name

    @property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.choice["torch_function"])

    def kernel_parameters(self, device_type: str, settings: Mapping[str, Any]) -> frozenset[str] | None:
        """None where the reference would run."""
        choice = self.choice
        is_supported = device_type in (choice.get("supported_devices") or [device_type]) and all(
            settings.get(name, default) == default for name, default in choice.get("unsupported_kwargs", ())
        )
        if not is_supported or choice["implementation"] is choice["torch_function"]:
            return None
        return frozenset(inspect.signature(choice["implementation"]).parameters)


def kernel_functions(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, KernelFunction]]:
    """Those of the files that define the model's modules, each with that file's globals and its name there."""
    files = {kind.__module__ for module in model.modules() for kind in type(module).__mro__}
    for names in (vars(sys.modules[file]) for file in sorted(files) if file in sys.modules):
        for name, function in names.items() if "use_kernel_func_from_hub_with_fallback" in names else ():
            # The `kernels` package wraps it in a module.
            inner = _variables(type(function).forward).get("func") if isinstance(function, nn.Module) else function
            if {"func_name", "torch_function", "implementation"} <= (choice := _variables(inner)).keys():
                yield names, name, KernelFunction(choice["func_name"], function, choice)


def document_numbers_for(model: nn.Module, inputs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A `seq_idx` for a model with such functions, if only `cu_seq_lens_q`, which has no rows, marks the documents."""
    ids, ends = inputs.get("input_ids"), inputs.get("cu_seq_lens_q")
    is_alone = "position_ids" not in inputs and inputs.get("seq_idx") is None
    if not (is_alone and torch.is_tensor(ids) and torch.is_tensor(ends) and any(kernel_functions(model))):
        return {}
    places = torch.arange(ids.numel(), device=ends.device).view(ids.shape)
    return {"seq_idx": torch.bucketize(places, ends, right=True, out_int32=True)}


def _variables(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function):
        return {}
    return {name: cell.cell_contents for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ())}
