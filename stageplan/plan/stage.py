"""A plan's record of one stage: its devices, its blocks and their shardings, and its predicted time and memory."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt, field_validator

from stageplan.cluster.cluster import Record
from stageplan.plan.recomputation import recompute_levels

_ShardType = Annotated[str, Field(pattern=r"^(S\d+|P|I|R|G|W|E)$")]


class Collective(Record):
    phase: Literal["forward", "backward"]
    kind: str
    bytes: int
    """Of the whole tensor."""


class Overlapped(Record):
    """A conversion that runs in chunks, beside the linear layers that make or use its value."""

    value: Annotated[int, Field(ge=0)]
    """Its place among the block's inputs and then its operators' outputs."""
    source: _ShardType
    target: _ShardType
    chunks: PositiveInt


class Sharding(Record):
    """How equal blocks run on the model axis."""

    inputs: list[_ShardType]
    strategies: list[str]
    """One for each operator."""
    outputs: list[_ShardType]
    collectives: list[Collective]
    """What one block issues for one microbatch, as priced. Recomputation repeats the forward ones."""
    overlapped: list[Overlapped] = Field(default_factory=list)


class BlockPlan(Record):
    name: str
    """The module, or else the parameter, at which the block begins."""
    sharding: Annotated[int, Field(ge=0)]
    """Its place in the stage's `shardings`."""
    level: str
    """Of recomputation, as `Layout.recompute` names it."""

    @field_validator("level")
    @classmethod
    def _check_level(cls, level: str) -> str:
        if level not in recompute_levels():
            raise ValueError(f"must be one of {', '.join(recompute_levels())}")
        return level


class Time(Record):
    """Predicted seconds of one step that a stage keeps its devices busy."""

    computation: float
    recomputation: float = 0.0
    model_axis: float = 0.0
    data_axis: float = 0.0
    """The part of its traffic that computation does not hide."""
    optimizer: float
    context_axis: float = 0.0
    expert_axis: float = 0.0
    offloading: float = 0.0
    """Transfers to and from the host that hold up a pass."""
    first_pass: float = 0.0
    """The extra forward pass of a call, or of a loss whose rows interact."""

    @property
    def total(self) -> float:
        return sum(vars(self).values())


class Memory(Record):
    """Predicted bytes on a stage's fullest device at the step's peak, with the other stages that it holds."""

    parameters: int
    gradients: int
    optimizer: int
    gathered_weights: int
    activations: int
    receive_buffers: int
    workspace: int

    @property
    def total(self) -> int:
        return sum(vars(self).values())


class StageSeconds(Record):
    """What the simulation of a schedule needs to know of a stage."""

    forward_seconds: float
    """Of one microbatch, as is `backward_seconds`."""
    backward_seconds: float
    weight_seconds: float = 0.0
    """The part of `backward_seconds` that a zero-bubble schedule defers."""
    send_seconds: float = 0.0
    """For one microbatch to cross the cut before this stage, either way."""
    update_seconds: float
    """What is paid once a step: gradient sums, the gather of ZeRO-1 and ZeRO-2, and the optimizer."""
    opening_seconds: float = 0.0
    """The part of `update_seconds` that comes before the first forward."""


class Stage(StageSeconds):
    ranks: list[int]
    dp: PositiveInt
    tp: PositiveInt
    cp: PositiveInt = 1
    ep: PositiveInt = 1
    parameters: dict[str, Annotated[int, Field(ge=0)] | None]
    """Name → the dimension split on the model axis, or `None`. A tied parameter may stand in several stages."""
    divided: list[str] = Field(default_factory=list)
    """Those of which each of `ep` ranks holds its own experts."""
    blocks: list[BlockPlan]
    shardings: list[Sharding]
    received: list[_ShardType]
    """The type in which each value arrives from the stage before."""
    time: Time
    memory: Memory
    host_bytes: int = 0
    """What each of its devices offloads, with the other stages that it holds."""

    @property
    def peak_memory_bytes(self) -> int:
        return self.memory.total
