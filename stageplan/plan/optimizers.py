"""The kinds of optimizer that a plan can leave room for."""

from typing import NamedTuple

_SCALED_BYTE = 1 + 4 / 256  # with a float32 scale for each block


class OptimizerKind(NamedTuple):
    moments: int
    """The tensors of state that have a parameter's shape."""
    moment_bytes: float | None = None
    """Of one element of those, unless it is the parameter's own."""
    updates_whole: bool = False
    """Whether every rank of a stage gathers each parameter to update it."""

    def state_bytes(self, stored_bytes: int) -> float:
        return self.moments * (self.moment_bytes or stored_bytes)


OPTIMIZERS = {
    "adamw": OptimizerKind(2),
    "adamw-8bit": OptimizerKind(2, _SCALED_BYTE),
    "adafactor": OptimizerKind(0, updates_whole=True),
    "muon": OptimizerKind(1, updates_whole=True),
    "sgd": OptimizerKind(1),
}
