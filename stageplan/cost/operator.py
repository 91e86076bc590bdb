"""What one operator costs under a strategy, and what one value costs to convert, on a rank of the model axis."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost, total
from stageplan.cost.cost_graph import Issued, Option
from stageplan.cost.fusion import Fusion
from stageplan.cost.kernels import kernel_seconds, tiled_flops
from stageplan.cost.profiles import Profile
from stageplan.cost.region import exchanges, region_cost
from stageplan.ir.custom_functions import FunctionCall
from stageplan.ir.deferral import deferrable_weight
from stageplan.ir.graph import Graph
from stageplan.ir.operator import Operator
from stageplan.ir.region import AxisName, Region, Site
from stageplan.ir.traits import SDPA, Trait
from stageplan.ir.values import Sizes, Value
from stageplan.regions.attention.copies import attention_bytes
from stageplan.sharding.rules.attention import AttentionKernel
from stageplan.sharding.strategies import Strategy
from stageplan.sharding.types import Move, ShardRange, ShardType, local_shape
from stageplan.sharding.values import resting_types


@dataclass(frozen=True)
class OperatorCosts:
    """For one model axis and one microbatch size."""

    graph: Graph
    sizes: Sizes
    device: Device
    model_axis: Group
    other_axes: Mapping[AxisName, Group]
    profile_of: Callable[[Operator], Profile]
    is_view: Callable[[Operator], bool]
    _shapes: dict[tuple[Value, ShardType], tuple[int, ...]] = field(default_factory=dict)
    _port_types: dict[Value, tuple[ShardType, ...]] = field(default_factory=dict)
    _conversions: dict[tuple[int, Move, Move, bool, bool], Option] = field(default_factory=dict)

    def local_shape(self, value: Value, shard_type: ShardType) -> tuple[int, ...]:
        key = (value, shard_type)
        if key not in self._shapes:
            self._shapes[key] = local_shape(value, shard_type, self.sizes, self.model_axis.ranks)
        return self._shapes[key]

    def local_bytes(self, value: Value, shard_type: ShardType) -> int:
        return math.prod(self.local_shape(value, shard_type)) * value.dtype.itemsize

    def port_types(self, value: Value) -> tuple[ShardType, ...]:
        if value not in self._port_types:
            self._port_types[value] = tuple(resting_types(self.graph, value, self.model_axis.ranks, self.sizes))
        return self._port_types[value]

    def conversion(
        self, value: Value, forward: Move, backward: Move, is_recomputed: bool = False, regathers: bool = False
    ) -> Option:
        """If it `regathers`, the backward makes the forward move again, unless a recomputation has just done so."""
        whole_bytes = self.sizes.bytes(value)
        key = (whole_bytes, forward, backward, is_recomputed, regathers)
        if key not in self._conversions:
            backwards = (forward, backward) if regathers else (backward,)
            there, back = (
                self._move_seconds(forward, whole_bytes),
                sum(self._move_seconds(m, whole_bytes) for m in backwards),
            )
            repeats = is_recomputed and not regathers
            cost = Cost(
                there,
                back,
                model_axis=there + back,
                full_recompute=there if repeats else 0.0,
                selective_recompute=there if repeats else 0.0,
                host_forward=self._host_seconds(forward),
                host_backward=sum(map(self._host_seconds, backwards)),
                host_recompute=self._host_seconds(forward) if repeats else 0.0,
                regathered=whole_bytes if regathers else 0.0,
            )
            passes = [("forward", forward), *(("backward", move) for move in backwards)]
            issued = tuple((phase, move.value, whole_bytes) for phase, move in passes if move.communicates)
            self._conversions[key] = Option("conversion", cost, collectives=issued)
        return self._conversions[key]

    def _host_seconds(self, move: Move) -> float:
        if move == Move.NOTHING:
            return 0.0
        return 1e-6 * (self.device.collective_microseconds if move.communicates else self.device.dispatch_microseconds)

    def _move_seconds(self, move: Move, whole_bytes: int) -> float:
        if move == Move.NOTHING:
            return 0.0
        copied_bytes = whole_bytes / (self.model_axis.ranks if move in (Move.SLICE, Move.ALL_TO_ALL) else 1)
        copy = kernel_seconds(self.device, 0, 2 * copied_bytes)
        return copy + (self.model_axis.seconds(move, whole_bytes) if move.communicates else 0)

    def option(self, operator: Operator, strategy: Strategy, is_recomputed: bool, fusion: Fusion | None) -> Option:
        """`is_recomputed` says whether the block's recomputation would reach it. A compiled block has a `fusion`."""
        call = _LocalCall(self, operator, strategy, is_recomputed, fusion)
        if isinstance(operator.target, Region):
            return call.as_region()
        return call.as_view() if self.is_view(operator) else call.as_kernel()


