"""A check that the model's Python makes on values is an output of the graph: whether it has failed."""

from collections.abc import Mapping

import torch

from stageplan.errors import InputError
from stageplan.ir.graph import CHECK
from stageplan.torch_internals import assert_without_waiting


def passing_checks(results: Mapping[str, torch.Tensor], aftermath: str = "") -> dict[str, torch.Tensor]:
    """The other results. On a GPU a failure is a device-side assertion, since the host must not wait to learn of it."""
    for name, has_failed in results.items():
        if name.startswith(CHECK):
            message = (
                f"The model's own check fails, at {name.removeprefix(CHECK).partition(':')[2]}\n{aftermath}".strip()
            )
            if not has_failed.is_cpu:
                assert_without_waiting(~has_failed, message[:250])  # CUDA takes no more
            elif has_failed:
                raise InputError(message)
    return {name: result for name, result in results.items() if not name.startswith(CHECK)}
