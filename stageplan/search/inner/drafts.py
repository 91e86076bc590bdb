"""Drafts: shardings of the whole model, which the ILP solves once for each model axis.

There are far too many candidates to solve each one's stages. So all are compared under a few drafts, and only the
winner's stages are solved for themselves (`stageplan.search.outer.refine`).

Three drafts put rising prices on memory. The fourth is held to Megatron's split (arXiv 1909.08053), which holds no
whole weights, whatever the ZeRO level.

Drafts assume `_MICROBATCHES` in a step. With very slow links and a single microbatch, pinning `tp` has therefore given
a plan that is predicted 7% faster than the free search's.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stageplan.caching import cached_method
from stageplan.cost.cost import Cost, stacked, total
from stageplan.cost.cost_graph import CostGraph, Option
from stageplan.ir import Trait
from stageplan.search.context import SearchContext, SubmeshConfig
from stageplan.search.inner.ilp import cheapest
from stageplan.search.inner.problem import Problem
from stageplan.search.inner.stage import Picks, StageProblem, StageSpec
from stageplan.sharding.types import ShardType

# What all the parameters' state, and all that a microbatch saves, are worth as a share of that microbatch's time.
MEMORY_PRICES = ((1e-4, 1e-4), (1.0, 0.1), (100.0, 100.0))
_MEGATRON_PRICE = 1  # its place among those
_ROWS_APART = 8  # microbatch sizes within this factor share their drafts
_MICROBATCHES = 8  # a draft serves every count, so what is paid once a step is spread over a typical one


@dataclass(frozen=True, eq=False)
class Draft:
    picks: Picks


class _DraftedBlock(NamedTuple):
    position: int
    """Of the first block with its identity."""
    cost: Cost
    """Of its operators and conversions."""
    input_types: Sequence[ShardType]
    peak_bytes: Callable[[bool, bool], tuple[float, float]]
    """As its cost graph's."""


