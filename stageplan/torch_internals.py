"""Every private name of torch that stageplan uses, and the few that differ between torch's releases."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.fx.config
from torch import nn
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import PipelineStage
from torch.utils import _pytree as pytree

__all__ = [
    "ENGINE_WANTS_EVERY_GRADIENT",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "all_gather_single",
    "backward_hook_owners",
    "default_store",
    "function_of",
    "not_a_view",
    "own_tensors",
    "pytree",
    "reduce_scatter_single",
    "schema_of",
    "storage_id",
    "without_stack_traces",
]

# Renamed in torch 2.13, which deprecates the older names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# In torch 2.11, whatever crosses a cut must be a float and must have a gradient to send back.
ENGINE_WANTS_EVERY_GRADIENT = "input_grads" not in inspect.signature(PipelineStage.__init__).parameters


def schema_of(target: OpOverload) -> torch.FunctionSchema:
    return target._schema


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake and meta ones too."""
    return tensor.untyped_storage()._cdata


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers, as tables that can be written without running its hooks."""
    return module._parameters, module._buffers


def function_of(node: Any) -> type[torch.autograd.Function] | None:
    """The custom `autograd.Function` behind a node of the backward graph, if there is one."""
    return getattr(node, "_forward_cls", None)


def backward_hook_owners(model: nn.Module) -> Iterator[str]:
    """Names of the modules and parameters that have a backward hook."""
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            yield name or type(model).__name__
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield name


def default_store() -> dist.Store:
    """The key-value store through which the job's ranks met."""
    return dist.distributed_c10d._get_default_store()


def not_a_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that autograd does not count as a view. Only for tensors that nothing writes."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape) if tensor._is_view() else tensor


@contextlib.contextmanager
def without_stack_traces() -> Iterator[None]:
    """Spares export the recording of a stack for each operator, in the releases that have this setting."""
    settings = vars(torch.fx.config)
    before = settings.get("do_not_emit_stack_traces")
    if before is not None:
        settings["do_not_emit_stack_traces"] = True
    try:
        yield
    finally:
        if before is not None:
            settings["do_not_emit_stack_traces"] = before
