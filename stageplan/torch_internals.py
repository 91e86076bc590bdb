"""Every private name of torch that stageplan uses, and the few that differ between torch's releases."""

import contextlib
import importlib
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.fx.config
from torch import nn
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, disable_fake_tensor_cache
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.nn.attention import flex_attention
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)

__all__ = ["FakeTensor", "FakeTensorMode", "OpOverload", "TorchDispatchMode", "pytree"]  # those that are passed on

# Renamed in torch 2.13, which deprecates the older names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def maximum_over_group(own: torch.Tensor, group_name: str) -> torch.Tensor:
    """The compiler knows this form to be a collective, and so keeps it in order."""
    return torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce(own, "max", group_name))


# Compiled by torch 2.11, a custom Function silently gets a gradient of zero if its result is an earlier tensor of its
# forward, as after an operator in place or a `contiguous` that does nothing.
COMPILER_LOSES_GRADIENTS = torch.__version__ < "2.13"

FSDP_TAKES_INTEGERS = torch.__version__ >= "2.13"

# On a CPU, torch 2.16 also fuses attention without a dimension for rows, or with one head of keys that is broadcast.
CPU_ATTENTION_TAKES_MORE_SHAPES = torch.__version__ >= "2.16"

# Attention's kernels, which also give the log-sum-exp. A GPU's takes sequences of several lengths, as `varlen_attn`.
CPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_FLASH_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
FLASH = torch.ops.aten._flash_attention_forward.default
FLASH_BACKWARD = torch.ops.aten._flash_attention_backward.default
FUSED_ATTENTION_KERNELS = (
    CPU_FLASH,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
)
"""Those among which `scaled_dot_product_attention` chooses."""

SAFE_SOFTMAX = torch.ops.aten._safe_softmax.default
"""It gives zeros where all scores are minus infinity."""

FLEX_ATTENTION = torch.ops.higher_order.flex_attention
"""The operator that `flex_attention` calls."""
FLEX_DEVICE_CHECK = flex_attention._validate_device.__code__
"""It refuses a tensor on the CPU that requires a gradient."""

compilers_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
"""It gives None unless a function of `torch.compile` is running. `is_compiling` misses the frames that are skipped."""

FLAT_WEIGHTS = "_flat_weights"
"""The attribute in which a recurrent layer lists its weights."""

VMAP_STEPS = "torch._functorch.predispatch"
"""The module of the functions with which an export enters and leaves a `vmap`."""

GROUPED_MM = torch.ops.aten._grouped_mm.default
SCALED_MM = torch.ops.aten._scaled_mm.default

MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
"""The attributes in which torch keeps a module's members and hooks."""

CALL_WITH_HOOKS = "_call_impl"
"""The method of a module that runs its hooks and its `forward`."""

RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""With which torch's modules set their first values. `MultiheadAttention` and `Transformer` have the second."""

GRADIENT_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
"""A tensor's attributes."""

EXTRA_STATE_KEY = "_extra_state"
"""In a module's state dict, that of its `get_extra_state()`."""

FOREACH_PREFIX = "_foreach_"
"""Of the functions that take lists of tensors."""

CHECKPOINT_RECORDS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "TensorProperties"),
    },
}
"""By module, all that a checkpoint's description of tensors is made of. Other entries would be unpickled unchecked."""

SET_GRAD_ENABLED = torch._C._set_grad_enabled
"""What a `TorchFunctionMode` sees of `no_grad` and its like. It sees nothing where a custom Function begins."""

unobserved: Callable[[], contextlib.AbstractContextManager[Any]] = torch._C.DisableTorchFunction
"""Reads of tensors' sizes and flags inside it are seen by no `TorchFunctionMode`."""

ASSERTIONS = ("_assert", "_assert_async")
"""The names of torch's functions that raise unless a tensor is true."""

assume = torch._check
"""Tells a trace that a condition on symbolic sizes holds."""

assert_without_waiting = torch._assert_async

group_named: Callable[[Any], dist.ProcessGroup] = dist.distributed_c10d._resolve_process_group

default_store = dist.distributed_c10d._get_default_store
"""Gives the key-value store through which the job's ranks met."""

