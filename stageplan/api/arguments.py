"""Checks the kinds of the public calls' arguments."""

from types import UnionType
from typing import Any, get_args

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from stageplan.capture.task import Calling, Task
from stageplan.errors import InputError
from stageplan.sharding.custom import Rule


def check_task(task: Task) -> None:
    require("model", task.model, nn.Module)
    require_function("loss_fn", task.loss_fn)
    require("mp_policy", task.mp_policy, MixedPrecisionPolicy | None)
    require("exact_loss", task.exact_loss, bool)
    require("master_weights", task.master_weights, bool)
    require("rules", task.rules, list | tuple)
    for rule in task.rules:
        require("Each of rules", rule, Rule)


def calling_of(called: bool | Calling) -> Calling | None:
    if isinstance(called, Calling):
        return called
    require("called", called, bool)
    return Calling() if called else None


def require_function(name: str, argument: object) -> None:
    if argument is not None and not callable(argument):
        raise InputError(f"{name} must be a function or None, not {type(argument).__name__}.")


def require(name: str, argument: object, kind: type | UnionType) -> None:
    if not isinstance(argument, kind):
        options: Any = get_args(kind) or [kind]
        expected = " or ".join(option.__name__.replace("NoneType", "None") for option in options)
        raise InputError(f"{name} must be {expected}, not {type(argument).__name__}.")


def require_count(name: str, argument: object, least: int) -> None:
    if not isinstance(argument, int) or isinstance(argument, bool) or argument < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {argument!r}.")
