"""Moves an optimizer from a model's parameters to a rank's shards, so that any way of grouping them works."""

from torch import nn
from torch.optim import Optimizer

from stageplan.api.parallel_model import ParallelModel
from stageplan.errors import InputError


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Without accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


def move_to_shards(optimizer: Optimizer, model: nn.Module, parallel: ParallelModel) -> None:
    """The groups keep their order and settings on every rank, though some may be left empty."""
    shards, ours = dict(parallel.named_parameters()), dict.fromkeys(parallel.parameters())
    names = {parameter: name for name, parameter in model.named_parameters()}
    given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(parameter in names for parameter in optimizer.state):
        raise InputError(
            f"The {type(optimizer).__name__} in optimizers= has state for whole parameters already. Pass one that "
            "makes its state at its first step, and resume with resume_from_checkpoint."
        )
    if any(parameter.requires_grad and parameter not in names and parameter not in ours for parameter in given):
        raise InputError("The trainer's optimizer has a parameter that is not the model's. Add it to the model.")
    for group in optimizer.param_groups:
        moved = (shards.get(names[each]) if each in names else each for each in group["params"])
        group["params"] = [parameter for parameter in moved if parameter in ours]
        group.pop("param_names", None)
    if not any(group["params"] for group in optimizer.param_groups):  # a `GradScaler` wants one
        optimizer.param_groups[0]["params"] = list(ours.keys() - shards.values())
