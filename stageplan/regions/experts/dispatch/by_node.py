"""Sends a token to each node once, however many of its experts are there, as DeepEP does (arXiv 2412.19437).

It goes to the rank in the sender's own place, its *proxy*, with its ids and weights. The proxies dispatch slots within
their node, and add up each token's results before those cross back. A wave is a share of every rank's tokens.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from stageplan.regions.experts.dispatch.by_slot import SlotDispatch
from stageplan.regions.experts.dispatch.counts import count, counts_by_round, gather_counts, in_parts, slices
from stageplan.regions.experts.dispatch.interface import (
    Compute,
    Copies,
    Results,
    UnderWay,
    capacity,
    finished,
    round_trips,
)
from stageplan.regions.library import Tensors
from stageplan.sharding.collectives import Axis


def wave_capacity(slots: int, waves: int) -> int:
    return capacity(-(-slots // waves))


def proxy_capacity(tokens: int, choices: int, nodes: int) -> int:
    """The tokens that a proxy keeps for backward. Any others cross again."""
    return min(nodes * tokens, capacity(tokens * choices))


def new_kept(tokens: torch.Tensor, weights: torch.Tensor, nodes: int) -> Tensors:
    """For a proxy's tokens, and for their routing."""
    rows, routing = proxy_capacity(weights.shape[0], weights.shape[1], nodes), _routing(weights[:0], weights[:0])
    return [each.new_empty(rows, each.shape[1]) for each in (tokens, routing)]


def count_by_wave(ids: torch.Tensor, experts: int, nodes: int, waves: int, axis: Axis) -> torch.Tensor:
    """For each rank and wave: its slots for each expert, and its tokens for each node. Then all its tokens."""
    by_wave = zip(ids.tensor_split(waves), _visits(ids, experts, nodes).tensor_split(waves))
    own = torch.cat([counts for own, visits in by_wave for counts in (count(own, experts), visits.sum(0))])
    return gather_counts(own, len(ids), axis)


def slot_counts(table: torch.Tensor, experts: int, waves: int) -> torch.Tensor:
    """For each rank and expert."""
    return table[:, :-1].unflatten(1, (waves, -1))[..., :experts].sum(1)


