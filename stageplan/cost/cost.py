"""The seconds and bytes that one choice costs, in the terms that the search adds up."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from stageplan.plan.recomputation import KEPT_TRAITS

Amount = Any
"""A float, or an array of floats where many costs are handled at once."""

_PLACES: dict[str, int | slice] = {}


class _Term:
    """Names the next place in a cost's vector."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._place = _PLACES[name] = self._next_place()

    def _next_place(self) -> int | slice:
        return len(_PLACES)

    def __get__(self, cost: "Cost", owner: type) -> Amount:
        return cost.terms[self._place]


class _TermOfEachLevel(_Term):
    """The vector ends with two of these for each level in `KEPT_TRAITS`. One number stands for all levels."""

    def _next_place(self) -> slice:
        return slice(len(_PLACES), None, 2)


class Cost:
    """A vector of named terms. With further axes it is many costs, such as those of a stage's blocks."""

    __slots__ = ("terms",)

    # Seconds for each microbatch.
    forward = _Term()
    backward = _Term()
    weight = _Term()  # the part of `backward` that a zero-bubble schedule can defer
    uncovered = _Term()  # the traffic that hides behind `weight`, and so is added to `backward` if that is deferred
    model_axis = _Term()  # these four are the parts of `forward` and `backward` that go on each axis's collectives
    context_axis = _Term()
    expert_axis = _Term()
    data_axis = _Term()
    offloading = _Term()  # the part of them that waits for transfers to and from the host
    accumulating = _Term()  # what offloaded gradients add to each backward but the first of an update
    traffic = _Term()  # FSDP's gathers and reductions, which run beside the computation
    host_forward = _Term()  # what a GPU's host takes to issue the work, until `with_host` has counted that
    host_backward = _Term()
    host_recompute = _Term()
    # Seconds for each step.
    first_gather = _Term()  # the one gather of ZeRO-1 and ZeRO-2
    early_sums = _Term()  # gradient sums that can begin during the last backward
    late_sums = _Term()  # those that cannot
    update = _Term()
    # Bytes for each microbatch in flight.
    saved = _Term()
    checkpoint = _Term()  # what every recomputed block keeps in place of `saved`: its inputs
    deferred = _Term()  # what is kept between the two halves of a backward pass
    offloaded = _Term()  # what is kept on the host
    # Bytes throughout the step.
    on_host = _Term()
    parameters = _Term()
    gradients = _Term()
    optimizer = _Term()
    gathered = _Term()
    accumulated = _Term()  # the part of `gathered` that a stage's first backward allocates: ZeRO-1's whole gradients
    # Bytes while one block runs.
    regathered = _Term()  # gathered activations that `saved` leaves out. A recomputed block has them all at once.
    zero3_weights = _Term()  # its gathered weights, under ZeRO-3
    flat_gradients = _Term()  # FSDP's copy of its gradients, in the dtype of their sum
    # For each microbatch, at each level of recomputation.
    recompute = _TermOfEachLevel()  # seconds
    kept = _TermOfEachLevel()  # bytes, besides `checkpoint`

    def __init__(self, terms: np.ndarray | None = None, /, **amounts: Amount) -> None:
        self.terms = np.zeros(len(_PLACES) + 2 * (len(KEPT_TRAITS) - 1)) if terms is None else terms
        for name, amount in amounts.items():
            self.terms[_PLACES[name]] = amount

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.terms + other.terms)

    def __mul__(self, count: float) -> "Cost":
        return Cost(self.terms * count)

    def replace(self, **amounts: Amount) -> "Cost":
        return Cost(self.terms.copy(), **amounts)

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
        return 0 * self.forward if level == "none" else self.recompute[[*KEPT_TRAITS].index(level)]

    def microbatch_seconds(self, level: str) -> Amount:
        return self.forward + self.backward + self.recompute_seconds(level)

    def kept_bytes(self, level: str) -> Amount:
        """What a microbatch keeps from forward to backward, at a level of recomputation."""
        return self.saved if level == "none" else self.checkpoint + self.kept[[*KEPT_TRAITS].index(level)]

    def with_host(self) -> "Cost":
        """For one block. The host runs ahead of the device, so the slower of the two sets the pace.

        Where they are about as fast, each keeps the other waiting now and then. The hypotenuse is a maximum that is
        rounded in that way.
        """
        if not self.host_forward:
            return self
        backward = math.hypot(self.backward, self.host_backward)
        return self.replace(
            forward=math.hypot(self.forward, self.host_forward),
            backward=backward,
            recompute=np.hypot(self.backward + self.recompute, self.host_backward + self.host_recompute) - backward,
            host_forward=0,
            host_backward=0,
            host_recompute=0,
        )


def stacked(costs: Iterable[Cost]) -> Cost:
    """Each term is an array with an entry for each of the costs, of which there may be none."""
    return Cost(np.array([Cost().terms, *(cost.terms for cost in costs)])[1:].T)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(stacked(costs).terms.sum(1))
