"""Hides the order in which a fused projection's features are held, so that the user's code sees the model's own.

Elementwise work and reductions to one number do not depend on the order, and stay on the shards. Anything else runs on
a whole copy in the model's order.
"""

import dataclasses
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from stageplan.errors import InputError
from stageplan.runtime.state.guard.call import TorchCall, dtensors_in
from stageplan.runtime.state.guard.lineage import is_partial, is_split, is_split_twice, lineage_of, set_lineage

_REDUCTIONS = frozenset(
    {"sum", "nansum", "mean", "nanmean", "prod", "std", "var", "max", "min", "amax", "amin", "aminmax", "any", "all"}
    | {"norm", "linalg_norm", "linalg_vector_norm", "count_nonzero"}
)
_SLICES = ("__getitem__", "narrow", "select")
_FUSED = "is a fused projection, whose features are held in another order so that tensor parallelism can split them"
_REMEDY = "a whole tensor in the model's order, the same on every rank: `DTensor.from_local(whole, p.device_mesh)`."


def run_in_order(call: TorchCall) -> tuple[TorchCall, Any]:
    """The call that stands for the given one, and its result. Results in a held order get that in their lineage."""
    try:
        return _run_in_order(call)
    except ValueError:
        if call.name not in _SLICES or not any(map(is_split_twice, call.tensors)):
            raise
    on_wholes = call.with_tensors(_whole)
    return on_wholes, on_wholes.run()


def _run_in_order(call: TorchCall) -> tuple[TorchCall, Any]:
    fused = [tensor for tensor in call.tensors if lineage_of(tensor).order]
    if not fused:
        return call, call.run()
    leader = call.written[0] if call.written else fused[0]
    order = lineage_of(leader).order
    if order and call.is_elementwise and all(_broadcasts(each, leader) for each in call.tensors):
        on_shards = call.with_tensors(lambda tensor: in_order_of(leader, tensor))
        result = on_shards.run()
        if all(each.shape == leader.shape for each in dtensors_in(result)):  # `max` is also a reduction
            for each in dtensors_in(result):
                set_lineage(each, lineage_of(each)._replace(order=order))
            return on_shards, result
    if order and call.written:
        raise InputError(
            f"{_named(leader)} {_FUSED}, so {call.name} would write to other ones than you mean. Use copy_, mul_ or "
            f"masked_fill_ with {_REMEDY}"
        )
    if not call.written and len(call.tensors) == 1:
        result = call.run()  # only the result shows whether it reads values at all, or just sizes and flags
        if all(call.operation in _REDUCTIONS and each.ndim == 0 for each in dtensors_in(result)):
            return call, result
    on_wholes = call.with_tensors(in_model_order)
    return on_wholes, on_wholes.run()


def in_model_order(tensor: DTensor) -> DTensor:
    """The tensor itself, or else a whole copy. All the submesh's ranks call this."""
    return _whole(tensor) if lineage_of(tensor).order else tensor


def _whole(tensor: DTensor) -> DTensor:
    lineage, values = lineage_of(tensor), tensor.full_tensor()
    whole = DTensor.from_local(lineage.order.original(values) if lineage.order else values, tensor.device_mesh)
    set_lineage(whole, lineage._replace(order=None, is_gathered_copy=True))
    return whole


def in_order_of(leader: DTensor, operand: DTensor) -> DTensor:
    """The operand of an elementwise operation, with its features where the leader has them."""
    order = lineage_of(leader).order
    if order is None or (lineage_of(operand).order == order and operand.ndim == leader.ndim):
        return operand
    operand, dim = in_model_order(operand), order.dim - (leader.ndim - operand.ndim)
    if dim < 0 or operand.shape[dim] != leader.shape[order.dim]:
        return operand
    if is_split(operand, dim):  # its shards may have been cut from a whole tensor, or be made from `to_local()`
        raise InputError(f"{_named(leader)} {_FUSED}, and the order of this sharded operand is unknown. Use {_REMEDY}")
    if is_partial(operand):
        operand = DTensor.from_local(operand.full_tensor(), operand.device_mesh)
    shard = dataclasses.replace(order, dim=dim).held(operand.to_local())
    stride = torch.empty(operand.shape, device="meta").stride()
    return DTensor.from_local(shard, operand.device_mesh, operand.placements, shape=operand.shape, stride=stride)


def _broadcasts(operand: DTensor, leader: DTensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(leader.shape))
    return operand.ndim <= leader.ndim and all(size in (1, full) for size, full in sizes)


def _named(tensor: DTensor) -> str:
    return min(lineage_of(tensor).parameters)