def _visits(ids: torch.Tensor, experts: int, nodes: int) -> torch.Tensor:
    """For each token and node, 1 if it goes there."""
    return ids.new_zeros(len(ids), nodes, dtype=torch.long).scatter_(1, ids.long() // (experts // nodes), 1)


def _routing(ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Both travel as one tensor."""
    dtype = torch.promote_types(weights.dtype, torch.float32)
    return torch.cat([ids.to(dtype), weights.to(dtype)], 1)


class _Wave(NamedTuple):
    number: int
    tokens: slice
    copies: Copies
    """Of those tokens, node by node."""
    sent: Sequence[int]
    received: Sequence[int]
    kept: slice | None
    """Where the proxy keeps what it receives, if all the proxies in its place have room."""


class NodeDispatch:
    def __init__(
        self,
        ids: torch.Tensor,
        table: torch.Tensor,
        experts: int,
        waves: int,
        across: Axis,
        within: Axis,
        kept: Tensors,
    ) -> None:
        """`table` is from `count_by_wave`. `kept` is from `new_kept`, or empty if there will be no backward."""
        self._ids, self._across, self._within, self._kept = ids, across, within, kept
        self._experts = experts // across.ranks
        by_rank = table.numpy().reshape(across.ranks, within.ranks, -1)
        counts = by_rank[..., :-1].reshape(across.ranks, within.ranks, waves, -1)  # (node, place, wave, count)
        tokens = by_rank[..., -1]  # (node, place)
        self._first, choices = across.rank * self._experts, ids.shape[1]
        self._slots = counts[..., self._first : self._first + self._experts].sum(0).swapaxes(0, 1)
        """(wave, proxy, expert), on this node."""
        self._capacities = np.array([wave_capacity(each * choices, waves) for each in tokens[across.rank].tolist()])
        own_loads = np.split(self._slots, within.ranks, axis=2)[within.rank].sum((1, 2))
        self.overflows = bool(own_loads.max() > self._capacities[within.rank])

        crossing = counts[:, within.rank, :, experts:].swapaxes(0, 1)  # (wave, sending node, receiving node)
        room = [proxy_capacity(each, choices, across.ranks) for each in tokens[:, within.rank].tolist()]
        have_room, places = (crossing.sum(1).cumsum(0) <= room).all(1), slices(crossing[..., across.rank].sum(1))
        visits = _visits(ids, experts, across.ranks).tensor_split(waves)
        self._waves = []
        for at, (own, rows) in enumerate(zip(visits, slices(list(map(len, visits))))):
            sent, received = crossing[at, across.rank].tolist(), crossing[at, :, across.rank].tolist()
            nodes = torch.arange(across.ranks, device=ids.device).where(own > 0, across.ranks)
            copies = Copies(nodes.flatten().argsort(stable=True)[: sum(sent)], (len(own), across.ranks))
            self._waves.append(_Wave(at, rows, copies, sent, received, places[at] if have_room[at] else None))

    def _in_the_node(self, wave: _Wave, routing: torch.Tensor) -> tuple[SlotDispatch, torch.Tensor]:
        """For the tokens that have come to this proxy. And their weights."""
        ids, weights = routing.chunk(2, 1)
        ids = ids.long() - self._first
        rounds = counts_by_round(self._slots[wave.number], self._capacities, 1)
        parts = [in_parts(each, self._capacities.max()) for each in rounds]
        first_kept = wave.number * int(self._capacities[self._within.rank])
        own = ids.where((ids >= 0) & (ids < self._experts), self._experts)
        return SlotDispatch.among(self._within, own, np.concatenate(parts), len(parts[0]), first_kept), weights

    def _routed_tokens(self, wave: _Wave, tokens: torch.Tensor, weights: torch.Tensor) -> Tensors:
        routing = _routing(self._ids[wave.tokens], weights[wave.tokens])
        return [wave.copies.of(tokens[wave.tokens]), wave.copies.of(routing)]

    def forward(self, tokens: torch.Tensor, weights: torch.Tensor, compute: Compute) -> UnderWay[torch.Tensor]:
        def at_the_proxy(wave: _Wave, come: Tensors) -> Results:
            for buffer, rows in zip(self._kept if wave.kept else (), come):
                buffer[wave.kept] = rows
            dispatch, own_weights = self._in_the_node(wave, come.pop())
            return [finished(dispatch.forward(come.pop(), own_weights, compute))]

        (total,) = yield from self._summed(lambda wave: self._routed_tokens(wave, tokens, weights), at_the_proxy)
        assert total is not None
        return total

    def backward(
        self, gradient: torch.Tensor, weights: torch.Tensor, tokens: torch.Tensor, compute: Compute
    ) -> UnderWay[Results]:
        def rows_of(wave: _Wave) -> Tensors:
            again = [] if wave.kept else self._routed_tokens(wave, tokens, weights)
            return [wave.copies.of(gradient[wave.tokens]), *again]

        def at_the_proxy(wave: _Wave, come: Tensors) -> Results:
            own_tokens, routing = come[1:] or [buffer[wave.kept] for buffer in self._kept]
            dispatch, own_weights = self._in_the_node(wave, routing)
            return finished(dispatch.backward(come[0], own_weights, own_tokens, compute))

        of_tokens, of_weights = yield from self._summed(rows_of, at_the_proxy)
        return [of_tokens, None if of_weights is None else of_weights.to(weights.dtype)]

    def _summed(
        self, rows_of: Callable[[_Wave], Tensors], compute: Callable[[_Wave, Tensors], Results]
    ) -> UnderWay[Results]:
        """What comes back from all nodes, for each token."""
        sums: list[Results] = []

        def take(wave: _Wave, returned: Results) -> None:
            sums.append([None if rows is None else wave.copies.summed(rows) for rows in returned])

        yield from round_trips(self._across, self._waves, 1, rows_of, compute, take)
        return [None if parts[0] is None else torch.cat(parts) for parts in zip(*sums)]
