"""The `Work` of one rank's share of an operator. A region states its own, and any other's follows from its profile."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from stageplan.cost.kernels.fusion import Fusion
from stageplan.cost.kernels.profiles import Profile
from stageplan.ir import Graph, Operator, Trait, Value
from stageplan.ir.custom_functions import FunctionCall
from stageplan.ir.deferral import deferrable_weight
from stageplan.ir.traits import SDPA
from stageplan.ir.values import sum_dtype
from stageplan.ir.work import Kernels, Work
from stageplan.sharding.rules.attention import AttentionKernel


class LocalTensor(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    bytes: int


@dataclass
class LocalCall:
    """Of an operator that is no region."""

    graph: Graph
    operator: Operator
    tensors: Sequence[LocalTensor]
    """Its inputs and then its outputs."""
    profile: Profile
    share: float
    """The rank's, of what the profile counts."""
    fusion: Fusion | None

    def __post_init__(self) -> None:
        self._is_fused = self.fusion is not None and self.operator in self.fusion.fused
        self._is_trained = not self.graph.differentiable.isdisjoint(self.operator.outputs)

    def view_work(self, on_cpu: bool) -> Work:
        """A view costs only the host's time, which on a CPU is the device's too, and which compilation removes."""
        operator, profile = self.operator, self.profile
        # Where the view and its base are both live, they are the same memory.
        alias_bytes = self.tensors[-1].bytes if operator.inputs[0] in self.graph.producers else 0
        work = Work(temporary_bytes=profile.temporary_bytes * self.share - alias_bytes)
        if self.fusion:
            return work
        forward = [Kernels()] if on_cpu else []
        backward = forward if self._is_trained else []
        if profile.backward_bytes:  # as a slice's, whose gradient is as large as the whole
            backward = [Kernels(moved_bytes=profile.backward_bytes * self.share)]
        return work._replace(forward=forward, backward=backward, dispatches=(1, 1 if self._is_trained else 0))

    def work(self) -> Work:
        operator, profile = self.operator, self.profile
        # A fused kernel computes again what it would have saved, unless that is random.
        saved_bytes = 0.0 if self._is_fused and not operator.is_random else profile.own_saved_bytes * self.share
        work = Work(
            saved_bytes=saved_bytes,
            kept_bytes=self.tensors[-1].bytes + saved_bytes,
            temporary_bytes=saved_bytes if self._is_fused else profile.temporary_bytes * self.share,
            is_kept_whole=True,
            dtype=operator.autocast or operator.output.dtype,
        )
        if operator.is_a(Trait.MATRIX_PRODUCT) and profile.forward_flops and len(operator.inputs) > 1:
            return self._with_products(work)
        work = self._with_one_kernel(work)
        return self._as_attention(work) if profile.attention else work

    def _with_products(self, work: Work) -> Work:
        """One product gives the result, and one gives each factor's gradient."""
        graph, operator, result = self.graph, self.operator, self.tensors[-1]
        matrices = [tensor for tensor in self.tensors[: len(operator.inputs)] if tensor.value.ndim > 1]
        factors = matrices[-2:] if matrices and operator.name != "linear" else self.tensors[:2]
        flops = self.profile.forward_flops * self.share
        moved_bytes = sum(tensor.bytes for tensor in (*factors, result))
        is_batched = all(tensor.value.ndim > 2 for tensor in (*factors, result))

        def product_for(tensor: LocalTensor) -> Kernels:
            shape = tensor.shape
            if len(shape) > 2 and not is_batched:
                shape = math.prod(shape[:-1]), shape[-1]
            return Kernels(1, flops, moved_bytes, shape)

        trained = [tensor for tensor in factors if self._is_trained and tensor.value in graph.differentiable]
        weight = deferrable_weight(graph, operator)
        return work._replace(
            forward=[product_for(result)],
            backward=[product_for(tensor) for tensor in trained if tensor.value is not weight],
            deferred=[product_for(tensor) for tensor in trained if tensor.value is weight],
            deferred_bytes=sum(tensor.bytes for tensor in self.tensors if tensor.value not in graph.parameter_names),
            dispatches=(1, 2 if self._is_trained else 0),
        )

    def _with_one_kernel(self, work: Work) -> Work:
        """In each pass, bound by its arithmetic or by the bytes that it moves."""
        operator, profile, fusion, share = self.operator, self.profile, self.fusion, self.share
        moved = [tensor for tensor in self.tensors if not fusion or fusion.moves(operator, tensor.value)]
        if not moved:  # it lies wholly inside a fused kernel
            return work
        own_bytes = 0 if self._is_fused else work.saved_bytes
        forward_bytes = sum(tensor.bytes for tensor in moved) + own_bytes
        if operator.is_a(Trait.LOOKUP):
            forward_bytes = 2 * self.tensors[-1].bytes
        backward_bytes: float = sum(tensor.bytes for tensor in moved if tensor.value in self.graph.differentiable)
        if profile.saved or own_bytes or self._is_fused:  # the backward reads the forward's tensors again
            backward_bytes += forward_bytes
        if isinstance(operator.target, FunctionCall) or operator.name == SDPA:  # these may be many kernels
            forward_bytes = max(forward_bytes, profile.forward_bytes * share)
            backward_bytes = max(backward_bytes, profile.backward_bytes * share)
        kernel = Kernels()
        if profile.attention not in (None, AttentionKernel.QUADRATIC):
            kernel = Kernels(attention="masked" if operator.args["attn_mask"] else "plain")
        forward = kernel._replace(flops=profile.forward_flops * share, moved_bytes=forward_bytes)
        backward = kernel._replace(flops=profile.backward_flops * share, moved_bytes=backward_bytes)
        return work._replace(forward=[forward], backward=[backward] if self._is_trained else [])

    def _as_attention(self, work: Work) -> Work:
        """With the tensors around torch's kernel that do not shrink with a rank's share, or are not always kept."""
        operator, kernel = self.operator, self.profile.attention
        shapes = {name: tensor.shape for (name, _), tensor in zip(operator.operands, self.tensors)}
        query, key, value = shapes["query"], shapes["key"], shapes["value"]
        itemsize = operator.output.dtype.itemsize
        if kernel == AttentionKernel.QUADRATIC:  # its first product gives the scores, in float32 at least
            score_bytes = math.prod(query[:-1]) * key[-2] * max(itemsize, 4)
            dtype = sum_dtype(operator.autocast or operator.output.dtype)
            return work._replace(kept_bytes=self.tensors[-1].bytes + score_bytes, dtype=dtype)

        copied_bytes = repeated_bytes = 0
        if kernel == AttentionKernel.FUSED_ON_REPEATED_HEADS:
            copied_bytes = repeated_bytes = math.prod(query[:-2]) * key[-2] * (key[-1] + value[-1]) * itemsize
        mask = operator.args["attn_mask"]
        if mask and mask.dtype == torch.bool:  # torch turns it into one to add
            copied_bytes += math.prod(shapes["attn_mask"]) * itemsize
        if not copied_bytes:
            return work
        # The copies are written and then read. A recomputed block keeps none, and makes them again.
        forward = [*work.forward, Kernels(moved_bytes=2 * copied_bytes)]
        work = work._replace(forward=forward, is_kept_whole=False, dispatches=(1, len(work.backward)))
        if not self._is_trained:
            return work._replace(temporary_bytes=work.temporary_bytes + copied_bytes)
        summing = [Kernels(moved_bytes=2 * repeated_bytes)] if repeated_bytes else []
        return work._replace(
            backward=[*work.backward, *summing],
            saved_bytes=work.saved_bytes + copied_bytes,
            temporary_bytes=work.temporary_bytes + repeated_bytes,  # the repeated heads' gradients, until summed
        )
