"""The cost of one choice, in every currency that the search adds up."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Cost(NamedTuple):
    """Each field is a number, or an array of them where many costs are handled at once."""

    # Seconds for each microbatch.
    forward: Any = 0.0
    backward: Any = 0.0
    weight: Any = 0.0
    """The part of `backward` that a zero-bubble schedule can put off."""
    model_axis: Any = 0.0
    """The part of `forward` and `backward` that conversions take."""
    full_recompute: Any = 0.0
    """What full recomputation adds."""
    selective_recompute: Any = 0.0
    """What selective recomputation adds."""
    traffic: Any = 0.0
    """Gathers and reductions on the data axis, which run beside the computation."""
    # Seconds for each step.
    first_gather: Any = 0.0
    """The gather of ZeRO-1 and ZeRO-2."""
    early_sums: Any = 0.0
    """Gradient sums that can begin during the last backward."""
    late_sums: Any = 0.0
    """Gradient sums that cannot."""
    update: Any = 0.0
    # Bytes for each microbatch in flight.
    saved: Any = 0.0
    checkpoint: Any = 0.0
    """What a recomputed block keeps in place of `saved`: its inputs."""
    products: Any = 0.0
    """What selective recomputation keeps besides."""
    deferred: Any = 0.0
    """What is kept between the two halves of a backward pass."""
    # Bytes throughout the step.
    parameters: Any = 0.0
    gradients: Any = 0.0
    optimizer: Any = 0.0
    gathered: Any = 0.0
    accumulated: Any = 0.0
    """The part of `gathered` that the stage's first backward allocates: the whole gradients of ZeRO-1."""
    # Bytes while one block runs.
    zero3_weights: Any = 0.0
    """Its weights, under ZeRO-3."""
    flat_gradients: Any = 0.0
    """FSDP's copy of its gradients, in the dtype of their sum."""

    @property
    def resident(self) -> Any:
        return self.parameters + self.gradients + self.optimizer + self.gathered

    def recompute_seconds(self, level: str) -> Any:
        """What a level of recomputation adds to a microbatch."""
        return {"none": 0 * self.full_recompute, "selective": self.selective_recompute, "full": self.full_recompute}[
            level
        ]

    def kept_bytes(self, level: str) -> Any:
        """What a microbatch keeps from forward to backward, at a level of recomputation."""
        return {"none": self.saved, "selective": self.checkpoint + self.products, "full": self.checkpoint}[level]

    def times(self, count: float) -> "Cost":
        return Cost(*[amount * count for amount in self])


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs)))


def least(costs: Iterable[Cost]) -> Cost:
    """A lower bound in each currency."""
    return Cost(*map(min, zip(*costs)))
