"""Notices a forward pass that seeds torch's generator, or sets it back. A graph would draw new numbers all the same."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import fx

from stageplan.errors import CaptureError
from stageplan.ir import Trait
from stageplan.ir.traits import traits_of
from stageplan.torch_internals import seeded_generator

_FIRST_MARK = 0x5EED_5EED_5EED


class Seeds:
    """The generators get a seed of ours after each traced draw, which a state that is restored then lacks."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        self._generators, self._mark = generators, _FIRST_MARK
        self._advance()

    def note(self, nodes: Sequence[fx.Node]) -> None:
        if any(Trait.RANDOM in traits_of(node.target) for node in nodes):
            self.check()
            self._advance()

    def _advance(self) -> None:
        self._mark += 1
        for generator in self._generators:
            generator.manual_seed(self._mark)

    def check(self) -> None:
        if any(generator.initial_seed() != self._mark for generator in self._generators):
            raise CaptureError(
                "The forward pass seeds torch's random numbers, or sets their state, and a graph cannot do that. Draw "
                "fixed numbers once and keep them in a buffer, or draw outside the model and pass them in the batch."
            )


@contextlib.contextmanager
def watching_seeds(device: torch.device) -> Iterator[Seeds]:
    """Around a traced forward pass. Afterwards the user's stream goes on as it would have."""
    with seeded_generator(torch.device("cpu")) as on_host, seeded_generator(device) as on_device:
        yield (seeds := Seeds([on_host, on_device]))
        seeds.check()
