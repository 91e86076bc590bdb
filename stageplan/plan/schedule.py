"""A pipeline schedule with its counts: where each stage runs, and which counts torch's pipelining accepts."""

from dataclasses import dataclass

SINGLE = ("1f1b", "gpipe")
"""One stage on each submesh."""
LOOPED = ("interleaved-1f1b", "looped-bfs", "interleaved-zero-bubble")
"""Stages go round the submeshes."""
V_SHAPED = ("zbv", "dualpipe-v")
"""Stages go down the submeshes and come back."""
ZERO_BUBBLE = ("interleaved-zero-bubble", *V_SHAPED)
"""These defer the weights' half of a backward pass, to fill idle time with it."""
SCHEDULES = (*SINGLE, *LOOPED, *V_SHAPED)
FIXED_CHUNKS = dict.fromkeys(SINGLE, 1) | dict.fromkeys(V_SHAPED, 2)


@dataclass(frozen=True)
class Schedule:
    name: str
    microbatches: int
    submeshes: int
    chunks: int = 1

    @property
    def stages(self) -> int:
        return self.submeshes * self.chunks

    @property
    def holds_all(self) -> bool:
        """Whether the activations of all microbatches are alive at once. A call then keeps them for its backward."""
        return self.name == "gpipe" or self.microbatches == 1

    def submesh_of(self, stage: int) -> int:
        """Under every schedule, the first stages lie on the submeshes of the same number."""
        chunk, place = divmod(stage, self.submeshes)
        return self.submeshes - 1 - place if chunk and self.name in V_SHAPED else place

    def stages_of(self, submesh: int) -> tuple[int, ...]:
        if self.name in V_SHAPED:
            return submesh, self.stages - 1 - submesh
        return tuple(range(submesh, self.stages, self.submeshes))

    def defers_weights(self, zero: int, compiled: bool) -> bool:
        """Whether weights' gradients are deferred. Where they cannot be, the order is kept and backward runs whole.

        ZeRO-2 and ZeRO-3 reduce a block's gradients as its backward ends, and a compiled backward cannot be parted.
        """
        return self.name in ZERO_BUBBLE and zero < 2 and not compiled

    def objection(self) -> str | None:
        """Why torch cannot run these counts, if it cannot."""
        needed = FIXED_CHUNKS.get(self.name, self.chunks)
        if self.chunks != needed:
            return f"{self.name} needs chunks={needed}"
        if self.name in ("1f1b", "dualpipe-v") and self.microbatches < self.stages:
            return f"{self.name} needs a microbatch for each of the {self.stages} stages; gpipe does not"
        rounds = max(1, self.microbatches // self.submeshes)
        if self.name.startswith("interleaved") and self.microbatches % rounds:
            return f"{self.name} cannot divide {self.microbatches} microbatches into rounds; use a multiple of pp"
        return None