class Drafts:
    def __init__(self, context: SearchContext, solved: "Drafts | None" = None) -> None:
        """`solved` are those of another search in the same `ShardingSpace`, which spare this one its ILPs."""
        self._context, self._solved = context, solved

    def of(self, config: SubmeshConfig) -> list[Draft]:
        """As many for every submesh. Equal ones are the same object."""
        rows = 1
        while rows * _ROWS_APART <= config.rows and config.tp > 1:
            rows *= _ROWS_APART
        return self._solve(config.tp, rows)

    @cached_method
    def _solve(self, tp: int, rows: int) -> list[Draft]:
        context = self._context
        if self._solved:
            theirs = self._solved._solve(tp, rows)
            if context.ep == 1:
                return theirs
            own = {draft: self._with_fastest_dispatch(draft, tp, rows) for draft in theirs}
            return list(map(own.__getitem__, theirs))
        spec = StageSpec(range(len(context.blocks)), SubmeshConfig(1, tp, rows))
        whole = StageProblem(context, spec)
        if tp == 1 and all(len(options) == 1 for options in whole.problem.allowed):
            only = Draft(whole.picks(whole.answer(dict.fromkeys(whole.identities, ()))))
            return [only] * (len(MEMORY_PRICES) + 1)
        free = _for_drafting(whole)
        megatron = _for_drafting(StageProblem(context, spec, context.space.pins(tp, split_weights=True)))
        typical = free.least
        seconds = typical.forward + typical.backward
        rates = [
            (weights * seconds / (tp * typical.resident + 1), saved * seconds / (tp * typical.saved + 1))
            for weights, saved in MEMORY_PRICES
        ]

        answers = [answer for answer in cheapest(free, rates) if answer]
        assert len(answers) == len(rates), "every operator can run whole"
        unpinned = answers[_MEGATRON_PRICE]
        pinned = None if megatron.allows(unpinned) else cheapest(megatron, [rates[_MEGATRON_PRICE]])[0]
        answers.append(pinned or unpinned)
        distinct: dict[object, Draft] = {}
        return [distinct.setdefault(tuple(answer.picks), Draft(whole.picks(answer))) for answer in answers]

    def _with_fastest_dispatch(self, draft: Draft, tp: int, rows: int) -> Draft:
        """Divided experts' options differ only in their variant, so the other picks hold for them all."""
        context, picks = self._context, {identity: list(own) for identity, own in draft.picks.items()}
        for identity, block in {context.space.identity(block, tp): block for block in context.blocks}.items():
            cost_graph = context.operator_cost_graph(block, tp, rows)
            for at, operator in enumerate(block.operators, cost_graph.inputs + cost_graph.outputs):
                if operator.is_a(Trait.ROUTED):
                    options = _options(cost_graph, picks[identity])
                    others = total(option.cost for option in options) + options[at].cost * -1
                    seconds = [(others + o.cost).with_host().microbatch_seconds("none") for o in cost_graph.choices[at]]
                    picks[identity][at] = seconds.index(min(seconds))
        return Draft(picks)

    @cached_method
    def seconds(self, tp: int, rows: int, draft: Draft) -> np.ndarray:
        """For each block, what its operators and conversions take for one microbatch."""
        places, distinct = self._blocks(tp, rows, draft)
        seconds = [block.cost.with_host().microbatch_seconds(self._context.levels[0]) for block in distinct]
        return np.array(seconds)[places]

    def costs(self, config: SubmeshConfig, draft: Draft) -> Cost:
        """With an entry for each block. They leave out cuts and shared parameters."""
        places, distinct = self._blocks(config.tp, config.rows, draft)
        costs = stacked(
            self._context.whole_block(cost + self._own_parameters(position, types, config.for_any_rows), config)
            for position, cost, types, _ in distinct
        )
        return Cost(costs.terms[:, places])

    def peak_bytes(self, config: SubmeshConfig, draft: Draft) -> np.ndarray:
        """(2, block): the most that one microbatch needs in each, and the weights' gradients at its end."""
        (places, distinct), zero = self._blocks(config.tp, config.rows, draft), config.effective_zero
        return np.array([block.peak_bytes(zero > 1, zero == 3) for block in distinct])[places].T

    @cached_method
    def _own_parameters(self, position: int, types: Sequence[ShardType], config: SubmeshConfig) -> Cost:
        context, block = self._context, self._context.blocks[position]
        return total(context.port_cost(block, port, types[port], config) for port in context.structure.own_ports(block))

    @cached_method
    def shared(self, config: SubmeshConfig, draft: Draft) -> dict[tuple[int, ...], Cost]:
        """The cost of the parameters that several blocks use, by those blocks. Each stage with one of them bears it."""
        context, costs = self._context, defaultdict[tuple[int, ...], Cost](Cost)
        places, distinct = self._blocks(config.tp, config.rows, draft)
        for value, users in context.structure.shared.items():
            shard_type = distinct[places[users[0]]].input_types[context.blocks[users[0]].inputs.index(value)]
            costs[tuple(users)] += context.parameter_cost(value, shard_type, config.for_any_rows)
        return costs

    @cached_method
    def _blocks(self, tp: int, rows: int, draft: Draft) -> tuple[list[int], list[_DraftedBlock]]:
        """Each block's place among the distinct ones, and those."""
        context = self._context
        identities = [context.space.identity(block, tp) for block in context.blocks]
        distinct, drafted = list(dict.fromkeys(identities)), []
        for identity in distinct:
            position = identities.index(identity)
            cost_graph = context.operator_cost_graph(context.blocks[position], tp, rows)
            options = _options(cost_graph, draft.picks[identity])
            types = tuple(option.name for option in options[: cost_graph.inputs])
            peak_bytes = functools.partial(cost_graph.peak_bytes, draft.picks[identity])
            drafted.append(_DraftedBlock(position, total(option.cost for option in options), types, peak_bytes))
        return list(map(distinct.index, identities)), drafted


def _options(cost_graph: CostGraph, picks: Sequence[int]) -> list[Option]:
    options = cost_graph.picked(picks)
    assert options is not None, "a draft's picks fit together"
    return options


def _for_drafting(whole: StageProblem) -> Problem:
    groups = [dataclasses.replace(group, levels=["none"]) for group in whole.problem.groups]
    return dataclasses.replace(whole.problem, groups=groups, microbatches=_MICROBATCHES)
