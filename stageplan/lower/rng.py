"""Random numbers that depend on where they are drawn, and not on what was drawn before.

Each random operator seeds the device's generator first. So ranks that hold the same value draw the same numbers,
recomputation repeats a draw, and a resumed run needs only the seed and the count of calls.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Rng:
    generator: torch.Generator
    call: tuple[int, ...]
    """The same on every rank: the seed, the number of the call, and the block's place."""
    piece: tuple[int, ...]
    """The microbatch, and the rank on the data axis."""

    def within(self, *place: int) -> "Rng":
        return Rng(self.generator, (*self.call, *place), self.piece)

    def for_piece(self, *piece: int) -> "Rng":
        return Rng(self.generator, self.call, piece)

    @torch.compiler.disable
    def seed(self, operator: int, has_rows: bool, part: int) -> None:
        """A value without rows is drawn once for the whole batch, so every piece draws it alike."""
        key = (*self.call, operator, part, *(self.piece if has_rows else ()))
        self.generator.manual_seed(hash(key) % 2**63)  # the hash of integers is the same in every process
