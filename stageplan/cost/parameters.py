"""What a parameter costs to hold, gather, reduce and update."""

from dataclasses import dataclass

from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.kernels import memory_seconds
from stageplan.sharding.types import Move

_ADAM_STATES = 2
_ADAM_PASSES = 20  # torch's AdamW, unless fused, is eight operators that read and write this many tensors in all


@dataclass(frozen=True)
class ElementBytes:
    """A parameter's bytes per element."""

    stored: int
    compute: int
    summed: int
    """Of its gradient, while that is added up over microbatches and ranks."""


@dataclass(frozen=True)
class ParameterCosts:
    """How a submesh holds its parameters."""

    device: Device
    shards: Group
    """The ranks of the data axis that share one copy."""
    replicas: Group
    """Those that hold the same shard."""
    model_axis: Group
    zero: int

    def cost(
        self, element_bytes: ElementBytes, elements: int, trained: bool, partial: bool = False, shared: bool = False
    ) -> Cost:
        """For the `elements` of a parameter on one rank of the model axis.

        A `partial` one has its gradient summed over the model axis. One `shared` by several blocks stays gathered.
        """
        device, shards = self.device, self.shards
        at_rest = elements * element_bytes.stored / shards.ranks
        working, summed = elements * element_bytes.compute, elements * element_bytes.summed * trained
        host = device.host_microseconds * 1e-6
        update_rate = (device.update_gbytes_per_second or device.memory_gbytes_per_second / _ADAM_PASSES) * 1e9
        copies = self.replicas.transfer_seconds(Move.ALL_REDUCE, summed / shards.ranks)
        if self.replicas.ranks > 1:
            copies += memory_seconds(device, 2 * summed / shards.ranks)  # into a bucket
        cost = Cost(
            late_sums=partial * self.model_axis.transfer_seconds(Move.ALL_REDUCE, summed / shards.ranks),
            update=trained * (host + at_rest / update_rate),
            parameters=at_rest,
            gradients=trained * at_rest,
            optimizer=trained * _ADAM_STATES * at_rest,
        )
        add = memory_seconds(device, working * trained + 2 * summed)  # a microbatch's gradient to the others'
        if self.zero == 0:
            casts = working * (element_bytes.compute != element_bytes.stored) + summed * (
                element_bytes.summed != element_bytes.stored
            )
            return cost._replace(backward=add, early_sums=copies, gathered=casts)

        # FSDP copies into and out of flat buffers, on the stream that computes.
        gather, unpack = shards.transfer_seconds(Move.ALL_GATHER, working), host + memory_seconds(device, 2 * working)
        reduce = shards.transfer_seconds(Move.REDUCE_SCATTER, summed)
        pack = trained * (host + memory_seconds(device, working + summed + 3 * at_rest))
        cost = cost._replace(late_sums=cost.late_sums + copies, flat_gradients=summed)
        if self.zero == 1:
            return cost._replace(
                backward=add,
                first_gather=gather + unpack,
                early_sums=reduce + pack,
                gathered=working + summed,
                accumulated=summed,
            )
        if self.zero == 2:
            gathered = working * (1 + trained * shared)
            return cost._replace(backward=pack, traffic=reduce, first_gather=gather + unpack, gathered=gathered)
        if shared:
            gathered = working * (1 + trained)
            return cost._replace(forward=unpack, backward=pack, traffic=gather + reduce, gathered=gathered)
        return cost._replace(forward=unpack, backward=unpack + pack, traffic=2 * gather + reduce, zero3_weights=working)

    def block_cost(self) -> Cost:
        """The start-up time of a block's collectives on the data axis."""
        gather, reduce = map(self.shards.startup_seconds, (Move.ALL_GATHER, Move.REDUCE_SCATTER))
        return [
            Cost(early_sums=self.replicas.startup_seconds(Move.ALL_REDUCE)),
            Cost(first_gather=gather, early_sums=reduce),
            Cost(first_gather=gather, traffic=reduce),
            Cost(traffic=2 * gather + reduce),
        ][self.zero]
