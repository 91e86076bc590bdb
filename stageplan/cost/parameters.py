"""What a parameter costs to hold, gather, reduce and update."""

from dataclasses import dataclass

from stageplan.cluster.cluster import Device
from stageplan.cost.collectives import Group
from stageplan.cost.cost import Cost
from stageplan.cost.operators import memory_seconds
from stageplan.sharding.types import Move

_ADAM_STATES = 2
_ADAM_PASSES = 7  # it reads the weight, the gradient and both states, and writes all but the gradient


@dataclass(frozen=True)
class Storage:
    """A parameter's bytes per element."""

    stored: int
    compute: int
    summed: int
    """Of its gradient, while that is added up over microbatches and ranks."""


@dataclass(frozen=True)
class Holding:
    """How a stage holds its parameters."""

    device: Device
    data_axis: Group
    model_axis: Group
    zero: int

    def cost(self, storage: Storage, elements: int, trained: bool, partial: bool = False, shared: bool = False) -> Cost:
        """For the `elements` of a parameter on one rank of the model axis.

        A `partial` one has its gradient summed over the model axis. One `shared` by several blocks stays gathered.
        """
        data, zero = self.data_axis, self.zero if self.data_axis.ranks > 1 else 0
        at_rest = elements * storage.stored / (data.ranks if zero else 1)
        working, summed = elements * storage.compute, elements * storage.summed * trained
        gather = data.transfer_seconds(Move.ALL_GATHER, working)
        reduce = data.transfer_seconds(Move.REDUCE_SCATTER, summed)
        update = trained * memory_seconds(self.device, _ADAM_PASSES * at_rest)
        if partial:
            update += self.model_axis.transfer_seconds(Move.ALL_REDUCE, at_rest)
        cost = Cost(
            backward=memory_seconds(self.device, 3 * summed),  # adding a microbatch's gradient to the others'
            parameters=at_rest,
            gradients=trained * at_rest,
            optimizer=trained * _ADAM_STATES * at_rest,
        )
        if zero == 0:
            copies = working * (storage.compute != storage.stored) + summed * (storage.summed != storage.stored)
            return cost._replace(update=update + data.transfer_seconds(Move.ALL_REDUCE, summed), gathered=copies)
        if zero == 1:
            # While a block's gradients are reduced, FSDP holds a flat copy of them.
            return cost._replace(update=update + gather + reduce, gathered=working + summed, borrowed=summed)
        if shared:
            return cost._replace(
                update=update, traffic=gather + reduce, gathered=working * (1 + trained), borrowed=summed
            )
        # The running block, the next one being fetched, and the gradients before and after their flat copy.
        borrowed = working * (2 + trained) + summed
        return cost._replace(update=update, traffic=2 * gather + reduce, borrowed=borrowed)

    def block_cost(self) -> Cost:
        """The start-up time of a block's collectives on the data axis."""
        startup = self.data_axis.startup_seconds()
        return {0: Cost(), 1: Cost(update=2 * startup), 3: Cost(traffic=3 * startup)}[self.zero]
