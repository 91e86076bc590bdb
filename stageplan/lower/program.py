"""A plan laid over one captured graph: each stage's blocks, and the values at each cut."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stageplan.capture.capture import Capture
from stageplan.ir import Block, Role, Sizes, Value
from stageplan.ir.blocks import crossing_values
from stageplan.plan.plan import Plan
from stageplan.plan.stage import Sharding
from stageplan.sharding.strategies import offered_strategies
from stageplan.sharding.types import INVARIANT, ShardType, can_split, resting_dim, split_dim


@dataclass(frozen=True)
class PlacedBlock:
    block: Block
    sharding: Sharding
    recompute: str

    def port_types(self) -> Iterator[tuple[Value, ShardType]]:
        return zip((*self.block.inputs, *self.block.outputs), (*self.sharding.inputs, *self.sharding.outputs))


class Program:
    def __init__(self, capture: Capture, plan: Plan, compiled: dict[object, Any] | None = None) -> None:
        self.capture, self.graph, self.plan = capture, capture.graph, plan
        planned = [(at, stage, block) for at, stage in enumerate(plan.stages) for block in stage.blocks]
        blocks = capture.block_starts.blocks(block.name for _, _, block in planned)
        self._is_whole = [block.name for block in blocks] == [block.name for _, _, block in planned]
        self.stages: list[list[PlacedBlock]] = [[] for _ in plan.stages]
        for block, (at, stage, chosen) in zip(blocks, planned):
            self.stages[at].append(PlacedBlock(block, stage.shardings[chosen.sharding], chosen.level))

        crossing = crossing_values(self.graph, blocks)
        starts = [sum(map(len, self.stages[:at])) for at in range(len(plan.stages))]
        self.received = [dict(zip(crossing[start], stage.received)) for start, stage in zip(starts, plan.stages)]
        """What enters each stage and in which type. One more entry holds what the last stage hands to the schedule."""
        self._is_whole &= all(len(crossing[start]) == len(stage.received) for start, stage in zip(starts, plan.stages))
        self.received.append(dict.fromkeys(crossing[-1], INVARIANT))

        makers = {value: at for at, own in enumerate(self.stages) for placed in own for value in placed.block.outputs}
        self.reporters = {name: makers.get(value, len(plan.stages) - 1) for name, value in self.graph.outputs.items()}
        """The stage that gives each of the graph's outputs."""
        handed_on = self.graph.outputs_for(Role.PREDICTION if self.graph.is_open else Role.TO_TAIL)
        self.reporters |= dict.fromkeys(handed_on, len(plan.stages) - 1)
        self.compiled = {} if compiled is None else compiled
        """The rank's compiled blocks, by the rows of a piece. They serve every length."""

    def parameters_of_type(self, wanted: ShardType, stages: Iterable[int]) -> list[str]:
        """Those that a block of these stages takes in that type, in an order that all ranks share."""
        names = self.graph.parameter_names
        ports = (port for at in stages for placed in self.stages[at] for port in placed.port_types())
        return sorted({names[value] for value, shard_type in ports if value in names and shard_type == wanted})

    def buffers_written(self, stages: Iterable[int]) -> list[str]:
        made = {value for at in stages for placed in self.stages[at] for value in placed.block.outputs}
        return [name for name, value in self.graph.updates.items() if value in made]

    def holds_at(self, sizes: Sizes) -> bool:
        """Whether the plan's shardings can run at these sizes. A very short sequence may leave a rank nothing."""
        if not self._is_whole or self.plan.subject.graph_fingerprint != self.capture.fingerprint:
            return False
        for at, stage in enumerate(self.plan.stages):
            typed = [*self.received[at].items(), *(port for placed in self.stages[at] for port in placed.port_types())]
            for value, shard_type in typed:
                name = self.graph.parameter_names.get(value)
                if name and stage.parameters.get(name, -1) != resting_dim(shard_type):
                    return False
                if (dim := split_dim(shard_type)) is not None and not can_split(value.shape[dim], stage.tp, sizes):
                    return False
            for placed in {id(placed.sharding): placed for placed in self.stages[at]}.values():
                names, operators = placed.sharding.strategies, placed.block.operators
                offered = ({s.name for s in offered_strategies(operator, stage.tp, sizes)} for operator in operators)
                if len(names) != len(operators) or any(name not in each for name, each in zip(names, offered)):
                    return False
        return True