class _Tensor(NamedTuple):
    value: Value
    shard_type: ShardType
    local_bytes: int


class _LocalCall:
    """One rank's share of an operator."""

    def __init__(
        self, costs: OperatorCosts, operator: Operator, strategy: Strategy, is_recomputed: bool, fusion: Fusion | None
    ) -> None:
        self._costs, self._graph, self._device = costs, costs.graph, costs.device
        self._operator, self._strategy, self._profile = operator, strategy, costs.profile_of(operator)
        self._is_recomputed, self._fusion = is_recomputed, fusion
        self._is_fused = fusion is not None and operator in fusion.fused
        self._is_trained = self._passes_gradient(operator)
        self._dtype = operator.autocast or operator.output.dtype
        typed = zip((*operator.inputs, *operator.outputs), (*strategy.inputs, *strategy.outputs))
        self._tensors = [_Tensor(value, kind, costs.local_bytes(value, kind)) for value, kind in typed]
        self._share = 1.0
        """Of the whole operator's work."""
        if strategy.extent is not None:
            extent = costs.sizes(strategy.extent)
            self._share = ShardRange.of(extent, costs.model_axis.ranks, 0).size / extent

        added_bytes = self._added_gradient_bytes()
        self._adding_seconds = kernel_seconds(self._device, 0, 3 * added_bytes) if added_bytes else 0.0
        self._temporary_bytes = self._profile.temporary_bytes * self._share
        if self._profile.backward_bytes or isinstance(
            operator.target, Region
        ):  # the gradient that is added is a new tensor
            self._temporary_bytes += added_bytes

    def _passes_gradient(self, operator: Operator) -> bool:
        return not self._graph.differentiable.isdisjoint(operator.outputs)

    def _added_gradient_bytes(self) -> int:
        """Of its inputs' gradients, those that are added to one which a later user of the input has made."""
        if self._fusion or not self._is_trained:
            return 0
        graph, operator = self._graph, self._operator
        return sum(
            local_bytes
            for value, _, local_bytes in self._tensors[: len(operator.inputs)]
            if value in graph.differentiable
            and value not in graph.parameter_names
            and next(filter(self._passes_gradient, reversed(graph.consumers[value])), operator) is not operator
        )

    def as_view(self) -> Option:
        """A view costs only the host's time, which compilation removes."""
        is_free = self._device.kind == "gpu" or self._fusion
        forward = 0.0 if is_free else self._device.launch_microseconds * 1e-6
        if self._profile.backward_bytes and not self._fusion:  # as a slice's, which is as large as the whole
            backward = kernel_seconds(self._device, 0, self._profile.backward_bytes * self._share)
        else:
            backward = forward if self._is_trained else 0.0
        again = forward if self._is_recomputed else 0.0
        cost = Cost(forward, backward + self._adding_seconds, full_recompute=again, selective_recompute=again)
        cost = cost if self._fusion else self._with_dispatch(cost)
        # Where the view and its base are both live, they are the same memory.
        alias_bytes = self._tensors[-1].local_bytes if self._operator.inputs[0] in self._graph.producers else 0
        return Option(self._strategy.name, cost, self._temporary_bytes - alias_bytes)

    def _with_dispatch(self, cost: Cost, backward_kernels: int = 1, collectives: int = 0) -> Cost:
        if not (seconds := self._device.dispatch_microseconds * 1e-6):
            return cost
        forward = seconds + collectives * self._device.collective_microseconds * 1e-6
        return cost._replace(
            host_forward=forward,
            host_backward=backward_kernels * seconds if self._is_trained else 0.0,
            host_recompute=forward if self._is_recomputed else 0.0,
        )

    def as_kernel(self) -> Option:
        operator, profile = self._operator, self._profile
        is_matrix_product = operator.is_a(Trait.MATRIX_PRODUCT) and profile.forward_flops and len(operator.inputs) > 1
        kernels = self._product_kernels() if is_matrix_product else self._other_kernels()
        issued = self._statistics_gather()
        gather = sum(self._costs.model_axis.seconds(Move.ALL_GATHER, size) for _, _, size in issued)
        forward = kernels.forward + gather
        again = forward if self._is_recomputed else 0.0

        # A fused kernel computes again what it would have saved, unless that is random.
        saved_bytes = 0.0 if self._is_fused and not operator.is_random else profile.own_saved_bytes * self._share
        is_kept = operator.is_a(Trait.PRODUCT) and (self._is_recomputed or not self._fusion)
        cost = Cost(
            forward,
            kernels.backward + self._adding_seconds,
            weight=kernels.weight,
            model_axis=gather,
            full_recompute=again,
            selective_recompute=0.0 if operator.is_a(Trait.PRODUCT) else again,
            saved=saved_bytes,
            products=self._tensors[-1].local_bytes + saved_bytes if is_kept else 0.0,
            deferred=kernels.deferred,
        )
        if forward:  # it is not inside another's fused kernel
            cost = self._with_dispatch(cost, 2 if is_matrix_product else 1, len(issued))
        option = self._option(cost, saved_bytes if self._is_fused else self._temporary_bytes, issued)
        return self._as_attention(option) if profile.attention else option

    def as_region(self) -> Option:
        costs, graph, operator = self._costs, self._graph, self._operator
        typed = list(zip(operator.operands, self._strategy.inputs))
        shapes = {name: costs.local_shape(value, kind) for (name, value), kind in typed}
        trained = {name for name, value in operator.operands if self._is_trained and value in graph.differentiable}
        flags = self._device.kind == "cpu", self._fusion is not None, self._device.has_grouped_kernel
        work = operator.target.work(Site(operator, costs.sizes, shapes, trained, self._strategy.variant, *flags))
        issued = self._statistics_gather()
        gather = sum(costs.model_axis.seconds(Move.ALL_GATHER, size) for _, _, size in issued)
        defers = not self._fusion and deferrable_weight(graph, operator) is not None
        cost = region_cost(
            work,
            self._device,
            costs.other_axes,
            operator.inputs[0].dtype,
            self._is_recomputed,
            defers,
        )
        around = Cost(gather, self._adding_seconds, model_axis=gather, full_recompute=gather * self._is_recomputed)
        around = around._replace(host_forward=len(issued) * self._device.collective_microseconds * 1e-6)
        return self._option(
            total([cost, around]), work.temporary_bytes + self._temporary_bytes, (*issued, *exchanges(work))
        )

    def _option(self, cost: Cost, workspace_bytes: float, issued: tuple[Issued, ...]) -> Option:
        graph, operator = self._graph, self._operator
        weights = [t for t in self._tensors if t.value in graph.parameter_names and t.value in graph.differentiable]
        activations = (t for t in self._tensors if t.value in graph.producers and t.value in graph.staged)
        in_use = sum(t.local_bytes for t in activations if not self._fusion or self._fusion.moves(operator, t.value))
        gradient_bytes = sum(t.local_bytes for t in weights)
        return Option(self._strategy.name, cost, workspace_bytes, issued, gradient_bytes, workspace_bytes + in_use)

    def _as_attention(self, option: Option) -> Option:
        """Selective recomputation keeps only what the products give, and makes the kernel's inputs again."""
        named = zip(self._operator.operands, self._strategy.inputs)
        shapes = {name: self._costs.local_shape(value, kind) for (name, value), kind in named}
        assert self._profile.attention
        own = attention_bytes(self._operator, self._profile.attention, shapes)
        if own.scores:
            products = option.cost.products and self._tensors[-1].local_bytes + own.scores
            return option._replace(cost=option.cost._replace(products=products))
        if not own.copies:
            return option
        copying = kernel_seconds(self._device, 0, 2 * own.copies)  # they are written, and then read
        again = copying if self._is_recomputed else 0.0
        added = Cost(copying, full_recompute=again, selective_recompute=again)
        if self._is_trained:
            summing = kernel_seconds(self._device, 0, 2 * own.repeated_heads) if own.repeated_heads else 0.0
            added = added._replace(backward=summing, saved=own.copies)
        temporary_bytes = own.repeated_heads if self._is_trained else own.copies  # the heads' gradients, until summed
        return option._replace(
            cost=total([option.cost, added]), workspace_bytes=option.workspace_bytes + temporary_bytes
        )

    def _product_kernels(self) -> Cost:
        """One product gives the result, and one gives each factor's gradient."""
        graph, operator, tensors = self._graph, self._operator, self._tensors
        matrices = [at for at, value in enumerate(operator.inputs) if value.ndim > 1]
        factors = matrices[-2:] if matrices and operator.name != "linear" else [0, 1]
        involved = [*(tensors[at] for at in factors), tensors[-1]]
        flops, moved_bytes = self._profile.forward_flops * self._share, sum(t.local_bytes for t in involved)
        is_batched = all(tensor.value.ndim > 2 for tensor in involved)

        def seconds_to_make(result: _Tensor) -> float:
            shape = self._costs.local_shape(result.value, result.shard_type)
            tiled = tiled_flops(self._device, flops, shape, is_batched)
            return kernel_seconds(self._device, tiled, moved_bytes, self._dtype)

        gradients = {at: seconds_to_make(tensors[at]) for at in factors if tensors[at].value in graph.differentiable}
        cost = Cost(seconds_to_make(tensors[-1]), sum(gradients.values()) if self._is_trained else 0.0)
        if self._fusion or not (weight := deferrable_weight(graph, operator)):
            return cost
        activation_bytes = sum(t.local_bytes for t in tensors if t.value not in graph.parameter_names)
        return cost._replace(weight=gradients[operator.inputs.index(weight)], deferred=activation_bytes)

    def _other_kernels(self) -> Cost:
        """One kernel each way, bound by its arithmetic or by the bytes that it moves."""
        operator, profile, fusion, share = self._operator, self._profile, self._fusion, self._share
        moved = [tensor for tensor in self._tensors if not fusion or fusion.moves(operator, tensor.value)]
        if not moved:  # it lies wholly inside a fused kernel
            return Cost()
        own_bytes = 0 if self._is_fused else profile.own_saved_bytes * share
        if operator.is_a(Trait.LOOKUP):
            forward_bytes: float = 2 * self._tensors[-1].local_bytes
        else:
            forward_bytes = sum(tensor.local_bytes for tensor in moved) + own_bytes
        backward_bytes: float = sum(t.local_bytes for t in moved if t.value in self._graph.differentiable)
        if profile.saved or own_bytes or self._is_fused:  # the backward reads the forward's tensors again
            backward_bytes += forward_bytes
        if isinstance(operator.target, FunctionCall) or operator.name == SDPA:  # these may be many kernels
            forward_bytes = max(forward_bytes, profile.forward_bytes * share)
            backward_bytes = max(backward_bytes, profile.backward_bytes * share)
        work, dtype = share, self._dtype
        if profile.attention == AttentionKernel.QUADRATIC:
            dtype = torch.promote_types(dtype, torch.float32)
        elif profile.attention:
            work /= self._device.attention_share
        forward = kernel_seconds(self._device, profile.forward_flops * work, forward_bytes, dtype)
        if not self._is_trained:
            return Cost(forward)
        return Cost(forward, kernel_seconds(self._device, profile.backward_flops * work, backward_bytes, dtype))

    def _statistics_gather(self) -> tuple[Issued, ...]:
        """A kernel on a part of the vocabulary gathers a few numbers for each element of its result."""
        kernel, costs = self._strategy.kernel, self._costs
        if not kernel or not kernel.finish:
            return ()
        elements = costs.model_axis.ranks * kernel.statistics * math.prod(costs.sizes.shape(self._operator.output))
        return (("forward", Move.ALL_GATHER.value, elements * max(self._dtype.itemsize, 4)),)