abort_process_groups = dist.distributed_c10d._abort_process_group
"""Ends one of NCCL's groups, or all, without waiting for their collectives."""


class ConnectedStage(pipelining.PipelineStage):
    """Its group has been used already. Before a first step, torch 2.11 would send to both neighbours, and to itself."""

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        return []


def schedule_for_table(table: Sequence[Sequence[tuple[int, str, int]]], *arguments: Any, **options: Any) -> Any:
    """torch's runtime for any order of passes, sends and receives. Each is a stage, a kind and a microbatch."""
    schedules: Any = pipelining.schedules
    actions = {
        rank: [
            schedules._Action(stage, schedules._ComputationType.from_str(kind), number) for stage, kind, number in own
        ]
        for rank, own in enumerate(table)
    }
    schedule = schedules._PipelineScheduleRuntime(*arguments, **options)
    with_waits = getattr(schedules, "_add_wait_send", dict)  # torch 2.16 wants each send waited for in the table
    schedule._prepare_schedule_with_comms(with_waits(actions), format="compute_comms")
    return schedule


def schema_of(target: OpOverload) -> torch.FunctionSchema:
    return target._schema


def overload_of(operator: Any) -> Any:
    """The one overload that a user means by an operator, or None."""
    if isinstance(operator, CustomOpDef):
        return operator._opoverload
    if isinstance(operator, OpOverloadPacket):
        return getattr(operator, "default", None)
    return operator if isinstance(operator, OpOverload) else None


def fake_backend() -> str:
    """Its collectives return at once, and move no data."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
    return "fake"


def start_fake_process_group(rank: int, ranks: int) -> None:
    dist.init_process_group(fake_backend(), store=dist.HashStore(), rank=rank, world_size=ranks)


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def seeded_generator(device: torch.device) -> Iterator[torch.Generator]:
    """The device's generator. Afterwards the user's own stream goes on as if nothing had been drawn."""
    generator = default_generator(device)
    state = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(state)


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Inside a custom operator, where torch has turned it off. A checkpoint around that sees nothing of it."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor))
        yield


def below_autograd(operator: OpOverload, arguments: Sequence[object]) -> Any:
    """Calls it from its own kernel for autograd."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*arguments)


def run_own_kernel(operator: OpOverload, *args: object, **kwargs: object) -> Any:
    """The Python behind a custom operator, so that a dispatch mode sees what it runs."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return operator.redispatch(keys, *args, **kwargs)


def is_inside_a_function() -> bool:
    """In the forward of an `autograd.Function`, as under a reentrant checkpoint. `no_grad` leaves this flag alone."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def outside_selective_checkpoint() -> contextlib.AbstractContextManager[object]:
    """If the innermost dispatch mode is one's."""
    is_inside = type(_get_current_dispatch_mode()).__module__ == "torch.utils.checkpoint"
    return _pop_mode_temporarily() if is_inside else contextlib.nullcontext()


def is_inside_a_transform() -> bool:
    """Of `torch.func`, such as `vmap`."""
    return torch._C._are_functorch_transforms_active()


def saving_hooks() -> Any:
    """The innermost pair of `saved_tensors_hooks`, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_of_a_checkpoint(hooks: Any) -> bool:
    return getattr(hooks and hooks[0], "__qualname__", "").startswith("_checkpoint_hook.")


def is_inside_a_checkpoint() -> bool:
    """In either pass of one that is not reentrant."""
    hooks = saving_hooks()
    return bool(hooks) and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def replace_saving_hooks(pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], torch.Tensor]) -> None:
    """Until the innermost pair's context ends."""
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def will_backward_reach(node: Any) -> bool:
    """From within a backward pass. One that is asked for only some tensors' gradients skips the other nodes."""
    return torch._C._will_engine_execute_node(node)


def is_graph_retained() -> bool:
    """By the running backward pass."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined,unused-ignore]


def when_backward_ends(callback: Callable[[], object]) -> None:
    """From within a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)  # type: ignore[arg-type]


class PythonProcessGroup(dist.ProcessGroup):
    """The base of a group that is written in Python. Some releases ask every group for a backend."""

    def _get_backend(self, device: torch.device) -> Any:
        return self


