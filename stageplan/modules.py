"""Lists a model's parameters and buffers, and swaps them or its modes for a while."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from stageplan.torch_internals import CALL_WITH_HOOKS, own_tensors


def named_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and then the buffers. A tied one stands once, under its first name."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def copy_attributes(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give `other` what the user has set on `tensor`, such as a multiplier or a mark for the optimizer."""
    vars(other).update({name: item for name, item in vars(tensor).items() if not hasattr(other, name)})


def in_place_of(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """The values, as a parameter if `tensor` is one."""
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter or buffer without its values."""
    empty = in_place_of(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    copy_attributes(tensor, empty)
    return empty


def slots_of_parameters(model: nn.Module) -> dict[torch.Tensor, list[tuple[nn.Module, str]]]:
    """Each module that holds a parameter, with its name there."""
    slots: dict[torch.Tensor, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, parameter in own_tensors(module)[0].items():
            slots.setdefault(parameter, []).append((module, name))
    return slots


def replace_tensors(model: nn.Module, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
    """Put each replacement wherever the model holds its parameter or buffer, so that tied ones stay tied."""
    for module in model.modules():
        for table in own_tensors(module):
            table.update({name: replacements[tensor] for name, tensor in table.items() if tensor in replacements})


@contextlib.contextmanager
def holding(model: nn.Module, replacements: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """For a while, the model has the replacements. Afterwards it has its own tensors, whatever else was put there."""
    with restoring_dicts(table for module in model.modules() for table in own_tensors(module)):
        replace_tensors(model, replacements)
        yield


@contextlib.contextmanager
def restoring_dicts(tables: Iterable[dict[str, Any]]) -> Iterator[None]:
    saved = [(table, dict(table)) for table in tables]
    try:
        yield
    finally:
        for table, contents in saved:
            table.clear()
            table.update(contents)


@contextlib.contextmanager
def calling_instead(module: nn.Module, function: Callable[..., Any]) -> Iterator[None]:
    """For a while, a call of the module is one of the function. What else is written to the module stays."""
    attributes = vars(module)
    before = {name: item for name, item in attributes.items() if name == CALL_WITH_HOOKS}
    attributes[CALL_WITH_HOOKS] = function
    try:
        yield
    finally:
        attributes.pop(CALL_WITH_HOOKS, None)
        attributes.update(before)


def start_training(model: nn.Module) -> None:
    """`from_pretrained` leaves a model wholly in eval mode. Any other mix of modes is the user's choice."""
    if not any(module.training for module in model.modules()):
        model.train()


@contextlib.contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    flags = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, flag in flags.items():
            module.training = flag


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost numbered modules that have a sibling of their class, and no parts that stand elsewhere too."""
    names = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    found: dict[str, nn.Module] = {}

    def is_own(part: nn.Module) -> bool:
        return names[id(part)] == 1 and "forward" not in vars(part)

    def visit(prefix: str, parent: nn.Module) -> None:
        children = dict(parent.named_children())
        classes = Counter(type(child) for name, child in children.items() if name[-1].isdigit())
        for name, child in children.items():
            is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
            if not name[-1].isdigit() or classes[type(child)] < 2 or is_container:
                visit(f"{prefix}{name}.", child)
            elif list(child.children()) and all(map(is_own, child.modules())):
                found[prefix + name] = child

    visit("", model)
    return found


def package_of(definition: Any) -> str:
    """Of a function or a class."""
    return str(definition.__module__).partition(".")[0]
