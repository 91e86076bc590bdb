"""What a graph's outputs are for."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from stageplan.errors import InputError
from stageplan.torch_internals import assert_without_waiting


class Role(enum.Enum):
    LOSS = enum.auto()
    METRIC = enum.auto()
    PREDICTION = enum.auto()
    """A tensor among what the model returns, by its position there."""
    CHECK = enum.auto()
    """Whether the model's Python would have raised."""
    BUFFER = enum.auto()
    """The new contents of a tallied buffer."""

    # These are inputs of another graph.
    TOTAL = enum.auto()
    """Added up over all rows before the step, as the number of labels is."""
    TO_TAIL = enum.auto()
    """The rest of the loss is computed from it, on the whole batch."""
    SUM = enum.auto()
    """A statistic, from which metrics are computed after the step. It is combined over the pieces as its name says."""
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()


@dataclass(frozen=True)
class Output:
    role: Role
    name: str | int = ""
    """The user's name for it, or else a number."""
    location: str = field(default="", repr=False)
    """Of a check, in the user's code. It has a path, which a graph's fingerprint must not depend on."""


LOSS = Output(Role.LOSS)
Input = str | Output
"""A tensor of the batch by its name, or another graph's output."""
Results = dict[Output, torch.Tensor]


def passing_checks(results: Mapping[Output, torch.Tensor], aftermath: str = "") -> Results:
    """The other results. On a GPU a failure is a device-side assertion, since the host must not wait to learn of it."""
    for output, has_failed in results.items():
        if output.role is Role.CHECK:
            message = f"The model's own check fails, at {output.location}\n{aftermath}".strip()
            if not has_failed.is_cpu:
                assert_without_waiting(~has_failed, message[:250])  # CUDA takes no more
            elif has_failed:
                raise InputError(message)
    return {output: result for output, result in results.items() if output.role is not Role.CHECK}
