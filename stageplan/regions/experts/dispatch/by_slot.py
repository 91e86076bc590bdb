"""Sends each slot straight to the rank that has its expert."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from stageplan.regions.experts.dispatch.counts import slices, transposing
from stageplan.regions.experts.dispatch.interface import Arrival, Compute, Copies, Results, UnderWay, round_trips
from stageplan.regions.experts.products import Groups
from stageplan.regions.library import Tensors
from stageplan.sharding.collectives import Axis


class _Round(NamedTuple):
    copies: Copies
    """The rank's own slots that go in it, by expert."""
    arrival: Arrival
    sent: Sequence[int] = ()
    received: Sequence[int] = ()


@dataclass
class SlotDispatch:
    rounds: Sequence[_Round]
    axis: Axis
    ahead: int = 0
    keeps_tokens: bool = False
    """Whether the experts' ranks do. Otherwise they are sent again in backward."""
    overflows: bool = False

    @classmethod
    def alone(cls, ids: torch.Tensor, counts: torch.Tensor) -> "SlotDispatch":
        """For a rank that has all the experts. Their `counts` may be on the device."""
        copies = Copies(ids.flatten().argsort(stable=True), (len(ids), ids.shape[1]))
        return cls([_Round(copies, Arrival(Groups(counts, ids.device), slice(None)))], Axis())

    @classmethod
    def among(
        cls, axis: Axis, ids: torch.Tensor, counts: np.ndarray, kept: int, first_kept: int = 0, **options: int | bool
    ) -> "SlotDispatch":
        """`counts` are from `counts_by_round`. So many rounds are `kept`, from that row of the buffers on.

        An id beyond the axis's experts is left out.
        """
        device, sent, received = ids.device, counts[:, axis.rank], counts[:, :, axis.rank]
        order = ids.flatten().argsort(stable=True)  # by expert
        if (by_round := transposing(sent.reshape(len(counts), -1).T, device)) is not None:
            order = order[by_round]
        own, places = slices(sent.sum((1, 2))), slices(received.sum((1, 2)), first_kept)
        rounds = [
            _Round(
                Copies(order[own[at]], (len(ids), ids.shape[1])),
                Arrival(
                    Groups(torch.from_numpy(received[at].sum(0)), device),
                    places[at] if at < kept else None,
                    transposing(received[at], device),
                ),
                sent[at].sum(1).tolist(),
                received[at].sum(1).tolist(),
            )
            for at in range(len(counts))
        ]
        return cls(rounds, axis, overflows=bool(received[kept:].any()), **options)  # type: ignore[arg-type]

    def forward(self, tokens: torch.Tensor, weights: torch.Tensor, compute: Compute) -> UnderWay[torch.Tensor]:
        total = None

        def take(each: _Round, returned: Results) -> None:
            nonlocal total
            total = _added(total, each.copies, returned[0], weights)

        yield from self._round_trips(lambda each: [each.copies.of(tokens)], compute, take)
        assert total is not None
        return total

    def backward(
        self, gradient: torch.Tensor, weights: torch.Tensor, tokens: torch.Tensor, compute: Compute
    ) -> UnderWay[Results]:
        total, by_slot = None, None

        def rows_of(each: _Round) -> Tensors:
            rows = [each.copies.of(gradient), weights.flatten()[each.copies.places]]
            return rows if self.keeps_tokens and each.arrival.kept else [*rows, each.copies.of(tokens)]

        def take(each: _Round, returned: Results) -> None:
            nonlocal total, by_slot
            of_rows, of_weights = returned
            total = _added(total, each.copies, of_rows)
            if of_weights is not None:
                by_slot = weights.new_zeros(weights.shape) if by_slot is None else by_slot
                by_slot.view(-1).index_copy_(0, each.copies.places, of_weights.to(weights.dtype))

        yield from self._round_trips(rows_of, compute, take)
        return [total, by_slot]

    def _round_trips(
        self, rows_of: Callable[[_Round], Tensors], compute: Compute, take: Callable[[_Round, Results], None]
    ) -> UnderWay[None]:
        return round_trips(
            self.axis, self.rounds, self.ahead, rows_of, lambda each, rows: compute(each.arrival, rows), take
        )


def _added(
    total: torch.Tensor | None, copies: Copies, rows: torch.Tensor | None, weights: torch.Tensor | None = None
) -> torch.Tensor | None:
    if rows is None or (total is not None and not len(rows)):
        return total
    return copies.summed(rows, weights) if total is None else total.add_(copies.summed(rows, weights))
