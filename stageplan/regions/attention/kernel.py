"""The region's two passes, as operators of torch's: compilation leaves them whole, and recomputation can keep them.

Each query runs in a band if its span is exact and nothing else changes its scores, and otherwise in a slab.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from stageplan.regions.attention import fused, slabs
from stageplan.regions.attention.bands import Division, divide
from stageplan.regions.attention.slabs import Inputs, Recipe
from stageplan.regions.positions import gather_positions, own_part, scatter_gradient
from stageplan.sharding.collectives import Axis
from stageplan.torch_internals import group_named

_INPUTS = "Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor[] operands, Tensor spans, Tensor? seed"
_SETTINGS = "str group, SymInt key_count, float scale, float dropout, str program, bool is_written_out, bool is_plain"


class _Call:
    """With a `group`, the rank has a part of the positions. It gathers the keys and values in each pass."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        query, key, value, sinks, operands, spans, seed, group, key_count, *recipe = arguments
        self.recipe, self.seed, self.axis = Recipe(*recipe), 0 if seed is None else int(seed), None
        if group := group and group_named(group):
            self.axis = Axis(dist.get_world_size(group), dist.get_rank(group), group)
            key, value = (gather_positions(each.transpose(1, 2), 1, key_count, self.axis) for each in (key, value))
            key, value, spans = key.transpose(1, 2), value.transpose(1, 2), own_part(spans, 1, self.axis)
        self.inputs, self.spans = Inputs(query, key, value, sinks, operands), spans.numpy()
        if self.recipe.is_plain and not self.recipe.dropout and fused.runs_on(query, value):
            self.bands, self.rest = divide(np.broadcast_to(self.spans, (len(query), *spans.shape[1:])), key_count)
        else:
            self.bands, self.rest = Division([], np.ones(spans.shape[1], bool))


def _by_position(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _zeros(like: torch.Tensor, size: int) -> torch.Tensor:
    """The heads of one position lie together, as the projections before and after want them."""
    return like.new_zeros(like.shape[0], like.shape[2], like.shape[1], size).transpose(1, 2)


def _new_results(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object) -> Any:
    out, wide = _zeros(query, value.shape[-1]), torch.promote_types(query.dtype, torch.float32)
    return out, query.new_full(out.transpose(1, 2).shape[:3], torch.inf, dtype=wide)


def _new_gradients(inputs: Inputs, are_trained: list[bool]) -> list[torch.Tensor]:
    """Those of the query, the key and the value are always made. The others are empty unless they are wanted."""
    others = (t.new_zeros(t.shape if is_trained else 0) for t, is_trained in zip(inputs.flat[3:], are_trained))
    return [*(_zeros(each, each.shape[-1]) for each in inputs[:3]), *others]


def _forward(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    call, (out, normalisers) = _Call(arguments), _new_results(*arguments)
    query, key, value, sinks, _ = call.inputs
    if call.bands:
        fused.forward(call.bands, call.recipe.scale, _by_position(query, key, value), out.transpose(1, 2), normalisers)
    if call.bands and sinks is not None:  # a sink only takes its share of the weights
        out.mul_((normalisers - sinks.flatten()).sigmoid().transpose(1, 2).unsqueeze(-1))
        normalisers = torch.logaddexp(normalisers, sinks.flatten().to(normalisers.dtype))
    if call.rest.any():
        slabs.forward(call.recipe, call.inputs, call.spans, call.rest, call.seed, out)
    return out, normalisers


def _backward(given: torch.Tensor, out: torch.Tensor, normalisers: torch.Tensor, are_trained: Any, *rest: Any) -> Any:
    call = _Call(rest)
    sums = call.inputs.like(_new_gradients(call.inputs, are_trained))
    query, key, value, sinks, _ = call.inputs
    if call.bands:
        tensors = _by_position(given, query, key, value, out)
        fused.backward(call.bands, call.recipe.scale, tensors, normalisers, _by_position(*sums.flat[:3]))
    if call.bands and sinks is not None and sums.sinks is not None and sums.sinks.numel():
        along = (given * out).sum(-1, dtype=normalisers.dtype).transpose(1, 2)
        sums.sinks.sub_(((sinks.flatten() - normalisers).exp() * along).sum((0, 1)).view_as(sinks))
    if call.rest.any():
        slabs.backward(call.recipe, call.inputs, call.spans, call.rest, call.seed, given, sums)
    gradients, axis = sums.flat, call.axis
    del call, key, value, sums
    for at in (1, 2) if axis else ():
        gradients[at] = scatter_gradient(gradients[at].transpose(1, 2), 1, axis).transpose(1, 2)  # type: ignore[arg-type]
    return gradients


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, torch.Tensor]) -> None:
    query, key, value, sinks, operands, spans, seed, *ctx.settings = inputs
    ctx.are_trained = [each.requires_grad for each in Inputs(query, key, value, sinks, operands).flat[3:]]
    ctx.save_for_backward(*output, query, key, value, sinks, spans, seed, *operands)


def _differentiate(ctx: Any, given: torch.Tensor, _: torch.Tensor) -> tuple[Any, ...]:
    out, normalisers, query, key, value, sinks, spans, seed, *operands = ctx.saved_tensors
    inputs = Inputs(query, key, value, sinks, operands)
    found = _attend_backward(given, out, normalisers, ctx.are_trained, *inputs, spans, seed, *ctx.settings)
    found[3:] = [gradient if is_trained else None for gradient, is_trained in zip(found[3:], ctx.are_trained)]
    return *inputs.like(found), None, None, *[None] * len(ctx.settings)


attend = torch.library.custom_op(
    "stageplan::attention", _forward, mutates_args=(), schema=f"({_INPUTS}, {_SETTINGS}) -> (Tensor, Tensor)"
)
_attend_backward = torch.library.custom_op(
    "stageplan::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"(Tensor given, Tensor out, Tensor normalisers, bool[] are_trained, {_INPUTS}, {_SETTINGS}) -> Tensor[]",
)
attend.register_fake(_new_results)
attend.register_autograd(_differentiate, setup_context=_keep)
_attend_backward.register_fake(lambda *arguments: _new_gradients(Inputs(*arguments[4:9]), arguments[3]))
