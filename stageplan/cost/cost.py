"""The seconds and bytes that one choice costs, in the terms that the search adds up."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

Amount = Any
"""A float, or an array of floats where many costs are handled at once."""


class Cost(NamedTuple):
    # Seconds for each microbatch.
    forward: Amount = 0.0
    backward: Amount = 0.0
    weight: Amount = 0.0
    """The part of `backward` that a zero-bubble schedule can defer."""
    model_axis: Amount = 0.0
    """The part of `forward` and `backward` that conversions take."""
    context_axis: Amount = 0.0
    """The part that goes on traffic between the ranks that share a row."""
    expert_axis: Amount = 0.0
    """The part that goes on sending tokens to their experts and back."""
    data_axis: Amount = 0.0
    """The part that goes on bringing rows together, where they interact."""
    full_recompute: Amount = 0.0
    selective_recompute: Amount = 0.0
    traffic: Amount = 0.0
    """Gathers and reductions on the data axis, which run beside the computation."""
    host_forward: Amount = 0.0
    """What a GPU's host takes to issue the work, until `with_host` has counted that."""
    host_backward: Amount = 0.0
    host_recompute: Amount = 0.0
    # Seconds for each step.
    first_gather: Amount = 0.0
    """The one gather of ZeRO-1 and ZeRO-2."""
    early_sums: Amount = 0.0
    """Gradient sums that can begin during the last backward."""
    late_sums: Amount = 0.0
    """Gradient sums that cannot."""
    update: Amount = 0.0
    # Bytes for each microbatch in flight.
    saved: Amount = 0.0
    checkpoint: Amount = 0.0
    """What a recomputed block keeps in place of `saved`: its inputs."""
    products: Amount = 0.0
    """What selective recomputation keeps besides."""
    deferred: Amount = 0.0
    """What is kept between the two halves of a backward pass."""
    # Bytes throughout the step.
    parameters: Amount = 0.0
    gradients: Amount = 0.0
    optimizer: Amount = 0.0
    gathered: Amount = 0.0
    accumulated: Amount = 0.0
    """The part of `gathered` that the stage's first backward allocates: the whole gradients of ZeRO-1."""
    # Bytes while one block runs.
    regathered: Amount = 0.0
    """Gathered activations that are left out of `saved`. A recomputed block has them all at once."""
    zero3_weights: Amount = 0.0
    """Its gathered weights, under ZeRO-3."""
    flat_gradients: Amount = 0.0
    """FSDP's copy of its gradients, in the dtype of their sum."""

    @property
    def resident(self) -> Amount:
        return self.parameters + self.gradients + self.optimizer + self.gathered

    @property
    def fsdp_bytes(self) -> Amount:
        """The running block's weights, the next one's, and its gradients before and after their flat copy."""
        return 3 * self.zero3_weights + self.flat_gradients

    @property
    def once_a_step_seconds(self) -> Amount:
        return self.first_gather + self.early_sums + self.late_sums + self.update

    def recompute_seconds(self, level: str) -> Amount:
        """What a level of recomputation adds to a microbatch."""
        if level == "none":
            return 0 * self.full_recompute  # zeros of the same shape
        return self.selective_recompute if level == "selective" else self.full_recompute

    def microbatch_seconds(self, level: str) -> Amount:
        """The forward, the backward and the recomputation."""
        return self.forward + self.backward + self.recompute_seconds(level)

    def kept_bytes(self, level: str) -> Amount:
        """What a microbatch keeps from forward to backward, at a level of recomputation."""
        if level == "none":
            return self.saved
        return self.checkpoint + self.products if level == "selective" else self.checkpoint

    def with_host(self) -> "Cost":
        """For a block. The host runs ahead of the device, so the slower of the two sets the pace.

        Where they are about as fast, each keeps the other waiting now and then. The hypotenuse is a maximum that is
        rounded in that way.
        """
        if not self.host_forward:
            return self
        backward, with_recompute = (
            math.hypot(self.backward, self.host_backward),
            self.host_backward + self.host_recompute,
        )
        return self._replace(
            forward=math.hypot(self.forward, self.host_forward),
            backward=backward,
            full_recompute=math.hypot(self.backward + self.full_recompute, with_recompute) - backward,
            selective_recompute=math.hypot(self.backward + self.selective_recompute, with_recompute) - backward,
            host_forward=0.0,
            host_backward=0.0,
            host_recompute=0.0,
        )

    def times(self, count: float) -> "Cost":
        return Cost(*[amount * count for amount in self])


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs)))


def least(costs: Iterable[Cost]) -> Cost:
    """A lower bound in each term."""
    return Cost(*map(min, zip(*costs)))


def most(costs: Iterable[Cost]) -> Cost:
    """An upper bound in each term."""
    return Cost(*map(max, zip(*costs)))
