"""What the experts' kernel asks of a dispatch, and what the kinds of dispatch share.

A rank has memory for `capacity` slots. They come in *waves*, so that one can travel while another is computed. If the
routing gives it more, the rest follow in further rounds, of which nothing is kept for backward. So no token is dropped,
and memory does not depend on the routing.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.nn import functional

from stageplan.regions.experts.products import Groups
from stageplan.regions.library import Tensors
from stageplan.sharding.collectives import Axis, Pending

_CAPACITY_FACTOR = Fraction(5, 4)
"""A rank's capacity, as a multiple of the slots that it gets under even routing."""


def capacity(slots: Any) -> Any:
    return slots * _CAPACITY_FACTOR.numerator // _CAPACITY_FACTOR.denominator + 1


class Arrival(NamedTuple):
    """The slots that a rank's experts get in one round."""

    groups: Groups
    kept: slice | None
    """Where backward finds what was received and computed, if that is kept."""
    sorting: torch.Tensor | None = None
    """The rows come rank by rank. This lists them expert by expert."""

    def by_expert(self, received: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self.sorting is None:
            return received if out is None else out.copy_(received)
        return torch.index_select(received, 0, self.sorting, out=out)

    def by_sender(self, result: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        if self.sorting is None:
            return result if out is None else out.copy_(result)
        return (result.new_empty(result.shape) if out is None else out).index_copy_(0, self.sorting, result)


Results = list[torch.Tensor | None]
Compute = Callable[[Arrival, Tensors], Results]
"""Takes what has come, and gives what goes back. Both have a row for each slot, by sender. It may empty its list."""


R = TypeVar("R")
UnderWay = Generator[None, None, R]
"""It pauses twice, so that other work can run: once the first rows have left, and before the last are back."""


def finished(under_way: UnderWay[R]) -> R:
    while True:
        try:
            next(under_way)
        except StopIteration as end:
            return end.value


class Dispatch(Protocol):
    """For one routing. Every rank of the expert axis issues its collectives, also one that has no slots."""

    overflows: bool
    """Whether this rank's experts get more slots than it keeps."""

    def forward(self, tokens: torch.Tensor, weights: torch.Tensor, compute: Compute) -> UnderWay[torch.Tensor]:
        """`compute` turns tokens into results. Gives each token's weighted sum of those."""

    def backward(
        self, gradient: torch.Tensor, weights: torch.Tensor, tokens: torch.Tensor, compute: Compute
    ) -> UnderWay[Results]:
        """Gives the gradients of the tokens and of the weights, or None where `compute` does.

        That takes the sums' gradient, the weights, and the tokens unless it has kept them.
        """


class Copies(NamedTuple):
    """Some places in a table with a row for each token, in the order in which they are sent."""

    places: torch.Tensor
    shape: tuple[int, int]
    """Of the table."""

    def of(self, by_token: torch.Tensor) -> torch.Tensor:
        return by_token.index_select(0, self.places // self.shape[1])

    def summed(self, rows: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
        """For each token. It is one kernel, which adds in float32 and in a fixed order."""
        if not len(rows):
            return rows.new_zeros(self.shape[0], rows.shape[1])
        places, in_token_order = self.places.sort()
        starts = torch.searchsorted(places, torch.arange(self.shape[0], device=places.device) * self.shape[1])
        weights = None if weights is None else weights.flatten()[places].to(rows.dtype)
        return functional.embedding_bag(in_token_order, rows, starts, mode="sum", per_sample_weights=weights)


class Trip(Protocol):
    """One all-to-all there, and one back."""

    @property
    def sent(self) -> Sequence[int]: ...

    @property
    def received(self) -> Sequence[int]: ...


T = TypeVar("T", bound=Trip)


def round_trips(
    axis: Axis,
    trips: Sequence[T],
    ahead: int,
    rows_of: Callable[[T], Tensors],
    compute: Callable[[T, Tensors], Results],
    take: Callable[[T, Results], None],
) -> UnderWay[None]:
    """`take` gets what comes back from each trip. While one is computed, so many are `ahead`, and as many behind."""
    going, returning = deque[list[Pending]](), deque[tuple[T, list[Pending | None]]]()

    def take_all_but(count: int) -> None:
        while len(returning) > count:
            done, pending = returning.popleft()
            take(done, [each.wait() if each else None for each in pending])

    for at, trip in enumerate(trips):
        for later in trips[at + len(going) : at + 1 + ahead]:
            going.append([Pending.all_to_all(axis, rows, later.sent, later.received) for rows in rows_of(later)])
        if not at:
            yield
        results = compute(trip, [each.wait() for each in going.popleft()])
        returning.append(
            (trip, [None if r is None else Pending.all_to_all(axis, r, trip.received, trip.sent) for r in results])
        )
        del results
        take_all_but(ahead if at + 1 < len(trips) else 1)
    yield
    take_all_but(0)
