"""A pipeline schedule with its counts: where each stage runs, and which counts it can run."""

from dataclasses import dataclass, replace

from stageplan.plan.table import Table, for_microbatches

SINGLE = ("1f1b", "gpipe")
"""One stage on each submesh."""
LOOPED = ("interleaved-1f1b", "looped-bfs", "interleaved-zero-bubble")
"""Stages go round the submeshes."""
V_SHAPED = ("zbv", "dualpipe-v")
"""Stages go down the submeshes and come back."""
ZERO_BUBBLE = ("interleaved-zero-bubble", *V_SHAPED)
"""These defer the weights' half of a backward pass, to fill idle time with it."""
NAMED = (*SINGLE, *LOOPED, *V_SHAPED)
CUSTOM = "custom"
"""It has a table that was made for the stages' own times and memory."""
SCHEDULES = (*NAMED, CUSTOM)
FIXED_CHUNKS = dict.fromkeys(SINGLE, 1) | dict.fromkeys(V_SHAPED, 2)


@dataclass(frozen=True)
class Schedule:
    name: str
    microbatches: int
    submeshes: int
    chunks: int = 1
    table: Table | None = None

    @property
    def stages(self) -> int:
        return self.submeshes * self.chunks

    @property
    def is_v_shaped(self) -> bool:
        return self.table.is_v_shaped if self.table else self.name in V_SHAPED

    @property
    def holds_all(self) -> bool:
        """Whether all forwards precede the backwards. Then a call, or a loss's tail, needs no first pass."""
        if self.table:
            return self.table.runs_forwards_first
        return self.name in ("gpipe", "looped-bfs") or self.microbatches == 1

    @property
    def splits_backward(self) -> bool:
        return "W" in self.table.passes if self.table else self.name in ZERO_BUBBLE

    def with_microbatches(self, count: int) -> "Schedule":
        if not self.table or count == self.microbatches:
            return replace(self, microbatches=count)
        order = for_microbatches(self.table.order, self.microbatches, count)
        return replace(self, microbatches=count, table=Table.of(order, self.is_v_shaped))

    def submesh_of(self, stage: int) -> int:
        """Under every schedule, the first stages lie on the submeshes of the same number."""
        chunk, place = divmod(stage, self.submeshes)
        return self.submeshes - 1 - place if chunk and self.is_v_shaped else place

    def stages_of(self, submesh: int) -> tuple[int, ...]:
        if self.is_v_shaped:
            return submesh, self.stages - 1 - submesh
        return tuple(range(submesh, self.stages, self.submeshes))

    def defers_weights(self, zero: int, compiled: bool) -> bool:
        """Whether weights' gradients are deferred. Where they cannot be, the order is kept and backward runs whole.

        ZeRO-2 and ZeRO-3 reduce a block's gradients as its backward ends, and a compiled backward cannot be parted.
        """
        return self.splits_backward and zero < 2 and not compiled

    def objection(self) -> str | None:
        """Why it cannot run with these counts, if it cannot."""
        if (self.name == CUSTOM) != bool(self.table):
            return f"{CUSTOM}, and no other schedule, has a table"
        needed = 2 if self.is_v_shaped else FIXED_CHUNKS.get(self.name, self.chunks)
        if self.chunks != needed:
            return f"{self.name} needs chunks={needed}"
        if self.name in ("1f1b", "dualpipe-v") and self.microbatches < self.stages:
            return f"{self.name} needs a microbatch for each of the {self.stages} stages; gpipe does not"
        rounds = max(1, self.microbatches // self.submeshes)
        if self.name.startswith("interleaved") and self.microbatches % rounds:
            return f"{self.name} cannot divide {self.microbatches} microbatches into rounds; use a multiple of pp"
        return self.table.objection(self.stages, self.microbatches) if self.table else None