def transient_buffers(model: nn.Module) -> set[str]:
    """The full names of the buffers that a state dict leaves out."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{path}.{name}".lstrip(".") for path, module in modules for name in module._non_persistent_buffers_set}


def share_members(module: nn.Module, other: nn.Module) -> None:
    """From now on the two have the same submodules, parameters and buffers."""
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[table] = vars(other)[table]


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake and meta ones too."""
    return tensor.untyped_storage()._cdata


def local(tensor: Any) -> torch.Tensor:
    """The memory of a DTensor's shard: what `to_local` gives under `no_grad`, but at once."""
    return tensor._local_tensor


def is_view_of(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """As autograd sees it."""
    return tensor._base is not None and tensor._base is (other if other._base is None else other._base)


@contextlib.contextmanager
def accepted_by_foreach(kind: type) -> Iterator[None]:
    """Enters a tensor subclass in the lists in which DTensor enters itself."""
    modules = map(importlib.import_module, ("torch.optim.optimizer", "torch.utils._foreach_utils"))
    with contextlib.ExitStack() as stack:
        for accepted in (module._foreach_supported_types for module in modules):
            accepted.append(kind)
            stack.callback(accepted.remove, kind)
        yield


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The module's own parameters and buffers, as tables that can be written without running its hooks."""
    return module._parameters, module._buffers


def member_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The same, and its submodules."""
    return module._parameters, module._buffers, module._modules


def function_of(node: Any) -> type[torch.autograd.Function] | None:
    """The `autograd.Function` behind a node of the backward graph, unless it is a `torch.library` operator's."""
    function = getattr(node, "_forward_cls", None)
    return function if function and not function.__module__.startswith("torch._library") else None


def name_of_call(func: Any) -> str:
    """In `__torch_function__`: of the function, or of the attribute that is read. If one is assigned, with `=`."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    attribute = getattr(getattr(func, "__self__", None), "__name__", "")
    return attribute if name == "__get__" else f"{attribute}="


def l1_loss_has_hidden_weight() -> bool:
    """Some releases hand a `TorchFunctionMode` all its arguments but this one, which only its frame still has."""
    frames, code = traceback.walk_stack(inspect.currentframe()), nn.functional.l1_loss.__code__
    return any(frame.f_code is code and frame.f_locals.get("weight") is not None for frame, _ in frames)


def backward_hook_owners(model: nn.Module) -> Iterator[str]:
    """Names of the modules and parameters that have a backward hook. A sharded parameter's is outside the graph."""
    for name, module in model.named_modules():
        if module._backward_hooks or module._backward_pre_hooks:
            yield name or type(model).__name__
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, DTensor) and has_gradient_hooks(parameter):
            yield name


def has_gradient_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    return {
        "forward pre-hook": module._forward_pre_hooks,
        "forward hook": module._forward_hooks,
        "backward pre-hook": module._backward_pre_hooks,
        "backward hook": module._backward_hooks,
    }


def global_hooks() -> dict[str, dict[int, Any]]:
    """Those that every module runs."""
    tables = torch.nn.modules.module
    return {"forward pre-hook": tables._global_forward_pre_hooks, "forward hook": tables._global_forward_hooks}


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write to the tensor."""
    with unobserved():
        return tensor._version


def storageless_tensor(kind: Any, requires_grad: bool, shape: tuple[int, ...] = (), **options: Any) -> torch.Tensor:
    """An instance of a tensor subclass, made without running an operator that a trace would record."""
    return torch.Tensor._make_wrapper_subclass(
        kind, shape, requires_grad=requires_grad, **{"device": "meta", **options}
    )


def traced_graph() -> torch.fx.Graph:
    """The one that is being traced."""
    mode: Any = get_proxy_mode()
    return mode.tracer.graph


def traced_node(tensor: torch.Tensor) -> torch.fx.Node | None:
    """In that graph, the last one that has made or written the tensor."""
    mode: Any = get_proxy_mode()
    return get_proxy_slot(tensor, mode.tracer, None, lambda slot: slot.proxy.node)


def traced_constant(node: torch.fx.Node) -> object:
    """The real tensor that a `get_attr` node of that graph stands for."""
    mode: Any = get_proxy_mode()
    return getattr(mode.tracer.root, str(node.target), None)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Inside a trace, for work on real tensors."""
    with unobserved(), _disable_current_modes():
        yield


