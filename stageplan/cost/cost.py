"""The cost of one choice, in every currency that the search adds up."""

from collections.abc import Iterable
from typing import NamedTuple


class Cost(NamedTuple):
    # Seconds for each microbatch.
    forward: float = 0.0
    backward: float = 0.0
    traffic: float = 0.0
    """ZeRO-3's gathers and reductions, which run beside the computation."""
    # Seconds for each step.
    update: float = 0.0
    # Bytes for each microbatch in flight.
    saved: float = 0.0
    checkpoint: float = 0.0
    """What a recomputed block keeps in place of `saved`: its inputs."""
    # Bytes throughout the step.
    parameters: float = 0.0
    gradients: float = 0.0
    optimizer: float = 0.0
    gathered: float = 0.0
    # Bytes while one block runs.
    borrowed: float = 0.0

    @property
    def resident(self) -> float:
        return self.parameters + self.gradients + self.optimizer + self.gathered

    def times(self, count: float) -> "Cost":
        return Cost(*(amount * count for amount in self))


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs)))


def least(costs: Iterable[Cost]) -> Cost:
    """A lower bound in each currency."""
    return Cost(*map(min, zip(*costs)))
