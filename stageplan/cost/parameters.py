"""What a parameter costs to hold, gather, reduce and update, at each level of ZeRO (arXiv 1910.02054)."""

from dataclasses import dataclass
from functools import cached_property

from stageplan.cluster.cluster import Cluster, Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.offload import with_state_on_host
from stageplan.cost.pricing import memory_seconds
from stageplan.plan.optimizers import OptimizerKind
from stageplan.sharding.types import INVARIANT, REPLICATED, Move, ShardType

_ADAM_PASSES = 20  # torch's AdamW, unless fused, is eight operators that read and write this many tensors in all


@dataclass(frozen=True)
class ElementBytes:
    """A parameter's bytes per element."""

    stored: int
    compute: int
    summed: int
    """Of its gradient, while that is added up over microbatches and ranks."""
    optimizer: OptimizerKind

    def at_rest(self, is_trained: bool) -> float:
        """With its gradient and the optimizer's state."""
        return 2 * self.stored + self.optimizer.state_bytes(self.stored) if is_trained else self.stored


@dataclass(frozen=True)
class ParameterCosts:
    """For one submesh."""

    cluster: Cluster
    shards: Group
    """The ranks of the data axis that share one copy."""
    replicas: Group
    """Those that hold the same shard."""
    model_axis: Group
    zero: int
    has_backward: bool
    steps_per_update: int
    """They share the costs of the update, and of the sums over replicas."""
    is_on_host: bool

    @property
    def device(self) -> Device:
        return self.cluster.device

    def cost(self, size: ElementBytes, elements: int, is_trained: bool, shard_type: ShardType, is_shared: bool) -> Cost:
        """For the `elements` of a parameter on one rank of the model axis.

        A replicated one has its gradient summed or copied over the model axis. One that blocks share stays gathered.
        """
        cost = self._on_device(size, elements, is_trained, shard_type, is_shared)
        if not self.is_on_host:
            return cost
        gathers, is_sharded = 1 + (self.has_backward and not is_shared), self.shards.ranks > 1
        summed_again = self.replicas.ranks > 1 or (self.model_axis.ranks > 1 and shard_type in (REPLICATED, INVARIANT))
        return with_state_on_host(
            cost, self.cluster, self.zero, gathers, is_sharded, summed_again, self.steps_per_update
        )

    def _on_device(
        self, size: ElementBytes, elements: int, is_trained: bool, shard_type: ShardType, is_shared: bool
    ) -> Cost:
        shard_bytes = elements * size.stored / self.shards.ranks
        weight_bytes = elements * size.compute
        cost = self._weight_cost(weight_bytes, size.compute != size.stored, is_shared) + Cost(parameters=shard_bytes)
        if not is_trained:
            return cost

        device, summed_bytes = self.device, elements * size.summed
        summed_shard_bytes = summed_bytes / self.shards.ranks
        update_rate = (device.update_gbytes_per_second or device.memory_gbytes_per_second / _ADAM_PASSES) * 1e9
        update_seconds = self._host_seconds + shard_bytes / update_rate
        if size.optimizer.updates_whole:  # it gathers the gradient, and the weight or its momentum
            is_split = shard_type not in (REPLICATED, INVARIANT)
            whole_bytes = elements * size.stored * (self.model_axis.ranks if is_split else 1)
            gathers = self.shards.seconds(Move.ALL_GATHER, elements * size.stored)
            gathers += self.model_axis.seconds(Move.ALL_GATHER, whole_bytes) if is_split else 0
            update_seconds = self._host_seconds + whole_bytes / update_rate + 2 * gathers
        over_model_axis = {REPLICATED: Move.ALL_REDUCE, INVARIANT: Move.ALL_GATHER}.get(shard_type)
        cost += Cost(
            late_sums=self.model_axis.transfer_seconds(over_model_axis, summed_shard_bytes) if over_model_axis else 0,
            update=update_seconds / self.steps_per_update,
            gradients=shard_bytes,
            optimizer=size.optimizer.state_bytes(size.stored) * elements / self.shards.ranks,
        )
        over_replicas = self.replicas.transfer_seconds(Move.ALL_REDUCE, summed_shard_bytes)
        if self.replicas.ranks > 1:
            over_replicas += memory_seconds(device, 2 * summed_shard_bytes)  # into a bucket
        over_replicas /= self.steps_per_update
        accumulate = memory_seconds(device, weight_bytes + 2 * summed_bytes)  # a microbatch's gradient to the others'
        if self.zero == 0:
            cast_bytes = summed_bytes if size.summed != size.stored else 0
            return cost + Cost(backward=accumulate, early_sums=over_replicas, gathered=cast_bytes)

        reduce = self.shards.transfer_seconds(Move.REDUCE_SCATTER, summed_bytes)
        pack = self._host_seconds + memory_seconds(device, weight_bytes + summed_bytes + 3 * shard_bytes)
        cost += Cost(early_sums=over_replicas, flat_gradients=summed_bytes)
        if self.zero == 1:
            whole_gradient = Cost(gathered=summed_bytes, accumulated=summed_bytes)
            return cost + whole_gradient + Cost(backward=accumulate, early_sums=reduce + pack)
        # A shared parameter's gradient stays whole until its first user's backward.
        return cost + Cost(backward=pack, traffic=reduce, gathered=weight_bytes if is_shared else 0)

    def lent(self, cost: Cost, share: float) -> Cost:
        """Changes a parameter's `cost` for an eager region that gathers it, whose largest layer has this `share`.

        The region has two layers' weights at a time, and gathers them once more if its block is recomputed.
        """
        if self.zero < 3:
            return cost
        passes = 1 + self.has_backward + bool(cost.flat_gradients)
        return cost.replace(
            zero3_weights=min(2 * share, 1) * cost.zero3_weights,
            flat_gradients=share * cost.flat_gradients,
            recompute=cost.forward + cost.traffic / passes,
            early_sums=0,
            late_sums=cost.early_sums + cost.late_sums,
        )

    def whole_for_a_step(self, size: ElementBytes, elements: int) -> Cost:
        """What it adds to a split parameter's cost to gather all its `elements` once, and scatter their gradient."""
        weight_bytes, summed_bytes, ranks = elements * size.compute, elements * size.summed, self.model_axis.ranks

        def over_both_axes(move: Move, whole_bytes: float) -> float:
            moving = self.model_axis.seconds(move, whole_bytes)
            if self.zero:
                moving += self.shards.seconds(move, whole_bytes / ranks)
            return moving + memory_seconds(self.device, 2 * whole_bytes) + self._host_seconds

        return Cost(
            backward=memory_seconds(self.device, weight_bytes + 2 * summed_bytes),
            late_sums=over_both_axes(Move.ALL_GATHER, weight_bytes) + over_both_axes(Move.REDUCE_SCATTER, summed_bytes),
            gathered=weight_bytes + summed_bytes,
        )

    def _weight_cost(self, weight_bytes: int, is_cast: bool, is_shared: bool) -> Cost:
        """Of having the whole weight in the dtype to compute in."""
        if self.zero == 0:
            return Cost(gathered=weight_bytes if is_cast else 0)
        gather = self.shards.transfer_seconds(Move.ALL_GATHER, weight_bytes)
        # FSDP copies out of a flat buffer, on the stream that computes.
        unpack = self._host_seconds + memory_seconds(self.device, 2 * weight_bytes)
        if self.zero < 3:
            return Cost(first_gather=gather + unpack, gathered=weight_bytes)
        if is_shared:
            return Cost(forward=unpack, traffic=gather, gathered=weight_bytes)
        cost = Cost(forward=unpack, traffic=gather, zero3_weights=weight_bytes)
        return cost + Cost(backward=unpack, traffic=gather) if self.has_backward else cost

    @property
    def _host_seconds(self) -> float:
        return self.device.host_microseconds * 1e-6

    @cached_property
    def block_cost(self) -> Cost:
        """The start-up time of a block's collectives on the data axis."""
        gather, reduce = map(self.shards.startup_seconds, (Move.ALL_GATHER, Move.REDUCE_SCATTER))
        host = self.device.collective_microseconds * 1e-6
        if not self.has_backward:
            return Cost(traffic=gather, host_forward=host) if self.zero == 3 else Cost(first_gather=gather)
        over_replicas = Cost(early_sums=self.replicas.startup_seconds(Move.ALL_REDUCE) / self.steps_per_update)
        over_shards = [
            Cost(),
            Cost(first_gather=gather, early_sums=reduce),
            Cost(first_gather=gather, traffic=reduce, host_backward=host),
            Cost(traffic=2 * gather + reduce, host_forward=host, host_backward=2 * host),
        ]
        return over_replicas + over_shards[self.zero]