@contextlib.contextmanager
def as_if_not_exporting() -> Iterator[None]:
    """Lifts what export has done to all threads: its flags, its wrappers of modules, and its pre-dispatch modes."""
    settings = vars(torch.compiler)  # from torch 2.16 on, each thread has its own flags instead
    before = {name: settings[name] for name in settings.keys() & {"_is_compiling_flag", "_is_exporting_flag"}}
    settings.update(dict.fromkeys(before, False))
    try:
        with (
            torch.fx._symbolic_trace._maybe_revert_all_patches(),
            _disable_current_modes(),
        ):
            yield
    finally:
        settings.update(before)


class FlexBlocks(NamedTuple):
    """What counts of a `BlockMask`, which FlexAttention's operator takes as a tuple."""

    mask_mod: Callable[..., Any]
    are_several: bool

    @classmethod
    def of(cls, block_mask: tuple[Any, ...]) -> "FlexBlocks":
        *_, block_size, mask_mod = block_mask
        return cls(mask_mod, block_size != flex_attention._LARGE_SPARSE_BLOCK_SIZE)


def is_within_vmap(item: object) -> bool:
    return isinstance(item, torch.Tensor) and torch._C._functorch.is_batchedtensor(item)


def drop_empty_autocasts() -> None:
    """Removes the `autocast` regions that hold no operator from the graph that is being traced."""
    graph = traced_graph()
    for end in graph.find_nodes(op="call_function", target=torch.amp.autocast_mode._exit_autocast):
        if (start := end.prev) is end.args[0]:
            graph.erase_node(end)
            graph.erase_node(start)


def laid_out_as(example: DTensor, shard: torch.Tensor) -> DTensor:
    """`DTensor.from_local` for a shard without a gradient. It describes little anew, and leaves it on its device."""
    spec = example._spec
    if shard.dtype != spec.tensor_meta.dtype:  # type: ignore[union-attr]
        spec = spec.shallow_copy_with_tensor_meta(spec.tensor_meta._replace(dtype=shard.dtype))  # type: ignore[union-attr]
    return DTensor(shard, spec, requires_grad=False)


def is_registered(group: dist.ProcessGroup) -> bool:
    """Whether the group has not been destroyed."""
    return group in dist.distributed_c10d._world.pg_map


@contextlib.contextmanager
def unbound_default_group() -> Iterator[None]:
    """New groups connect alone. With a `device_id` they are split off the default one, which needs all ranks."""
    default = dist.distributed_c10d._get_default_group()
    device, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = device


def forget_mesh(mesh: DeviceMesh) -> None:
    """Let go of its groups."""
    getattr(mesh, "_pg_registry", {}).clear()
    clear_dtensor_caches()


def clear_dtensor_caches() -> None:
    """They would hand a mesh whose groups have ended to the tensors of a later, equal one."""
    importlib.import_module("torch.distributed.tensor.debug")._clear_sharding_prop_cache()


def not_a_view(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor that autograd does not count as a view. Only for tensors that nothing writes."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape) if tensor._is_view() else tensor


def without_fake_tensor_cache(fake: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    """For the trace that `fake` belongs to."""
    assert isinstance(fake, FakeTensor)
    return disable_fake_tensor_cache(fake.fake_mode)


@contextlib.contextmanager
def without_stack_traces() -> Iterator[None]:
    """Spares export the recording of a stack for each operator, in the releases that have this setting."""
    settings, log = vars(torch.fx.config), logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, log.disabled = log.disabled, True  # it would look for those stacks, and report that it finds none
    before = settings.get("do_not_emit_stack_traces")
    if before is not None:
        settings["do_not_emit_stack_traces"] = True
    try:
        yield
    finally:
        log.disabled = was_disabled
        if before is not None:
            settings["do_not_emit_stack_traces"] = before
